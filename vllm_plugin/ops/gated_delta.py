"""A Gated DeltaNet layer between its projections: convolution, gating, state update and gated norm.

The layer calls these ops directly, outside the traced graph. Below, a layer has `H` value heads of
size `V`, key heads of size `K`, and `C` channels: its queries, keys and values together.
"""

import functools
import inspect
import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_plugin.ops import check_spec
from vllm_plugin.ops.check_spec import NUM_TOKENS, Arguments, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, flatten_signature
from vllm_plugin.ops.norms import normalize_float

# Added to the squared length of each query and key, as in Transformers.
L2_NORM_EPS = 1e-6


class DeltaWeights(NamedTuple):
    """A layer's parameters.

    Attributes:
        conv_weight: `[C, taps]`. The last tap multiplies the current token.
        a_log: `[H]` in float32.
        dt_bias: `[H]`.
        norm_weight: `[V]`.
        interleaved: Whether the projections' columns are grouped by key head, as in Qwen3-Next.
            Otherwise they are `[q, k, v, z]` and `[b, a]`.
    """

    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    interleaved: bool


class DeltaStates(NamedTuple):
    """A layer's cache. Each block is contiguous, and each of the two may have any float dtype.

    Attributes:
        conv_state: `[blocks, taps - 1, C]`: the convolution's latest inputs, oldest first.
        recurrent_state: `[blocks, H, V, K]`.
        state_indices: Each request's block, in int32. `NULL_BLOCK_ID` marks a padding row.
    """

    conv_state: Tensor
    recurrent_state: Tensor
    state_indices: Tensor

    @property
    def num_key_heads(self) -> int:
        """The number of key heads, which divides `H`."""
        _, num_heads, value_size, key_size = self.recurrent_state.shape
        return (self.conv_state.shape[2] - num_heads * value_size) // (2 * key_size)


class RuleInputs(NamedTuple):
    """The float32 inputs of the delta rule, with the leading dimensions `[requests, tokens]`.

    Attributes:
        query, key: `[..., H, K]`, of length `K ** -0.5` and 1.
        value: `[..., H, V]`.
        log_decay, beta: `[..., H]`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


# Updates `recurrent_state`, from zeros if its last argument `has_context` is false, and returns the
# float32 outputs, which are shaped like `value`.
DeltaRule = Callable[[RuleInputs, DeltaStates, bool], Tensor]


def split_projections(
    qkvz: Tensor, ba: Tensor, states: DeltaStates, interleaved: bool
) -> tuple[Tensor, ...]:
    """Return the `[q, k, v]` channels, the gate `z`, `b` and `a`, each as `[..., width]`."""
    _, num_heads, value_size, key_size = states.recurrent_state.shape
    if not interleaved:
        return *qkvz.tensor_split([-num_heads * value_size], -1), *ba.chunk(2, -1)
    groups = states.num_key_heads, -1
    value_width = num_heads // groups[0] * value_size
    parts = qkvz.unflatten(-1, groups).split([key_size, key_size, value_width, value_width], -1)
    *qkv, z, b, a = (x.flatten(-2) for x in (*parts, *ba.unflatten(-1, groups).chunk(2, -1)))
    return torch.cat(qkv, -1), z, b, a


def apply_recurrent_rule(inputs: RuleInputs, states: DeltaStates, has_context: bool) -> Tensor:
    """Apply the `DeltaRule` by its definition, one token at a time."""

    def apply_tokens(state: Tensor) -> tuple[Tensor, Tensor]:
        state, outputs = state.float(), []
        for query, key, value, log_decay, beta in zip(*(x.unbind(1) for x in inputs), strict=True):
            state = state * log_decay.exp()[..., None, None]
            delta = (value - (state @ key[..., None])[..., 0]) * beta[..., None]
            state = state.addcmul_(delta[..., None], key[..., None, :])
            outputs.append((state @ query[..., None])[..., 0])
        return torch.stack(outputs, 1), state

    return update_blocks(states.recurrent_state, states.state_indices, has_context, apply_tokens)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    """Replace `x` by `rms_norm(x) * silu(gate)`. The layouts are as in `sigmoid_mul`."""
    x.copy_(normalize_float(x, weight, eps) * functional.silu(gate.float()))


def update_blocks(
    cache: Tensor,
    state_indices: Tensor,
    has_context: bool,
    update: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """Call `update` on the requests' blocks, store its second result and return its first.

    Without `has_context`, `update` receives zeros. A padding row's block keeps its contents.
    """
    # The NPU would copy a whole cache whose blocks are not adjacent, so index a contiguous view.
    size, stride = cache[0].numel(), cache.stride(0)
    unit = math.gcd(size, stride)
    units = cache.as_strided((((len(cache) - 1) * stride + size) // unit, unit), (unit, 1))
    offsets = torch.arange(size // unit, device=cache.device)
    indices = (state_indices.long()[:, None] * (stride // unit) + offsets).flatten()
    old = units.index_select(0, indices).view(-1, *cache.shape[1:])
    result, new = update(old if has_context else torch.zeros_like(old))
    new = mask_padding(new.to(old.dtype), state_indices, old)
    units.index_copy_(0, indices, new.reshape(-1, unit))
    return result


def mask_padding(x: Tensor, state_indices: Tensor, other: Tensor | float = 0) -> Tensor:
    """Return `x`, whose first dimension is the request, with `other` in the padding rows."""
    return torch.where((state_indices != NULL_BLOCK_ID).view(-1, *[1] * (x.dim() - 1)), x, other)


def compute_rule_inputs(
    channels: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaWeights,
    states: DeltaStates,
    has_context: bool,
) -> RuleInputs:
    """Convolve `[requests, tokens, C]` channels, update `conv_state`, and compute the gates."""
    _, num_heads, value_size, key_size = states.recurrent_state.shape
    num_tokens = channels.shape[1]

    def convolve(history: Tensor) -> tuple[Tensor, Tensor]:
        history = torch.cat([history.float(), channels.float()], 1)
        taps = enumerate(weights.conv_weight.float().unbind(1))
        products = (history[:, index : index + num_tokens] * tap for index, tap in taps)
        return functional.silu(functools.reduce(torch.add, products)), history[:, num_tokens:]

    convolved = update_blocks(states.conv_state, states.state_indices, has_context, convolve)
    query_key, value = convolved.tensor_split([-num_heads * value_size], -1)
    query_key = query_key.unflatten(-1, (-1, 1, key_size))
    query_key = query_key * (query_key.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    query_key = query_key.expand(-1, -1, -1, num_heads // states.num_key_heads, -1)
    query, key = query_key.flatten(2, 3).chunk(2, 2)
    log_decay = -weights.a_log.exp() * functional.softplus(a.float() + weights.dt_bias.float())
    value = value.unflatten(-1, (num_heads, value_size))
    return RuleInputs(query * key_size**-0.5, key, value, log_decay, b.float().sigmoid())


def advance_states(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: DeltaStates,
    has_context: bool = True,
    rule: DeltaRule = apply_recurrent_rule,
) -> Tensor:
    """Update `states` for requests of equal length, and return `[requests, tokens, H, V]`.

    It reads no tensor on the host, so a graph can capture it. Padding rows return zeros.

    Args:
        qkvz, ba: `[requests, tokens, width]`.
        has_context: Whether to continue from `states`. Otherwise the requests start from zeros.
    """
    channels, z, b, a = split_projections(qkvz, ba, states, weights.interleaved)
    inputs = compute_rule_inputs(channels, b, a, weights, states, has_context)
    output = rule(inputs, states, has_context)
    gated_norm(output, z.unflatten(-1, output.shape[2:]), weights.norm_weight, weights.eps)
    return mask_padding(output, states.state_indices)


def gated_delta_decode(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: DeltaStates,
    output: Tensor,
) -> None:
    """Advance each request by one token, and write its row of `output`.

    `qkvz` and `ba` are `[requests, width]`, and `output` is `[requests, H, V]` and contiguous.
    """
    output.copy_(advance_states(qkvz[:, None], ba[:, None], weights, states)[:, 0])


def gated_delta(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: DeltaStates,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
) -> None:
    """Like `gated_delta_decode`, for any mix of prefills and decodes.

    `query_start_loc` and `seq_lens` are as in `paged_attention`. A request whose tokens are all in
    this batch starts from zeros. Output rows that belong to no request are zeroed.
    """
    output.zero_()
    requests = zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), strict=True)
    for row, ((start, end), seq_len) in enumerate(requests):
        if start < end:
            request = states._replace(state_indices=states.state_indices[row : row + 1])
            rows, has_context = (None, slice(start, end)), seq_len > end - start
            output[rows] = advance_states(qkvz[rows], ba[rows], weights, request, has_context)


def _wrap_kernel(kernel: Callable[..., None]) -> Callable[..., None]:
    """Return the op, which takes the fields of the kernel's two records as flat arguments."""

    def run_op(qkvz: Tensor, ba: Tensor, *rest: Any) -> None:
        kernel(qkvz, ba, DeltaWeights(*rest[:6]), DeltaStates(*rest[6:9]), *rest[9:])

    signature = flatten_signature(inspect.signature(kernel))
    run_op.__signature__ = signature  # type: ignore[attr-defined]
    return run_op


def _add_states(arguments: Arguments, context: CheckContext, num_requests: int = 0) -> None:
    """Give each request a block, in descending order. Every fifth row from the third is padding."""
    num_requests = num_requests or len(arguments["qkvz"])
    for name in DeltaStates._fields[:2]:
        shape = num_requests + 2, *arguments[name].shape[1:]
        dtype = arguments[name].dtype
        values = check_spec.create_random_values(math.prod(shape), dtype, context.generator)
        arguments[name] = values.view(shape)
    indices = torch.arange(num_requests, 0, -1, dtype=torch.int32)
    indices[2::5] = NULL_BLOCK_ID
    arguments["state_indices"] = indices.to(arguments["qkvz"].device)
    # Small inputs would leave the activations linear, and a fast decay would erase the state.
    arguments["qkvz"] *= 4
    arguments["ba"] *= 4
    arguments["a_log"] -= 2


def _add_mixed_batch(arguments: Arguments, context: CheckContext) -> None:
    """Add a batch of at most as many tokens as `qkvz` has. Its two longest requests fill it."""
    num_tokens = len(arguments["qkvz"])
    length = max(num_tokens // 2 - 4, 0)
    # Each request's context length and query length.
    requests = [(9, 1), (0, 1), (0, 1), (1, 2), (0, 2), (0, length), (5, length)][:num_tokens]
    starts = list(accumulate((length for _, length in requests), initial=0))
    arguments["query_start_loc"] = torch.tensor(starts, dtype=torch.int32).clamp(max=num_tokens)
    arguments["seq_lens"] = torch.tensor(list(map(sum, requests)), dtype=torch.int32)
    _add_states(arguments, context, len(requests))


def create_samples(
    weights: DeltaWeights, conv_state: Sample, recurrent_state: Sample
) -> tuple[Any, ...]:
    """Return the `CheckSpec.samples` of either op. `weights` needs only shapes and dtypes."""
    _, num_heads, value_size, _ = recurrent_state.shape
    qkvz_width = conv_state.shape[2] + num_heads * value_size
    return (
        Sample((NUM_TOKENS, qkvz_width), stride=(qkvz_width + 2 * num_heads, 1)),
        Sample((NUM_TOKENS, 2 * num_heads), stride=(qkvz_width + 2 * num_heads, 1)),
        *(Sample(tuple(x.shape), x.dtype) for x in weights[:4]),
        *weights[4:],
        conv_state,
        recurrent_state,
        Sample((NUM_TOKENS, num_heads, value_size)),
    )


_SAMPLE_WEIGHTS: Any = Sample((512, 4)), Sample((4,), torch.float32), Sample((4,)), Sample((64,))
_SAMPLES = create_samples(
    DeltaWeights._make((*_SAMPLE_WEIGHTS, 1e-6, False)),
    Sample((1, 3, 512)),
    Sample((1, 4, 64, 64), torch.float32),
)
# For batches whose states vLLM's kernels update.
GATED_NORM = FusedOp(
    "gated_norm",
    gated_norm,
    lambda *_: [],
    CheckSpec((_SAMPLES[-1], _SAMPLES[-1], _SAMPLE_WEIGHTS[-1], 1e-6)),
    mutated_parameters={"x"},
)
_define_op = functools.partial(
    FusedOp,
    infer_outputs=lambda *_: [],
    mutated_parameters={"conv_state", "recurrent_state", "output"},
    wrap_kernel=_wrap_kernel,
)
GATED_DELTA_DECODE = _define_op(
    "gated_delta_decode",
    gated_delta_decode,
    check=CheckSpec(_SAMPLES, _add_states, {"state_indices"}),
)
GATED_DELTA = _define_op(
    "gated_delta",
    gated_delta,
    check=CheckSpec(_SAMPLES, _add_mixed_batch, {"state_indices", "query_start_loc", "seq_lens"}),
)

"""Build the sampler's inputs, and run vLLM's kernels on them."""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import ReduceOps
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.sample import logit_bias
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.penalties import apply_penalties

from vllm_plugin.devices.cuda.kernels.sampler.records import (
    Advance,
    LogitBias,
    Logprobs,
    Parameters,
    Penalties,
)

LOGPROB_COLUMNS = 21
MAX_MODEL_LEN = 48
DISTRIBUTIONS = "peaked", "flat", "ties", "masked", "nan"


class Request(NamedTuple):
    """One row's sampling parameters and history. A `top_k` of 0 disables it."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    position: int = 7
    num_logprobs: int = -1
    allowed_tokens: tuple = ()
    biases: tuple = ()  # Pairs of a token and its bias.
    stop_tokens: tuple = ()
    min_len: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_tokens: tuple = ()
    output_tokens: tuple = ()


class Inputs(NamedTuple):
    """The arguments of `sample_tokens` after the logits."""

    req_indices: Tensor
    positions: Tensor
    parameters: Parameters
    bias: LogitBias
    penalties: Penalties
    logprobs: Logprobs


def create_inputs(requests, vocab_size, device):
    """Return the inputs for `requests`, whose request indices are their rows in reverse order."""
    by_index, count = requests[::-1], len(requests)

    def collect(field, dtype):
        return torch.tensor([getattr(request, field) for request in by_index], dtype=dtype)

    def pad_lists(lists, width, dtype=torch.int32):
        # The entries beyond a list's length are left from earlier requests.
        table = torch.ones(count, width, dtype=dtype)
        for index, entries in enumerate(lists):
            table[index, : len(entries)] = torch.tensor(entries, dtype=dtype)
        return torch.tensor([len(entries) for entries in lists], dtype=torch.int32), table

    top_k = collect("top_k", torch.int32)
    parameters = Parameters(
        collect("temperature", torch.float32),
        top_k.where((top_k > 0) & (top_k < vocab_size), vocab_size),
        collect("top_p", torch.float32),
        collect("min_p", torch.float32),
        collect("seed", torch.int64),
        collect("num_logprobs", torch.int32),
    )
    bias_width = logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
    bias = LogitBias(
        *pad_lists([r.allowed_tokens for r in by_index], logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS),
        *pad_lists([[token for token, _ in r.biases] for r in by_index], bias_width),
        pad_lists([[x for _, x in r.biases] for r in by_index], bias_width, torch.float32)[1],
        collect("min_len", torch.int32),
        *pad_lists([r.stop_tokens for r in by_index], logit_bias.MAX_NUM_STOP_TOKEN_IDS),
    )
    prompt_mask = torch.zeros(count, -(-vocab_size // 32), dtype=torch.int64)
    output_counts = torch.zeros(count, vocab_size, dtype=torch.int32)
    for index, request in enumerate(by_index):
        for token in request.prompt_tokens:
            prompt_mask[index, token // 32] |= 1 << token % 32
        for token in request.output_tokens:
            output_counts[index, token] += 1
    factors = (collect(field, torch.float32) for field in Penalties._fields[:3])
    penalties = Penalties(*factors, prompt_mask.int(), output_counts)
    outputs = torch.full((count, 2 * LOGPROB_COLUMNS + 1), -7, dtype=torch.int32, device=device)
    token_ids, values, ranks = outputs.split([LOGPROB_COLUMNS, LOGPROB_COLUMNS, 1], 1)
    return Inputs(
        torch.arange(count - 1, -1, -1, device=device),
        torch.tensor([request.position for request in requests], device=device),
        *(record._make(x.to(device) for x in record) for record in (parameters, bias, penalties)),
        Logprobs(token_ids, values.view(torch.float32), ranks[:, 0]),
    )


def create_advance(count, device):
    """Return random request and row state for `count` requests."""

    def create(*shape, dtype=torch.int32):
        return torch.randint(MAX_MODEL_LEN // 2, shape, dtype=dtype, device=device)

    last_tokens, all_tokens = create(count, 1, dtype=torch.int64), create(count, MAX_MODEL_LEN)
    return Advance(
        create(count), create(count), last_tokens, all_tokens, create(count), create(count)
    )


def _iter_tensor_range(*bounds):
    """Replace `range` in the interpreter. A compiled loop's variable is a tensor, not an int."""
    return (tl.full((), value, tl.int32) for value in range(*bounds))


def _reduce_with_numpy_xor(reduction, inputs, original=ReduceOps.apply_impl):
    """Replace `ReduceOps.apply_impl`, which runs the XORs of `tl.sort` one element at a time."""
    if reduction.combine_fn is not tl.standard._xor_combine:
        return original(reduction, inputs)
    data, dtype = inputs[0].handle.data, inputs[0].dtype
    result = np.bitwise_xor.reduce(data, reduction.axis, keepdims=reduction.keep_dims)
    return reduction.to_tensor(result, dtype)


def _apply_top_k_top_p(logits, top_k, top_p):
    """Run vLLM's top-k and top-p kernels. The interpreter can run only one cooperating program."""
    if logits.is_cuda:
        # With padding, all vocabulary sizes share one variant, which takes 20 s to compile.
        padded = torch.nn.functional.pad(logits, (0, -logits.shape[1] % 16), value=-torch.inf)
        topk_topp_triton.apply_top_k_top_p_triton(padded, top_k, top_p)
        logits.copy_(padded[:, : logits.shape[1]])
        return
    buffers = topk_topp_triton.allocate(logits.device, *logits.shape)
    levels, filters = topk_topp_triton.kernel_args(logits, top_k, top_p, True, True, buffers, 1)
    launches = [
        (topk_topp_triton._levels_kernel, (len(logits), levels["splits"]), levels),
        (topk_topp_triton._filter_kernel, (1,), filters),
    ]
    with (
        patch.object(topk_topp_triton, "range", _iter_tensor_range, create=True),
        patch.object(ReduceOps, "apply_impl", _reduce_with_numpy_xor),
    ):
        for kernel, grid, arguments in launches:
            kernel[grid](*map(arguments.get, kernel.arg_names))


def process_with_vllm(logits, inputs):
    """Return the float32 logits after vLLM's kernels from the bias to top-p."""
    indices, positions, parameters, bias, penalties, _ = inputs
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    no_restore, zeros = torch.zeros_like(bias.min_lens), torch.zeros_like(indices)
    logit_bias.apply_logit_bias(logits, indices, positions, *bias[:-1], no_restore, bias[-1])
    apply_penalties(logits, indices, zeros, zeros, *penalties)
    apply_temperature(logits, indices, parameters.temperature)
    apply_min_p(logits, indices, parameters.min_p)
    _apply_top_k_top_p(logits, parameters.top_k[indices], parameters.top_p[indices])
    return logits


def sample_with_vllm(logits, inputs):
    """Return the tokens that vLLM's kernels sample."""
    indices, positions, parameters = inputs[:3]
    processed = process_with_vllm(logits, inputs)
    arguments = indices, parameters.temperature, parameters.seeds, positions
    return gumbel_sample(processed, *arguments, apply_temperature=False, is_drafting=False)


def create_logits(distribution, row_count, vocab_size, generator):
    """Return float32 logits on the CPU that follow one of `DISTRIBUTIONS`."""
    logits = torch.randn(row_count, vocab_size, generator=generator)
    uniform = torch.rand(row_count, vocab_size, generator=generator)
    match distribution:
        case "peaked":  # As in a trained model, low token ids are more probable.
            return 2 * logits - torch.arange(1, vocab_size + 1).log() + 12
        case "flat":  # As with dummy weights.
            return 0.02 * logits
        case "ties":  # This includes both 0.0 and -0.0.
            return logits.clamp(max=1).round()
        case "masked":  # As with structured output: fewer finite logits than a large top-k.
            is_kept = uniform <= uniform.kthvalue(min(40, vocab_size), 1, keepdim=True).values
            return (3 * logits).where(is_kept, -torch.inf)
        case "nan":
            return (3 * logits).where(uniform < 0.9, torch.nan)
    raise ValueError(f"distribution={distribution!r} is not one of {DISTRIBUTIONS}")

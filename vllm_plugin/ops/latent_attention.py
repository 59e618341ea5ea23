"""Multi-head latent attention (MLA), and the norm, rotary embedding and cache write before it.

An MLA layer caches two vectors per token, which all heads share: a latent, which `kv_b_proj`
expands to each head's key and value, and a rotary key, which is appended to each head's key.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import _resolve_layer_name

from vllm_plugin.ops import check_spec, rotary
from vllm_plugin.ops.attention import QUERY_CHUNK_ROWS, QUERY_FACTOR, build_block_table
from vllm_plugin.ops.check_spec import NUM_TOKENS, Arguments, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, describe_like
from vllm_plugin.ops.norms import normalize_float


class LatentInputs(NamedTuple):
    """The tensors that an MLA layer's norm and rotary embedding read.

    Attributes:
        query: `[tokens, heads, head_size]`, each token's heads adjacent in memory. The last
            `rotary_dim` elements of each head are rotated.
        latent: `[tokens, latent_dim]`, before its RMS norm.
        key: `[tokens, rotary_dim]`. In it and in `query`, adjacent elements form a pair.
        cos_sin: `[positions, rotary_dim]` and contiguous: each pair's cosine, then each one's sine.
        positions: int64 and contiguous.
    """

    query: Tensor
    latent: Tensor
    key: Tensor
    norm_weight: Tensor
    cos_sin: Tensor
    positions: Tensor


class LatentCache(NamedTuple):
    """The destination of an MLA layer's cache write. All are None if there is nothing to store.

    Attributes:
        latents, keys: `[blocks, block_size, width]`, with any strides but the last, which is 1.
        slot_mapping: As in `rotary.kv_write`.
    """

    latents: Tensor | None = None
    keys: Tensor | None = None
    slot_mapping: Tensor | None = None


def split_latent_cache(kv_cache: Tensor, latent_dim: int) -> tuple[Tensor, Tensor]:
    """Return the latents and the rotary keys of a cache in vLLM's layout: side by side."""
    return kv_cache[..., :latent_dim], kv_cache[..., latent_dim:]


def latent_rope_kv_write(
    inputs: LatentInputs, eps: float, cache: LatentCache
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated query, the normalised latent and the rotated key. Store the last two."""
    cos, sin = inputs.cos_sin[inputs.positions, None].float().chunk(2, dim=-1)

    def rotate_pairs(heads: Tensor) -> Tensor:
        even, odd = heads[..., ::2].float(), heads[..., 1::2].float()
        pairs = torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1)
        return pairs.flatten(-2).to(heads.dtype)

    plain, rotated = inputs.query.tensor_split([-inputs.key.shape[1]], dim=-1)
    latent = normalize_float(inputs.latent, inputs.norm_weight, eps, "rms").to(plain.dtype)
    key = rotate_pairs(inputs.key[:, None])[:, 0]
    if cache.latents is not None and cache.keys is not None and cache.slot_mapping is not None:
        (tokens,) = (cache.slot_mapping >= 0).nonzero(as_tuple=True)
        slots, block_size = cache.slot_mapping[tokens], cache.keys.shape[1]
        entries = slots // block_size, slots % block_size
        cache.latents[entries], cache.keys[entries] = latent[tokens], key[tokens]
    return torch.cat((plain, rotate_pairs(rotated)), dim=-1), latent, key


def latent_attention(
    query: Tensor,
    kv_cache: Tensor,
    up_weight: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    output: Tensor,
) -> None:
    """Write causal MLA to `output`, for any mix of prefills and decodes.

    A kernel need not expand the latents: it may multiply the queries by the keys' part of
    `up_weight`, attend to the cache directly, and multiply the result by the values' part.

    Args:
        query: `[tokens, heads, head_size]`, as `latent_rope_kv_write` returns it.
        kv_cache: `[blocks, block_size, latent_dim + rotary_dim]`.
        up_weight: `[heads * (head_size - rotary_dim + value_size), latent_dim]`, the weight of
            `kv_b_proj`. Each head's key rows precede its value rows.
        block_table, query_start_loc, seq_lens: As in `paged_attention`.
        output: `[tokens, heads, value_size]`. Padding rows are zeroed.
    """
    block_size, num_heads, value_size = kv_cache.shape[1], *output.shape[1:]
    output.zero_()
    requests = zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), strict=True)
    for request, ((start, end), seq_len) in enumerate(requests):
        positions = torch.arange(seq_len, device=query.device)
        entries = kv_cache[block_table[request, positions // block_size], positions % block_size]
        latents, rotary_keys = split_latent_cache(entries.float(), up_weight.shape[1])
        expanded = (latents @ up_weight.float().T).unflatten(1, (num_heads, -1))
        keys, values = expanded.tensor_split([-value_size], dim=-1)
        keys = torch.cat((keys, rotary_keys[:, None].expand(-1, num_heads, -1)), dim=-1)
        for first in range(start, end if seq_len else start, QUERY_CHUNK_ROWS):
            rows = slice(first, min(first + QUERY_CHUNK_ROWS, end))
            scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys) * scale
            query_positions = positions[seq_len - (end - first) :][: scores.shape[1]]
            scores.masked_fill_(positions > query_positions[:, None], -torch.inf)
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def _wrap_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return the op, which looks up the layer's cache at call time to hide it from compilers."""

    def run_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        *tensors, eps, layer_name = arguments
        _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
        cache = LatentCache()
        if slots is not None and kv_cache.numel():
            # vLLM's own implementations have no such method.
            split_cache = getattr(layer.impl, "split_cache", split_latent_cache)
            latents, keys = split_cache(kv_cache, layer.kv_lora_rank)
            cache = LatentCache(latents, keys, slots)
        query, latent, key = kernel(LatentInputs(*tensors), eps, cache)
        # Attention takes the empty tensor, which orders it after the write.
        return query, latent, key, key.new_empty(0)

    rotary.set_layer_signature(run_op, latent_rope_kv_write)
    return run_op


def _add_empty_cache(arguments: Arguments, context: CheckContext) -> None:
    rotary.draw_positions(arguments, context, limit=len(arguments["cos_sin"]))
    latent, key = arguments["latent"], arguments["key"]
    slot_mapping, num_blocks = rotary.create_check_slots(len(key), context)
    shape = num_blocks, context.block_size
    arguments["latents"] = latent.new_zeros(*shape, latent.shape[1])
    arguments["keys"] = key.new_zeros(*shape, key.shape[1])
    arguments["slot_mapping"] = slot_mapping.to(key.device)


def _add_batch(arguments: Arguments, context: CheckContext) -> None:
    """Add the cache and the index tensors of `context.batch` to `latent_attention`'s arguments."""
    query, weight, batch = arguments["query"], arguments["up_weight"], context.batch
    # The expanded keys get the size of the rotary ones, and the scores a fixed spread.
    weight *= (12 / weight.shape[1]) ** 0.5
    query *= QUERY_FACTOR / (arguments["scale"] * query.shape[2] ** 0.5)
    table = build_block_table(batch, context.block_size)
    shape = torch.Size((int(table.max()) + 1, context.block_size, arguments["kv_cache"].shape[2]))
    values = check_spec.create_random_values(shape.numel(), query.dtype, context.generator)
    query_starts = [0, *accumulate(request.query_len for request in batch)]
    arguments["kv_cache"], arguments["block_table"] = values.view(shape), table.to(query.device)
    arguments["query_start_loc"] = table.new_tensor(query_starts, device=query.device)
    arguments["seq_lens"] = table.new_tensor([r.seq_len for r in batch], device=query.device)


_QUERY, _OUTPUT = Sample((NUM_TOKENS, 4, 96)), Sample((NUM_TOKENS, 4, 48))
_LATENT, _KEY = (
    Sample((NUM_TOKENS, 128), stride=(192, 1)),
    Sample((NUM_TOKENS, 64), stride=(192, 1)),
)
_POSITIONS = Sample((NUM_TOKENS,), torch.int64)
LATENT_ROPE_KV_WRITE = FusedOp(
    "latent_rope_kv_write",
    latent_rope_kv_write,
    lambda *inputs: [*map(describe_like, inputs[:3]), ((0,), inputs[0].dtype)],
    CheckSpec(
        (_QUERY, _LATENT, _KEY, Sample((128,)), Sample((99, 64)), _POSITIONS, 1e-5),
        _add_empty_cache,
        LatentCache._fields,
        compile_variants=[LatentCache()._asdict()],  # The profiling run has no cache.
    ),
    mutated_parameters={"latents", "keys"},
    wrap_kernel=_wrap_kernel,
)
# The CPU's MLA layer calls this op directly, outside the traced graph.
LATENT_ATTENTION = FusedOp(
    "latent_attention",
    latent_attention,
    lambda *_: [],
    CheckSpec(
        # The cache's spec gives only the width of an entry.
        (_QUERY, Sample((1, 1, 192)), Sample((4 * 80, 128)), 0.125, _OUTPUT),
        _add_batch,
        generated_parameters={"block_table", "query_start_loc", "seq_lens"},
        per_row=True,
    ),
    mutated_parameters={"output"},
)

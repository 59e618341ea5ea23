"""Paged attention, alone and fused with the rotary embedding and KV write before it."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import (
    get_attention_context,
    unified_attention_with_output,
)
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import _resolve_layer_name

from vllm_plugin.ops import ATTENTION_OP, cache_format, check_spec, rotary
from vllm_plugin.ops.check_spec import Arguments, CheckBatch, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.rotary import SAMPLE_QUERY, PagedCache, RotaryInputs, RotaryOptions

# The upper bound of `Softmax.max_query_len`. No block of a KV cache is shorter.
MAX_QUERY_LEN = 16
# Query rows processed at a time, which bounds the size of a prefill's scores.
QUERY_CHUNK_ROWS = 128
# With queries as small as the keys, attention would be a plain average whatever their product.
QUERY_FACTOR = 16
# Scales the cached values that no query may read, so that one outweighs thousands of the others.
MASKED_VALUE_FACTOR = 4000
# With an FP8 cache: an element of a query or of a new key may have been rounded the other way.
FP8_RTOL = 3e-2
_SOFTMAX_SAMPLES = 0.125, 0, 0.0
_SAMPLE_CACHE = Sample((1, 2, 1, 128))  # It gives only the number of KV heads.
_SAMPLE_EXTRAS = Sample((4,)), Sample((check_spec.NUM_TOKENS,), torch.int32)


class Softmax(NamedTuple):
    """The parameters of plain causal attention.

    Attributes:
        window: A token attends to itself and to the `window - 1` before it. 0 means no window.
        soft_cap: The bound of the scores' tanh cap. 0 means no cap.
        has_sinks: Whether the layer has `DecodeBatch.sinks`.
        max_query_len: The most tokens of one request for which `rope_attention` runs its kernel.
    """

    scale: float
    window: int
    soft_cap: float
    has_sinks: bool = False
    max_query_len: int = 1


class DecodeBatch(NamedTuple):
    """The KV cache and the metadata of a batch in which each request has one token or a few.

    Attributes:
        kv_cache, slot_mapping: As in `rotary.kv_write`.
        block_table, seq_lens: int32. A request's length includes its new tokens.
        sinks: As in `paged_attention`. Like the cache, they belong to the layer and are not in the
            traced graph.
        query_start_loc: As in `paged_attention`, or None if each request has one token.
        query_scale, key_scale, value_scale: As in `PagedCache`.
    """

    kv_cache: Tensor
    slot_mapping: Tensor
    block_table: Tensor
    seq_lens: Tensor
    sinks: Tensor | None = None
    query_start_loc: Tensor | None = None
    query_scale: Tensor | None = None
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None

    def get_destination(self, shares_cache: bool) -> PagedCache:
        """Return the argument of `rope_kv_write` for this batch."""
        kv_cache, slots = (None, None) if shares_cache else (self.kv_cache, self.slot_mapping)
        return PagedCache(kv_cache, slots, self.query_scale, self.key_scale, self.value_scale)

    def get_query_starts(self) -> Tensor:
        """Return `query_start_loc`, also if each request has one token."""
        if self.query_start_loc is not None:
            return self.query_start_loc
        return torch.arange(len(self.seq_lens) + 1).to(self.seq_lens)


def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    output: Tensor,
    sinks: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> None:
    """Write causal grouped-query attention to `output`, for any mix of prefills and decodes.

    `query` and `output` are `[tokens, heads, head_size]`, each token's heads adjacent in memory.
    `kv_cache` is as in `rotary.kv_write`, and the scalars are as in `Softmax`. The rest are int32:
    `block_table` is `[requests, blocks]`, `query_start_loc` has `requests + 1` entries, and
    `seq_lens` counts the new tokens, which must already be in the cache. Output rows that belong
    to no request, or to one of length 0, are zeroed.

    `sinks` has one more score for each query head, whose value is zero. `key_ends` is int32, with
    an entry for each token: the token also attends to its request's later keys below that position.
    """
    _, num_kv_heads, block_size, _ = kv_cache.shape
    output.zero_()
    requests = zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), strict=True)
    for request, ((start, end), seq_len) in enumerate(requests):
        for first in range(start, end if seq_len else start, QUERY_CHUNK_ROWS):
            last = min(first + QUERY_CHUNK_ROWS, end)
            # The positions of these query rows, and of all the keys that one of them attends to.
            first_query, key_end = seq_len - (end - first), seq_len - (end - last)
            first_key = max(first_query + 1 - window, 0) if window else 0
            positions = torch.arange(first_query, key_end, device=query.device)[:, None]
            row_ends = positions + 1
            if key_ends is not None:
                row_ends = row_ends.maximum(key_ends[first:last, None]).clamp(max=seq_len)
                key_end = int(row_ends.max())
            visible = torch.arange(first_key, key_end, device=query.device)
            cached = kv_cache[block_table[request, visible // block_size], :, visible % block_size]
            keys, values = cached.float().transpose(0, 1).chunk(2, dim=-1)
            queries = query[first:last].float().unflatten(1, (num_kv_heads, -1))
            scores = torch.einsum("qhgd,hkd->hgqk", queries, keys) * scale
            if soft_cap:
                scores = torch.tanh(scores / soft_cap) * soft_cap
            is_masked = (visible >= row_ends) | (positions - visible >= (window or key_end))
            weights = scores.masked_fill_(is_masked, -torch.inf).softmax(-1)
            if sinks is not None:
                sink_scores = sinks.float().view(num_kv_heads, -1, 1, 1)
                weights *= (scores.logsumexp(-1, keepdim=True) - sink_scores).sigmoid()
            attended = torch.einsum("hgqk,hkd->qhgd", weights, values)
            output[first:last] = attended.flatten(1, 2)


def rope_attention(
    inputs: RotaryInputs,
    options: RotaryOptions,
    softmax: Softmax,
    output: Tensor,
    batch: DecodeBatch,
) -> None:
    """Run `rope_kv_write`, then write attention to `output`, which is contiguous.

    A kernel may leave undefined the rows of padding: requests of length 0, and rows past the last.
    """
    query, _ = rotary.rope_kv_write(inputs, options, batch.get_destination(options.shares_cache))
    kv_cache = batch.kv_cache
    if options.quantizes_query:
        query = cache_format.dequantize(query, batch.query_scale)
    if options.cache_dtype:
        keys, values = kv_cache.transpose(1, 2).chunk(2, -1)
        keys = cache_format.dequantize(keys, batch.key_scale)
        values = cache_format.dequantize(values, batch.value_scale)
        kv_cache = torch.cat((keys, values), -1).transpose(1, 2)
    layout = batch.block_table, batch.get_query_starts(), batch.seq_lens
    paged_attention(query, kv_cache, *layout, *softmax[:3], output, batch.sinks)


def is_decode_batch(metadata: Any, max_query_len: int = 1) -> bool:
    """Return whether `rope_attention` runs its own kernel for a layer's attention `metadata`.

    The kernel reads only `block_table`, `seq_lens` and `query_start_loc`. Neither the number of
    requests nor their lengths may affect the result: a full step relies on it when it skips vLLM's
    other metadata. `max_query_len` is that of the layer's `Softmax`.
    """
    return bool(metadata) and metadata.max_query_len <= max_query_len and metadata.causal is True


def _wrap_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return the op, which looks up the layer's cache and batch at call time, as vLLM does.

    A small batch need not be a decode step. For any other, the op runs `rope_kv_write` and vLLM's
    attention. vLLM replays a graph only for batches within the `max_query_len` of its capture.
    """

    def run_op(*arguments: Any) -> None:
        rotary_arguments, (output, layer_name) = arguments[:-7], arguments[-2:]
        metadata, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
        inputs, options = rotary.unpack_rotary_arguments(arguments)
        softmax = Softmax._make(arguments[-7:-2])
        if slots is not None and is_decode_batch(metadata, softmax.max_query_len):
            scales = cache_format.get_scales(layer) if options.cache_dtype else ()
            kv_cache = kv_cache.view(options.cache_dtype) if options.cache_dtype else kv_cache
            sinks = layer.impl.sinks if softmax.has_sinks else None
            query_starts = metadata.query_start_loc if metadata.max_query_len > 1 else None
            tables = slots, metadata.block_table, metadata.seq_lens
            batch = DecodeBatch(kv_cache, *tables, sinks, query_starts, *scales)
            kernel(inputs, options, softmax, output, batch)
        else:
            query, key, _ = rotary.ROPE_KV_WRITE.target(*rotary_arguments, layer_name)
            unified_attention_with_output(query, key, inputs.value, output, layer_name)

    rotary.set_layer_signature(run_op, rope_attention)
    return run_op


def build_block_table(batch: CheckBatch, block_size: int) -> Tensor:
    """Return a table that gives each request blocks in descending order. Block 0 is unused."""
    counts = [cdiv(request.seq_len, block_size) for request in batch]
    table = torch.zeros(len(batch), max(counts) + 1, dtype=torch.int32)
    for row, (count, last_block) in enumerate(zip(counts, accumulate(counts), strict=True)):
        table[row, :count] = last_block - torch.arange(count)
        if batch[row].shares_prefix:
            table[row, : counts[row - 1]] = table[row - 1, : counts[row - 1]]
    return table


def _add_batch(arguments: Arguments, context: CheckContext, is_decode: bool = False) -> None:
    """Add the KV cache and the index tensors of `context.batch` to an attention op's arguments."""
    rotary.draw_positions(arguments, context)
    query, window = arguments["query"], arguments["window"]
    batch, block_size, head_size = context.batch, context.block_size, query.shape[2]
    # The scores get the same spread whatever the model's scale is.
    factor = QUERY_FACTOR / (arguments["scale"] * head_size**0.5)
    arguments["query" if arguments.get("query_weight") is None else "query_weight"] *= factor
    table = build_block_table(batch, block_size)
    num_blocks = int(table.max()) + 1
    value_factors = torch.full((num_blocks * block_size,), float(MASKED_VALUE_FACTOR))
    query_starts = list(accumulate((request.query_len for request in batch), initial=0))
    slots = torch.full((query_starts[-1],), -1)
    for row, (seq_len, query_len, _) in enumerate(batch):
        if seq_len:
            first_key = max(seq_len - query_len + 1 - window, 0) if window else 0
            positions = torch.arange(first_key, seq_len)
            visible = table[row, positions // block_size] * block_size + positions % block_size
            value_factors[visible] = 1
            slots[query_starts[row] : query_starts[row + 1]] = visible[len(visible) - query_len :]
            if first_key:  # So that a window which is one token too short changes the result.
                value_factors[visible[0]] = window**0.5
    if is_decode and not arguments["shares_cache"]:
        value_factors[slots[slots >= 0]] = MASKED_VALUE_FACTOR
    num_kv_heads = arguments["key" if is_decode else "kv_cache"].shape[1]
    shape = num_blocks, num_kv_heads, block_size, 2 * head_size
    values = check_spec.create_random_values(math.prod(shape), query.dtype, context.generator)
    arguments["kv_cache"] = cache = values.view(shape)
    cache[..., head_size:] *= value_factors.view(num_blocks, 1, block_size, 1).to(cache)
    indices = {
        "slot_mapping": slots,
        "block_table": table,
        "query_start_loc": torch.tensor(query_starts, dtype=torch.int32),
        "seq_lens": torch.tensor([request.seq_len for request in batch], dtype=torch.int32),
    }
    arguments.update({name: x.to(query.device) for name, x in indices.items()})
    if arguments.get("has_sinks"):  # Large enough to matter beside thousands of keys.
        arguments["sinks"] = torch.linspace(-2, 12, query.shape[1]).to(query)
    if (key_ends := arguments.get("key_ends")) is not None:
        # The middle third of each request's query tokens is bidirectional.
        for (seq_len, query_len, _), end in zip(batch, indices["query_start_loc"][1:], strict=True):
            third = query_len // 3
            key_ends[end - 2 * third : end - third] = seq_len - third


def _add_decode_batch(arguments: Arguments, context: CheckContext) -> None:
    """Add each field of a `DecodeBatch` for `context.batch`."""
    arguments["sinks"] = None
    _add_batch(arguments, context, is_decode=True)
    if all(request.query_len == 1 for request in context.batch):
        arguments["query_start_loc"] = None
    rotary.add_check_scales(arguments)
    if dtype := arguments["cache_dtype"]:
        cache = arguments["kv_cache"]
        quantized = arguments["kv_cache"] = torch.empty_like(cache, dtype=dtype)
        halves = (x.transpose(1, 2).chunk(2, -1) for x in (cache, quantized))
        for source, half, name in zip(*halves, ("key_scale", "value_scale"), strict=True):
            half.copy_(cache_format.quantize_entries(source, arguments[name], dtype))


def _clear_padding_rows(arguments: Arguments) -> None:
    batch = DecodeBatch._make(arguments[name] for name in DecodeBatch._fields)
    is_padding = (batch.seq_lens == 0).repeat_interleave(batch.get_query_starts().diff())
    arguments["output"][len(is_padding) :] = 0
    arguments["output"][: len(is_padding)][is_padding] = 0


# The CPU's attention layer calls this op directly, outside the traced graph.
PAGED_ATTENTION = FusedOp(
    "paged_attention",
    paged_attention,
    lambda *_: [],
    CheckSpec(
        (SAMPLE_QUERY, _SAMPLE_CACHE, *_SOFTMAX_SAMPLES, SAMPLE_QUERY, *_SAMPLE_EXTRAS),
        _add_batch,
        generated_parameters={"block_table", "query_start_loc", "seq_lens"},
        per_row=True,  # A long request's average is far smaller than a short one's.
        kv_cache_parameter="kv_cache",
        window_parameter="window",
    ),
    mutated_parameters={"output"},
)
ROPE_ATTENTION = FusedOp(
    "rope_attention",
    rope_attention,
    lambda *_: [],
    replace(
        PAGED_ATTENTION.check,
        samples=(*rotary.ROTARY_SAMPLES, *_SOFTMAX_SAMPLES, True, 4, SAMPLE_QUERY),
        complete_inputs=_add_decode_batch,
        rtol=lambda arguments: FP8_RTOL if arguments["cache_dtype"] else 0.0,
        generated_parameters=DecodeBatch._fields,
        clear_undefined=_clear_padding_rows,
    ),
    mutated_parameters={"output", "kv_cache"},
    wrap_kernel=_wrap_kernel,
    wrapped_op=ATTENTION_OP,
    inner_ops=(rotary.ROPE_KV_WRITE,),
    float32_parameters=rotary.ROPE_KV_WRITE.float32_parameters,
)

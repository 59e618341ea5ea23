"""Decode attention for a few tokens per request, such as those that speculative decoding verifies.

The query heads of one KV head, of all of a request's tokens, are the rows of a matrix, so that they
share each load of the cache. A program takes one chunk of those rows and one split of the cached
tokens. The first split also attends to the request's new tokens, from registers. As in
`decode_attention`, no plain load of the cache includes a token of this step.
"""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_plugin.devices.cuda.kernels import attention_loop as loop
from vllm_plugin.devices.cuda.kernels import launch, rotary
from vllm_plugin.devices.cuda.kernels.attention_loop import LOG2_E, MIN_SCORE
from vllm_plugin.devices.cuda.kernels.rotary import load_pairs, load_weights, rotate_heads
from vllm_plugin.ops.attention import MAX_QUERY_LEN, DecodeBatch
from vllm_plugin.ops.rotary import RotaryInputs

# The keys of the tile that holds a request's new tokens.
NEW_TILE = tl.constexpr(MAX_QUERY_LEN)
# The partial results that one iteration of the merge holds in registers.
MERGED_ENTRIES = tl.constexpr(16384)


@triton.jit
def _load_lengths(batch: DecodeBatch, request: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the first token of `request`, its count of new tokens, and that of its cached ones."""
    first_token = tl.load(batch.query_start_loc + request, mask, 0)
    query_len = tl.load(batch.query_start_loc + request + 1, mask, 0) - first_token
    seq_len = tl.load(batch.seq_lens + request, mask, 0)
    query_len = tl.minimum(query_len, seq_len)  # Padding has rows, but a length of 0.
    return first_token, query_len, seq_len - query_len


@triton.jit
def _find_unwritten(
    batch: DecodeBatch,
    lengths: tl.tuple,
    block_ids: tl.tensor,
    bounds: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Return which requests have a new token in a block that this split reads.

    Through the prefix cache, a request can share a block that another fills in this same step. A
    request's new tokens are in at most two blocks, those of the first and of the last.
    """
    first_tokens, query_lens, cached_lens = lengths
    first = tl.maximum(cached_lens, bounds[0])
    last = tl.minimum(cached_lens + query_lens, bounds[1]) - 1
    in_split = first <= last
    is_unwritten = in_split & False
    for index in tl.static_range(2):
        position = last if index else first
        slots = tl.load(batch.slot_mapping + first_tokens + (position - cached_lens), in_split, -1)
        blocks = tl.load(block_ids + position // PLAN.block_size, in_split, 0)
        is_unwritten |= (slots >= 0) & (blocks == slots // PLAN.block_size)
    return is_unwritten


@triton.jit
def _locate_new_tokens(
    batch: DecodeBatch, lengths: tl.tuple, paging: tl.tuple, HEAD: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    """Return a request's tokens as a column, the addresses of their keys, and the mask of those.

    The rows past its last token repeat that one, and are masked.
    """
    index, column = tl.arange(0, NEW_TILE)[:, None], rotary.get_columns(NEW_TILE, HEAD.block)
    tokens = lengths[0] + tl.minimum(index, lengths[1] - 1)
    slots = tl.load(batch.slot_mapping + tokens)
    entries = paging[0] + rotary.get_slot_offset(slots, paging[2], PLAN.block_size) + column
    return tokens, entries, (index < lengths[1]) & (slots >= 0) & (column < HEAD.size)


@triton.jit
def _write_new_tokens(
    located: tl.tuple, sources: tl.tuple, is_writer: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Return the keys and values of the tokens of `located`, and store them if `is_writer`."""
    tokens, entries, mask = located
    column = rotary.get_columns(NEW_TILE, HEAD.block)
    keys, values, _ = loop.compute_new_token(tokens, sources, column, HEAD)
    tl.store(entries, keys, mask & is_writer)
    tl.store(entries + HEAD.size, values, mask & is_writer)
    return keys, values


@triton.jit
def _is_visible(
    key_position: tl.tensor, end: tl.tensor, query_position: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Return whether each row's query attends to each key, of those below `end`."""
    mask = key_position[None, :] < end
    if PLAN.window:
        mask &= query_position - key_position[None, :] < PLAN.window
    return mask


@functools.partial(
    launch.Launcher, do_not_specialize=["table_stride", "split_budget", "min_split_tiles"]
)
def verify_kernel(
    num_requests: tl.tensor,
    inputs: RotaryInputs,
    batch: DecodeBatch,
    outputs: tl.tuple,
    scalars: tl.tuple,
    HEAD: tl.constexpr,
    cache_strides: tl.tuple,
    table_stride: tl.tensor,
    split_budget: tl.tensor,
    min_split_tiles: tl.tensor,
    scale: tl.tensor,
    PLAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Attend to one split of one request's context, for one chunk of a KV head's queries."""
    out, partials, counters = outputs
    group: tl.constexpr = HEAD.num_heads // HEAD.num_kv_heads
    TILE: tl.constexpr = PLAN.tile
    ROWS: tl.constexpr = PLAN.rows
    lane, program = tl.program_id(0), tl.program_id(1)
    head, chunk = lane // PLAN.num_chunks, lane % PLAN.num_chunks

    requests = tl.arange(0, PLAN.max_requests)
    all_lengths = _load_lengths(batch, requests, requests < num_requests)
    limits = split_budget, min_split_tiles
    request, first_program, splits = loop.assign_splits(all_lengths[2], num_requests, limits, PLAN)
    lengths = _load_lengths(batch, request, request < num_requests)
    first_token, query_len, cached_len = lengths
    # A program without work exits at once, so that the next kernel can start to load its weights.
    if chunk * ROWS >= query_len * group:
        if USE_PDL and program == 0:  # All requests may be padding.
            gdc_wait()
        return
    split, num_splits = program - first_program, loop.sum_where(splits, requests == request)
    start, end = loop.get_split_bounds(cached_len, split, num_splits, PLAN)

    row = chunk * ROWS + tl.arange(0, ROWS)
    is_row = (row < query_len * group)[:, None]
    # The rows past the request's last repeat its last token, and are not stored.
    index = tl.minimum(row // group, query_len - 1)[:, None]
    query_head = (head * group + row % group)[:, None]
    column = rotary.get_columns(ROWS, HEAD.block)
    query_weights, key_weights, scales = None, None, None
    if inputs.query_weight is not None:
        query_weights = load_weights(inputs.query_weight, query_head, True, column, HEAD)
        key_columns = rotary.get_columns(NEW_TILE, HEAD.block)
        key_weights = load_weights(inputs.key_weight, head, True, key_columns, HEAD)
    if HEAD.cache_limit:
        scales = rotary.load_scales(batch, head, HEAD)
    block_ids = batch.block_table + request * table_stride
    paging = batch.kv_cache + head.to(tl.int64) * cache_strides[1], block_ids, cache_strides
    is_unwritten = _find_unwritten(batch, all_lengths, block_ids, (start, end), PLAN)
    if USE_PDL:
        loop.prefetch_tiles(paging, start, end, HEAD, PLAN)
    num_unwritten = tl.sum(is_unwritten.to(tl.int32))
    shares_block = num_unwritten > 0
    position, early_end = start + tl.arange(0, TILE), tl.where(shares_block, start, end)
    if PLAN.loads_first_tile:
        tile = loop.load_tile(paging, position, early_end, HEAD, PLAN)
    located = _locate_new_tokens(batch, lengths, paging, HEAD, PLAN)
    if USE_PDL:
        gdc_launch_dependents()  # As late as in `decode_kernel`.
        gdc_wait()

    token = first_token + index
    query = inputs.query + token * scalars.query_stride
    query_pairs = load_pairs(query + query_head * HEAD.query_stride, True, column, HEAD)
    cos_sin = rotary.load_cos_sin(inputs, scalars, token, column, HEAD)
    key, value = inputs.key + head * HEAD.key_stride, inputs.value + head * HEAD.value_stride
    sources = inputs, scalars, key, value, key_weights, scales
    if HEAD.shares_cache:
        _, entries, is_stored = located
        new_tile = tl.load(entries, is_stored, 0.0), tl.load(entries + HEAD.size, is_stored, 0.0)
    else:
        new_tile = _write_new_tokens(located, sources, (split == 0) & (chunk == 0), HEAD)
    queries = rotate_heads(
        query_pairs, query_weights, cos_sin, scalars.eps, query, HEAD.num_heads, HEAD
    )
    if HEAD.cache_limit:
        queries, scale = loop.quantize_queries(queries, scales, scale, HEAD)

    query_position = cached_len + index
    new_end = tl.where(split == 0, query_position + 1, 0)
    mask = _is_visible(cached_len + tl.arange(0, NEW_TILE), new_end, query_position, PLAN)
    state = (
        tl.full((ROWS,), MIN_SCORE, tl.float32),
        tl.zeros((ROWS, NEW_TILE), tl.float32),
        tl.zeros(column.shape, tl.float32),
    )
    max_score, new_weights, accumulator = loop.attend_tile(
        state, queries, new_tile, mask, scale, PLAN.soft_cap
    )
    weight_sums = tl.where((position == start)[None, :], tl.sum(new_weights, 1)[:, None], 0.0)
    state = max_score, weight_sums, accumulator
    if batch.sinks is not None:
        sinks = tl.load(batch.sinks + head * group + row % group, split == 0, -float("inf"))
        state = loop.add_sinks(state, sinks.to(tl.float32) * LOG2_E, position == start)
    loop_start = start
    if PLAN.loads_first_tile:
        mask = _is_visible(position, early_end, query_position, PLAN)
        state = loop.attend_tile(state, queries, tile, mask, scale, PLAN.soft_cap)
        loop_start = tl.where(shares_block, start, start + TILE)
    if not HEAD.shares_cache and shares_block:
        # The block's owner writes the same values, so it does not matter whose are read.
        other = -1
        for _index in tl.range(0, num_unwritten, num_stages=1):
            other = tl.min(tl.where(is_unwritten & (requests > other), requests, num_requests))
            other_lengths = _load_lengths(batch, other, True)
            other_tokens = _locate_new_tokens(batch, other_lengths, paging, HEAD, PLAN)
            _write_new_tokens(other_tokens, sources, True, HEAD)
        tl.debug_barrier()
    for tile_start in range(loop_start, end, TILE):
        positions = tile_start + tl.arange(0, TILE)
        next_tile = loop.load_tile(paging, positions, end, HEAD, PLAN)
        is_key = _is_visible(positions, end, query_position, PLAN)
        state = loop.attend_tile(state, queries, next_tile, is_key, scale, PLAN.soft_cap)
    max_score, weights, accumulator = state
    weight_sum = tl.sum(weights, 1)
    # A later token's window may hold none of this split's keys. Otherwise the largest weight is 1.
    result = accumulator / tl.where(weight_sum == 0, 1.0, weight_sum)[:, None]
    if HEAD.cache_limit:
        result = loop.dequantize_result(result, scales)

    out += (token * HEAD.num_heads + query_head) * HEAD.size
    if num_splits == 1:
        tl.store(out + column, result, is_row & (column < HEAD.size))
        return
    split_stride: tl.constexpr = ROWS * (HEAD.block + 4)
    partials += (lane * tl.num_programs(1) + first_program) * split_stride
    partials += tl.arange(0, ROWS)[:, None] * (HEAD.block + 4)
    entry = partials + split * split_stride
    tl.store(entry + column, result)
    tl.store(entry + HEAD.block, (max_score + tl.log2(weight_sum))[:, None])
    if launch.is_last_to_finish(counters + request * tl.num_programs(0) + lane, num_splits):
        merged = loop.merge_splits(partials, split_stride, num_splits, MERGED_ENTRIES, HEAD)
        tl.store(out + column, merged, is_row & (column < HEAD.size))

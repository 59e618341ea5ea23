"""A decode step's attention in one launch: QK-norm, rotary embedding, KV write and softmax.

Plain loads of the cache exclude the step's own tokens, which another program may be writing. A
layer that shares another's cache stores nothing, and reads those tokens only after its wait.
"""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_plugin.devices.cuda.kernels import attention_loop as loop
from vllm_plugin.devices.cuda.kernels import launch, rotary
from vllm_plugin.devices.cuda.kernels.attention_loop import LOG2_E, MIN_SCORE
from vllm_plugin.devices.cuda.kernels.rotary import load_pairs, load_weights, rotate_heads
from vllm_plugin.ops.attention import DecodeBatch
from vllm_plugin.ops.rotary import RotaryInputs

# The partial results that one iteration of the merge holds in registers.
MERGED_ENTRIES = tl.constexpr(8192)


@triton.jit
def _store_token(
    paging: tl.tuple,
    slot: tl.tensor,
    new_token: tl.tuple,
    column: tl.tensor,
    HEAD: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Store a result of `compute_new_token`. All its rows are equal, so the first is stored."""
    entries = paging[0] + rotary.get_slot_offset(slot, paging[2], PLAN.block_size) + column
    mask = (tl.arange(0, column.shape[0])[:, None] == 0) & (column < HEAD.size) & (slot >= 0)
    tl.store(entries, new_token[0], mask)
    tl.store(entries + HEAD.size, new_token[1], mask)


@triton.jit
def _store_merged(
    partials: tl.tensor, num_splits: tl.tensor, out: tl.tensor, HEAD: tl.constexpr
) -> None:
    """Merge `partials`, which has an entry for each split and query head, into `out`."""
    group: tl.constexpr = HEAD.num_heads // HEAD.num_kv_heads
    row = tl.arange(0, triton.next_power_of_2(group))[:, None]
    column = tl.arange(0, HEAD.block)[None, :]
    entries = partials + tl.minimum(row, group - 1) * (HEAD.block + 4)
    merged = loop.merge_splits(entries, group * (HEAD.block + 4), num_splits, MERGED_ENTRIES, HEAD)
    tl.store(out + row * HEAD.size + column, merged, (row < group) & (column < HEAD.size))


@functools.partial(
    launch.Launcher, do_not_specialize=["table_stride", "split_budget", "min_split_tiles"]
)
def decode_kernel(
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
    """Attend to one split of one request's context, for one KV head, per program."""
    out, partials, counters = outputs
    group: tl.constexpr = HEAD.num_heads // HEAD.num_kv_heads
    TILE: tl.constexpr = PLAN.tile
    ROWS: tl.constexpr = PLAN.rows
    head, program = tl.program_id(0), tl.program_id(1)

    requests = tl.arange(0, PLAN.max_requests)
    ends = tl.maximum(tl.load(batch.seq_lens + requests, requests < num_requests, 0) - 1, 0)
    slots = tl.load(batch.slot_mapping + requests, requests < num_requests, -1)
    limits = split_budget, min_split_tiles
    token, first_program, splits = loop.assign_splits(ends, num_requests, limits, PLAN)
    # A program without work exits at once, so that the next kernel can start to load its weights.
    if token >= num_requests:
        return
    split, num_splits = program - first_program, loop.sum_where(splits, requests == token)
    own_end = tl.maximum(tl.load(batch.seq_lens + token) - 1, 0)
    start, end = loop.get_split_bounds(own_end, split, num_splits, PLAN)

    row = tl.arange(0, ROWS)[:, None]
    column = rotary.get_columns(ROWS, HEAD.block)
    query_head, query_weights, key_weights, scales = head * group + row, None, None, None
    if inputs.query_weight is not None:
        query_weights = load_weights(inputs.query_weight, query_head, row < group, column, HEAD)
        key_weights = load_weights(inputs.key_weight, head, True, column, HEAD)
    if HEAD.cache_limit:
        scales = rotary.load_scales(batch, head, HEAD)
    block_ids = batch.block_table + token * table_stride
    paging = batch.kv_cache + head.to(tl.int64) * cache_strides[1], block_ids, cache_strides
    # Through the prefix cache, a request can share a block that another fills in this same step.
    in_split = (slots >= 0) & (ends >= start) & (ends < end)
    blocks_at_ends = tl.load(block_ids + ends // PLAN.block_size, in_split)
    if USE_PDL:
        loop.prefetch_tiles(paging, start, end, HEAD, PLAN)
    is_unwritten = in_split & (blocks_at_ends == slots // PLAN.block_size)
    num_unwritten = tl.sum(is_unwritten.to(tl.int32))
    shares_block = num_unwritten > 0
    position, early_end = start + tl.arange(0, TILE), tl.where(shares_block, start, end)
    if PLAN.loads_first_tile:
        tile = loop.load_tile(paging, position, early_end, HEAD, PLAN)
    slot = tl.load(batch.slot_mapping + token)
    if USE_PDL:
        # Any earlier, the next kernels' weights would delay this one's loads.
        gdc_launch_dependents()
        gdc_wait()

    query = inputs.query + token * scalars.query_stride
    query_pairs = load_pairs(query + query_head * HEAD.query_stride, row < group, column, HEAD)
    key, value = inputs.key + head * HEAD.key_stride, inputs.value + head * HEAD.value_stride
    sources = inputs, scalars, key, value, key_weights, scales
    if HEAD.shares_cache:
        new_entry = paging[0] + rotary.get_slot_offset(slot, cache_strides, PLAN.block_size)
        is_stored = (column < HEAD.size) & (slot >= 0)
        new_key = tl.load(new_entry + column, is_stored, 0.0)
        new_value = tl.load(new_entry + HEAD.size + column, is_stored, 0.0)
        cos_sin = rotary.load_cos_sin(inputs, scalars, token, column, HEAD)
    else:
        new_key, new_value, cos_sin = loop.compute_new_token(token, sources, column, HEAD)
    queries = rotate_heads(
        query_pairs, query_weights, cos_sin, scalars.eps, query, HEAD.num_heads, HEAD
    )
    if HEAD.cache_limit:
        queries, scale = loop.quantize_queries(queries, scales, scale, HEAD)
    if not HEAD.shares_cache:
        if split == 0:
            _store_token(paging, slot, (new_key, new_value), column, HEAD, PLAN)
        if shares_block:
            # The block's owner writes the same values, so it does not matter whose are read.
            other = -1
            for _ in tl.range(0, num_unwritten, num_stages=1):
                other = tl.min(tl.where(is_unwritten & (requests > other), requests, num_requests))
                other_slot = tl.load(batch.slot_mapping + other)
                other_token = loop.compute_new_token(other, sources, column, HEAD)
                _store_token(paging, other_slot, other_token, column, HEAD, PLAN)
            tl.debug_barrier()

    # The first split begins with the new token, from registers.
    new_product = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1)
    state = (
        tl.where(split == 0, loop.compute_scores(new_product, scale, PLAN.soft_cap), MIN_SCORE),
        tl.broadcast_to(((split == 0) & (position == start)).to(tl.float32)[None, :], (ROWS, TILE)),
        tl.where(split == 0, new_value.to(tl.float32), 0.0),
    )
    if batch.sinks is not None:
        has_sink = (split == 0) & (tl.arange(0, ROWS) < group)
        sinks = tl.load(batch.sinks + head * group + tl.arange(0, ROWS), has_sink, -float("inf"))
        state = loop.add_sinks(state, sinks.to(tl.float32) * LOG2_E, position == start)
    loop_start = start
    if not PLAN.is_pipelined and start + TILE < end:
        loop.prefetch_tiles(paging, start + TILE, end, HEAD, PLAN)
    if PLAN.loads_first_tile:
        is_loaded = (position < early_end)[None, :]
        state = loop.attend_tile(state, queries, tile, is_loaded, scale, PLAN.soft_cap)
        loop_start = tl.where(shares_block, start, start + TILE)
    STEP: tl.constexpr = PLAN.loop_tile
    if STEP != TILE:
        sums = tl.where(tl.arange(0, STEP)[None, :] == 0, tl.sum(state[1], 1)[:, None], 0.0)
        state = state[0], sums, state[2]
    for tile_start in range(loop_start, end, STEP):
        positions = tile_start + tl.arange(0, STEP)
        if not PLAN.is_pipelined:
            loop.prefetch_tiles(paging, tile_start + TILE, end, HEAD, PLAN)
        next_tile = loop.load_tile(paging, positions, end, HEAD, PLAN)
        is_key = (positions < end)[None, :]
        state = loop.attend_tile(state, queries, next_tile, is_key, scale, PLAN.soft_cap)
    max_score, weights, accumulator = state
    weight_sum = tl.sum(weights, 1)
    result = accumulator / weight_sum[:, None]
    if HEAD.cache_limit:
        result = loop.dequantize_result(result, scales)

    out += (token * HEAD.num_heads + head * group) * HEAD.size
    if num_splits == 1:
        tl.store(out + row * HEAD.size + column, result, (row < group) & (column < HEAD.size))
        return
    partials += (head * tl.num_programs(1) + first_program) * group * (HEAD.block + 4)
    entry = partials + (split * group + row) * (HEAD.block + 4)
    tl.store(entry + column, result, row < group)
    tl.store(entry + HEAD.block, (max_score + tl.log2(weight_sum))[:, None], row < group)
    if launch.is_last_to_finish(counters + token * HEAD.num_kv_heads + head, num_splits):
        _store_merged(partials, num_splits, out, HEAD)

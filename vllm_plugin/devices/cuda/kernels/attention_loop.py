"""What decode attention and verification attention share: paging, splits and the online softmax.

Each request's cached tokens are split among programs in proportion to its length. The programs
derive the splits from the lengths, so one captured grid serves every context length. The last of a
request's programs to finish merges their results, always in the same order.

An FP8 cache is converted to 16 bits tile by tile, which is exact. Its scales multiply the softmax's
scale and the result.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels import rotary
from vllm_plugin.devices.cuda.kernels.launch import prefetch
from vllm_plugin.devices.cuda.kernels.rotary import load_pairs, rotate_heads

LOG2_E = tl.constexpr(math.log2(math.e))
# The initial maximum of the scores. It is finite, so that a row without keys gets no NaN.
MIN_SCORE = tl.constexpr(-1e30)


class DecodePlan(NamedTuple):
    """The constexpr parameters of a kernel. `Softmax` describes the first two.

    Attributes:
        block_size: The tokens in one block of the KV cache.
        tile, prefetch_tiles, loop_tile: As in `DecodeTiling`.
        rows: The queries of one program, rounded up to a tensor-core tile.
        num_chunks: The programs among which the queries of a request and a KV head are divided.
        loads_first_tile: Whether the first tile is loaded into registers before the wait.
        is_pipelined: Whether the loop loads its tiles ahead, into shared memory.
    """

    window: int
    soft_cap: float
    block_size: int
    tile: int
    prefetch_tiles: int
    rows: int
    num_chunks: int
    max_splits: int
    loads_first_tile: bool
    is_pipelined: bool
    max_requests: int
    loop_tile: int


@triton.jit
def sum_where(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the sum of the `values` that `mask` selects."""
    return tl.sum(tl.where(mask, values, 0))


@triton.jit
def get_window_start(position: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Return the first position to which the token at `position` attends."""
    return tl.maximum(position + 1 - PLAN.window, 0) if PLAN.window else position * 0


@triton.jit
def assign_splits(
    ends: tl.tensor, num_requests: tl.tensor, limits: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """Return this program's request, that request's first program, and each one's split count.

    Args:
        ends: Each request's number of cached tokens.
        limits: The splits to divide among the requests, and the fewest tiles of a split.
    """
    split_budget, min_split_tiles = limits
    tiles = tl.cdiv(ends - get_window_start(ends, PLAN), PLAN.tile)
    quotas = tl.minimum(tiles * split_budget // tl.maximum(tl.sum(tiles), 1), PLAN.max_splits)
    splits = tl.maximum(tl.minimum(quotas, tiles // min_split_tiles), 1)
    is_request = tl.arange(0, PLAN.max_requests) < num_requests
    is_earlier = (tl.cumsum(splits, 0) <= tl.program_id(1)) & is_request
    # One reduction gives the number of earlier requests, and that of their programs.
    counts = sum_where(splits * 65536 + 1, is_earlier)
    return counts % 65536, counts // 65536, splits


@triton.jit
def get_split_bounds(
    cached_len: tl.tensor, split: tl.tensor, num_splits: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Return the first position of one split of a request's cached tokens, and its end."""
    first = get_window_start(cached_len, PLAN)
    num_tiles = tl.cdiv(cached_len - first, PLAN.tile)
    start = first + split * num_tiles // num_splits * PLAN.tile
    return start, tl.minimum(first + (split + 1) * num_tiles // num_splits * PLAN.tile, cached_len)


@triton.jit
def _get_key_addresses(
    paging: tl.tuple, position: tl.tensor, end: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Return the address of one head's key at each position, as a column. The value follows it.

    Args:
        paging: The head's address in the cache, the request's block ids, and the cache's strides.
    """
    head_cache, block_ids, strides = paging
    position = position[:, None]
    block = tl.load(block_ids + position // PLAN.block_size, position < end, 0).to(tl.int64)
    return head_cache + (block * strides[0] + position % PLAN.block_size * strides[2])


@triton.jit
def prefetch_tiles(
    paging: tl.tuple, start: tl.tensor, end: tl.tensor, HEAD: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """Start loading the first tiles of a split into the L2 cache."""
    step: tl.constexpr = min(64, 2 * HEAD.block) if HEAD.cache_limit else 32
    prefetched = start + tl.arange(0, PLAN.prefetch_tiles * PLAN.tile)
    keys = _get_key_addresses(paging, prefetched, end, PLAN)
    lines = tl.minimum(tl.arange(0, 2 * HEAD.block // step) * step, 2 * HEAD.size - 1)
    prefetch(keys + lines[None, :])


@triton.jit
def load_tile(
    paging: tl.tuple, position: tl.tensor, end: tl.tensor, HEAD: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    """Return the cached keys and values at each `position` below `end`."""
    column = tl.arange(0, HEAD.block)[None, :]
    entries = _get_key_addresses(paging, position, end, PLAN) + column
    mask = (position[:, None] < end) & (column < HEAD.size)
    return tl.load(entries, mask, 0.0), tl.load(entries + HEAD.size, mask, 0.0)


@triton.jit
def compute_scores(products: tl.tensor, scale: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    """Return the scores, scaled for a softmax that takes powers of two."""
    if SOFT_CAP > 0:
        scores = (2 * tl.sigmoid(products * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def attend_tile(
    state: tl.tuple,
    queries: tl.tensor,
    tile: tl.tuple,
    mask: tl.tensor,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
) -> tl.tuple:
    """Update an online softmax's `state`: the largest score, unsummed weights and accumulator.

    `mask` has a column for each key of `tile`.
    """
    max_score, weight_sums, accumulator = state
    keys, values = tile[0].to(queries.dtype), tile[1].to(queries.dtype)
    products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    scores = tl.where(mask, compute_scores(products, scale, SOFT_CAP), -float("inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    alpha, weights = tl.exp2(max_score - new_max)[:, None], tl.exp2(scores - new_max[:, None])
    rounded = weights.to(values.dtype)
    accumulator = tl.dot(rounded, values, accumulator * alpha, input_precision="ieee")
    return new_max, weight_sums * alpha + weights, accumulator


@triton.jit
def add_sinks(state: tl.tuple, sinks: tl.tensor, is_first_column: tl.tensor) -> tl.tuple:
    """Update a `state` of `attend_tile` with one score per row, whose value is zero."""
    max_score, weight_sums, accumulator = state
    new_max = tl.maximum(max_score, sinks)
    alpha, weights = tl.exp2(max_score - new_max)[:, None], tl.exp2(sinks - new_max)[:, None]
    weight_sums = weight_sums * alpha + tl.where(is_first_column[None, :], weights, 0.0)
    return new_max, weight_sums, accumulator * alpha


@triton.jit
def compute_new_token(
    token: tl.tensor, sources: tl.tuple, column: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Return a token's key and value as the cache stores them, and its `cos` and `sin`.

    Args:
        token: One index, or a column of them.
        sources: The kernel's inputs and scalars, the addresses of token 0's key and value in this
            head, the key norm's weights, and the scales of an FP8 cache.
    """
    inputs, scalars, key, value, key_weights, scales = sources
    pairs = load_pairs(key + token * scalars.key_stride, True, column, HEAD)
    values = tl.load(value + token * scalars.value_stride + column, column < HEAD.size, 0.0)
    cos_sin = rotary.load_cos_sin(inputs, scalars, token, column, HEAD)
    all_keys = inputs.key + token * scalars.key_stride
    keys = rotate_heads(pairs, key_weights, cos_sin, scalars.eps, all_keys, HEAD.num_kv_heads, HEAD)
    values = rotary.normalize_values(values, scalars.eps, HEAD)
    if HEAD.cache_limit:
        keys, values = rotary.quantize_entries((keys, values), scales, HEAD)
    return keys, values, cos_sin


@triton.jit
def quantize_queries(
    queries: tl.tensor, scales: tl.tuple, scale: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Return the `queries` and the softmax's `scale` with which to attend to an FP8 cache."""
    if HEAD.quantizes_query:  # FP8 converts to float16 in one instruction, unlike to bfloat16.
        queries = rotary.quantize_query(queries, scales, HEAD).to(tl.float16)
        scale *= scales[0]
    return queries, scale * scales[1]


@triton.jit
def dequantize_result(result: tl.tensor, scales: tl.tuple) -> tl.tensor:
    """Return `result`, an average of an FP8 cache's values, multiplied by their scale."""
    return result * scales[2]


@triton.jit
def merge_splits(
    entries: tl.tensor,
    split_stride: tl.tensor,
    num_splits: tl.tensor,
    ENTRIES: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """Return the merged results of a request's splits.

    Args:
        entries: A column with the address of each row's entry in the first split. An entry is a
            result and the logarithm of its weight.
        ENTRIES: The values that one iteration holds in registers.
    """
    rows: tl.constexpr = entries.shape[0]
    block: tl.constexpr = HEAD.block
    unroll: tl.constexpr = min(ENTRIES // (rows * block), 8)
    column = tl.arange(0, block)[None, :]
    max_score = tl.full((rows, 1), -float("inf"), tl.float32)
    weight_sum, accumulator = tl.zeros((rows, 1), tl.float32), tl.zeros((rows, block), tl.float32)
    for start in tl.range(0, num_splits, unroll, num_stages=1):
        for step in tl.static_range(unroll):
            entry, mask = entries + (start + step) * split_stride, start + step < num_splits
            score = tl.load(entry + block, mask, -float("inf"), cache_modifier=".cg")
            result = tl.load(entry + column, mask, 0.0, cache_modifier=".cg")
            new_max = tl.maximum(max_score, score)
            alpha, weight = tl.exp2(max_score - new_max), tl.exp2(score - new_max)
            max_score, weight_sum = new_max, weight_sum * alpha + weight
            accumulator = accumulator * alpha + weight * result
    return accumulator / weight_sum

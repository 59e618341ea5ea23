"""The tile sizes of a matmul, from its shape and the device's properties alone.

The rules were fitted to timings of whole layers in bfloat16 on an H200. Other dtypes take the same
number of bytes, and other GPUs the same work per SM. The defaults are cached: each launch needs
them.
"""

import math
from bisect import bisect_left
from functools import cache
from itertools import product
from typing import NamedTuple

from vllm.utils.math_utils import cdiv, next_power_of_2, round_up

from vllm_plugin.devices.cuda.kernels.launch import DeviceProperties

# One tensor-core tile of tokens.
FEW_TOKENS = 16
# The token counts up to each endpoint share one compiled variant of a matmul.
TOKEN_ENDPOINTS = (1, FEW_TOKENS, 64, 128, 256)
MAX_TOKENS = TOKEN_ENDPOINTS[-1]
# The self-check adds the first count of each compile range, which is a partial tile.
DECODE_CHECK_TOKENS = (2, *TOKEN_ENDPOINTS)
# Per SM: about what memory can deliver between the end of one kernel and the start of the next.
PREFETCH_BYTES = 64 * 1024
MAX_ALTERNATIVES = 40
# A merge of splits takes as long as loading this many bytes into one SM, and this many per sum.
MERGE_BYTES, MERGE_BYTES_PER_SUM = 200_000, 16


class Tiling(NamedTuple):
    """The work of one program: `block_m` tokens by `weight_rows` rows, `block_k` columns at a time.

    Attributes:
        num_slices: The warps that each take their own `block_k` columns, so that a narrow tile
            keeps all of them busy.
        num_splits: The programs among which the columns are divided.
        tokens_first: Whether the tokens are the first operand of the product. Hopper's fastest
            instructions need 64 rows of that one.
        fuses_norm: Whether each program repeats the norm. Otherwise that is a separate launch,
            as it must be with several splits.
        num_chunks: If not 0, the program holds its whole weight rows in registers, as this many
            chunks of `block_k` columns.
    """

    weight_rows: int
    block_k: int
    num_warps: int
    num_slices: int = 1
    num_stages: int = 1
    block_m: int = FEW_TOKENS
    num_splits: int = 1
    tokens_first: bool = False
    fuses_norm: bool = True
    num_chunks: int = 0


class MatmulShape(NamedTuple):
    """What a tiling depends on.

    Attributes:
        max_tokens: One of `TOKEN_ENDPOINTS`.
        num_rows, width, itemsize: Those of the weight.
        has_norm: Whether there is a norm that the tensor-core kernel can apply to its input.
    """

    max_tokens: int
    num_rows: int
    width: int
    itemsize: int
    has_norm: bool


def round_up_tokens(num_tokens: int) -> int:
    """Return the first of `TOKEN_ENDPOINTS` that is at least `num_tokens`."""
    return TOKEN_ENDPOINTS[bisect_left(TOKEN_ENDPOINTS, num_tokens)]


def can_quantize_in_matmul(num_tokens: int, width: int) -> bool:
    """Return whether each program should quantise the whole input: if 8 weight rows share it."""
    return num_tokens == 1 and get_one_token_tiling(width, 1).weight_rows >= 8


@cache
def get_one_token_tiling(width: int, itemsize: int) -> Tiling:
    """Return tiles of about 16 KiB of weights, or as little above that as whole rows allow."""
    block_k = next_power_of_2(width)
    if itemsize == 1:
        # Twice the bytes and at least two rows, because the input takes twice the work per byte.
        return Tiling(max(32768 // block_k, 2), block_k, min(max(block_k // 2048, 4), 16))
    row_bytes = block_k * itemsize
    return Tiling(max(16384 // row_bytes, 1), block_k, min(max(row_bytes // 4096, 4), 16))


def get_max_registers(num_warps: int) -> int:
    """Return the most registers that a thread can have in a program of `num_warps` warps."""
    return min(2048 // num_warps, 255)


def get_register_tiling(
    shape: MatmulShape, weight_rows: int, block_m: int, num_warps: int
) -> Tiling | None:
    """Return the tiling that holds `weight_rows` whole rows in registers, if they fit."""
    padded_width = round_up(shape.width, 32 * num_warps)
    block_k = math.gcd(padded_width, 1024)
    # A norm's weights take as many registers as 8 rows. Inputs are loaded as registers become free.
    register_count = (weight_rows + 8 * shape.has_norm) * padded_width // (64 * num_warps)
    register_count += (
        weight_rows * block_m // 32 + shape.has_norm * block_m * block_k // 64 // num_warps
    )
    if shape.itemsize != 2 or register_count > get_max_registers(num_warps) - 64:
        return None
    num_chunks = padded_width // block_k
    return Tiling(weight_rows, block_k, num_warps, block_m=block_m, num_chunks=num_chunks)


def get_shared_bytes(tiling: Tiling, itemsize: int) -> int:
    """Return the shared memory of the tiles that a program has in flight, or of its warps' sums."""
    if tiling.num_chunks:
        return tiling.num_warps * tiling.weight_rows * tiling.block_m * 8
    columns = tiling.num_stages * tiling.num_slices * tiling.block_k
    return (tiling.weight_rows + tiling.block_m) * columns * itemsize


def count_tiles(num_tokens: int, shape: MatmulShape, tiling: Tiling) -> int:
    """Return the tiles of the output. Each takes one program per split."""
    return cdiv(shape.num_rows, tiling.weight_rows) * cdiv(num_tokens, tiling.block_m)


def _list_pipelines(
    shape: MatmulShape, tile: tuple[int, int, int], device: DeviceProperties
) -> list[Tiling]:
    """Return the tilings that loop over `tile`, with the deepest pipeline that fits first.

    Args:
        tile: The weight rows, the tokens and the splits.
    """
    rows, block_m, num_splits = tile
    longest = max(rows, block_m)
    tiling = Tiling(
        weight_rows=rows,
        block_k=0,
        num_warps=8 if longest > 64 else 4,
        block_m=block_m,
        num_splits=num_splits,
        tokens_first=block_m >= max(rows, 64),
        # For more tokens, repeating the norm in every program costs more than a launch.
        fuses_norm=shape.max_tokens == FEW_TOKENS and num_splits == 1,
    )
    pipelines = [(512, 3)] if rows + block_m <= 96 else []
    tilings = (
        tiling._replace(block_k=row_bytes // shape.itemsize, num_stages=num_stages)
        for row_bytes, num_stages in [*pipelines, (256, 6), (256, 4), (128, 4), (128, 3)]
    )
    limit = 0.85 * device.shared_bytes
    return [tiling for tiling in tilings if get_shared_bytes(tiling, shape.itemsize) <= limit]


def _estimate_cost(
    num_tokens: int, shape: MatmulShape, tiling: Tiling, device: DeviceProperties
) -> int:
    """Return the bytes that the busiest SM loads. Beside those, its products take little time."""
    rows, block_m, num_splits = tiling.weight_rows, tiling.block_m, tiling.num_splits
    waves = cdiv(count_tiles(num_tokens, shape, tiling) * num_splits, device.num_sms)
    cost = (rows + block_m) * shape.width * shape.itemsize // num_splits
    if num_splits > 1:
        cost += MERGE_BYTES + MERGE_BYTES_PER_SUM * num_splits * rows * block_m
    return waves * cost


def _list_loop_tilings(shape: MatmulShape, device: DeviceProperties) -> list[Tiling]:
    """Return the tilings that loop over the columns, the cheapest first."""
    # With few tokens a launch for the norm costs more than splits gain.
    splits = (1,) if shape.has_norm and shape.max_tokens == FEW_TOKENS else (1, 2, 4)
    tilings = [
        tiling
        for rows, block_m, num_splits in product((64, 128, 32), (16, 32, 64, 128), splits)
        # Hopper's fastest instructions need 64 rows. A merge has all splits in registers.
        if block_m <= shape.max_tokens and max(rows, block_m) >= 64
        if num_splits * rows * block_m <= 128 * 128
        for tiling in _list_pipelines(shape, (rows, block_m, num_splits), device)
        if num_splits == 1 or count_tiles(shape.max_tokens, shape, tiling) < device.num_sms
    ]
    # The range that ends at 64 tokens is the only one to span several sizes of a tile.
    counts = (32, 64, 64) if shape.max_tokens == 64 else (shape.max_tokens,)
    return sorted(tilings, key=lambda t: sum(_estimate_cost(n, shape, t, device) for n in counts))


def list_tilings(shape: MatmulShape, device: DeviceProperties) -> list[Tiling]:
    """Return tilings that are valid for `shape`, the most promising first."""
    if shape.max_tokens == 1:
        default = get_one_token_tiling(shape.width, shape.itemsize)
        row_counts = {max(default.weight_rows * factor // 2, 1) for factor in (1, 2, 4, 8)}
        pairs = product(sorted(row_counts), (4, 8, 16))
        return [default._replace(weight_rows=rows, num_warps=warps) for rows, warps in pairs]
    tiles = product((16, 32), (8, 16) if shape.max_tokens == FEW_TOKENS else (16, 32), (4, 8))
    in_registers = filter(None, (get_register_tiling(shape, *tile) for tile in tiles))
    loops = _list_loop_tilings(shape, device)
    return [loops[0], *(in_registers if shape.max_tokens <= 64 else ()), *loops[1:MAX_ALTERNATIVES]]


@cache
def get_default_tiling(shape: MatmulShape, device: DeviceProperties) -> Tiling:
    """Return the tiling that is used unless `vllm-splice tune` has stored another."""
    if shape.max_tokens == 1:
        return get_one_token_tiling(shape.width, shape.itemsize)
    if shape.max_tokens == FEW_TOKENS and not shape.has_norm:
        # Long rows are worth the repeated loads of the input that more programs take.
        rows = 8 if shape.width > 2048 and shape.num_rows <= 8 * device.num_sms else 16
        tiling = get_register_tiling(shape, rows, block_m=8, num_warps=8)
        if tiling and shape.num_rows <= 16 * device.num_sms:
            return tiling
    return _list_loop_tilings(shape, device)[0]


@cache
def get_lm_head_tiling(itemsize: int, device: DeviceProperties) -> Tiling:
    """Return the tiling of a few tokens by a whole vocabulary, of which two fit an SM."""
    tiling = Tiling(128, 256 // itemsize, num_warps=8, num_stages=3)
    if get_shared_bytes(tiling, itemsize) > device.shared_bytes:
        return tiling._replace(block_k=tiling.block_k // 2)
    return tiling


def get_prefetch_bytes(num_rows: int, device: DeviceProperties) -> int:
    """Return how much of each of `num_rows` weight rows the tensor-core kernel prefetches."""
    return max(PREFETCH_BYTES * device.num_sms // num_rows // 512, 1) * 512

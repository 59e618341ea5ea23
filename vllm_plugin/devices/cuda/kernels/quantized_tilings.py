"""The tile sizes of a matmul with a quantised weight, from its shape and the device alone.

The defaults keep at least 32 KiB of weights in flight on each SM, which saturates an H100's memory.
They are cached: each launch needs them.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels.launch import DeviceProperties
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS, MAX_ALTERNATIVES, PREFETCH_BYTES
from vllm_plugin.ops.int4 import MACHETE_LAYOUT, MARLIN_LAYOUT
from vllm_plugin.ops.moe_layer import SCALE_BLOCK

TOKEN_ENDPOINTS = (1, FEW_TOKENS)
BLOCK_FP8_LAYOUT = "block_fp8"
# By layout, the rows and the columns of a segment. See `quantized_tiles`.
SEGMENT_SHAPES = {MACHETE_LAYOUT: (16, 64), MARLIN_LAYOUT: (64, 16), BLOCK_FP8_LAYOUT: (1, 128)}
MMA_ROWS, MMA_TOKENS, WARP_SIZE = 16, 8, 32
# Per thread. With more of either, registers spill.
MAX_PRODUCTS, MAX_WEIGHT_BYTES = 64, 256


class QuantizedShape(NamedTuple):
    """What a tiling depends on.

    Attributes:
        max_tokens: One of `TOKEN_ENDPOINTS`.
        num_rows, width: Those of the dequantised weight.
        group_size: The columns that share a scale.
    """

    layout: str
    max_tokens: int
    num_rows: int
    width: int
    group_size: int
    is_gated: bool

    @property
    def chunk_size(self) -> int:
        """The columns whose product is scaled at once: fewer if the products fill the registers."""
        has_max_products = self.min_rows * self.max_tokens >= MAX_PRODUCTS * WARP_SIZE
        return math.gcd(self.group_size, SCALE_BLOCK // 2 if has_max_products else SCALE_BLOCK)

    @property
    def chunk_bytes(self) -> int:
        """The bytes of one row's chunk."""
        return self.chunk_size if self.layout == BLOCK_FP8_LAYOUT else self.chunk_size // 2

    @property
    def min_rows(self) -> int:
        """The rows of the smallest tile."""
        return max(SEGMENT_SHAPES[self.layout][0] * (2 if self.is_gated else 1), MMA_ROWS)


class QuantizedTiling(NamedTuple):
    """The work of one program: all tokens by `weight_rows` rows, `num_slices` chunks at a time.

    Attributes:
        num_warps: The warps among which the slices are divided.
        num_splits: The programs among which the columns are divided.
        prefetch_kib: Per SM, the weights that are prefetched before the wait for the input.
    """

    weight_rows: int
    num_slices: int
    num_warps: int
    num_stages: int
    num_splits: int = 1
    prefetch_kib: int = PREFETCH_BYTES // 1024


class TileShape(NamedTuple):
    """The sizes for which the kernel is compiled, in addition to those of the two records above.

    Attributes:
        block_m, block_n: The tokens and the outputs of a tile.
        split_chunks: The chunks of each split, a multiple of `num_slices`.
        prefetch_chunks: Those of them that are prefetched.
    """

    num_rows: int
    width: int
    num_outputs: int
    chunk_size: int
    num_chunks: int
    chunks_per_group: int
    segment_rows: int
    segment_columns: int
    block_m: int
    block_n: int
    weight_rows: int
    num_slices: int
    num_stages: int
    num_splits: int
    split_chunks: int
    prefetch_chunks: int


@cache
def get_tile_shape(
    shape: QuantizedShape, tiling: QuantizedTiling, device: DeviceProperties
) -> TileShape:
    """Return the kernel's sizes. A split that would have no chunks is dropped."""
    rows_per_output, num_chunks = 2 if shape.is_gated else 1, shape.width // shape.chunk_size
    split_chunks = cdiv(num_chunks, tiling.num_splits * tiling.num_slices) * tiling.num_slices
    num_splits = cdiv(num_chunks, split_chunks)
    prefetch_bytes = tiling.prefetch_kib * 1024 * device.num_sms // (shape.num_rows * num_splits)
    return TileShape(
        shape.num_rows,
        shape.width,
        shape.num_rows // rows_per_output,
        shape.chunk_size,
        num_chunks,
        shape.group_size // shape.chunk_size,
        *SEGMENT_SHAPES[shape.layout],
        shape.max_tokens,
        tiling.weight_rows // rows_per_output,
        tiling.weight_rows,
        tiling.num_slices,
        tiling.num_stages,
        num_splits,
        split_chunks,
        min(prefetch_bytes // shape.chunk_bytes, split_chunks),
    )


def _get_shared_bytes(shape: QuantizedShape, tiling: QuantizedTiling) -> int:
    """Return an upper bound of the shared memory: weights, scales, zero points, input and norm."""
    slice_bytes = tiling.weight_rows * (shape.chunk_bytes + 8)
    slice_bytes += (shape.max_tokens + 1) * shape.chunk_size * 2
    return (tiling.num_stages - 1) * tiling.num_slices * slice_bytes + 8192


def fits_device(shape: QuantizedShape, tiling: QuantizedTiling, device: DeviceProperties) -> bool:
    """Return whether `tiling` is valid for `shape`, and fits the registers and shared memory."""
    warp_rows = tiling.weight_rows * tiling.num_slices // tiling.num_warps
    return (
        tiling.weight_rows >= shape.min_rows
        # With fewer tokens than an instruction has, Triton mixes up the sums of one warp's slices.
        and (shape.max_tokens >= MMA_TOKENS or tiling.num_slices == tiling.num_warps)
        and warp_rows * max(shape.max_tokens, MMA_TOKENS) <= MAX_PRODUCTS * WARP_SIZE
        and warp_rows * shape.chunk_bytes <= MAX_WEIGHT_BYTES * WARP_SIZE
        and _get_shared_bytes(shape, tiling) <= device.shared_bytes
    )


@cache
def get_default_tiling(shape: QuantizedShape, device: DeviceProperties) -> QuantizedTiling:
    """Return the tiling that is used unless `vllm-splice tune` has stored another.

    Each program reads the whole input. So tiles are narrow for one token, and for more tokens as
    wide as leaves a program for each SM.
    """
    rows = max(shape.min_rows, MMA_ROWS * (2 if shape.is_gated else 1))
    if shape.max_tokens > 1:
        rows = max(rows, 64 if shape.num_rows > 64 * device.num_sms else 32)
    num_tiles, num_chunks = cdiv(shape.num_rows, rows), shape.width // shape.chunk_size
    num_warps = 8 if num_tiles < 4 * device.num_sms and rows <= 32 else 4
    num_slices = min(num_warps, next_power_of_2(num_chunks))
    # A merge of splits takes about as long as four iterations.
    num_splits = max(min(round(device.num_sms / num_tiles), num_chunks // (4 * num_slices), 4), 1)
    num_stages = 4 if num_tiles * num_splits < 2 * device.num_sms else 3
    tiling = QuantizedTiling(rows, num_slices, num_slices, num_stages, num_splits)
    # Two programs should fit an SM, so that the next launch can start to prefetch.
    max_bytes = max(device.shared_bytes // 2, 96 * 1024)
    if _get_shared_bytes(shape, tiling) > max_bytes:
        tiling = tiling._replace(num_stages=3)
    if _get_shared_bytes(shape, tiling) > max_bytes:
        tiling = tiling._replace(num_slices=num_slices // 2, num_warps=tiling.num_warps // 2)
    return tiling


def list_tilings(shape: QuantizedShape, device: DeviceProperties) -> list[QuantizedTiling]:
    """Return the valid alternatives to the default tiling, the most similar first."""
    default = get_default_tiling(shape, device)
    candidates = product((16, 32, 64, 128), (1, 2), (4, 8), (3, 4, 6), (1, 2, 4))
    tilings = [
        QuantizedTiling(rows, slices_per_warp * num_warps, num_warps, num_stages, num_splits)
        for rows, slices_per_warp, num_warps, num_stages, num_splits in candidates
        if num_splits == 1 or num_splits * cdiv(shape.num_rows, rows) <= 4 * device.num_sms
    ]
    tilings += [default._replace(prefetch_kib=kib) for kib in (32, 128, 256)]

    def get_distance(tiling: QuantizedTiling) -> float:
        return sum(abs(math.log2(a / b)) for a, b in zip(tiling, default, strict=True))

    valid = (each for each in tilings if each != default and fits_device(shape, each, device))
    return sorted(valid, key=get_distance)[:MAX_ALTERNATIVES]

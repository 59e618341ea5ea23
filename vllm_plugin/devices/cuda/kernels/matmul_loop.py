"""The tensor-core main loop of a matmul, for any kernel that adds its own epilogue.

A caller runs `prefetch_rows` and `load_norm` before its `gdc_wait`, and `multiply_rows` after it.
"""

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.launch import prefetch
from vllm_plugin.devices.cuda.kernels.pointwise import convert_weight

# The norm weights that one iteration of `load_norm` reads.
NORM_BLOCK = tl.constexpr(4096)


@triton.jit
def prefetch_rows(weight_rows: tl.tensor, width: tl.tensor, num_bytes: tl.tensor) -> None:
    """Prefetch the first `num_bytes` of the rows that start at the column `weight_rows`."""
    itemsize: tl.constexpr = weight_rows.dtype.element_ty.primitive_bitwidth // 8
    end = tl.minimum(num_bytes // itemsize, width)
    line = tl.arange(0, 8)[None, :] * (64 // itemsize)
    for start in tl.range(0, end, 512 // itemsize, num_stages=1):
        prefetch(weight_rows + tl.minimum(start + line, end - 1))


@triton.jit
def load_norm(
    weight: tl.tensor, eps: tl.tensor, width: tl.tensor, HAS_OFFSET: tl.constexpr
) -> tl.tuple:
    """Return the `norm` argument of `multiply_rows` for an RMSNorm.

    `width` must be even, and `weight` aligned to two elements.
    """
    for start in tl.range(0, width, NORM_BLOCK, num_stages=1):
        prefetch(weight + tl.minimum(start + tl.arange(0, NORM_BLOCK // 32) * 32, width - 1))
    # Without the norm's scale float16 could overflow, so its weights are divided by the largest.
    divisor = 1.0
    if weight.dtype.element_ty == tl.float16:
        divisor = 1e-30
        for start in tl.range(0, width, NORM_BLOCK, num_stages=1):
            column = start + tl.arange(0, NORM_BLOCK)
            values = convert_weight(tl.load(weight + column, column < width, 0.0), HAS_OFFSET)
            divisor = tl.maximum(divisor, tl.max(tl.abs(values)))
    return weight, eps, divisor


@triton.jit
def _get_columns(SLICES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    if SLICES > 1:
        column += tl.arange(0, SLICES)[:, None, None] * BLOCK
    return column


@triton.jit
def _load_norm_weights(
    weight: tl.tensor, start: tl.tensor, width: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the weights of one iteration's columns. `width` must be even.

    They are loaded in pairs, because Triton pipelines no load of less than 4 bytes per thread.
    """
    dtype: tl.constexpr = weight.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    single: tl.constexpr = tl.int16 if bits == 16 else tl.int32
    pair = start // 2 + _get_columns(TILING.num_slices, TILING.block_k // 2)
    pairs = weight.to(tl.pointer_type(tl.int32 if bits == 16 else tl.int64))
    pairs = tl.load(pairs + pair, pair < width // 2, 0)
    return tl.interleave(pairs.to(single), (pairs >> bits).to(single)).to(dtype, bitcast=True)


@triton.jit
def multiply_rows(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    weight_rows: tl.tensor,
    width: tl.tensor,
    TILING: tl.constexpr,
    norm: tl.tuple,
    HAS_OFFSET: tl.constexpr,
) -> tl.tensor:
    """Return the float32 product of each input row with each weight row, as `[tokens, rows]`.

    Args:
        x_rows: A column with the address of each token's row.
        x_mask: A column that is False for the tokens whose row is not read and counts as zero.
        weight_rows: A column with the address of each weight row. All must be readable.
        width: The elements of a row.
        TILING: A `Tiling`, of which `block_k`, `num_slices` and `tokens_first` are used.
        norm: The result of `load_norm`, to apply an RMSNorm to each input row, or None.
        HAS_OFFSET: Whether the norm multiplies by its weight plus one.
    """
    dtype: tl.constexpr = weight_rows.dtype.element_ty
    slices: tl.constexpr = TILING.num_slices
    block_k: tl.constexpr = TILING.block_k
    k = _get_columns(slices, block_k)
    if slices > 1:
        result = tl.zeros((slices, weight_rows.shape[0], x_rows.shape[0]), tl.float32)
    elif TILING.tokens_first:
        result = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    else:
        result = tl.zeros((weight_rows.shape[0], x_rows.shape[0]), tl.float32)
    squares = tl.zeros((x_rows + k).shape, tl.float32)
    for start in range(0, width, slices * block_k):
        k_mask = start + k < width
        x = tl.load(x_rows + start + k, x_mask & k_mask, 0.0)
        tile = tl.load(weight_rows + start + k, k_mask, 0.0, eviction_policy="evict_first")
        if norm is not None:
            x_float = x.to(tl.float32)
            squares += x_float * x_float
            w = convert_weight(_load_norm_weights(norm[0], start, width, TILING), HAS_OFFSET)
            x = (x_float * (w * (1 / norm[2]))).to(dtype)
        if slices > 1:
            result = tl.dot(tile, tl.trans(x, 0, 2, 1), result, input_precision="ieee")
        elif TILING.tokens_first:
            result = tl.dot(x, tl.trans(tile), result, input_precision="ieee")
        else:
            result = tl.dot(tile, tl.trans(x), result, input_precision="ieee")
    if slices > 1:
        result, squares = tl.sum(result, 0), tl.sum(squares, 0)
    if not TILING.tokens_first:
        result = tl.trans(result)
    if norm is not None:  # The norm's scale is applied after the product.
        result *= (tl.rsqrt(tl.sum(squares, 1) / width + norm[1]) * norm[2])[:, None]
    return result

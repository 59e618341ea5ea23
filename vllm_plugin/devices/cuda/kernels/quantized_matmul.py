"""The small-batch matmul for 4-bit and block FP8 weights, with the stages before and after it.

Tensor cores multiply the unscaled weights, even for one token, because a scalar loop could not
keep up with memory. Each chunk's product is then scaled in float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import pointwise, quantized_tiles, quantized_tilings
from vllm_plugin.devices.cuda.kernels.launch import (
    Launcher,
    get_counters,
    get_row_stride,
    prefetch,
    query_device,
)
from vllm_plugin.devices.cuda.kernels.matmul import Epilogue, Prologue
from vllm_plugin.devices.cuda.kernels.matmul_epilogue import finish_tile, store_split, sum_splits
from vllm_plugin.devices.cuda.kernels.pointwise import RowInputs, convert_weight
from vllm_plugin.devices.cuda.kernels.quantized_outputs import (
    Outputs,
    get_group_scales,
    run_quantize,
)
from vllm_plugin.devices.cuda.kernels.quantized_tiles import BLOCK_FP8, MARLIN, get_scale_index
from vllm_plugin.devices.cuda.kernels.quantized_tilings import (
    BLOCK_FP8_LAYOUT,
    QuantizedShape,
    QuantizedTiling,
)
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS
from vllm_plugin.ops.block_fp8 import BlockFp8Weight
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.int4 import Int4Weight
from vllm_plugin.ops.moe_layer import SCALE_BLOCK
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput

QuantizedWeight = Int4Weight | BlockFp8Weight
# The columns that one iteration of `_sum_squares` reads.
NORM_BLOCK = tl.constexpr(4096)


class GroupParameters(NamedTuple):
    """The scales and the optional zero points of a weight."""

    group_scales: Tensor
    group_zeros: Tensor | None


@triton.jit
def _prefetch_constants(
    weight: tl.tensor,
    groups: GroupParameters,
    norm_weight: tl.tensor,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Prefetch what the first iterations read, other than the input."""
    first_chunk = tl.program_id(1) * TILE.split_chunks
    row = quantized_tiles.get_rows(tl.arange(0, TILE.weight_rows)[None, :], TILE)
    for start in tl.range(0, TILE.prefetch_chunks, TILE.num_slices, num_stages=1):
        quantized_tiles.prefetch_weights(weight, first_chunk + start, TILE, LAYOUT)
        chunk = first_chunk + start + tl.arange(0, TILE.num_slices)[:, None]
        chunk = tl.minimum(chunk, TILE.num_chunks - 1)
        index = get_scale_index(row, chunk, TILE, LAYOUT)
        prefetch(groups.group_scales + index)
        if groups.group_zeros is not None:
            prefetch(groups.group_zeros + (index // 8 if LAYOUT == MARLIN else index))
        if norm_weight is not None:
            line = tl.arange(0, TILE.chunk_size // 32)[None, :] * 32
            prefetch(norm_weight + chunk * TILE.chunk_size + line)


@triton.jit
def _sum_squares(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the sum of the squares of the row at `x`."""
    squares = tl.zeros((NORM_BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, NORM_BLOCK):
        column = start + tl.arange(0, NORM_BLOCK)
        values = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
        squares += values * values
    return tl.sum(squares)


@triton.jit
def _multiply_chunks(
    num_tokens: tl.tensor,
    weight: tl.tensor,
    prologue: Prologue,
    groups: GroupParameters,
    eps: tl.tensor,
    x_stride: tl.tensor,
    HAS_OFFSET: tl.constexpr,
    IS_UE8M0: tl.constexpr,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return the product of this program's split, as `[tokens, rows]`. A norm needs one token."""
    dtype: tl.constexpr = prologue.x.dtype.element_ty  # type: ignore[attr-defined]
    has_norm: tl.constexpr = prologue.norm_weight is not None
    # Then the loop need not wait for the norm's scale. Float16 could overflow without it.
    scales_last: tl.constexpr = dtype == tl.bfloat16 and TILE.num_splits == 1 and not IS_UE8M0
    norm_scale = 1.0
    if has_norm and not scales_last:
        norm_scale = tl.rsqrt(_sum_squares(prologue.x, TILE.width) / TILE.width + eps)
    first_chunk = tl.program_id(1) * TILE.split_chunks
    slices = tl.arange(0, TILE.num_slices)[:, None, None]
    row = quantized_tiles.get_rows(tl.arange(0, TILE.weight_rows)[None, :, None], TILE)
    token, lane = tl.arange(0, TILE.block_m), tl.arange(0, TILE.chunk_size)[None, None, :]
    x_rows, x_mask = prologue.x + token[None, :, None] * x_stride, token[None, :, None] < num_tokens
    result = tl.zeros((slices.shape[0], row.shape[1], token.shape[0]), tl.float32)
    squares = tl.zeros((slices + lane).shape, tl.float32)
    for start in tl.range(0, TILE.split_chunks, TILE.num_slices, num_stages=TILE.num_stages):
        weights = quantized_tiles.load_weights(weight, first_chunk + start, TILE, LAYOUT, dtype)
        chunk = first_chunk + start + slices
        mask, column = chunk < TILE.num_chunks, chunk * TILE.chunk_size + lane
        index = get_scale_index(row, chunk, TILE, LAYOUT)
        scales = quantized_tiles.load_floats(groups.group_scales, index, mask)
        x = tl.load(x_rows + column, x_mask & mask, 0.0)
        if has_norm:
            x = x.to(tl.float32)
            squares += x * x
            norm_weight = tl.load(prologue.norm_weight + column, mask, 0.0)
            x *= norm_scale * convert_weight(norm_weight, HAS_OFFSET)
        if prologue.token_scales is not None:
            x_scales = prologue.token_scales + token[None, None, :] * TILE.num_chunks + chunk
            scales *= tl.load(x_scales, (token[None, None, :] < num_tokens) & mask, 0.0)
        elif LAYOUT == BLOCK_FP8:
            x = x.to(tl.float32)
            x_scales = get_group_scales(tl.max(tl.abs(x), 2, keep_dims=True), IS_UE8M0)
            x *= 1 / x_scales
            scales *= x_scales
        x = tl.trans(x.to(weights.dtype), 0, 2, 1)
        result += tl.dot(weights, x) * scales
        if groups.group_zeros is not None:
            zeros, ones = groups.group_zeros, tl.full(weights.shape, 1.0, tl.float32).to(dtype)
            offsets = quantized_tiles.load_offsets(zeros, scales, row, chunk, TILE, LAYOUT)
            result += tl.dot(ones, x) * offsets
    products = tl.trans(tl.sum(result, 0))
    if has_norm and scales_last:
        products *= tl.rsqrt(tl.sum(squares) / TILE.width + eps)
    return products


@Launcher
def _quantized_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    prologue: Prologue,
    groups: GroupParameters,
    epilogue: Epilogue,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    IS_UE8M0: tl.constexpr,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiply all tokens by one split of one tile of weight rows per program.

    For an FP8 weight it quantises the input itself, unless that comes with `token_scales`.
    """
    out, weight, partials, counters = operands
    if USE_PDL:
        gdc_launch_dependents()
        _prefetch_constants(weight, groups, prologue.norm_weight, TILE, LAYOUT)
    bias, residual = -0.0, None
    if epilogue.bias is not None:
        row = quantized_tiles.get_rows(tl.arange(0, TILE.weight_rows)[None, :], TILE)
        if LAYOUT == MARLIN:
            row = quantized_tiles.get_marlin_index(row, False)
        bias = tl.load(epilogue.bias + row).to(tl.float32)
    token = tl.arange(0, TILE.block_m)[:, None]
    n = tl.program_id(0) * TILE.block_n + tl.arange(0, TILE.block_n)[None, :]
    mask = (token < num_tokens) & (n < TILE.num_outputs)
    if USE_PDL:
        gdc_wait()
    if epilogue.residual is not None:
        residual = tl.load(epilogue.residual + token * residual_stride + n, mask)
    has_offset: tl.constexpr = STAGES.norm_kind == "offset_rms"
    products = _multiply_chunks(
        num_tokens, weight, prologue, groups, eps, x_stride, has_offset, IS_UE8M0, TILE, LAYOUT
    )
    num_splits: tl.constexpr = TILE.num_splits
    if num_splits > 1:
        tile, split = tl.program_id(0), tl.program_id(1)
        is_last, splits = store_split(products, partials, counters, tile, split, num_splits)
        if not is_last:
            return
        products = sum_splits(splits, num_splits)
    products += bias
    if STAGES.is_gated:
        halves = tl.reshape(products, token.shape[0], 2, n.shape[1])
        products = tl.reshape(tl.trans(halves, 0, 2, 1), products.shape)
    tl.store(out + token * TILE.num_outputs + n, finish_tile(products, residual, STAGES), mask)


def get_shape(
    inputs: LinearInput, weight: QuantizedWeight, epilogue: LinearEpilogue
) -> QuantizedShape:
    """Return what the tiling of a call depends on. Its tensors may be specs."""
    (num_tokens, width), layout, group_size = inputs.x.shape, BLOCK_FP8_LAYOUT, SCALE_BLOCK
    if isinstance(weight, Int4Weight):
        layout, group_size = weight.layout, width // weight.scales.shape[0]
    max_tokens, num_rows = 1 if num_tokens == 1 else FEW_TOKENS, weight.count_outputs(width)
    return QuantizedShape(layout, max_tokens, num_rows, width, group_size, epilogue.is_gated)


def quantize_input(inputs: LinearInput, is_ue8m0: bool, scales: Tensor) -> Tensor:
    """Return the normalised rows in FP8, and fill `scales`, which is `[tokens, groups]`."""
    x, norm_weight, eps, norm_kind, norm_bias = inputs
    rows, values = RowInputs(x, None, norm_weight, norm_bias), x.new_empty(x.shape, dtype=FP8_DTYPE)
    scheme = "group_ue8m0" if is_ue8m0 else "group"
    run_quantize(rows, Outputs(values, scales), scheme, pointwise.get_stages(norm_kind), eps)
    return values


def normalize_input(inputs: LinearInput) -> Tensor:
    """Return the normalised rows. Without a norm nothing is launched."""
    x, norm_weight, eps, norm_kind, norm_bias = inputs
    return x if norm_weight is None else pointwise.norm(x, norm_weight, eps, norm_kind, norm_bias)


def _run_prologue(inputs: LinearInput, weight: QuantizedWeight) -> Prologue:
    """Launch the norm and quantisation unless the matmul fuses them. Return what remains.

    Above one token, repeating them in each program would take longer than a launch.
    """
    x = inputs.x
    if len(x) == 1 and inputs.norm_kind != "layer" and inputs.norm_bias is None:
        return Prologue(x, inputs.norm_weight)
    if isinstance(weight, Int4Weight):
        return Prologue(normalize_input(inputs))
    scales = x.new_empty(len(x), x.size(1) // SCALE_BLOCK, dtype=torch.float32)
    return Prologue(quantize_input(inputs, weight.is_ue8m0, scales), token_scales=scales)


def run_quantized_linear(
    inputs: LinearInput,
    weight: QuantizedWeight,
    epilogue: LinearEpilogue,
    tiling: tuple[int, ...] | None = None,
) -> Tensor:
    """Run `fused.INT4_LINEAR` or `fused.BLOCK_FP8_LINEAR`, with an optional `QuantizedTiling`."""
    x, shape, device = inputs.x, get_shape(inputs, weight, epilogue), query_device()
    if (num_tokens := len(x)) > FEW_TOKENS:
        raise ValueError(f"{num_tokens=} exceeds the quantised matmul's limit {FEW_TOKENS}")
    tiling = QuantizedTiling._make(tiling or quantized_tilings.get_default_tiling(shape, device))
    tile = quantized_tilings.get_tile_shape(shape, tiling, device)
    prologue, out = _run_prologue(inputs, weight), x.new_empty(num_tokens, tile.num_outputs)
    grid = cdiv(tile.num_outputs, tile.block_n), tile.num_splits
    operands: tuple[Tensor | None, ...] = out, weight.weight, None, None
    if tile.num_splits > 1:
        partials = x.new_empty(*grid, tile.block_m, tile.weight_rows, dtype=torch.float32)
        operands = out, weight.weight, partials, get_counters(x.device)
    bias, activation, is_gated, residual, factor = epilogue
    groups = GroupParameters(weight.scales, getattr(weight, "zeros", None))
    records = operands, prologue, groups, Epilogue(bias, residual)
    stages = pointwise.get_stages(inputs.norm_kind, activation, is_gated, factor)
    constants = stages, getattr(weight, "is_ue8m0", False), tile, shape.layout
    scalars = inputs.eps, *constants, get_row_stride(prologue.x), get_row_stride(residual)
    # Without a limit, the assembler spills to raise occupancy: on Hopper only for the tallest tile.
    is_tall = device.capability == 90 and tile.weight_rows >= 128
    max_registers = 255 if device.capability >= 100 or is_tall else None
    _quantized_kernel(grid, num_tokens, records, scalars, tiling.num_warps, 1, max_registers)
    return out

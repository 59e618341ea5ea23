"""The stages of `pointwise`, followed by the input quantisation of one of vLLM's matmuls."""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import pointwise
from vllm_plugin.devices.cuda.kernels.launch import Launcher, get_row_stride
from vllm_plugin.devices.cuda.kernels.pointwise import (
    FP8_MAX,
    RowInputs,
    Stages,
    compute_row,
    get_stages,
    quantize_row,
)
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fused, quantized_outputs
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

MIN_GROUP_MAXIMUM = tl.constexpr(quantized_outputs.MIN_GROUP_MAXIMUM)
FP4_MAX = tl.constexpr(quantized_outputs.FP4_MAX)


class Outputs(NamedTuple):
    """The tensors that `_quantize_kernel` writes. One that is None is skipped."""

    quantized: Tensor
    scales: Tensor | None
    normed: Tensor | None = None
    residual_sum: Tensor | None = None


@triton.jit
def round_up_scales(scales: tl.tensor) -> tl.tensor:
    """Compute the op's `round_up_scales`. A nonzero mantissa carries into the exponent."""
    bits = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def get_group_scales(maximum: tl.tensor, IS_UE8M0: tl.constexpr) -> tl.tensor:
    """Return the FP8 scale of each group, from its largest magnitude."""
    scales = tl.maximum(maximum, MIN_GROUP_MAXIMUM) * (1 / FP8_MAX)
    return round_up_scales(scales) if IS_UE8M0 else scales


@triton.jit
def _round_to_byte(x: tl.tensor) -> tl.tensor:
    """Return `x` rounded to int8, with ties to even. The float32 step at the addend is 1."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _encode_fp4(x: tl.tensor) -> tl.tensor:
    """Return the E2M1 codes of the vector `x`, two in each byte."""
    size = tl.abs(x)
    magnitude = tl.minimum(tl.minimum(2 * size, size + 2), tl.minimum(size * 0.5 + 4, 7.0))
    codes = _round_to_byte(magnitude).to(tl.uint8) | tl.where(x < 0, 8, 0).to(tl.uint8)
    low, high = tl.split(tl.reshape(codes, (x.shape[0] // 2, 2)))
    return low | (high << 4)


@partial(Launcher, do_not_specialize=["scale_row_stride"])
def _quantize_kernel(
    scale_group_stride: tl.tensor,
    inputs: RowInputs,
    outputs: Outputs,
    gates: tl.tuple,
    strides: tl.tuple,
    gate_strides: tl.tuple,
    scale_row_stride: tl.tensor,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute and quantise `BLOCK` columns. `scale_group_stride` may vary with the token count."""
    if USE_PDL:
        gdc_launch_dependents()
    programs_per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // programs_per_row).to(tl.int64)
    start = tl.program_id(0) % programs_per_row * BLOCK
    column = start + tl.arange(0, BLOCK)
    mask = column < WIDTH
    input_scale = tl.load(inputs.input_scale) if inputs.input_scale is not None else None
    residual_sum = outputs.residual_sum
    value = compute_row(inputs, residual_sum, row, column, strides, eps, STAGES, WIDTH, USE_PDL)
    if gates[0] is not None:
        offset = row * gate_strides[0] + column // HEAD_SIZE * gate_strides[1] + column % HEAD_SIZE
        value *= tl.sigmoid(tl.load(gates[0] + offset, mask, 0.0).to(tl.float32))
    if outputs.normed is not None:
        tl.store(outputs.normed + row * WIDTH + column, value, mask)

    if GROUP_SIZE is None:
        if SCHEME == "fp8":
            quantized, scale = quantize_row(value, input_scale)
        else:
            scale = tl.max(tl.abs(value)) / 127 if input_scale is None else input_scale
            inverse = tl.where(scale > 0, 1 / scale, 0.0)
            quantized = _round_to_byte(tl.clamp(value * inverse, -128.0, 127.0))
        if outputs.scales is not None:
            tl.store(outputs.scales + row * scale_row_stride, scale, start == 0)
        tl.store(outputs.quantized + row * WIDTH + column, quantized, mask)
    else:
        groups = tl.reshape(value, (BLOCK // GROUP_SIZE, GROUP_SIZE))
        group = start // GROUP_SIZE + tl.arange(0, BLOCK // GROUP_SIZE)
        maximum = tl.max(tl.abs(groups), 1)
        if SCHEME == "nvfp4":
            scale = (maximum * (input_scale / FP4_MAX)).to(tl.float8e4nv)
            tile = row // 128 * (WIDTH // GROUP_SIZE // 4) + group // 4
            scale_offset = tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + group % 4
            rounded = scale.to(tl.float32)
            inverse = tl.where(rounded > 0, input_scale / rounded, 0.0)
            codes = _encode_fp4(tl.reshape(groups * inverse[:, None], (BLOCK,)))
            pair = start // 2 + tl.arange(0, BLOCK // 2)
            tl.store(outputs.quantized + row * (WIDTH // 2) + pair, codes, pair < WIDTH // 2)
        else:
            scale = get_group_scales(maximum, SCHEME == "group_ue8m0")
            scale_offset = row * scale_row_stride + group * scale_group_stride
            scaled = tl.reshape(groups * (1 / scale)[:, None], (BLOCK,))
            tl.store(outputs.quantized + row * WIDTH + column, scaled.to(tl.float8e4nv), mask)
        tl.store(outputs.scales + scale_offset, scale, group < WIDTH // GROUP_SIZE)


def run_quantize(
    inputs: RowInputs,
    outputs: Outputs,
    scheme: str,
    stages: Stages = pointwise.DEFAULT_STAGES,
    eps: float = 0.0,
    gate: Tensor | None = None,
) -> None:
    """Fill `outputs` with the result of `stages`, times the sigmoid of an optional `gate`."""
    num_rows, width = inputs.x.shape
    width //= 2 if stages.is_gated else 1
    group_size, scales = quantized_outputs.GROUP_SIZES.get(scheme), outputs.scales
    if scales is not None and scheme == "nvfp4":
        outputs = outputs._replace(scales=scales.view(fused.FP8_DTYPE))
    row_stride, group_stride = (0, 0) if scales is None else scales.stride()
    has_row_scale = group_size is None and inputs.input_scale is None
    is_whole_row = has_row_scale or inputs.norm_weight is not None
    block, num_warps = pointwise.choose_block(width, is_whole_row)
    strides = tuple(map(get_row_stride, (inputs.x, inputs.residual, inputs.parallel)))
    gate_strides, head_size = ((0, 0), 0) if gate is None else (gate.stride()[:2], gate.shape[2])
    constants = stages, scheme, group_size, head_size, width, block
    scalars = strides, gate_strides, row_stride, eps, *constants
    grid = num_rows * cdiv(width, block), 1
    _quantize_kernel(grid, group_stride, (inputs, outputs, (gate,)), scalars, num_warps)


def quantized_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    kind: str,
    bias: Tensor | None,
    factor: float,
    inner_weight: Tensor | None,
    sum_scale: Tensor | None,
    parallel: Tensor | None,
    normed: Tensor | None,
    residual_sum: Tensor | None,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
) -> None:
    """Run `fused.QUANTIZED_NORM`."""
    inputs = RowInputs(x, residual, weight, bias, inner_weight, input_scale, sum_scale, parallel)
    outputs = Outputs(values, scales, normed, residual_sum)
    run_quantize(inputs, outputs, scheme, get_stages(kind, None, False, factor), eps)


def quantized_act_mul(
    x: Tensor,
    activation: str,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
) -> None:
    """Run `fused.QUANTIZED_ACT_MUL`."""
    stages = get_stages(activation=activation, is_gated=True)
    run_quantize(RowInputs(x, input_scale=input_scale), Outputs(values, scales), scheme, stages)


def quantized_sigmoid_mul(
    x: Tensor,
    gate: Tensor,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
) -> None:
    """Run `fused.QUANTIZED_SIGMOID_MUL`."""
    inputs = RowInputs(x.flatten(1), input_scale=input_scale)
    run_quantize(inputs, Outputs(values, scales), scheme, gate=gate)


def _get_unsupported_reason(*arguments: TensorSpec) -> str | None:
    *_, values, _scales, _input_scale, _scheme = arguments
    return pointwise.get_unsupported_width_reason(values)


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels."""
    kernel = partial(
        Kernel,
        check_tokens=pointwise.ROW_CHECK_TOKENS,
        get_unsupported_reason=_get_unsupported_reason,
    )
    return {
        fused.QUANTIZED_NORM: kernel(quantized_norm),
        fused.QUANTIZED_ACT_MUL: kernel(quantized_act_mul),
        fused.QUANTIZED_SIGMOID_MUL: kernel(quantized_sigmoid_mul),
    }

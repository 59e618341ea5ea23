"""The activation, residual addition, norm and quantisation between two matmuls, in one launch."""

import math
from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels.launch import Launcher, allocate_like, get_row_stride
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fp8, fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

# A row that is normalised or scaled as a whole must fit in one program's registers.
MAX_WIDTH = 32768
# The columns that one program takes otherwise.
COLUMNS_PER_PROGRAM = 1024
# Each token has its own programs, so only the width selects a code path.
ROW_CHECK_TOKENS = (FEW_TOKENS + 3,)
FP8_MAX, MIN_SCALE = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.MIN_DYNAMIC_SCALE)


class Stages(NamedTuple):
    """The constexpr options of the pointwise stages, here and in the matmuls.

    Attributes:
        is_gated: Whether the activation of a row's first half multiplies its second half.
        factor: The multiplier before the residual addition.
        lora: For a matmul that adds adapters, their `LoraLayout`.
    """

    norm_kind: str = "rms"
    activation: str | None = None
    is_gated: bool = False
    factor: float = 1.0
    lora: tuple | None = None


class RowInputs(NamedTuple):
    """The tensors that `_rows_kernel` reads. A stage whose tensor is None is skipped."""

    x: Tensor
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    inner_weight: Tensor | None = None
    input_scale: Tensor | None = None
    sum_scale: Tensor | None = None
    parallel: Tensor | None = None


# A cache hit costs each launch less host time than a construction.
get_stages = cache(Stages)
DEFAULT_STAGES = Stages()


@triton.jit
def apply_activation(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Return `STAGES.activation` of `x`."""
    if STAGES.activation == "silu":
        gate = tl.sigmoid(x)
    elif STAGES.activation == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        tl.static_assert(STAGES.activation == "gelu_tanh")
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x * gate


@triton.jit
def convert_weight(weight: tl.tensor, HAS_OFFSET: tl.constexpr) -> tl.tensor:
    """Return a norm's multiplier in float32: its weight, plus one if `HAS_OFFSET`."""
    return weight.to(tl.float32) + 1.0 if HAS_OFFSET else weight.to(tl.float32)


@triton.jit
def normalize_row(
    row: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the norm of `row`, which must be zero outside `mask`."""
    if STAGES.norm_kind == "layer":
        row = tl.where(mask, row - tl.sum(row) / WIDTH, 0.0)
    normed = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    return normed * convert_weight(weight, STAGES.norm_kind == "offset_rms")


@triton.jit
def quantize_row(row: tl.tensor, static_scale: tl.tensor) -> tl.tuple:
    """Return `row` in FP8, and its scale. The conversion saturates, so no clamp is needed."""
    if static_scale is None:
        scale = tl.maximum(tl.max(tl.abs(row)) / FP8_MAX, MIN_SCALE)
    else:
        scale = static_scale
    return (row * (1 / scale)).to(tl.float8e4nv), scale


@triton.jit
def compute_row(
    inputs: RowInputs,
    residual_sum: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    strides: tl.tuple,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """Wait for the previous kernel, then activate, gate, add and normalise `column` of `row`.

    The result is float32, and zero beyond `WIDTH`. The sum is stored in `residual_sum`, if given.
    """
    x_stride, residual_stride, parallel_stride = strides
    mask = column < WIDTH
    if inputs.norm_weight is not None:
        weight = tl.load(inputs.norm_weight + column, mask, 0.0)
    if inputs.inner_weight is not None:
        inner_weight = tl.load(inputs.inner_weight + column, mask, 0.0)
    if inputs.sum_scale is not None:
        sum_scale = tl.load(inputs.sum_scale).to(tl.float32)
    if USE_PDL:
        gdc_wait()
    value = tl.load(inputs.x + row * x_stride + column, mask, 0.0).to(tl.float32)
    if STAGES.is_gated:
        up = tl.load(inputs.x + row * x_stride + WIDTH + column, mask, 0.0).to(tl.float32)
        value = apply_activation(value, STAGES) * up
    elif STAGES.activation is not None:
        value = apply_activation(value, STAGES)
    if inputs.inner_weight is not None:
        value = normalize_row(value, mask, inner_weight, eps, STAGES, WIDTH)
    if STAGES.factor != 1:
        value *= STAGES.factor
    if inputs.parallel is not None:
        value += tl.load(inputs.parallel + row * parallel_stride + column, mask, 0.0).to(tl.float32)
    if inputs.residual is not None:
        value += tl.load(inputs.residual + row * residual_stride + column, mask, 0.0).to(tl.float32)
    if inputs.sum_scale is not None:
        value *= sum_scale
    if residual_sum is not None:
        tl.store(residual_sum + row * WIDTH + column, value, mask)
    if inputs.norm_weight is not None:
        value = normalize_row(value, mask, weight, eps, STAGES, WIDTH)
    if inputs.norm_bias is not None:
        value += tl.load(inputs.norm_bias + column, mask, 0.0).to(tl.float32)
    return value


@Launcher
def _rows_kernel(
    num_rows: tl.tensor,
    inputs: RowInputs,
    outputs: tl.tuple,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    parallel_stride: tl.tensor,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Run `compute_row`, and quantise. `outputs` is as `run_rows` returns it."""
    if USE_PDL:
        gdc_launch_dependents()
    out, token_scales, residual_sum = outputs
    programs_per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // programs_per_row).to(tl.int64)
    column = tl.program_id(0) % programs_per_row * BLOCK + tl.arange(0, BLOCK)
    static_scale = tl.load(inputs.input_scale) if inputs.input_scale is not None else None
    strides = x_stride, residual_stride, parallel_stride
    value = compute_row(inputs, residual_sum, row, column, strides, eps, STAGES, WIDTH, USE_PDL)
    if token_scales is not None:
        value, scale = quantize_row(value, static_scale)
        tl.store(token_scales + row, scale)
    tl.store(out + row * WIDTH + column, value, column < WIDTH)


def choose_block(width: int, is_whole_row: bool) -> tuple[int, int]:
    """Return the columns and the warps of one program."""
    if not is_whole_row:
        return COLUMNS_PER_PROGRAM, 4
    block = next_power_of_2(width)
    return block, min(max(block // 512, 1), 16)


def run_rows(
    inputs: RowInputs, eps: float = 0.0, stages: Stages = DEFAULT_STAGES, quantize: bool = False
) -> tuple[Tensor, ...]:
    """Return the result, then its scales if `quantize`, then the sum if a norm follows it."""
    x, residual = inputs.x, inputs.residual
    *batch_shape, width = x.shape
    width //= 2 if stages.is_gated else 1
    outputs = (
        x.new_empty(*batch_shape, width, dtype=fp8.FP8_DTYPE if quantize else None),
        x.new_empty(*batch_shape, 1, dtype=torch.float32) if quantize else None,
        None if residual is None or inputs.norm_weight is None else allocate_like(x),
    )
    is_whole_row = quantize or inputs.norm_weight is not None or inputs.inner_weight is not None
    num_rows, (block, num_warps) = math.prod(batch_shape), choose_block(width, is_whole_row)
    strides = get_row_stride(x), get_row_stride(residual), get_row_stride(inputs.parallel)
    scalars = *strides, eps, stages, width, block
    grid = num_rows * cdiv(width, block), 1
    _rows_kernel(grid, num_rows, (inputs, outputs), scalars, num_warps)
    return tuple([output for output in outputs if output is not None])


def norm(
    x: Tensor, weight: Tensor, eps: float, kind: str = "rms", bias: Tensor | None = None
) -> Tensor:
    """Run `fused.NORM`, or with the defaults `fused.RMS_NORM`."""
    return run_rows(RowInputs(x, None, weight, bias), eps, get_stages(kind))[0]


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    kind: str = "rms",
    bias: Tensor | None = None,
    factor: float = 1.0,
    inner_weight: Tensor | None = None,
    sum_scale: Tensor | None = None,
    parallel: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Run `fused.ADD_NORM`, or with the defaults `fused.ADD_RMS_NORM`."""
    inputs = RowInputs(x, residual, weight, bias, inner_weight, None, sum_scale, parallel)
    return run_rows(inputs, eps, get_stages(kind, None, False, factor))


def norm_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, kind: str) -> Tensor:
    """Run `fused.NORM_ADD`."""
    return run_rows(RowInputs(x, residual, inner_weight=weight), eps, get_stages(kind))[0]


def act_mul(x: Tensor, activation: str = "silu", is_gated: bool = True) -> Tensor:
    """Run `fused.ACT_MUL` or `fused.SILU_MUL`, or `fused.ACTIVATE` if not `is_gated`."""
    return run_rows(RowInputs(x), stages=get_stages(activation=activation, is_gated=is_gated))[0]


def fp8_quantize(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, ...]:
    """Run `fused.FP8_QUANTIZE`."""
    return run_rows(RowInputs(x, input_scale=input_scale), quantize=True)


def add_rms_norm_fp8(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, input_scale: Tensor | None
) -> tuple[Tensor, ...]:
    """Run `fused.ADD_RMS_NORM_FP8`."""
    return run_rows(RowInputs(x, residual, weight, input_scale=input_scale), eps, quantize=True)


def act_mul_fp8(x: Tensor, activation: str, input_scale: Tensor | None) -> tuple[Tensor, ...]:
    """Run `fused.ACT_MUL_FP8`."""
    stages = get_stages(activation=activation, is_gated=True)
    return run_rows(RowInputs(x, input_scale=input_scale), stages=stages, quantize=True)


def get_unsupported_width_reason(x: TensorSpec, *_: object) -> str | None:
    """Return why a row of `x` does not fit in one program, or None if it does."""
    return f"a row has more than {MAX_WIDTH} entries" if x.shape[-1] > MAX_WIDTH else None


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels."""
    any_width = partial(Kernel, check_tokens=ROW_CHECK_TOKENS)
    whole_rows = partial(any_width, get_unsupported_reason=get_unsupported_width_reason)
    return {
        fused.RMS_NORM: whole_rows(norm),
        fused.ADD_RMS_NORM: whole_rows(add_norm),
        fused.NORM: whole_rows(norm),
        fused.ADD_NORM: whole_rows(add_norm),
        fused.NORM_ADD: whole_rows(norm_add),
        fused.ADD_RMS_NORM_FP8: whole_rows(add_rms_norm_fp8),
        fused.SILU_MUL: any_width(act_mul),
        fused.ACTIVATE: any_width(partial(act_mul, is_gated=False)),
        fused.ACT_MUL: any_width(act_mul),
        fused.ACT_MUL_FP8: any_width(act_mul_fp8),
        fused.FP8_QUANTIZE: any_width(fp8_quantize),
    }

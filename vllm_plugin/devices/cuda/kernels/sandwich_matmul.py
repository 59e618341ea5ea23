"""A one-token matmul that first normalises the previous block's output and adds the residual.

Every program repeats that prologue, which saves a launch between two matmuls. The kernel is timed
against those two launches.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import matmul, pointwise, tilings
from vllm_plugin.devices.cuda.kernels.launch import Launcher, allocate_like
from vllm_plugin.devices.cuda.kernels.packed_weights import get_copy, load_rows
from vllm_plugin.devices.cuda.kernels.pointwise import apply_activation, convert_weight
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops.kernel_set import Competitor, Kernel, KernelTable
from vllm_plugin.ops.sandwich_linear import SANDWICH_LINEAR

# A program has only one weight row of more columns, and a launch is little of such a matmul's time.
MAX_WIDTH = 4096


@Launcher
def _sandwich_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    inputs: pointwise.RowInputs,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute `BLOCK_N` outputs per program. The first also stores the residual sum."""
    if USE_PDL:
        gdc_launch_dependents()
    out, weight, residual_sum, multiplier, words, bases = operands
    first_row = tl.program_id(0) * BLOCK_N
    output = first_row + tl.arange(0, BLOCK_N)
    column = tl.arange(0, BLOCK_K)
    tile = load_rows(weight, (words, bases), first_row, N, K, BLOCK_N, BLOCK_K)
    if STAGES.is_gated:
        up_tile = load_rows(weight, (words, bases), N + first_row, 2 * N, K, BLOCK_N, BLOCK_K)
    inner_weight = tl.load(inputs.inner_weight + column, column < K, 0.0)
    if inputs.norm_weight is not None:
        norm_weight = tl.load(inputs.norm_weight + column, column < K, 0.0)
    sum_scale = tl.load(inputs.sum_scale).to(tl.float32) if inputs.sum_scale is not None else 1.0
    if USE_PDL:
        gdc_wait()
    row = tl.load(inputs.x + column, column < K, 0.0).to(tl.float32)
    residual = tl.load(inputs.residual + column, column < K, 0.0)
    if multiplier is not None:
        factors = tl.load(multiplier + output, output < N)
    row = pointwise.normalize_row(row, column < K, inner_weight, eps, STAGES, K)
    row = ((row + residual.to(tl.float32)) * sum_scale).to(residual.dtype)
    tl.store(residual_sum + column, row, (column < K) & (tl.program_id(0) == 0))
    row, scale = row.to(tl.float32), 1.0
    if inputs.norm_weight is not None:  # The products need not wait for this sum.
        scale = tl.rsqrt(tl.sum(row * row) / K + eps)
        row *= convert_weight(norm_weight, STAGES.norm_kind == "offset_rms")
    result = tl.sum(tile.to(tl.float32) * row[None, :], 1) * scale
    if STAGES.activation is not None:
        result = apply_activation(result, STAGES)
    if STAGES.is_gated:
        result *= tl.sum(up_tile.to(tl.float32) * row[None, :], 1) * scale
    if multiplier is not None:
        result *= factors.to(tl.float32)
    tl.store(out + output, result, output < N)


def sandwich_linear(
    x: Tensor,
    residual: Tensor,
    inner_weight: Tensor,
    sum_scale: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    norm_kind: str,
    weight: Tensor,
    activation: str | None,
    is_gated: bool,
    multiplier: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Run `fused.SANDWICH_LINEAR`."""
    num_outputs, width = len(weight) >> is_gated, weight.size(1)
    if x.shape != (1, width):
        raise ValueError(f"x has the shape {tuple(x.shape)}, expected one token of {width=}")
    out, residual_sum = x.new_empty(1, num_outputs), allocate_like(x)
    tiling = tilings.get_one_token_tiling(width, weight.itemsize)
    block_n = max(tiling.weight_rows >> is_gated, 1)
    inputs = pointwise.RowInputs(
        x, residual, norm_weight, inner_weight=inner_weight, sum_scale=sum_scale
    )
    stages = pointwise.get_stages(norm_kind, activation, is_gated)
    scalars = eps, stages, num_outputs, width, block_n, tiling.block_k
    records = (out, weight, residual_sum, multiplier, *get_copy(weight)), inputs
    _sandwich_kernel((cdiv(num_outputs, block_n), 1), 1, records, scalars, tiling.num_warps)
    return out, residual_sum


def _bind_separate_launches(*arguments: Any) -> Callable[[], Tensor]:
    """Bind the kernels that run without the rule, for the arguments of `sandwich_linear`."""
    x, residual, inner_weight, sum_scale, norm_weight, eps, kind, weight, *epilogue = arguments
    activation, is_gated, multiplier = epilogue

    def launch() -> Tensor:
        if norm_weight is None:
            rows = pointwise.norm_add(x, residual, inner_weight, eps, kind)
        else:
            options = kind, None, 1.0, inner_weight, sum_scale
            rows = pointwise.add_norm(x, residual, norm_weight, eps, *options)[0]
        product = matmul.run_matmul(
            matmul.describe_norm_linear(
                rows, None, 0.0, weight, None, activation, is_gated=is_gated
            )
        )
        return product if multiplier is None else product * multiplier

    return launch


def _get_unsupported_reason(x: TensorSpec, *_: object) -> str | None:
    if x.shape[0] not in (NUM_TOKENS, 1):
        return "the matmul has more rows than the batch has tokens"
    return f"a row has more than {MAX_WIDTH} entries" if x.shape[1] > MAX_WIDTH else None


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entry of this module's kernel."""
    is_float32 = config.model_config.dtype == torch.float32
    kernel = Kernel(
        sandwich_linear,
        range_endpoints=(1,),
        get_unsupported_reason=_get_unsupported_reason,
        # No larger batch would run the float32 matmuls that it replaces, so none would be timed.
        disabled_reason="this device does not use it in float32" if is_float32 else None,
        check_tokens=(1,),
        competitor=Competitor("two launches", 1, _bind_separate_launches, runs_fused_ops=True),
    )
    return {SANDWICH_LINEAR: kernel}

"""The ops of int8 models on torch_npu's operators."""

import functools
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fused, int8
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

MAX_MATMUL_WIDTH = 65535
MAX_SWIGLU_WIDTH = 8192
STATIC_MODE, DYNAMIC_MODE = 0, 1
# The operators' code for a group list that holds each group's row count.
GROUP_LIST_COUNTS = 1


def quantize(
    x: Tensor,
    scale: Tensor,
    inverse_scale: Tensor,
    offset: Tensor | None = None,
    scalar_offset: Tensor | None = None,
) -> Tensor:
    """Run `fused.QUANTIZE`."""
    return torch_npu.npu_quantize(x, scale, offset, torch.qint8, 1, True)


def int8_linear(
    x: Tensor,
    token_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Run `fused.INT8_LINEAR`."""
    if bias is not None and token_scale is None and bias.dtype == dtype == torch.float16:
        # In this one case the operator takes only an integer bias.
        return int8_linear(x, None, weight, weight_scale, None, dtype).add_(bias)
    return torch_npu.npu_quant_matmul(
        x, weight.t(), weight_scale, pertoken_scale=token_scale, bias=bias, output_dtype=dtype
    )


def run_grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, **options: Any) -> Tensor:
    """Multiply each group of `counts` consecutive rows of `x` by its matrix in `weight`.

    Rows after the last group are undefined. `options` are those of `npu_grouped_matmul`.
    """
    return torch_npu.npu_grouped_matmul(
        [x],
        [weight],
        group_list=counts,
        group_list_type=GROUP_LIST_COUNTS,
        group_type=0,
        split_item=2,
        **options,
    )[0]


def grouped_int8_linear(
    x: Tensor,
    token_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    correction: Tensor | None,
    counts: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Run `fused.GROUPED_INT8_LINEAR`."""
    return run_grouped_matmul(
        x,
        weight if correction is None else weight.view(torch.int32),
        x.new_full((1,), len(x), dtype=torch.int64) if counts is None else counts,
        scale=[weight_scale],
        per_token_scale=[token_scale],
        bias=None if correction is None else [correction],
        output_dtype=dtype,
    )


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `fused.ADD_RMS_NORM_QUANTIZE`."""
    quantized, _, residual_sum = torch_npu.npu_add_rms_norm_quant(
        x, residual, weight, scale, offset, bias, epsilon=eps
    )
    return quantized, residual_sum


def add_rms_norm_dynamic_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `fused.ADD_RMS_NORM_DYNAMIC_QUANTIZE`."""
    quantized, _, residual_sum, scale, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
        x.contiguous(),
        residual.contiguous(),
        weight,
        beta=bias,
        epsilon=eps,
        output_mask=[True, False],
    )
    return quantized, scale, residual_sum


@functools.cache
def _get_zero_offset(device: torch.device) -> Tensor:
    """Return a zero offset. The self-check allocates it, so it is never in a graph's pool."""
    return torch.zeros(1, dtype=torch.float32, device=device)


def silu_mul_quantize(
    x: Tensor, inverse_scale: Tensor, scalar_offset: Tensor | None = None
) -> Tensor:
    """Run `fused.SILU_MUL_QUANTIZE`."""
    return torch_npu.npu_swiglu_quant(
        x.contiguous(),
        smooth_scales=inverse_scale,
        offsets=_get_zero_offset(x.device) if scalar_offset is None else scalar_offset,
        activate_left=True,
        quant_mode=STATIC_MODE,
    )[0]


def silu_mul_dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Run `fused.SILU_MUL_DYNAMIC_QUANTIZE`."""
    # `npu_swiglu_quant` would return the scales' reciprocals, and takes only narrow inputs.
    return torch_npu.npu_dequant_swiglu_quant(
        x.contiguous(), activate_left=True, quant_mode=DYNAMIC_MODE
    )


def _get_unsupported_scale_reason(x: TensorSpec, *specs: Any) -> str | None:
    _residual, _weight, _eps, scale, *_ = specs
    if scale.dtype != (expected := int8.get_static_scale_dtype(x.dtype)):
        return f"npu_add_rms_norm_quant needs a scale in {expected}"
    return None


def _get_unsupported_width_reason(x: TensorSpec, *_: object) -> str | None:
    if x.shape[-1] > MAX_SWIGLU_WIDTH:
        return f"npu_swiglu_quant takes an input of at most {MAX_SWIGLU_WIDTH} columns"
    return None


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    return {
        fused.QUANTIZE: Kernel(quantize),
        fused.DYNAMIC_QUANTIZE: Kernel(torch_npu.npu_dynamic_quant),
        fused.INT8_LINEAR: Kernel(int8_linear),
        fused.GROUPED_INT8_LINEAR: Kernel(grouped_int8_linear),
        fused.ADD_RMS_NORM_QUANTIZE: Kernel(
            add_rms_norm_quantize, get_unsupported_reason=_get_unsupported_scale_reason
        ),
        fused.ADD_RMS_NORM_DYNAMIC_QUANTIZE: Kernel(add_rms_norm_dynamic_quantize),
        fused.SILU_MUL_QUANTIZE: Kernel(
            silu_mul_quantize, get_unsupported_reason=_get_unsupported_width_reason
        ),
        fused.SILU_MUL_DYNAMIC_QUANTIZE: Kernel(silu_mul_dynamic_quantize),
    }

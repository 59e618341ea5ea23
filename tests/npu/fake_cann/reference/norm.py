"""Normalization, with a residual added before it and quantization after it.

CANN would copy a strided input in a launch of its own. Requiring contiguous ones makes it visible.
"""

import torch

from . import rules
from .quantization import quantize_rows, quantize_static, require_int8_result
from .registry import register_kernel

# The dtypes of the scales and of the zero points, which CANN ties to the input's.
_QUANTIZATION_DTYPES = {
    torch.float16: (torch.float32, torch.int32),
    torch.bfloat16: (torch.bfloat16, torch.bfloat16),
}


@register_kernel("npu_rms_norm")
def rms_norm(input, gamma, epsilon):
    """Return the RMSNorm of `input`, and the reciprocal RMS."""
    rules.require_dtype(rules.FLOAT_DTYPES, input=input)
    rules.require_rank(2, 8, input=input)
    normed, rstd = _normalize(input, gamma, None, epsilon)
    return normed.to(input.dtype), rstd


@register_kernel("npu_gemma_rms_norm")
def gemma_rms_norm(input, gamma, epsilon):
    """Return the RMSNorm of `input` with the weight `1 + gamma`, and the reciprocal RMS."""
    rules.require_dtype(rules.FLOAT_DTYPES, input=input)
    rules.require_rank(1, 8, input=input)
    rules.require_not_empty(input=input)
    weighted, rstd = _normalize(input, gamma, None, epsilon)
    return (weighted + input * rstd).to(input.dtype), rstd


@register_kernel("npu_add_layer_norm")
def add_layer_norm(x1, x2, gamma, beta, epsilon, additional_output):
    """Return the LayerNorm of `x1 + x2`, its mean and reciprocal deviation, and the sum."""
    rules.require_rank(1, 8, x1=x1)
    rules.require_not_empty(x1=x1)
    residual_sum = _add(x1, x2, rules.FLOAT_DTYPES)
    rules.require_dtype([x1.dtype], gamma=gamma, beta=beta)
    rules.require_shape([x1.shape[-1:]], gamma=gamma, beta=beta)
    variance, mean = torch.var_mean(residual_sum.float(), -1, correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    normed = (residual_sum - mean) * rstd * gamma + beta
    return normed.to(x1.dtype), mean, rstd, residual_sum if additional_output else None


@register_kernel("npu_add_rms_norm")
def add_rms_norm(x1, x2, gamma, epsilon):
    """Return the RMSNorm of `x1 + x2`, the reciprocal RMS, and the residual sum."""
    rules.require_rank(1, 8, x1=x1)
    residual_sum = _add(x1, x2, rules.FLOAT_DTYPES)
    normed, rstd = _normalize(residual_sum, gamma, None, epsilon)
    return normed.to(x1.dtype), rstd, residual_sum


@register_kernel("npu_add_rms_norm_quant", axis=-1)
def add_rms_norm_quant(x1, x2, gamma, scales1, zero_points1, beta, epsilon, div_mode, dst_type):
    """Return the RMSNorm of `x1 + x2` in int8 with static scales, and the residual sum."""
    rules.require_rank(1, 8, x1=x1)
    rules.require_not_empty(x1=x1)
    residual_sum = _add(x1, x2, rules.HALF_DTYPES)
    scale_dtype, zero_point_dtype = _QUANTIZATION_DTYPES[x1.dtype]
    rules.require_dtype([scale_dtype], scales1=scales1)
    rules.require_dtype([zero_point_dtype], zero_points1=zero_points1)
    rules.require_shape([gamma.shape], scales1=scales1, zero_points1=zero_points1)
    rules.require(not div_mode or scales1.all(), "scales1 must not hold 0 with div_mode")
    require_int8_result(dst_type=dst_type)
    normed, _ = _normalize(residual_sum, gamma, beta, epsilon)
    return quantize_static(normed, scales1, zero_points1, div_mode), None, residual_sum


@register_kernel("npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(x1, x2, gamma, beta, epsilon, output_mask, y_dtype):
    """Return the RMSNorm of `x1 + x2` in int8, the residual sum, and each row's scale."""
    rules.require_rank(2, 8, x1=x1)
    rules.require_rank(1, 1, gamma=gamma)
    rules.require_not_empty(x1=x1)
    rules.require(
        output_mask is None or list(output_mask) == [True, False],
        "output_mask is only modelled as [True, False] or None",
    )
    require_int8_result(y_dtype=y_dtype)
    residual_sum = _add(x1, x2, rules.HALF_DTYPES)
    normed, _ = _normalize(residual_sum, gamma, beta, epsilon)
    quantized, scales = quantize_rows(normed)
    return quantized, None, residual_sum, scales, None


def _add(x1, x2, dtypes):
    rules.require_dtype(dtypes, x1=x1)
    rules.require_like(x1, x2=x2)
    rules.require_contiguous(x1=x1, x2=x2)
    return x1 + x2


def _normalize(x, gamma, beta, epsilon):
    """Return the result and the reciprocal RMS, both in float32."""
    rules.require_rank(1, x.dim(), gamma=gamma)
    rules.require_dtype([x.dtype], gamma=gamma)
    rules.require_shape([x.shape[-gamma.dim() :]], gamma=gamma)
    rules.require_like(gamma, beta=beta)
    rules.require_contiguous(input=x, gamma=gamma)
    x = x.float()
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    normed = x * rstd * gamma.float()
    return normed if beta is None else normed + beta.float(), rstd

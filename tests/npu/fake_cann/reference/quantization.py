"""Quantization to int8, alone and as the last step of the fused ops."""

import torch

from . import rules
from .registry import register_kernel


def round_to_int8(values):
    """Round `values` to the nearest int8, with saturation. NaN becomes 0."""
    return values.round().nan_to_num(0).clamp(-128, 127).to(torch.int8)


def quantize_static(values, scales, zero_points, divide):
    """Return `values` divided or multiplied by `scales`, plus `zero_points`, as int8."""
    scaled = values / scales.float() if divide else values * scales.float()
    return round_to_int8(scaled if zero_points is None else scaled + zero_points.float())


def quantize_rows(values):
    """Return int8 values, and each row's dequantization scale."""
    scales = values.abs().amax(-1) / 127
    return round_to_int8(values / scales[..., None]), scales


def require_int8_result(**dtypes):
    """Require each of the named `dtypes` to be int8 or None."""
    for name, dtype in dtypes.items():
        dtype = rules.to_dtype(dtype, torch.int8)
        rules.require(dtype == torch.int8, f"{name} must be torch.int8, not {dtype!r}")


@register_kernel("npu_quantize")
def quantize(input, scales, zero_points, dtype, axis, div_mode):
    """Return `input` in int8, with static `scales` along `axis`."""
    rules.require_dtype(rules.FLOAT_DTYPES, input=input)
    rules.require_rank(1, 8, input=input)
    rules.require_one_of([torch.qint8], dtype=rules.to_dtype(dtype))
    # The two modes are different CANN kernels, with different rules.
    if div_mode:
        rules.require_between(-input.dim(), input.dim() - 1, axis=axis)
        rules.require_rank(1, 1, scales=scales)
        # For a float16 input CANN documents float16 scales, which torch_npu's list leaves out.
        scale_dtype, zero_point_dtypes = torch.float32, [torch.int8, torch.uint8, torch.int32]
        if input.dtype == torch.bfloat16:
            scale_dtype = torch.bfloat16
            zero_point_dtypes.append(torch.bfloat16)
        rules.require_dtype([scale_dtype], scales=scales)
        rules.require_dtype(zero_point_dtypes, zero_points=zero_points)
    else:
        rules.require_between(max(-2, -input.dim()), input.dim() - 1, axis=axis)
        axis = min(axis, -1)
        rules.require_dtype([input.dtype], scales=scales, zero_points=zero_points)
    along_axis = [1] * input.dim()
    along_axis[axis] = input.shape[axis]
    shapes = [(1,), (input.shape[axis],), (1,) * input.dim(), tuple(along_axis)]
    rules.require_shape(shapes, scales=scales)
    rules.require_shape([scales.shape], zero_points=zero_points)

    along_axis[axis] = -1
    if zero_points is not None:
        zero_points = zero_points.reshape(along_axis)
    return quantize_static(input.float(), scales.reshape(along_axis), zero_points, div_mode)


@register_kernel("npu_dynamic_quant", quant_mode="pertoken", dst_type_max=0.0)
def dynamic_quant(input, dst_type):
    """Return `input` in int8, and each row's scale."""
    rules.require_dtype(rules.HALF_DTYPES, input=input)
    rules.require_rank(2, 8, input=input)
    require_int8_result(dst_type=dst_type)
    return quantize_rows(input.float())

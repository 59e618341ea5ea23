"""The ops of int8 (W8A8) models.

Only static quantisation of activations may be asymmetric. Its `scale` and `offset` have one entry
per column, in the dtypes of `get_static_scale_dtype` and `get_offset_dtype`. Other scales are
float32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_plugin.ops import check_spec
from vllm_plugin.ops.activations import silu_mul
from vllm_plugin.ops.check_spec import NUM_TOKENS, SAMPLE_ROWS, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output, QuantScheme, describe_like
from vllm_plugin.ops.norms import ADD_RMS_NORM_SAMPLES, add_norm

# With these scales, results use most of their 8 bits and products stay within float16.
MIN_INPUT_SCALE, MIN_INVERSE_SCALE, MIN_WEIGHT_SCALE = 0.005, 400, 0.0005
# The self-check's zero point, and its largest integer bias, which is as large as a product.
CHECK_OFFSET, MAX_CHECK_BIAS = -37, 1 << 18
_SCALAR = Sample((1,), torch.float32)
_INPUT = Sample((NUM_TOKENS, SAMPLE_WIDTH), torch.int8), Sample((NUM_TOKENS,), torch.float32)
_WEIGHT = (
    Sample((SAMPLE_WIDTH, SAMPLE_WIDTH), torch.int8, stride=(1, SAMPLE_WIDTH)),
    Sample((SAMPLE_WIDTH,), torch.float32),
)


def get_static_scale_dtype(activation_dtype: torch.dtype) -> torch.dtype:
    """Return a static scale's dtype, which the NPU's operators tie to their input's dtype."""
    return torch.bfloat16 if activation_dtype == torch.bfloat16 else torch.float32


def get_offset_dtype(activation_dtype: torch.dtype) -> torch.dtype:
    """Return a static offset's dtype, which the NPU's operators tie to their input's dtype."""
    return torch.bfloat16 if activation_dtype == torch.bfloat16 else torch.int32


def _round_to_int8(x: Tensor, offset: Tensor | None = None) -> Tensor:
    x = x if offset is None else x + offset.float()
    return x.round().clamp(-128, 127).to(torch.int8).contiguous()


def quantize(
    x: Tensor,
    scale: Tensor,
    inverse_scale: Tensor,
    offset: Tensor | None = None,
    scalar_offset: Tensor | None = None,
) -> Tensor:
    """Return `x / scale + offset` in int8.

    All entries of `scale` are equal, and so are those of `offset`. Some fused kernels need
    `inverse_scale` and `scalar_offset` instead, which are float32 of shape `[1]`.
    """
    return _round_to_int8(x.float() / scale, offset)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in int8, and each token's scale."""
    scale = x.float().abs().amax(-1) / 127
    divisor = scale.clamp(min=torch.finfo(torch.float32).tiny).unsqueeze(-1)
    return _round_to_int8(x.float() / divisor), scale


def int8_linear(
    x: Tensor,
    token_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return the scaled product of `x` and `weight`, plus `bias`, in `dtype`.

    `weight_scale` has one entry per output. It includes the input's scale if that is static.
    An int32 `bias` is added before the scales apply.
    """
    product = functional.linear(x.float(), weight.float())
    if bias is not None and bias.dtype == torch.int32:
        product, bias = product + bias, None
    product = product * weight_scale
    if token_scale is not None:
        product = product * token_scale.unsqueeze(-1)
    return (product if bias is None else product + bias.float()).to(dtype)


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `add_rms_norm`, with the norm plus `bias` quantised by `scale` and `offset`."""
    normed, residual_sum = add_norm(x, residual, weight, eps, "rms", bias, 1.0, None)
    return _round_to_int8(normed.float() / scale, offset), residual_sum


def add_rms_norm_dynamic_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `add_rms_norm`'s norm plus `bias` in int8, each token's scale, and the sum."""
    normed, residual_sum = add_norm(x, residual, weight, eps, "rms", bias, 1.0, None)
    return *dynamic_quantize(normed), residual_sum


def silu_mul_quantize(
    x: Tensor, inverse_scale: Tensor, scalar_offset: Tensor | None = None
) -> Tensor:
    """Return `silu_mul(x) * inverse_scale + scalar_offset` in int8."""
    return _round_to_int8(silu_mul(x).float() * inverse_scale, scalar_offset)


def silu_mul_dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `silu_mul(x)` in int8, and each token's scale."""
    return dynamic_quantize(silu_mul(x))


def _infer_quantized(x: Any, width: Any = None) -> list[Output]:
    """Return the outputs for the int8 values and for the scale of each token."""
    return [describe_like(x, width, torch.int8), (x.shape[:-1], torch.float32)]


def _get_quantize_samples(dtype: torch.dtype) -> tuple[Sample, ...]:
    scale = Sample((SAMPLE_WIDTH,), get_static_scale_dtype(dtype))
    return SAMPLE_ROWS, scale, _SCALAR, scale._replace(dtype=get_offset_dtype(dtype)), _SCALAR


def _get_norm_samples(dtype: torch.dtype) -> tuple[Any, ...]:
    _, scale, _, offset, _ = _get_quantize_samples(dtype)
    return *ADD_RMS_NORM_SAMPLES, scale, offset, check_spec.SAMPLE_VECTOR


def _fill_integers(arguments: check_spec.Arguments, context: check_spec.CheckContext) -> None:
    """Give the offsets and an int32 bias values that change the result."""
    for name in "offset", "scalar_offset":
        if (offset := arguments.get(name)) is not None:
            offset.fill_(CHECK_OFFSET)
    if (bias := arguments.get("bias")) is not None and bias.dtype == torch.int32:
        bias.random_(-MAX_CHECK_BIAS, MAX_CHECK_BIAS, generator=context.generator)


_define_op = partial(FusedOp, quant_scheme=QuantScheme.INT8)
# An int8 layer calls the first three directly, so no rule produces them.
QUANTIZE = _define_op(
    "quantize",
    quantize,
    lambda x, *_: _infer_quantized(x)[:1],
    CheckSpec(_get_quantize_samples, _fill_integers),
    scale_parameters={"scale": MIN_INPUT_SCALE, "inverse_scale": MIN_INVERSE_SCALE},
)
DYNAMIC_QUANTIZE = _define_op(
    "dynamic_quantize", dynamic_quantize, _infer_quantized, CheckSpec((SAMPLE_ROWS,))
)
INT8_LINEAR = _define_op(
    "int8_linear",
    int8_linear,
    lambda x, _scale, weight, *rest: [describe_like(x, weight.shape[0], dtype=rest[-1])],
    CheckSpec(lambda dtype: (*_INPUT, *_WEIGHT, Sample((SAMPLE_WIDTH,)), dtype), _fill_integers),
    scale_parameters={"token_scale": MIN_INPUT_SCALE, "weight_scale": MIN_WEIGHT_SCALE},
)
ADD_RMS_NORM_QUANTIZE = _define_op(
    "add_rms_norm_quantize",
    add_rms_norm_quantize,
    lambda x, *_: [_infer_quantized(x)[0], describe_like(x)],
    CheckSpec(_get_norm_samples, _fill_integers),
    scale_parameters={"scale": MIN_INPUT_SCALE},
)
ADD_RMS_NORM_DYNAMIC_QUANTIZE = _define_op(
    "add_rms_norm_dynamic_quantize",
    add_rms_norm_dynamic_quantize,
    lambda x, *_: [*_infer_quantized(x), describe_like(x)],
    CheckSpec((*ADD_RMS_NORM_SAMPLES, check_spec.SAMPLE_VECTOR)),
)
SILU_MUL_QUANTIZE = _define_op(
    "silu_mul_quantize",
    silu_mul_quantize,
    lambda x, *_: _infer_quantized(x, x.shape[-1] // 2)[:1],
    CheckSpec((SAMPLE_ROWS, _SCALAR, _SCALAR), _fill_integers),
    scale_parameters={"inverse_scale": MIN_INVERSE_SCALE},
    float32_parameters=("scalar_offset",),
)
SILU_MUL_DYNAMIC_QUANTIZE = _define_op(
    "silu_mul_dynamic_quantize",
    silu_mul_dynamic_quantize,
    lambda x: _infer_quantized(x, x.shape[-1] // 2),
    DYNAMIC_QUANTIZE.check,
)

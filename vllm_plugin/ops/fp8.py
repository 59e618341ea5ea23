"""The ops of FP8 models.

Weights are `[inputs, outputs]` with unit stride in the inputs, as vLLM stores them. A weight has
one scale, or one per output. `input_scale` is one number; without it each token gets its own scale.
All scales are float32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_plugin.ops.activations import act_mul
from vllm_plugin.ops.check_spec import NUM_TOKENS, SAMPLE_ROWS, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output, QuantScheme, describe_like
from vllm_plugin.ops.int8 import MIN_INPUT_SCALE, MIN_WEIGHT_SCALE
from vllm_plugin.ops.norms import ADD_RMS_NORM_SAMPLES, RMS_NORM_SAMPLES, add_rms_norm, rms_norm

FP8_DTYPE = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8_DTYPE).max
# vLLM's lower bound on a dynamic scale, which keeps a row of zeros finite.
MIN_DYNAMIC_SCALE = 1 / (FP8_MAX * 512)
# For the matmuls: a few terms of a sum may have been rounded the other way.
MATMUL_RTOL = 3e-2
_INPUT_SCALE = {"input_scale": MIN_INPUT_SCALE}
_VALUES = Sample((NUM_TOKENS, SAMPLE_WIDTH), FP8_DTYPE)
_TOKEN_SCALE = Sample((NUM_TOKENS, 1), torch.float32)
_WEIGHT = Sample((SAMPLE_WIDTH, SAMPLE_WIDTH), FP8_DTYPE, stride=(1, SAMPLE_WIDTH))
_WEIGHT_SCALE, _BIAS = Sample((SAMPLE_WIDTH, 1), torch.float32), Sample((SAMPLE_WIDTH,))
_LINEAR_SAMPLES = *RMS_NORM_SAMPLES, None, _WEIGHT, _WEIGHT_SCALE, _BIAS, None, SAMPLE_ROWS


def fp8_quantize(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `x` in FP8, and each token's scale as `[..., 1]`."""
    x = x.float()
    if input_scale is None:
        scale = (x.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=MIN_DYNAMIC_SCALE)
    else:
        scale = input_scale.reshape(()).repeat(*x.shape[:-1], 1)
    return (x * scale.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(FP8_DTYPE).contiguous(), scale


def fp8_matmul(
    x: Tensor,
    weight: Tensor,
    token_scale: Tensor,
    weight_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    """Return the scaled product of `x` and `weight`, plus `bias`, in `dtype`."""
    product = x.float() @ weight.float() * token_scale * weight_scale.flatten()
    return (product if bias is None else product + bias.float()).to(dtype)


def add_rms_norm_fp8(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, input_scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the quantised norm of `add_rms_norm`, each token's scale, and the residual sum."""
    normed, residual_sum = add_rms_norm(x.float(), residual, weight, eps)
    return *fp8_quantize(normed, input_scale), residual_sum.to(x.dtype)


def act_mul_fp8(x: Tensor, activation: str, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `act_mul(x)` in FP8, and each token's scale."""
    return fp8_quantize(act_mul(x.float(), activation), input_scale)


def fp8_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    input_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """Return `act_mul(linear(quantize(rms_norm(x)))) + residual`.

    The norm, the gate and the addition are skipped if `norm_weight`, `activation` or `residual`
    is None.
    """
    normed = x if norm_weight is None else rms_norm(x.float(), norm_weight, eps)
    values, scale = fp8_quantize(normed, input_scale)
    result = fp8_matmul(values, weight, scale, weight_scale, torch.float32, bias)
    if activation is not None:
        result = act_mul(result, activation)
    return (result if residual is None else result + residual.float()).to(x.dtype)


def _infer_quantized(x: Any, width: Any = None) -> list[Output]:
    return [describe_like(x, width, FP8_DTYPE), describe_like(x, 1, torch.float32)]


def _infer_linear(x: Any, *arguments: Any) -> list[Output]:
    *_, weight, _weight_scale, _bias, activation, _residual = arguments
    return [describe_like(x, weight.shape[1] // (2 if activation else 1))]


_define_op = partial(FusedOp, quant_scheme=QuantScheme.FP8, scale_parameters=_INPUT_SCALE)
# An FP8 layer calls the first two directly, so no rule produces them.
FP8_QUANTIZE = _define_op(
    "fp8_quantize", fp8_quantize, lambda x, _: _infer_quantized(x), CheckSpec((SAMPLE_ROWS, None))
)
FP8_MATMUL = _define_op(
    "fp8_matmul",
    fp8_matmul,
    lambda x, weight, _scale, _weight_scale, dtype, _: [describe_like(x, weight.shape[1], dtype)],
    CheckSpec(
        lambda dtype: (_VALUES, _WEIGHT, _TOKEN_SCALE, _WEIGHT_SCALE, dtype, _BIAS),
        rtol=MATMUL_RTOL,
    ),
    scale_parameters={"token_scale": MIN_INPUT_SCALE, "weight_scale": MIN_WEIGHT_SCALE},
)
ADD_RMS_NORM_FP8 = _define_op(
    "add_rms_norm_fp8",
    add_rms_norm_fp8,
    lambda x, *_: [*_infer_quantized(x), describe_like(x)],
    CheckSpec((*ADD_RMS_NORM_SAMPLES, None)),
)
ACT_MUL_FP8 = _define_op(
    "act_mul_fp8",
    act_mul_fp8,
    lambda x, *_: _infer_quantized(x, x.shape[-1] // 2),
    CheckSpec((SAMPLE_ROWS, "gelu_tanh", None)),
)
FP8_LINEAR = _define_op(
    "fp8_linear",
    fp8_linear,
    _infer_linear,
    CheckSpec(_LINEAR_SAMPLES, rtol=MATMUL_RTOL),
    scale_parameters=_INPUT_SCALE | {"weight_scale": MIN_WEIGHT_SCALE},
)

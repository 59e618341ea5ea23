"""Normalisation ops and residual additions, alone and combined.

A norm's `kind` is "rms", "layer", or Gemma's "offset_rms", which multiplies by one plus its weight.
"""

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import SAMPLE_ROWS, SAMPLE_VECTOR, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, infer_same

RMS_NORM_SAMPLES = SAMPLE_ROWS, SAMPLE_VECTOR, 1e-5
ADD_RMS_NORM_SAMPLES = SAMPLE_ROWS, *RMS_NORM_SAMPLES


def normalize_float(
    x: Tensor, weight: Tensor | None, eps: float, kind: str = "rms", bias: Tensor | None = None
) -> Tensor:
    """Return the norm of `x` in float32, or just `x` in float32 if `weight` is None."""
    x = x.float()
    if weight is None:
        return x
    if kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    weight = weight.float() + 1 if kind == "offset_rms" else weight.float()
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
    return normed if bias is None else normed + bias.float()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMS norm of `x`."""
    return norm(x, weight, eps, "rms", None)


def norm(x: Tensor, weight: Tensor, eps: float, kind: str, bias: Tensor | None) -> Tensor:
    """Return the norm of `x` of the given `kind`, plus `bias`."""
    return normalize_float(x, weight, eps, kind, bias).to(x.dtype).contiguous()


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of `x + residual`, and that sum."""
    return add_norm(x, residual, weight, eps, "rms", None, 1.0, None)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    kind: str,
    bias: Tensor | None,
    factor: float,
    inner_weight: Tensor | None,
    sum_scale: Tensor | None = None,
    parallel: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the norm of `(x * factor + parallel + residual) * sum_scale`, and that sum.

    With an `inner_weight`, `x` first goes through a norm of the same kind, without a bias.
    `sum_scale` has one element. `parallel` is the output of a block that runs beside `x`'s.
    """
    residual_sum = normalize_float(x, inner_weight, eps, kind) * factor + residual
    if parallel is not None:
        residual_sum += parallel
    if sum_scale is not None:
        residual_sum *= sum_scale
    residual_sum = residual_sum.to(x.dtype).contiguous()
    return norm(residual_sum, weight, eps, kind, bias), residual_sum


def norm_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, kind: str) -> Tensor:
    """Return the norm of `x`, plus `residual`."""
    return (normalize_float(x, weight, eps, kind) + residual).to(x.dtype).contiguous()


def scaled_add(x: Tensor, addend: Tensor, factor: float) -> Tensor:
    """Return `x * factor + addend`."""
    return (x.float() * factor + addend).to(x.dtype).contiguous()


RMS_NORM = FusedOp("rms_norm", rms_norm, infer_same, CheckSpec(RMS_NORM_SAMPLES))
NORM = FusedOp("norm", norm, infer_same, CheckSpec((*RMS_NORM_SAMPLES, "layer", SAMPLE_VECTOR)))
ADD_RMS_NORM = FusedOp(
    "add_rms_norm", add_rms_norm, lambda x, *_: infer_same(x) * 2, CheckSpec(ADD_RMS_NORM_SAMPLES)
)
_OPTIONAL_SAMPLES = SAMPLE_VECTOR, 0.5, SAMPLE_VECTOR, Sample((1,)), SAMPLE_ROWS
ADD_NORM = FusedOp(
    "add_norm",
    add_norm,
    ADD_RMS_NORM.infer_outputs,
    CheckSpec((*ADD_RMS_NORM_SAMPLES, "layer", *_OPTIONAL_SAMPLES)),
)
NORM_ADD = FusedOp("norm_add", norm_add, infer_same, CheckSpec((*ADD_RMS_NORM_SAMPLES, "rms")))
SCALED_ADD = FusedOp(
    "scaled_add", scaled_add, infer_same, CheckSpec((SAMPLE_ROWS, SAMPLE_ROWS, 2.5))
)

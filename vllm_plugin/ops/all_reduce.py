"""A tensor-parallel all-reduce, fused with the residual addition and the RMS norm after it.

The ops overwrite `x`, this rank's partial result, with the residual sum. Their last parameters are
those of `quantize_rows`, with the scheme "fp8" and a static scale, or "nvfp4".
"""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import SAMPLE_ROWS, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, infer_same
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.norms import ADD_RMS_NORM_SAMPLES, normalize_float
from vllm_plugin.ops.quantized_outputs import QUANTIZED_NORM, quantize_rows


def all_reduce_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, kind: str, group_name: str
) -> Tensor:
    """Return the norm of `kind`, "rms" or "offset_rms", of `residual` plus all ranks' `x`."""
    residual_sum = torch.ops.vllm.all_reduce(x, group_name).float() + residual.float()
    x.copy_(residual_sum)
    return normalize_float(residual_sum, weight, eps, kind).to(x.dtype)


def quantized_all_reduce_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    kind: str,
    group_name: str,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor,
    scheme: str,
) -> None:
    """Quantise the result of `all_reduce_norm`."""
    normed = all_reduce_norm(x, residual, weight, eps, kind, group_name)
    quantize_rows(normed.float(), values, scales, input_scale, scheme)


# vLLM gives its first tensor-parallel group this name.
_SAMPLES = *ADD_RMS_NORM_SAMPLES, "rms", "tp:0"
_FP8_SAMPLES = SAMPLE_ROWS._replace(dtype=FP8_DTYPE), None, Sample((1,), torch.float32), "fp8"
ALL_REDUCE_NORM = FusedOp(
    "all_reduce_norm",
    all_reduce_norm,
    infer_same,
    CheckSpec(_SAMPLES),
    mutated_parameters={"x"},
    is_collective=True,
)
QUANTIZED_ALL_REDUCE_NORM = FusedOp(
    "quantized_all_reduce_norm",
    quantized_all_reduce_norm,
    lambda *_: [],
    replace(QUANTIZED_NORM.check, samples=(*_SAMPLES, *_FP8_SAMPLES)),
    mutated_parameters={"x", "values", "scales"},
    scale_parameters=QUANTIZED_NORM.scale_parameters,
    is_collective=True,
)

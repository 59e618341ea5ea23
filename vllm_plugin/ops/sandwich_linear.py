"""A matmul whose prologue normalises the previous block's output and adds the residual."""

from typing import Any

from torch import Tensor

from vllm_plugin.ops.check_spec import SAMPLE_ROWS, SAMPLE_VECTOR, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output, describe_like
from vllm_plugin.ops.linear import gated_linear, norm_linear
from vllm_plugin.ops.norms import normalize_float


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
    """Return `activation(linear(norm(sum))) * multiplier`, and the sum.

    The sum is `(norm(x) + residual) * sum_scale`, where `sum_scale` has one element. Both norms are
    of `norm_kind`, "rms" or "offset_rms". If `is_gated`, the matmul is as in `gated_linear`. A step
    whose tensor is None is skipped.
    """
    residual_sum = normalize_float(x, inner_weight, eps, norm_kind) + residual
    if sum_scale is not None:
        residual_sum *= sum_scale
    residual_sum = residual_sum.to(x.dtype).contiguous()
    arguments: tuple[Any, ...] = residual_sum, norm_weight, eps, weight, None, activation, norm_kind
    product = gated_linear(*arguments) if is_gated else norm_linear(*arguments)
    return product if multiplier is None else product * multiplier, residual_sum


def _infer_outputs(x: Any, *rest: Any) -> list[Output]:
    *_, weight, _, is_gated, _ = rest
    return [describe_like(x, weight.shape[0] >> is_gated), describe_like(x)]


_NORM_SAMPLES = SAMPLE_ROWS, SAMPLE_ROWS, SAMPLE_VECTOR, Sample((1,)), SAMPLE_VECTOR, 1e-5, "rms"
_MATMUL_SAMPLES = Sample((SAMPLE_WIDTH, SAMPLE_WIDTH)), "gelu_tanh", False, SAMPLE_ROWS
# A gated matmul has two rows for each output, and no rule gives it a multiplier.
_OUTPUT_DIMS = {"weight": (0, 2), "multiplier": (-1, 2)}
SANDWICH_LINEAR = FusedOp(
    "sandwich_linear",
    sandwich_linear,
    _infer_outputs,
    CheckSpec((*_NORM_SAMPLES, *_MATMUL_SAMPLES), output_dims=_OUTPUT_DIMS),
)

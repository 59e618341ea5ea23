"""Linear layers, with the norm before and the activation or residual addition after them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.distributed import get_tp_group

from vllm_plugin.ops.activations import act_mul, activate
from vllm_plugin.ops.check_spec import SAMPLE_ROWS, SAMPLE_VECTOR, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output, describe_like
from vllm_plugin.ops.norms import RMS_NORM_SAMPLES, normalize_float

# Weight rows converted at a time, which bounds the size of the float32 copy.
WEIGHT_CHUNK_ROWS = 8192
_LAYER = Sample((SAMPLE_WIDTH, SAMPLE_WIDTH)), SAMPLE_VECTOR
_SAMPLES, _NORMED_SAMPLES = (SAMPLE_ROWS, *_LAYER), (*RMS_NORM_SAMPLES, *_LAYER)
_OUTPUT_DIMS = {"weight": (0, 1), "bias": (0, 1)}
_GATED_OUTPUT_DIMS = {"weight": (0, 2), "bias": (0, 2)}


def _multiply_float(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, chunks = x.float(), weight.split(WEIGHT_CHUNK_ROWS)
    product = torch.cat([functional.linear(x, chunk.float()) for chunk in chunks], dim=-1)
    return product if bias is None else product + bias.float()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    return _multiply_float(x, weight, bias).to(x.dtype)


def linear_add(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, factor: float = 1.0
) -> Tensor:
    """Return `linear(x) * factor + residual`."""
    return (_multiply_float(x, weight, bias) * factor + residual.float()).to(x.dtype)


def linear_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group_name: str) -> Tensor:
    """Return the sum of `linear(x)` over the ranks of a vLLM group. Each adds its own `bias`."""
    return torch.ops.vllm.all_reduce(linear(x, weight, bias), group_name)


def norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    norm_kind: str = "rms",
    norm_bias: Tensor | None = None,
) -> Tensor:
    """Return `activation(linear(norm(x)))`. Without a `norm_weight` there is no norm."""
    normed = normalize_float(x, norm_weight, eps, norm_kind, norm_bias)
    product = _multiply_float(normed, weight, bias)
    return (product if activation is None else activate(product, activation)).to(x.dtype)


def gated_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    norm_kind: str = "rms",
    norm_bias: Tensor | None = None,
) -> Tensor:
    """Return `act_mul(linear(norm(x)))`. `weight` has the gate projection's rows, then the up's."""
    normed = normalize_float(x, norm_weight, eps, norm_kind, norm_bias)
    return act_mul(_multiply_float(normed, weight, bias), activation).to(x.dtype)


def _infer_product(x: Any, weight: Any, *_: Any) -> list[Output]:
    return [describe_like(x, weight.shape[0])]


LINEAR = FusedOp("linear", linear, _infer_product, CheckSpec(_SAMPLES, output_dims=_OUTPUT_DIMS))
LINEAR_ADD = FusedOp(
    "linear_add",
    linear_add,
    _infer_product,
    CheckSpec((*_SAMPLES, SAMPLE_ROWS, 0.5), output_dims=_OUTPUT_DIMS | {"residual": (-1, 1)}),
)
LINEAR_ALL_REDUCE = FusedOp(
    "linear_all_reduce",
    linear_all_reduce,
    _infer_product,
    CheckSpec(lambda _: (*_SAMPLES, get_tp_group().unique_name)),
    is_collective=True,
)
NORM_LINEAR = FusedOp(
    "norm_linear",
    norm_linear,
    lambda x, _norm_weight, _eps, *rest: _infer_product(x, *rest),
    CheckSpec((*_NORMED_SAMPLES, "gelu_tanh", "layer", SAMPLE_VECTOR), output_dims=_OUTPUT_DIMS),
)
GATED_LINEAR = FusedOp(
    "gated_linear",
    gated_linear,
    lambda x, _norm_weight, _eps, weight, *_: [describe_like(x, weight.shape[0] // 2)],
    CheckSpec((*_NORMED_SAMPLES, "silu", "rms", None), output_dims=_GATED_OUTPUT_DIMS),
)

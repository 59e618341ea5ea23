"""What runs on CUDA in place of a fused matmul or of attention, for timing against it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm import _custom_ops
from vllm.config import VllmConfig
from vllm.model_executor.layers.utils import cuda_unquantized_gemm, maybe_use_skinny_gemm

from vllm_plugin.devices.cuda.attention_competitor import get_attention_competitor
from vllm_plugin.devices.cuda.kernels import pointwise
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.ops import fused
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.kernel_set import Competitor

Launch = Callable[[], Any]
# Up to this many tokens the plugin's kernels were measured to be the faster on Hopper.
STATIC_MAX_TOKENS = 16


def _get_gemm(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return the matmul of vLLM's unquantised layers: cuBLAS, or its own for some shapes."""
    layer = SimpleNamespace(weight=weight, bias=bias)
    if weight.is_cuda:
        maybe_use_skinny_gemm(layer)
    return partial(cuda_unquantized_gemm, layer, weight=weight, bias=bias)


def _bind_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Launch:
    return partial(_get_gemm(weight, bias), x)


def _bind_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    norm_kind: str = "rms",
    norm_bias: Tensor | None = None,
    is_gated: bool = False,
) -> Launch:
    multiply = _get_gemm(weight, bias)

    def launch() -> Tensor:
        if norm_weight is None:
            product = multiply(x)
        else:
            product = multiply(pointwise.norm(x, norm_weight, eps, norm_kind, norm_bias))
        return pointwise.act_mul(product, activation, is_gated) if activation else product

    return launch


def _bind_fp8_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    input_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    *_: Any,
) -> Launch:
    """The activation is omitted: the launch that quantises the next layer's input computes it."""
    inputs = pointwise.RowInputs(x, norm_weight=norm_weight, input_scale=input_scale)

    def launch() -> Tensor:
        values, scales = pointwise.run_rows(inputs, eps, quantize=True)
        return _custom_ops.cutlass_scaled_mm(values, weight, scales, weight_scale, x.dtype, bias)

    return launch


def get_static_matmul_tokens() -> int:
    """Return the `static_max_tokens` of a matmul's competitor."""
    # Blackwell's tensor cores are of another kind, on which the tiles were not measured.
    return STATIC_MAX_TOKENS if query_device().capability < 100 else 1


def get_competitors(config: VllmConfig) -> dict[FusedOp, Competitor]:
    """Return the competitor of each fused matmul, and of the fused attention."""
    matmul_max_tokens = get_static_matmul_tokens()
    cublas = Competitor("cuBLAS", matmul_max_tokens, _bind_linear)
    return {
        fused.LINEAR: cublas,
        fused.LINEAR_ADD: replace(cublas, residual_parameter="residual"),
        fused.NORM_LINEAR: replace(cublas, bind=_bind_norm_linear),
        fused.GATED_LINEAR: replace(cublas, bind=partial(_bind_norm_linear, is_gated=True)),
        fused.FP8_LINEAR: Competitor(
            "CUTLASS", matmul_max_tokens, _bind_fp8_linear, residual_parameter="residual"
        ),
        fused.ROPE_ATTENTION: get_attention_competitor(config, STATIC_MAX_TOKENS),
    }

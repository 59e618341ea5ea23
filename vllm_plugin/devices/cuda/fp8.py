"""FP8 linear layers whose input is quantised by ops that fusion rules can match."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.kernels.linear.fp8 import cutlass, flashinfer
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.layers.fusion.quant_activation import expose_input_quant_key
from vllm.model_executor.layers.quantization.utils import quant_utils

from vllm_plugin.devices.cuda.kernels.pointwise import MAX_WIDTH
from vllm_plugin.ops import fused
from vllm_plugin.patches.fp8_kernel_table import replace_fp8_kernels

_SUPPORTED_QUANT_KEYS = quant_utils.kFp8DynamicTokenSym, quant_utils.kFp8StaticTensorSym


class _UnquantizedInputKernel(LinearKernel):
    """One of vLLM's FP8 kernels, to which a model passes an input that is not yet quantised.

    A subclass keeps the name of vLLM's class, so that `VLLM_DISABLED_KERNELS` applies to both.
    """

    _is_shared_expert = False

    def input_quant_key(self) -> quant_utils.QuantKey | None:
        """Return None, so that a model does not quantise the input in an op that no rule can fuse.

        No rule sees a shared expert, which runs inside vLLM's MoE op, so that keeps vLLM's fusion.
        """
        return super().input_quant_key() if self._is_shared_expert else None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Prepare the weights as vLLM does, and update the `input_quant_key` of `layer`."""
        super().process_weights_after_loading(layer)
        self._is_shared_expert = "shared_expert" in getattr(layer, "prefix", "")
        expose_input_quant_key(layer, self)


class _FusibleInputKernel(_UnquantizedInputKernel, Fp8LinearKernel):
    """A kernel for per-tensor or per-channel scales, whose input the plugin quantises."""

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the output of `layer` for `x`. vLLM's kernel computes the unsupported cases."""
        if not isinstance(x, Tensor):  # The model has quantised it.
            return super().apply_weights(layer, x, bias)
        weight, _, input_scale, scale_limit = self._get_layer_params(layer)
        input_size, output_size = x.shape[-1], self.get_output_size(weight)
        if (
            self.config.activation_quant_key not in _SUPPORTED_QUANT_KEYS
            or scale_limit is not None
            # vLLM pads a weight whose dimensions are not multiples of 16.
            or weight.shape != (input_size, output_size)
            or input_size > MAX_WIDTH
            or (input_scale is not None and input_scale.dtype != torch.float32)
        ):
            return super().apply_weights(layer, x, bias)
        rows = x.reshape(-1, input_size).contiguous()
        x_fp8, token_scale = fused.FP8_QUANTIZE.target(rows, input_scale)
        output = self.multiply(layer, x_fp8, token_scale, self.config.out_dtype or x.dtype, bias)
        return output.view(*x.shape[:-1], output_size)

    def get_output_size(self, weight: Tensor) -> int:
        """Return the layer's output size, without any padding that `weight` has."""
        return weight.shape[1]

    def multiply(
        self, layer: nn.Module, x: Tensor, token_scale: Tensor, dtype: torch.dtype, bias: Any
    ) -> Tensor:
        """Return the output of `layer` for the FP8 rows `x`, in `dtype`."""
        raise NotImplementedError


class CutlassFp8LinearKernel(_FusibleInputKernel, cutlass.CutlassFp8LinearKernel):
    """vLLM's CUTLASS FP8 kernel, expressed as a quantise op and a matmul op."""

    def get_output_size(self, weight: Tensor) -> int:
        """Return the output size from before vLLM padded `weight`."""
        return self.logical_output_size

    def multiply(
        self, layer: nn.Module, x: Tensor, token_scale: Tensor, dtype: torch.dtype, bias: Any
    ) -> Tensor:
        """Call `fused.FP8_MATMUL`, which rules can replace with the plugin's own matmul."""
        weight, weight_scale, *_ = self._get_layer_params(layer)
        return fused.FP8_MATMUL.target(x, weight, token_scale, weight_scale, dtype, bias)


class FlashInferFp8LinearKernel(_FusibleInputKernel, flashinfer.FlashInferFp8LinearKernel):
    """Blackwell's kernel for static per-tensor scales, after a quantise op."""

    def multiply(
        self, layer: nn.Module, x: Tensor, token_scale: Tensor, dtype: torch.dtype, bias: Any
    ) -> Tensor:
        """Call FlashInfer's matmul, which takes the layer's one input scale."""
        weight, weight_scale, input_scale, _ = self._get_layer_params(layer)
        scales = {"As": input_scale, "Bs": weight_scale}
        return self.apply_scaled_mm(
            A=x, B=weight, out_dtype=dtype, bias=bias, output_shape=[], **scales
        )


class CutlassFp8BlockLinearKernel(_UnquantizedInputKernel, cutlass.CutlassFp8BlockLinearKernel):
    """vLLM's CUTLASS kernel for block scales."""


class FlashInferTrtllmFp8BlockLinearKernel(
    _UnquantizedInputKernel, flashinfer.FlashInferTrtllmFp8BlockLinearKernel
):
    """Blackwell's kernel for block scales."""


def override_fp8_kernels() -> AbstractContextManager[object]:
    """Return a context in which new layers get these kernels instead of vLLM's of the same name."""
    return replace_fp8_kernels(
        CutlassFp8LinearKernel,
        FlashInferFp8LinearKernel,
        CutlassFp8BlockLinearKernel,
        FlashInferTrtllmFp8BlockLinearKernel,
    )

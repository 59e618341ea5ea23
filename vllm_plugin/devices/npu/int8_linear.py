"""The NPU's linear kernel for W8A8 models, written in ops that fusion rules can match."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel, Int8LinearLayerConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.w8a8_utils import convert_to_channelwise
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.devices.npu.int8_kernels import MAX_MATMUL_WIDTH
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused, int8
from vllm_plugin.ops.definition import FusedOp


class NpuInt8LinearKernel(Int8LinearKernel):
    """An int8 linear layer as a quantise op followed by a matmul op."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """Return `(True, None)`: every supported NPU has int8 matmuls."""
        return True, None

    @classmethod
    def can_implement(cls, config: Int8LinearLayerConfig) -> tuple[bool, str | None]:
        """Return whether `config` has symmetric inputs, and if not, the reason."""
        return (True, None) if config.input_symmetric else (False, "needs symmetric inputs")

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Convert the scales of `layer` to per-channel form, and precompute the static ones."""
        check_matmul_size(*layer.weight.shape)
        weight_scale = layer.weight_scale.data
        if not self.config.is_channelwise:
            weight_scale = convert_to_channelwise(weight_scale, layer.logical_widths)
        weight_scale = weight_scale.flatten()
        if self.config.is_static_input_scheme:
            set_static_scales(layer, layer.input_scale.data, weight_scale)
        replace_parameter(layer, "weight", create_parameter(layer.weight.data))
        replace_parameter(layer, "weight_scale", create_parameter(weight_scale))

    def apply_weights(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Quantise `x`, statically or per token, and return the layer's output in its dtype."""
        return apply_int8_layer(layer, x, bias)


def check_matmul_size(output_size: int, input_size: int) -> None:
    """Raise ValueError if one rank's weight is too large for the quantised matmuls."""
    if max(output_size, input_size) > MAX_MATMUL_WIDTH:
        raise ValueError(
            f"An 8-bit matmul on the NPU takes at most {MAX_MATMUL_WIDTH} inputs and outputs, "
            f"but a weight has shape {(output_size, input_size)}. Raise --tensor-parallel-size."
        )


def set_static_scales(layer: LinearBase, input_scale: Tensor, weight_scale: Tensor) -> None:
    """Give `layer` the scales with which its ops quantise by `input_scale`, of shape `[1]`."""
    # Rounded once, so that quantisation and dequantisation use the same value.
    scale = input_scale.to(int8.get_static_scale_dtype(layer.params_dtype))
    # A reload runs this again, and `replace_parameter` then keeps each address.
    replace_parameter(layer, "output_scale", weight_scale * scale)
    replace_parameter(layer, "inverse_input_scale", scale.float().reciprocal())
    replace_parameter(layer, "input_scale", create_parameter(scale.repeat(layer.weight.shape[1])))


def _get_static_operands(layer: LinearBase) -> tuple[Tensor, ...]:
    """Return the arguments of `fused.QUANTIZE` after `x`, or none if `layer` is dynamic."""
    if not hasattr(layer, "inverse_input_scale"):
        return ()
    scales = layer.input_scale, layer.inverse_input_scale
    if hasattr(layer, "scalar_offset"):
        return *scales, layer.input_offset, layer.scalar_offset
    return scales


def _get_matmul(layer: LinearBase, bias: Tensor | None) -> tuple[FusedOp, tuple[Any, ...]]:
    """Return the matmul op of `layer`, and its arguments between the input's and the dtype."""
    if hasattr(layer, "correction"):
        return fused.GROUPED_INT8_LINEAR, (layer.weight, layer.weight_scale, layer.correction, None)
    if hasattr(layer, "scalar_offset"):  # The integer bias includes `bias`.
        return fused.INT8_LINEAR, (layer.weight, layer.output_scale, layer.quant_bias)
    scale = layer.output_scale if _get_static_operands(layer) else layer.weight_scale
    return fused.INT8_LINEAR, (layer.weight, scale, bias)


def apply_int8_layer(layer: LinearBase, x: Tensor, bias: Tensor | None) -> Tensor:
    """Quantise `x`, statically or per token, and return the output of `layer` in its dtype."""
    rows, token_scale = x.reshape(-1, x.shape[-1]), None
    if static_operands := _get_static_operands(layer):
        rows = fused.QUANTIZE.target(rows, *static_operands)
    else:
        rows, token_scale = fused.DYNAMIC_QUANTIZE.target(rows)
    op, operands = _get_matmul(layer, bias)
    output = op.target(rows, token_scale, *operands, x.dtype)
    if bias is not None and hasattr(layer, "correction"):
        output = output + bias
    return output.view(*x.shape[:-1], output.shape[-1])


def _get_spec(tensor: Tensor | None) -> TensorSpec | None:
    """Return the spec of the optional `tensor`."""
    if tensor is None:
        return None
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def get_layer_calls(layer: LinearBase) -> tuple[Call, Call]:
    """Return the quantise call and the matmul call that `apply_int8_layer` makes for `layer`."""
    # K is the second dimension of both `[N, K]` and int4's `[1, K, N / 2]`.
    shape, device = (NUM_TOKENS, layer.weight.shape[1]), layer.weight.device
    rows = TensorSpec.from_shape(shape, layer.params_dtype, device)
    token_scale = None
    if static_operands := _get_static_operands(layer):
        quantize: Call = fused.QUANTIZE.name, (rows, *map(_get_spec, static_operands))
    else:
        quantize = fused.DYNAMIC_QUANTIZE.name, (rows,)
        token_scale = TensorSpec.from_shape((NUM_TOKENS,), torch.float32, device)
    op, operands = _get_matmul(layer, layer.bias)
    specs = replace(rows, dtype=torch.int8), token_scale, *map(_get_spec, operands), rows.dtype
    return quantize, (op.name, specs)


def get_int8_calls(model: nn.Module) -> Iterator[Call]:
    """Yield the op calls that the int8 layers of `model` make, whether or not it is compiled."""
    for layer in (module for module in model.modules() if isinstance(module, LinearBase)):
        if (weight := getattr(layer, "weight", None)) is not None and weight.dtype == torch.int8:
            yield from get_layer_calls(layer)


def refresh_static_scales(model: nn.Module) -> None:
    """Recompute in place `inverse_input_scale` and `output_scale` of each static layer."""
    layer: LinearBase
    for layer in model.modules():
        if hasattr(layer, "inverse_input_scale"):
            scale = layer.input_scale[0]
            layer.inverse_input_scale.copy_(scale.float().reciprocal())
            layer.output_scale.copy_(layer.weight_scale * scale)


def create_parameter(tensor: Tensor) -> nn.Parameter:
    """Return `tensor` as a parameter without gradients."""
    return nn.Parameter(tensor, requires_grad=False)


@functools.cache
def register_kernel() -> None:
    """Register the kernel with vLLM for out-of-tree platforms, once per process."""
    register_linear_kernel(NpuInt8LinearKernel, PlatformEnum.OOT, "int8")

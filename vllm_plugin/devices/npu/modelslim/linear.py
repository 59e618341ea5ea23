"""The linear layers of ModelSlim checkpoints."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from vllm_plugin.devices.npu import int8_linear
from vllm_plugin.devices.npu.modelslim import parameters
from vllm_plugin.devices.npu.modelslim.parameters import check_scale, create_unloaded_scale
from vllm_plugin.features.modelslim import INT4, STATIC, UNUSED_TENSORS
from vllm_plugin.ops import int8
from vllm_plugin.ops.grouped_int8 import create_grouped_weights, encode_scale
from vllm_plugin.patches.start_errors import UnsupportedError

# bfloat16 holds every integer up to this one.
MAX_OFFSET = 256


class ModelSlimLinearMethod(LinearMethodBase):
    """Loads a layer of `layer_type`, and converts it to what `apply_int8_layer` takes."""

    def __init__(self, layer_type: str) -> None:
        self.layer_type = layer_type
        self._register_loader()

    @classmethod
    @functools.cache
    def _register_loader(cls) -> None:
        """Make vLLM's layers load this method's tensors through their parameter classes."""
        register_weight_loader_v2_supported_method(cls)

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Create a parameter for each tensor of the checkpoint."""

        def add_parameter(name: str, cls: type, data: Tensor, **options: Any) -> None:
            loader = extra_weight_attrs["weight_loader"]
            loader = parameters.create_loader(f"{layer.prefix}.{name}", loader)
            layer.register_parameter(name, cls(data=data, weight_loader=loader, **options))

        def add_scale(name: str, cls: type, data: Tensor, **options: Any) -> None:
            add_parameter(name, cls, data, **options)
            is_offset = name == "input_offset"
            getattr(layer, name).dummy_weight_value = 0 if is_offset else parameters.DUMMY_SCALE

        size, per_output = sum(output_partition_sizes), parameter.ChannelQuantScaleParameter
        shape = parameters.get_weight_shape(
            layer.prefix, self.layer_type, size, input_size_per_partition
        )
        weight = torch.empty(shape, dtype=torch.int8)
        options = {"input_dim": 1, "output_dim": 0, "packed_dim": 0}
        add_parameter(
            "weight",
            parameter.PackedvLLMParameter,
            weight,
            packed_factor=size // shape[0],
            **options,
        )
        parameters.add_unused_parameters(layer, layer.prefix, UNUSED_TENSORS[self.layer_type])
        if self.layer_type != STATIC:
            add_scale("weight_scale", per_output, create_unloaded_scale(size, 1), output_dim=0)
            return
        if layer.has_bias and layer.skip_bias_add:
            raise UnsupportedError(f"{layer.prefix} returns its bias, which {STATIC} has folded.")
        for name in "input_scale", "input_offset":
            data = create_unloaded_scale(len(output_partition_sizes))
            add_scale(name, parameter.PerTensorScaleParameter, data)
        # In the checkpoint's usual dtype, because vLLM warns of each tensor with another.
        scale = create_unloaded_scale(size)
        scale = encode_scale(scale) if params_dtype == torch.float16 else scale
        add_scale("deq_scale", per_output, scale, output_dim=0)
        add_parameter("quant_bias", per_output, torch.zeros(size, dtype=torch.int32), output_dim=0)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Derive the operands of the ops, and store the weight as `[K, N]`, in NZ if possible."""
        if self.layer_type == STATIC:
            weight_scale = _set_static_operands(layer)
        else:
            weight_scale = check_scale(f"{layer.prefix}.weight_scale", layer.weight_scale.data)[
                :, 0
            ]
        unused = dict.fromkeys(UNUSED_TENSORS[self.layer_type])
        parameters.set_parameters(layer, **unused)
        if self.layer_type == INT4:
            weight = layer.weight.data[None].mT.contiguous()
            weights = create_grouped_weights(weight, weight_scale[None], layer.params_dtype)
            parameters.set_parameters(layer, **weights._asdict())
        else:
            weight = layer.weight.data.mT.contiguous().mT
            parameters.set_parameters(layer, weight=weight, weight_scale=weight_scale)
        parameters.apply_layout(layer.weight, int8_linear.get_layer_calls(layer)[1])

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Quantise `x`, and return the layer's output in its dtype."""
        return int8_linear.apply_int8_layer(layer, x, bias)


def _get_common_value(layer: LinearBase, name: str) -> Tensor:
    """Return the value that all merged projections of `layer` have for `name`, with shape `[1]`."""
    values = check_scale(f"{layer.prefix}.{name}", getattr(layer, name).data)
    if len(set(values.tolist())) > 1:
        raise UnsupportedError(
            f"{layer.prefix} merges projections that share one input, but their {name} differs: "
            f"{values.tolist()}."
        )
    return values[:1].clone()


def _set_static_operands(layer: LinearBase) -> Tensor:
    """Give a static layer its scales, offsets and integer bias, and return the weight's scales."""
    scale, offset = (_get_common_value(layer, name) for name in ("input_scale", "input_offset"))
    if scale.item() <= 0:
        raise UnsupportedError(f"{layer.prefix}.input_scale is {scale.item()}, not positive.")
    if offset.item() not in range(-MAX_OFFSET, MAX_OFFSET + 1):
        raise UnsupportedError(
            f"{layer.prefix}.input_offset is {offset.item()}, but must be an integer from "
            f"-{MAX_OFFSET} to {MAX_OFFSET}."
        )
    weight_scale = check_scale(f"{layer.prefix}.deq_scale", layer.deq_scale.data) / scale
    int8_linear.set_static_scales(layer, scale, weight_scale)
    offsets = offset.to(int8.get_offset_dtype(layer.params_dtype)).repeat(layer.weight.shape[1])
    # The bias covers all inputs, so of the ranks that split them only the first adds it.
    has_bias = layer.tp_rank == 0 or layer.weight.shape[1] == layer.input_size
    quant_bias = layer.quant_bias.data if has_bias else None
    parameters.set_parameters(
        layer, input_offset=offsets, scalar_offset=offset, quant_bias=quant_bias, deq_scale=None
    )
    return weight_scale

"""vLLM's linear kernel classes for the CPU, which pack a layer's weights and call a fused op.

`replace_parameter` writes each packed tensor over the loaded one, so a weight is in memory once,
and keeps its address when it is reloaded.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel, Int8LinearLayerConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32,
)
from vllm.model_executor.layers.quantization.utils.w8a8_utils import convert_to_channelwise
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import scalar_types

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.devices.cpu.quantization import input_order
from vllm_plugin.devices.cpu.quantization.kernels import BYTES_PER_WORD
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.int4 import TILED_LAYOUT, VALUES_PER_WORD, Int4Weight
from vllm_plugin.ops.quantized_linear import TILE_OUTPUTS, LinearEpilogue, LinearInput
from vllm_plugin.ops.w8a8 import W8A8Weight


def pack_tiles(rows: Tensor) -> Tensor:
    """Return `[N, columns, ...]` as `[N / 16, columns, 16, ...]`, with zeros for missing rows."""
    if padding := -len(rows) % TILE_OUTPUTS:
        rows = torch.cat((rows, rows.new_zeros(padding, *rows.shape[1:])))
    tiles = rows.unflatten(0, (-1, TILE_OUTPUTS)).transpose(1, 2)
    return tiles.clone(memory_format=torch.contiguous_format)


class TiledLinear(ABC):
    """The part of a kernel class that calls its op.

    Attributes:
        output_count: The layer's outputs on this rank, without the padding of the last tile.
    """

    output_count: int

    @abstractmethod
    def get_call(self, layer: LinearBase) -> tuple[FusedOp, tuple]:
        """Return the op, and the fields of its weight record for `layer`."""

    def apply_weights(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the layer's output. Rules add the prologue and the epilogue to this call."""
        op, packed = self.get_call(layer)
        inputs = LinearInput(x.contiguous().view(-1, x.shape[-1]))
        if self.output_count % TILE_OUTPUTS == 0:
            output = op.target(*inputs, *packed, *LinearEpilogue(bias))
        else:
            output = op.target(*inputs, *packed, *LinearEpilogue())[:, : self.output_count]
            output = output.contiguous() if bias is None else output + bias
        return output.view(*x.shape[:-1], self.output_count)


class CpuInt4LinearKernel(TiledLinear, MPLinearKernel):
    """A layer with 4-bit weights. With `weight_type` uint4, it has zero points."""

    @classmethod
    def get_min_capability(cls) -> int:
        """Return 0: the CPU has no compute capability."""
        return 0

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        """Return whether `config` has 4 bits in whole groups, and if not, the reason."""
        input_count = config.partition_weight_shape[0]
        group_size = input_count if config.group_size == -1 else config.group_size
        if config.weight_type not in (scalar_types.uint4, scalar_types.uint4b8):
            return False, f"weight_type={config.weight_type} is not a 4-bit integer"
        if group_size <= 0 or group_size % VALUES_PER_WORD:
            return False, f"{group_size=} is not a positive multiple of {VALUES_PER_WORD}"
        if input_count % group_size:
            return False, f"{group_size=} does not divide the {input_count} inputs of one rank"
        return True, None

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Pack the tensors of `layer` in tiles, with the inputs of each group adjacent."""
        self.output_count = self.config.partition_weight_shape[1]
        words, scales, zeros = (
            None if x is None else x.data.movedim(x.output_dim, 0)
            for x in self._get_weight_params(layer)
        )
        assert words is not None and scales is not None
        if zeros is not None and self.config.weight_type == scalar_types.uint4:
            zeros = unpack_quantized_values_into_int32(zeros, scalar_types.uint4)
            zeros = zeros[: self.output_count].to(torch.uint8)
        else:
            zeros = None
        order = None
        if (groups := input_order.get_groups(layer, scales.shape[1])) is not None:
            words, scales, zeros, order = input_order.sort_inputs(words, scales, zeros, groups)
        replace_parameter(layer, self.w_q_name, pack_tiles(words))
        replace_parameter(layer, self.w_s_name, pack_tiles(scales))
        # The loaded zero points keep their layout, which is smaller.
        replace_parameter(layer, "tiled_zeros", None if zeros is None else pack_tiles(zeros))
        replace_parameter(layer, "input_order", order)

    def get_call(self, layer: LinearBase) -> tuple[FusedOp, tuple]:
        """Return `fused.INT4_LINEAR`, and the fields of the `Int4Weight` of `layer`."""
        weight, scales = getattr(layer, self.w_q_name), getattr(layer, self.w_s_name)
        packed = Int4Weight(weight, scales, layer.tiled_zeros, layer.input_order, TILED_LAYOUT)
        return fused.INT4_LINEAR, packed


class CpuInt8LinearKernel(TiledLinear, Int8LinearKernel):
    """A W8A8 layer, with any of the input schemes of compressed-tensors."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """Return `(True, None)`: every instruction set has the kernel."""
        return True, None

    @classmethod
    def can_implement(cls, config: Int8LinearLayerConfig) -> tuple[bool, str | None]:
        """Return `(True, None)`: the kernel has every variant."""
        return True, None

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Pack the weight of `layer` in tiles, with one scale for each output."""
        weight, scale = layer.weight.data, layer.weight_scale.data
        self.output_count = len(weight)
        if not self.config.is_channelwise:
            scale = convert_to_channelwise(scale, layer.logical_widths)
        if padding := -weight.shape[1] % BYTES_PER_WORD:
            weight = functional.pad(weight, (0, padding))
        # Whole words are copied several times as fast as bytes.
        words = pack_tiles(weight.view(torch.int32))
        replace_parameter(layer, "weight", words.unsqueeze(-1).view(torch.int8))
        replace_parameter(layer, "weight_scale", pack_tiles(scale).flatten(1))
        if layer.input_zero_point is not None:
            replace_parameter(layer, "input_zero_point", layer.input_zero_point.data.int())

    def get_call(self, layer: LinearBase) -> tuple[FusedOp, tuple]:
        """Return `fused.W8A8_LINEAR`, and the fields of the `W8A8Weight` of `layer`."""
        inputs = layer.input_scale, layer.input_zero_point, self.config.input_symmetric
        return fused.W8A8_LINEAR, W8A8Weight(layer.weight, layer.weight_scale, *inputs)


def get_layer_calls(layers: Iterable[LinearBase]) -> Iterator[Call]:
    """Yield the calls of the quantised `layers`, which an LM head or an eager model makes."""
    for layer in layers:
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        if isinstance(kernel := getattr(method, "kernel", None), TiledLinear):
            op, packed = kernel.get_call(layer)
            width = getattr(layer, "input_size_per_partition", None) or layer.embedding_dim
            x: Any = TensorSpec.from_shape(
                (NUM_TOKENS, width), layer.params_dtype, torch.device("cpu")
            )
            specs = (
                TensorSpec.from_shape(field.shape, field.dtype, field.device)
                if isinstance(field, Tensor)
                else field
                for field in packed
            )
            yield op.name, (*LinearInput(x), *specs, *LinearEpilogue())

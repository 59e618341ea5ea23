"""Load gpt-oss's MXFP4 experts into the unquantised MoE layers of the devices without Triton.

An MXFP4 value is a 4-bit float times a power of two, so bfloat16 holds it exactly.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
from vllm.model_executor.utils import set_weight_attrs
from vllm.utils.math_utils import round_up

from vllm_plugin.devices.moe import TorchMoEMethod

# The consecutive inputs that share a scale.
BLOCK_SIZE = 32
# A scale is stored as its exponent plus this.
EXPONENT_BIAS = 127
WEIGHT_NAMES = "w13_weight", "w2_weight"


def unpack_values(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the two unscaled values of each byte of `packed`, along its last dimension."""
    all_bytes = torch.arange(256, dtype=torch.uint8, device=packed.device).view(16, 16)
    table = dequantize_mxfp4_e8m0(all_bytes, all_bytes.new_full((16, 1), EXPONENT_BIAS), dtype)
    values = table.new_empty(len(packed), packed[0].numel(), 2)
    # One slice at a time, since the indices are four times as large as `packed`.
    for source, target in zip(packed, values, strict=True):
        torch.index_select(table.view(256, 2), 0, source.flatten().int(), out=target)
    return values.view(*packed.shape[:-1], -1)


class DequantizingMoEMethod(TorchMoEMethod):
    """A mixin for a device's MoE method, which unpacks each weight as it loads, then scales it."""

    # By this name, vLLM's loader expects the checkpoint's MXFP4 layout.
    weight_dtype = GptOssMxfp4Config.get_name()

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Return the hidden and intermediate sizes. Tensor-parallel ranks get whole blocks."""
        hidden_size, intermediate_size = super().maybe_roundup_sizes(*args, **kwargs)
        return hidden_size, round_up(intermediate_size, BLOCK_SIZE)

    def create_weights(
        self, layer: RoutedExperts, *args: Any, weight_loader: Callable[..., Any], **kwargs: Any
    ) -> None:
        """Create the unquantised weights of `layer`, and a scale for each of their blocks."""

        @functools.wraps(weight_loader)
        def load_weight(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            if loaded_weight.dtype == torch.uint8:
                loaded_weight = unpack_values(loaded_weight, param.dtype)
            return weight_loader(param, loaded_weight, *args, **kwargs)

        super().create_weights(layer, *args, weight_loader=load_weight, **kwargs)
        for name in WEIGHT_NAMES:
            # The loader does not write a rank's padding.
            *shape, num_inputs = getattr(layer, name).data.zero_().shape
            scale = torch.full((*shape, num_inputs // BLOCK_SIZE), EXPONENT_BIAS, dtype=torch.uint8)
            layer.register_parameter(f"{name}_scale", nn.Parameter(scale, requires_grad=False))
            set_weight_attrs(getattr(layer, f"{name}_scale"), {"weight_loader": weight_loader})

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Multiply the weights by their scales in place, and reset the scales to 1."""
        for name in WEIGHT_NAMES:
            weight, scale = getattr(layer, name).data, getattr(layer, f"{name}_scale").data
            factors = (scale.cpu().float() - EXPONENT_BIAS).exp2().to(weight)
            weight.unflatten(-1, (-1, BLOCK_SIZE)).mul_(factors.unsqueeze(-1))
            scale.fill_(EXPONENT_BIAS)
        super().process_weights_after_loading(layer)


class DequantizingMxfp4Config(GptOssMxfp4Config):
    """gpt-oss's quantisation config, with the current device's MoE method."""

    def _make_moe_method(self, moe: FusedMoEConfig) -> TorchMoEMethod:
        # vLLM constructs the method that the worker has registered.
        bases = DequantizingMoEMethod, type(UnquantizedFusedMoEMethod(moe))
        return type(DequantizingMoEMethod.__name__, bases, {})(moe)

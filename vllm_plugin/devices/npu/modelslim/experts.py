"""The quantised experts of ModelSlim checkpoints."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoeWeightScaleSupported,
    RoutedExperts,
)
from vllm.model_executor.utils import set_weight_attrs

from vllm_plugin.compiler.check_inputs import create_specs
from vllm_plugin.compiler.self_check import Call
from vllm_plugin.devices.npu import moe
from vllm_plugin.devices.npu.modelslim import parameters
from vllm_plugin.features.modelslim import UNUSED_TENSORS
from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import NUM_TOKENS, Sample
from vllm_plugin.ops.grouped_int8 import GroupedWeights, create_grouped_weights

# The prefixes of the parameters of the gate and up projections, and of the down projection.
MATRICES = "w13", "w2"
# The self-check of a layout has this many experts, since all would take too much memory.
LAYOUT_CHECK_EXPERTS = 3


class ModelSlimMoEMethod(moe.NpuMoEMethod):
    """Experts with int8 or int4 weights, and int8 activations that are scaled per token."""

    def __init__(self, moe: FusedMoEConfig, gate_up_type: str, down_type: str) -> None:
        super().__init__(moe)
        self.supports_pre_processed_weights = False
        self._types = dict(zip(MATRICES, (gate_up_type, down_type), strict=True))
        self._calls: list[Call] = []

    def get_unsupported_features(self, layer: RoutedExperts) -> dict[str, object]:
        """Also name biases, which no quantised grouped matmul takes in floating point."""
        return super().get_unsupported_features(layer) | {"quantised biases": self.moe.has_bias}

    def create_weights(
        self, layer: RoutedExperts, *args: Any, params_dtype: torch.dtype, **kwargs: Any
    ) -> None:
        """Create a parameter for each kind of tensor in the checkpoint."""
        super().create_weights(layer, *args, params_dtype=torch.int8, **kwargs)
        prefix = layer.layer_name
        for matrix, layer_type in self._types.items():
            num_experts, output_size, input_size = getattr(layer, f"{matrix}_weight").shape
            shape = parameters.get_weight_shape(prefix, layer_type, output_size, input_size)
            tensors = {
                f"{matrix}_weight": torch.empty(num_experts, *shape, dtype=torch.int8),
                f"{matrix}_weight_scale": parameters.create_unloaded_scale(
                    num_experts, output_size, 1
                ),
            }
            parameters.set_parameters(layer, **tensors)
            for name in tensors:
                loader = parameters.create_loader(f"{prefix}.{name}", kwargs["weight_loader"])
                set_weight_attrs(getattr(layer, name), {"weight_loader": loader})
            scale = getattr(layer, f"{matrix}_weight_scale")
            scale.quant_method = FusedMoeWeightScaleSupported.CHANNEL.value
            scale.dummy_weight_value = parameters.DUMMY_SCALE
            unused = (f"{matrix}_{name}" for name in UNUSED_TENSORS[layer_type])
            parameters.add_unused_parameters(layer, prefix, unused)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Derive the matmuls' operands, and store each weight as `[E, K, N]`, in NZ if possible."""
        for matrix in MATRICES:
            name = f"{matrix}_weight_scale"
            scale = parameters.check_scale(f"{layer.layer_name}.{name}", getattr(layer, name).data)
            weight = getattr(layer, f"{matrix}_weight").data.mT.contiguous()
            weights = create_grouped_weights(weight, scale[..., 0], layer.params_dtype)
            tensors = {f"{matrix}_{field}": x for field, x in weights._asdict().items()}
            parameters.set_parameters(layer, **tensors)
            call = _get_matmul_call(weights, layer.params_dtype)
            parameters.apply_layout(getattr(layer, f"{matrix}_weight"), call)
        self._calls = [_get_quantize_call(layer)]

    def get_fused_calls(self) -> list[Call]:
        """Return the calls of fused ops that the experts make, for the self-check."""
        return self._calls

    def apply_experts(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        """Return each token's weighted sum over those of its experts that this rank holds."""
        options = layer.activation.value, moe.Placement.from_layer(layer)
        return moe.run_quantized_experts(x, topk_weights, topk_ids, *_get_weights(layer), *options)

    def apply_reference(self, layer: RoutedExperts, x: Tensor, local_index: int) -> Tensor:
        """Return one expert's output for each row of `x`, in plain PyTorch."""
        activation = layer.activation.value
        return moe.run_quantized_reference(x, local_index, *_get_weights(layer), activation)

    def create_check_input(self, layer: RoutedExperts, num_tokens: int) -> Tensor:
        """Return a random input, small enough that no real expert overflows float16."""
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(num_tokens, layer.w13_weight.shape[1], generator=generator) / 2
        return x.to(layer.w13_weight.device, layer.params_dtype)


def _get_weights(layer: RoutedExperts) -> tuple[GroupedWeights, GroupedWeights]:
    """Return the operands of the gate and up projections, and those of the down projection."""
    return (
        GroupedWeights(layer.w13_weight, layer.w13_weight_scale, layer.w13_correction),
        GroupedWeights(layer.w2_weight, layer.w2_weight_scale, layer.w2_correction),
    )


def _get_quantize_call(layer: RoutedExperts) -> Call:
    """Return the call that quantises the input of the down projection."""
    width, op = layer.w2_weight.shape[1], fused.DYNAMIC_QUANTIZE
    if layer.activation.value == "silu":
        width, op = 2 * width, fused.SILU_MUL_DYNAMIC_QUANTIZE
    rows = Sample((NUM_TOKENS, width))
    return op.name, create_specs((rows,), layer.params_dtype, layer.w2_weight.device)


def _get_matmul_call(weights: GroupedWeights, dtype: torch.dtype) -> Call:
    """Return a call of the grouped matmul with a few experts of the shape of `weights`."""
    rows = Sample((NUM_TOKENS, weights.weight.shape[1]), torch.int8)
    operands = (
        None if x is None else Sample((LAYOUT_CHECK_EXPERTS, *x.shape[1:]), x.dtype)
        for x in weights
    )
    counts = Sample((LAYOUT_CHECK_EXPERTS,), torch.int64)
    samples = rows, Sample((NUM_TOKENS,), torch.float32), *operands, counts, dtype
    return fused.GROUPED_INT8_LINEAR.name, create_specs(samples, dtype, weights.weight.device)

"""MoE layers on the CPU: vLLM's routing in torch, then one kernel call for all experts."""

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_plugin.devices.moe import TorchMoEMethod, get_expert_arguments, select_experts_in_torch
from vllm_plugin.ops.activations import ACTIVATIONS, CLAMPED_SWIGLU
from vllm_plugin.ops.fused import EXPERTS


class CpuMoEMethod(TorchMoEMethod):
    """The CPU's method for unquantised MoE layers."""

    def get_unsupported_features(self, layer: RoutedExperts) -> dict[str, object]:
        """Return each MoE feature that the CPU lacks, mapped to whether `layer` uses it."""
        activation = layer.activation.value
        return {f"the activation {activation}": activation not in (*ACTIVATIONS, CLAMPED_SWIGLU)}

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """Route each token of `x`, and return the weighted sum of its experts on this rank."""
        weights, topk_ids = select_experts_in_torch(layer, x, router_logits)
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids]
        return EXPERTS.target(x, weights, topk_ids, *get_expert_arguments(layer))

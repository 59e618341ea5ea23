"""Run an MoE layer's shared experts, and a draft's untraced layers, on the CPU's matmul kernel.

vLLM calls them inside its MoE op or outside the compiled model, where no fusion rule applies.
Without native 16-bit instructions, torch's matmul would take longer for them than the rest of a
prefill does.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops.fused import LINEAR


class KernelLinearMethod(UnquantizedLinearMethod):
    """vLLM's unquantised linear method, with the fused op for up to `max_tokens` rows."""

    def __init__(self, max_tokens: float) -> None:
        super().__init__()
        self.max_tokens = max_tokens

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the product of `x` and the weight of `layer`, plus `bias`."""
        weight = layer.weight
        is_plain = x.dim() == 2 and x.dtype == weight.dtype and weight.is_contiguous()
        if is_plain and bias is None and len(x) <= self.max_tokens:
            return LINEAR.target(x.contiguous(), weight, None)
        return super().apply(layer, x, bias)


def _list_untraced_modules(draft: Any) -> list[nn.Module]:
    """Return the parts of a `draft` model, or of None, that run outside any compiled graph."""
    if draft is not None and not has_compiled_submodule(draft):
        return [draft]
    # EAGLE-3 projects the target's hidden states before its forward pass.
    is_eagle3 = hasattr(draft, "combine_hidden_states") and hasattr(draft.model, "fc")
    return [draft.model.fc] if is_eagle3 else []


def install_linear_kernel(
    layers: Iterable[nn.Module], draft: nn.Module | None, max_tokens: float
) -> list[Call]:
    """Give the kernel to the shared experts among `layers` and to the untraced parts of `draft`.

    Returns the kernel's calls, for the self-check.
    """
    calls, experts = [], (layer for layer in layers if isinstance(layer, SharedExperts))
    for module in chain(experts, _list_untraced_modules(draft)):
        for linear in module.modules():
            if type(getattr(linear, "quant_method", None)) is UnquantizedLinearMethod:
                linear.quant_method = KernelLinearMethod(max_tokens)
                weight: Any = linear.weight
                shapes = (NUM_TOKENS, weight.shape[1]), tuple(weight.shape)
                specs = (TensorSpec.from_shape(s, weight.dtype, weight.device) for s in shapes)
                calls.append((LINEAR.name, (*specs, None)))
    return calls

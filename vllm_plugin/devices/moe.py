"""The base class of the MoE methods of the devices without Triton."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.platforms import current_platform

from vllm_plugin.devices.support import reject_layer_variants
from vllm_plugin.ops.moe_layer import find_expert_scales


class Routing(NamedTuple):
    """A layer's routing, by the parameter names of vLLM's `select_experts`."""

    top_k: int
    renormalize: bool
    scoring_func: str
    routed_scaling_factor: float
    use_grouped_topk: bool
    num_expert_group: int
    topk_group: int

    @classmethod
    def from_layer(cls, layer: RoutedExperts) -> "Routing":
        """Return the routing of `layer`.

        vLLM's ungrouped routing ignores `e_score_correction_bias`, so a layer that has one is
        routed as a single group.
        """
        options = layer.top_k, layer.renormalize, layer.scoring_func, layer.routed_scaling_factor
        if layer.use_grouped_topk:
            return cls(*options, True, layer.num_expert_group, layer.topk_group)
        has_bias = layer.e_score_correction_bias is not None
        return cls(*options, has_bias and layer.custom_routing_function is None, 1, 1)


def select_experts_in_torch(
    layer: RoutedExperts, x: Tensor, router_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the float32 weights and the int32 ids of each token's experts, as vLLM routes."""
    if (scales := find_expert_scales(layer)) is not None:  # Its own function takes 13 ops.
        logits, topk_ids = router_logits.float().topk(layer.top_k)
        return logits.softmax(-1) * scales[topk_ids], topk_ids.int()
    return cpu_router.select_experts(
        x,
        router_logits.float(),
        custom_routing_function=layer.custom_routing_function,
        e_score_correction_bias=layer.e_score_correction_bias,
        **Routing.from_layer(layer)._asdict(),
    )


def get_local_experts(layer: RoutedExperts) -> range:
    """Return the global ids of the experts whose weights this rank holds, in their order there."""
    config = layer.moe_config
    count, remainder = divmod(layer.global_num_experts, config.ep_size)
    first = config.ep_rank * count + min(config.ep_rank, remainder)
    return range(first, first + layer.local_num_experts)


def get_expert_arguments(
    layer: RoutedExperts,
) -> tuple[Tensor, Tensor, str, Tensor | None, Tensor | None]:
    """Return the arguments of `fused.EXPERTS` that follow the routing."""
    biases = (layer.w13_bias, layer.w2_bias) if layer.moe_config.has_bias else (None, None)
    return layer.w13_weight, layer.w2_weight, layer.activation.value, *biases


class TorchMoEMethod(UnquantizedFusedMoEMethod):
    """vLLM's method for unquantised MoE layers, for a device that supplies routing and experts."""

    @classmethod
    @functools.cache
    def register_override(cls) -> None:
        """Register this class as vLLM's out-of-tree MoE method, once per process."""
        UnquantizedFusedMoEMethod.register_oot(cls)

    @property
    def is_monolithic(self) -> bool:
        """True: the method also routes, because vLLM's routers call its compiled ops."""
        return True

    def get_unsupported_features(self, layer: RoutedExperts) -> Mapping[str, object]:
        """Return each MoE feature that the device lacks, mapped to whether `layer` uses it."""
        raise NotImplementedError

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        """Create the weights of `layer`, or raise UnsupportedError for a feature that it uses."""
        swiglu_options = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        routing = Routing.from_layer(layer)
        features = {
            **self.get_unsupported_features(layer),
            f"{routing.scoring_func} scores": routing.scoring_func not in ("softmax", "sigmoid"),
            # vLLM's routers disagree on whether the scale applies without grouped routing.
            "a routing scale without groups": routing.routed_scaling_factor != 1
            and not routing.use_grouped_topk,
            "hash routing": layer.hash_indices_table is not None,
            "router weights on the input": layer.apply_router_weight_on_input,
            "a modified SwiGLU": any(option is not None for option in swiglu_options),
        }
        device = current_platform.device_name.upper()
        reject_layer_variants(features, f"The {device} device's experts do not support")
        super().create_weights(layer, *args, **kwargs)

"""MoE layers on the NPU, with `npu_grouped_matmul`."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router import cpu_router

from vllm_plugin.compiler.check_inputs import create_input_for
from vllm_plugin.devices.moe import (
    Routing,
    TorchMoEMethod,
    get_expert_arguments,
    get_local_experts,
    select_experts_in_torch,
)
from vllm_plugin.devices.npu.int8_kernels import (
    DYNAMIC_MODE,
    GROUP_LIST_COUNTS,
    grouped_int8_linear,
    run_grouped_matmul,
)
from vllm_plugin.devices.npu.weight_layout import ND_FORMAT, cast_to_format
from vllm_plugin.log import logger
from vllm_plugin.ops import fused
from vllm_plugin.ops.activations import CLAMPED_SWIGLU, SWIGLU_ALPHA, SWIGLU_LIMIT
from vllm_plugin.ops.grouped_int8 import GroupedWeights

NO_QUANTIZATION = -1
# The codes of `npu_moe_gating_top_k` for its scores, and for a group's score.
SIGMOID_SCORES = 1
GROUP_MAXIMUM, GROUP_TOP_TWO_SUM = 0, 1
GATING_CHECK_TOKENS = 67


class Placement(NamedTuple):
    """The ids of the experts that this rank holds, and the number of experts on all ranks."""

    local_experts: range
    num_experts: int

    @classmethod
    def from_layer(cls, layer: RoutedExperts) -> "Placement":
        """Return the placement of the experts of `layer`."""
        return cls(get_local_experts(layer), layer.global_num_experts)


def _apply_geglu(rows: Tensor) -> Tensor:
    """Return GELU-and-mul of `rows`. `npu_gelu_mul` takes no more than 1024 columns."""
    gate, up = rows.chunk(2, -1)
    return torch.nn.functional.gelu(gate, approximate="tanh") * up


_ACTIVATIONS = {
    "silu": torch_npu.npu_swiglu,
    "gelu_tanh": _apply_geglu,
    CLAMPED_SWIGLU: partial(torch_npu.npu_clipped_swiglu, alpha=SWIGLU_ALPHA, limit=SWIGLU_LIMIT),
}


def select_experts(router_logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Return the softmax weights and the ids of each token's `top_k` experts."""
    weights, topk_ids, _ = torch_npu.npu_moe_gating_top_k_softmax(router_logits, None, top_k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, topk_ids


def select_sigmoid_experts(
    router_logits: Tensor, bias: Tensor | None, routing: Routing
) -> tuple[Tensor, Tensor]:
    """Return the renormalised sigmoid weights and the ids of each token's experts."""
    weights, topk_ids, _ = torch_npu.npu_moe_gating_top_k(
        router_logits.float(),
        routing.top_k,
        bias=None if bias is None else bias.float(),
        k_group=routing.topk_group,
        group_count=routing.num_expert_group,
        group_select_mode=GROUP_MAXIMUM if bias is None else GROUP_TOP_TWO_SUM,
        norm_type=SIGMOID_SCORES,
        routed_scaling_factor=routing.routed_scaling_factor,
    )
    return weights, topk_ids


@cache
def check_sigmoid_routing(
    routing: Routing, num_experts: int, has_bias: bool, device: torch.device
) -> bool:
    """Return whether `select_sigmoid_experts` routes random logits as vLLM does.

    The sizes that its operator accepts differ between releases of CANN.
    """
    generator, shape = torch.Generator().manual_seed(0), (GATING_CHECK_TOKENS + 1, num_experts)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    logits, bias = values[1:], values[0] / 8 if has_bias else None

    def scatter_weights(weights: Tensor, topk_ids: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, topk_ids.cpu().long(), weights.cpu())

    options = routing._asdict() | {"e_score_correction_bias": bias}
    expected = scatter_weights(*cpu_router.select_experts(logits, logits, **options))
    try:
        inputs = logits.to(device), None if bias is None else bias.to(device)
        actual = scatter_weights(*select_sigmoid_experts(*inputs, routing))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    except (AssertionError, RuntimeError, ValueError) as error:
        logger.warning("npu_moe_gating_top_k failed its check, so torch ops route: %s", error)
        return False
    return True


def _dispatch(
    x: Tensor, topk_ids: Tensor, placement: Placement, quant_mode: int = NO_QUANTIZATION
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the rows of `x` by local expert. The rows after those are undefined.

    Returns:
        The rows; the row index of each entry of `topk_ids`, or -1 for another rank's expert; each
        local expert's row count; and with `DYNAMIC_MODE`, the scale of each int8 row.
    """
    return torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        topk_ids.to(torch.int32).contiguous(),
        active_num=topk_ids.numel(),
        expert_num=placement.num_experts,
        active_expert_range=[placement.local_experts.start, placement.local_experts.stop],
        expert_tokens_num_type=GROUP_LIST_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=quant_mode,
    )


def _combine(rows: Tensor, row_indices: Tensor, weights: Tensor, placement: Placement) -> Tensor:
    """Return each token's sum of its `rows`, weighted by `weights`. Index -1 adds nothing."""
    if len(placement.local_experts) < placement.num_experts:
        weights = weights.masked_fill(row_indices.view(weights.shape) < 0, 0)
    return torch_npu.npu_moe_token_unpermute(rows, row_indices, weights.to(rows.dtype))


def run_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    placement: Placement | None = None,
) -> Tensor:
    """Run `fused.EXPERTS` for the local experts of `placement`, which by default are all.

    If `x` is bfloat16, the biases must be float32.
    """
    placement = placement or Placement(range(len(down)), len(down))
    rows, row_indices, counts, _ = _dispatch(x, topk_ids, placement)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return run_grouped_matmul(rows, weight.mT, counts, bias=None if bias is None else [bias])

    hidden = _ACTIVATIONS[activation](project(rows, gate_up, gate_up_bias))
    return _combine(project(hidden, down, down_bias), row_indices, topk_weights, placement)


def run_quantized_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: GroupedWeights,
    down: GroupedWeights,
    activation: str,
    placement: Placement,
) -> Tensor:
    """Return `run_experts` for integer weights, with each matmul's input in int8 per token."""
    rows, row_indices, counts, scale = _dispatch(x, topk_ids, placement, DYNAMIC_MODE)
    hidden = grouped_int8_linear(rows, scale, *gate_up, counts, x.dtype)
    if activation == "silu":
        rows, scale = fused.SILU_MUL_DYNAMIC_QUANTIZE.target(hidden)
    else:
        rows, scale = fused.DYNAMIC_QUANTIZE.target(_ACTIVATIONS[activation](hidden))
    outputs = grouped_int8_linear(rows, scale, *down, counts, x.dtype)
    return _combine(outputs, row_indices, topk_weights, placement)


def run_quantized_reference(
    x: Tensor, index: int, gate_up: GroupedWeights, down: GroupedWeights, activation: str
) -> Tensor:
    """Return the output of the local expert `index` for each row of `x`, in plain PyTorch."""

    def project(rows: Tensor, weights: GroupedWeights) -> Tensor:
        weights = weights._replace(weight=cast_to_format(weights.weight.data, ND_FORMAT))
        operands = (None if each is None else each[index, None] for each in weights)
        inputs = fused.DYNAMIC_QUANTIZE.reference(rows)
        return fused.GROUPED_INT8_LINEAR.reference(*inputs, *operands, None, x.dtype)

    return project(fused.ACT_MUL.reference(project(x, gate_up), activation), down)


class NpuMoEMethod(TorchMoEMethod):
    """The NPU's method for unquantised MoE layers."""

    def get_unsupported_features(self, layer: RoutedExperts) -> dict[str, object]:
        """Return each MoE feature that the NPU lacks, mapped to whether `layer` uses it."""
        activation = layer.activation.value
        return {f"the activation {activation}": activation not in _ACTIVATIONS}

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        """Create the weights. In bfloat16, `npu_grouped_matmul` needs float32 biases."""
        super().create_weights(layer, *args, **kwargs)
        self._uses_sigmoid_operator = _fits_sigmoid_operator(layer)
        if self.moe.has_bias and layer.w2_weight.dtype == torch.bfloat16:
            for bias in layer.w13_bias, layer.w2_bias:
                bias.data = bias.data.float()

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """Route each token of `x` by `router_logits`, and return its experts' weighted sum."""
        routing, bias = Routing.from_layer(layer), layer.e_score_correction_bias
        if self._uses_sigmoid_operator:
            weights, topk_ids = select_sigmoid_experts(router_logits, bias, routing)
        elif _is_plain_softmax(layer, routing):
            weights, topk_ids = select_experts(router_logits, routing.top_k, routing.renormalize)
            if routing.routed_scaling_factor != 1:
                weights = weights * routing.routed_scaling_factor
        else:
            weights, topk_ids = select_experts_in_torch(layer, x, router_logits)
        return self.apply_experts(layer, x, weights, topk_ids)

    def apply_experts(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        """Return each token's weighted sum over those of its experts that this rank holds."""
        arguments = *get_expert_arguments(layer), Placement.from_layer(layer)
        return run_experts(x, topk_weights, topk_ids, *arguments)

    def apply_reference(self, layer: RoutedExperts, x: Tensor, local_index: int) -> Tensor:
        """Return one expert's output for each row of `x`, in plain PyTorch."""
        topk_ids = torch.full((len(x), 1), local_index, device="cpu")
        weights = torch.ones_like(topk_ids, dtype=torch.float32)
        return fused.EXPERTS.reference(x, weights, topk_ids, *get_expert_arguments(layer))

    def create_check_input(self, layer: RoutedExperts, num_tokens: int) -> Tensor:
        """Return a random input for which the experts' outputs are of moderate size."""
        return create_input_for(layer.w13_weight.flatten(0, 1), num_tokens)


def _is_plain_softmax(layer: RoutedExperts, routing: Routing) -> bool:
    """Return whether `layer` selects the largest softmax scores among all its experts."""
    return (
        routing.scoring_func == "softmax"
        and routing.topk_group == routing.num_expert_group
        and layer.e_score_correction_bias is None
        and layer.custom_routing_function is None
    )


def _fits_sigmoid_operator(layer: RoutedExperts) -> bool:
    """Return whether `select_sigmoid_experts` can route for `layer`. It always renormalises."""
    routing, has_bias = Routing.from_layer(layer), layer.e_score_correction_bias is not None
    return (
        routing.scoring_func == "sigmoid"
        and routing.renormalize
        and layer.custom_routing_function is None
        and check_sigmoid_routing(
            routing, layer.global_num_experts, has_bias, layer.w2_weight.device
        )
    )

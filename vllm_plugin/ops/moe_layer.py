"""Describe vLLM's MoE layers for the ops in `moe_decode`, and fetch their weights.

Classes are recognised by their exact name, because a subclass may compute anything. A layer with
an unknown part keeps vLLM's kernels.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.utils import deep_gemm

from vllm_plugin.ops.activations import ACTIVATIONS
from vllm_plugin.ops.fp8 import FP8_DTYPE

# The rows and the columns that share a scale in a block-scaled FP8 matrix.
SCALE_BLOCK = 128
# The vLLM backends whose weights are plain matrices. Each has the number of adjacent gate or up
# rows, where 0 means all, and whether the up rows come first.
ROW_ORDERS = {
    "TRITON": (0, False),
    "VLLM_CUTLASS": (0, False),
    "FLASHINFER_CUTLASS": (0, True),
    "FLASHINFER_CUTEDSL": (32, True),
}
# Each computes `down_proj(act_fn(gate_up_proj(x)))`, times `sigmoid(expert_gate(x))` if it has one.
SHARED_EXPERT_CLASSES = {
    "AfmoeMLP",
    "BailingMLP",
    "DeepseekV2MLP",
    "Ernie4_5_MoeMLP",
    "Exaone4GatedMLP",
    "Glm4MoeMLP",
    "HYV3FeedForward",
    "Qwen2MoeMLP",
    "Qwen3MoeMLP",
}
# vLLM's FP8 linear kernels whose attribute `quant_fp8` describes how they quantise their input.
W8A8_LINEAR_KERNELS = {
    "CutlassFp8BlockLinearKernel",
    "CutlassFp8LinearKernel",
    "DeepGemmFp8BlockLinearKernel",
    "FlashInferFp8LinearKernel",
    "TritonFp8BlockLinearKernel",
    "TritonFp8LinearKernel",
}


class Routing(NamedTuple):
    """How a token's logits select experts. A tie goes to the lowest index, and NaN scores 0.

    Attributes:
        scoring: "softmax" or "sigmoid".
        renormalize: Whether the selected experts' weights are divided by their sum.
        scale: The multiplier of the weights after that.
        num_groups, top_groups: Only the best `top_groups` groups of adjacent experts compete. A
            group's score is its best expert's, or with a score bias the sum of its best two.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1


class ExpertLayout(NamedTuple):
    """The shapes and formats of a layer's `ExpertWeights`.

    Attributes:
        expert_width, shared_width: The intermediate sizes. 0 means no shared expert.
        run_length: A routed expert's gate and up rows alternate in runs of this length.
        scaling, shared_scaling: For FP8 weights, "tensor", "channel" or "block". Otherwise None.
        input_scaling, shared_input_scaling: For FP8 weights, the scale with which each projection's
            input is quantised: "static", dynamic per "token", or with block scales dynamic per
            "group" of `SCALE_BLOCK` columns. "group_ue8m0" rounds that up to a power of two.
    """

    num_experts: int
    expert_width: int
    run_length: int
    is_up_first: bool = False
    activation: str = "silu"
    scaling: str | None = None
    shared_width: int = 0
    shared_scaling: str | None = None
    has_shared_gate: bool = False
    has_score_bias: bool = False
    input_scaling: str | None = None
    shared_input_scaling: str | None = None
    has_expert_scales: bool = False


class ExpertWeights(NamedTuple):
    """A layer's tensors, all contiguous. Matrices are `[experts, outputs, inputs]`.

    Attributes:
        gate_up_input_scale, down_input_scale: For "static" input scaling, one float32 each.
        shared_gate: `[1, inputs]`. The sigmoid of its product multiplies the shared expert's.
        score_bias: Added to the scores that select experts, but not to the experts' weights.
        expert_scales: Multiply each expert's routing weight. They have the model's dtype.
        is_padding: The rows of the current batch that belong to no request.
    """

    gate_up: Tensor
    gate_up_scales: Tensor | None
    down: Tensor
    down_scales: Tensor | None
    gate_up_input_scale: Tensor | None
    down_input_scale: Tensor | None
    shared_gate_up: Tensor | None
    shared_gate_up_scales: Tensor | None
    shared_down: Tensor | None
    shared_down_scales: Tensor | None
    shared_gate_up_input_scale: Tensor | None
    shared_down_input_scale: Tensor | None
    shared_gate: Tensor | None
    score_bias: Tensor | None
    expert_scales: Tensor | None
    is_padding: Tensor


class MoeInfo(NamedTuple):
    """The properties of an MoE layer that a rule may read. The cache key has only these.

    Attributes:
        router_dtypes: If the layer computes its logits itself, its router's weight's and theirs.
        needs_float32_logits: Whether vLLM would compute the scores in the logits' dtype.
    """

    routing: Routing
    layout: ExpertLayout
    hidden_size: int
    router_dtypes: tuple[torch.dtype, torch.dtype] | None
    needs_float32_logits: bool


class _UnsupportedLayerError(Exception):
    """A layer has the feature that the message names."""


def _reject_features(features: Mapping[str, object]) -> None:
    if feature := next((name for name, is_used in features.items() if is_used), None):
        raise _UnsupportedLayerError(feature)


def _get_class_name(value: object) -> str:
    return type(value).__name__


def get_scale_block(scaling: str | None, num_rows: int, width: int) -> tuple[int, int]:
    """Return the rows and the columns of a matrix that share one scale."""
    if scaling == "block":
        return SCALE_BLOCK, SCALE_BLOCK
    return 1 if scaling == "channel" else num_rows, width


def _find_scaling(
    weight: Tensor, scales: Tensor | None, shape: tuple[int, int, int], dtype: torch.dtype
) -> str | None:
    """Return the scaling of a stack of matrices, which must be plain and have `shape`."""
    is_plain = weight.shape == shape and weight.is_contiguous()
    _reject_features({"padded or repacked weights": not is_plain})
    if scales is None and weight.dtype == dtype:
        return None
    count, num_rows, width = shape
    if weight.dtype == FP8_DTYPE and scales is not None and scales.dtype == torch.float32:
        blocks = count * num_rows * width / SCALE_BLOCK**2
        scalings = {
            "block": scales.shape[-2:] == (num_rows / SCALE_BLOCK, width / SCALE_BLOCK)
            and scales.numel() == blocks,
            "tensor": scales.numel() == count,
            "channel": scales.numel() == count * num_rows,
        }
        for scaling, is_match in scalings.items():
            if is_match and scales.is_contiguous():
                return scaling
    raise _UnsupportedLayerError(f"{weight.dtype} weights with other scales")


def _find_mlp_scaling(
    tensors: list[Any], count: int, width: int, hidden_size: int, dtype: torch.dtype
) -> str | None:
    gate_up, gate_up_scales, down, down_scales, *_ = tensors
    scaling = _find_scaling(gate_up, gate_up_scales, (count, 2 * width, hidden_size), dtype)
    down_scaling = _find_scaling(down, down_scales, (count, hidden_size, width), dtype)
    _reject_features({"projections in different formats": scaling != down_scaling})
    return scaling


def _get_routed_tensors(layer: Any) -> list[Any]:
    experts = layer.routed_experts
    quant = experts.quant_method.moe_quant_config
    scales = (quant.w1_scale, quant.w2_scale) if quant else (None, None)
    input_scales = (quant.a1_scale, quant.a2_scale) if quant else (None, None)
    return [experts.w13_weight, scales[0], experts.w2_weight, scales[1], *input_scales]


def _get_shared_modules(layer: Any) -> tuple[Any, Any]:
    """Return the layer's shared MLP and the linear layer that gates it. Either may be None."""
    mlp: Any = layer.shared_experts._layer if layer.shared_experts else None
    if _get_class_name(mlp) == "SharedExpertMLP":  # The Transformers backend's wrapper.
        return mlp.shared_experts, mlp.gate
    return mlp, getattr(mlp, "expert_gate", None)


def _get_shared_tensors(mlp: Any) -> list[Any]:
    tensors, linears = [], (mlp.gate_up_proj, mlp.down_proj)
    for linear in linears:
        scales = getattr(linear, "weight_scale_inv", getattr(linear, "weight_scale", None))
        # vLLM holds FP8 weights without block scales as a transposed view.
        weight = linear.weight if linear.weight.stride(1) == 1 else linear.weight.t()
        tensors += [weight[None], scales]
    return tensors + [getattr(linear, "input_scale", None) for linear in linears]


def find_expert_scales(owner: Any) -> Tensor | None:
    """Return each expert's scale if the `custom_routing_function` of `owner` is Gemma 4's.

    That function selects by softmax, renormalises, and multiplies each weight by its scale.
    """
    function = getattr(owner, "custom_routing_function", None)
    router: Any = getattr(function, "__self__", None)
    is_known = _get_class_name(router) == "Gemma4Router" and function == router.routing_function
    return router.per_expert_scale if is_known else None


def get_expert_weights(layer: Any, x: Tensor) -> ExpertWeights:
    """Return the current tensors of a `layer` that has a `MoeInfo`, for the batch of rows `x`."""
    # Only MoE models load this package.
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    mlp, gate = _get_shared_modules(layer)
    shared = [None] * 6 if mlp is None else _get_shared_tensors(mlp)
    if (is_padding := get_moe_padding_mask(len(x))) is None:
        is_padding = x.new_zeros(len(x), dtype=torch.bool)
    others = gate and gate.weight, getattr(layer.router, "e_score_correction_bias", None)
    scales = find_expert_scales(layer.router)
    return ExpertWeights._make([*_get_routed_tensors(layer), *shared, *others, scales, is_padding])


def _describe_routing(router: Any) -> Routing:
    name, num_experts = _get_class_name(router), router.global_num_experts
    if find_expert_scales(router) is not None and not router.eplb_state:
        return Routing(router.top_k)
    is_known = name in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
    _reject_features({f"the router {name}": not is_known})
    num_groups, top_groups = (getattr(router, key, 1) for key in ("num_expert_group", "topk_group"))
    bias = getattr(router, "e_score_correction_bias", None)
    is_plain_bias = bias is None or (bias.dtype, bias.shape) == (torch.float32, (num_experts,))
    group_size, remainder = divmod(num_experts, num_groups)
    _reject_features(
        {
            f"{router.scoring_func} scores": router.scoring_func not in ("softmax", "sigmoid"),
            "hash routing": getattr(router, "_hash_indices_table", None) is not None,
            "a score bias for images": router.bias_vl is not None,
            "a score bias that is not a float32 vector": not is_plain_bias,
            "shared experts among the routed ones": getattr(router, "num_fused_shared_experts", 0),
            "expert load balancing": router.eplb_state,
            "irregular groups": remainder
            or group_size < 2
            or top_groups * group_size < router.top_k,
        }
    )
    groups = (num_groups, top_groups) if top_groups < num_groups else (1, 1)
    scale = float(getattr(router, "routed_scaling_factor", 1))
    return Routing(router.top_k, router.scoring_func, bool(router.renormalize), scale, *groups)


def _is_plain_linear(linear: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Return whether `linear` only multiplies by a contiguous weight of one of `dtypes`."""
    return (
        _get_class_name(linear) in ("GateLinear", "ReplicatedLinear")
        and _get_class_name(linear.quant_method) == "UnquantizedLinearMethod"
        and linear.bias is None
        and linear.weight.dtype in dtypes
        and linear.weight.is_contiguous()
    )


def _find_input_scaling(
    scaling: str, static_scales: list[Any], is_per_token: bool, uses_ue8m0: bool
) -> str:
    """Return the `input_scaling` of projections with the weight `scaling` and `static_scales`."""
    if all(scale is None for scale in static_scales):
        if scaling == "block":
            return "group_ue8m0" if uses_ue8m0 else "group"
        _reject_features({"a dynamic FP8 input scale over the whole batch": not is_per_token})
        return "token"
    is_scalar = all(
        scale is not None and (scale.numel(), scale.dtype) == (1, torch.float32)
        for scale in static_scales
    )
    is_supported = is_scalar and scaling != "block" and not is_per_token
    _reject_features({"static FP8 input scales that are not per tensor": not is_supported})
    return "static"


def _find_routed_input_scaling(layer: Any, scaling: str, backend_name: str) -> str:
    quant = layer.routed_experts.quant_method.moe_quant_config
    is_opaque = scaling == "block" and backend_name != "TRITON"
    _reject_features(
        {
            "FP8 experts with unquantised inputs": not quant.use_fp8_w8a8,
            f"the block quantisation of {backend_name}": is_opaque,
        }
    )
    uses_ue8m0 = scaling == "block" and deep_gemm.is_deep_gemm_e8m0_used()
    static_scales = [quant.a1_scale, quant.a2_scale]
    return _find_input_scaling(scaling, static_scales, quant.per_act_token_quant, uses_ue8m0)


def _find_shared_input_scaling(mlp: Any, scaling: str) -> str:
    results = set()
    for linear in mlp.gate_up_proj, mlp.down_proj:
        method = getattr(linear, "scheme", None) or linear.quant_method
        kernel: Any = getattr(method, "fp8_linear", None) or getattr(method, "kernel", None)
        name = _get_class_name(kernel or method)
        _reject_features(
            {
                f"a shared expert that uses {name}": name not in W8A8_LINEAR_KERNELS,
                "a bounded FP8 input scale": getattr(linear, "input_scale_ub", None) is not None,
            }
        )
        quant, static_scales = kernel.quant_fp8, [getattr(linear, "input_scale", None)]
        options = quant.use_per_token_if_dynamic, quant.use_ue8m0
        results.add(_find_input_scaling(scaling, static_scales, *options))
    _reject_features({"projections in different formats": len(results) > 1})
    return results.pop()


def get_backend_name(layer: Any) -> str:
    """Return the name of vLLM's backend for the routed experts of `layer`, or of their method."""
    method = layer.routed_experts.quant_method
    backend = getattr(method, "unquantized_backend", None) or getattr(method, "fp8_backend", None)
    return backend.name if backend else _get_class_name(method)


def _describe_layout(layer: Any) -> ExpertLayout:
    config, name = layer.moe_config, get_backend_name(layer)
    _reject_features({f"the weight layout of {name}": name not in ROW_ORDERS})
    count, width = layer.router.global_num_experts, config.intermediate_size
    sizes = config.hidden_dim, config.in_dtype
    run_length, is_up_first = ROW_ORDERS[name]
    layout = ExpertLayout(
        count,
        width,
        run_length or width,
        is_up_first,
        config.activation.value,
        _find_mlp_scaling(_get_routed_tensors(layer), count, width, *sizes),
        has_score_bias=getattr(layer.router, "e_score_correction_bias", None) is not None,
        has_expert_scales=find_expert_scales(layer.router) is not None,
    )
    if layout.scaling:
        input_scaling = _find_routed_input_scaling(layer, layout.scaling, name)
        layout = layout._replace(input_scaling=input_scaling)
    mlp, gate = _get_shared_modules(layer)
    if mlp is None:
        return layout
    name = _get_class_name(mlp)
    is_known = name in SHARED_EXPERT_CLASSES and hasattr(mlp, "gate_up_proj")
    _reject_features({f"the shared expert {name}": not is_known})
    is_silu = "SiluAndMul" in map(_get_class_name, mlp.act_fn.modules())
    _reject_features(
        {
            "a shared expert with another activation": not is_silu or layout.activation != "silu",
            "biases": mlp.gate_up_proj.bias is not None or mlp.down_proj.bias is not None,
            "an unknown shared expert gate": gate and not _is_plain_linear(gate, sizes[1:]),
            "a repacked shared expert": not hasattr(mlp.gate_up_proj, "weight")
            or not hasattr(mlp.down_proj, "weight"),
        }
    )
    width = mlp.down_proj.input_size
    scaling = _find_mlp_scaling(_get_shared_tensors(mlp), 1, width, *sizes)
    return layout._replace(
        shared_width=width,
        shared_scaling=scaling,
        has_shared_gate=bool(gate),
        shared_input_scaling=scaling and _find_shared_input_scaling(mlp, scaling),
    )


def _describe_layer(layer: Any) -> MoeInfo:
    name = _get_class_name(layer)
    _reject_features({f"the layer class {name}": name != "MoERunner"})
    config, experts, gate = layer.moe_config, layer.routed_experts, layer.gate
    name, activation = _get_class_name(experts), config.activation.value
    kernel = experts.quant_method.moe_kernel
    swiglu_options = experts.swiglu_limit, experts.swiglu_alpha, experts.swiglu_beta
    _reject_features(
        {
            f"the class {name}": name not in ("RoutedExperts", "TransformersRoutedExperts"),
            "the MoE backend that the settings choose": config.moe_backend != "auto",
            "parallelism": max(config.tp_size, config.ep_size, config.dp_size, config.pcp_size) > 1,
            "LoRA": config.is_lora_enabled,
            "biases": config.has_bias,
            f"the activation {activation}": activation not in ACTIVATIONS,
            "a modified SwiGLU": any(option is not None for option in swiglu_options),
            "router weights on the input": experts.apply_router_weight_on_input,
            "a hook on the experts' output": kernel and kernel.fused_experts.post_gemm2_hook,
            "shared experts among the routed ones": layer.shared_expert_gate,
            "a quantised or biased router": gate
            and not _is_plain_linear(gate, (config.in_dtype, torch.float32)),
        }
    )
    dtypes = gate and (gate.weight.dtype, getattr(gate, "out_dtype", None) or gate.weight.dtype)
    routing, is_grouped = _describe_routing(layer.router), hasattr(layer.router, "topk_group")
    return MoeInfo(routing, _describe_layout(layer), config.hidden_dim, dtypes, is_grouped)


def describe_moe_layer(layer: nn.Module | None) -> MoeInfo | str:
    """Return the properties of a loaded `layer`, or the reason why it keeps vLLM's kernels."""
    try:
        return _describe_layer(layer)
    except _UnsupportedLayerError as error:
        return f"vLLM's MoE kernels are kept for {error}"

"""The ops of an MoE layer at a few tokens: the router's logits, then routing and all experts.

vLLM's graph has no node for an MoE layer's weights, so both ops look them up at call time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from vllm_plugin.ops import check_spec, moe_layer
from vllm_plugin.ops.activations import ACTIVATIONS
from vllm_plugin.ops.check_spec import SAMPLE_ROWS, Arguments, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output, describe_like, infer_same
from vllm_plugin.ops.fp8 import FP8_DTYPE, FP8_MAX, MATMUL_RTOL, MIN_DYNAMIC_SCALE
from vllm_plugin.ops.moe_layer import ExpertLayout, ExpertWeights, Routing
from vllm_plugin.ops.norms import RMS_NORM_SAMPLES, rms_norm
from vllm_plugin.ops.quantized_outputs import round_up_scales
from vllm_plugin.ops.rotary import set_layer_signature


def moe_router(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor | None,
    num_experts: int,
    weight_dtype: torch.dtype,
    logits_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x)`, and its product with `weight` in float32, rounded to `logits_dtype`.

    Without a `norm_weight` there is no norm. The torch op also takes a layer's name, and for a
    `weight` of None uses that layer's, which `num_experts` and `weight_dtype` describe.
    """
    assert weight is not None
    normed = x.clone().contiguous() if norm_weight is None else rms_norm(x, norm_weight, eps)
    return normed, functional.linear(normed.float(), weight.float()).to(logits_dtype).float()


def _mask_largest(values: Tensor, count: int) -> Tensor:
    """Return the mask of each row's `count` largest values. A tie goes to the lowest index."""
    indices = values.argsort(dim=-1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, indices, True)


def route_tokens(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return which experts each token selects, and their weights, both as `[tokens, experts]`."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    scores = scores.nan_to_num(0.0)
    choices = scores if bias is None else scores + bias
    if routing.num_groups > 1:
        groups = choices.unflatten(1, (routing.num_groups, -1))
        group_scores = groups.topk(1 if bias is None else 2).values.sum(-1)
        is_excluded = ~_mask_largest(group_scores, routing.top_groups)
        choices = groups.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
    is_selected = _mask_largest(choices, routing.top_k)
    weights = scores * is_selected
    if routing.renormalize:
        total = weights.sum(-1, keepdim=True)
        weights /= total.where(total > 0, 1.0)
    return is_selected, weights * routing.scale


def _dequantize(weight: Tensor, scales: Tensor | None, scaling: str | None, index: int) -> Tensor:
    """Return the matrix `index` of the stack `weight` in float32."""
    if scales is None:
        return weight[index].float()
    *_, num_rows, width = weight.shape
    block_rows, block_columns = moe_layer.get_scale_block(scaling, num_rows, width)
    blocks = weight[index].float().view(-1, block_rows, width // block_columns, block_columns)
    return (blocks * scales.view(len(weight), len(blocks), 1, -1, 1)[index]).view(num_rows, width)


def round_inputs(x: Tensor, input_scaling: str | None, scale: Tensor | None) -> Tensor:
    """Return the rows `x` in float32, quantised to FP8 and dequantised if `input_scaling` is set.

    Args:
        scale: The scale for "static" `input_scaling`, otherwise None.
    """
    if input_scaling is None:
        return x.float()
    group_size = moe_layer.SCALE_BLOCK if input_scaling.startswith("group") else x.shape[1]
    groups = x.float().unflatten(1, (-1, group_size))
    if scale is None:
        scale = (groups.abs().amax(-1, keepdim=True) * (1 / FP8_MAX)).clamp(min=MIN_DYNAMIC_SCALE)
    if input_scaling == "group_ue8m0":
        scale = round_up_scales(scale)
    values = (groups * scale.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(FP8_DTYPE)
    return (values.float() * scale).flatten(1)


def moe_decode(
    x: Tensor,
    logits: Tensor,
    residual: Tensor | None,
    factor: float,
    routing: Routing,
    layout: ExpertLayout,
    weights: ExpertWeights,
) -> Tensor:
    """Return `(routed experts(x) + shared expert(x)) * factor + residual`.

    `x` and `logits` (float32) are contiguous. A padding row selects no routed expert. As in vLLM,
    each FP8 projection's input is quantised, and an expert's routing weight multiplies its output.
    """
    activate, input_scaling = ACTIVATIONS[layout.activation], layout.input_scaling
    inputs = round_inputs(x, input_scaling, weights.gate_up_input_scale)
    is_selected, routing_weights = route_tokens(logits, weights.score_bias, routing)
    is_selected &= ~weights.is_padding[:, None]
    if weights.expert_scales is not None:
        routing_weights *= weights.expert_scales
    output = torch.zeros_like(inputs)
    for expert in is_selected.any(0).nonzero().flatten().tolist():
        gate_up = _dequantize(weights.gate_up, weights.gate_up_scales, layout.scaling, expert)
        down = _dequantize(weights.down, weights.down_scales, layout.scaling, expert)
        runs = (inputs @ gate_up.T).unflatten(1, (-1, 2, layout.run_length))
        gate, up = runs.unbind(2)[:: -1 if layout.is_up_first else 1]
        hidden = (activate(gate) * up).flatten(1).to(x.dtype)
        result = round_inputs(hidden, input_scaling, weights.down_input_scale) @ down.T
        result *= routing_weights[:, expert, None]
        output += result.where(is_selected[:, expert, None], 0.0)
    if weights.shared_gate_up is not None and weights.shared_down is not None:
        scaling, input_scaling = layout.shared_scaling, layout.shared_input_scaling
        inputs = round_inputs(x, input_scaling, weights.shared_gate_up_input_scale)
        gate_up = _dequantize(weights.shared_gate_up, weights.shared_gate_up_scales, scaling, 0)
        down = _dequantize(weights.shared_down, weights.shared_down_scales, scaling, 0)
        gate, up = (inputs @ gate_up.T).chunk(2, -1)
        hidden = (activate(gate) * up).to(x.dtype)
        result = round_inputs(hidden, input_scaling, weights.shared_down_input_scale) @ down.T
        if weights.shared_gate is not None:
            result *= (x.float() @ weights.shared_gate.float().T).sigmoid()
        output += result
    return (output * factor + (0 if residual is None else residual.float())).to(x.dtype)


def _get_layer(name: LayerNameType) -> Any:
    return get_forward_context().no_compile_layers[_resolve_layer_name(name)]


def _wrap_router(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run_op(
        x: Tensor,
        norm_weight: Tensor | None,
        eps: float,
        weight: Tensor | None,
        num_experts: int,
        weight_dtype: torch.dtype,
        logits_dtype: torch.dtype,
        layer_name: LayerNameType,
    ) -> tuple[Tensor, Tensor]:
        weight = _get_layer(layer_name).gate.weight if weight is None else weight
        return kernel(x, norm_weight, eps, weight, num_experts, weight_dtype, logits_dtype)

    return run_op


def _wrap_decode(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run_op(*arguments: Any) -> Tensor:
        x, logits, residual, factor, *options, layer_name = arguments
        count = len(Routing._fields)
        weights = moe_layer.get_expert_weights(_get_layer(layer_name), x)
        routing, layout = Routing(*options[:count]), ExpertLayout(*options[count:])
        return kernel(x, logits, residual, factor, routing, layout, weights)

    set_layer_signature(run_op, moe_decode)
    return run_op


def _add_router_weight(arguments: Arguments, context: CheckContext) -> None:
    shape = arguments["num_experts"], arguments["x"].shape[1]
    count, dtype = shape[0] * shape[1], arguments["weight_dtype"]
    values = check_spec.create_random_values(count, dtype, context.generator)
    arguments["weight"] = values.view(shape)


def create_matrices(
    shape: tuple[int, int, int], dtype: torch.dtype, scaling: str | None, generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    """Return a stack of random matrices that about triple an input's size, and their FP8 scales."""
    count, num_rows, width = shape
    weight_dtype = dtype if scaling is None else FP8_DTYPE
    values = check_spec.create_random_values(count * num_rows * width, weight_dtype, generator)
    if scaling is None:
        return values.mul_(10 / width**0.5).view(shape), None
    block_rows, block_columns = moe_layer.get_scale_block(scaling, num_rows, width)
    num_scales, min_scale = len(values) // (block_rows * block_columns), 0.04 / width**0.5
    scales = check_spec.create_random_values(num_scales, torch.float32, generator, min_scale)
    return values.view(shape), scales


def create_expert_weights(
    x: Tensor, layout: ExpertLayout, generator: torch.Generator
) -> ExpertWeights:
    """Return random weights with `layout`, for inputs like `x`. No row is padding."""
    num_tokens, hidden_size = x.shape

    def create_mlps(
        count: int, width: int, scaling: str | None, input_scaling: str | None
    ) -> list[Any]:
        shapes = (count, 2 * width, hidden_size), (count, hidden_size, width)
        tensors = [t for s in shapes for t in create_matrices(s, x.dtype, scaling, generator)]
        if input_scaling != "static":
            return [*tensors, None, None]
        create_scale = partial(check_spec.create_random_values, 1, torch.float32, generator, 0.02)
        return [*tensors, create_scale(), create_scale()]

    routed = create_mlps(
        layout.num_experts, layout.expert_width, layout.scaling, layout.input_scaling
    )
    shared, shared_gate, score_bias, scales = [None] * 6, None, None, None
    if layout.shared_width:
        shared = create_mlps(
            1, layout.shared_width, layout.shared_scaling, layout.shared_input_scaling
        )
    if layout.has_shared_gate:
        shared_gate = create_matrices((1, 1, hidden_size), x.dtype, None, generator)[0][0]
    if layout.has_score_bias:
        score_bias = check_spec.create_random_values(layout.num_experts, torch.float32, generator)
    if layout.has_expert_scales:
        scales = check_spec.create_random_values(layout.num_experts, x.dtype, generator, 1.0)
    is_padding = x.new_zeros(num_tokens, dtype=torch.bool)
    return ExpertWeights._make([*routed, *shared, shared_gate, score_bias, scales, is_padding])


def _add_expert_weights(arguments: Arguments, context: CheckContext) -> None:
    layout = ExpertLayout._make(arguments[name] for name in ExpertLayout._fields)
    arguments |= create_expert_weights(arguments["x"], layout, context.generator)._asdict()


def _get_min_rtol(arguments: Arguments) -> float:
    return MATMUL_RTOL if arguments["scaling"] or arguments["shared_scaling"] else 0.0


def _infer_router(x: Any, *arguments: Any) -> list[Output]:
    _norm_weight, _eps, _weight, num_experts, *_ = arguments
    return [describe_like(x), describe_like(x, num_experts, torch.float32)]


_LOGITS = Sample((check_spec.NUM_TOKENS, 12), torch.float32)
_ROUTING = Routing(3, "sigmoid", renormalize=True, scale=1.5, num_groups=3, top_groups=2)
_LAYOUT = ExpertLayout(12, 64, 32, is_up_first=True, shared_width=96, has_score_bias=True)
MOE_ROUTER = FusedOp(
    "moe_router",
    moe_router,
    _infer_router,
    CheckSpec(lambda dtype: (*RMS_NORM_SAMPLES, None, 12, dtype, dtype), _add_router_weight),
    scale_parameters={"weight": 0.0},
    wrap_kernel=_wrap_router,
)
MOE_DECODE = FusedOp(
    "moe_decode",
    moe_decode,
    infer_same,
    CheckSpec(
        (SAMPLE_ROWS, _LOGITS, SAMPLE_ROWS, 0.5, *_ROUTING, *_LAYOUT),
        _add_expert_weights,
        generated_parameters=ExpertWeights._fields,
        rtol=_get_min_rtol,
    ),
    scale_parameters={"logits": 2.0},
    wrap_kernel=_wrap_decode,
)

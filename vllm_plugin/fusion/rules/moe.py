"""Rules that replace vLLM's MoE op, with the norm and router before it and the residual after."""

import operator

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, Number, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import DeclineError, Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import dense, norms
from vllm_plugin.fusion.rules.norms import X
from vllm_plugin.fx.values import get_value
from vllm_plugin.ops import fused
from vllm_plugin.ops.moe_layer import MoeInfo, describe_moe_layer

# The residual add may be part of the next norm, which binds the usual names.
_NORM = Var(
    "moe_norm", Call("vllm_ir::rms_norm", X, Var("moe_norm_weight"), Number("moe_eps"), None)
)
_HIDDEN = Var("hidden", OneOf(Reshaped(_NORM), X))
_LAYER, _WEIGHT = Var("layer"), Var("router_weight")
_ROUTER = OneOf(
    Call("linear", OneOf(_HIDDEN, Call("to", _HIDDEN, torch.float32, None)), _WEIGHT, None),
    Call("vllm::sm90_bf16x3_router_gemm", _HIDDEN, _WEIGHT),
)
_LOGITS = Var("logits", OneOf(_HIDDEN, _ROUTER, Var("unfused_logits")))
_SHARED = Var(
    "shared", Call("vllm::moe_forward_shared", _HIDDEN, _LOGITS, _HIDDEN, None, _LAYER, 0)
)


def _match_scaled(routed: Pattern) -> Pattern:
    return OneOf(Call(operator.imul, routed, Number("routed_factor")), routed)


_MOE = OneOf(
    _match_scaled(Call("vllm::moe_forward", _HIDDEN, _LOGITS, None, None, _LAYER, 0)),
    Call("add", Call("getitem", _SHARED, 0), _match_scaled(Call("getitem", _SHARED, 1))),
)
_MOE_ADD = dense.match_residual_add(OneOf(_MOE, norms.match_scaled(Reshaped(_MOE))))


def _get_layer_info(m: Match) -> MoeInfo:
    name = get_value(m["layer"]) if isinstance(m["layer"], Node) else m["layer"]
    info = describe_moe_layer(m.target.layers.get(getattr(name, "value", name)))
    if isinstance(info, str):
        raise DeclineError(info)
    widths = {m.get_width(node) for node in (m["x"], m["hidden"], m["addend"] or m.root)}
    require(widths == {info.hidden_size}, "a reshape changes the width of the MoE layer's rows")
    return info


def _insert_router(m: Match, info: MoeInfo) -> list[Node]:
    """Return the experts' input and the float32 logits, from a fused router if there can be one."""
    num_experts, weight, dtypes = info.layout.num_experts, None, info.router_dtypes
    if dtypes is None and m["router_weight"] is None:
        x, logits = m.rows(m["x"]), m.rows(m["logits"], num_experts)
        require(m["moe_norm"] is None, "the norm cannot be fused without the router")
        require(m.get_spec(logits).dtype == torch.float32, "dtype: unfused logits are not float32")
        is_contiguous = m.get_spec(x).is_contiguous and m.get_spec(logits).is_contiguous
        require(is_contiguous, "layout: the MoE layer's inputs are not contiguous")
        return [x, logits]
    if dtypes is None:
        weight = m.parameter(m["router_weight"], num_experts, info.hidden_size)
        dtypes = m.get_spec(weight).dtype, m.get_spec(m["logits"]).dtype
    is_supported = dtypes[1] == torch.float32 or not info.needs_float32_logits
    require(is_supported, "vLLM's MoE kernels are kept for grouped routing in 16 bits")
    norm_weight = m.parameter(m["moe_norm_weight"], info.hidden_size)
    require(norm_weight or not m["moe_norm"], "the norm has no weight")
    args = m.rows(m["x"]), norm_weight, float(m["moe_eps"] or 0)
    return m.fuse(fused.MOE_ROUTER, *args, weight, num_experts, *dtypes, m["layer"])


def _insert_moe(m: Match, residual: Node | None) -> Node:
    info = _get_layer_info(m)
    routed_factor = 1 if m["routed_factor"] is None else m["routed_factor"]
    routing = info.routing._replace(scale=info.routing.scale * routed_factor)
    args = *_insert_router(m, info), residual, norms.get_factor(m), *routing, *info.layout
    return m.fuse(fused.MOE_DECODE, *args, m["layer"])[0]


def _fuse_moe_add(m: Match) -> Replacements:
    return dense.replace_residual_sum(m, _insert_moe(m, norms.get_residual(m, m["addend"])))


RULES = (
    # moe(rms_norm(x)) * factor + residual, where the norm and the factor are optional
    Rule("moe_add", fused.MOE_DECODE, _MOE_ADD, _fuse_moe_add),
    # moe(rms_norm(x)), where the norm is optional
    Rule("moe", fused.MOE_DECODE, _MOE, lambda m: {m.root: _insert_moe(m, None)}),
)

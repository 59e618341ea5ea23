"""Rules for unquantised matmuls, with a norm prologue and an activation or residual epilogue."""

from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, OneOf, Pattern, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import norms
from vllm_plugin.fusion.rules.activations import get_activation, match_act_mul, match_gelu
from vllm_plugin.fusion.rules.norms import RESIDUAL, X
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fused


def match_linear(x: Pattern) -> Pattern:
    """Return a pattern for `linear`, or vLLM's own op for some bias-free layers on Blackwell."""
    weight = Var("weight")
    skinny_gemm = Call("vllm::cuda_skinny_unquantized_gemm", x, weight)
    return Var("linear", OneOf(Call("linear", x, weight, Var("bias")), skinny_gemm))


def match_residual_add(product: Pattern) -> Pattern:
    """Return a pattern for `product + residual`, alone or inside vLLM's `fused_add_rms_norm`."""
    addend = Var("addend", Reshaped(product))
    return OneOf(norms.match_native_add_norm(addend), either_order("add", addend, RESIDUAL))


def _check_output_width(m: Match, node: Node) -> None:
    require(m.get_width(node) == m.get_width(m["linear"]), "a reshape changes the matmul's width")


def get_gate_activation(m: Match) -> str:
    """Return the name of the gated activation. Decline unless it splits the matmul's rows."""
    _check_output_width(m, m["gate_up"])
    return get_activation(m)


def get_output_residual(m: Match) -> Node:
    """Return the residual that is added to the matmul's output, viewed as rows."""
    _check_output_width(m, m["addend"])
    return norms.get_residual(m, m["addend"])


def get_weight_and_bias(m: Match) -> tuple[Node | None, Node | None]:
    """Return the operands of a `match_linear` match. Decline unless they are constants."""
    out_features, in_features = m.get_width(m["linear"]), m.get_width(m["x"])
    return m.parameter(m["weight"], out_features, in_features), m.parameter(m["bias"], out_features)


def _get_norm_linear_args(m: Match, activation: str | None) -> tuple[Any, ...]:
    x, norm = m.rows(m["x"]), norms.get_weight_and_eps(m)
    return x, *norm, *get_weight_and_bias(m), activation, *norms.get_kind_and_bias(m)


def replace_residual_sum(m: Match, residual_sum: Node) -> Replacements:
    """Return the replacements of a `match_residual_add` match whose sum is now `residual_sum`."""
    if not m["native"]:
        return {m.root: residual_sum}
    # Emit the norm as a separate op, so that the next matmul's rule can fuse it.
    spec = m.get_spec(residual_sum)
    output = TensorSpec.from_shape(spec.shape, spec.dtype, spec.device)
    args = residual_sum, m["norm_weight"], m["eps"], None
    return {m.root: (m.insert_call(torch.ops.vllm_ir.rms_norm.default, args, output), residual_sum)}


def _fuse_linear_add(m: Match) -> Replacements:
    args = m.rows(m["x"]), *get_weight_and_bias(m), get_output_residual(m), norms.get_factor(m)
    return replace_residual_sum(m, m.fuse(fused.LINEAR_ADD, *args)[0])


def _fuse_norm_linear(m: Match) -> Replacements:
    activation = get_activation(m) if m["activation_input"] else None
    return {m.root: m.fuse(fused.NORM_LINEAR, *_get_norm_linear_args(m, activation))[0]}


def _fuse_gated_linear(m: Match) -> Replacements:
    args = _get_norm_linear_args(m, get_gate_activation(m))
    return {m.root: m.fuse(fused.GATED_LINEAR, *args)[0]}


def _fuse_linear_all_reduce(m: Match) -> Replacements:
    args = m.rows(m["x"]), *get_weight_and_bias(m), m["group"]
    return {m.root: m.fuse(fused.LINEAR_ALL_REDUCE, *args)[0]}


def _replace_linear(m: Match) -> Replacements:
    return {m.root: m.fuse(fused.LINEAR, m.rows(m["x"]), *get_weight_and_bias(m))[0]}


_LINEAR = match_linear(X)
_ALL_REDUCE = Call("vllm::all_reduce", Reshaped(_LINEAR), Var("group"))
_LINEAR_ADD = match_residual_add(OneOf(_LINEAR, norms.match_scaled(Reshaped(_LINEAR))))
_NORM = Reshaped(norms.match_any_norm(X))
_PRODUCT = Reshaped(match_linear(OneOf(_NORM, X)))

# Rules that fuse a reduction or a residual add into the matmul's output.
OUTPUT_RULES = (
    # all_reduce(linear(x))
    Rule("linear_all_reduce", fused.LINEAR_ALL_REDUCE, _ALL_REDUCE, _fuse_linear_all_reduce),
    # linear(x) * factor + residual, where the factor is optional
    Rule("linear_add", fused.LINEAR_ADD, _LINEAR_ADD, _fuse_linear_add),
)
# Rules that can fuse a norm into the matmul's input.
INPUT_RULES = (
    # act_mul(linear(norm(x))), where the norm is optional
    Rule("gated_linear", fused.GATED_LINEAR, match_act_mul(_PRODUCT), _fuse_gated_linear),
    # gelu(linear(norm(x))), where the norm is optional
    Rule("gelu_linear", fused.NORM_LINEAR, match_gelu(_PRODUCT), _fuse_norm_linear),
    # linear(norm(x))
    Rule("norm_linear", fused.NORM_LINEAR, match_linear(_NORM), _fuse_norm_linear),
)
# linear(x), where the device's kernel is faster than torch's. The LM head follows this rule too.
LINEAR = Rule("linear", fused.LINEAR, _LINEAR, _replace_linear)
STANDALONE_RULES = (LINEAR,)

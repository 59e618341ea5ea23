"""Rules for norms, with the residual add before them."""

import operator
from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, Number, OneOf, Pattern, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import FLOAT_DTYPES, Match, Replacements, Rule, require
from vllm_plugin.fx.nodes import get_storages
from vllm_plugin.ops import fused

X, RESIDUAL, NORM_WEIGHT, EPS = map(Var, ("x", "residual", "norm_weight", "eps"))
NO_NORM = None, 0.0  # The weight and epsilon of an op without a norm prologue.


def _match_offset_weight(name: str) -> Pattern:
    """Return a pattern for Gemma's `weight + 1`. It binds `name` and `{name}_offset`."""
    return Var(f"{name}_offset", Call("add", Call("float", Var(name)), 1.0))


def match_any_weight(name: str) -> Pattern:
    """Return a pattern for the norm weight `name`, with or without Gemma's offset."""
    return OneOf(_match_offset_weight(name), Var(name))


_OFFSET_WEIGHT = _match_offset_weight("norm_weight")


def match_rms_norm(x: Pattern, weight: Pattern = NORM_WEIGHT, name: str = "norm") -> Pattern:
    """Return a pattern for an RMSNorm of `x`, which binds its node to `name`."""
    return Var(name, Call("vllm_ir::rms_norm", x, weight, EPS, None))


def _match_decomposed_norm(x: Pattern) -> Pattern:
    """Return a pattern for Cohere's RMSNorm or bias-free LayerNorm, which are elementwise ops."""
    upcast = Var("upcast", Call("to", x, torch.float32, None))
    weight = Call("to", NORM_WEIGHT, torch.float32, None)

    def match_normalized(rows: Pattern) -> Pattern:
        variance = Call("mean", Call("pow", rows, 2), -1, True)
        normalized = Call("mul", rows, Call("rsqrt", Call("add", variance, EPS)))
        return Call("to", either_order("mul", weight, normalized), OneOf(*FLOAT_DTYPES), None)

    centered = Call("sub", upcast, Call("mean", upcast, -1, True))
    return OneOf(Var("layer_norm", match_normalized(centered)), match_normalized(upcast))


def _match_other_norm(x: Pattern) -> Pattern:
    """Return a pattern for each norm of `x` but vLLM's plain RMSNorm."""
    layer_norm = Call("layer_norm", x, Var("normalized_shape"), NORM_WEIGHT, Var("norm_bias"), EPS)
    norm = Var("norm", OneOf(Var("layer_norm", layer_norm), _match_decomposed_norm(x)))
    return OneOf(match_rms_norm(x, _OFFSET_WEIGHT), norm)


def match_any_norm(x: Pattern) -> Pattern:
    """Return a pattern for Gemma's RMSNorm, LayerNorm or plain RMSNorm of `x`."""
    return OneOf(_match_other_norm(x), match_rms_norm(x))


def match_native_add_norm(x: Pattern, weight: Pattern = NORM_WEIGHT) -> Pattern:
    """Return a pattern for vLLM's `fused_add_rms_norm` of `x`, which binds `native`."""
    return Var("native", Call("vllm_ir::fused_add_rms_norm", x, RESIDUAL, weight, EPS, None))


def _match_residual_sum(x: Pattern) -> Pattern:
    return Reshaped(Var("residual_sum", either_order("add", x, RESIDUAL)))


def _match_any_add_norm(x: Pattern) -> Pattern:
    addend = Var("addend", x)
    native = match_native_add_norm(addend, match_any_weight("norm_weight"))
    scaled = Call("mul", either_order("add", addend, RESIDUAL), Var("sum_scale"))
    residual_sum = OneOf(_match_residual_sum(addend), Reshaped(Var("residual_sum", scaled)))
    return OneOf(native, match_any_norm(residual_sum))


def _match_other_add_norm(x: Pattern) -> Pattern:
    addend = Var("addend", x)
    native = match_native_add_norm(addend, _OFFSET_WEIGHT)
    return OneOf(native, _match_other_norm(_match_residual_sum(addend)))


def match_scaled(x: Pattern) -> Pattern:
    """Return a pattern for `x` multiplied by a constant, which binds `factor`."""
    return either_order("mul", x, Number("factor"))


def get_factor(m: Match) -> float:
    """Return the constant of a `match_scaled` match, or 1 if there is none."""
    return 1.0 if m["factor"] is None else float(m["factor"])


def get_weight_and_eps(m: Match) -> tuple[Node | None, float]:
    """Return the matched norm's weight and epsilon, or NO_NORM if the match has no norm."""
    if m["norm"] is None and m["native"] is None:
        return NO_NORM
    require(m["norm_weight"] is not None, "the norm has no weight")
    require(isinstance(m["eps"], int | float), "the norm's eps is not a constant")
    return m.parameter(m["norm_weight"], m.get_width(m["x"])), float(m["eps"])


def get_kind_and_bias(m: Match) -> tuple[str, Node | None]:
    """Return the matched norm's kind, as the fused ops take it, and its bias.

    A LayerNorm over several dimensions has a weight that `get_weight_and_eps` declines.
    """
    if m["layer_norm"] is not None:
        return "layer", m.parameter(m["norm_bias"], m.get_width(m["x"]))
    return "offset_rms" if m["norm_weight_offset"] else "rms", None


def get_residual(m: Match, addend: Node) -> Node:
    """Return the residual, viewed as rows. Decline unless its shape and dtype are `addend`'s."""
    actual, expected = m.get_spec(m["residual"]), m.get_spec(addend)
    require(actual.shape == expected.shape, "the residual is broadcast")
    require(actual.dtype == expected.dtype, f"dtype: the residual is not {expected.dtype}")
    return m.rows(m["residual"])


def get_add_norm_args(m: Match) -> tuple[Any, ...]:
    """Return the arguments that every add-and-norm op begins with: x, residual, weight and eps."""
    norm, addend = m["native"] or m["norm"], m["addend"] or m["x"]
    widths = {m.get_width(node) for node in (norm.args[0], addend, m["x"])}
    require(len(widths) == 1, "the norm and the add differ in width")
    return m.rows(m["x"]), get_residual(m, addend), *get_weight_and_eps(m)


def _replace_outputs(m: Match, normed: Node, residual_sum: Node) -> Replacements:
    if m["native"]:
        return {m.root: (normed, residual_sum)}
    return {m.root: normed, m["residual_sum"]: residual_sum}


def _fuse_add_rms_norm(m: Match) -> Replacements:
    return _replace_outputs(m, *m.fuse(fused.ADD_RMS_NORM, *get_add_norm_args(m)))


def _get_parallel(m: Match) -> Node | None:
    """Return the optional third addend, viewed as rows. Decline unless it has the shape of `x`."""
    if m["parallel"] is None:
        return None
    require(m.get_spec(m["parallel"]).shape == m.get_spec(m["x"]).shape, "an addend is broadcast")
    require(m.get_spec(m["parallel"]).dtype == m.get_spec(m["x"]).dtype, "dtype: addends differ")
    return m.rows(m["parallel"])


def _fuse_add_norm(m: Match) -> Replacements:
    kind, bias = get_kind_and_bias(m)
    if m["inner_norm"]:
        require(m["inner_weight"] is not None, "the norm has no weight")
        inner_kind = "offset_rms" if m["inner_weight_offset"] else "rms"
        require(kind == inner_kind, f"the norms differ in kind: {inner_kind} and {kind}")
    if m["sum_scale"] is not None:
        is_same_dtype = m.get_spec(m["sum_scale"]).dtype == m.get_spec(m["x"]).dtype
        require(is_same_dtype, "dtype: sum_scale and x differ")
    inner_weight = m.parameter(m["inner_weight"], m.get_width(m["x"]))
    options = get_factor(m), inner_weight, m.parameter(m["sum_scale"], 1), _get_parallel(m)
    outputs = m.fuse(fused.ADD_NORM, *get_add_norm_args(m), kind, bias, *options)
    return _replace_outputs(m, *outputs)


def _fuse_norm_add(m: Match) -> Replacements:
    require(m.get_width(m["addend"]) == m.get_width(m["x"]), "the norm and the add differ in width")
    args = m.rows(m["x"]), get_residual(m, m["addend"]), *get_weight_and_eps(m)
    return {m.root: m.fuse(fused.NORM_ADD, *args, get_kind_and_bias(m)[0])[0]}


def _replace_rms_norm(m: Match) -> Replacements:
    m.decline_if_inductor_can_fuse()
    return {m.root: m.fuse(fused.RMS_NORM, m.rows(m["x"]), *get_weight_and_eps(m))[0]}


def _replace_norm(m: Match) -> Replacements:
    m.decline_if_inductor_can_fuse()
    args = m.rows(m["x"]), *get_weight_and_eps(m), *get_kind_and_bias(m)
    return {m.root: m.fuse(fused.NORM, *args)[0]}


def _fuse_scaled_add(m: Match) -> Replacements:
    args = m.rows(m["x"]), get_residual(m, m["x"]), get_factor(m)
    if scaled := m["scaled_in_place"]:
        # The fused op does not write `x`, so nothing else may read the product from its storage.
        observers = [m["residual"]]
        for node in scaled.graph.nodes:
            if node.op == "placeholder":
                observers.append(node)
            elif node > scaled and node is not m.root and node not in args:
                observers += node.all_input_nodes
        is_private = get_storages(scaled).isdisjoint(get_storages(*observers))
        require(is_private, "mutation: the product is read from its operand")
    return {m.root: m.fuse(fused.SCALED_ADD, *args)[0]}


NATIVE_ADD_NORM = match_native_add_norm(X)
DECOMPOSED_ADD_NORM = match_rms_norm(Reshaped(Var("residual_sum", Call("add", X, RESIDUAL))))
_INNER_NORM = Reshaped(match_rms_norm(X, match_any_weight("inner_weight"), "inner_norm"))
_ADD_NORM = OneOf(_match_other_add_norm(Call("add", X, Var("parallel"))), _match_other_add_norm(X))
_NORMED_ADDEND = Var("addend", Reshaped(match_rms_norm(X, match_any_weight("norm_weight"))))
_NORM_ADD = either_order("add", _NORMED_ADDEND, RESIDUAL)
_ADD_RMS_NORM = OneOf(NATIVE_ADD_NORM, DECOMPOSED_ADD_NORM)
# vLLM's MoE layer scales its routed experts' output in place, before it adds the shared experts'.
_SCALED = OneOf(match_scaled(X), Var("scaled_in_place", Call(operator.imul, X, Number("factor"))))

RESIDUAL_RULES = (
    # rms_norm((rms_norm(x) + residual) * sum_scale), where the scale is optional
    Rule("sandwich_norm", fused.ADD_NORM, _match_any_add_norm(_INNER_NORM), _fuse_add_norm),
    # norm(x * factor + residual)
    Rule("scaled_add_norm", fused.ADD_NORM, _match_any_add_norm(match_scaled(X)), _fuse_add_norm),
    # norm(x + parallel + residual), for LayerNorm and Gemma's RMSNorm, where parallel is optional
    Rule("add_norm", fused.ADD_NORM, _ADD_NORM, _fuse_add_norm),
    # rms_norm(x + residual)
    Rule("add_rms_norm", fused.ADD_RMS_NORM, _ADD_RMS_NORM, _fuse_add_rms_norm),
    # rms_norm(x) + residual
    Rule("norm_add", fused.NORM_ADD, _NORM_ADD, _fuse_norm_add),
)
# A norm that no rule fused would otherwise take one launch for each op of its decomposition.
STANDALONE_RULES = (
    Rule("norm", fused.NORM, _match_other_norm(X), _replace_norm),
    Rule("rms_norm", fused.RMS_NORM, match_rms_norm(X), _replace_rms_norm),
    # x * factor + residual
    Rule("scaled_add", fused.SCALED_ADD, either_order("add", _SCALED, RESIDUAL), _fuse_scaled_add),
)

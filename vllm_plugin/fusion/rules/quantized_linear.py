"""The rules of a linear op from `ops.quantized_linear.define_linear_op`, for any weight format."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import dense, norms
from vllm_plugin.fusion.rules.activations import get_activation, match_act_mul, match_gelu
from vllm_plugin.fusion.rules.norms import X
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput

BIAS = Var("bias")


class LinearRules(NamedTuple):
    """A format's rules, which run beside the groups of `dense` that have the same names."""

    output_rules: tuple[Rule, ...]
    input_rules: tuple[Rule, ...]


def match_plain_call(op: FusedOp, x: Pattern, *weight: Any) -> Pattern:
    """Return a pattern for a layer's own call of `op`, which has at most a bias."""
    norm, epilogue = LinearInput._field_defaults.values(), LinearEpilogue()[1:]
    return Call(f"splice::{op.name}", x, *norm, *weight, BIAS, *epilogue)


def create_linear_rules(
    op: FusedOp,
    match_layer: Callable[[Pattern], Pattern],
    get_weight: Callable[[Match], tuple[Any, ...]],
) -> LinearRules:
    """Return the rules that emit `op`. Their names begin with its name, without `_linear`.

    Args:
        match_layer: Maps a pattern for a layer's input to one for its output, which may bind BIAS.
        get_weight: Returns the fields of the op's weight record. `m["x"]` is the input before its
            norm, and `m["linear"]` the layer's output.
    """

    def match_linear(source: Pattern) -> Pattern:
        return Var("linear", match_layer(Var("input", source)))

    def insert_linear(m: Match, norm: tuple[Any, ...], **epilogue: Any) -> Node:
        require(m.get_width(m["input"]) == m.get_width(m["x"]), "a reshape changes the input width")
        bias = m.parameter(m["bias"], m.get_width(m["linear"]))
        inputs = LinearInput(m.rows(m["x"]), *norm)  # type: ignore[arg-type]
        return m.fuse(op, *inputs, *get_weight(m), *LinearEpilogue(bias, **epilogue))[0]  # type: ignore[arg-type]

    def fuse_input(m: Match, **epilogue: Any) -> Replacements:
        norm = *norms.get_weight_and_eps(m), *norms.get_kind_and_bias(m)
        return {m.root: insert_linear(m, norm, **epilogue)}

    def fuse_add(m: Match) -> Replacements:
        # A norm in this match follows the add, so it is not a prologue.
        residual, factor = dense.get_output_residual(m), norms.get_factor(m)
        return dense.replace_residual_sum(m, insert_linear(m, (), residual=residual, factor=factor))

    def fuse_gate(m: Match) -> Replacements:
        return fuse_input(m, activation=dense.get_gate_activation(m), is_gated=True)

    def fuse_gelu(m: Match) -> Replacements:
        return fuse_input(m, activation=get_activation(m))

    plain = match_linear(X)
    add = dense.match_residual_add(OneOf(plain, norms.match_scaled(Reshaped(plain))))
    product = match_linear(OneOf(Reshaped(norms.match_any_norm(X)), X))
    prefix = op.name.removesuffix("_linear")
    return LinearRules(
        # linear(x) * factor + residual, where the factor is optional
        output_rules=(Rule(f"{prefix}_linear_add", op, add, fuse_add),),
        # act_mul(linear(norm(x))), gelu(linear(norm(x))) and linear(norm(x)). The norm is optional.
        input_rules=(
            Rule(f"{prefix}_gated_linear", op, match_act_mul(Reshaped(product)), fuse_gate),
            Rule(f"{prefix}_gelu_linear", op, match_gelu(Reshaped(product)), fuse_gelu),
            Rule(f"{prefix}_linear", op, product, fuse_input),
        ),
    )

"""Patterns and checks for the input of a quantise op, shared by the int8 and FP8 rules."""

from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, require
from vllm_plugin.fusion.rules.norms import DECOMPOSED_ADD_NORM, NATIVE_ADD_NORM

# The normalised output of rms_norm(x + residual).
ADD_NORM = OneOf(Call("getitem", NATIVE_ADD_NORM, 0), DECOMPOSED_ADD_NORM)


def match_input(source: Pattern) -> Pattern:
    """Return a pattern for the input of a quantise op: `source`, after any reshapes."""
    return Var("input", Reshaped(Var("source", source)))


def get_input_width(m: Match) -> int:
    """Return the width of the quantised rows. Decline if a reshape of the source changed it."""
    width = m.get_width(m["input"])
    require(width == m.get_width(m["source"]), "a reshape changes the quantised rows' width")
    return width


def replace_add_norm(m: Match, quantized: Node | list[Node], residual_sum: Node) -> Replacements:
    """Return the replacements for a quantised ADD_NORM, whose normalised output is fused away."""
    if m["native"]:
        return {m.root: quantized, m["native"]: (None, residual_sum)}
    return {m.root: quantized, m["residual_sum"]: residual_sum}

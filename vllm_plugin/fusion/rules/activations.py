"""Rules for activations and gated activations."""

import math

from vllm_plugin.fusion.patterns import Call, Half, OneOf, Pattern, Var, either_order
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule
from vllm_plugin.fusion.rules.norms import X
from vllm_plugin.ops import fused

# By the `approximate` argument of torch's GELU. A match without one is SiLU.
_ACTIVATIONS = {"none": "gelu", "tanh": "gelu_tanh", None: "silu"}


def match_gelu(source: Pattern) -> Pattern:
    """Return a pattern for torch's GELU of `source`, or GPT-2's decomposed tanh approximation."""
    x = Var("activation_input", source)
    cubic = Call("add", x, Call("mul", 0.044715, Call("pow", x, 3.0)))
    factor = Call("add", 1.0, Call("tanh", Call("mul", math.sqrt(2 / math.pi), cubic)))
    decomposed = Var("decomposed_gelu", Call("mul", Call("mul", 0.5, x), factor))
    return OneOf(Call("gelu", x, Var("approximate")), decomposed)


def match_silu_mul(x: Pattern) -> Pattern:
    """Return a pattern for `silu(gate) * up`, where `gate` and `up` are the halves of `x`."""
    gate_up = Var("gate_up", x)
    return either_order("mul", Call("silu", Half(0, gate_up), False), Half(1, gate_up))


def _match_gelu_mul(x: Pattern) -> Pattern:
    gate_up = Var("gate_up", x)
    return either_order("mul", match_gelu(Half(0, gate_up)), Half(1, gate_up))


def match_act_mul(x: Pattern) -> Pattern:
    """Return a pattern for a SiLU or GELU gated activation of `x`."""
    return OneOf(match_silu_mul(x), _match_gelu_mul(x))


def get_activation(m: Match) -> str:
    """Return the name of the matched activation, as the fused ops take it."""
    return _ACTIVATIONS["tanh" if m["decomposed_gelu"] else m["approximate"]]


def _fuse_silu_mul(m: Match) -> Replacements:
    return {m.root: m.fuse(fused.SILU_MUL, m.rows(m["gate_up"]))[0]}


def _fuse_gelu_mul(m: Match) -> Replacements:
    return {m.root: m.fuse(fused.ACT_MUL, m.rows(m["gate_up"]), get_activation(m))[0]}


def _replace_gelu(m: Match) -> Replacements:
    m.decline_if_inductor_can_fuse()
    return {m.root: m.fuse(fused.ACTIVATE, m.rows(m["x"]), get_activation(m))[0]}


RULES = (
    # silu(gate) * up
    Rule("silu_mul", fused.SILU_MUL, match_silu_mul(X), _fuse_silu_mul),
    # gelu(gate) * up
    Rule("gelu_mul", fused.ACT_MUL, _match_gelu_mul(X), _fuse_gelu_mul),
    # gelu(x), so that a piece with no other unfused op does not need Inductor
    Rule("gelu", fused.ACTIVATE, match_gelu(X), _replace_gelu),
)

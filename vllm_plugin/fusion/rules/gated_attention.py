"""The rule for the output gate of gated attention."""

from vllm_plugin.fusion.patterns import Call, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.ops import fused


def _fuse_sigmoid_mul(m: Match) -> Replacements:
    x, gate = m.get_spec(m["x"]), m.get_spec(m["gate"])
    require(len(gate.shape) == 3, "the gate is not [tokens, heads, head_size]")
    require(x.shape == m.get_spec(m["sigmoid"]).shape, "an operand is broadcast")
    is_static = all(isinstance(size, int) for size in (*gate.shape[1:], *gate.stride))
    require(is_static and gate.stride[2] == 1, "layout: the gate's heads are not contiguous")
    return {m.root: m.fuse(fused.SIGMOID_MUL, m.rows(m["x"], *gate.shape[1:]), m["gate"])[0]}


# Each head's gate follows its query in the projection, so the reshape is a copy.
_SIGMOID = Var("sigmoid", Call("sigmoid", Reshaped(Var("gate"))))
# x * sigmoid(gate)
RULES = (
    Rule(
        "sigmoid_mul", fused.SIGMOID_MUL, either_order("mul", Var("x"), _SIGMOID), _fuse_sigmoid_mul
    ),
)

"""An external rule that maps the "fast" GELU of Transformers to the plugin's GELU kernel."""

from vllm_plugin.fusion.patterns import Call, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule
from vllm_plugin.ops import fused

# 0.5 * x * (1.0 + tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))
x = Var("x")
square = Call("add", 1.0, Call("mul", Call("mul", 0.044715, x), x))
factor = Call("add", 1.0, Call("tanh", Call("mul", Call("mul", x, 0.7978845608), square)))
PATTERN = Call("mul", Call("mul", 0.5, x), factor)


def fuse_gelu(m: Match) -> Replacements:
    """Replace the matched ops with one call of the fused activation."""
    (result,) = m.fuse(fused.ACTIVATE, m.rows(m["x"]), "gelu_tanh")
    return {m.root: result}


RULE = Rule("fast_gelu", fused.ACTIVATE, PATTERN, fuse_gelu)

"""Rules that fuse the end of a block of Gemma's, with its norms, into the next matmul.

They match fused ops, so they apply only where the device's own matmul was selected.
"""

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Pattern, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.ops import fused

_X, _RESIDUAL, _INNER_WEIGHT, _EPS = map(Var, ("x", "residual", "inner_weight", "eps"))
_KIND = Var("kind", OneOf("rms", "offset_rms"))


def _match_matmul(op_name: str, x: Pattern) -> Pattern:
    """Return a pattern for a fused matmul with an activation, but without a norm or a bias."""
    return Call(op_name, x, None, ANY, Var("weight"), None, Var("activation"), ANY, None)


def _fuse_sandwich_linear(m: Match) -> Replacements:
    require(m["inner_weight"] is not None, "there is no norm before the residual addition")
    require(m.get_width(m["weight"]) == m.get_width(m["x"]), "a reshape changes the norm's width")
    multiplier = m["multiplier"]
    if multiplier is not None:
        spec, product = m.get_spec(multiplier), m.get_spec(m["product"])
        require(spec.shape == product.shape, "the multiplier is broadcast")
        require(spec.dtype == product.dtype, f"dtype: the multiplier is not {product.dtype}")
        multiplier = m.rows(multiplier)
    names = "x", "residual", "inner_weight", "sum_scale", "norm_weight", "eps", "kind", "weight"
    matmul = m["activation"], m["gated"] is not None, multiplier
    out, residual_sum = m.fuse(fused.SANDWICH_LINEAR, *(m[name] for name in names), *matmul)
    if m["sandwich"]:
        return {m.root: out, m["sandwich"]: (None, residual_sum)}
    return {m.root: out, m["residual_sum"]: residual_sum}


_NORM = Var("norm_weight"), _EPS, _KIND, None, 1.0, _INNER_WEIGHT, Var("sum_scale"), None
_SANDWICH = Var("sandwich", Call("splice::add_norm", _X, _RESIDUAL, *_NORM))
_NORMED = Reshaped(Call("getitem", _SANDWICH, 0))
_SANDWICH_LINEAR = OneOf(
    Call("splice::linear", _NORMED, Var("weight"), None),
    Var("gated", _match_matmul("splice::gated_linear", _NORMED)),
)
_SUM = Var("residual_sum", Call("splice::norm_add", _X, _RESIDUAL, _INNER_WEIGHT, _EPS, _KIND))
_GATE = Var("product", _match_matmul("splice::norm_linear", _SUM))
_PER_LAYER_GATE = either_order("mul", _GATE, Var("multiplier"))
RULES = (
    # linear(sandwich_norm(x)), with or without a gated activation
    Rule("sandwich_linear", fused.SANDWICH_LINEAR, _SANDWICH_LINEAR, _fuse_sandwich_linear),
    # gelu(linear(rms_norm(x) + residual)) * per_layer_embedding
    Rule("per_layer_gate", fused.SANDWICH_LINEAR, _PER_LAYER_GATE, _fuse_sandwich_linear),
)

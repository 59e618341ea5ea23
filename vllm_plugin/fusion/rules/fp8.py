"""Rules for FP8 linear layers, which appear as a quantise op followed by a matmul op."""

from typing import Any

from torch.fx import Node

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import dense, norms, quantized
from vllm_plugin.fusion.rules.activations import get_activation, match_act_mul
from vllm_plugin.fusion.rules.norms import X
from vllm_plugin.ops import fused


def _match_quantize(source: Pattern) -> Pattern:
    return Call("splice::fp8_quantize", quantized.match_input(source), Var("input_scale"))


def _match_linear(x: Pattern) -> Pattern:
    quantize = Var("quantize", _match_quantize(x))
    values, scale = (Call("getitem", quantize, index) for index in range(2))
    weight, weight_scale, bias = map(Var, ("weight", "weight_scale", "bias"))
    return Var("linear", Call("splice::fp8_matmul", values, weight, scale, weight_scale, ANY, bias))


def _insert_linear(
    m: Match, norm: tuple[Any, ...], activation: str | None = None, residual: Node | None = None
) -> Node:
    """Insert `fp8_linear` and return its result. `norm` is the prologue's weight and epsilon."""
    shape = in_features, out_features = quantized.get_input_width(m), m.get_width(m["linear"])
    spec = m.get_spec(m["weight"])
    require(spec.shape == shape, f"a weight's shape is not {shape}")
    require(spec.stride == (1, in_features), "layout: an FP8 weight is not column-major")
    input_scale, weight_scale = map(m.check_constant, (m["input_scale"], m["weight_scale"]))
    x, weight = m.rows(m["x"]), m.check_constant(m["weight"])
    epilogue = m.parameter(m["bias"], out_features), activation, residual
    return m.fuse(fused.FP8_LINEAR, x, *norm, input_scale, weight, weight_scale, *epilogue)[0]


def _fuse_linear_add(m: Match) -> Replacements:
    # A norm in this match follows the add, so it is not a prologue.
    residual_sum = _insert_linear(m, norms.NO_NORM, residual=dense.get_output_residual(m))
    return dense.replace_residual_sum(m, residual_sum)


def _fuse_gated_linear(m: Match) -> Replacements:
    return {m.root: _insert_linear(m, norms.get_weight_and_eps(m), dense.get_gate_activation(m))}


def _fuse_linear(m: Match) -> Replacements:
    return {m.root: _insert_linear(m, norms.get_weight_and_eps(m))}


def _fuse_norm(m: Match) -> Replacements:
    quantized.get_input_width(m)
    args = *norms.get_add_norm_args(m), m.check_constant(m["input_scale"])
    *outputs, residual_sum = m.fuse(fused.ADD_RMS_NORM_FP8, *args)
    return quantized.replace_add_norm(m, outputs, residual_sum)


def _fuse_activation(m: Match) -> Replacements:
    quantized.get_input_width(m)
    args = m.rows(m["gate_up"]), get_activation(m), m.check_constant(m["input_scale"])
    return {m.root: m.fuse(fused.ACT_MUL_FP8, *args)}


_LINEAR_ADD = dense.match_residual_add(_match_linear(X))
_PRODUCT = _match_linear(OneOf(Reshaped(norms.match_rms_norm(X)), X))
_GATED_LINEAR = match_act_mul(Reshaped(_PRODUCT))
_ADD_NORM = _match_quantize(quantized.ADD_NORM)

RULES = (
    # linear(x) + residual
    Rule("fp8_linear_add", fused.FP8_LINEAR, _LINEAR_ADD, _fuse_linear_add),
    # act_mul(linear(rms_norm(x))), where the norm is optional
    Rule("fp8_gated_linear", fused.FP8_LINEAR, _GATED_LINEAR, _fuse_gated_linear),
    # linear(rms_norm(x)), where the norm is optional
    Rule("fp8_linear", fused.FP8_LINEAR, _PRODUCT, _fuse_linear),
    # quantize(rms_norm(x + residual))
    Rule("add_rms_norm_fp8", fused.ADD_RMS_NORM_FP8, _ADD_NORM, _fuse_norm),
    # quantize(activation(gate) * up)
    Rule("act_mul_fp8", fused.ACT_MUL_FP8, _match_quantize(match_act_mul(X)), _fuse_activation),
)

"""Rules that fuse the int8 quantisation of a matmul's input into the op that produces it."""

from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule
from vllm_plugin.fusion.rules import quantized
from vllm_plugin.fusion.rules.activations import match_silu_mul
from vllm_plugin.fusion.rules.norms import X, get_add_norm_args
from vllm_plugin.ops import fused


def _match_static(source: Pattern) -> Pattern:
    x = quantized.match_input(source)
    operands = map(Var, ("scale", "inverse_scale", "offset", "scalar_offset"))
    return Call("splice::quantize", x, *operands)


def _match_dynamic(source: Pattern) -> Pattern:
    return Call("splice::dynamic_quantize", quantized.match_input(source))


def _get_vectors(m: Match, *names: str) -> list[Node | None]:
    """Return the optional operands `names`. Decline unless each has one entry per column."""
    quantized.get_input_width(m)
    return [m.parameter(m[name], m.get_width(m["x"])) for name in names]


def _fuse_static_norm(m: Match) -> Replacements:
    vectors = _get_vectors(m, "scale", "offset", "norm_bias")
    output, residual_sum = m.fuse(fused.ADD_RMS_NORM_QUANTIZE, *get_add_norm_args(m), *vectors)
    return quantized.replace_add_norm(m, output, residual_sum)


def _fuse_dynamic_norm(m: Match) -> Replacements:
    args = *get_add_norm_args(m), *_get_vectors(m, "norm_bias")
    *outputs, residual_sum = m.fuse(fused.ADD_RMS_NORM_DYNAMIC_QUANTIZE, *args)
    return quantized.replace_add_norm(m, outputs, residual_sum)


def _fuse_static_silu(m: Match) -> Replacements:
    quantized.get_input_width(m)
    scalars = (m.parameter(m[name], 1) for name in ("inverse_scale", "scalar_offset"))
    return {m.root: m.fuse(fused.SILU_MUL_QUANTIZE, m.rows(m["gate_up"]), *scalars)[0]}


def _fuse_dynamic_silu(m: Match) -> Replacements:
    quantized.get_input_width(m)
    return {m.root: m.fuse(fused.SILU_MUL_DYNAMIC_QUANTIZE, m.rows(m["gate_up"]))}


_SILU_MUL = match_silu_mul(X)
_BIASED_ADD_NORM = Call("add", Reshaped(quantized.ADD_NORM), Var("norm_bias"))
_ADD_NORM = OneOf(quantized.ADD_NORM, _BIASED_ADD_NORM)

RULES = (
    # quantize(rms_norm(x + residual) + bias), static and per token, where the bias is optional
    Rule(
        "add_rms_norm_quantize",
        fused.ADD_RMS_NORM_QUANTIZE,
        _match_static(_ADD_NORM),
        _fuse_static_norm,
    ),
    Rule(
        "add_rms_norm_dynamic_quantize",
        fused.ADD_RMS_NORM_DYNAMIC_QUANTIZE,
        _match_dynamic(_ADD_NORM),
        _fuse_dynamic_norm,
    ),
    # quantize(silu(gate) * up), with a static scale and with a per-token scale
    Rule("silu_mul_quantize", fused.SILU_MUL_QUANTIZE, _match_static(_SILU_MUL), _fuse_static_silu),
    Rule(
        "silu_mul_dynamic_quantize",
        fused.SILU_MUL_DYNAMIC_QUANTIZE,
        _match_dynamic(_SILU_MUL),
        _fuse_dynamic_silu,
    ),
)

"""Rules for unquantised layers with LoRA adapters, with the prologues and epilogues of `dense`."""

from torch.fx import Node

from vllm_plugin.fusion.patterns import Call, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import dense, norms
from vllm_plugin.fusion.rules.activations import match_act_mul
from vllm_plugin.fusion.rules.norms import X
from vllm_plugin.ops import fused


def _match_layer(x: Pattern) -> Pattern:
    """Return a pattern for a linear layer and its adapters, which share the input `x`."""
    layer_input, slots = Var("layer_input", x), Var("slots")
    shrunk = Call("splice::lora_shrink", layer_input, slots, Var("lora_a"))
    product = Reshaped(dense.match_linear(Reshaped(layer_input)))
    return Call("splice::lora_expand", product, shrunk, slots, Var("lora_b"), Var("slice_sizes"))


def _fuse_layer(m: Match, activation: str | None = None, residual: Node | None = None) -> Node:
    require(m.get_width(m["layer_input"]) == m.get_width(m["x"]), "a reshape changes the input")
    # With a residual, a matched norm is the one after the addition.
    norm = norms.get_weight_and_eps(m) if residual is None else norms.NO_NORM
    layer = dense.get_weight_and_bias(m)
    adapters = *map(m.check_constant, (m["slots"], m["lora_a"], m["lora_b"])), m["slice_sizes"]
    prologue = m.rows(m["x"]), *norm, *layer, *norms.get_kind_and_bias(m)
    epilogue = activation, residual, norms.get_factor(m)
    return m.fuse(fused.LORA_LINEAR, *prologue, *adapters, *epilogue)[0]


def _fuse_residual_add(m: Match) -> Replacements:
    return dense.replace_residual_sum(m, _fuse_layer(m, residual=dense.get_output_residual(m)))


def _fuse_gate(m: Match) -> Replacements:
    return {m.root: _fuse_layer(m, dense.get_gate_activation(m))}


def _fuse_input(m: Match) -> Replacements:
    return {m.root: _fuse_layer(m)}


_LAYER, _NORMED_LAYER = _match_layer(X), _match_layer(OneOf(Reshaped(norms.match_any_norm(X)), X))
_RESIDUAL_ADD = dense.match_residual_add(OneOf(_LAYER, norms.match_scaled(Reshaped(_LAYER))))
_GATE = match_act_mul(Reshaped(_NORMED_LAYER))

# layer(x) * factor + residual, where the factor is optional
OUTPUT_RULES = (Rule("lora_linear_add", fused.LORA_LINEAR, _RESIDUAL_ADD, _fuse_residual_add),)
INPUT_RULES = (
    # act_mul(layer(norm(x))), where the norm is optional
    Rule("lora_gated_linear", fused.LORA_LINEAR, _GATE, _fuse_gate),
    # layer(norm(x)), where the norm is optional
    Rule("lora_linear", fused.LORA_LINEAR, _NORMED_LAYER, _fuse_input),
)

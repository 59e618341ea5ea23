"""Rules for int8 linear layers that quantise their input inside the matmul's kernel."""

from typing import Any

from vllm_plugin.fusion.patterns import Pattern, Var
from vllm_plugin.fusion.rewrite import Match
from vllm_plugin.fusion.rules.quantized_linear import create_linear_rules, match_plain_call
from vllm_plugin.ops import fused
from vllm_plugin.ops.w8a8 import W8A8Weight


def _match_layer(x: Pattern) -> Pattern:
    return match_plain_call(fused.W8A8_LINEAR, x, *map(Var, W8A8Weight._fields))


def _get_weight(m: Match) -> tuple[Any, ...]:
    *tensors, is_symmetric = (m[name] for name in W8A8Weight._fields)
    return *map(m.check_constant, tensors), is_symmetric


OUTPUT_RULES, INPUT_RULES = create_linear_rules(fused.W8A8_LINEAR, _match_layer, _get_weight)

"""Rules for linear layers with 4-bit weights: vLLM's Machete and Marlin, and the CPU's layer."""

from typing import Any

from vllm.scalar_type import scalar_types

from vllm_plugin.fusion.inplace_patterns import Written
from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Pattern, Var
from vllm_plugin.fusion.rewrite import Match, require
from vllm_plugin.fusion.rules.quantized_linear import BIAS, create_linear_rules, match_plain_call
from vllm_plugin.ops import fused
from vllm_plugin.ops.int4 import MACHETE_LAYOUT, MARLIN_LAYOUT

_WEIGHT, _SCALES, _ZEROS = map(Var, ("weight", "scales", "zeros"))
_TYPE_ID = Var("type_id", OneOf(scalar_types.uint4.id, scalar_types.uint4b8.id))


def _match_layer(x: Pattern) -> Pattern:
    # The group size follows from the shape of the scales.
    operands = x, _WEIGHT, _TYPE_ID, None, _SCALES, _ZEROS, ANY, None, None, ANY
    machete = Var("machete", Call("_C::machete_mm", *operands))
    biased_machete = Written(machete, Call("add_", machete, BIAS))
    sizes_and_options = ANY, ANY, ANY, ANY, ANY, False
    weight = _WEIGHT, BIAS, _SCALES, None, _ZEROS, None, _TYPE_ID
    marlin = Call("vllm::marlin_gemm", x, *weight, *sizes_and_options)
    order, layout = Var("input_order"), Var("layout")
    plain = match_plain_call(fused.INT4_LINEAR, x, _WEIGHT, _SCALES, _ZEROS, order, layout)
    return OneOf(biased_machete, machete, marlin, plain)


def _get_weight(m: Match) -> tuple[Any, ...]:
    zeros, layout = m["zeros"], m["layout"]
    if layout is None:
        layout = MACHETE_LAYOUT if m["machete"] else MARLIN_LAYOUT
        if zeros is not None and m.get_spec(zeros).numel == 0:  # Marlin's form of None.
            zeros = None
        is_asymmetric = m["type_id"] == scalar_types.uint4.id
        require(is_asymmetric == (zeros is not None), "the zero points do not suit the weight type")
    tensors = m["weight"], m["scales"], zeros, m["input_order"]
    return *(x and m.parameter(x, *m.get_spec(x).shape) for x in tensors), layout


OUTPUT_RULES, INPUT_RULES = create_linear_rules(fused.INT4_LINEAR, _match_layer, _get_weight)

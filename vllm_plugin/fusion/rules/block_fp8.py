"""Rules for linear layers with FP8 block scales, as each of vLLM's matmuls for them appears."""

from typing import Any

import torch
from vllm.utils.math_utils import cdiv

from vllm_plugin.fusion.inplace_patterns import Allocation, Written
from vllm_plugin.fusion.patterns import ANY, Call, Cast, OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, require
from vllm_plugin.fusion.rules.quantized_linear import BIAS, create_linear_rules
from vllm_plugin.fx.nodes import get_op_name
from vllm_plugin.ops import fused
from vllm_plugin.ops.block_fp8 import CUTLASS_OP, DEEP_GEMM_OP, FLASHINFER_OP, TRTLLM_OP
from vllm_plugin.ops.fp8 import FP8_DTYPE, FP8_MAX
from vllm_plugin.ops.moe_layer import SCALE_BLOCK
from vllm_plugin.ops.quantized_outputs import MIN_GROUP_MAXIMUM

_WEIGHT, _WEIGHT_SCALES = Var("weight"), Var("weight_scales")


def _match_matmul(name: str, *arguments: Any) -> Pattern:
    return Var("matmul", Call(name, *arguments))


def _match_layer(x: Pattern) -> Pattern:
    values, out = Var("values", Allocation()), Var("out", Allocation())
    options = SCALE_BLOCK, MIN_GROUP_MAXIMUM, -FP8_MAX, FP8_MAX, Var("is_ue8m0"), ANY, ANY
    quantize = Call("_C::per_token_group_fp8_quant", x, values, Var("scales"), *options)
    empty_scales = Var("scales", OneOf(Allocation(), Call("permute", Allocation(), -1, -2)))
    scales = Written(empty_scales, quantize)
    weight_t, weight_scales_t = (Call("aten::numpy_T", each) for each in (_WEIGHT, _WEIGHT_SCALES))
    operands = Reshaped(values), weight_t, scales, weight_scales_t
    cutlass = _match_matmul(CUTLASS_OP, out, *operands, None)
    deep_gemm = _match_matmul(DEEP_GEMM_OP, values, scales, _WEIGHT, _WEIGHT_SCALES, out, ANY)
    product = OneOf(
        Written(out, OneOf(cutlass, deep_gemm)),
        _match_matmul(TRTLLM_OP, values, _WEIGHT, scales, _WEIGHT_SCALES),
        # Below 32 tokens it quantises the input itself, and never to powers of two.
        _match_matmul(FLASHINFER_OP, x, _WEIGHT, _WEIGHT_SCALES, SCALE_BLOCK, ANY),
    )
    rows = Reshaped(product)
    return Cast(OneOf(rows, Call("add", rows, BIAS)))


def _get_weight(m: Match) -> tuple[Any, ...]:
    output_count, width = m.get_width(m["linear"]), m.get_width(m["x"])
    require(width % SCALE_BLOCK == 0, f"{width=} is not a multiple of {SCALE_BLOCK}")
    weight = m.parameter(m["weight"], output_count, width)
    scales = m.parameter(m["weight_scales"], cdiv(output_count, SCALE_BLOCK), width // SCALE_BLOCK)
    dtypes = m.get_spec(weight).dtype, m.get_spec(scales).dtype
    require(dtypes == (FP8_DTYPE, torch.float32), f"dtype: the weight and its scales are {dtypes}")
    return weight, scales, bool(m["is_ue8m0"]), get_op_name(m["matmul"])


OUTPUT_RULES, INPUT_RULES = create_linear_rules(fused.BLOCK_FP8_LINEAR, _match_layer, _get_weight)

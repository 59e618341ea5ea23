"""Patterns for the two forms of vLLM's `QuantFP8` with a static scale."""

import torch

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Pattern, Reshaped
from vllm_plugin.ops.fp8 import FP8_DTYPE, FP8_MAX


def match_native_quantize(x: Pattern, scale: Pattern) -> Pattern:
    """Return a pattern for its torch ops. `scale` is one number, or one per group of columns."""
    factor = Call("to", Reshaped(scale), torch.float32, None)
    per_group = Call("flatten", Call("expand", Call("unsqueeze", factor, 2), 1, ANY, ANY), 1, 2)
    inverse = Call("reciprocal", OneOf(per_group, factor))
    product = Call("mul", Call("to", x, torch.float32, None), inverse)
    return Call("to", Call("clamp", product, -FP8_MAX, FP8_MAX), FP8_DTYPE, None)


def match_quantize_kernel(values: Pattern, x: Pattern, scale: Pattern) -> Pattern:
    """Return a pattern for its CUDA op, which writes to `values`."""
    return Call("_C::static_scaled_fp8_quant", values, x, scale, ANY)

"""GELU and gated activations, alone and with quantization."""

import torch
from torch.nn.functional import gelu, silu

from . import rules
from .quantization import quantize_rows, quantize_static, require_int8_result, round_to_int8
from .registry import register_kernel

STATIC, DYNAMIC = 0, 1


@register_kernel("npu_swiglu")
def swiglu(input, dim):
    """Return `silu(gate) * up` for the two halves of `input` along `dim`."""
    rules.require_rank(1, 8, input=input)
    rules.require_between(-input.dim(), input.dim() - 1, dim=dim)
    rules.require_contiguous(input=input)  # CANN would copy it, in a launch of its own.
    gate, up = _split_gate_up(input, dim)
    return (silu(gate) * up).to(input.dtype)


@register_kernel("npu_gelu")
def gelu_v2(input, approximate):
    """Return the exact GELU of `input`, or its tanh approximation."""
    rules.require_dtype(rules.FLOAT_DTYPES, input=input)
    rules.require_one_of(["none", "tanh"], approximate=approximate)
    return gelu(input.float(), approximate=approximate).to(input.dtype)


@register_kernel("npu_geglu")
def geglu(input, dim, approximate, activate_left):
    """Return the GELU of one half of `input` along `dim` times the other half, and that GELU."""
    rules.require_between(-input.dim(), input.dim() - 1, dim=dim)
    rules.require_one_of([0, 1], approximate=approximate)
    left, right = _split_gate_up(input, dim)
    gate, up = (left, right) if activate_left else (right, left)
    activated = gelu(gate, approximate="tanh" if approximate else "none").to(input.dtype)
    return (activated * up).to(input.dtype), activated


@register_kernel("npu_clipped_swiglu", dim=-1, interleaved=True)
def clipped_swiglu(x, alpha, limit, bias):
    """Return gpt-oss's SwiGLU of the adjacent (gate, up) pairs of `x`."""
    rules.require_rank(2, 8, x=x)
    rules.require_contiguous(x=x)
    gate, up = (half.squeeze(-1) for half in _split_gate_up(x.unflatten(-1, (-1, 2)), -1))
    gate = gate.clamp(max=limit)
    return (silu(alpha * gate) / alpha * (up.clamp(-limit, limit) + bias)).to(x.dtype)


@register_kernel("npu_swiglu_quant", group_list_type=0)
def swiglu_quant(x, smooth_scales, offsets, activate_left, quant_mode, dst_type):
    """Return SwiGLU in int8, and in dynamic mode the reciprocal of each row's scale."""
    rules.require_rank(2, 8, x=x)
    rules.require_between(2, 8192, width=x.shape[-1])
    rules.require_one_of([STATIC, DYNAMIC], quant_mode=quant_mode)
    require_int8_result(dst_type=dst_type)
    rules.require_contiguous(x=x, smooth_scales=smooth_scales, offsets=offsets)
    rules.require_dtype([torch.float32], smooth_scales=smooth_scales)
    # The first dimension counts groups, and there is one group without a group_index.
    rules.require_shape([(1,), (1, x.shape[-1] // 2)], smooth_scales=smooth_scales)
    left, right = _split_gate_up(x, -1)
    activated = silu(left) * right if activate_left else left * silu(right)

    if quant_mode == STATIC:
        has_both = smooth_scales is not None and offsets is not None
        rules.require(has_both, "static quantization needs both smooth_scales and offsets")
        rules.require_like(smooth_scales, offsets=offsets)
        return quantize_static(activated, smooth_scales, offsets, divide=False), None

    rules.require(offsets is None, "dynamic quantization takes no offsets")
    if smooth_scales is not None:
        activated = activated * smooth_scales
    # The op returns what it multiplied by: the reciprocal of what npu_dynamic_quant returns.
    multipliers = 127 / activated.abs().amax(-1)
    return round_to_int8(activated * multipliers[..., None]), multipliers


@register_kernel(
    "npu_dequant_swiglu_quant", swiglu_mode=0, clamp_limit=7.0, glu_alpha=1.702, glu_bias=1.0
)
def dequant_swiglu_quant(x, activate_left, quant_mode):
    """Return SwiGLU in int8 and each row's scale. Only 16-bit inputs are modelled."""
    rules.require_dtype(rules.HALF_DTYPES, x=x)
    rules.require_rank(2, 2, x=x)
    rules.require_contiguous(x=x)
    rules.require_one_of([DYNAMIC], quant_mode=quant_mode)
    left, right = _split_gate_up(x, -1)
    return quantize_rows(silu(left) * right if activate_left else left * silu(right))


def _split_gate_up(x, dim):
    rules.require_dtype(rules.FLOAT_DTYPES, input=x)
    rules.require(x.shape[dim] % 2 == 0, "the dimension to split must be even")
    return x.float().chunk(2, dim)

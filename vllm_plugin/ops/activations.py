"""Activation ops, plain and gated."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from vllm_plugin.ops.check_spec import NUM_TOKENS, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, describe_like, infer_same

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
# vLLM's name for gpt-oss's gated activation, which only MoE experts have.
CLAMPED_SWIGLU = "swigluoai"
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
# Each half exceeds the 1024 columns that one CUDA program takes.
_SAMPLE = Sample((NUM_TOKENS, 2304))
_CHECK = CheckSpec((_SAMPLE, "gelu_tanh"))


def activate(x: Tensor, activation: str) -> Tensor:
    """Return `activation(x)`, where `activation` is a key of `ACTIVATIONS`."""
    return ACTIVATIONS[activation](x.float()).to(x.dtype).contiguous()


def act_mul(x: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`, where `gate` and `up` are the halves of a row of `x`."""
    gate, up = x.float().chunk(2, dim=-1)
    return (ACTIVATIONS[activation](gate) * up).to(x.dtype).contiguous()


def silu_mul(x: Tensor) -> Tensor:
    """Return `act_mul` with SiLU."""
    return act_mul(x, "silu")


def clamped_swiglu(x: Tensor) -> Tensor:
    """Return gpt-oss's SwiGLU, where `gate` is the even columns of `x` and `up` the odd ones."""
    gate = x[..., ::2].float().clamp(max=SWIGLU_LIMIT)
    up = x[..., 1::2].float().clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return (gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)).to(x.dtype)


ACTIVATE = FusedOp("activate", activate, infer_same, _CHECK)
ACT_MUL = FusedOp("act_mul", act_mul, lambda x, *_: [describe_like(x, x.shape[-1] // 2)], _CHECK)
SILU_MUL = FusedOp("silu_mul", silu_mul, ACT_MUL.infer_outputs, CheckSpec((_SAMPLE,)))

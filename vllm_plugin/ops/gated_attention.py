"""The output gate of gated attention."""

from torch import Tensor

from vllm_plugin.ops.check_spec import NUM_TOKENS, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, infer_same


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """Return `x * sigmoid(gate)`, for `[tokens, heads, head_size]`.

    Each token's heads are adjacent in `x`. Those of `gate` may be any constant stride apart.
    """
    return (x.float() * gate.float().sigmoid()).to(x.dtype).contiguous()


_SHAPE = NUM_TOKENS, 4, 64
GATE_SAMPLES = Sample(_SHAPE), Sample(_SHAPE, stride=(768, 128, 1))
SIGMOID_MUL = FusedOp("sigmoid_mul", sigmoid_mul, infer_same, CheckSpec(GATE_SAMPLES))

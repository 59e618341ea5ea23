"""The operands and ops of a small dense layer, for tests of the norm and matmul rules."""

import torch
import vllm.ir.ops  # noqa: F401  # Registers the `vllm_ir` ops.
from torch.nn.functional import silu

WIDTH = 48
rms_norm = torch.ops.vllm_ir.rms_norm.default
add_rms_norm = torch.ops.vllm_ir.fused_add_rms_norm
DYNAMIC_DIMS = {0: 0, 1: 0}


def create_operands(dtype=torch.float32, num_tokens=5):
    """Return x, residual, norm_weight, a square weight and gate_up_weight."""
    torch.manual_seed(0)
    shapes = (num_tokens, WIDTH), (num_tokens, WIDTH), (WIDTH,), (WIDTH, WIDTH), (2 * WIDTH, WIDTH)
    return [(torch.randn(shape) * 0.3).to(dtype) for shape in shapes]


def silu_mul(x):
    """Return `silu(gate) * up` for the two halves of `x`, as separate ops."""
    return silu(x[..., :WIDTH]) * x[..., WIDTH:]

"""Random operands, and the comparison of a kernel with its reference."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests.support.cuda_kernels import run_kernel
from tests.support.triton_interpreter import ACTIVE as INTERPRETED
from vllm_plugin.ops import fused
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.rotary import RotaryInputs, RotaryOptions

DEVICE = "cpu" if INTERPRETED else "cuda"
RTOL = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
each_dtype = pytest.mark.parametrize("dtype", list(RTOL), ids=str)
widths = st.sampled_from([16, 50, 96, 576, 1030])
activations = st.sampled_from(list(fused.ACTIVATIONS))
norm_kinds = st.sampled_from(["rms", "offset_rms", "layer"])
few_examples = settings(max_examples=8)


@contextmanager
def poison_allocations():
    """Make torch fill new tensors with NaN, as it does in deterministic mode."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def create_random(dtype, *shape, scale=1.0):
    """Return normally distributed values on the device."""
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def create_strided_rows(dtype, num_tokens, width):
    """Return random rows whose stride exceeds their width."""
    return create_random(dtype, num_tokens, width + 16)[:, :width]


def assert_close(actual, expected, min_rtol=0):
    """Compare each tensor, with a tolerance relative to its largest expected value."""
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert actual_leaf.dtype == expected_leaf.dtype
        if expected_leaf.dtype == FP8_DTYPE:
            # A value near a rounding boundary may round either way.
            torch.testing.assert_close(
                actual_leaf.float(), expected_leaf.float(), rtol=0.13, atol=2**-8
            )
            assert (actual_leaf.float() != expected_leaf.float()).float().mean() < 0.07
        else:
            atol = max(RTOL[expected_leaf.dtype], min_rtol) * expected_leaf.abs().max().item()
            torch.testing.assert_close(actual_leaf, expected_leaf, rtol=0, atol=atol)


def check_kernel(op, *args, min_rtol=0, **options):
    """Compare the kernel of `op` with its reference on `args`."""
    expected = op.reference(*args)
    # On a GPU the second launch takes the launcher's fast path.
    for _ in range(1 if INTERPRETED else 2):
        with poison_allocations():
            assert_close(run_kernel(op, *args, **options), expected, min_rtol)


def create_rotary_arguments(
    dtype, num_tokens, head_counts, head_dims, normed=False, interleaved=False, by_position=False
):
    """Return the two records that `rope_kv_write` and `rope_attention` begin with."""
    (num_heads, num_kv_heads), (head_size, rotary_dim) = head_counts, head_dims
    qkv = create_random(dtype, num_tokens, num_heads + 2 * num_kv_heads, head_size)
    if by_position:
        cos, sin = create_random(dtype, 50, rotary_dim, scale=0.7).chunk(2, dim=-1)
        cos_sin = cos, sin, torch.randint(50, (num_tokens,), device=DEVICE)
    else:
        cos_sin = *create_random(dtype, 2, num_tokens, rotary_dim, scale=0.7), None
    weights = [create_random(dtype, head_size) if normed else None for _ in range(2)]
    heads = qkv.split([num_heads, num_kv_heads, num_kv_heads], 1)
    options = RotaryOptions(1e-2, normed == "offset", rotary_dim, interleaved)
    return RotaryInputs(*heads, *cos_sin, *weights), options

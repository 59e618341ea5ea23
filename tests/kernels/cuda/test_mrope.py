"""The kernel for M-RoPE's cosines and sines, against its reference."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    DEVICE,
    check_kernel,
    create_random,
    each_dtype,
    few_examples,
)
from vllm_plugin.ops import fused


@each_dtype
@few_examples
@given(
    num_tokens=st.integers(1, 17),
    num_pairs=st.sampled_from([24, 32, 64]),
    bounds=st.lists(st.integers(0, 64), min_size=2, max_size=2).map(sorted),
    is_interleaved=st.booleans(),
)
def test_cos_sin_match_the_reference(dtype, num_tokens, num_pairs, bounds, is_interleaved):
    positions = torch.randint(50, (3, 19), device=DEVICE)[:, :num_tokens]
    table = create_random(dtype, 50, 2 * num_pairs)
    check_kernel(fused.MROPE_COS_SIN, table, positions, *bounds, is_interleaved)

"""A non-finite key or value reaches the tokens that attend to it, and no earlier token."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_plugin.devices.cpu import kernels

pytestmark = pytest.mark.usefixtures("each_isa")
BLOCK_SIZE = 16


@settings(max_examples=60)
@given(
    data=st.data(),
    num_tokens=st.integers(2, 8) | st.integers(9, 150),
    context_length=st.integers(0, 70),
    group_size=st.integers(1, 4),
    head_size=st.sampled_from([8, 24, 64]),
    value=st.sampled_from([math.nan, math.inf, -math.inf]),
    soft_cap=st.sampled_from([0.0, 30.0]),
)
def test_a_non_finite_value_reaches_only_later_tokens(
    data, num_tokens, context_length, group_size, head_size, value, soft_cap
):
    torch.manual_seed(0)
    seq_len = context_length + num_tokens
    num_blocks = math.ceil(seq_len / BLOCK_SIZE)
    cache = torch.randn(num_blocks, 1, BLOCK_SIZE, 2 * head_size).half()
    query = torch.randn(num_tokens, group_size, head_size).half()
    block_table = torch.arange(num_blocks, dtype=torch.int32)[None]
    query_start_loc, seq_lens = torch.tensor([0, num_tokens]).int(), torch.tensor([seq_len]).int()

    def run_attention():
        output = torch.empty_like(query)
        kernels.paged_attention(
            query, cache, block_table, query_start_loc, seq_lens, 0.1, 0, soft_cap, output
        )
        return output

    expected = run_attention()
    index = data.draw(st.integers(1, num_tokens - 1))
    column = data.draw(st.integers(head_size, 2 * head_size - 1))
    cache.view(-1, 2 * head_size)[context_length + index, column] = value
    actual = run_attention()
    assert torch.equal(actual[:index], expected[:index])
    assert not actual[index:].isfinite().all(-1).any()

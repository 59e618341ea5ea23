"""The device-independent request isolation tests on the NPU, and the NPU's own mitigations."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.test_isolation import *  # noqa: F403
from tests.engine.test_isolation import GREEDY, assert_unaffected, fill_cache_with_nan
from tests.npu.costs import record_decode_steps
from tests.npu.serving import needs_fake_cann
from tests.support.engines import create_prompts
from tests.support.models import LAYERS
from vllm_plugin.devices.npu import attention, new_blocks
from vllm_plugin.devices.npu.attention import BLOCK_SIZE, SeqLengths

KV_WRITE = "npu::npu_scatter_pa_kv_cache"


@needs_fake_cann
def test_only_a_step_that_allocates_a_block_zeroes_it(llm):
    steps = record_decode_steps(llm, create_prompts(BLOCK_SIZE - 5), GREEDY, step_count=6)
    assert sorted(step.host_calls.count(KV_WRITE) for step in steps) == [0] * 5 + [LAYERS]
    assert [step.syncs for step in steps] == [[]] * 6


@pytest.mark.parametrize("limit", [1, 2])
def test_isolation_holds_for_batches_that_need_several_op_calls(llm, monkeypatch, limit):
    fill_cache_with_nan(llm)
    monkeypatch.setattr(attention, "MAX_REQUESTS_PER_CALL", limit)
    monkeypatch.setattr(new_blocks, "MAX_BLOCKS_PER_WRITE", limit)
    assert_unaffected(llm, create_prompts(3, 200, 40), 1)


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 400)), min_size=1, max_size=5))
def test_split_queries_keep_their_positions_and_read_no_later_block(requests):
    query_ends = list(itertools.accumulate(query_len for _, query_len in requests))
    lengths = SeqLengths(
        query_ends, [context_len + query_len for context_len, query_len in requests]
    )
    indices = lengths.split_at_blocks()
    bounds = itertools.pairwise([0, *lengths.query_ends])
    segments = [
        [(index, position) for position in range(length - (end - start), length)]
        for index, (start, end), length in zip(indices, bounds, lengths.kv_lengths, strict=True)
    ]
    tokens = [
        (index, context_len + offset)
        for index, (context_len, query_len) in enumerate(requests)
        for offset in range(query_len)
    ]
    by_block = itertools.groupby(tokens, lambda token: (token[0], token[1] // BLOCK_SIZE))
    assert segments == [list(block) for _, block in by_block]

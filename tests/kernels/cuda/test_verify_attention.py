"""The fused attention for several tokens per request, as speculative decoding verifies them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.decode_step import DecodeStep, head_dims, rotary_flags
from tests.kernels.cuda.operands import DEVICE, INTERPRETED, create_random, few_examples
from vllm_plugin.devices.cuda.kernels import attention
from vllm_plugin.ops import fused
from vllm_plugin.ops.attention import MAX_QUERY_LEN

# Pairs of a request's cached tokens and its new ones.
requests = st.tuples(st.integers(0, 300), st.integers(1, 6))


@settings(few_examples, max_examples=6 if INTERPRETED else 40)
@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    lengths=st.lists(requests, min_size=1, max_size=3),
    padding_lens=st.sampled_from([[], [0], [2, 0]]),
    head_counts=st.sampled_from([(2, 2), (4, 2), (7, 1), (16, 1)]),
    head_dims=head_dims,
    flags=rotary_flags,
    window=st.sampled_from([0, 0, 1, 3, 100]),
    soft_cap=st.sampled_from([0.0, 1.5]),
    block_size=st.sampled_from([16, 48]),
)
def test_verification_matches_its_reference(
    dtype, lengths, padding_lens, head_counts, head_dims, flags, window, soft_cap, block_size
):
    seq_lens = [*map(sum, lengths), *[0] * len(padding_lens)]
    query_lens = [query_len for _, query_len in lengths] + padding_lens
    step = DecodeStep(dtype, seq_lens, head_counts, head_dims, flags, block_size, query_lens)
    step.check_outputs(window=window, soft_cap=soft_cap)


@pytest.mark.parametrize(
    ("seq_lens", "query_lens", "window"),
    [
        ([2500], [5], 0),
        ([900, 3, 68, 69], [MAX_QUERY_LEN, 3, 4, 4], 0),
        pytest.param([700], [MAX_QUERY_LEN], 10, id="a later token sees no cached key"),
    ],
    ids=str,
)
def test_verification_matches_at_tile_edges_and_on_long_batches(seq_lens, query_lens, window):
    step = DecodeStep(torch.float16, seq_lens, (3, 1), query_lens=query_lens)
    step.check_outputs(window=window)


def test_a_split_may_hold_no_key_of_a_later_token():
    step = DecodeStep(torch.float16, [200], (1, 1), query_lens=[MAX_QUERY_LEN])
    step.check_outputs((16, 2, 1, 4, 5, 2), window=4)
    step.check_outputs((16, 2, 1, 4, 5, 2), window=18)


def test_each_token_gets_what_a_decode_step_of_its_own_would():
    step = DecodeStep(torch.float16, [66], flags=(True, False, False), query_lens=[4])
    verified, inputs = step.check_outputs(), step.inputs
    step.query_lens, step.is_verification = [1], False
    for index, expected in enumerate(verified):
        rows = {name: getattr(inputs, name)[index : index + 1] for name in inputs._fields[:5]}
        step.inputs, step.seq_lens = inputs._replace(**rows), [63 + index]
        output, step.cache = step.run_attention(attention.rope_attention)
        torch.testing.assert_close(output[0], expected, rtol=0, atol=2e-3)


def test_a_batch_of_padding_waits_and_stores_nothing():
    step = DecodeStep(torch.float16, [0, 0], query_lens=[3, 0])
    assert step.run_attention(attention.rope_attention)[1].isnan().all()


def test_sinks_and_norms_over_all_heads():
    step = DecodeStep(torch.float16, [400, 3], (15, 3), (72, 24), query_lens=[4, 3])
    weights = [create_random(torch.float16, x[0].numel()) for x in step.inputs[:2]]
    step.inputs = step.inputs._replace(query_weight=weights[0], key_weight=weights[1])
    sinks = torch.linspace(-3, 9, 15, dtype=torch.float16, device=DEVICE)
    assert not torch.allclose(step.check_outputs(sinks=sinks), step.check_outputs(), atol=0.1)


@pytest.mark.parametrize("shared_blocks", [[0, 1], [1]], ids=["prefix", "a duplicate block"])
@pytest.mark.parametrize("reader", [0, 1])
def test_a_request_reads_tokens_that_another_writes_in_the_same_step(reader, shared_blocks):
    """The writer's 16 new tokens are in two blocks, of which the reader shares the last or both."""
    seq_lens, query_lens = [34, 26], [2, MAX_QUERY_LEN]
    order = slice(None, None, -1 if reader else 1)
    step = DecodeStep(torch.float16, seq_lens[order], query_lens=query_lens[order])
    reader_table, writer_table = step.block_table[reader], step.block_table[1 - reader]
    step.cache[writer_table[1], :, 10:] = step.cache[reader_table[1], :, 10:]
    reader_table[shared_blocks] = writer_table[shared_blocks]
    step.check_outputs()


def test_a_sharing_layer_reads_the_tokens_of_the_same_step():
    step = DecodeStep(torch.float16, [35, 32, 150], (8, 1), (80, 80), (True,), 16, [3, 4, 2])
    step.block_table[0, :2] = step.block_table[1, :2]
    step.options = step.options._replace(normalizes_value=True)
    step.check_outputs(window=100)
    _, step.cache = step.run_attention(fused.ROPE_ATTENTION.reference)
    step.options = step.options._replace(normalizes_value=False, shares_cache=True)
    for operand in step.inputs.key, step.inputs.value:
        operand.fill_(torch.nan)
    step.check_outputs(window=100)


def test_the_two_kernels_leave_no_state_for_each_other():
    decode = DecodeStep(torch.float16, [400])
    verification = DecodeStep(torch.float16, [600, 300], query_lens=[3, 2])
    first = [step.check_outputs() for step in (verification, decode)]
    for _ in range(1 if INTERPRETED else 200):
        for step, expected in zip((verification, decode), first, strict=True):
            assert torch.equal(step.run_attention(attention.rope_attention)[0], expected)

"""The rotary kernel, and decode attention fused with it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.decode_step import DecodeStep, head_dims, rotary_flags
from tests.kernels.cuda.operands import (
    DEVICE,
    INTERPRETED,
    assert_close,
    check_kernel,
    create_random,
    create_rotary_arguments,
    each_dtype,
    few_examples,
    poison_allocations,
)
from vllm_plugin.devices.cuda.kernels import attention, rotary
from vllm_plugin.devices.cuda.kernels.tilings import MAX_TOKENS
from vllm_plugin.ops import fused
from vllm_plugin.ops.attention import Softmax
from vllm_plugin.ops.rotary import PagedCache


@each_dtype
@settings(few_examples, max_examples=12)
@given(
    num_tokens=st.integers(1, 6),
    head_counts=st.sampled_from([(4, 4), (9, 3), (6, 1), (12, 12)]),
    head_dims=head_dims,
    flags=rotary_flags,
    normalizes_value=st.booleans(),
    heads_outermost=st.booleans(),
    has_cache=st.booleans(),
)
def test_rope_kv_write_matches_its_reference(
    dtype, num_tokens, head_counts, head_dims, flags, normalizes_value, heads_outermost, has_cache
):
    torch.manual_seed(num_tokens)
    args = create_rotary_arguments(dtype, num_tokens, head_counts, head_dims, *flags)
    args = args[0], args[1]._replace(normalizes_value=normalizes_value)
    cache = create_random(dtype, 5, 4, head_counts[1], 2 * head_dims[0]).transpose(1, 2)
    cache = cache.contiguous() if heads_outermost else cache
    # The last token has no slot, and the second is padding.
    slot_mapping = torch.randperm(20, device=DEVICE)[: max(num_tokens - 1, 1)]
    slot_mapping[1:2] = -1
    actual_cache, expected_cache = (
        PagedCache(cache.clone(), slot_mapping) if has_cache else PagedCache(None, None)
        for _ in range(2)
    )
    with poison_allocations():
        actual = rotary.rope_kv_write(*args, actual_cache)
    assert_close(actual, fused.ROPE_KV_WRITE.reference(*args, expected_cache))
    if has_cache:
        assert_close(actual_cache.kv_cache, expected_cache.kv_cache)
        assert not torch.equal(actual_cache.kv_cache, cache)


@each_dtype
@few_examples
@given(num_pairs=st.sampled_from([12, 32, 40, 128]), scale=st.sampled_from([1.0, 1.19]))
def test_rope_cos_sin_matches_its_reference(dtype, num_pairs, scale):
    positions = torch.tensor([0, 1, 77, 131071], device=DEVICE)
    check_kernel(
        fused.ROPE_ANGLES, torch.logspace(0, -6, num_pairs, device=DEVICE), positions, scale, dtype
    )


@each_dtype
@settings(few_examples, max_examples=10)
@given(
    seq_lens=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    padding_count=st.integers(0, 1),
    head_counts=st.sampled_from([(2, 2), (4, 2), (7, 1), (16, 1)]),
    head_dims=head_dims,
    flags=rotary_flags,
    window=st.sampled_from([0, 0, 1, 100]),
    soft_cap=st.sampled_from([0.0, 1.5]),
    block_size=st.sampled_from([16, 48, 64]),
)
def test_decode_attention_matches_its_reference(
    dtype, seq_lens, padding_count, head_counts, head_dims, flags, window, soft_cap, block_size
):
    step = DecodeStep(
        dtype, seq_lens + [0] * padding_count, head_counts, head_dims, flags, block_size
    )
    step.check_outputs(window=window, soft_cap=soft_cap)


@pytest.mark.parametrize(
    "seq_lens",
    [[1], [2], [64], [65], [66], [129], [2500], [1500, 3, 1, 700], [*range(60, 76)]],
    ids=str,
)
def test_decode_matches_at_tile_edges_and_on_long_or_uneven_batches(seq_lens):
    DecodeStep(torch.float16, seq_lens, head_counts=(3, 1)).check_outputs()


@pytest.mark.parametrize("variant", ["norms over all heads", "strided heads"])
def test_both_rotary_kernels_take_float32_tables_and_other_head_layouts(variant):
    step = DecodeStep(torch.float16, [33, 0, 70], (15, 3), (72, 24))
    query, key, value, cos, sin, *_ = step.inputs
    if variant == "strided heads":
        heads = (x.repeat(1, 1, count)[..., :72] for x, count in ((query, 2), (key, 3), (value, 4)))
        step.inputs = step.inputs._replace(**dict(zip(step.inputs._fields, heads, strict=False)))
    else:
        weights = [create_random(torch.float16, x[0].numel()) for x in (query, key)]
        step.inputs = step.inputs._replace(query_weight=weights[0], key_weight=weights[1])
    step.check_outputs()
    step.inputs = step.inputs._replace(cos=cos.float(), sin=sin.float())
    step.check_outputs()
    caches = [create_random(torch.float16, 1, 3, 4, 144).zero_() for _ in range(2)]
    actual, expected = (
        run(step.inputs, step.options, PagedCache(cache, torch.arange(3, device=DEVICE)))
        for run, cache in zip((rotary.rope_kv_write, fused.rope_kv_write), caches, strict=True)
    )
    assert_close((*actual, caches[0]), (*expected, caches[1]))


@settings(few_examples, max_examples=3)
@given(
    num_requests=st.integers(17, 40 if INTERPRETED else MAX_TOKENS),
    window=st.sampled_from([0, 100]),
    data=st.data(),
)
def test_any_offered_tiling_matches_on_a_large_batch(num_requests, window, data):
    torch.manual_seed(num_requests)
    seq_lens = torch.randint(70, (num_requests,))
    seq_lens[torch.randperm(num_requests)[:2]] = torch.tensor([1500, 700])
    step = DecodeStep(torch.float16, seq_lens.tolist(), head_counts=(2, 1))
    tiling = data.draw(
        st.sampled_from(attention.list_tilings(step.inputs, step.options, Softmax(1, 0, 0)))
    )
    step.check_outputs(tuple(tiling), window=window)


@pytest.mark.parametrize("window", [0, 700])
def test_each_start_tiling_matches_on_a_small_batch(window):
    # The edges of a wide tile, padding, a loop, and a block that another request fills.
    step = DecodeStep(torch.float16, [257, 258, 0, 5000, 272, 273], head_counts=(2, 1))
    step.block_table[5, :17] = step.block_table[4, :17]
    tilings = attention.list_start_tilings(step.inputs, step.options, Softmax(1, 0, 0))
    assert tilings
    for tiling in tilings:
        step.check_outputs(tuple(tiling), window=window)


@pytest.mark.slow if INTERPRETED else lambda test: test
def test_the_last_of_the_most_requests_is_split():
    DecodeStep(torch.float16, [2] * (MAX_TOKENS - 1) + [20000], head_counts=(1, 1)).check_outputs()


@pytest.mark.parametrize("head_counts", [(6, 2), (16, 1)], ids=str)
def test_sinks_add_to_the_denominator_once_whatever_the_splits(head_counts):
    step = DecodeStep(torch.float16, [700, 1, 0, 9], head_counts)
    sinks = torch.linspace(-3, 9, head_counts[0], dtype=torch.float16, device=DEVICE)
    sinks[1] = -torch.inf  # vLLM's value for a padding head.
    assert not torch.allclose(step.check_outputs(sinks=sinks), step.check_outputs(), atol=0.1)


@pytest.mark.parametrize("head_size", [80, 512])
def test_a_sharing_layer_reads_the_normalised_values_of_the_same_step(head_size):
    step = DecodeStep(torch.float16, [33, 32, 0, 150], (8, 1), (head_size, head_size), (True,))
    step.block_table[0, :2] = step.block_table[1, :2]
    step.options = step.options._replace(normalizes_value=True)
    step.check_outputs(window=100)
    _, step.cache = step.run_attention(fused.ROPE_ATTENTION.reference)
    step.options = step.options._replace(normalizes_value=False, shares_cache=True)
    for operand in step.inputs.key, step.inputs.value:
        operand.fill_(torch.nan)
    step.check_outputs(window=100)


def test_too_many_requests_are_rejected():
    with pytest.raises(ValueError, match="num_requests=257"):
        DecodeStep(torch.float16, [1] * (MAX_TOKENS + 1)).run_attention(attention.rope_attention)


def test_a_long_request_among_short_ones_is_split(monkeypatch):
    """Each program that does not hold a whole request leaves a partial result."""
    launch, partials = attention.decode_kernel, []

    def record_partials(grid, count, records, *rest, **options):
        partials.append(records[-1][1].fill_(torch.nan))
        launch(grid, count, records, *rest, **options)

    monkeypatch.setattr(attention, "decode_kernel", record_partials)
    DecodeStep(torch.float16, [5] * 7 + [2500], head_counts=(1, 1)).check_outputs()
    assert partials[0][:, 0, 0].isfinite().sum() >= 8


@pytest.mark.parametrize("shared_len", [16, 272])
@pytest.mark.parametrize("reader_first", [True, False])
def test_a_request_reads_a_block_that_another_fills_in_the_same_step(shared_len, reader_first):
    seq_lens = [shared_len + 1, shared_len] if reader_first else [shared_len, shared_len + 1]
    step = DecodeStep(torch.float16, seq_lens, flags=(True, False, True))
    writer, reader = step.block_table.flip(0) if reader_first else step.block_table
    step.block_table[seq_lens.index(shared_len + 1)] = torch.cat(
        (writer[: shared_len // 16], reader[-1:])
    )
    step.check_outputs()


def test_a_request_reads_blocks_that_several_others_fill_in_the_same_step():
    step = DecodeStep(torch.float16, [32, *[3] * 16, 33, 16], head_counts=(2, 1))
    step.block_table[0, 0] = step.block_table[-1, 0]
    step.block_table[-2, :2] = step.block_table[0, :2]
    step.check_outputs()


def test_a_launch_leaves_no_state_for_the_next():
    steps = DecodeStep(torch.float16, [600, 300]), DecodeStep(torch.float16, [400])
    first = [step.check_outputs() for step in steps]
    for step, expected in zip(steps, first, strict=True):
        assert torch.equal(step.run_attention(attention.rope_attention)[0], expected)


def test_nan_in_a_padding_row_does_not_reach_other_rows():
    step = DecodeStep(torch.float16, [300, 0], flags=(True, False, False))
    for operand in step.inputs[:5]:
        operand[1] = torch.nan
    step.check_outputs()

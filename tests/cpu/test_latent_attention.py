"""The CPU's MLA kernels against their references, on every instruction set."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.graphs import assert_tensors_close
from tests.support.latent_operands import (
    DTYPES,
    WRITE_SHAPES,
    assert_write_matches_reference,
    create_write_arguments,
)
from vllm_plugin.devices.cpu.latent_attention import latent_attention, latent_rope_kv_write
from vllm_plugin.ops import fused
from vllm_plugin.ops.attention import build_block_table
from vllm_plugin.ops.check_spec import CheckRequest
from vllm_plugin.ops.latent_attention import LatentCache, split_latent_cache

pytestmark = pytest.mark.usefixtures("each_isa")
BLOCK_SIZE = 8
# The head count, unrotated head size, value size, latent size and rotary size.
SHAPES = st.tuples(
    st.sampled_from([1, 5, 20, 37]),
    st.integers(1, 13),
    st.integers(1, 19),
    st.sampled_from([7, 40, 129]),
    st.sampled_from([2, 16]),
)
REQUESTS = st.builds(
    lambda context, query_len: CheckRequest(context + query_len, query_len),
    st.integers(0, 60),
    st.sampled_from([1, 2, 19]),
)
BATCHES = st.lists(REQUESTS | st.just(CheckRequest(0)), min_size=1, max_size=3)


def create_attention_arguments(shape, batch, dtype):
    """Return the arguments before `output`. Entries of the cache that no request owns are NaN."""
    num_heads, key_size, value_size, latent_dim, rotary_dim = shape
    torch.manual_seed(0)
    table = build_block_table(batch, BLOCK_SIZE)
    cache = torch.full((int(table.max()) + 1, BLOCK_SIZE, latent_dim + rotary_dim), torch.nan)
    for block_ids, request in zip(table, batch, strict=True):
        positions = torch.arange(request.seq_len)
        entries = block_ids[positions // BLOCK_SIZE], positions % BLOCK_SIZE
        cache[entries] = torch.randn(request.seq_len, cache.shape[2])
    starts = torch.tensor([0, *(request.query_len for request in batch)]).cumsum(0).int()
    # The last row belongs to no request.
    query = torch.randn(starts[-1] + 1, num_heads, key_size + rotary_dim)
    weight = torch.randn(num_heads * (key_size + value_size), latent_dim) / latent_dim**0.5
    seq_lens = torch.tensor([request.seq_len for request in batch], dtype=torch.int32)
    tensors = query.to(dtype), cache.to(dtype), weight.to(dtype), table, starts, seq_lens
    return *tensors, query.shape[2] ** -0.5


def run_attention(function, arguments, value_size):
    """Return what `function` writes to an output of NaN."""
    output = arguments[0].new_full((*arguments[0].shape[:2], value_size), torch.nan)
    function(*arguments, output)
    return output


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SHAPES, BATCHES, DTYPES)
@example((16, 128, 128, 512, 64), [CheckRequest(600), CheckRequest(20, 20)], torch.bfloat16)
def test_attention_matches_attention_over_expanded_keys(shape, batch, dtype):
    arguments = create_attention_arguments(shape, batch, dtype)
    actual = run_attention(latent_attention, arguments, shape[2])
    expected = run_attention(fused.LATENT_ATTENTION.reference, arguments, shape[2])
    assert_tensors_close([actual], [expected])


def test_a_later_nan_does_not_reach_earlier_tokens():
    """The prefix cache shares the blocks of the earlier tokens with other requests."""
    arguments = create_attention_arguments((4, 8, 8, 40, 16), [CheckRequest(30, 30)], torch.float32)
    expected = run_attention(latent_attention, arguments, 8)
    _, cache, _, table, *_ = arguments
    cache[table[0, 2], 3] = torch.nan
    actual = run_attention(latent_attention, arguments, 8)
    assert actual[:19].equal(expected[:19]) and actual[19:30].isnan().all()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(WRITE_SHAPES, DTYPES, st.booleans())
def test_the_write_matches_its_reference(shape, dtype, has_cache):
    assert_write_matches_reference(latent_rope_kv_write, shape, dtype, has_cache)


def test_an_index_out_of_range_is_named():
    inputs, cache, slots = create_write_arguments((3, 2, 6, 8, 4), torch.float32)
    with pytest.raises(IndexError, match="slot_mapping"):
        latent_rope_kv_write(inputs, 1e-5, LatentCache(*split_latent_cache(cache, 8), slots + 12))
    with pytest.raises(IndexError, match="positions"):
        latent_rope_kv_write(inputs._replace(positions=inputs.positions + 20), 1e-5, LatentCache())
    arguments = create_attention_arguments((2, 4, 4, 8, 4), [CheckRequest(9)], torch.float32)
    arguments[3][0, 1] = 99
    with pytest.raises(IndexError, match="block_table"):
        run_attention(latent_attention, arguments, 4)

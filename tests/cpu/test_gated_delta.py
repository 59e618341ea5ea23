"""The CPU's Gated DeltaNet and attention gate kernels, on every instruction set."""

from itertools import accumulate

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.delta_operands import (
    DeltaLayer,
    assert_same_results,
    create_delta_operands,
    delta_layers,
)
from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.cpu import gated_kernels
from vllm_plugin.ops import fused

pytestmark = pytest.mark.usefixtures("each_isa")
SMALL_LAYER = DeltaLayer(2, 2, 8, 8)
# The context length, the query length, and whether the row is padding.
requests = st.tuples(st.integers(0, 2), st.integers(0, 5) | st.just(35), st.booleans())


def create_batch(layer, rows):
    """Return the arguments for `rows` of `requests`, with two more tokens than they have."""
    starts = list(accumulate((length for _, length, _ in rows), initial=0))
    blocks = [0 if row[2] else len(rows) - index for index, row in enumerate(rows)]
    stale_blocks = [block for block, row in zip(blocks, rows, strict=True) if not row[0]]
    seq_lens = [context + length for context, length, _ in rows]
    operands = create_delta_operands(layer, starts[-1] + 2, blocks, stale_blocks)
    return *operands, torch.tensor(starts).int(), torch.tensor(seq_lens).int()


@settings(max_examples=20)
@given(layer=delta_layers, rows=st.lists(requests, min_size=1, max_size=4))
@example(DeltaLayer(2, 3, interleaved=True), [(7, 1, False), (0, 1, False), (3, 66, False)])
def test_any_batch_matches_the_reference(layer, rows):
    actual, expected = create_batch(layer, rows), create_batch(layer, rows)
    gated_kernels.gated_delta(*actual)
    fused.GATED_DELTA.reference(*expected)
    assert_same_results(actual, expected)


@pytest.mark.parametrize("block", [-1, 3])
def test_a_state_index_outside_the_cache_is_an_error(block):
    arguments = create_batch(SMALL_LAYER, [(1, 1, False)])
    arguments[3].state_indices[0] = block
    with pytest.raises(IndexError):
        gated_kernels.gated_delta(*arguments)


def test_a_query_past_the_last_token_is_an_error():
    arguments = create_batch(SMALL_LAYER, [(1, 1, False)])
    arguments[5][1] = 4
    with pytest.raises(ValueError, match="query_start_loc"):
        gated_kernels.gated_delta(*arguments)


@settings(max_examples=10)
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 70)),
)
def test_sigmoid_mul_reads_strided_gates(dtype, shape):
    x, gate = (30 * torch.randn(*shape[:2], 2 * shape[2])).to(dtype).chunk(2, -1)
    expected = fused.SIGMOID_MUL.reference(x, gate)
    assert_matches_reference(gated_kernels.sigmoid_mul(x.contiguous(), gate), expected)

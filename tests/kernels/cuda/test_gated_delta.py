"""The Gated DeltaNet decode kernel and the gates of heads, against their references."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.operands import DEVICE, INTERPRETED
from tests.support.delta_operands import (
    DeltaLayer,
    assert_same_results,
    create_delta_operands,
    delta_layers,
)
from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.cuda.kernels import gated_delta, launch
from vllm_plugin.ops import fused


def check_decode_steps(layer, blocks, num_steps):
    """Compare the kernel with the reference after `num_steps` on the same inputs."""
    expected = create_delta_operands(layer, len(blocks), blocks)
    actual = create_delta_operands(layer, len(blocks), blocks, device=DEVICE)
    # Without full graphs, vLLM's indices are a column of the block table.
    indices = actual[3].state_indices[:, None].repeat(1, 3)[:, 0]
    for _ in range(num_steps):
        fused.GATED_DELTA_DECODE.reference(*expected)
        states = actual[3]._replace(state_indices=indices)
        gated_delta.gated_delta_decode(*actual[:3], states, actual[4])
    # A state of 16 bits carries its rounding into the next step.
    assert_same_results(actual, expected, rtol=2 * torch.finfo(layer.state_dtype).eps)
    assert not launch.get_counters(indices.device).any()


@settings(max_examples=6)
@given(layer=delta_layers)
@example(DeltaLayer(2, 3, 24, 20, num_taps=3, interleaved=True))
@example(DeltaLayer(1, 1))
def test_decode_matches_the_reference_and_skips_padding(layer):
    check_decode_steps(layer, [3, 0, 1], num_steps=2)


@pytest.mark.skipif(INTERPRETED, reason="only a GPU runs programs concurrently")
@pytest.mark.parametrize("num_requests", [1, gated_delta.MAX_REQUESTS])
@pytest.mark.parametrize(
    "layer",
    [DeltaLayer(), DeltaLayer(group_size=3), DeltaLayer(group_size=2, interleaved=True)],
    ids=["Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3-Next"],
)
def test_programs_of_one_key_head_do_not_race(layer, num_requests):
    check_decode_steps(layer, list(range(num_requests, 0, -1)), num_steps=4)


@settings(max_examples=6)
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(2, 70) | st.just(256)),
)
def test_gates_read_strided_heads(dtype, shape):
    x, gate = (3 * torch.randn(*shape[:2], 2 * shape[2], device=DEVICE)).to(dtype).chunk(2, -1)
    x, weight = x.clone(memory_format=torch.contiguous_format), gate[0, 0].clone()
    expected = fused.SIGMOID_MUL.reference(x, gate)
    assert_matches_reference(gated_delta.sigmoid_mul(x, gate), expected)
    fused.GATED_NORM.reference(expected := x.clone(), gate, weight, 0.5)
    gated_delta.gated_norm(x, gate, weight, 0.5)
    assert_matches_reference(x, expected)

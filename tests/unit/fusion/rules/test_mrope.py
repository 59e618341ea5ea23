"""The rule for M-RoPE's cosines and sines, on vLLM's own layer."""

import operator

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from tests.integration.fusion.test_near_misses import build_reference_kernels
from tests.support.graphs import fuse_trace, trace_function
from tests.support.marks import cpu_only
from vllm_plugin.ops import fused

pytestmark = cpu_only
RULE, HEAD_SIZE, NUM_LAYERS = "mrope_cos_sin", 48, 2
POSITIONS = torch.randint(40, (3, 12), generator=torch.Generator().manual_seed(0))


def fuse_layers(config, positions, sections, is_interleaved, rotary_dim=HEAD_SIZE, eq=operator.eq):
    """Return the result of the rule on `NUM_LAYERS` rotations, which it must not change.

    The trace's comparisons call `eq`, which is a function or the name of a method.
    """
    with set_current_vllm_config(config):
        options = {"mrope_section": sections, "mrope_interleaved": is_interleaved}
        rope = MRotaryEmbedding(HEAD_SIZE, rotary_dim, 10, 100.0, True, torch.float32, **options)

    def run_layers(positions, query, key):
        for _ in range(NUM_LAYERS):
            query, key = rope.forward_native(positions, query, key)
        return query, key

    args = positions, *torch.randn(2, positions.shape[1], 2 * HEAD_SIZE).clone().unbind()
    options = {"only": [RULE], "kernels": build_reference_kernels()}
    traced, inputs = trace_function(run_layers, args, {0: 1, 1: 0, 2: 0})
    for node in traced.graph.find_nodes(op="call_function", target=operator.eq):
        node.op, node.target = "call_function" if callable(eq) else "call_method", eq
    result = fuse_trace(traced, inputs, **options)
    torch.testing.assert_close(result.run(), result.run_unfused(), rtol=0, atol=0)
    return result


@pytest.mark.parametrize(
    ("sections", "is_interleaved", "rotary_dim"),
    [([10, 7, 7], True, 48), ([6, 6, 4], True, 32), ([4, 12, 8], False, 48)],
)
def test_all_layers_share_one_call(configure, sections, is_interleaved, rotary_dim):
    # As in vLLM's buffer, the rows of the positions are further apart than their length.
    result = fuse_layers(configure(), POSITIONS[:, :5], sections, is_interleaved, rotary_dim)
    assert result.matches == {RULE: NUM_LAYERS}
    graph = result.module.graph
    assert len(graph.find_nodes(op="call_function", target=fused.MROPE_COS_SIN.target)) == 1
    assert not graph.find_nodes(op="call_function", target=torch.where)


@pytest.mark.parametrize(
    ("positions", "reason"),
    [
        (POSITIONS[:, ::2], "layout"),
        (POSITIONS.int(), "dtype"),
        (POSITIONS.repeat(2, 1), "three axes"),
    ],
    ids=["strided", "int32", "six axes"],
)
def test_unsupported_positions_are_declined(configure, positions, reason):
    result = fuse_layers(configure(), positions, [10, 7, 7], True)
    assert not result.matches and reason in result.declined[RULE]


def test_the_comparison_that_torch_2_11_traces_matches(configure):
    result = fuse_layers(configure(), POSITIONS, [10, 7, 7], True, eq="__eq__")
    assert result.matches == {RULE: NUM_LAYERS}

"""Operands of the Gated DeltaNet ops, and the comparison of their results."""

import math
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.ops.gated_delta import DeltaStates, DeltaWeights


class DeltaLayer(NamedTuple):
    """The shape and the dtypes of one layer. The defaults are those of Qwen3.5-0.8B."""

    num_key_heads: int = 16
    group_size: int = 1
    key_size: int = 128
    value_size: int = 128
    num_taps: int = 4
    interleaved: bool = False
    dtype: torch.dtype = torch.bfloat16
    conv_dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32


_dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
_sizes = st.integers(2, 40) | st.sampled_from([64, 128])
_counts = st.integers(1, 3)
delta_layers = st.builds(
    DeltaLayer, _counts, _counts, _sizes, _sizes, st.integers(2, 5), st.booleans(), *[_dtypes] * 3
)


def create_delta_operands(layer, num_tokens, blocks, stale_blocks=(), device="cpu"):
    """Return seeded `qkvz`, `ba`, weights, states and output, with the strides of an engine's.

    Args:
        blocks: The state index of each request.
        stale_blocks: Those of `blocks` that hold NaN, as all unused blocks do.
    """
    generator = torch.Generator().manual_seed(0)

    def create_random(*shape, dtype=layer.dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def create_cache(dtype, *shape):
        pages = create_random(max(blocks) + 2, math.prod(shape) + 16, dtype=dtype)
        pages[sorted(set(range(len(pages))) - (set(blocks) - {0, *stale_blocks}))] = math.nan
        return pages[:, 16:].unflatten(1, shape)

    num_heads = layer.num_key_heads * layer.group_size
    value_width = num_heads * layer.value_size
    num_channels = 2 * layer.num_key_heads * layer.key_size + value_width
    product = create_random(num_tokens, num_channels + value_width + 2 * num_heads)
    weights = DeltaWeights(
        create_random(num_channels, layer.num_taps),
        create_random(num_heads, dtype=torch.float32) - 2,
        create_random(num_heads),
        create_random(layer.value_size),
        1e-3,
        layer.interleaved,
    )
    states = DeltaStates(
        create_cache(layer.conv_dtype, layer.num_taps - 1, num_channels),
        create_cache(layer.state_dtype, num_heads, layer.value_size, layer.key_size),
        torch.tensor(blocks, dtype=torch.int32, device=device),
    )
    output = product.new_full((num_tokens, num_heads, layer.value_size), math.nan)
    return *product.tensor_split([-2 * num_heads], 1), weights, states, output


def assert_same_results(actual, expected, rtol=0):
    """Compare the outputs and the states of two results of `create_delta_operands`."""
    assert_matches_reference(actual[4].cpu(), expected[4], rtol)
    for cache, expected_cache in zip(actual[3][:2], expected[3][:2], strict=True):
        assert cache.isnan().cpu().equal(expected_cache.isnan())
        assert_matches_reference(cache.cpu().nan_to_num(), expected_cache.nan_to_num(), rtol)

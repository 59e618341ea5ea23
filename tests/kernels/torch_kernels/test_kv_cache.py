"""KV cache block zeroing against vLLM's Triton kernel."""

from tests.kernels.torch_kernels.harness import CPU, compare_with_triton

# isort: split
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup, KVBlockZeroer, copy_kv_cache_blocks_inplace

from vllm_plugin.worker.torch_kernels import attach_kv_caches

NUM_LAYERS, NUM_BLOCKS, NUM_KV_HEADS, BLOCK_SIZE, HEAD_SIZE = 2, 5, 2, 4, 8


def make_zeroer(caches, kernel_block_size=BLOCK_SIZE):
    """Return vLLM's `KVBlockZeroer` for one layer per tensor in `caches`."""
    layers = {f"layer.{i}": SimpleNamespace(kv_cache=cache) for i, cache in enumerate(caches)}
    spec = AttentionSpec(
        block_size=BLOCK_SIZE, num_kv_heads=NUM_KV_HEADS, head_size=HEAD_SIZE, dtype=caches[0].dtype
    )
    group = AttentionGroup(AttentionBackend, list(layers), spec, kv_cache_group_id=0)
    return KVBlockZeroer(CPU, [group], [kernel_block_size], layers, NUM_BLOCKS)


@pytest.mark.parametrize("memory_order", ["LBH", "BLH", "LHB"])
@pytest.mark.parametrize("num_splits", [1, 2])
@compare_with_triton("_zero_kv_blocks_kernel", num_seeds=1)
def test_blocks_are_zeroed_in_every_layout(memory_order, num_splits):
    sizes = {"L": NUM_LAYERS, "B": NUM_BLOCKS * num_splits, "H": NUM_KV_HEADS}
    page = (BLOCK_SIZE // num_splits, 2 * HEAD_SIZE)
    memory = torch.randn(*(sizes[axis] for axis in memory_order), *page).bfloat16()
    caches = memory.permute(*(memory_order.index(axis) for axis in "LBH"), 3, 4).unbind()
    zeroer = make_zeroer(caches, BLOCK_SIZE // num_splits)
    attach_kv_caches(zeroer, caches)
    zeroer.zero_block_ids([NUM_BLOCKS - 1, 1])
    return (memory,)


def test_attaching_the_wrong_caches_fails():
    cache = torch.ones(NUM_BLOCKS, NUM_KV_HEADS, BLOCK_SIZE, 2 * HEAD_SIZE)
    with pytest.raises(ValueError, match=f"{cache.data_ptr():#x}"):
        attach_kv_caches(make_zeroer([cache]), [cache.clone()])


def test_vllm_copies_blocks_without_a_kernel():
    cache = torch.randn(NUM_BLOCKS, NUM_KV_HEADS, BLOCK_SIZE, 2 * HEAD_SIZE)
    expected = cache[[0, 1, 2, 1, 4]]
    copy_kv_cache_blocks_inplace([cache], NUM_BLOCKS, [(1, 3)])
    assert torch.equal(cache, expected)

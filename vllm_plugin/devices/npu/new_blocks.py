"""Zero the KV cache blocks that the scheduler has just allocated to a request.

The attention operator reads whole blocks, and its mask does not cancel a NaN or an infinity that
a block's previous request left beyond the current request's length.

vLLM's own zeroing covers only Mamba and mixed-precision caches, and a platform cannot enable it.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.devices.npu import kernels
from vllm_plugin.devices.npu.attention import BLOCK_SIZE
from vllm_plugin.devices.npu.latent_attention import NpuLatentAttention

# Bounds the tensor of zeros: 8 MiB for keys of 1024 elements.
MAX_BLOCKS_PER_WRITE = 32


def get_new_block_ids(
    scheduled: SchedulerOutput, groups: Sequence[KVCacheGroup]
) -> dict[int, set[int]]:
    """Return, by index in `groups`, the ids of the step's attention blocks that hold no token yet.

    The ids count blocks of `BLOCK_SIZE` tokens, of which a group's block may have several.
    A request that resumes after preemption is among `scheduled_new_reqs`.
    """
    block_ids = defaultdict(set)
    for request in scheduled.scheduled_new_reqs:
        for group_index, group_ids in enumerate(request.block_ids):
            computed_block_count = cdiv(request.num_computed_tokens, groups[group_index].block_size)
            block_ids[group_index].update(group_ids[computed_block_count:])
    for ids_by_group in filter(None, scheduled.scheduled_cached_reqs.new_block_ids):
        for group_index, group_ids in enumerate(ids_by_group):
            block_ids[group_index].update(group_ids)
    return {
        index: {ratio * block_id + part for block_id in ids for part in range(ratio)}
        for index, ids in block_ids.items()
        if not is_mamba_group(groups[index]) and (ratio := groups[index].block_size // BLOCK_SIZE)
    }


def list_unloaded_slots(scheduled: SchedulerOutput, group_index: int) -> list[int]:
    """Return the slots after each new request's computed tokens, up to the end of their block.

    A KV connector may fill only the start of a block, which `get_new_block_ids` then omits.
    """
    slots: list[int] = []
    for request in scheduled.scheduled_new_reqs:
        block_index, offset = divmod(request.num_computed_tokens, BLOCK_SIZE)
        if offset:
            start = request.block_ids[group_index][block_index] * BLOCK_SIZE
            slots += range(start + offset, start + BLOCK_SIZE)
    return slots


def zero_new_slots(runner: GPUModelRunner, scheduled: SchedulerOutput) -> None:
    """Zero the slots that `scheduled` allocates, except those that a KV connector loads."""
    groups = runner.kv_cache_config.kv_cache_groups
    layers = runner.compilation_config.static_forward_context
    for index, block_ids in get_new_block_ids(scheduled, groups).items():
        if not groups[index].layer_names:  # They are in other pipeline stages.
            continue
        starts = np.array(sorted(block_ids), np.int64) * BLOCK_SIZE
        slots = (starts[:, None] + np.arange(BLOCK_SIZE)).ravel()
        if runner.vllm_config.kv_transfer_config:
            slots = np.append(slots, np.array(list_unloaded_slots(scheduled, index), np.int64))
        zero_slots([layers[name] for name in groups[index].layer_names], slots)


@torch.inference_mode()
def zero_slots(layers: Sequence[Attention], all_slots: np.ndarray) -> None:
    """Zero `all_slots` in the cache of each attention layer of `layers`, without a host sync.

    It uses the KV write, which is documented to touch only the slots that it is given.
    """
    chunk_size = MAX_BLOCKS_PER_WRITE * BLOCK_SIZE
    for start in range(0, len(all_slots) if layers else 0, chunk_size):
        width = max(layer.kv_cache.shape[-1] for layer in layers)
        slots = all_slots[start : start + chunk_size]
        slot_mapping = async_tensor_h2d(slots, device=layers[0].kv_cache.device)
        zeros = layers[0].kv_cache.new_zeros(slots.size * width)
        for layer in layers:
            entries = zeros[: slots.size * layer.kv_cache.shape[-1]]
            entries = entries.view(slots.size, layer.num_kv_heads, layer.head_size)
            if isinstance(impl := layer.impl, NpuLatentAttention):
                latent, key = entries.tensor_split([impl.latent_dim], dim=-1)
                impl.write_cache(latent, key, layer.kv_cache, slot_mapping)
            else:
                kernels.kv_write(entries, entries, layer.kv_cache, slot_mapping)

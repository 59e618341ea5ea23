"""The NPU's memory requirements and limits that vLLM's profile run does not measure."""

from collections.abc import Sequence

import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_planning import (
    get_kv_cache_config_builder,
    get_kv_cache_groups_from_builder,
)
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.devices.npu.attention import BLOCK_SIZE, NpuAttention, NpuMetadata, SeqLengths

MAX_CACHE_ELEMENTS = 2**31 - 1


def get_attention_workspace_bytes(runner: GPUModelRunner, layers: Sequence[NpuAttention]) -> int:
    """Return the largest attention workspace of `layers`, in bytes.

    The profile run skips attention. The longest prefill is assumed to need the most.
    """
    num_tokens = min(runner.max_num_tokens, runner.max_model_len)
    num_blocks = cdiv(num_tokens, BLOCK_SIZE)
    table = torch.zeros(1, num_blocks, dtype=torch.int32, device=runner.device)
    metadata = NpuMetadata(table, SeqLengths([num_tokens], [num_tokens]))

    def get_layer_bytes(layer: NpuAttention) -> int:
        query = table.new_empty(num_tokens, layer.num_heads, layer.head_size, dtype=runner.dtype)
        kv_cache = query.new_empty(2, num_blocks, BLOCK_SIZE, layer.num_kv_heads * layer.head_size)
        return layer.get_workspace_bytes(query, kv_cache.transpose(0, 1), metadata)

    return max(map(get_layer_bytes, layers), default=0)


def get_max_kv_cache_bytes(runner: GPUModelRunner, layers: Sequence[NpuAttention]) -> int:
    """Return the size in bytes of the largest KV cache that attention can index.

    The operator indexes a layer's keys with 32 bits, which a model with few layers exceeds on a
    device with much memory.
    """
    config = runner.vllm_config
    builder = get_kv_cache_config_builder(config)
    groups = get_kv_cache_groups_from_builder(builder, config, runner.get_kv_cache_layer_configs())
    max_key_width = max(layer.num_kv_heads * layer.head_size for layer in layers)
    block_size = max(group.block_size for group in groups if not is_mamba_group(group))
    num_blocks = MAX_CACHE_ELEMENTS // (max_key_width * block_size)
    cache_config = builder.get_kv_cache_config_from_groups(config, groups, num_blocks)
    return cache_config.kv_cache_tensors[0].size  # The size of the allocation that all share.

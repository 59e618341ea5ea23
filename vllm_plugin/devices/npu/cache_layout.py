"""The KV cache of a model whose layers have pages of different shapes, such as a hybrid model.

The NPU's operators take no strides, so a layer's keys must be contiguous over all blocks, and so
must its values. vLLM provides that layout only if all pages have one shape. Otherwise it makes each
page contiguous, and this module rearranges the views: the first halves of all pages, then the
second halves. Layers that share memory agree on which bytes belong to a block, as before.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.devices.npu.attention import BLOCK_SIZE
from vllm_plugin.patches.start_errors import UnsupportedError


def set_hybrid_block_size(config: VllmConfig) -> None:
    """Choose the smallest block size at which each recurrent state fits into half of a page."""
    model, cache = config.model_config, config.cache_config
    layers = get_layers_from_vllm_config(config, MambaBase).values()
    state_bytes = max(
        math.prod(shape) * dtype.itemsize
        for layer in layers
        for shape, dtype in zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    )
    key_size = model.get_num_kv_heads(config.parallel_config) * model.get_head_size()
    key_bytes = key_size * model.dtype.itemsize
    cache.block_size = BLOCK_SIZE * cdiv(state_bytes, BLOCK_SIZE * key_bytes)
    cache.mamba_page_size_padded = 2 * cache.block_size * key_bytes
    if cache.enable_prefix_caching:
        cache.mamba_block_size = cache.block_size


def split_pages(runner: GPUModelRunner) -> None:
    """Give each layer of `runner` views in which both halves of its pages are contiguous."""
    if not runner.cache_config.get_resolved_kv_cache_layout().is_block_compact:
        return
    if transfer := runner.vllm_config.kv_transfer_config:  # It has registered vLLM's views.
        raise UnsupportedError(
            f"The KV connector {transfer.kv_connector} needs the NPU's KV cache layout, LHBNC. "
            "Unset VLLM_KV_CACHE_LAYOUT, or choose a connector that accepts that layout."
        )
    layers: Mapping[str, Any] = runner.compilation_config.static_forward_context
    caches = {}
    for group in runner.kv_cache_config.kv_cache_groups:
        for name in group.layer_names:
            split = _split_states if isinstance(layers[name], MambaBase) else _split_keys_and_values
            caches[name] = split(layers[name])
    runner.kv_caches, runner.kv_caches_by_layer = list(caches.values()), caches


def _split_keys_and_values(layer: Any) -> Tensor:
    """Bind and return an attention layer's cache, of shape `[blocks, 2, BLOCK_SIZE, width]`."""
    cache = layer.kv_cache
    if not cache.is_contiguous():
        raise UnsupportedError(
            f"The NPU's attention cannot read the padded KV cache pages of {layer.layer_name} "
            f"(shape {list(cache.shape)}, strides {list(cache.stride())})."
        )
    layer.kv_cache = cache.view(2, len(cache), *cache.shape[2:]).transpose(0, 1)
    return layer.kv_cache


def _split_states(layer: MambaBase) -> Tensor:
    """Bind a recurrent layer's two states, and return its pages as `[blocks, 2, bytes]`."""
    first = layer.kv_cache[0].flatten(1).view(torch.int8)  # It starts each page.
    num_blocks, half_bytes = len(first), first.stride(0) // 2
    halves = first.as_strided((2, num_blocks, half_bytes), (num_blocks * half_bytes, half_bytes, 1))
    layer.kv_cache = tuple(
        half.view(state.dtype)[:, : state[0].numel()].view(state.shape)
        for half, state in zip(halves, layer.kv_cache, strict=True)
    )
    return halves.transpose(0, 1)

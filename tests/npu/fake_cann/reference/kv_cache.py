"""Writing keys and values into the paged cache."""

import torch

from . import rules
from .registry import register_kernel


@register_kernel("npu_scatter_pa_kv_cache")
def scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    """Write `key` and `value` to the cache slots in `slot_mapping`."""
    rules.require_one_of(["Norm"], cache_mode=cache_mode)
    rules.require_rank(3, 3, key=key, value=value)
    rules.require_rank(4, 4, key_cache=key_cache, value_cache=value_cache)
    rules.require_dtype([*rules.FLOAT_DTYPES, torch.int8], key=key)
    rules.require_dtype([key.dtype], value=value, key_cache=key_cache, value_cache=value_cache)
    rules.require_dtype([torch.int32, torch.int64], slot_mapping=slot_mapping)
    rules.require_contiguous(key=key, value=value, slot_mapping=slot_mapping)
    rules.require_contiguous(key_cache=key_cache, value_cache=value_cache)
    blocks, block_size = key_cache.shape[:2]
    rules.require_shape([(*key.shape[:2], value.shape[2])], value=value)
    rules.require_shape([(blocks, block_size, *key.shape[1:])], key_cache=key_cache)
    rules.require_shape([(blocks, block_size, *value.shape[1:])], value_cache=value_cache)
    rules.require_shape([(len(key),)], slot_mapping=slot_mapping)
    # vllm-ascend pads with -1, but nothing promises that such a slot is skipped.
    rules.require_indices_below(blocks * block_size, slot_mapping=slot_mapping)
    rules.require_unique(slot_mapping=slot_mapping)

    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value

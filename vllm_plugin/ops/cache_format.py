"""FP8 KV caches: a layer's format, and the arithmetic with which vLLM quantises for one.

The scales are float32, and there is one in all or one for each KV head. The query heads of a KV
head share its query scale.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# By the value of `kv_cache_dtype`. vLLM allocates all of these caches as uint8.
FP8_CACHE_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class CacheFormat(NamedTuple):
    """How a layer quantises for its KV cache. The defaults mean that it does not.

    Attributes:
        cache_dtype: The FP8 dtype of the cache.
        per_head_scales: Whether each KV head has its own scales.
        quantizes_query: Whether attention takes the query in `cache_dtype` too.
    """

    cache_dtype: torch.dtype | None = None
    per_head_scales: bool = False
    quantizes_query: bool = False


def get_scales(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the query, key and value scales of vLLM's attention `layer`."""
    return layer._q_scale, layer._k_scale, layer._v_scale


def get_cache_format(layer: Any) -> CacheFormat:
    """Return the format of `layer`, or the default unless it has an FP8 cache with such scales."""
    if (dtype := FP8_CACHE_DTYPES.get(getattr(layer, "kv_cache_dtype", ""))) is None:
        return CacheFormat()
    layouts = {(scale.numel(), scale.dtype, scale.is_contiguous()) for scale in get_scales(layer)}
    for count in 1, layer.num_kv_heads:
        if layouts == {(count, torch.float32, True)}:
            return CacheFormat(dtype, count > 1, getattr(layer, "query_quant", None) is not None)
    return CacheFormat()


def _expand_scale(scale: Tensor | None, num_heads: int) -> Tensor:
    """Return the scale of each of `num_heads` query heads or KV heads, as a column."""
    assert scale is not None  # The ops' records have scales whenever they have a `cache_dtype`.
    return scale.flatten().repeat_interleave(num_heads // scale.numel())[:, None]


def _saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` in the FP8 `dtype`, with the largest finite value for any that exceeds it."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def quantize_entries(heads: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return keys or values, `[..., heads, head_size]`, as a cache of `dtype` stores them."""
    return _saturate(heads.float() / _expand_scale(scale, heads.shape[-2]), dtype)


def dequantize(heads: Tensor, scale: Tensor | None) -> Tensor:
    """Return the float32 values of the FP8 `heads`, which are `[..., heads, head_size]`."""
    return heads.float() * _expand_scale(scale, heads.shape[-2])


def quantize_query(heads: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the query `heads` in `dtype`. For these, vLLM multiplies by the reciprocal."""
    return _saturate(heads.float() * _expand_scale(scale, heads.shape[-2]).reciprocal(), dtype)

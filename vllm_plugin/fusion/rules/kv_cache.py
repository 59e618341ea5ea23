"""What the rotary rules require of a layer's KV cache, and the query that an FP8 cache takes."""

from vllm_plugin.fusion.inplace_patterns import Allocation, Written
from vllm_plugin.fusion.patterns import OneOf, Pattern, Reshaped, Var
from vllm_plugin.fusion.rewrite import Match, require
from vllm_plugin.fusion.rules import static_fp8
from vllm_plugin.ops.cache_format import CacheFormat


def _match_quantized(query: Pattern) -> Pattern:
    """Return a pattern for vLLM's `QuantFP8` of `query`, as torch ops or as its own kernel."""
    scale, values = Var("query_scale"), Var("fp8_query", Allocation())
    kernel = static_fp8.match_quantize_kernel(Var("fp8_query"), query, scale)
    return OneOf(static_fp8.match_native_quantize(query, scale), Written(values, kernel))


def match_query(rotated: Pattern) -> Pattern:
    """Return a pattern that binds "query" to attention's query: `rotated`, perhaps quantised."""
    return Var("query", Reshaped(OneOf(rotated, _match_quantized(Reshaped(rotated)))))


def check_kv_cache(m: Match) -> CacheFormat:
    """Return the format of the layer's cache. Decline unless the fused KV write supports it."""
    layer, kernels = m.get_attention(m["layer"]), m.target.kernels
    impl, cache_format = layer.impl, layer.cache_format
    require(impl in kernels.attention_impls, f"layout: {impl}'s KV cache is unsupported")
    require(layer.attn_type == "decoder", f"attn_type is {layer.attn_type}, not decoder")
    require(layer.head_size_v == layer.head_size, "layout: keys and values differ in head size")
    dtype = cache_format.cache_dtype or layer.kv_cache_torch_dtype
    supported = kernels.cache_dtypes if cache_format.cache_dtype else {m.get_spec(m["q"]).dtype}
    require(dtype in supported, f"dtype: the KV cache is {dtype}, unlike the keys")
    scale = m.check_constant(m["query_scale"])
    # The fused op reads the scale from the layer.
    is_by_layer = (scale is not None) == cache_format.quantizes_query
    require(is_by_layer, "the model, not its attention layer, decides how to quantise the query")
    return cache_format

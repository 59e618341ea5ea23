"""Rules for the ops between the QKV projection and attention: QK norm, RoPE and the KV write.

RoPE has three variants: vLLM's `rotary_embedding` op, vLLM's decomposed form, and the form in
Transformers. Each has a function that returns its pattern and one that returns its arguments.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import (
    ANY,
    Call,
    Cast,
    Copied,
    Half,
    OneOf,
    Pattern,
    Reshaped,
    Var,
    either_order,
)
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules.kv_cache import check_kv_cache, match_query
from vllm_plugin.fusion.rules.norms import match_any_weight
from vllm_plugin.fx.values import Size
from vllm_plugin.ops import ATTENTION_OP, fused
from vllm_plugin.ops.rotary import RotaryOptions

KV_WRITE_OP = "vllm::unified_kv_cache_update"
# From "q" or "k" to the pattern for that input of RoPE.
_Source = Callable[[str], Pattern]


class _RopeArgs(NamedTuple):
    """The arguments of `rope_kv_write` that depend on the RoPE variant.

    Attributes:
        positions: Each token's row in `cos` and `sin`, or None if those have one row per token.
    """

    cos: Node
    sin: Node
    positions: Node | None
    rotary_dim: int
    interleaved: bool


def _match_heads(name: str) -> Pattern:
    """Return a pattern that binds `name`. It skips a copy that only makes heads adjacent."""
    return OneOf(Copied(Var(name)), Var(name))


def _match_head_norm(name: str) -> Pattern:
    args = _match_heads(name), match_any_weight(f"{name}_weight"), Var("eps"), None
    return Reshaped(Var(f"{name}_norm", Call("vllm_ir::rms_norm", *args)))


def _match_attention(query: Pattern, key: Pattern) -> Pattern:
    """Return a pattern for a KV write and the attention call after it, which stays in the graph."""
    query, key = match_query(query), Var("key", Reshaped(key))
    value_norm = Call("vllm_ir::rms_norm", Var("v"), None, Var("value_eps"), None)
    value = Var("value", OneOf(Reshaped(value_norm), Copied(Var("strided_value")), ANY))
    layer = Var("layer")
    kv_write = Var("kv_write", Call(KV_WRITE_OP, Var("key"), Var("value"), layer))
    return Call(ATTENTION_OP, query, key, value, ANY, layer, ANY, ANY, kv_write, None, keep=True)


def _match_native_rope(source: _Source) -> Pattern:
    # vLLM converts all of a float32 cache, such as gpt-oss's, to the model's dtype in each layer.
    cache = OneOf(Var("converted_cache", Cast(Var("cos_sin_cache"))), Var("cos_sin_cache"))
    args = Var("positions"), source("q"), source("k"), Var("head_size"), cache, Var("is_neox")
    rope = Var("native_rope", Call("vllm_ir::rotary_embedding", *args))
    return _match_attention(Call("getitem", rope, 0), Call("getitem", rope, 1))


def _match_query_rope(source: _Source) -> Pattern:
    """Return a pattern for a layer that shares another's KV cache, and so has only a query."""
    args = Var("positions"), source("q"), *map(Var, ("head_size", "cos_sin_cache", "is_neox"))
    query = match_query(Call("vllm_ir::rotary_embedding_query_only", *args))
    return Call(ATTENTION_OP, query, None, None, ANY, Var("layer"), ANY, ANY, None, None, keep=True)


def _match_slice(x: Pattern, columns: Any) -> Pattern:
    return Call("getitem", x, (..., columns))


def _match_rotation(x: Pattern, interleaved: bool) -> Pattern:
    """Return a pattern for Transformers' `x * cos + rotate_half(x) * sin`."""
    cos: Pattern = Var("cos")
    sin: Pattern = Var("sin")
    rotated = Call("cat", [Call("neg", Half(1, x)), Half(0, x)], -1)
    if interleaved:
        even = _match_slice(x, OneOf(slice(0, None, 2), slice(None, None, 2)))
        pairs = Call("stack", [Call("neg", _match_slice(x, slice(1, None, 2))), even], -1)
        rotated = Call("flatten", pairs, -2)
        cos, sin = Call("repeat_interleave", cos, 2, -1), Call("repeat_interleave", sin, 2, -1)
    return either_order("add", either_order("mul", x, cos), either_order("mul", rotated, sin))


def _match_transformers_rope(source: _Source, interleaved: bool) -> Pattern:
    def match_operand(name: str) -> Pattern:
        # GPT-NeoX splits its projection into q, k and v after the transpose.
        heads_first = Var(f"{name}_heads_first", source(name))
        x = Var(f"{name}_transposed", OneOf(Call("transpose", source(name), 1, 2), heads_first))
        part = Var(f"{name}_rot", _match_slice(x, Var("rot_slice")))
        parts = [_match_rotation(part, interleaved), _match_slice(x, Var("pass_slice"))]
        rotated = OneOf(_match_rotation(x, interleaved), Call("cat", parts, -1))
        return Call("transpose", OneOf(rotated, Cast(rotated)), 1, 2)

    return _match_attention(match_operand("q"), match_operand("k"))


def _match_decomposed_rope(source: _Source) -> Pattern:
    """Return a pattern for the ops that vLLM uses if a token has several positions (M-RoPE)."""
    cos, sin = (
        Call("to", Call("unsqueeze", Var(name), -2), Var("cos_sin_dtype"), None)
        for name in ("cos", "sin")
    )

    def match_operand(name: str) -> Pattern:
        x = Var(f"{name}_heads", Reshaped(source(name)))
        part = Var(f"{name}_rot", _match_slice(x, Var("rot_slice")))
        x1, x2 = Half(0, part), Half(1, part)
        o1 = Call("sub", Call("mul", x1, cos), Call("mul", x2, sin))
        o2 = Call("add", Call("mul", x2, cos), Call("mul", x1, sin))
        return Call("cat", [Call("cat", [o1, o2], -1), _match_slice(x, Var("pass_slice"))], -1)

    return _match_attention(match_operand("q"), match_operand("k"))


def _match_any_rope(source: _Source) -> Pattern:
    neox = _match_transformers_rope(source, interleaved=False)
    interleaved = Var("interleaved", _match_transformers_rope(source, interleaved=True))
    return OneOf(_match_native_rope(source), neox, interleaved, _match_decomposed_rope(source))


def _get_native_args(m: Match, num_tokens: Size, head_size: int) -> _RopeArgs:
    cache, positions = m.get_spec(m["cos_sin_cache"]), m.get_spec(m["positions"])
    rotary_dim = m.get_width(m["cos_sin_cache"])
    require(m["head_size"] == head_size, "RoPE and attention differ in head size")
    require(len(cache.shape) == 2 and cache.is_contiguous, "layout: cos_sin_cache is not dense 2-D")
    require(rotary_dim % 2 == 0 and rotary_dim <= head_size, f"{rotary_dim=} is odd or too large")
    require(positions.shape == (num_tokens,), "positions does not have one element per token")
    require(positions.is_contiguous, "layout: positions is not contiguous")
    require(positions.dtype == torch.int64, f"dtype: positions is {positions.dtype}, not int64")
    if m["converted_cache"]:
        dtypes = {m.get_spec(m[name]).dtype for name in ("converted_cache", "q")}
        require(len(dtypes) == 1, "dtype: cos_sin_cache is converted to another than the query's")
        require(cache.dtype.is_floating_point, f"dtype: cos_sin_cache is {cache.dtype}")
    half = replace(cache, shape=(cache.shape[0], rotary_dim // 2))
    cos, sin = (
        m.insert_call(operator.getitem, (m["cos_sin_cache"], (..., columns)), half)
        for columns in (slice(None, rotary_dim // 2), slice(rotary_dim // 2, None))
    )
    return _RopeArgs(cos, sin, m["positions"], rotary_dim, not m["is_neox"])


def _get_rotary_dim(m: Match, head_size: int) -> int:
    """Return the count of rotated elements per head. Decline unless they are its prefix."""
    if m["rot_slice"] is None:
        return head_size
    dim = m.get_width(m["q_rot"] or m["k_rot"])
    is_even_in_both = m["q_rot"] is not None and m["k_rot"] is not None and dim % 2 == 0
    is_prefix = m["rot_slice"] in (slice(dim), slice(0, dim))
    is_valid = is_even_in_both and is_prefix and m["pass_slice"] == slice(dim, None)
    require(is_valid, "the rotated slice is not an even prefix of each head")
    return dim


def _get_transformers_args(m: Match, num_tokens: Size, head_size: int) -> _RopeArgs:
    for name, result in (("q_transposed", "query"), ("k_transposed", "key")):
        expected = (1, m.get_spec(m[result]).shape[1], num_tokens, head_size)
        require(m.get_spec(m[name]).shape == expected, "RoPE and attention differ in head shape")
    rotary_dim, interleaved = _get_rotary_dim(m, head_size), m["interleaved"] is not None
    cos, sin = _get_cos_sin(m, (1, 1, num_tokens, rotary_dim // 2 if interleaved else rotary_dim))
    return _RopeArgs(cos, sin, None, rotary_dim, interleaved)


def _get_decomposed_args(m: Match, num_tokens: Size, head_size: int) -> _RopeArgs:
    for name, result in (("q_heads", "query"), ("k_heads", "key")):
        expected = m.get_spec(m[result]).shape
        require(m.get_spec(m[name]).shape == expected, "RoPE and attention differ in head shape")
    require(m["cos_sin_dtype"] == m.get_spec(m["q"]).dtype, "dtype: cos_sin and query differ")
    rotary_dim = _get_rotary_dim(m, head_size)
    cos, sin = _get_cos_sin(m, (num_tokens, rotary_dim // 2))
    return _RopeArgs(cos, sin, None, rotary_dim, interleaved=False)


def _get_cos_sin(m: Match, shape: tuple[Size, ...]) -> tuple[Node, Node]:
    """Return the per-token cosines and sines, viewed as rows. Decline unless they have `shape`."""
    for name in ("cos", "sin"):
        require(m.get_spec(m[name]).shape == shape, f"{name} does not have one row per token")
        require(m.get_spec(m[name]).dtype.is_floating_point, f"dtype: {name} is not floating-point")
    require(m.get_spec(m["cos"]).dtype == m.get_spec(m["sin"]).dtype, "dtype: cos and sin differ")
    return m.rows(m["cos"]), m.rows(m["sin"])


def _get_norm_weight(m: Match, name: str, width: int) -> Node | None:
    """Return the weight of the optional norm of `name`. Decline unless it is over `width`."""
    if m["eps"] is None:
        return None
    require(isinstance(m["eps"], int | float), "the norm's eps is not a constant")
    require(m.get_width(m[f"{name}_norm"]) == width, "the norm is not over one head or all heads")
    require(m[f"{name}_weight"] is not None, "the norm has no weight")
    return m.parameter(m[f"{name}_weight"], width)


def _get_heads(m: Match, name: str, shape: tuple[Size, ...]) -> Node:
    """Return the tensor `name` viewed as `shape`, which is `[tokens, heads, head_size]`."""
    node, spec = m[name], m.get_spec(m[name])
    if m[f"{name}_heads_first"]:
        require(spec.shape == m.get_spec(m[f"{name}_transposed"]).shape, "layout: heads are split")
        sizes, strides = ((x[0], x[2], x[1], x[3]) for x in (spec.shape, spec.stride))
        spec = replace(spec, shape=sizes, stride=strides)
        node = m.insert_call(torch.transpose, (node, 1, 2), spec)
    strides = spec.stride[-3:]
    is_static = all(isinstance(stride, int) for stride in strides) and strides[-1] == 1
    if spec.shape[-3:] == shape and is_static and not spec.view_as_rows(*shape[1:]):
        return m.insert_reshape(node, replace(spec, shape=shape, stride=strides))
    return m.rows(node, *shape[1:])


def _get_normed_heads(m: Match, name: str, shape: tuple[Size, ...]) -> tuple[Node, Node | None]:
    """Return the heads of `name` before their optional norm, and the weight of that norm."""
    _, num_heads, head_size = shape
    if m["eps"] is None or m.get_width(m["q_norm"]) == head_size:
        return _get_heads(m, name, shape), _get_norm_weight(m, name, head_size)
    require(not m[f"{name}_heads_first"], "the norm is over several tokens")
    return m.rows(m[name], *shape[1:]), _get_norm_weight(m, name, num_heads * head_size)


def _fuse_rope_kv_write(m: Match) -> Replacements:
    cache_format = check_kv_cache(m)
    query_shape, kv_shape = m.get_spec(m["query"]).shape, m.get_spec(m["key"]).shape
    num_tokens, _, head_size = query_shape
    get_args = _get_decomposed_args if m["q_heads"] else _get_transformers_args
    rope = (_get_native_args if m["native_rope"] else get_args)(m, num_tokens, head_size)
    query, query_weight = _get_normed_heads(m, "q", query_shape)
    key, key_weight = _get_normed_heads(m, "k", kv_shape)
    value_name = next(name for name in ("v", "strided_value", "value") if m[name])
    if m["v"]:
        require(m["value_eps"] == m["eps"], "the norms of k and v differ in eps")
        require(m.get_width(m["v"]) == head_size, "the norm is not per head")
    if value_name != "value":
        is_private = set(m["value"].users) == {m["kv_write"], m.root}
        require(is_private, "outside user: the value is read elsewhere")
    has_offset = m["q_weight_offset"] is not None
    require(has_offset == (m["k_weight_offset"] is not None), "the norms of q and k differ in kind")
    value = _get_heads(m, value_name, kv_shape)
    query, key, kv_dependency = m.fuse(
        fused.ROPE_KV_WRITE,
        query,
        key,
        value,
        rope.cos,
        rope.sin,
        rope.positions,
        query_weight,
        key_weight,
        float(m["eps"] or 0),
        has_offset,
        rope.rotary_dim,
        rope.interleaved,
        m["v"] is not None,
        False,
        *cache_format,
        m["layer"],
    )
    replacements = {m["query"]: query, m["key"]: key, m["kv_write"]: kv_dependency}
    # The implementations in `attention_impls` read the value from the cache.
    return replacements | ({} if value_name == "value" else {m["value"]: value})


def _fuse_query_rope(m: Match) -> Replacements:
    cache_format = check_kv_cache(m)
    num_tokens, num_heads, head_size = m.get_spec(m["query"]).shape
    rope = _get_native_args(m, num_tokens, head_size)
    query, weight = m.rows(m["q"], num_heads, head_size), _get_norm_weight(m, "q", head_size)
    num_kv_heads = m.get_attention(m["layer"]).num_kv_heads
    key_spec = replace(m.get_spec(query), shape=(num_tokens, num_kv_heads, head_size))
    key = m.insert_call(operator.getitem, (query, (slice(None), slice(num_kv_heads))), key_spec)
    inputs = query, key, key, rope.cos, rope.sin, rope.positions, weight, weight
    norm = float(m["eps"] or 0), m["q_weight_offset"] is not None
    options = RotaryOptions(
        *norm, rope.rotary_dim, rope.interleaved, shares_cache=True, **cache_format._asdict()
    )
    return {m["query"]: m.fuse(fused.ROPE_KV_WRITE, *inputs, *options, m["layer"])[0]}


_QK_NORM_ROPE = _match_any_rope(_match_head_norm)
_ROPE = _match_any_rope(_match_heads)
_QUERY_ROPE = OneOf(_match_query_rope(_match_head_norm), _match_query_rope(Var))
RULES = (
    # kv_write(rope(rms_norm(q)), rope(rms_norm(k)), rms_norm(v)), where v's norm is optional and
    # per head, and the others are per head or over all heads
    Rule("qk_norm_rope_kv_write", fused.ROPE_KV_WRITE, _QK_NORM_ROPE, _fuse_rope_kv_write),
    # kv_write(rope(q), rope(k), v)
    Rule("rope_kv_write", fused.ROPE_KV_WRITE, _ROPE, _fuse_rope_kv_write),
    # rope(rms_norm(q)) in a layer that shares another's KV cache, where the norm is optional
    Rule("query_rope", fused.ROPE_KV_WRITE, _QUERY_ROPE, _fuse_query_rope),
)

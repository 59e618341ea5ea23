"""The rule for the ops between an MLA layer's projections and its attention.

RoPE has two variants: vLLM's `rotary_embedding` op, and the decomposed form of DeepSeek's YaRN.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import ANY, Bindings, Call, Half, Number, OneOf, Pattern, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fx.nodes import is_view
from vllm_plugin.ops import LATENT_ATTENTION_OP, LATENT_KV_WRITE_OP, fused

# How many nodes of the match use each view of the query. The last three are YaRN's.
_QUERY_VIEW_USERS = {"query": 3, "query_part": 1, "q_part": 3, "q_part_even": 1, "q_part_odd": 1}


class _WithUser(Pattern):
    """Match a node that has a user which matches `user`. This reaches an in-place write to it."""

    def __init__(self, user: Pattern) -> None:
        self.user = user

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of each user of `value`."""
        for user in value.users if isinstance(value, Node) else ():
            yield from self.user.match(user, bindings)


def _match_columns(x: Pattern, columns: Any) -> Pattern:
    return Call("getitem", x, (..., columns))


def _match_yarn_rotation(x: Pattern, name: str) -> Pattern:
    """Return a pattern for `x * cos + rotate_gptj(x) * sin`, with a row of the table per token."""
    rows = Var("rows", Call("getitem", Var("cos_sin"), Var("positions")))
    cos, sin = (
        Call("unsqueeze", Call("repeat_interleave", Half(which, rows), 2, -1), -2)
        for which in (0, 1)
    )
    part = Var(name, _match_columns(x, Var("rotary_slice")))
    even = Var(f"{name}_even", _match_columns(part, slice(None, None, 2)))
    odd = Var(f"{name}_odd", _match_columns(part, slice(1, None, 2)))
    swapped = Call("flatten", Call("stack", [Call("neg", odd), even], -1), -2)
    return Call("add", Call("mul", part, cos), Call("mul", swapped, sin))


def _match_attention(rotated_query: Pattern, rotated_key: Pattern) -> Pattern:
    """Return a pattern for the attention call, which stays in the graph, and all that feeds it."""
    columns = ..., Var("query_slice")
    update = Var("update", Call(operator.setitem, Var("query"), columns, rotated_query))
    norm = Call("vllm_ir::rms_norm", Var("latent"), Var("norm_weight"), Number("eps"), None)
    inputs = Var("query", _WithUser(update)), Var("normalized", norm), Var("key", rotated_key)
    write_args = Var("normalized"), Var("key"), Var("layer"), Var("cache_dtype"), ANY
    write = Var("kv_write", Call(LATENT_KV_WRITE_OP, *write_args))
    options = None, None, write, *[None] * 6
    return Call(LATENT_ATTENTION_OP, *inputs, ANY, Var("layer"), *options, keep=True)


def _has_private_storage(view: Node) -> bool:
    """Return whether a new tensor is accessed only through `view`, once that exists.

    A quantised matmul fills an empty tensor, and returns it through further views.
    """
    source = view.all_input_nodes[0]
    if any(user is not view and (user > view or user.users) for user in source.users):
        return False
    return _has_private_storage(source) if is_view(source) else source.op != "placeholder"


def _get_private_source(m: Match) -> Node:
    """Return the tensor that the query is a view of. Decline if a node outside the match reads it.

    The fused op rotates a copy, so such a node would no longer see the in-place write.
    """
    query = m["query"]
    require(is_view(query), "the query is not a view of its projection")
    source = query.all_input_nodes[0]
    views = ((m[name], count) for name, count in _QUERY_VIEW_USERS.items() if m[name] is not None)
    is_private = _has_private_storage(query) and all(len(x.users) == count for x, count in views)
    require(is_private, "mutation: the query is read or written elsewhere")
    return source


def _fuse_latent_rope_kv_write(m: Match) -> Replacements:
    impl, query = m.get_attention(m["layer"]).impl, m["query"]
    require(impl in m.target.kernels.attention_impls, f"layout: {impl}'s KV cache is unsupported")
    spec, table, positions = m.get_spec(query), m.get_spec(m["cos_sin"]), m.get_spec(m["positions"])
    is_plain_cache = getattr(torch, m["cache_dtype"], None) == spec.dtype
    require(is_plain_cache or m["cache_dtype"] == "auto", f"dtype: the cache is {m['cache_dtype']}")
    (num_tokens, *head_shape), rotary_dim = spec.shape, m.get_width(m["k"])
    require(m.get_spec(m["k"]).shape == (num_tokens, 1, rotary_dim), "the key has several heads")
    offset = m.get_width(query) - rotary_dim
    is_suffix = len(head_shape) == 2 and m["query_slice"] == slice(offset, None)
    require(is_suffix and offset % 2 == 0, "the rotated slice is not an even suffix of each head")
    is_whole = m["head_size"] == rotary_dim or m["rotary_slice"] == slice(rotary_dim)
    require(is_whole and table.shape[1:] == (rotary_dim,), "RoPE rotates only part of the key")
    require(table.is_contiguous and positions.is_contiguous, "layout: RoPE's inputs are strided")
    is_index = positions.shape == (num_tokens,) and positions.dtype == torch.int64
    require(is_index, "positions is not one int64 per token")
    require(m["norm_weight"] is not None, "the norm has no weight")
    source = _get_private_source(m)
    latent = m.rows(m["latent"])
    rows = m.rows(source, *head_shape), latent, m.rows(m["k"])
    norm_weight = m.parameter(m["norm_weight"], m.get_width(latent))
    args = *rows, norm_weight, m["cos_sin"], m["positions"], float(m["eps"]), m["layer"]
    outputs = query, m["normalized"], m["key"], m["kv_write"]
    return dict(zip(outputs, m.fuse(fused.LATENT_ROPE_KV_WRITE, *args), strict=True))


_QUERY_PART, _KEY = Var("query_part", _match_columns(Var("query"), Var("query_slice"))), Var("k")
_ROPE_ARGS = Var("positions"), _QUERY_PART, _KEY, Var("head_size"), Var("cos_sin"), False
_ROPE = Var("rope", Call("vllm_ir::rotary_embedding", *_ROPE_ARGS))
_PATTERN = OneOf(
    _match_attention(Call("getitem", _ROPE, 0), Call("getitem", _ROPE, 1)),
    _match_attention(
        _match_yarn_rotation(_QUERY_PART, "q_part"), _match_yarn_rotation(_KEY, "k_part")
    ),
)
RULES = (
    # q[..., n:], k = rope(q[..., n:], k), then mla_kv_write(rms_norm(latent), k)
    Rule("latent_rope_kv_write", fused.LATENT_ROPE_KV_WRITE, _PATTERN, _fuse_latent_rope_kv_write),
)

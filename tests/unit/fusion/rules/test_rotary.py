"""The RoPE and KV write rules, with vLLM's attention layer."""

import re

import pytest
import torch

from tests.support.attention_layer import (
    HEAD_SIZE,
    NUM_HEADS,
    NUM_KV_HEADS,
    QKV_SIZES,
    AttentionLayer,
)
from tests.support.marks import cpu_only
from vllm_plugin.fx.values import get_value
from vllm_plugin.ops.fused import ROPE_KV_WRITE
from vllm_plugin.report import NO_MATCH_REASON

pytestmark = cpu_only
KV_WRITE_NAME = "unified_kv_cache_update"
rms_norm = torch.ops.vllm_ir.rms_norm.default
rotary_embedding = torch.ops.vllm_ir.rotary_embedding.default


def apply_native_rope(
    attend,
    qkv,
    cos,
    sin,
    cos_sin_cache,
    q_weight,
    k_weight,
    positions,
    norm_eps=None,
    neox=True,
    returns_key=False,
):
    """Apply vLLM's RoPE op and attend. `norm_eps` adds q and k norms with that pair of eps."""
    q, k, v = qkv.split(QKV_SIZES, -1)
    if norm_eps:
        q = rms_norm(q.view(-1, NUM_HEADS, HEAD_SIZE), q_weight, norm_eps[0], None).view(q.shape)
        k = rms_norm(k.view(-1, NUM_KV_HEADS, HEAD_SIZE), k_weight, norm_eps[1], None).view(k.shape)
    q, k = rotary_embedding(positions, q, k, HEAD_SIZE, cos_sin_cache, neox)
    return (attend(q, k, v), k * 2) if returns_key else (attend(q, k, v),)


def apply_transformers_rope(
    attend, qkv, cos, sin, cos_sin_cache, q_weight, k_weight, positions, norm_eps=None, sign=-1
):
    """Apply Transformers' RoPE and attend. A `sign` of 1 rotates in the opposite direction."""

    def rotate_heads(x):
        first, second = x[..., : HEAD_SIZE // 2], x[..., HEAD_SIZE // 2 :]
        swapped = torch.cat((-second, first) if sign < 0 else (second, -first), dim=-1)
        return x * cos + swapped * sin

    cos, sin = cos[None].unsqueeze(1), sin[None].unsqueeze(1)
    q, k, v = (x.view(1, len(qkv), -1, HEAD_SIZE) for x in qkv.split(QKV_SIZES, -1))
    if norm_eps:
        q, k = rms_norm(q, q_weight, norm_eps[0], None), rms_norm(k, k_weight, norm_eps[1], None)
    q, k = (rotate_heads(x.transpose(1, 2)).transpose(1, 2) for x in (q, k))
    return (attend(*(x.reshape(len(qkv), -1) for x in (q, k, v))),)


def apply_partial_rope(
    attend,
    qkv,
    cos,
    sin,
    cos_sin_cache,
    q_weight,
    k_weight,
    positions,
    rotary_dim=8,
    neox=True,
    start=0,
):
    """Rotate `rotary_dim` elements of each head from `start` as Transformers does, and attend."""

    def rotate_heads(x):
        part = x[..., start : start + rotary_dim] if rotary_dim < HEAD_SIZE or neox else x
        if neox:
            first, second = part.chunk(2, dim=-1)
            rotated = part * cos + torch.cat((-second, first), dim=-1) * sin
        else:
            swapped = torch.stack((-part[..., 1::2], part[..., 0::2]), dim=-1).flatten(-2)
            rotated = part * cos + swapped * sin
        return rotated if part is x else torch.cat([rotated, x[..., rotary_dim:]], dim=-1)

    cos, sin = (
        x[None].unsqueeze(1)[..., : rotary_dim if neox else rotary_dim // 2] for x in (cos, sin)
    )
    if not neox:
        cos, sin = cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)
    q, k, v = (x.view(1, len(qkv), -1, HEAD_SIZE) for x in qkv.split(QKV_SIZES, -1))
    q, k = (rotate_heads(x.transpose(1, 2)).transpose(1, 2) for x in (q, k))
    return (attend(*(x.reshape(len(qkv), -1) for x in (q, k, v))),)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("variant", [apply_native_rope, apply_transformers_rope])
@pytest.mark.parametrize(
    ("norm_eps", "rule"),
    [(None, "rope_kv_write"), ((0.5, 0.5), "qk_norm_rope_kv_write"), ((0.5, 2.0), "rope_kv_write")],
)
def test_native_and_transformers_variants_are_fused(model, dtype, variant, norm_eps, rule):
    layer = AttentionLayer(model, dtype)
    result = layer.fuse_variant(variant, norm_eps=norm_eps)
    assert result.matches == {rule: 1}
    assert KV_WRITE_NAME not in result.module.code
    assert layer.assert_matches_unfused(result).ne(1).any()


@pytest.mark.parametrize(
    ("value_eps", "returns_value", "is_fused"),
    [(0.5, False, True), (2.0, False, False), (0.5, True, False)],
)
def test_the_value_norm_is_fused_if_only_attention_reads_it(
    model, value_eps, returns_value, is_fused
):
    def apply_value_norm(attention, *operands):
        def attend(q, k, v):
            v = rms_norm(v.view(-1, NUM_KV_HEADS, HEAD_SIZE), None, value_eps, None).flatten(1)
            result = attention(q, k, v)
            return result + v.sum() if returns_value else result

        return apply_native_rope(attend, *operands, norm_eps=(0.5, 0.5))

    layer = AttentionLayer(model)
    result = layer.fuse_variant(apply_value_norm)
    assert result.matches == {"qk_norm_rope_kv_write": 1}
    assert ("vllm_ir.rms_norm" not in result.module.code) == is_fused
    layer.assert_matches_unfused(result)


@pytest.mark.parametrize("neox", [True, False])
def test_partial_and_interleaved_rotation_is_fused(model, neox):
    layer = AttentionLayer(model)
    result = layer.fuse_variant(apply_native_rope, cache_width=HEAD_SIZE // 2, neox=neox)
    assert result.matches == {"rope_kv_write": 1}
    layer.assert_matches_unfused(result)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("rotary_dim", [HEAD_SIZE // 2, HEAD_SIZE])
def test_transformers_partial_and_interleaved_rotation_is_fused(model, neox, rotary_dim):
    layer = AttentionLayer(model)
    result = layer.fuse_variant(apply_partial_rope, rotary_dim=rotary_dim, neox=neox)
    assert result.matches == {"rope_kv_write": 1}
    layer.assert_matches_unfused(result)


@pytest.mark.parametrize(("slot_mapping", "written_count"), [(None, 0), ((8, -1, 10, -1, -1), 2)])
def test_absent_and_padding_slots_are_skipped(model, slot_mapping, written_count):
    layer = AttentionLayer(model)
    cache = layer.assert_matches_unfused(
        layer.fuse_variant(apply_native_rope), slot_mapping=slot_mapping
    )
    assert cache.ne(1).any(-1).any(1).sum() == written_count


def test_attention_still_depends_on_the_write(model):
    graph = AttentionLayer(model).fuse_variant(apply_native_rope).module.graph
    (attention,) = [node for node in graph.nodes if "unified_attention" in str(node.target)]
    source = attention.kwargs["kv_cache_dummy_dep"].args[0]
    assert source.target is torch.ops.splice.rope_kv_write.default


@pytest.mark.parametrize(
    ("variant", "options", "reason_pattern"),
    [
        (apply_native_rope, {"returns_key": True}, "outside user"),
        (apply_transformers_rope, {"sign": 1}, re.escape(NO_MATCH_REASON)),
        (apply_partial_rope, {"start": 2}, ".*prefix"),
    ],
)
def test_a_near_miss_is_declined(model, variant, options, reason_pattern):
    layer = AttentionLayer(model)
    result = layer.fuse_variant(variant, **options)
    assert result.matches == {}
    assert re.match(reason_pattern, result.declined["rope_kv_write"])
    assert KV_WRITE_NAME in result.module.code
    layer.assert_matches_unfused(result)


def test_a_cache_of_another_dtype_is_declined(model):
    layer = AttentionLayer(model)
    layer.attention.kv_cache_torch_dtype = torch.float8_e4m3fn
    result = layer.fuse_variant(apply_native_rope)
    assert result.matches == {}
    assert re.match("dtype: .*float8_e4m3fn", result.declined["rope_kv_write"])


def apply_rope_to_gated_query(attend, qkv, cos, sin, cos_sin_cache, q_weight, k_weight, positions):
    """Take each query head from a pair of heads as Qwen3.5 does, with gpt-oss's float32 cache."""
    _, k, v = qkv.split(QKV_SIZES, -1)
    q = qkv.view(-1, NUM_HEADS, 2 * HEAD_SIZE).chunk(2, -1)[0].reshape(len(qkv), -1)
    q = rms_norm(q.view(-1, NUM_HEADS, HEAD_SIZE), q_weight, 0.5, None).view(q.shape)
    k = rms_norm(k.view(-1, NUM_KV_HEADS, HEAD_SIZE), k_weight, 0.5, None).view(k.shape)
    cache = cos_sin_cache.float().to(q.device, dtype=q.dtype)
    return (attend(*rotary_embedding(positions, q, k, HEAD_SIZE, cache, True), v),)


def test_strided_heads_and_a_float32_cache_are_read_without_a_copy(model):
    layer = AttentionLayer(model, torch.bfloat16)
    result = layer.fuse_variant(apply_rope_to_gated_query)
    assert result.matches == {"qk_norm_rope_kv_write": 1}
    (call,) = result.module.graph.find_nodes(op="call_function", target=ROPE_KV_WRITE.target)
    query, _, _, cos = map(get_value, call.args[:4])
    assert (query.stride[1], cos.dtype) == (2 * HEAD_SIZE, torch.float32)
    layer.assert_matches_unfused(result)

"""The RoPE rules on vLLM's FlashAttention layer with an FP8 KV cache, each op as its reference."""

from dataclasses import replace

import pytest
import torch
from vllm import _custom_ops
from vllm.config import CacheConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.v1.attention.backends import flash_attn

from tests.cuda.engine.interpreted_engine import use_cuda_worker_on_cpu
from tests.support.attention_layer import (
    HEAD_SIZE,
    NUM_HEADS,
    NUM_KV_HEADS,
    NUM_TOKENS,
    AttentionLayer,
)
from tests.support.graphs import get_cpu_kernels
from tests.support.marks import cpu_only
from tests.unit.fusion.rules.test_rotary import apply_native_rope, apply_transformers_rope
from vllm_plugin.ops import cache_format
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.fused import ROPE_KV_WRITE

pytestmark = cpu_only
QUANTIZE_SCHEMA = "(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None) -> ()"
scaled_fp8_quant = _custom_ops.scaled_fp8_quant


def static_scaled_fp8_quant(result, x, scale, group_shape=None):
    groups = x.unflatten(1, (scale.numel(), -1))
    result.copy_(cache_format.quantize_query(groups, scale, FP8_DTYPE).flatten(1))


@pytest.fixture(autouse=True)
def _use_references(monkeypatch):
    """Replace vLLM's CUDA kernels and the CPU's fused KV write, which has no FP8."""
    kernels = get_cpu_kernels()
    ROPE_KV_WRITE.install(ROPE_KV_WRITE.reference, "CPU")
    with use_cuda_worker_on_cpu(), torch.library._scoped_library("_C", "FRAGMENT") as library:
        library.define(f"static_scaled_fp8_quant{QUANTIZE_SCHEMA}")
        library.impl("static_scaled_fp8_quant", static_scaled_fp8_quant, "CPU")
        with monkeypatch.context() as context:
            context.setattr(_custom_ops, "scaled_fp8_quant", scaled_fp8_quant)
            yield
    kernels.install("CPU")


class Fp8Layer(AttentionLayer):
    """A layer with `scale_count` scales of each kind, whose query `QuantFP8.<method>` quantises."""

    def __init__(self, model, scale_count=1, method="forward_native"):
        cache = CacheConfig(cache_dtype="fp8")
        backend = flash_attn.FlashAttentionBackend
        super().__init__(model, torch.float16, cache_config=cache, attn_backend=backend)
        changes = {"attention_impls": {"FlashAttentionImpl"}, "cache_dtypes": {FP8_DTYPE}}
        self.kernels = replace(get_cpu_kernels(), **changes)
        for name, scale in {"_q_scale": 0.07, "_k_scale": 0.03, "_v_scale": 0.011}.items():
            scales = torch.linspace(scale, 3 * scale, scale_count).squeeze()
            self.attention.register_buffer(name, scales)
        group = GroupShape(-1, HEAD_SIZE * NUM_HEADS // NUM_KV_HEADS)
        with set_current_vllm_config(self.config):
            quantizer = QuantFP8(True, group if scale_count > 1 else GroupShape.PER_TENSOR)
        del self.attention.query_quant
        self.attention.query_quant = method and getattr(quantizer, method)

    def create_metadata(self, block_table, query_starts, seq_lens):
        bounds = NUM_TOKENS, NUM_TOKENS, query_starts, NUM_TOKENS
        return flash_attn.FlashAttentionMetadata(*bounds, seq_lens, block_table, None)

    def assert_matches_unfused(self, result):
        """Assert that the output is close, and that few entries are rounded the other way."""
        (output,), cache = self.run_step(result.run)
        (expected,), expected_cache = self.run_step(result.run_unfused)
        assert (cache != expected_cache).sum() <= 0.03 * (expected_cache != 1).sum()
        torch.testing.assert_close(output, expected, rtol=0, atol=0.05 * expected.abs().max())
        return cache


@pytest.mark.parametrize(
    "variant", [apply_native_rope, pytest.param(apply_transformers_rope, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("scale_count", [1, NUM_KV_HEADS])
@pytest.mark.parametrize("method", ["forward_native", "forward_cuda"])
def test_the_query_quantisation_is_fused_with_the_kv_write(model, variant, scale_count, method):
    layer = Fp8Layer(model, scale_count, method)
    result = layer.fuse_variant(variant, norm_eps=(0.5, 0.5))
    assert result.matches == {"qk_norm_rope_kv_write": 1}
    assert "clamp" not in result.module.code and "_C" not in result.module.code
    cache = layer.assert_matches_unfused(result)
    for scale in cache_format.get_scales(layer.attention):
        scale *= 5
    assert not torch.equal(layer.assert_matches_unfused(result), cache)


def test_a_layer_may_take_an_unquantised_query(model):
    layer = Fp8Layer(model, method=None)
    layer.attention._q_scale.fill_(1)
    result = layer.fuse_variant(apply_native_rope)
    assert result.matches == {"rope_kv_write": 1}
    layer.assert_matches_unfused(result)


@pytest.mark.parametrize("difference", ["device", "scale count", "scale dtype"])
def test_an_unsupported_cache_keeps_vllms_write(model, difference):
    layer = Fp8Layer(model)
    if difference == "device":
        layer.kernels = replace(layer.kernels, cache_dtypes=frozenset())
    else:
        is_count = difference == "scale count"
        layer.attention._v_scale = torch.ones(NUM_KV_HEADS) if is_count else torch.ones(()).half()
    result = layer.fuse_variant(apply_native_rope)
    assert result.matches == {}
    assert result.declined["rope_kv_write"].startswith("dtype: the KV cache")

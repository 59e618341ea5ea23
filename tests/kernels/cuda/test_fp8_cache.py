"""The fused KV write and the fused attention on an FP8 KV cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from tests.kernels.cuda.decode_step import DecodeStep, create_scales, head_dims, rotary_flags
from tests.kernels.cuda.operands import DEVICE, INTERPRETED, create_rotary_arguments, few_examples
from vllm_plugin.devices.cuda.kernels import rotary
from vllm_plugin.ops import fused
from vllm_plugin.ops.cache_format import FP8_CACHE_DTYPES, CacheFormat
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.rotary import NO_CACHE, PagedCache

NUM_TOKENS, NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE = 9, 20, 10, 80


@pytest.fixture(autouse=True)
def _require_fp8(interpreted):
    if not rotary.get_cache_dtypes():
        pytest.skip("this GPU cannot convert to FP8")


def write_like_vllm(key, value, cache, name):
    """Store in `cache` with vLLM's kernel, or without a GPU with its arithmetic."""
    keys, values = cache.kv_cache.view(torch.uint8).transpose(1, 2).chunk(2, -1)
    if not INTERPRETED:
        _custom_ops.reshape_and_cache_flash(key, value, keys, values, cache[1], name, *cache[-2:])
        return
    limit = torch.finfo(dtype := FP8_CACHE_DTYPES[name]).max
    for source, target, scale in zip((key, value), (keys, values), cache[-2:], strict=True):
        stored = (source.float() / scale[:, None]).clamp(-limit, limit).to(dtype).view(torch.uint8)
        for token, slot in enumerate(cache.slot_mapping.tolist()):
            if slot >= 0:
                target[slot // 16, slot % 16] = stored[token]


@pytest.mark.parametrize(
    ("dtype", "name", "per_head_scales", "quantizes_query"),
    [
        (torch.float16, "fp8", False, True),
        (torch.bfloat16, "fp8_e4m3", True, True),
        (torch.bfloat16, "fp8_e5m2", False, False),
    ],
)
def test_the_kv_write_stores_the_bytes_that_vllm_does(
    dtype, name, per_head_scales, quantizes_query
):
    torch.manual_seed(0)
    shape = (NUM_HEADS, NUM_KV_HEADS), (HEAD_SIZE, HEAD_SIZE)
    inputs, options = create_rotary_arguments(dtype, NUM_TOKENS, *shape, normed=True)
    inputs.value[0, 0, :4] = torch.tensor([torch.inf, -6e4, 1e-4, 0])
    query, key = rotary.rope_kv_write(inputs, options, NO_CACHE)
    slots = torch.randperm(32, device=DEVICE)[:NUM_TOKENS]
    slots[1] = -1
    scales = create_scales(NUM_KV_HEADS if per_head_scales else 1)
    layer_format = CacheFormat(FP8_CACHE_DTYPES[name], per_head_scales, quantizes_query)
    empty = key.new_zeros(2, 16, NUM_KV_HEADS, 2 * HEAD_SIZE, dtype=layer_format.cache_dtype)
    actual, expected = (PagedCache(empty.clone().transpose(1, 2), slots, *scales) for _ in range(2))

    outputs = rotary.rope_kv_write(inputs, options._replace(**layer_format._asdict()), actual)

    write_like_vllm(key, inputs.value, expected, name)
    assert torch.equal(actual.kv_cache.view(torch.uint8), expected.kv_cache.view(torch.uint8))
    if quantizes_query:
        group = GroupShape(-1, 2 * HEAD_SIZE) if per_head_scales else GroupShape.PER_TENSOR
        with set_current_vllm_config(VllmConfig()):
            query, _ = QuantFP8(True, group).forward_native(query.flatten(1), scales[0])
    assert outputs[0].dtype == query.dtype
    assert torch.equal(outputs[0].float().flatten(), query.float().flatten())
    assert torch.equal(outputs[1], key)


@settings(few_examples, max_examples=5 if INTERPRETED else 30)
@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    cached_lens=st.lists(st.integers(0, 300), min_size=1, max_size=3),
    query_len=st.sampled_from([1, 3]),
    head_counts=st.sampled_from([(4, 2), (7, 1), (3, 3)]),
    head_dims=head_dims,
    flags=rotary_flags,
    per_head_scales=st.booleans(),
    quantizes_query=st.booleans(),
    softmax=st.sampled_from([{}, {"window": 100, "soft_cap": 1.5}]),
)
def test_attention_matches_its_reference(
    dtype,
    cached_lens,
    query_len,
    head_counts,
    head_dims,
    flags,
    per_head_scales,
    quantizes_query,
    softmax,
):
    seq_lens = [cached_len + query_len for cached_len in cached_lens] + [0]
    query_lens = [query_len] * len(seq_lens) if query_len > 1 else None
    step = DecodeStep(dtype, seq_lens, head_counts, head_dims, flags, query_lens=query_lens)
    step.quantize(FP8_DTYPE, per_head_scales, quantizes_query)
    step.check_outputs(**softmax)


@pytest.mark.parametrize("query_lens", [None, [2, 3]], ids=["decode", "verification"])
def test_shared_blocks_and_sharing_layers_read_quantised_tokens(query_lens):
    step = DecodeStep(torch.float16, [34, 32], query_lens=query_lens)
    step.block_table[0, :2] = step.block_table[1, :2]
    step.quantize(FP8_DTYPE, per_head_scales=True, quantizes_query=True)
    sinks = torch.linspace(-3, 3, 4, dtype=torch.float16, device=DEVICE)
    step.check_outputs(sinks=sinks)
    _, step.cache = step.run_attention(fused.ROPE_ATTENTION.reference)
    step.options = step.options._replace(shares_cache=True)
    step.inputs.key.fill_(torch.nan)
    step.check_outputs(sinks=sinks)

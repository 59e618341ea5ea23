"""Vision models and encoder-only models on the NPU platform, against Transformers in float32."""

import itertools
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.v1.attention.ops.vit_attn_wrappers import torch_sdpa_wrapper

from tests.npu.serving import TOLERANCE, count_warnings, get_matches, open_npu_engine
from tests.support import vision
from tests.support.architectures import RANDOM_ARCHITECTURES
from tests.support.engines import create_prompts, get_build_counts, get_report
from tests.support.model_table import (
    compute_embedding_errors,
    get_embedding_options,
    save_architecture,
)
from vllm_plugin.devices.npu import encoder_attention
from vllm_plugin.devices.npu.encoder_attention import NpuVisionAttention, check_encoder_attention

LAYERS = 2
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 256, "head_dim": 64}
# The first image of `create_mixed_prompts` does not fit the first step.
OPTIONS = vision.OPTIONS | {"max_num_batched_tokens": 130, "max_num_seqs": 8}
ENCODERS = {each.family: each for each in RANDOM_ARCHITECTURES if "bert" in each.family}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rule"),
    [("qwen3_vl", "qk_norm_rope_kv_write"), ("qwen2_5_vl", "rope_kv_write"), ("gemma3", None)],
)
def test_vision_models_match_transformers_and_start_from_the_cache(family, rule, tmp_path):
    dtype = "bfloat16" if family == "gemma3" else "float16"
    tolerance = vision.BFLOAT16_TOLERANCE if family == "gemma3" else TOLERANCE
    directory = vision.save_vision_model(tmp_path, family, **SHAPE)
    spy = patch.object(MMEncoderAttention, "_forward_sdpa", side_effect=AssertionError)
    with spy, open_npu_engine(directory, dtype=dtype, **OPTIONS) as llm:
        (matches,) = get_matches(get_report(llm))
        assert not rule or matches[rule] == LAYERS
        vision.assert_serves_images(llm, tolerance)
        vision.assert_resumes_images(llm, tolerance)
    with open_npu_engine(directory, dtype=dtype, **OPTIONS) as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        assert vision.compute_image_prompt_errors(llm).max() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("family", ENCODERS)
def test_encoder_only_models_match_transformers(family, tmp_path):
    directory = save_architecture(ENCODERS[family], tmp_path)
    with open_npu_engine(directory, max_model_len=256, **get_embedding_options()) as llm:
        for lengths in [1], [150], [5, 1, 40]:
            assert compute_embedding_errors(llm, create_prompts(*lengths)).max() < TOLERANCE / 10
        report = get_report(llm)
    assert report["built_after_ready"] == {} and report["ranges"][0]["captured_sizes"]


@pytest.fixture(scope="module")
def create_layer():
    """Return a function that constructs a vision layer as a model does."""
    from vllm.config import VllmConfig

    NpuVisionAttention.register_override()
    config = VllmConfig()

    def construct(*shape, **options):
        with set_current_vllm_config(config):
            return MMEncoderAttention(*shape, **options)

    return construct


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 140), min_size=1, max_size=4).filter(any),
    head_size=st.sampled_from([8, 64, 72, 80]),
    kv_heads=st.sampled_from([1, 2]),
    is_packed=st.booleans(),
)
def test_vision_attention_matches_vllms(create_layer, lengths, head_size, kv_heads, is_packed):
    layer = create_layer(2, head_size, num_kv_heads=kv_heads)
    rows = (1, sum(lengths)) if is_packed else (len(lengths), max(lengths))
    qkv = torch.randn(*rows, (2 + 2 * kv_heads) * head_size, generator=torch.manual_seed(0)).half()
    widths = [2 * head_size, kv_heads * head_size, kv_heads * head_size]
    starts = torch.tensor([0, *itertools.accumulate(lengths)]) if is_packed else None
    expected = torch_sdpa_wrapper(
        *(x.unflatten(2, (-1, head_size)) for x in qkv.float().split(widths, -1)),
        None,
        starts,
        True,
    ).flatten(2)
    with patch.object(layer, "forward_native", side_effect=AssertionError):
        actual = layer(*qkv.npu().split(widths, -1), starts.npu() if is_packed else None)
    torch.testing.assert_close(actual.cpu().float(), expected, atol=2e-3, rtol=2e-3)


def test_vision_attention_beyond_the_operators_limit_uses_pytorch(create_layer, monkeypatch):
    monkeypatch.setattr(encoder_attention, "MAX_TOKENS_PER_CALL", 5)
    monkeypatch.delattr(encoder_attention, "run_encoder_attention")
    layer, x = create_layer(2, 16), torch.randn(2, 3, 2, 16).half()
    expected = torch_sdpa_wrapper(*[x.float()] * 3)
    torch.testing.assert_close(layer(*[x.npu()] * 3).cpu().float(), expected, atol=5e-3, rtol=5e-3)


def test_an_operator_that_mixes_sequences_fails_the_check(create_layer, monkeypatch, log):
    def merge_sequences(q, k, v, ends, *rest, run=encoder_attention.run_encoder_attention):
        return run(q, k, v, ends[-1:], *rest)

    layer, options = create_layer(2, 72), (torch.float16, torch.device("npu", 0))
    check_encoder_attention(layer, *options)
    assert layer.uses_operator
    monkeypatch.setattr(encoder_attention, "run_encoder_attention", merge_sequences)
    check_encoder_attention(layer, *options)
    assert not layer.uses_operator and count_warnings(log, "Vision attention") == 1
    layer.impl = encoder_attention.NpuEncoderAttention(2, 32, 1, attn_type="encoder_only")
    with pytest.raises(RuntimeError, match="Encoder attention"):
        check_encoder_attention(layer, *options)

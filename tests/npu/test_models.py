"""Real vLLM engines on the NPU platform, against Transformers in float32."""

import pytest

from tests.npu.serving import (
    MOE_SHAPE,
    TOLERANCE,
    compute_workload_error,
    get_matches,
    open_npu_engine,
    parametrize_modes,
)
from tests.support.engines import (
    assert_serves_after_reload,
    compute_logprob_errors,
    count_direct_calls,
    create_prompts,
    generate_tokens,
    get_report,
)
from tests.support.models import LAYERS
from tests.support.w8a8 import save_w8a8

NORM_MATCHES = {"add_rms_norm": 2 * LAYERS, "rms_norm": 1}
# bfloat16 has three fewer mantissa bits than float16.
BFLOAT16_TOLERANCE = 8 * TOLERANCE


def assert_runs_in_mode(llm, mode, expected_matches):
    """Assert that `llm` fused `expected_matches`, and replays graphs as `mode` specifies."""
    report = get_report(llm)
    assert report["device"] == "npu"
    if mode == "eager":
        assert report["traces"] == 0
        return
    assert get_matches(report) == [expected_matches]
    assert report["built_after_ready"] == {}
    direct_calls = count_direct_calls(llm)
    generate_tokens(llm, create_prompts(9), 4)
    # Without piecewise graphs, the prefill is the one step that replays no graph.
    assert len(direct_calls) == (mode == "full decode")


@parametrize_modes
def test_qwen3_matches_transformers(model, mode):
    with open_npu_engine(model("qwen3"), mode) as llm:
        assert compute_workload_error(llm) < TOLERANCE
        matches = NORM_MATCHES | {"qk_norm_rope_kv_write": LAYERS, "silu_mul": LAYERS}
        assert_runs_in_mode(llm, mode, matches)


@pytest.mark.slow
def test_captured_graphs_use_reloaded_weights(model):
    with open_npu_engine(model("qwen3")) as llm:
        assert_serves_after_reload(llm, model("qwen3", seed=1), TOLERANCE)


@parametrize_modes
def test_qwen3_moe_matches_transformers(model, mode):
    with open_npu_engine(model("qwen3_moe", norm_topk_prob=True, **MOE_SHAPE), mode) as llm:
        assert compute_workload_error(llm) < TOLERANCE
        assert_runs_in_mode(llm, mode, NORM_MATCHES | {"qk_norm_rope_kv_write": LAYERS})


@pytest.mark.parametrize(
    ("scheme", "mode"),
    [
        pytest.param("dynamic", "eager", marks=pytest.mark.slow),
        pytest.param("dynamic", "piecewise", marks=pytest.mark.slow),
        ("dynamic", "full decode"),
        ("static", "both"),
    ],
)
def test_w8a8_llama_matches_its_dequantized_weights(model, tmp_path, mode, scheme):
    # The two schemes together cover both dtypes, and per-channel and per-tensor weight scales.
    static = scheme == "static"
    source = model("llama", attention_bias=True)
    quantized, dequantized = save_w8a8(source, tmp_path, static, per_channel=not static)
    with open_npu_engine(quantized, mode, dtype="float16" if static else "bfloat16") as llm:
        # The remaining error is from int8 activations, and is larger with a per-tensor scale.
        assert compute_workload_error(llm, dequantized) < (0.35 if static else 0.2)
        suffix = "quantize" if static else "dynamic_quantize"
        matches = {f"add_rms_norm_{suffix}": 2 * LAYERS - 1, f"silu_mul_{suffix}": LAYERS}
        matches |= {"rope_kv_write": LAYERS, "rms_norm": 1, "add_rms_norm": 1}
        assert_runs_in_mode(llm, mode, matches)


def test_mixed_sliding_window_and_full_attention_matches_transformers(model):
    layer_types = ["sliding_attention", "full_attention"] * 2
    model_directory = model(
        "qwen2", use_sliding_window=True, sliding_window=6, layer_types=layer_types
    )
    with open_npu_engine(model_directory) as llm:
        assert compute_workload_error(llm) < TOLERANCE


def test_prefix_caching_in_bfloat16_matches_transformers(model):
    with open_npu_engine(model("qwen3"), dtype="bfloat16", enable_prefix_caching=True) as llm:
        (prefix,) = create_prompts(260)
        assert compute_logprob_errors(llm, [prefix]).max() < BFLOAT16_TOLERANCE
        (output,) = llm.generate({"prompt_token_ids": [*prefix, 7]}, use_tqdm=False)
        assert output.num_cached_tokens == 256
        batch = [[*prefix, 5, 6], [*prefix[:130], 9]]
        assert compute_logprob_errors(llm, batch).max() < BFLOAT16_TOLERANCE


SMALL_MOE_SHAPE = {"num_local_experts": 4, "head_dim": 48}
FAMILIES = {
    "mistral": {"sliding_window": 20},
    "phi3": {"head_dim": 48},
    "gpt2": {"head_dim": 48, "num_key_value_heads": 4},
    "granite": {"attention_multiplier": 0.125},
    "gemma3_text": {
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "mixtral": SMALL_MOE_SHAPE,
    "granitemoe": SMALL_MOE_SHAPE | {"attention_multiplier": 0.125},
    "olmoe": {"head_dim": 48, "num_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": MOE_SHAPE | {"shared_expert_intermediate_size": 64},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_other_model_families_match_transformers(model, family):
    # vLLM rejects Gemma in float16.
    dtype, tolerance = (
        ("bfloat16", BFLOAT16_TOLERANCE) if "gemma" in family else ("float16", TOLERANCE)
    )
    with open_npu_engine(model(family, **FAMILIES[family]), dtype=dtype) as llm:
        assert compute_workload_error(llm) < tolerance

"""ModelSlim checkpoints in real engines, against their dequantised models in Transformers."""

import pytest
import torch
import torch_npu

from tests.npu.serving import (
    MOE_SHAPE,
    count_warnings,
    get_matches,
    needs_two_npus,
    open_npu_engine,
    parametrize_modes,
)
from tests.support.deepseek import save_deepseek
from tests.support.drafts import save_speculative_models
from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    compute_logprob_errors,
    create_prompts,
    generate_tokens,
    get_build_counts,
    get_report,
    get_worker,
)
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.models import compute_reference_logprobs
from tests.support.modelslim import READERS, save_modelslim
from tests.support.speculative_steps import count_drafts
from vllm_plugin.devices.npu.weight_layout import NZ_FORMAT

slow = pytest.mark.slow
LAYERS = 2
STATIC, DYNAMIC, INT4 = "W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC"
QWEN3_MOE = MOE_SHAPE | {"norm_topk_prob": True, "num_hidden_layers": LAYERS}
GRAPHS = {"prefill_cudagraph_capture_token_sizes": [16]}
GRAPHS |= {"decode_cudagraph_capture_request_sizes": [4]}
# Every type, a dense layer and two with experts, of which one has weights of two types.
MIXED_SHAPE = QWEN3_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [0]}
MIXED_TYPES = {
    r"2\.self_attn\.[qkv]": DYNAMIC,
    r"1\.self_attn\.o_proj": "FLOAT",
    r"2\.self_attn\.o_proj": INT4,
    "self_attn": STATIC,
    r"2\.mlp.*down_proj": "W8A8_MIX",
    "experts": INT4,
    "down_proj": STATIC,
    "mlp": "W8A8_MIX",
}
# For a step's root-mean-square logprob error. In Transformers, int8 activations alone cause up to
# 0.1 in the dense model, and 0.16 at the 90th percentile in the hybrid. Logprobs vary by 1 or more.
TOLERANCE = 0.12


def open_engine(directory, mode="both", **options):
    """Return the context of an engine with few graphs, in the checkpoint's own dtype."""
    graphs = {"piecewise": "prefill", "full decode": "decode"}.get(mode, "")
    sizes = {name: value for name, value in GRAPHS.items() if name.startswith(graphs)}
    settings = sizes | options.pop("compilation_config", {})
    return open_npu_engine(
        directory, mode, **{"dtype": "auto"} | options, compilation_config=settings
    )


def assert_matches_dequantized(llm, dequantized, tolerance=TOLERANCE):
    """Compare all logprobs of prefills and decodes, then the tokens of full-step graphs.

    Rounding can select another expert where two nearly tie, so a quarter of the steps may differ.
    """
    batches = create_prompts(70), create_prompts(5, 1, 9)
    errors = torch.cat([compute_logprob_errors(llm, batch, 3, dequantized) for batch in batches])
    error = errors.square().mean(1).sqrt().quantile(0.75 if llm.model_config.is_moe else 1.0)
    assert error < tolerance
    prompts, gaps = create_prompts(6, 2, 11), []
    for prompt, tokens in zip(
        prompts, generate_tokens(llm, prompts, 6, *[GREEDY] * 3), strict=True
    ):
        logprobs = compute_reference_logprobs(dequantized, prompt + tokens[:-1])[-len(tokens) :]
        gaps.append(logprobs.amax(1) - logprobs[range(len(tokens)), tokens])
    assert torch.cat(gaps).quantile(0.9) < 2 * tolerance
    assert llm.model_config.enforce_eager or get_report(llm)["built_after_ready"] == {}


def get_weight_formats(llm):
    """Return the formats of the engine's int8 weights."""
    weights = get_worker(llm).get_model().parameters()
    return {torch_npu.get_npu_format(x) for x in weights if x.dtype == torch.int8}


def save_mixed_checkpoint(model, directory):
    """Return a checkpoint of `MIXED_TYPES` with norm biases, and its dequantised model."""
    source = model("qwen3_moe", **MIXED_SHAPE)
    return save_modelslim(source, directory, MIXED_TYPES, ["input_layernorm"])


def test_a_mixed_checkpoint_matches_its_dequantized_model(model, tmp_path, log):
    quantized, dequantized = save_mixed_checkpoint(model, tmp_path)
    with open_engine(quantized) as llm:
        assert llm.model_config.quantization == "ascend"
        assert_matches_dequantized(llm, dequantized)
        report = get_report(llm)
        assert get_weight_formats(llm) == {NZ_FORMAT}
    assert count_warnings(log, "self-check") == 0
    assert report["steps"]["whole"] > 0
    # The inputs of attention in layers 1 and 2, with a bias, and both matmuls of the dense MLP.
    expected = {"add_rms_norm_quantize": 1, "add_rms_norm_dynamic_quantize": 2}
    assert (expected | {"silu_mul_quantize": 1}).items() <= get_matches(report)[0].items()


DENSE_SHAPE = {"num_hidden_layers": LAYERS, "attention_bias": True}
CHECKPOINTS = {
    "W8A8 dense": ("llama", DENSE_SHAPE, {"": STATIC}, READERS),
    "W4A8 dense": ("llama", DENSE_SHAPE, {"": INT4}, READERS),
    "W8A8 MoE": ("qwen3_moe", QWEN3_MOE, {"self_attn": STATIC, "": DYNAMIC}, ()),
    "W4A8 MoE": ("qwen3_moe", QWEN3_MOE, {"self_attn": DYNAMIC, "": INT4}, ()),
}


@slow
@parametrize_modes
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_type_matches_its_dequantized_model_in_each_mode(model, tmp_path, name, mode):
    family, shape, types, shifted_norms = CHECKPOINTS[name]
    dtype = "bfloat16" if mode == "piecewise" else "float16"
    source = model(family, **shape)
    quantized, dequantized = save_modelslim(source, tmp_path, types, shifted_norms, dtype)
    with open_engine(quantized, mode, quantization="ascend") as llm:
        assert_matches_dequantized(llm, dequantized)
        report = get_report(llm)
    assert (report["steps"]["whole"] > 0) == (mode == "full decode")
    if mode != "eager" and family == "llama":
        suffix = "quantize" if name == "W8A8 dense" else "dynamic_quantize"
        expected = {f"add_rms_norm_{suffix}": 2 * LAYERS - 1, f"silu_mul_{suffix}": LAYERS}
        assert expected.items() <= get_matches(report)[0].items()


@slow
def test_a_gated_deltanet_hybrid_matches_its_dequantized_model(model, tmp_path):
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    source = model("qwen3_5_text", **HYBRID_SHAPES["qwen3_5_text"] | shape)
    types = {"in_proj_[ab]": "FLOAT", "self_attn": STATIC, "": DYNAMIC}
    quantized, dequantized = save_modelslim(source, tmp_path, types, dtype="float16")
    with open_engine(quantized) as llm:
        assert_matches_dequantized(llm, dequantized, 3 * TOLERANCE)


DEEPSEEK_TYPES = {"self_attn": STATIC, r"1\.mlp\.experts": INT4, "": DYNAMIC}


@slow
def test_deepseek_with_norm_biases_matches_its_dequantized_model(tmp_path):
    source = save_deepseek(tmp_path / "source", num_hidden_layers=LAYERS)
    shifted_norms = ["input_layernorm", "q_a_layernorm"]
    quantized, dequantized = save_modelslim(source, tmp_path, DEEPSEEK_TYPES, shifted_norms)
    with open_engine(quantized) as llm:
        assert_matches_dequantized(llm, dequantized)
        assert get_matches(get_report(llm))[0]["add_rms_norm_quantize"] == LAYERS - 1


@slow
def test_a_quantized_mtp_layer_drafts_tokens_that_are_accepted(tmp_path):
    source, settings = save_speculative_models(tmp_path, "mtp", "deepseek_v3", 2)
    quantized, dequantized = save_modelslim(source, tmp_path, DEEPSEEK_TYPES, ["input_layernorm"])
    with open_engine(quantized, speculative_config=settings, disable_log_stats=False) as llm:
        prompts = create_prompts(6, 2, 11)
        with count_drafts(llm) as counts:
            completions = generate_tokens(llm, prompts, 8, *[GREEDY] * 3)
        draft = get_worker(llm).model_runner.speculator.model
        assert torch.int8 in {parameter.dtype for parameter in draft.parameters()}
        assert get_report(llm)["steps"]["whole"] > 0
    assert counts["num_accepted_tokens"] > counts["num_draft_tokens"] / 4
    for prompt, tokens in zip(prompts, completions, strict=True):
        assert_greedy_tokens(dequantized, prompt, tokens, 4 * TOLERANCE)


@slow
@needs_two_npus
@pytest.mark.parametrize("enable_expert_parallel", [False, True])
def test_two_ranks_match_the_dequantized_model(model, tmp_path, enable_expert_parallel):
    quantized, dequantized = save_mixed_checkpoint(model, tmp_path)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": enable_expert_parallel}
    with open_engine(quantized, **options) as llm:
        assert_matches_dequantized(llm, dequantized)


@slow
@needs_two_npus
def test_qwen2_on_two_ranks_matches_the_dequantized_model(model, tmp_path):
    # Each rank has the one KV head, and the MLP has biases only because of the shifted norms.
    source = model("qwen2", num_hidden_layers=LAYERS, num_key_value_heads=1)
    types = {r"0\.self_attn|1\.mlp": STATIC, "": INT4}
    quantized, dequantized = save_modelslim(source, tmp_path, types, READERS, "float16")
    with open_engine(quantized, "eager", tensor_parallel_size=2) as llm:
        assert_matches_dequantized(llm, dequantized)


@slow
def test_a_warm_start_traces_nothing_with_or_without_nz(model, tmp_path):
    quantized, dequantized = save_mixed_checkpoint(model, tmp_path)
    for is_cold in True, False:
        options = {"additional_config": {"splice": {"nz_weights": is_cold}}}
        options["compilation_config"] = {"cache_dir": str(tmp_path / "cache")}
        with open_engine(quantized, "full decode", **options) as llm:
            assert get_build_counts(get_report(llm))[0] == is_cold
            assert (NZ_FORMAT in get_weight_formats(llm)) == is_cold
            if is_cold:  # The refusal must leave the weights intact.
                with pytest.raises(RuntimeError, match="reload"):
                    llm.collective_rpc("reload_weights")
            assert_matches_dequantized(llm, dequantized)


@slow
def test_dummy_weights_pass_the_self_checks(model, tmp_path, log):
    quantized, _ = save_mixed_checkpoint(model, tmp_path)
    with open_engine(quantized, "eager", load_format="dummy", dtype="float16") as llm:
        assert len(generate_tokens(llm, create_prompts(5), 2)[0]) == 2
    assert count_warnings(log, "self-check") == 0

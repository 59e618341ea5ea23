"""The fused attention in whole engines: with an FP8 KV cache, and on verification tokens."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.cuda.engine.test_models import LAYERS, OPTIONS, SCALE, get_matches
from tests.support.drafts import save_speculative_models
from tests.support.engines import (
    assert_greedy_decoding,
    compute_logprob_errors,
    create_prompts,
    get_build_counts,
    get_report,
    get_worker,
    open_engine,
    stack_logprobs,
)
from tests.support.triton_interpreter import ACTIVE as INTERPRETED
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.ops.cache_format import get_cache_format, get_scales

SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 64 * SCALE, "intermediate_size": 48 * SCALE}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": SCALE, "head_dim": 64}
# The interpreter's matmuls would take most of the time.
MATMUL_RULES = ["linear", "linear_add", "norm_linear", "gated_linear"] if INTERPRETED else []
SETTINGS = {"kernel_selection": "plugin", "disabled_rules": MATMUL_RULES}
NEW_TOKENS = 3 if INTERPRETED else 24
# For log-probabilities with an FP8 cache. A wrong or missing scale is off by more than 1.
MAX_FP8_ERROR = 0.5


@pytest.fixture
def start_engine(interpreted):
    """Yield a function that starts an engine. Without a GPU, its graphs are as on Hopper."""

    def start(directory, compilation=(), **options):
        sizes = {"decode_cudagraph_capture_request_sizes": [3]}
        sizes |= {"prefill_cudagraph_capture_token_sizes": [16]}
        options |= {"additional_config": {"splice": SETTINGS}, "max_num_batched_tokens": 16}
        options["kernel_config"] = {"enable_jit_warmup": not INTERPRETED}
        config = sizes | dict(compilation)
        return open_engine(directory, compilation_config=config, **OPTIONS | options)

    if query_device().capability != 90:
        pytest.skip("FlashAttention takes an FP8 cache only on Hopper")
    with ExitStack() as stack:
        if interpreted:
            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
        yield start


def get_layers(llm):
    return list(get_worker(llm).compilation_config.static_forward_context.values())


def assert_attention_is_fused(llm):
    expected = {"qk_norm_rope_kv_write": LAYERS, "rope_attention": LAYERS}
    assert all(matches.items() >= expected.items() for matches in get_matches(llm))
    report = get_report(llm)
    assert (report["steps"]["self_check_error"], report["built_after_ready"]) == (None, {})


def assert_decode_matches_prefill(llm, prompts):
    """Compare the fused attention with vLLM's, which gets the same tokens as one prompt."""
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1)
    decoded = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    for prompt, output in zip(prompts, decoded, strict=True):
        (completion,), params = output.outputs, SamplingParams(max_tokens=1, prompt_logprobs=-1)
        tokens = {"prompt_token_ids": [*prompt, *completion.token_ids]}
        (prefilled,) = llm.generate(tokens, params, use_tqdm=False)
        expected = stack_logprobs(prefilled.prompt_logprobs[len(prompt) :])
        # On a GPU, FlashAttention also rounds the softmax's weights to FP8.
        error = (stack_logprobs(completion.logprobs) - expected).abs()
        assert error.mean() < (0.01 if INTERPRETED else 0.05)


@pytest.mark.slow
@torch.inference_mode()
def test_an_fp8_cache_is_fused_and_its_scales_are_read_at_run_time(start_engine, model):
    prompts = create_prompts(9, 4)
    with start_engine(model("qwen3", **SHAPE), kv_cache_dtype="fp8", dtype="bfloat16") as llm:

        def set_scales(*values):
            for layer in get_layers(llm):
                for scale, value in zip(get_scales(layer), values, strict=True):
                    scale.fill_(value)
            llm.reset_prefix_cache()

        set_scales(0.03, 0.07, 0.11)
        assert compute_logprob_errors(llm, prompts, NEW_TOKENS).max() < MAX_FP8_ERROR
        assert_decode_matches_prefill(llm, prompts)
        assert_greedy_decoding(llm, prompts, NEW_TOKENS, MAX_FP8_ERROR)
        set_scales(0.03, 0.07, 1e-6)  # All values saturate.
        assert compute_logprob_errors(llm, prompts, 2).max() > MAX_FP8_ERROR
        assert_attention_is_fused(llm)
        assert get_report(llm)["steps"]["whole"] > 0


def save_per_head_scales(source, directory):
    """Copy a checkpoint, with a compressed-tensors scheme that quantises only the KV cache."""
    shutil.copytree(source, directory)
    config = json.loads(Path(directory, "config.json").read_text())
    scheme = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {},
        "kv_cache_scheme": scheme | {"dynamic": False},
    }
    Path(directory, "config.json").write_text(json.dumps(config))
    weights = load_file(directory / "model.safetensors")
    for layer in range(LAYERS):
        for name, key in ("q", "attention"), ("k", "key_value"), ("v", "key_value"):
            scales = torch.logspace(-1.5, -0.5, config[f"num_{key}_heads"]).view(-1, 1, 1)
            weights[f"model.layers.{layer}.self_attn.{name}_scale"] = scales
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return str(directory)


@pytest.mark.slow
def test_a_checkpoint_with_per_head_scales_is_fused_and_cached(start_engine, model, tmp_path):
    source = model("qwen3", **SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2})
    directory, prompts = save_per_head_scales(source, tmp_path / "model"), create_prompts(9, 4)
    for trace_count in 1, 0:
        with start_engine(directory, {"cache_dir": str(tmp_path)}, dtype="bfloat16") as llm:
            assert all(get_cache_format(layer).per_head_scales for layer in get_layers(llm))
            assert compute_logprob_errors(llm, prompts, NEW_TOKENS, source).max() < MAX_FP8_ERROR
            assert_decode_matches_prefill(llm, prompts)
            assert_attention_is_fused(llm)
            assert get_build_counts(get_report(llm))[0] == trace_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "cache_dtype"), [("ngram", "fp8"), ("draft_model", "auto"), ("eagle3", "auto")]
)
def test_verification_runs_the_fused_attention(
    start_engine, interpreted, tmp_path, method, cache_dtype
):
    directory, speculation = save_speculative_models(tmp_path, method, None, 2, **SHAPE)
    options = {"speculative_config": speculation, "kv_cache_dtype": cache_dtype}
    options["dtype"], tolerance = ("bfloat16", 0.2) if cache_dtype == "fp8" else ("float16", 0.02)
    with start_engine(directory, **options) as llm:
        if interpreted:
            interpreted.launches.clear()
        prompts = [create_prompts(4)[0] * 3, *create_prompts(3)]
        assert_greedy_decoding(llm, prompts, 2 * NEW_TOKENS, tolerance)
        report = get_report(llm)
        assert all(entry["matches"]["rope_attention"] for entry in report["ranges"])
        assert (report["steps"]["self_check_error"], report["built_after_ready"]) == (None, {})
        assert report["steps"]["whole"] > 0
        if interpreted:
            assert "verify_kernel" in interpreted.launches
            assert method == "ngram" or "decode_kernel" in interpreted.launches

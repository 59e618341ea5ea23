"""Unsupported settings are rejected by name, and a kernel that fails its self-check never runs."""

import json
import shutil

import pytest
import torch
import torch_npu
from vllm import SamplingParams

from tests.npu.serving import (
    MOE_SHAPE,
    TOLERANCE,
    compute_workload_error,
    count_warnings,
    open_npu_engine,
)
from tests.support.engines import get_report, get_worker
from tests.support.features import expect_rejection
from tests.support.w8a8 import create_quantization_config, save_w8a8
from vllm_plugin.devices.npu import attention, generations, int8_kernels, kernels, memory, moe
from vllm_plugin.worker.torch_kernels import gumbel_noise


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"dtype": "float32"}, "float32"),
        ({"quantization": "fp8"}, "fp8"),
        ({"max_num_batched_tokens": 65537}, "max_num_batched_tokens"),
    ],
)
def test_an_option_is_rejected_with_its_code(configure, options, code):
    with expect_rejection(code):
        configure(**options)


@pytest.mark.parametrize(
    ("compilation", "pattern"),
    [
        ({"backend": "inductor"}, "Inductor.*'inductor'"),
        ({"mode": 1}, "Inductor.*STOCK_TORCH_COMPILE"),
        ({"inductor_compile_config": {"debug": True}}, "Inductor.*inductor_compile_config"),
        ({"backend": "eager", "cudagraph_mode": "PIECEWISE"}, "cudagraph_mode.*'eager'"),
        ({"pass_config": {"fuse_norm_quant": True}}, "fuse_norm_quant.*NPU"),
    ],
)
def test_a_compilation_setting_is_rejected_by_name(configure, compilation, pattern):
    with expect_rejection(match=pattern):
        configure(compilation)


@pytest.mark.parametrize(
    ("name", "value"), [("TASK_QUEUE_ENABLE", "2"), ("ASCEND_LAUNCH_BLOCKING", "1")]
)
def test_a_variable_that_breaks_capture_is_rejected_only_with_graphs(
    configure, monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    with expect_rejection("graph_environment", match=f"{name}={value}"):
        configure()
    assert not configure({"cudagraph_mode": "NONE"}).compilation_config.cudagraph_mode


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}], ids=str)
def test_the_engine_process_can_resolve_the_settings_again(configure, options):
    config = configure(**options)
    before = config.compilation_config.backend, config.compilation_config.cudagraph_mode
    config.__post_init__()
    assert (config.compilation_config.backend, config.compilation_config.cudagraph_mode) == before


def test_a_float32_checkpoint_is_served_in_bfloat16(configure):
    assert configure().model_config.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "input_overrides", "code"),
    [
        ("qwen3", {"symmetric": False}, "asymmetric_int8"),
        ("qwen3", {"type": "float"}, "other_quantization"),
        ("qwen3_moe", {}, "quantized_moe"),
    ],
)
def test_other_quantisation_is_rejected(model, configure, tmp_path, family, input_overrides, code):
    shape = {"norm_topk_prob": True, **MOE_SHAPE} if family == "qwen3_moe" else {}
    config = tmp_path / "config.json"
    shutil.copy(f"{model(family, **shape)}/config.json", config)
    quantization = {"quantization_config": create_quantization_config(**input_overrides)}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantization))
    with expect_rejection(code):
        configure(model_directory=str(tmp_path))


@pytest.mark.parametrize(
    "device_name", ["Ascend310P3", "Ascend910B", "Ascend910ProA", "Ascend950PR_9579"]
)
def test_other_device_generations_are_rejected(device_name):
    generations.check_device_generation(torch.npu.get_device_name(0))
    with pytest.raises(ValueError, match=device_name):
        generations.check_device_generation(device_name)


@pytest.mark.parametrize(
    ("shape", "options", "pattern"),
    [
        ({"head_dim": 40}, {}, "head_size=40"),
        ({}, {"block_size": 16}, "block_size=16"),
        ({}, {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
    ],
)
def test_attention_outside_the_operator_limits_is_rejected(model, shape, options, pattern):
    with (
        pytest.raises(ValueError, match=pattern),
        open_npu_engine(model("qwen3", **shape), **options),
    ):
        pass


def test_unknown_router_scores_are_rejected(model, monkeypatch):
    original = moe.NpuMoEMethod.create_weights

    def create_softplus_weights(method, layer, *args, **kwargs):
        layer.scoring_func = "sqrtsoftplus"
        original(method, layer, *args, **kwargs)

    monkeypatch.setattr(moe.NpuMoEMethod, "create_weights", create_softplus_weights)
    with (
        pytest.raises(ValueError, match="sqrtsoftplus"),
        open_npu_engine(model("qwen3_moe", norm_topk_prob=True, **MOE_SHAPE)),
    ):
        pass


def test_soft_caps_are_rejected(model):
    with (
        pytest.raises(ValueError, match=r"soft.cap"),
        open_npu_engine(model("gemma2"), dtype="bfloat16"),
    ):
        pass


def test_an_off_by_one_sliding_window_fails_start_up(model, monkeypatch):
    original = attention.NpuAttention._get_kwargs

    def get_off_by_one_kwargs(layer, *tensors):
        return original(layer, *tensors) | {"pre_tokens": layer.window}

    monkeypatch.setattr(attention.NpuAttention, "_get_kwargs", get_off_by_one_kwargs)
    windows = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 0}
    with (
        pytest.raises(RuntimeError, match=r"Sliding-window .*float16"),
        open_npu_engine(model("qwen2", **windows)),
    ):
        pass


def test_incorrect_moe_routing_fails_start_up(model, monkeypatch):
    original = moe.select_experts

    def select_reversed_experts(*arguments):
        weights, topk_ids = original(*arguments)
        return weights, topk_ids.flip(1)

    monkeypatch.setattr(moe, "select_experts", select_reversed_experts)
    with (
        pytest.raises(RuntimeError, match=r"mixture-of-experts .*float16"),
        open_npu_engine(model("qwen3_moe", norm_topk_prob=True, **MOE_SHAPE)),
    ):
        pass


def test_kernels_that_fail_their_self_check_are_disabled(model, tmp_path, monkeypatch, log):
    def quantize_with_reciprocal_scales(x):
        return torch_npu.npu_swiglu_quant(x, activate_left=True, quant_mode=1)

    monkeypatch.setattr(int8_kernels, "silu_mul_dynamic_quantize", quantize_with_reciprocal_scales)
    # Layers call this op without a rule, so it falls back to its reference.
    monkeypatch.setattr(torch_npu, "npu_dynamic_quant", lambda x: 1 / 0)
    original = kernels.rope_kv_write
    monkeypatch.setattr(
        kernels,
        "rope_kv_write",
        lambda inputs, *rest: original(inputs._replace(value=inputs.key), *rest),
    )
    quantized, dequantized = save_w8a8(model("llama", attention_bias=True), tmp_path, static=False)
    with open_npu_engine(quantized) as llm:
        (entry,) = get_report(llm)["ranges"]
        failed = {
            rule for rule, reason in entry["declined"].items() if reason.startswith("self-check")
        }
        rotary_rules = {"rope_kv_write", "qk_norm_rope_kv_write", "query_rope"}
        assert failed == {"silu_mul_dynamic_quantize", *rotary_rules}
        assert count_warnings(log, " dynamic_quantize ", "ZeroDivisionError") == 1
        assert compute_workload_error(llm, dequantized) < 0.2


def test_the_host_fallback_for_gumbel_noise_samples_the_same_tokens(model, monkeypatch, log):
    def sample_tokens():
        with open_npu_engine(model("qwen3"), "eager") as llm:
            params = SamplingParams(seed=5, max_tokens=12)
            (output,) = llm.generate({"prompt_token_ids": [5, 6]}, params, use_tqdm=False)
            return output.outputs[0].token_ids

    def shift_right_via_float32(words, bits, original=gumbel_noise._shift_right):
        return original(words if words.is_cpu else words.float().int(), bits)

    with monkeypatch.context() as injected:
        injected.setattr(gumbel_noise, "_shift_right", shift_right_via_float32)
        host_tokens = sample_tokens()
    assert count_warnings(log, "noise") == 1
    gumbel_noise._get_scrambled_token_ids.cache_clear()
    assert sample_tokens() == host_tokens
    assert count_warnings(log, "noise") == 1


def test_the_kv_cache_is_capped_at_the_attention_index_limit(model, monkeypatch, log):
    block_elements = 128 * 2 * 64
    monkeypatch.setattr(memory, "MAX_CACHE_ELEMENTS", 9 * block_elements + 5)
    with open_npu_engine(model("qwen3"), "eager") as llm:
        assert [len(cache) for cache in get_worker(llm).model_runner.kv_caches] == [9] * 4
        assert count_warnings(log, "KV cache", "GiB") == 1
        assert compute_workload_error(llm) < TOLERANCE

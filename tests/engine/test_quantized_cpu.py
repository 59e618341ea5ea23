"""Quantised checkpoints on the CPU match their dequantised models, and every layer is fused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.platforms import current_platform

from tests.support.architectures import SHAPES
from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    compute_logprob_errors,
    create_prompts,
    generate_tokens,
    get_build_counts,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.models import LAYERS
from tests.support.quantized_checkpoints import Awq, CompressedTensors, Gptq, save_quantized

pytestmark = pytest.mark.skipif(current_platform.device_name != "cpu", reason="needs the CPU")
STATIC, ASYMMETRIC = {"dynamic": False, "strategy": "tensor"}, {"symmetric": False}
GROUPS, CHANNELS = {"group_size": 32}, {"strategy": "channel", "group_size": None}
ORDERED_GPTQ = Gptq(32, desc_act=True, sym=False)
W8A8 = CompressedTensors("W8A8")
# Bounds on the mean logprob error. That of W4A16 in float32 comes from its 16-bit inputs, and that
# of W8A8 from its 8-bit inputs, which the dequantised model does not have.
FLOAT32_ERROR, HALF_ERROR, INT8_ERROR = 5e-4, 0.012, 0.05
# Transformers has an error of 0.12 if compressed-tensors quantises its inputs with these scales.
STATIC_ERROR = 0.15
FORMATS = {
    "w4a16": (CompressedTensors("W4A16", GROUPS), "float32", FLOAT32_ERROR),
    "w4a16 channel": (CompressedTensors("W4A16_ASYM", CHANNELS), "float32", FLOAT32_ERROR),
    "w4a16 order": (CompressedTensors("W4A16_ASYM", GROUPS, {}, True), "float32", FLOAT32_ERROR),
    "awq": (Awq(64), "float16", HALF_ERROR / 4),
    "gptq": (Gptq(64), "bfloat16", HALF_ERROR),
    "gptq v2 channel": (Gptq(-1, True, False, "gptq_v2"), "bfloat16", HALF_ERROR),
    "w8a8 dynamic": (W8A8, "bfloat16", INT8_ERROR),
    "w8a8 dynamic asymmetric": (CompressedTensors("W8A8", {}, ASYMMETRIC), "float32", INT8_ERROR),
    "w8a8 static": (CompressedTensors("W8A8", {}, STATIC), "float16", STATIC_ERROR),
    "w8a8 static asymmetric": (
        CompressedTensors("W8A8", {"strategy": "tensor"}, STATIC | ASYMMETRIC),
        "bfloat16",
        STATIC_ERROR,
    ),
}


def open_small_engine(model_directory, dtype="float32", compilation=(), **options):
    """Return `open_engine` with few graphs, which start-up spends most of its time on."""
    settings = {"cudagraph_capture_sizes": [4, 8], **dict(compilation)}
    return open_engine(model_directory, dtype=dtype, compilation_config=settings, **options)


def assert_matches_dequantized(llm, dequantized, max_mean_error):
    """Check a chunked prefill, a short one and a padded decode batch, and that nothing compiles."""
    for lengths in [300], [3], [5, 1, 9], [2] * 7:
        error = compute_logprob_errors(llm, create_prompts(*lengths), reference=dequantized).mean()
        print(f"{lengths=}: mean error {error:.5f}")
        assert error < max_mean_error
    assert_greedy_outputs(llm, dequantized, 10 * max_mean_error)
    assert get_report(llm)["built_after_ready"] == {}


def assert_greedy_outputs(llm, dequantized, tolerance):
    """Check the tokens of a batch that takes full steps."""
    batch = create_prompts(6, 2, 11)
    for prompt, tokens in zip(batch, generate_tokens(llm, batch, 6, *[GREEDY] * 3), strict=True):
        assert_greedy_tokens(dequantized, prompt, tokens, tolerance)


def assert_every_layer_matched(report, checkpoint_format):
    """Assert that each norm, gate and residual addition is fused, in one compile range."""
    prefix = "w8a8" if getattr(checkpoint_format, "preset", None) == "W8A8" else "int4"
    (entry,) = report["ranges"]
    counts = [
        entry["matches"][f"{prefix}_{rule}"] for rule in ("linear", "gated_linear", "linear_add")
    ]
    assert counts == [LAYERS, LAYERS, 2 * LAYERS]
    assert "inductor" not in report["seconds"]
    assert report["steps"]["whole"] > 0


def count_decoder_bytes(llm):
    """Return the size of the storages of the tensors that the decoder's linear layers hold."""
    storages = {
        tensor.untyped_storage()
        for name, layer in get_worker(llm).get_model().named_modules()
        if name.endswith("_proj")
        for tensor in [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
        if torch.is_tensor(tensor)
    }
    return sum(storage.nbytes() for storage in storages)


def test_gptq_with_activation_order_matches_and_reloads(model, tmp_path):
    source = model("llama", attention_bias=True)
    quantized, dequantized = save_quantized(source, tmp_path / "first", ORDERED_GPTQ)
    with open_small_engine(quantized, dtype="bfloat16") as llm:
        assert_matches_dequantized(llm, dequantized, HALF_ERROR)
        assert_every_layer_matched(get_report(llm), ORDERED_GPTQ)
        tensors = load_file(Path(quantized, "model.safetensors"))
        stored_bytes = sum(tensor.nbytes for name, tensor in tensors.items() if "_proj" in name)
        assert stored_bytes <= count_decoder_bytes(llm) < 1.1 * stored_bytes

        source = model("llama", attention_bias=True, seed=1)
        quantized, dequantized = save_quantized(source, tmp_path / "second", ORDERED_GPTQ)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": quantized})
        llm.reset_prefix_cache()
        assert_matches_dequantized(llm, dequantized, HALF_ERROR)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_dequantized_model(model, tmp_path, name):
    checkpoint_format, dtype, max_mean_error = FORMATS[name]
    quantized, dequantized = save_quantized(model("qwen3"), tmp_path / "first", checkpoint_format)
    with open_small_engine(quantized, dtype=dtype) as llm:
        assert_matches_dequantized(llm, dequantized, max_mean_error)
        assert_every_layer_matched(get_report(llm), checkpoint_format)
        source = model("qwen3", seed=1)
        quantized, dequantized = save_quantized(source, tmp_path / "second", checkpoint_format)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": quantized})
        llm.reset_prefix_cache()
        assert_greedy_outputs(llm, dequantized, 10 * max_mean_error)


@pytest.mark.slow
def test_a_warm_start_builds_nothing_and_never_uses_another_formats_entry(model, tmp_path):
    settings = {"cache_dir": str(tmp_path / "cache")}
    cases = [ORDERED_GPTQ, Gptq(32)]
    checkpoints = [save_quantized(model("qwen3"), tmp_path / str(i), cases[i]) for i in range(2)]
    for index, is_warm in (0, False), (1, False), (0, True):
        quantized, dequantized = checkpoints[index]
        with open_small_engine(quantized, dtype="bfloat16", compilation=settings) as llm:
            assert_greedy_outputs(llm, dequantized, 10 * HALF_ERROR)
            assert (get_build_counts(get_report(llm)) == (0, 0)) == is_warm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoint_format", "intermediate_size", "max_mean_error"),
    [(W8A8, 341, INT8_ERROR), (CompressedTensors("W4A16_ASYM", CHANNELS), 328, FLOAT32_ERROR)],
    ids=["w8a8", "w4a16"],
)
def test_widths_with_a_partial_tile_match(
    model, tmp_path, checkpoint_format, intermediate_size, max_mean_error
):
    source = model("llama", intermediate_size=intermediate_size, hidden_size=200, mlp_bias=True)
    quantized, dequantized = save_quantized(source, tmp_path, checkpoint_format)
    with open_small_engine(quantized) as llm:
        assert_matches_dequantized(llm, dequantized, max_mean_error)


@pytest.mark.slow
def test_an_eager_model_with_a_quantized_lm_head_matches(model, tmp_path):
    checkpoint_format = replace(ORDERED_GPTQ, lm_head=True)
    quantized, dequantized = save_quantized(model("qwen3"), tmp_path, checkpoint_format)
    with open_engine(quantized, dtype="bfloat16", enforce_eager=True) as llm:
        errors = compute_logprob_errors(llm, create_prompts(40, 2), reference=dequantized)
        assert errors.mean() < 2 * HALF_ERROR
        assert get_worker(llm).get_model().lm_head.qweight.dtype == torch.int32


@pytest.mark.slow
def test_gemma_matches_with_sandwich_norms_and_a_gelu_gate(model, tmp_path):
    source = model("gemma3_text", **SHAPES.get("gemma3_text", {}))
    quantized, dequantized = save_quantized(source, tmp_path, CompressedTensors("W4A16", GROUPS))
    with open_small_engine(quantized) as llm:
        errors = compute_logprob_errors(llm, create_prompts(40, 2), reference=dequantized)
        assert errors.mean() < FLOAT32_ERROR


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modify", "error_pattern"),
    [
        ("mlp.down_proj.g_idx", lambda groups: groups + 1, r"g_idx.*layers.1.mlp.down_proj.*10"),
        ("mlp.down_proj.g_idx", lambda groups: groups[1:], r"down_proj.*319"),
        ("mlp.down_proj.g_idx", None, r"layers.1.mlp.down_proj.g_idx"),
        ("self_attn.k_proj.g_idx", lambda groups: groups.flip(0), r"g_idx.*qkv_proj differs"),
    ],
    ids=["range", "shape", "missing", "merged"],
)
def test_a_damaged_activation_order_is_named(model, tmp_path, name, modify, error_pattern):
    quantized, _ = save_quantized(model("qwen3"), tmp_path, ORDERED_GPTQ)
    path = Path(quantized, "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    groups = tensors.pop(f"model.layers.1.{name}")
    save_file(tensors | ({f"model.layers.1.{name}": modify(groups)} if modify else {}), path)
    with (
        pytest.raises(ValueError, match=error_pattern),
        open_small_engine(quantized, dtype="bfloat16"),
    ):
        pass


@pytest.mark.slow
def test_a_group_size_that_does_not_divide_the_inputs_is_named(model, tmp_path):
    quantized, _ = save_quantized(model("qwen3"), tmp_path, Gptq(64))
    path = Path(quantized, "config.json")
    config = json.loads(path.read_text()) | {"quantization_config": Gptq(128).create_config()}
    path.write_text(json.dumps(config))
    with (
        pytest.raises(ValueError, match="group_size=128"),
        open_small_engine(quantized, dtype="bfloat16"),
    ):
        pass

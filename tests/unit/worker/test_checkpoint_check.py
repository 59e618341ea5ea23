"""A damaged quantised checkpoint is rejected by the name of its tensor or field, on any device."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.features import expect_rejection
from tests.support.quantized_checkpoints import (
    Awq,
    BlockFp8,
    CompressedTensors,
    Gptq,
    save_quantized,
)
from vllm_plugin.patches.start_errors import UnsupportedError
from vllm_plugin.worker.checkpoint_check import WEIGHTS_FILE, check_checkpoint

SHAPE = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 384}
SHAPE |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 256}
KEY, EXPERT = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.experts.1.up_proj"
# Each format, and the tensors that a layer needs beside its weight. The first has a known shape.
FORMATS = {
    "awq": (Awq(), ["scales", "qzeros"]),
    "gptq": (Gptq(), ["scales"]),
    "w4a16": (CompressedTensors("W4A16_ASYM"), ["weight_scale", "weight_zero_point"]),
    "int8": (CompressedTensors("W8A8"), ["weight_scale"]),
    "fp8": (CompressedTensors("FP8"), ["weight_scale", "input_scale"]),
    "block fp8": (BlockFp8(), ["weight_scale_inv"]),
    "compressed block fp8": (CompressedTensors("FP8_BLOCK"), ["weight_scale"]),
    "nvfp4": (
        CompressedTensors("NVFP4"),
        ["weight_scale", "weight_global_scale", "input_global_scale"],
    ),
    "mxfp4": (CompressedTensors("MXFP4"), ["weight_scale"]),
}


@pytest.fixture
def save_checkpoint(model, tmp_path, monkeypatch):
    """Return a function from a format to the directory of a new checkpoint in that format."""
    monkeypatch.setattr("vllm_plugin.devices.support.check_config_support", lambda *_: None)
    return lambda each: Path(save_quantized(model("qwen3_moe", **SHAPE), tmp_path, each)[0])


def change_fields(directory, **fields):
    """Override fields of the `quantization_config` in `directory`."""
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] |= fields
    (directory / "config.json").write_text(json.dumps(config))


def assert_rejected(config, pattern):
    """Assert that the check raises before the weights would load."""
    with pytest.raises(UnsupportedError, match=pattern), check_checkpoint(config):
        pytest.fail("the weights were loaded")


@pytest.mark.parametrize("name", FORMATS)
def test_a_missing_or_misshapen_tensor_is_named(save_checkpoint, configure, name):
    checkpoint_format, tensor_names = FORMATS[name]
    directory = save_checkpoint(checkpoint_format)
    config, path = configure(model_directory=str(directory)), directory / WEIGHTS_FILE
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    with check_checkpoint(config):
        pass
    for layer in KEY, EXPERT:
        for key in (f"{layer}.{tensor_name}" for tensor_name in tensor_names):
            save_file({other: x for other, x in tensors.items() if other != key}, path)
            assert_rejected(config, f"{key} is missing")
        scales = tensors[key := f"{layer}.{tensor_names[0]}"]
        for damaged in scales[:-1], torch.cat([scales, scales], -1), scales[:0].flatten():
            save_file(tensors | {key: damaged}, path)
            assert_rejected(config, f"{key} has the shape {re.escape(str(list(damaged.shape)))}")


@pytest.mark.parametrize(
    ("checkpoint_format", "fields", "pattern"),
    [
        (Awq(), {"group_size": 64}, "group_size=64"),
        (Gptq(), {"group_size": -1}, "group_size=-1"),
        (Gptq(), {"bits": 8}, "bits=8"),
        (CompressedTensors("W4A16"), CompressedTensors("W8A16").create_config(), "num_bits=8"),
    ],
)
def test_a_field_that_contradicts_the_tensors_is_named(
    save_checkpoint, configure, checkpoint_format, fields, pattern
):
    change_fields(directory := save_checkpoint(checkpoint_format), **fields)
    assert_rejected(configure(model_directory=str(directory)), pattern)


@pytest.mark.parametrize(
    ("checkpoint_format", "name", "value"),
    [
        (Awq(), "bits", 0),
        (Awq(), "group_size", "128"),
        (Awq(), "version", "gemv"),
        (Gptq(), "bits", 4.0),
        (Gptq(), "group_size", 0),
        (Gptq(), "checkpoint_format", "marlin"),
        (BlockFp8(), "weight_block_size", [128, 0]),
    ],
)
def test_an_invalid_field_is_named_before_vllm_parses_it(
    model, configure, tmp_path, checkpoint_format, name, value
):
    config = json.loads(Path(model("qwen3"), "config.json").read_text())
    config["quantization_config"] = checkpoint_format.create_config() | {name: value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with expect_rejection(match=f"quantization_config.{name} is "):
        configure(model_directory=str(tmp_path), dtype="bfloat16")


def test_each_layer_may_follow_another_config_group(save_checkpoint, configure, model, tmp_path):
    other_format = CompressedTensors("W4A16", {"group_size": 32})
    directory = save_checkpoint(CompressedTensors("W4A16"))
    other, _ = save_quantized(model("qwen3_moe", **SHAPE), tmp_path / "other", other_format)
    replaced = {k: x for k, x in load_file(Path(other, WEIGHTS_FILE)).items() if KEY in k}
    tensors = {key: x.clone() for key, x in load_file(directory / WEIGHTS_FILE).items()}
    save_file(tensors | replaced, directory / WEIGHTS_FILE)
    assert_rejected(configure(model_directory=str(directory)), f"{KEY}.weight_scale")
    groups = CompressedTensors("W4A16").create_config()["config_groups"]
    groups["group_1"] = other_format.create_config()["config_groups"]["group_0"] | {
        "targets": [KEY]
    }
    change_fields(directory, config_groups=groups)
    with check_checkpoint(configure(model_directory=str(directory))):
        pass


def test_shards_that_arrive_while_the_model_loads_are_checked(save_checkpoint, configure, tmp_path):
    directory = save_checkpoint(BlockFp8())
    tensors = {key: x.clone() for key, x in load_file(directory / WEIGHTS_FILE).items()}
    del tensors[f"{EXPERT}.weight_scale_inv"]
    # Every scale is in another file than its weight.
    weight_map = {key: "scales" if "scale" in key else "weights" for key in tensors}
    (directory / f"{WEIGHTS_FILE}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for shard, parent in ("weights", directory), ("scales", tmp_path):
        save_file({k: x for k, x in tensors.items() if weight_map[k] == shard}, parent / shard)
    config = configure(model_directory=str(directory))
    with pytest.raises(UnsupportedError, match=f"{EXPERT}.*missing"), check_checkpoint(config):
        shutil.move(tmp_path / "scales", directory)
    assert (directory / "scales").exists()

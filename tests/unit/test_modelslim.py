"""A ModelSlim checkpoint is detected, and refused by name wherever it cannot be served."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.platforms import current_platform

from tests.support import modelslim
from tests.support.features import expect_rejection
from tests.support.modelslim import DESCRIPTION_FILE
from vllm_plugin import features
from vllm_plugin.devices import support
from vllm_plugin.features.modelslim import check_description
from vllm_plugin.ops.grouped_int8 import unpack_int4
from vllm_plugin.patches.start_errors import UnsupportedError
from vllm_plugin.worker.checkpoint_check import check_checkpoint

LAYER = "model.layers.0"
QUERY, DOWN = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.down_proj"
without_cuda = pytest.mark.skipif(current_platform.is_cuda(), reason="CUDA builds no such config")


@pytest.fixture(scope="module")
def intact_checkpoint(model, tmp_path_factory):
    """Return the directory of a checkpoint with static attention and a W4A8 MLP."""
    source, types = model("qwen3", num_hidden_layers=1), {"self_attn": "W8A8", "": "W4A8_DYNAMIC"}
    return modelslim.save_modelslim(source, tmp_path_factory.mktemp("modelslim"), types)[0]


@pytest.fixture
def checkpoint(intact_checkpoint, tmp_path):
    """Return a copy of that checkpoint, which a test may change."""
    return Path(shutil.copytree(intact_checkpoint, tmp_path / "model"))


@pytest.fixture
def configure_anywhere(configure, monkeypatch):
    """Return a function from a directory to its config, which the device does not get to reject."""
    monkeypatch.setattr(support, "check_config_support", lambda *_: None)
    return lambda directory: configure(model_directory=str(directory))


def update_config(directory, **fields):
    """Set `fields` in the config.json in `directory`."""
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.skipif(current_platform.device_name == "npu", reason="the NPU serves it")
@pytest.mark.parametrize("quantization", [None, "ascend"])
def test_other_devices_reject_the_checkpoint(configure, checkpoint, quantization):
    with expect_rejection("modelslim", match="ModelSlim.*Ascend"):
        configure(model_directory=str(checkpoint), quantization=quantization)


CUDA_SCRIPT = """
import pathlib, sys
from tests.support.fake_nvml import install_fake_nvml
install_fake_nvml(pathlib.Path(sys.argv[2]))
from vllm import EngineArgs
EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
"""


@pytest.mark.slow
@pytest.mark.skipif(current_platform.device_name != "cpu", reason="it simulates a GPU")
def test_the_cuda_platform_rejects_the_checkpoint(checkpoint, tmp_path):
    command = [sys.executable, "-c", CUDA_SCRIPT, checkpoint, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode and re.search("CUDA device .* ModelSlim", result.stderr)


@without_cuda
@pytest.mark.parametrize(
    "section", [None, {"quant_method": "fp8"}, {"model_quant_type": "W8A8"}], ids=str
)
def test_the_description_overrides_config_json(configure_anywhere, checkpoint, section):
    if section:
        update_config(checkpoint, quantization_config=section)
    config = configure_anywhere(checkpoint)
    assert config.quant_config.get_layer_type(f"{LAYER}.self_attn.qkv_proj") == "W8A8"
    assert config.quant_config.get_layer_type(f"{LAYER}.mtp_block.mlp.down_proj") == "W4A8_DYNAMIC"
    features.reject_unsupported(config, "npu")
    with pytest.raises(features.UnsupportedFeatureError, match=r"CUDA.*ModelSlim"):
        features.reject_unsupported(config, "cuda")


@pytest.mark.slow
def test_a_checkpoint_in_the_hubs_cache_is_detected(checkpoint, tmp_path):
    repository, revision = tmp_path / "models--owner--name", "0" * 40
    shutil.copytree(checkpoint, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    script = "from vllm.config import ModelConfig as M; print(M('owner/name').quantization)"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split()[-1] == "ascend"


def test_the_flag_needs_a_description(configure):
    with expect_rejection(match=f"{DESCRIPTION_FILE}.*without --quantization"):
        configure(quantization="ascend")


def test_another_method_is_rejected(configure, checkpoint):
    with expect_rejection(match="ModelSlim.*without --quantization"):
        configure(model_directory=str(checkpoint), quantization="fp8")


@pytest.mark.parametrize("new_name", ["quant_model_description_w8a8.json", "backup.json"])
def test_a_checkpoint_without_that_file_is_not_taken_for_unquantised(
    configure, checkpoint, new_name
):
    (checkpoint / DESCRIPTION_FILE).rename(checkpoint / new_name)
    if new_name == "backup.json":
        update_config(checkpoint, quantization_config={"model_quant_type": "W8A8"})
    with expect_rejection(match=f"{DESCRIPTION_FILE}.*(Rename {new_name}|Restore)"):
        configure(model_directory=str(checkpoint))


@pytest.mark.parametrize("text", ['{"a.weight": "W8', "[]", ""])
def test_a_damaged_description_is_named(configure, checkpoint, text):
    (checkpoint / DESCRIPTION_FILE).write_text(text)
    with expect_rejection(match=f"{DESCRIPTION_FILE} .*JSON"):
        configure(model_directory=str(checkpoint))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{QUERY}.weight", "W8A16"),
        (f"{QUERY}.weight", "w8a8"),
        (f"{QUERY}.weight", None),
        (f"{QUERY}.weight", ["W8A8"]),
        (f"{DOWN}.weight_scale_second", "W4A8_DYNAMIC"),
        (f"{LAYER}.self_attn.k_proj.kv_cache_scale", "C8"),
        (f"{LAYER}.self_attn.quant_type", "FP8_DYNAMIC"),
        (f"{LAYER}.self_attn.kv_b_proj.weight", "W8A8"),
        (f"{LAYER}.mlp.experts.3.up_proj.weight", "W8A8"),
        (f"{LAYER}.mlp.experts.3.up_proj.weight_scale", "W8A8_DYNAMIC"),
        (f"{LAYER}.input_layernorm.module.weight", "FLOAT"),
        ("lm_head.weight", "W8A8_DYNAMIC"),
        ("kv_cache_type", "C8"),
        ("fa_quant_type", "FAKQuant"),
        ("indexer_quant_type", "INT8_DYNAMIC"),
        ("metadata", {"quarot": {"heads_rotation": {}}}),
        ("group_size", 256),
        ("version", "0"),
    ],
    ids=str,
)
def test_an_unsupported_entry_is_named(intact_checkpoint, name, value):
    description = modelslim.load_description(intact_checkpoint) | {"kv_cache_type": None}
    check_description(description, "model")
    with pytest.raises(UnsupportedError, match=re.escape(f"{name} is {value!r}")):
        check_description(description | {name: value}, "model")


@pytest.mark.skipif(current_platform.device_name != "npu", reason="the others reject every type")
def test_an_unknown_type_is_rejected_with_the_config(configure, checkpoint):
    description = modelslim.load_description(checkpoint) | {f"{QUERY}.weight": "W4A4_DYNAMIC"}
    modelslim.save_description(checkpoint, description)
    with expect_rejection(match="q_proj.weight is 'W4A4_DYNAMIC'"):
        configure(model_directory=str(checkpoint))


@without_cuda
def test_a_damaged_tensor_is_named_before_the_weights_load(configure_anywhere, checkpoint):
    config, tensors = configure_anywhere(checkpoint), modelslim.load_tensors(checkpoint)
    with check_checkpoint(config):
        pass
    for name, change, message in [
        (f"{QUERY}.quant_bias", None, "is missing"),
        (f"{QUERY}.weight", None, "is missing"),
        (f"{LAYER}.input_layernorm.weight", None, "is missing"),
        (f"{QUERY}.deq_scale", lambda x: x[1:], r"has the shape \[255\].* 256 values"),
        (f"{DOWN}.weight_scale", lambda x: x.repeat(1, 2), r"has the shape \[192, 2\]"),
        (f"{QUERY}.weight", torch.Tensor.half, "has the dtype F16.* W8A8"),
        ("lm_head.weight", torch.Tensor.char, "has the dtype I8.* FLOAT"),
    ]:
        damaged = {key: tensor for key, tensor in tensors.items() if key != name}
        modelslim.save_tensors(
            checkpoint, damaged | ({name: change(tensors[name])} if change else {})
        )
        with pytest.raises(UnsupportedError, match=f"{name} {message}"), check_checkpoint(config):
            pytest.fail("The weights would load.")


@given(st.lists(st.tuples(st.integers(-8, 7), st.integers(-8, 7)), min_size=1))
def test_the_low_bits_of_a_byte_are_its_first_value(pairs):
    packed = torch.tensor([16 * high + low % 16 for low, high in pairs], dtype=torch.int8)
    assert unpack_int4(packed).tolist() == [value for pair in pairs for value in pair]

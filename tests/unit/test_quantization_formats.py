"""Each `quantization_config` and `--quantization` value maps to its rows of the feature table."""

import pytest

from tests.support.features import MOE, Deployment, create_vllm_config
from tests.support.quantized_checkpoints import Awq, BlockFp8, CompressedTensors, Gptq
from vllm_plugin.features.quantization import OTHER, classify_quantization, has_cache_scheme

FP8 = {"quant_method": "fp8", "activation_scheme": "static"}


def describe_preset(preset, **overrides):
    return CompressedTensors(preset, **overrides).create_config()


def describe_modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | fields


@pytest.fixture
def configure_format(tmp_path, monkeypatch):
    """Return a function that builds the config of a checkpoint, or of online quantisation."""
    monkeypatch.setattr("vllm_plugin.devices.support.check_config_support", lambda *_: None)

    def build_config(settings, family="qwen3", shape=(), **options):
        if isinstance(settings, str):
            deployment = Deployment({"quantization": settings}, family, dict(shape))
        else:
            deployment = Deployment(options, family, dict(shape, quantization_config=settings))
        return create_vllm_config(deployment, tmp_path)

    return build_config


MIXED_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
CASES = {
    "fp8": (FP8, {"fp8"}),
    "online fp8": ("fp8_per_channel", {"fp8"}),
    "compressed fp8": (describe_preset("FP8_DYNAMIC"), {"fp8"}),
    "block fp8": (BlockFp8().create_config(), {"block_fp8"}),
    "compressed block fp8": (describe_preset("FP8_BLOCK"), {"block_fp8"}),
    "smaller blocks": (BlockFp8().create_config() | {"weight_block_size": [64, 64]}, {OTHER}),
    "awq": (Awq().create_config(), {"awq"}),
    "gptq": (Gptq().create_config(), {"gptq"}),
    "mixed gptq": (Gptq().create_config() | {"dynamic": {"+:a": {"bits": 8}}}, {"gptq", "w8a16"}),
    "w4a16": (describe_preset("W4A16_ASYM"), {"w4a16"}),
    "w8a16": (describe_preset("W8A16"), {"w8a16"}),
    "int8": (describe_preset("W8A8"), {"int8"}),
    "w4a8": (describe_preset("W4A8"), {OTHER}),
    "nvfp4": (describe_preset("NVFP4A16"), {"nvfp4"}),
    "mxfp4": (describe_preset("MXFP4"), {"mxfp4"}),
    "mxfp8": (describe_preset("MXFP8"), {OTHER}),
    "modelopt nvfp4": (describe_modelopt("NVFP4"), {"nvfp4"}),
    "modelopt blocks": (describe_modelopt("FP8_PB_WO"), {"block_fp8"}),
    "mixed modelopt": (
        describe_modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS),
        {"fp8", "nvfp4"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_dense_model_has_the_row_of_each_format(configure_format, name):
    settings, codes = CASES[name]
    assert classify_quantization(configure_format(settings)) == codes


@pytest.mark.parametrize(
    ("name", "code"), [("block fp8", "fp8_moe"), ("awq", "quantized_moe"), ("mxfp8", OTHER)]
)
def test_an_moe_model_has_rows_of_its_own(configure_format, name, code):
    assert classify_quantization(configure_format(CASES[name][0], **MOE)) == {code}


def test_a_cache_scheme_applies_unless_an_option_sets_the_dtype(configure_format):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    settings = describe_preset("FP8_DYNAMIC") | {"kv_cache_scheme": scheme}
    assert has_cache_scheme(configure_format(settings))
    assert not has_cache_scheme(configure_format(settings, kv_cache_dtype="bfloat16"))

"""Qwen3.5 gets vLLM's compiled class on CUDA exactly when the plugin's pipeline serves it."""

import pytest

from tests.cuda.host.test_start_up import run_module
from vllm_plugin.patches.compiled_models import COMPILED_MODULE, UNCOMPILED_MODULE


@pytest.mark.slow
def test_only_the_plugins_pipeline_replaces_the_class_and_breakable_graphs(tmp_path):
    compiled = [COMPILED_MODULE, "VLLM_COMPILE", False]
    stock = [f"{UNCOMPILED_MODULE}.nvidia.model", "NONE", True]
    expected = dict.fromkeys(["default", "moe", "not breakable"], compiled)
    expected |= dict.fromkeys(["breakable", "eager", "inductor", "lora"], stock)
    assert run_module("resolve_model_class", tmp_path, tmp_path) == expected

"""On CUDA a deployment gets the plugin's pipeline, or falls back to exactly stock vLLM's config."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.features import DEPLOYMENTS
from vllm_plugin.features.table import TABLE

FEATURE_NAMES = {feature.code: feature.name for group in TABLE.values() for feature in group}
# The plugin's worker and scheduler add full-step graphs to either pipeline.
PLUGIN_FIELDS = "worker_cls", "scheduler_cls"
PER_START_FIELDS = "instance_id", "_port", "_port_list", "_buffer_name"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return the output of `configure_features`, with the plugin and without it."""
    directory = tmp_path_factory.mktemp("cuda")
    command = [sys.executable, "-m", "tests.cuda.host.configure_features", directory]
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    environments = environment, environment | {"VLLM_PLUGINS": ""}
    outputs = (subprocess.check_output(command, env=each) for each in environments)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def list_enabled_passes(result):
    """Return the fields of `pass_config` that are True."""
    settings = result["settings"].items()
    return {key for key, value in settings if ".pass_config." in key and value == "True"}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_deployment_is_fused_or_configured_as_in_stock_vllm(results, name):
    plugin, stock = (each[name] for each in results)
    if (code := DEPLOYMENTS[name].cuda_fallback) is None:
        assert plugin["settings"]["compilation_config.backend"] == "'splice'"
        assert plugin["log"] == []
        assert list_enabled_passes(plugin) <= list_enabled_passes(stock)
        return
    (line,) = plugin["log"]
    assert FEATURE_NAMES[code] in line
    changed = {key for key, value in stock["settings"].items() if plugin["settings"][key] != value}
    assert not [key for key in changed if not key.endswith(PLUGIN_FIELDS + PER_START_FIELDS)]


def test_sleep_mode_keeps_the_plugins_pipeline(results):
    assert results[0]["sleep mode"]["settings"]["compilation_config.backend"] == "'splice'"

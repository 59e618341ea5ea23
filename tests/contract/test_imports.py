"""Importing the plugin changes no global state of vLLM, torch, Triton or Python."""

import ast
import gc
import json
import logging
import os
import re
import subprocess
import sys

import pytest
import torch
from triton import knobs
from vllm.config import CompilationConfig

from tests.contract import global_state, sources
from tests.support import REPOSITORY_ROOT

# The entries of our own torch ops and Triton kernels in their libraries' registries.
OWN_DEFINITION = re.compile(r"^op splice::|\['?splice[:/.']|_registry\['vllm_plugin\.")
# The extensions that some device's modules need, and that a machine may lack.
DEVICE_EXTENSIONS = {"torch_npu", "_C_stable_libtorch"}


@pytest.fixture(scope="module")
def import_results():
    """Return the output of `global_state`, from a process in which vLLM loads no plugin."""
    command = [sys.executable, "-m", global_state.__name__]
    environment = os.environ | {"VLLM_PLUGINS": ""}
    output = subprocess.check_output(command, env=environment, cwd=REPOSITORY_ROOT)
    return json.loads(output.splitlines()[-1])


def test_importing_every_module_only_defines_our_ops_and_kernels(import_results):
    assert import_results["preloaded"] == []
    assert "op splice::linear" in import_results["changes"]
    assert [name for name in import_results["changes"] if not OWN_DEFINITION.search(name)] == []


def test_a_module_that_cannot_import_here_calls_nothing_for_its_effect(import_results):
    assert set(import_results["missing"].values()) <= DEVICE_EXTENSIONS
    calls = [
        f"{module}:{node.lineno}"
        for module in import_results["missing"]
        for node in sources.parse_module(module).body
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    ]
    assert calls == []


def test_a_snapshot_detects_each_kind_of_change(monkeypatch):
    before = global_state.take_snapshot()
    monkeypatch.setattr(CompilationConfig, "init_backend", print)
    monkeypatch.setattr(gc, "freeze", print)
    monkeypatch.setattr(logging.getLogger("vllm.contract"), "filters", [bool])
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", print)
    monkeypatch.setenv("SPLICE_CONTRACT", "1")
    with torch.compiler.config.patch(force_disable_caches=True):
        changes = global_state.list_changes(before, global_state.take_snapshot())
    assert set(changes) >= {
        "vllm.config.compilation.CompilationConfig.init_backend",
        "gc.freeze",
        "logger vllm.contract",
        "triton.knobs.runtime.jit_post_compile_hook",
        "os.environ[SPLICE_CONTRACT]",
        "torch.compiler.config:force_disable_caches",
    }

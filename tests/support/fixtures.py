"""The pytest fixtures of every suite."""

import json
import logging
import signal
from types import SimpleNamespace
from unittest.mock import patch

import pytest


@pytest.fixture(scope="session", autouse=True)
def _inspect_models_in_process():
    """Inspect model classes in this process, since vLLM's subprocess takes eight seconds."""
    with patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        yield


@pytest.fixture(scope="session", autouse=True)
def _skip_gpu_discovery():
    """Without a GPU, stop torch from searching for NVML again, which is 10% of Dynamo's time."""
    import torch

    with pytest.MonkeyPatch.context() as monkeypatch:
        if not torch.cuda.is_available():
            monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 0)
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function from a model family to the directory of a small seeded checkpoint."""
    from tests.support.models import save_random_model

    directories = {}

    def get_model_directory(family, **overrides):
        key = family, repr(overrides)
        if key not in directories:
            directories[key] = str(tmp_path_factory.mktemp(family))
            save_random_model(directories[key], family, **overrides)
        return directories[key]

    return get_model_directory


@pytest.fixture
def log(caplog):
    """Return `caplog`, capturing vLLM's and the plugin's records from INFO up."""
    caplog.set_level(logging.INFO, "vllm")
    return caplog


@pytest.fixture
def moving_mlp(monkeypatch):
    """Insert a splitting op with an unstable output address into Qwen3, and return its setting."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    from tests.support.moving_output_op import copy_to_new_address

    forward = Qwen3MLP.forward
    monkeypatch.setattr(Qwen3MLP, "forward", lambda mlp, x: forward(mlp, copy_to_new_address(x)))
    return {"splitting_ops": ["splice_tests::copy_to_new_address"]}


@pytest.fixture
def configure(model):
    """Return a function that builds a `VllmConfig`, as start-up does before loading weights."""
    from vllm import EngineArgs

    def build_config(compilation=None, model_directory=None, **options):
        options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 256} | options
        return EngineArgs(
            model_directory or model("qwen3"), compilation_config=compilation or {}, **options
        ).create_engine_config()

    return build_config


@pytest.fixture
def splice(capsys):
    """Return a function that runs `vllm-splice`. Its output is `text`, and with --json `data`."""

    from vllm_plugin.cli.__main__ import main

    def run_command(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise KeyboardInterrupt  # The command handled a signal that was meant for pytest.
        text, errors = capsys.readouterr()
        assert "Traceback" not in text + errors
        data = json.loads(text) if "--json" in arguments and text else None
        return SimpleNamespace(status=status, text=text, errors=errors, data=data)

    return run_command


@pytest.fixture(scope="module")
def interpreted():
    """Run Triton kernels in the interpreter and yield its memory watcher, or None on a GPU."""
    from tests.support import triton_interpreter

    if not triton_interpreter.ACTIVE:
        yield None
        return
    with triton_interpreter.patch_interpreter() as watcher:
        yield watcher

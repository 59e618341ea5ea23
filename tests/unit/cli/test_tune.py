"""`tune` where it starts no engine. tests/cuda/engine runs a search."""

import pytest
from vllm.platforms import current_platform

from vllm_plugin.cli import tune


@pytest.fixture
def run_tune(splice, model, monkeypatch):
    """Return a function that runs the command in this process, on a device with a timer or not."""
    monkeypatch.setattr(tune, "call_in_subprocess", lambda run, *args, verbose: (run(*args), ""))

    def run_command(*flags, has_timer=True):
        monkeypatch.setattr(type(current_platform), "has_kernel_timer", has_timer)
        return splice("tune", model("qwen3"), "--skip-tokenizer-init", *flags, "--json")

    return run_command


@pytest.mark.parametrize("limit", ["0", "-1", "inf", "nan", "5m"])
def test_an_invalid_time_limit_is_named(splice, limit):
    result = splice("tune", "model", f"--time-limit={limit}")
    assert result.status == 2 and "--time-limit" in result.errors and limit in result.errors


def test_the_model_is_required(splice):
    result = splice("tune")
    assert result.status == 2 and "MODEL" in result.errors


def test_a_device_without_a_timer_has_nothing_to_tune(run_tune):
    result = run_tune(has_timer=False)
    assert result.status == 0 and current_platform.device_type in result.data["nothing_to_tune"]


def test_vllms_own_pipeline_has_nothing_to_tune(run_tune):
    result = run_tune("-cc.backend=inductor")
    assert result.status == 0 and "pipeline" in result.data["nothing_to_tune"]


def test_results_that_no_start_would_use_are_an_error(run_tune, tmp_path, monkeypatch):
    result = run_tune("--additional-config.splice.kernel_selection=static")
    assert result.status == 2 and "kernel_selection=static" in result.data["error"]
    (tmp_path / "file").touch()
    result = run_tune(f"-cc.cache_dir={tmp_path / 'file'}")
    assert result.status == 2 and str(tmp_path / "file") in result.data["error"]
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    result = run_tune()
    assert result.status == 2 and "VLLM_DISABLE_COMPILE_CACHE" in result.data["error"]

"""A broken torch_npu install gets an error with the remedy. Each case is a new interpreter."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch_npu

from tests.npu.serving import needs_fake_cann

PRINT_REASON = (
    "from vllm_plugin.devices.npu import install; print(install.get_npu_unavailable_reason())"
)


def run_python(code, **changes):
    """Run `code` in a new interpreter. A variable whose change is None is unset."""
    environment = {
        name: value for name, value in (os.environ | changes).items() if value is not None
    }
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def get_environment_without_cann(autoload):
    """Return the variables that expose the real torch_npu wheel and none of CANN's libraries."""
    site = Path(torch_npu.__file__).parents[1]
    return {
        "PYTHONPATH": str(site),
        "LD_LIBRARY_PATH": None,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload,
    }


@pytest.mark.slow
def test_configuring_an_engine_does_not_initialize_the_device(model):
    code = f"""if True:
        import torch, vllm
        vllm.EngineArgs({model("qwen3")!r}, skip_tokenizer_init=True).create_engine_config()
        print(type(vllm.platforms.current_platform).__name__, torch.npu.is_initialized())
    """
    result = run_python(code)
    assert result.stdout.split()[-2:] == ["SpliceNpuPlatform", "False"], result.stderr


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torch_npu_is_not_imported_beside_a_cuda_build():
    reason = run_python(PRINT_REASON, **get_environment_without_cann("0")).stdout
    assert "CUDA" in reason and "whl/cpu" in reason


@needs_fake_cann
def test_missing_cann_libraries_are_reported_with_the_remedy():
    cpu_build = "import torch; torch.version.cuda = None"
    reason = run_python(f"{cpu_build}; {PRINT_REASON}", **get_environment_without_cann("0")).stdout
    assert "torch_npu" in reason and "set_env.sh" in reason
    # By default `import torch` stops before any plugin runs, and names the variable set above.
    error = run_python(PRINT_REASON, **get_environment_without_cann("1")).stderr
    assert "libhccl.so" in error and "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in error


def test_the_extra_cannot_resolve_to_a_cuda_build(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    (pin,) = [name for name in project["optional-dependencies"]["npu"] if name.startswith("torch=")]
    assert pin == f"torch=={torch_npu.__version__.partition('.post')[0]}+cpu"


@pytest.mark.slow
def test_a_script_exits_without_a_traceback_while_its_engine_is_alive(model):
    code = f"""if True:
        import sys, vllm
        from tests.support.engines import DEFAULT_OPTIONS
        options = DEFAULT_OPTIONS | dict(dtype="float16", enforce_eager=True)
        llm = vllm.LLM({model("qwen3")!r}, **options)
        print("exiting", file=sys.stderr)
    """
    result = run_python(code)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr.partition("exiting\n")[2]

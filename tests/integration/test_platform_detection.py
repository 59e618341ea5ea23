"""The choice of platform. Each case runs in a new process, with fake packages on its path."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support.fork_server import start_fork_server
from tests.support.marks import cpu_only

EXPECTED_PLATFORM = "SpliceCudaPlatform" if torch.cuda.is_available() else "SpliceCpuPlatform"
PRINT_PLATFORM = (
    "from vllm.platforms import current_platform; print(type(current_platform).__name__)"
)
PRINT_PLUGIN_CHOICE = "import vllm_plugin; print(vllm_plugin.platform_plugin())"


@pytest.fixture(scope="module")
def run_in_fork():
    """Yield the function of one fork server for all tests."""
    with start_fork_server() as run_code:
        yield run_code


@pytest.fixture
def run_python(tmp_path, run_in_fork):
    """Return a function that runs code in a new process, with `files` on its path.

    The process has already imported torch, unless `use_fork` is False.
    """

    def run_code(code, files=(), use_fork=True, **environment):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        path = os.pathsep.join([str(tmp_path), *sys.path])
        environment = os.environ | {"PYTHONPATH": path, "VLLM_CONFIGURE_LOGGING": "1"} | environment
        if use_fork:
            return run_in_fork(code, environment)
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )

    return run_code


def create_distribution(name, version):
    """Return the files that make `name` look installed at `version`."""
    return {f"{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}


def test_the_package_imports_neither_vllm_nor_torch(run_python):
    code = "import sys, vllm_plugin; print({'vllm', 'torch'} & set(sys.modules))"
    assert run_python(code, use_fork=False).stdout == "set()\n"


def test_importing_a_platform_module_installs_no_log_filter(run_python):
    code = "import logging, vllm_plugin.devices.platform"
    code += "; print(logging.getLogger('vllm.config.scheduler').filters)"
    assert run_python(code, VLLM_PLUGINS="").stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    "first_module",
    [
        "vllm_plugin.devices.cpu.platform",
        "vllm_plugin.config.resolution",
        "vllm_plugin.features",
        "vllm_plugin.ops.fused",
        "vllm.config",
    ],
)
def test_import_order_does_not_change_the_choice(run_python, first_module):
    result = run_python(f"import {first_module}; {PRINT_PLATFORM}")
    assert result.stdout.split()[-1] == EXPECTED_PLATFORM, result.stderr


def test_one_log_line_names_the_platform(run_python):
    configure = "vllm.logger.configure_logging(vllm.config.LoggingConfig())"
    result = run_python(f"import vllm.config; {configure}; {configure}", use_fork=False)
    (line,) = [line for line in result.stdout.splitlines() if "vllm-splice" in line]
    assert ("CUDA" if torch.cuda.is_available() else "CPU") in line


def test_another_platform_plugin_takes_precedence(run_python):
    files = create_distribution("other", "1") | {
        "other-1.dist-info/entry_points.txt": "[vllm.platform_plugins]\nother = other:claim\n",
        "other.py": "def claim(): return 'vllm.platforms.interface.UnspecifiedPlatform'",
    }
    result = run_python(PRINT_PLATFORM, files)
    assert result.stdout.split()[-1] == "UnspecifiedPlatform"
    assert len(re.findall("vllm-splice.*'other'", result.stderr)) == 1
    assert (
        run_python(PRINT_PLATFORM, files, VLLM_PLUGINS="splice").stdout.split()[-1]
        == EXPECTED_PLATFORM
    )


FAKE_AMDSMI = (
    "amdsmi_init = amdsmi_shut_down = lambda: None\namdsmi_get_processor_handles = lambda: [0]"
)


@pytest.mark.parametrize(
    ("files", "hardware"),
    [
        ({"amdsmi.py": FAKE_AMDSMI}, "ROCm"),
        ({"libtpu.py": ""}, "TPU"),
        (create_distribution("vllm", "0.36.0+cpu"), "CPU"),
    ],
)
def test_the_plugin_is_inactive_on_other_hardware(run_python, files, hardware):
    result = run_python(PRINT_PLUGIN_CHOICE, files)
    assert result.stdout.split()[-1] == "None"
    assert re.search(f"vllm-splice.*{hardware}", result.stderr)


def test_an_unsupported_vllm_gets_one_message(run_python):
    result = run_python(PRINT_PLATFORM, create_distribution("vllm", "0.37.1"))
    assert result.returncode != 0
    assert len(re.findall(r"0\.36\.x.*0\.37\.1", result.stderr)) == 1
    assert "Traceback" not in result.stderr


def test_settings_made_before_any_engine_keep_their_values(run_python):
    code = """
from vllm.config import CompilationConfig, PassConfig
passes = PassConfig(fuse_rope_kvcache=True)
from vllm_plugin.patches.compilation_settings import get_overwritten_flags
print(passes.fuse_rope_kvcache or "fuse_rope_kvcache" in get_overwritten_flags(passes))
CompilationConfig(cudagraph_mode="x")
"""
    result = run_python(code)
    assert result.stdout.split()[-1] == "True"
    assert re.search("cudagraph_mode.*'X'.*PIECEWISE", result.stderr)


def create_device_node(tmp_path):
    """Return code that makes a file in `tmp_path` count as the Ascend driver's device node."""
    (tmp_path / "davinci0").touch()
    module = "from vllm_plugin.devices.npu import install"
    return f"{module}; install.DEVICE_NODES = {str(tmp_path / 'davinci[0-9]*')!r}"


@cpu_only
def test_an_unusable_npu_is_an_error_instead_of_selecting_the_cpu(run_python, tmp_path):
    code = f"{create_device_node(tmp_path)}; {PRINT_PLATFORM}"
    result = run_python(code)
    assert result.returncode != 0
    assert re.search("torch_npu.*ASCEND_RT_VISIBLE_DEVICES", result.stderr)
    assert "pip install '.[npu]'" in result.stderr
    assert run_python(code, ASCEND_RT_VISIBLE_DEVICES="").stdout.split()[-1] == EXPECTED_PLATFORM

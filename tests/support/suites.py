"""A pytest plugin that omits the suites which this process cannot run, and reports each one."""

import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.support import REPOSITORY_ROOT


class Requirement(NamedTuple):
    """What a suite needs of its process, and the command that provides it."""

    description: str
    is_met: Callable[[], bool]
    command: str


def _uses_interpreter():
    return os.environ.get("TRITON_INTERPRET") == "1"


def _get_accelerator_type():
    import torch

    return getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)


def _can_launch_triton():
    return _uses_interpreter() or _get_accelerator_type() == "cuda"


REQUIREMENTS = {
    "tests/kernels/cuda": Requirement(
        "a GPU or Triton's interpreter", _can_launch_triton, "make test-kernels"
    ),
    "tests/kernels/torch_kernels": Requirement(
        "Triton's interpreter", _uses_interpreter, "make test-kernels"
    ),
    "tests/cuda/engine": Requirement(
        "a GPU or Triton's interpreter", _can_launch_triton, "make test-cuda"
    ),
    "tests/npu": Requirement(
        "torch_npu, which cannot share a process with another device",
        lambda: importlib.util.find_spec("torch_npu") is not None,
        "make test-npu",
    ),
    "tests/distributed": Requirement(
        "the CPU platform",
        lambda: _get_accelerator_type() is None,
        "CUDA_VISIBLE_DEVICES= pytest tests/distributed",
    ),
}
_OMITTED_SUITES = pytest.StashKey[set[str]]()


def pytest_ignore_collect(collection_path, config):
    """Omit each file of a suite whose requirement is not met."""
    for suite, requirement in REQUIREMENTS.items():
        if collection_path.is_relative_to(REPOSITORY_ROOT / suite) and not requirement.is_met():
            config.stash.setdefault(_OMITTED_SUITES, set()).add(suite)
            return True
    return None


def pytest_terminal_summary(terminalreporter, config):
    """Print each omitted suite and the count of slow tests, with the command that runs them."""
    requested_paths = [config.invocation_params.dir / argument for argument in config.args]
    for suite in sorted(config.stash.get(_OMITTED_SUITES, ())):
        # pytest also visits the siblings of a requested directory.
        if any((REPOSITORY_ROOT / suite).is_relative_to(path) for path in requested_paths):
            description, _, command = REQUIREMENTS[suite]
            terminalreporter.line(f"OMITTED {suite}: it needs {description}. Run `{command}`.")
    deselected = terminalreporter.stats.get("deselected", [])
    if slow_count := sum(item.get_closest_marker("slow") is not None for item in deselected):
        terminalreporter.line(
            f"OMITTED {slow_count} slow tests. Run `make test-all`, or add -m ''."
        )

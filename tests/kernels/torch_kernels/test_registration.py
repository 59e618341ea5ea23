"""Registration of the kernel overrides, and the harness that tests them."""

from tests.kernels.torch_kernels.harness import simulate_device

# isort: split
import importlib
import pkgutil
from pathlib import Path

import pytest
import torch
from vllm.triton_utils import dispatcher

from vllm_plugin.worker.torch_kernels import OVERRIDES, register_overrides


def test_every_override_is_checked_against_triton():
    checked = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        for test in vars(importlib.import_module(f"{__package__}.{path.stem}")).values():
            checked.update(getattr(test, "__dict__", {}).get("checked_kernels", ()))
    assert checked == {name.rpartition(".")[2] for name in OVERRIDES}


# vLLM scans every loaded module for references to the kernels.
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_register_installs_each_override_once(monkeypatch):
    def get_installed():
        return {name: pkgutil.resolve_name(name) for name in OVERRIDES}

    monkeypatch.setattr(dispatcher, "_registry", {})
    for name, original in get_installed().items():
        # Restores the original at teardown.
        monkeypatch.setattr(name, original)

    register_overrides()
    first = get_installed()
    assert {name: kernel.func for name, kernel in first.items()} == OVERRIDES
    register_overrides()
    assert get_installed() == first


@pytest.mark.parametrize(
    "read",
    [int, bool, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, lambda x: x[x > 0]],
)
def test_simulate_device_rejects_a_host_read(read):
    tensor = torch.ones(1)
    with simulate_device():
        assert not tensor.is_cpu
        with pytest.raises(AssertionError):
            read(tensor)

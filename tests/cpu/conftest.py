"""Fixtures of the CPU kernels' tests."""

import pytest
import torch

from vllm_plugin.devices.cpu import native


@pytest.fixture(scope="module", params=native.get_supported_isas())
def each_isa(request):
    """Run a module's tests once for each instruction set of this CPU, on one thread."""
    previous_isa, num_threads = native.get_active_isa(), torch.get_num_threads()
    native.set_active_isa(request.param)
    torch.set_num_threads(1)
    yield
    native.set_active_isa(previous_isa)
    torch.set_num_threads(num_threads)

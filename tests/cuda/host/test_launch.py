"""What a `Launcher` caches for its fast path."""

import gc
import weakref

import torch

from vllm_plugin.devices.cuda.kernels.launch import Launcher
from vllm_plugin.devices.cuda.parallel_compile import compile_only
from vllm_plugin.report import Report


class FakeCudaTensor(torch.Tensor):
    """A tensor that claims to be on a GPU: `Launcher` caches only kernels launched on one."""

    is_cuda = True


ARGUMENTS = (1, 1), 1, ((torch.zeros(8).as_subclass(FakeCudaTensor),),), ()


def empty_kernel(count, out, USE_PDL):
    """Do nothing, with the parameters that a `Launcher` passes."""


def test_a_launcher_neither_caches_nor_launches_in_compile_only_mode(gpu):
    launcher, report = Launcher(empty_kernel), Report("cuda", "splice")
    with compile_only(report):
        launcher(*ARGUMENTS)
    assert not launcher._compiled
    launcher(*ARGUMENTS)
    assert launcher._compiled
    with compile_only(report):
        launcher(*ARGUMENTS)
    assert gpu.launches == ["empty_kernel"]


def test_a_launcher_retains_a_kernel_that_triton_has_dropped(gpu):
    """Triton unloads a kernel's code when it is freed, which would invalidate the cached handle."""
    launcher = Launcher(empty_kernel)
    launcher(*ARGUMENTS)
    (kernel_reference,) = map(weakref.ref, launcher._kernel.device_caches[gpu.device][0].values())
    launcher._kernel.device_caches.clear()
    gc.collect()
    assert kernel_reference() is not None
    launcher._compiled.clear()
    gc.collect()
    assert kernel_reference() is None

"""CPU workers with injected errors, which `doctor` and `bench` must detect."""

import os
import signal
from dataclasses import replace

from vllm_plugin.devices.cpu import kernels
from vllm_plugin.devices.cpu.worker import CpuWorker
from vllm_plugin.ops import fused


class BrokenGraphWorker(CpuWorker):
    """Removes one kernel call from each full graph, after the start-up checks have passed."""

    def compile_or_warm_up_model(self):
        """Warm up, and then remove the middle call of each graph."""
        times = super().compile_or_warm_up_model()
        for graph in self.model_runner.cudagraph_manager.graphs.values():
            del graph.steps[len(graph.steps) // 2]
        return times


class BrokenKernelWorker(BrokenGraphWorker):
    """Also breaks a kernel that the doctor's model never calls."""

    def load_model(self, **options):
        """Double the output of `activate`, and load the model."""
        original = kernels.activate
        kernels.activate = lambda x, activation: 2 * original(x, activation)
        super().load_model(**options)


class FaultyKernelsWorker(CpuWorker):
    """Has kernels that crash, hang, raise an error with a secret, and return a wrong result."""

    def create_kernel_set(self):
        """Return the CPU's kernels with those four."""
        kernel_set = super().create_kernel_set()
        faults = {
            fused.RMS_NORM: lambda *_: os.abort(),
            fused.ADD_RMS_NORM: lambda *_: signal.pause(),
            fused.NORM: lambda *_: int(os.environ["EXAMPLE_TOKEN"]),
            fused.NORM_ADD: lambda x, *_: x,
        }
        table = {op: replace(kernel_set.kernels[op], run=run) for op, run in faults.items()}
        return replace(kernel_set, kernels={**kernel_set.kernels, **table})

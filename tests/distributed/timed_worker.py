"""A CPU worker that times two kernels, with timings that differ between its ranks."""

from dataclasses import replace
from functools import partial

from tests.support.fake_timer import VENDOR_US, FakeTimer
from vllm_plugin.devices.cpu.worker import CpuWorker
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Competitor


class TimedWorker(CpuWorker):
    """On the last rank only, `gated_linear` is slower than its competitor above one token."""

    def create_kernel_set(self):
        """Return the CPU's kernels, of which two compete with their references up to 2 tokens."""
        kernels, table = super().create_kernel_set(), {}
        for op in fused.NORM_LINEAR, fused.GATED_LINEAR:
            competitor = Competitor("the reference", 2, partial(partial, op.reference))
            table[op] = replace(kernels.kernels[op], range_endpoints=(1, 2), competitor=competitor)
        timer = FakeTimer(self._get_microseconds)
        return replace(kernels, kernels=kernels.kernels | table, timer=timer)

    def _get_microseconds(self, call):
        # Each of the two ranks has half of the gate's rows and half of the up projection's.
        is_gated = call.weight_shape[0] == self.model_config.hf_config.intermediate_size
        return VENDOR_US * (2 if self.rank and is_gated and call.num_tokens > 1 else 0.5)

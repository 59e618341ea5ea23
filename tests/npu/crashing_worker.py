"""A worker whose device stops working at its first call of one operator."""

from tests.npu.fake_cann.faults import inject_failure
from vllm_plugin.devices.npu.worker import NpuWorker


class CrashingNormWorker(NpuWorker):
    """`npu_rms_norm` launches, and every later synchronisation fails."""

    def open_device(self):
        super().open_device()
        fault = inject_failure("npu::npu_rms_norm", crashes_device=True)
        self.session.hooks.enter_context(fault)

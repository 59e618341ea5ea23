"""Worker classes that inject a failure on rank 1 only."""

from tests.npu.fake_cann import instruments
from vllm_plugin.devices.npu import communicator
from vllm_plugin.devices.npu.worker import NpuWorker


class StreamLimitedWorker(NpuWorker):
    """Limits the graphs of rank 1 to 42 streams."""

    def compile_or_warm_up_model(self):
        with instruments.limit_resources(streams=42 if self.rank else None):
            return super().compile_or_warm_up_model()


class IncorrectAllReduceWorker(NpuWorker):
    """Doubles the result of the fused matmul and all-reduce on rank 1."""

    def load_model(self, **options):
        if self.rank:
            original = communicator.linear_all_reduce
            communicator.linear_all_reduce = lambda *args: 2 * original(*args)
        super().load_model(**options)

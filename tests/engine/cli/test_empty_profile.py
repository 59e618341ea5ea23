"""The benchmark's measurements when the profiler records no kernel."""

import pytest
from torch.profiler import ProfilerActivity, profile

from tests.support.engines import open_engine
from tests.support.marks import cpu_only
from vllm_plugin.cli.bench import measure, metrics
from vllm_plugin.cli.bench.device_time import DeviceTimer
from vllm_plugin.cli.bench.engines import OfflineEngine
from vllm_plugin.cli.bench.workload import GREEDY, Measure, Workload

pytestmark = [cpu_only, pytest.mark.slow]


class HostTimer(DeviceTimer):
    """Profiles only the CPU, which leaves no device activity, as a failure of CUPTI does."""

    def start_device_timer(self):
        self._device_profile = profile(activities=[ProfilerActivity.CPU])
        self._device_profile.start()


def test_only_the_device_times_are_omitted(model):
    options = {"measure": (Measure.SPEED, Measure.SWEEP), "vocab_size": 100, "repeats": 1}
    options |= {"batches": (1,), "prefills": (8,), "prompt_tokens": 8, "new_tokens": 2}
    workload = Workload((), "tiny", "float32", 384, "cuda", **options)
    extension = f"{__name__}.{HostTimer.__name__}"
    with open_engine(model("qwen3"), enforce_eager=True, worker_extension_cls=extension) as llm:
        results = measure.collect_metrics(OfflineEngine(llm, GREEDY), workload)
    assert results.keys() == {metrics.TTFT.bind(8), metrics.THROUGHPUT.bind(1)}
    assert workload.lacks_device_times(results)
    assert not workload.lacks_device_times(results | {metrics.DECODE_DEVICE_TIME.bind(1): 1})

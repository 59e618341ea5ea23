"""The labels and directions of the benchmark's metrics, and the speedups computed from them."""

import pytest

from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.bench.metrics import Metric, compute_speedups


@pytest.mark.parametrize(
    ("metric", "label", "is_higher_better"),
    [
        (metrics.TTFT.bind(32), "First token after 32, ms", False),
        (metrics.THROUGHPUT.bind(8), "Output tokens/s, batch 8", True),
        (metrics.PEAK_MEMORY, "Peak memory, GiB", False),
        (metrics.TTFT_PERCENTILE.bind(50), "p50 first token, ms", False),
        (metrics.ITL_PERCENTILE.bind(99), "p99 gap between tokens, ms", False),
        (metrics.HOST_TIME.bind("Worker", 8), "Worker a step, batch 8, µs", False),
        (metrics.DECODE_DEVICE_TIME.bind(8), "Device time a step, batch 8, µs", False),
        (metrics.SWEEP_DEVICE_TIME.bind(8, 9), "Device time a step, batch 8, context 9, µs", False),
        (metrics.PREFILL_DEVICE_TIME.bind(16), "Device time, prefill of 16, µs", False),
        (metrics.WEIGHT_BANDWIDTH.bind(8), "Weights read, batch 8, TB/s", True),
        (metrics.LAUNCH_COUNT.bind(8), "Launches a step, batch 8", False),
        (metrics.TIME_TO_READY.bind("Cold"), "Cold: Process start to ready, s", False),
        (metrics.FIRST_REQUEST_LATENCY.bind("Cold"), "Cold: First request, ms", False),
        (metrics.INIT_ENGINE_TIME.bind("Warm"), "Warm: Init engine, s", False),
        (metrics.KV_CACHE_SIZE.bind("Warm"), "Warm: KV cache, tokens", True),
    ],
)
def test_a_metric_keeps_its_public_label_and_direction(metric, label, is_higher_better):
    assert (metric.label, metric.is_higher_better) == (label, is_higher_better)


def test_speedup_direction_is_independent_of_the_label():
    lower, higher = Metric("{unit}", "tokens/s"), Metric("{unit}", "ms", is_higher_better=True)
    zero, unshared = Metric("zero", "s"), Metric("unshared", "s")
    baselines = [{lower: 4, higher: 4, zero: 0}, {lower: 8, higher: 8}]
    speedups = compute_speedups({lower: 2, higher: 2, zero: 1, unshared: 1}, baselines)
    assert speedups == {lower: 2, higher: 0.25}

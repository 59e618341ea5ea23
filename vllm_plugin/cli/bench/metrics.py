"""The benchmark's metrics, and the speedups that are derived from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Metric(NamedTuple):
    """A measured quantity. Its label is for display and JSON only, and is never parsed.

    Attributes:
        template: The label's format string, with `{unit}` and one `{}` for each argument.
        unit: The unit of the metric's values.
        is_higher_better: The direction in which a speedup is computed.
        arguments: The conditions of one measurement, such as the batch size.
    """

    template: str
    unit: str
    is_higher_better: bool = False
    arguments: tuple[Any, ...] = ()

    def bind(self, *arguments: object) -> "Metric":
        """Return this metric with `arguments`. Without any, return the constant that defines it."""
        return self._replace(arguments=arguments)

    @property
    def label(self) -> str:
        """The public name of the metric, in tables and JSON."""
        return self.template.format(*self.arguments, unit=self.unit)


type Metrics = dict[Metric, float]

TTFT = Metric("First token after {}, {unit}", "ms")
THROUGHPUT = Metric("Output {unit}, batch {}", "tokens/s", is_higher_better=True)
PEAK_MEMORY = Metric("Peak memory, {unit}", "GiB")
TTFT_PERCENTILE = Metric("p{} first token, {unit}", "ms")
ITL_PERCENTILE = Metric("p{} gap between tokens, {unit}", "ms")
TPOT_PERCENTILE = Metric("p{} time per output token, {unit}", "ms")
HOST_TIME = Metric("{} a step, batch {}, {unit}", "µs")
DECODE_DEVICE_TIME = Metric("Device time a step, batch {}, {unit}", "µs")
SWEEP_DEVICE_TIME = Metric("Device time a step, batch {}, context {}, {unit}", "µs")
PREFILL_DEVICE_TIME = Metric("Device time, prefill of {}, {unit}", "µs")
DEVICE_TIMES = DECODE_DEVICE_TIME, SWEEP_DEVICE_TIME, PREFILL_DEVICE_TIME
WEIGHT_BANDWIDTH = Metric("Weights read, batch {}, {unit}", "TB/s", is_higher_better=True)
LAUNCH_COUNT = Metric("Launches a step, batch {}", "launches")
# The argument of the start-up metrics is the state of the caches.
TIME_TO_READY = Metric("{}: Process start to ready, {unit}", "s")
FIRST_REQUEST_LATENCY = Metric("{}: First request, {unit}", "ms")
INIT_ENGINE_TIME = Metric("{}: Init engine, {unit}", "s")
KV_CACHE_SIZE = Metric("{}: KV cache, {unit}", "tokens", is_higher_better=True)


def compute_speedups(plugin: Metrics, baselines: Sequence[Metrics]) -> Metrics:
    """Return the plugin's speedup over the best baseline in each metric. Above 1 is better."""
    speedups = {}
    for metric, value in plugin.items():
        others = [baseline[metric] for baseline in baselines if metric in baseline]
        if others and min(value, *others) > 0:
            ratios = (value / x if metric.is_higher_better else x / value for x in others)
            speedups[metric] = min(ratios)
    return speedups


def describe_empty_profile(variant: str) -> str:
    """Return the sentence that says why the variant with that name has no device times."""
    return f"Device times of `{variant}` are omitted: the profiler (CUPTI) recorded no kernel."


def key_by_label(metrics: Metrics) -> dict[str, float]:
    """Return `metrics` with labels as keys, as JSON needs."""
    return {metric.label: value for metric, value in metrics.items()}

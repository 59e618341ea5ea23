"""Publish the plugin's metrics, and keep vLLM's per token and per step in multi-step batches.

Why: vLLM observes one latency for each engine output and one iteration for each batch of outputs.
A multi-step batch of N steps returns N tokens in one output, so both histograms would have 1/N of
stock vLLM's count, at N times the value. Speculative decoding and diffusion, where one step does
produce several tokens, keep vLLM's accounting. vLLM's hook for more metrics, a stat logger, cannot
call the workers, and installing one overrides `--disable-log-stats`.
Delete when: an engine output says how many steps produced it, vLLM's metrics divide by that, and a
worker can send statistics of its own to the API server.
"""

import bisect
import copy
import functools
from collections import Counter
from typing import Any

from prometheus_client import Histogram
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from vllm_plugin import metrics
from vllm_plugin.log import logger
from vllm_plugin.patches import wrap_function
from vllm_plugin.patches.output_processor import CHUNK_SIZES, patch_frontend

# Up to this many latencies, vLLM's loop is as fast as observing them in bulk.
_MAX_SINGLE_LATENCIES = 8


@functools.cache
def apply_patch() -> None:
    """Patch both frontends, and the logger behind `/metrics` and `LLM.get_metrics`."""
    patch_frontend(AsyncLLM)
    patch_frontend(LLMEngine)

    @wrap_function(PrometheusStatLogger, "record")
    def record(
        stat_logger: PrometheusStatLogger,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        stats = iteration_stats
        if stats and (
            hasattr(stats, CHUNK_SIZES)
            or len(stats.inter_token_latencies_iter) > _MAX_SINGLE_LATENCIES
        ):
            stats = _record_later_steps(stat_logger, stats, engine_idx)
        record.__wrapped__(stat_logger, scheduler_stats, stats, mm_cache_stats, engine_idx)

    @wrap_function(AsyncLLM, "do_log_stats")
    async def log_stats(engine: AsyncLLM) -> None:
        await log_stats.__wrapped__(engine)
        config, client = engine.vllm_config, engine.engine_core
        has_plugin_worker = config.parallel_config.worker_cls == current_platform.splice_worker
        # Only one API server publishes, because Prometheus sums the counters of all.
        if has_plugin_worker and client.client_index == 0 and not engine.errored:
            try:
                await metrics.publish_metrics(client, config.model_config.served_model_name)
            except Exception as error:  # An exception would stop vLLM's logging task.
                logger.warning("The plugin's metrics were not updated: %r", error)


def _record_later_steps(
    stat_logger: PrometheusStatLogger, stats: IterationStats, engine_index: int
) -> IterationStats:
    """Record a batch's latencies, and its steps after the first. Return what vLLM must record."""
    latencies = stats.inter_token_latencies_iter
    _observe_values(stat_logger.histogram_inter_token_latency[engine_index], latencies)
    sizes = sorted(getattr(stats, CHUNK_SIZES, [1]))
    # A request that stopped within the batch has no token in the later steps.
    step_tokens = [len(sizes) - bisect.bisect_right(sizes, step) for step in range(1, sizes[-1])]
    _observe_values(stat_logger.histogram_iteration_tokens[engine_index], step_tokens)
    stat_logger.counter_generation_tokens[engine_index].inc(sum(step_tokens))
    first_step = copy.copy(stats)  # Other stat loggers get the same object.
    first_step.inter_token_latencies_iter = []
    first_step.num_generation_tokens -= sum(step_tokens)
    return first_step


def _observe_values(histogram: Any, values: list[float] | list[int]) -> None:
    """Observe `values` with one update per distinct value: those of a batch are mostly equal."""
    if not isinstance(histogram, Histogram):  # Ray's wrapper only has `observe`.
        for value in values:
            histogram.observe(value)
        return
    for value, count in Counter(values).items():
        histogram._sum.inc(value * count)
        histogram._buckets[bisect.bisect_left(histogram._upper_bounds, value)].inc(count)

"""The measurements that run against a started engine. This module imports vLLM.

`vllm bench latency` cannot give the speed metrics: it starts an engine of its own for each shape,
samples at temperature 1, and draws token IDs up to 10000 whatever the vocabulary's size.
"""

import itertools
import random
import re
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.bench.agreement import Completion
from vllm_plugin.cli.bench.device_time import DeviceTimer
from vllm_plugin.cli.bench.engines import Engine, OfflineEngine
from vllm_plugin.cli.bench.metrics import Metrics
from vllm_plugin.cli.bench.workload import (
    DECODE_CONTEXT,
    PROFILED_STEPS,
    Measure,
    Prompts,
    Workload,
)
from vllm_plugin.patches.step_timers import time_step_methods

AGREEMENT_PROMPTS, AGREEMENT_TOKENS = 8, 24
# The (batch size, context length) of each decode step, and the length of each prefill.
type Sweep = tuple[list[tuple[int, int]], list[int]]
# On both sides of each range endpoint. The longest context and the profiled steps fit in 32768.
FULL_SWEEP: Sweep = (
    list(itertools.product((1, 2, 8, 16, 17, 33, 64, 128, 256), (256, 1024, 4096, 32700))),
    [1, 2, 8, 16, 17, 64, 256, 1024, 4096, 8192],
)
# This fits in the KV cache of an 80 GB GPU beside an 8B model, with a margin.
MAX_CACHED_TOKENS = 8 * 32768


class EmptyProfileError(RuntimeError):
    """The profiler recorded no kernel, as when CUPTI cannot initialise."""


def time_batch(engine: Engine, prompts: Prompts, num_tokens: int) -> float:
    """Return the seconds that `engine` takes to generate `num_tokens` tokens for each prompt."""
    start_time = time.perf_counter()
    engine.generate(prompts, num_tokens)
    return time.perf_counter() - start_time


def measure_latency(
    engine: Engine, workload: Workload, batch_size: int, input_len: int, output_len: int
) -> float:
    """Return the median seconds of a batch of random prompts, after a short warmup batch."""
    engine.generate(workload.sample_prompts(batch_size, min(input_len, 32)), 2)
    batches = (workload.sample_prompts(batch_size, input_len) for _ in range(workload.repeats))
    return statistics.median(time_batch(engine, prompts, output_len) for prompts in batches)


def measure_throughput(engine: Engine, workload: Workload, size: int) -> float:
    """Return the output tokens per second at the batch size `size`, including the prefill."""
    lengths = workload.prompt_tokens, workload.new_tokens
    return size * workload.new_tokens / measure_latency(engine, workload, size, *lengths)


def _profile_batch(engine: OfflineEngine, prompts: Prompts, num_tokens: int) -> tuple[float, int]:
    """Return the GPU's busy microseconds and its launch count for one batch."""
    if not (kernels := engine.profile(prompts, num_tokens).values()):
        raise EmptyProfileError
    return sum(busy_us for busy_us, _ in kernels), sum(count for _, count in kernels)


def _profile_decode_step(
    engine: OfflineEngine, workload: Workload, batch_size: int, context_len: int
) -> tuple[float, float]:
    """Return the same for one decode step, as the difference between a long and a short run."""
    prompts = workload.sample_prompts(batch_size, context_len - PROFILED_STEPS // 2 - 8)
    # The first run warms up the profiler, and caches the prompts so that all start together.
    _, short, long = (_profile_batch(engine, prompts, n) for n in (2, 8, 8 + PROFILED_STEPS))
    return (long[0] - short[0]) / PROFILED_STEPS, (long[1] - short[1]) / PROFILED_STEPS


def _get_peak_memory_gib() -> float:
    """Return the sum of the peak resident set sizes of this process and its descendants."""
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    status = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) / 2**20


def measure_speed(engine: Engine, workload: Workload) -> Metrics:
    """Return TTFT and throughput, and peak memory on the CPU or device time on CUDA with `LLM`."""
    results = {}
    for length in workload.prefills:
        results[metrics.TTFT.bind(length)] = 1000 * measure_latency(engine, workload, 1, length, 1)
    for size in workload.batches:
        results[metrics.THROUGHPUT.bind(size)] = measure_throughput(engine, workload, size)
    if workload.device == "cpu":
        results[metrics.PEAK_MEMORY] = _get_peak_memory_gib()
    elif workload.profiles_decode_steps and isinstance(engine, OfflineEngine):
        with suppress(EmptyProfileError):  # The parent process warns of the missing metrics.
            results |= _measure_device_times(engine, workload)
    return results


def _measure_device_times(engine: OfflineEngine, workload: Workload) -> Metrics:
    """Return the device time, the weight bandwidth and the launch count of each batch size."""
    results, weight_bytes = {}, engine.llm.collective_rpc(DeviceTimer.get_weight_bytes.__name__)[0]
    for size in workload.batches:
        busy_us, launch_count = _profile_decode_step(engine, workload, size, DECODE_CONTEXT)
        results[metrics.DECODE_DEVICE_TIME.bind(size)] = busy_us
        results[metrics.WEIGHT_BANDWIDTH.bind(size)] = weight_bytes / busy_us / 1e6
        results[metrics.LAUNCH_COUNT.bind(size)] = launch_count
    return results


def measure_sweep(engine: OfflineEngine, workload: Workload, sweep: Sweep) -> Metrics:
    """Return the device time of each decode step and prefill that fits the model and the GPU."""
    (decodes, prefills), max_len, results = sweep, workload.max_model_len, {}
    for size, context_len in decodes:
        if size * context_len <= MAX_CACHED_TOKENS and context_len + PROFILED_STEPS <= max_len:
            busy_us, _ = _profile_decode_step(engine, workload, size, context_len)
            results[metrics.SWEEP_DEVICE_TIME.bind(size, context_len)] = busy_us
    for length in (length for length in prefills if length < max_len):
        prompts = workload.sample_prompts(workload.repeats, length)
        times = [_profile_batch(engine, [prompt], 1)[0] for prompt in prompts]
        results[metrics.PREFILL_DEVICE_TIME.bind(length)] = statistics.median(times)
    return results


def measure_host_time(engine: OfflineEngine, workload: Workload) -> Metrics:
    """Return the minimum time per decode step of the scheduler and the worker, without replays."""
    results: Metrics = {}
    with time_step_methods(engine.llm) as seconds:
        for size in [*workload.batches] * workload.repeats:
            seconds.clear()
            # The lengths differ, so that requests cross block boundaries in different steps.
            prompts = [[10] * (1 + index % workload.prompt_tokens) for index in range(size)]
            engine.generate(prompts, workload.new_tokens)
            for component, total in sorted(seconds.items()):
                metric = metrics.HOST_TIME.bind(component, size)
                step_us = 1e6 * total / workload.new_tokens
                results[metric] = min(results.get(metric, step_us), step_us)
    return results


def complete_prompts(
    engine: Engine, workload: Workload, to_score: list[Completion]
) -> list[Completion]:
    """Return greedy completions of seeded prompts, or none if agreement is not measured.

    Args:
        to_score: The plugin's completions. A baseline scores each that differs from its own.
    """
    if Measure.AGREEMENT not in workload.measure:
        return []
    random.seed(1)
    num_tokens = min(AGREEMENT_TOKENS, workload.new_tokens)
    # The request that scores a prompt and its completion generates one more token.
    length = min(workload.prompt_tokens, workload.max_model_len - num_tokens - 1)
    prompts = workload.sample_prompts(AGREEMENT_PROMPTS, length)
    completions = [Completion(prompt, engine.complete(prompt, num_tokens)) for prompt in prompts]
    for own, other in zip(completions, to_score, strict=False):
        if own.tokens != other.tokens:
            own.logprobs = engine.score(own.prompt + other.tokens)[-len(other.tokens) :]
    return completions


def collect_metrics(engine: Any, workload: Workload, sweep: Sweep = FULL_SWEEP) -> Metrics:
    """Return the metrics of the workload's measures. Every variant gets the same prompts.

    Args:
        engine: A `ServerEngine` for arrivals, and an `OfflineEngine` for host time and the sweep.
    """
    measures = workload.measure
    random.seed(" ".join(measures))  # A call with other measures must not hit the prefix cache.
    results = measure_host_time(engine, workload) if Measure.HOST_TIME in measures else {}
    results |= engine.measure_poisson_load(workload) if Measure.ARRIVALS in measures else {}
    # These two are last, because their profiler slows every later launch.
    results |= measure_speed(engine, workload) if Measure.SPEED in measures else {}
    with suppress(EmptyProfileError):
        results |= measure_sweep(engine, workload, sweep) if Measure.SWEEP in measures else {}
    return results

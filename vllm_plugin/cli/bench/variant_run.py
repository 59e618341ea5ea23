"""Measure one variant in a subprocess: one start, or a cold start followed by a warm one."""

import os
import re
import sys
import tempfile
import time
from dataclasses import replace

from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.bench.agreement import Completion
from vllm_plugin.cli.bench.variants import Variant
from vllm_plugin.cli.bench.workload import Measure, Workload
from vllm_plugin.cli.subprocess_call import call_in_subprocess
from vllm_plugin.compiler.cache.scratch import get_scratch_directory

LOG_PATTERNS = {
    metrics.INIT_ENGINE_TIME: r"init engine .* took ([\d.]+) s",
    metrics.KV_CACHE_SIZE: r"KV cache size: ([\d,]+) tokens",
}

# The metrics of one variant, and its completions if agreement is measured.
type VariantResult = tuple[metrics.Metrics, list[Completion]]


def run_variant(
    name: str, variant: Variant, workload: Workload, to_score: list[Completion], verbose: bool
) -> VariantResult:
    """Run all of the workload's measures on `variant`.

    `vllm bench startup` does not give these start-up metrics: it excludes the imports, and its
    warm start uses the user's caches.

    Args:
        name: The variant's name, for progress messages.
        to_score: The plugin's completions, which a baseline scores.
        verbose: Whether to show vLLM's log.
    """
    start_up: metrics.Metrics = {}

    def run_once(load: Workload, env: dict[str, str | None], cache_state: str) -> VariantResult:
        print(f"Running {name}: {', '.join(load.measure)} ...", file=sys.stderr)
        (values, result), log = call_in_subprocess(
            _measure_engine, variant, load, to_score, verbose=verbose, env=env | variant.env
        )
        if not variant.uses_transformers and load.lacks_device_times(result[0]):
            print(f"Warning: {metrics.describe_empty_profile(name)}", file=sys.stderr)
        for metric, pattern in LOG_PATTERNS.items():
            if matches := re.findall(pattern, log):
                values[metric] = float(matches[-1].replace(",", ""))
        start_up.update({metric.bind(cache_state): value for metric, value in values.items()})
        return result

    if Measure.START_UP not in workload.measure:
        return run_once(workload, {}, "Unknown")
    with tempfile.TemporaryDirectory(dir=get_scratch_directory()) as directory:
        env = _get_cache_variables(directory)
        run_once(replace(workload, measure=[Measure.START_UP]), env, "Cold")
        results, completions = run_once(workload, env, "Warm")
    return start_up | results, completions


def _get_cache_variables(directory: str) -> dict[str, str | None]:
    """Return the environment that moves all caches to `directory` and enables vLLM's log."""
    env: dict[str, str | None] = {name: None for name in os.environ if name.endswith("_CACHE_DIR")}
    # Inductor keeps its caches under TMPDIR.
    env |= dict.fromkeys(("VLLM_CACHE_ROOT", "TRITON_HOME", "TMPDIR"), directory)
    # A Unix socket's path has at most 107 bytes, so sockets stay out of the longer TMPDIR.
    env |= {n: os.getenv(n, tempfile.gettempdir()) for n in ("VLLM_RPC_BASE_PATH", "RAY_TMPDIR")}
    return env | {"VLLM_CONFIGURE_LOGGING": "1", "VLLM_LOGGING_LEVEL": "INFO"}


def _measure_engine(
    variant: Variant, workload: Workload, to_score: list[Completion]
) -> tuple[metrics.Metrics, VariantResult]:
    """Start `variant` in this subprocess, and return its start-up metrics and its other results."""
    import psutil

    from vllm_plugin.cli.bench import engines, measure

    # With `LLM`, start-up includes this process's imports. A server has a process of its own.
    import_seconds = time.time() - psutil.Process().create_time()
    if Measure.HOST_TIME in workload.measure:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine_context = engines.prepare_engine(variant, workload)
    start_time = time.time() - (import_seconds if workload.interface == "llm" else 0)
    with engine_context as engine:
        start_up = {metrics.TIME_TO_READY: time.time() - start_time}
        seconds = measure.time_batch(engine, workload.sample_prompts(1, workload.prompt_tokens), 2)
        start_up[metrics.FIRST_REQUEST_LATENCY] = 1000 * seconds
        completions = measure.complete_prompts(engine, workload, to_score)
        return start_up, (measure.collect_metrics(engine, workload), completions)

"""What runs in each engine's process: its start, its measurements and its shutdown.

This module imports vLLM, so a process must choose its plugins before it imports this.
"""

import json
import random
import statistics
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from PIL import Image
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.cases import IMAGE_TTFT, SAMPLING, Case
from benchmarks.models import IMAGE_TOKENS, save_adapter
from vllm_plugin.cli.bench import measure
from vllm_plugin.cli.bench.engines import OfflineEngine, prepare_engine
from vllm_plugin.cli.bench.variants import PLUGIN, VARIANTS
from vllm_plugin.cli.bench.workload import Measure, Workload

# Batch sizes on both sides of each range endpoint, and then long contexts.
SWEEP_DECODES = [(2, 256), (16, 256), (17, 256), (64, 256), (256, 128)]
SWEEP_DECODES += [(1, 1024), (1, 4096), (1, 32700), (8, 4096), (16, 1024), (16, 4096)]
SWEEP_DECODES += [(32, 1024)]
SWEEP = SWEEP_DECODES, [2, 16, 17, 256, 1024, 8192]
# Stock vLLM's other modes launch the same kernels as its default mode.
SWEPT_VARIANTS = "stock", PLUGIN
IMAGE_SIZE, IMAGE_COUNT = (640, 480), 9
# No request is long enough to complete it.
_RECORD = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
JSON_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 64}


def _apply_setting(engine: OfflineEngine, case: Case, models_directory: Path) -> None:
    """Give every request of `engine` the options that the setting of `case` needs."""
    if case.setting == "LoRA":
        directory = Path(tempfile.mkdtemp(dir=models_directory))
        save_adapter(models_directory / case.workload.model, directory)
        engine.adapter = LoRARequest("adapter", 1, str(directory))
    elif case.setting == "JSON schema":
        grammar = StructuredOutputsParams(json=JSON_SCHEMA)
        engine.sampling = engine.sampling | {"structured_outputs": grammar}


def run_engine(case: Case, variant: str, models_directory: Path, parent: Connection) -> None:
    """Start `variant`, measure it when `parent` asks, and shut it down when `parent` closes.

    It sends None when the engine is ready, and later the metrics.
    """
    workload, results = case.resolve_workload(models_directory), {}
    measures = [m for m in workload.measure if m != Measure.SWEEP or variant in SWEPT_VARIANTS]
    with prepare_engine(VARIANTS[variant], workload) as engine:
        if isinstance(engine, OfflineEngine):
            _apply_setting(engine, case, models_directory)
        engine.generate(workload.sample_prompts(1, 33), 4)
        parent.send(None)
        parent.recv()
        # These are first, because the profiler of the other measures slows every later launch.
        random.seed("sampled")
        for metric in case.sampled:
            sampling = engine.sampling | SAMPLING[metric.bind()]  # type: ignore[attr-defined]
            sampled_engine = replace(engine, sampling=sampling)  # type: ignore[type-var]
            (size,) = metric.arguments
            results[metric] = measure.measure_throughput(sampled_engine, workload, size)
        if isinstance(engine, OfflineEngine) and engine.llm.model_config.is_multimodal_model:
            results[IMAGE_TTFT] = _measure_image_ttft(engine)
        # In the case's order, so that the Poisson load reaches a server that is already warm.
        for name in measures:
            results |= measure.collect_metrics(engine, replace(workload, measure=[name]), SWEEP)
        if variant == PLUGIN and isinstance(engine, OfflineEngine) and workload.device == "cuda":
            _log_kernel_times(engine, workload)
        parent.send(results)
        if variant == PLUGIN and isinstance(engine, OfflineEngine):
            print("Compile report:", json.dumps(engine.llm.collective_rpc("compile_report")))
        parent.poll(timeout=None)


def _measure_image_ttft(engine: OfflineEngine) -> float:
    """Return the median milliseconds to the first token after an image that no cache has."""
    prompt, times = "".join(list(IMAGE_TOKENS.values())[:3]), []
    for _ in range(IMAGE_COUNT):
        pixels = random.randbytes(3 * IMAGE_SIZE[0] * IMAGE_SIZE[1])
        data = {"image": Image.frombytes("RGB", IMAGE_SIZE, pixels)}
        request, start_time = {"prompt": prompt, "multi_modal_data": data}, time.perf_counter()
        engine.llm.generate(request, SamplingParams(max_tokens=1), use_tqdm=False)
        times.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(times)


def _log_kernel_times(engine: OfflineEngine, workload: Workload, num_steps: int = 64) -> None:
    """Print the time and the launch count per step of each kernel."""
    for size in workload.batches:
        times = engine.profile(workload.sample_prompts(size, 1), num_steps)
        for name, (busy_us, count) in sorted(times.items(), key=lambda item: -item[1][0]):
            print(f"Batch {size}: {busy_us / num_steps:7.1f} µs, {count / num_steps:5.1f} x {name}")

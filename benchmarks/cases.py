"""The models, settings and baselines that the GPU benchmark measures."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import MAX_MODEL_LEN, QUANTIZATION_CONFIGS
from vllm_plugin.cli.bench.metrics import THROUGHPUT, Metric
from vllm_plugin.cli.bench.workload import Measure, Workload

SAMPLED_THROUGHPUT = THROUGHPUT._replace(template=f"{THROUGHPUT.template}, sampled")
TOP_P_THROUGHPUT = THROUGHPUT._replace(template=f"{THROUGHPUT.template}, top-p alone")
LOGPROBS_THROUGHPUT = THROUGHPUT._replace(template=f"{THROUGHPUT.template}, 5 logprobs")
IMAGE_TTFT = Metric("First token after an image, {unit}", "ms")
# The sampling parameters of each metric, which replace those of greedy decoding.
SAMPLING: dict[Metric, dict[str, float]] = {
    SAMPLED_THROUGHPUT: {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    TOP_P_THROUGHPUT: {"temperature": 0.8, "top_p": 0.9},
    LOGPROBS_THROUGHPUT: {"logprobs": 5},
    THROUGHPUT: {},
}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}
# The flags of each setting that a case can have. `measurements.py` has its requests' options.
SETTING_FLAGS = {
    "packed weights": ['--additional-config={"splice": {"pack_weights": true}}'],
    "LoRA": ["--enable-lora"],
    "JSON schema": [],
    "n-gram speculation": [f"--speculative-config={json.dumps(_NGRAM)}"],
}


@dataclass(frozen=True)
class Case:
    """The settings behind one table of results.

    Attributes:
        workload: Its `model` is a key of `MODELS`, and its `flags` are empty.
        kv_cache_gib: None leaves the size to vLLM, whose engine then takes the whole GPU.
        sampled: The keys of `SAMPLING` to measure beside greedy decoding, bound to batch sizes.
        setting: A key of `SETTING_FLAGS`, which applies to every variant.
    """

    name: str
    workload: Workload
    kv_cache_gib: float | None
    sampled: tuple[Metric, ...] = ()
    setting: str | None = None

    def resolve_workload(self, models_directory: Path) -> Workload:
        """Return the workload with its engine's flags."""
        workload = self.workload
        flags = [str(models_directory / workload.model), "--load-format=dummy"]
        flags += ["--max-num-seqs=256", f"--max-model-len={workload.max_model_len}"]
        if self.kv_cache_gib:
            flags += [f"--kv-cache-memory-bytes={int(self.kv_cache_gib * 2**30)}"]
            flags += ["--gpu-memory-utilization=0.02"]
        flags += [f"--quantization={workload.quantization}"] if workload.quantization else []
        flags += SETTING_FLAGS[self.setting] if self.setting else []
        return replace(workload, flags=flags)


def _create_cases(
    offline: Workload, kv_cache_gib: float, extra: tuple[Metric, ...] = ()
) -> tuple[Case, Case]:
    """Return the case of `offline`, and its counterpart through `vllm serve`."""
    sampled = tuple(map(SAMPLED_THROUGHPUT.bind, offline.batches))
    measures = Measure.SPEED, Measure.ARRIVALS
    served = replace(offline, interface="serve", baselines=("stock",), measure=measures)
    return (
        Case(offline.model, offline, kv_cache_gib, sampled + extra),
        Case(f"{offline.model}, served", served, kv_cache_gib, sampled),
    )


_BASE = Workload((), "Qwen3-0.6B", "bfloat16", MAX_MODEL_LEN, "cuda", requests=160)
_QWEN = replace(_BASE, measure=(Measure.SPEED, Measure.SWEEP))
_QWEN_EXTRA = tuple(m.bind(n) for m in (TOP_P_THROUGHPUT, LOGPROBS_THROUGHPUT) for n in (1, 32))
_START_UP = replace(_BASE, measure=(Measure.START_UP,), baselines=("stock",))
_LLAMA_1B = replace(_BASE, model="Llama-3.2-1B", measure=(Measure.SPEED,), baselines=("stock",))
_LLAMA_8B = replace(_LLAMA_1B, model="Llama-3.1-8B", max_model_len=8192, new_tokens=128)
_FP8 = replace(_LLAMA_8B, quantization="fp8_per_tensor", batches=(1, 8, 32))
_MOE = replace(_LLAMA_8B, model="Qwen3-30B-A3B")
_REQUEST_SETTINGS = "LoRA", "JSON schema", "n-gram speculation"


def _create_family_case(model: str, kv_cache_gib: float) -> Case:
    """Return the case that stands for a model family: two batch sizes, through `LLM`."""
    workload = replace(_LLAMA_1B, model=model, max_model_len=8192, batches=(1, 32))
    return Case(model, workload, kv_cache_gib)


def _create_setting_case(model: str, setting: str | None = None) -> Case:
    """Return the case of a quantised model or a setting: greedy throughput alone, through `LLM`."""
    batches = (1,) if setting == "packed weights" else (1, 32, 128)
    workload = replace(_LLAMA_8B, model=model, batches=batches, new_tokens=256, measure=())
    name, metrics = f"{model}, {setting}" if setting else model, map(THROUGHPUT.bind, batches)
    return Case(name, workload, 6.5, tuple(metrics), setting)


class Group(NamedTuple):
    """Cases, and how many of their engines fit in 80 GB together, if not all."""

    cases: tuple[Case, ...]
    max_engines: int | None = None


GROUPS = (
    Group(_create_cases(_QWEN, 6.5, _QWEN_EXTRA)),
    Group(_create_cases(_LLAMA_1B, 2.2)),
    Group(_create_cases(_LLAMA_8B, 4.2), max_engines=3),
    Group((Case("Llama-3.1-8B, FP8", _FP8, kv_cache_gib=1.5),)),
    Group((_create_setting_case("Llama-3.1-8B", "packed weights"),)),
    Group(tuple(_create_setting_case(f"Llama-3.1-8B-{name}") for name in QUANTIZATION_CONFIGS)),
    Group(tuple(_create_setting_case("Qwen3-0.6B", setting) for setting in _REQUEST_SETTINGS)),
    Group(_create_cases(_MOE, 3.2), max_engines=1),
    Group(tuple(_create_family_case(m, 4) for m in ("Qwen3-VL-2B", "Qwen3.5-0.8B", "Gemma-3-1B"))),
    Group((_create_family_case("Qwen3.6-35B-A3B", 8),), max_engines=1),
    Group((Case("Qwen3-0.6B, start-up", _START_UP, kv_cache_gib=None),)),
)
CASE_NAMES = [case.name for group in GROUPS for case in group.cases]

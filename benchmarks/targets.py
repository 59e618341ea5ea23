"""The project's speedup targets. Most are over stock vLLM's fastest mode on an H100 or H200."""

from collections.abc import Iterator

from benchmarks.cases import IMAGE_TTFT, LOGPROBS_THROUGHPUT, SAMPLED_THROUGHPUT, Case
from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.bench.metrics import Metrics
from vllm_plugin.cli.bench.variants import PLUGIN

# By model and quantization or setting, and then by batch size.
DEVICE_TIME_TARGETS = {
    ("Qwen3-0.6B", None): {1: 1.9, 8: 1.5},
    ("Llama-3.2-1B", None): {1: 1.4, 8: 1.25},
    ("Llama-3.1-8B", None): {1: 1.17, 8: 1.1},
    ("Llama-3.1-8B", "fp8_per_tensor"): {1: 1.2, 8: 1.1},
}
THROUGHPUT_TARGETS: dict[tuple[str, str | None], dict[int, float]] = {
    ("Qwen3-0.6B", None): {1: 3.0, 8: 2.5, 32: 2.0, 128: 2.0},
    ("Llama-3.2-1B", None): {1: 2.0, 8: 1.8, 32: 1.7, 128: 1.6},
    ("Llama-3.1-8B", None): {1: 1.22, 8: 1.18, 32: 1.1, 128: 1.05},
    ("Qwen3-30B-A3B", None): {1: 1.8, 8: 1.3, 32: 1.1, 128: 1.0},
    ("Qwen3-VL-2B", None): {1: 1.8, 32: 1.1},
    ("Qwen3.5-0.8B", None): {1: 2.2, 32: 1.1},
    ("Gemma-3-1B", None): {1: 2.2, 32: 1.1},
    ("Qwen3.6-35B-A3B", None): {1: 1.6, 32: 1.1},
    ("Llama-3.1-8B", "packed weights"): {1: 1.45},
    ("Llama-3.1-8B-W4A16", None): {1: 1.4, 32: 1.0, 128: 1.0},
    ("Llama-3.1-8B-block-FP8", None): {1: 1.3, 32: 1.0, 128: 1.0},
    ("Qwen3-0.6B", "LoRA"): {1: 2.0, 32: 1.0, 128: 1.0},
    ("Qwen3-0.6B", "JSON schema"): {1: 1.6, 32: 1.0, 128: 1.0},
    ("Qwen3-0.6B", "n-gram speculation"): {1: 2.0, 32: 1.0, 128: 1.0},
}
# For every model.
COMMON_TARGETS: Metrics = {
    IMAGE_TTFT: 1,
    metrics.TTFT_PERCENTILE.bind(99): 1,
    metrics.TPOT_PERCENTILE.bind(99): 1,
    metrics.INIT_ENGINE_TIME.bind("Cold"): 4,
    metrics.INIT_ENGINE_TIME.bind("Warm"): 3,
    metrics.KV_CACHE_SIZE.bind("Cold"): 1,
    metrics.KV_CACHE_SIZE.bind("Warm"): 1,
}
# The plugin's throughput with logprobs, relative to its own without.
LOGPROBS_TARGET = 0.95
# The best published step time of Llama-3.2-1B at batch size 1, by Hazy Research's megakernel.
MEGAKERNEL_MICROSECONDS = 973
MIN_SPEEDUP = 1 / 1.02  # For every device time of every model.
# For Qwen3-0.6B after a short prompt, by baseline.
TTFT_TARGETS = {"stock": 2.5, "stock-full": 1}
SHORT_PROMPT_TTFTS = metrics.TTFT.bind(32), metrics.TTFT.bind(512)
# On the CPU, over the plugin's own bfloat16, for a model of about 1B parameters.
CPU_TARGETS = {"W8A8": 1.7, "W4A16": 2.5, "n-gram": 1.8}


def evaluate_targets(case: Case, results: dict[str, Metrics], speedups: Metrics) -> Iterator[str]:
    """Yield a line for each measured target of `case` that says whether it is met.

    Args:
        results: The metrics of each variant.
        speedups: The plugin's speedups over the best baseline.
    """
    key, plugin = (case.workload.model, case.setting or case.workload.quantization), results[PLUGIN]
    if device_times := [metric for metric in speedups if metric.bind() in metrics.DEVICE_TIMES]:
        worst = min(device_times, key=speedups.__getitem__)
        yield format_verdict(f"Lowest speedup ({worst.label})", speedups[worst], MIN_SPEEDUP)
    targets = dict(COMMON_TARGETS)
    for size, target in DEVICE_TIME_TARGETS.get(key, {}).items():
        targets[metrics.DECODE_DEVICE_TIME.bind(size)] = target
    for size, target in THROUGHPUT_TARGETS.get(key, {}).items():
        targets[metrics.THROUGHPUT.bind(size)] = targets[SAMPLED_THROUGHPUT.bind(size)] = target
    for metric in filter(targets.__contains__, speedups):
        yield format_verdict(f"Speedup ({metric.label})", speedups[metric], targets[metric])
    for metric in (metric for metric in plugin if metric.bind() == LOGPROBS_THROUGHPUT):
        ratio = plugin[metric] / plugin[metrics.THROUGHPUT.bind(*metric.arguments)]
        yield format_verdict(f"Ratio to greedy ({metric.label})", ratio, LOGPROBS_TARGET)
    if key == ("Llama-3.2-1B", None) and (step := plugin.get(metrics.DECODE_DEVICE_TIME.bind(1))):
        yield format_verdict("Speedup over the megakernel", MEGAKERNEL_MICROSECONDS / step, 1)
    for name, target in TTFT_TARGETS.items() if key == ("Qwen3-0.6B", None) else ():
        for metric in filter(results.get(name, {}).__contains__, SHORT_PROMPT_TTFTS):
            speedup = results[name][metric] / plugin[metric]
            yield format_verdict(f"Speedup over {name} ({metric.label})", speedup, target)


def format_verdict(description: str, speedup: float, target: float) -> str:
    """Return a line that says whether `speedup` reaches `target`."""
    outcome = "met" if speedup >= target else "missed"
    return f"{description} is {speedup:.3f}, target {target:.3g}: {outcome}."

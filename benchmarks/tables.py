"""Store the GPU benchmark's results, and format them as tables in docs/performance.md."""

import json
from pathlib import Path
from typing import Any

from benchmarks.cases import CASE_NAMES, Case
from benchmarks.targets import evaluate_targets
from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.bench.variants import PLUGIN

RESULTS_PATH = Path(__file__).with_name("figures.json")
PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
BEGIN_MARKER, END_MARKER = "<!-- make bench-gpu: begin -->\n", "<!-- make bench-gpu: end -->\n"
# These are stored, but get no speedup and no table row.
OMITTED_METRICS = metrics.WEIGHT_BANDWIDTH, metrics.LAUNCH_COUNT


def load_cases() -> dict[str, Any]:
    """Return the `machine`, `results`, `speedups` and `targets` of each stored case, by name."""
    return json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}


def record_case(case: Case, machine: str, results: dict[str, metrics.Metrics]) -> None:
    """Replace the stored record of `case`. `results` has the metrics of each variant."""
    baselines = [results[name] for name in case.workload.baselines]
    speedups = metrics.compute_speedups(results[PLUGIN], baselines)
    shown = {metric: x for metric, x in speedups.items() if metric.bind() not in OMITTED_METRICS}
    record = {
        "machine": machine,
        "results": {variant: _serialize_metrics(values) for variant, values in results.items()},
        "speedups": _serialize_metrics(shown),
        "targets": [f"{case.name}: {line}" for line in evaluate_targets(case, results, speedups)],
    }
    if unprofiled := [name for name, x in results.items() if case.workload.lacks_device_times(x)]:
        record["unprofiled"] = unprofiled
    cases = load_cases() | {case.name: record}
    RESULTS_PATH.write_text(json.dumps(cases, indent=1, ensure_ascii=False) + "\n")


def _serialize_metrics(values: metrics.Metrics) -> dict[str, float]:
    return {metric.label: float(f"{value:.5g}") for metric, value in values.items()}


def _format_value(value: float | None) -> str:
    return "" if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def _format_case(name: str, record: dict[str, Any]) -> str:
    header = ["", *(f"`{variant}`" for variant in record["results"]), "Speedup"]
    rows = [header, ["---"] * len(header)]
    for label, speedup in record["speedups"].items():
        values = (_format_value(each.get(label)) for each in record["results"].values())
        rows.append([label, *values, f"{speedup:.2f}"])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    notes = map(metrics.describe_empty_profile, record.get("unprofiled", ()))
    caption = " ".join([f"{record['machine']}.", *notes])
    return f"### {name}\n\n{caption}\n\n{table}"


def format_cases() -> str:
    """Return a Markdown section for each stored case."""
    stored = load_cases()
    sections = (_format_case(name, stored[name]) for name in CASE_NAMES if name in stored)
    return "\n".join(sections) or "**This version has not been measured on a GPU.**\n"


def format_verdicts() -> str:
    """Return a line for each target that the stored cases met or missed."""
    return "\n".join(line for case in load_cases().values() for line in case["targets"])


def update_page() -> None:
    """Rewrite the part of the page between the two markers."""
    before, rest = PAGE_PATH.read_text().split(BEGIN_MARKER)
    _, after = rest.split(END_MARKER)
    PAGE_PATH.write_text(before + BEGIN_MARKER + format_cases() + END_MARKER + after)

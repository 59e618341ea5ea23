"""The compile report: what a worker compiled, warmed up and captured, and how its steps ran."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from vllm_plugin.ranges import TokenRange

# The two reasons for declining a rule that say nothing about the model's own ops.
NO_KERNEL_REASON = "this device has no kernel for it"
NO_MATCH_REASON = "the graph has nothing of this form, or an earlier rule took it"


@dataclass
class RangeReport:
    """One compile range of one model. The field names are keys of the `compile_report` RPC.

    Attributes:
        warmed: Whether warmup ran the range, with attention.
        captured_sizes: The token counts at which warmup ran it in a graph mode.
        matches: The number of rewrites, by rule name.
        declined: Why a rule rewrote nothing or skipped a match, by rule name.
        layer: The kernel launches of a typical layer, "before" and "after" fusion.
        code: The paths of its generated files.
    """

    start: int
    end: int
    model: str = ""
    warmed: bool = False
    captured_sizes: list[int] = field(default_factory=list)
    matches: dict[str, int] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)
    layer: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    code: list[str] = field(default_factory=list)

    def record_warmup(self, num_tokens: int, is_captured: bool) -> None:
        """Record that warmup ran the range with `num_tokens` tokens, in a graph mode or not."""
        self.warmed = True
        if is_captured:
            self.captured_sizes = sorted({*self.captured_sizes, num_tokens})


@dataclass
class CacheReport:
    """The use of the compile cache. The field names are keys of the `compile_report` RPC.

    Attributes:
        folder: The cache directory, or None if the cache is off.
        indexes: The path of the range index of each compiled model.
        misses: The reason for each cache miss.
    """

    folder: str | None = None
    indexes: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)


@dataclass
class ChoiceReport:
    """The side that runs one call. The field names are keys of the `compile_report` RPC.

    Attributes:
        model: The compiled model, or "LM head".
        shape: The shape of the weight, or else of one token of the input.
        start, end: The token counts to which the choice applies.
        selected: "plugin" or "vendor".
        reason: Why the vendor's side was selected.
        timings: For each timed "case", the "plugin_us" and "vendor_us" of one call.
        tiling: The tiling that `vllm-splice tune` found, or None for the default.
    """

    model: str
    op: str
    shape: str
    start: int
    end: int
    competitor: str
    selected: str
    reason: str | None
    timings: list[dict[str, Any]]
    tiling: list[int] | None


@dataclass
class SelectionReport:
    """The selection of kernels. The field names are keys of the `compile_report` RPC.

    Attributes:
        mode: The value of `kernel_selection` in effect, or None if no kernel has a competitor.
        timed: The number of timings that this start made instead of loading them.
        seconds: The time that they took, without compiling and loading the kernels.
        tried_tilings, untried_tilings: The progress of this start's search for tilings.
    """

    mode: str | None = None
    timed: int = 0
    seconds: float = 0.0
    tried_tilings: int = 0
    untried_tilings: int = 0


@dataclass
class PackingReport:
    """The packed copies of weights. The field names are keys of the `compile_report` RPC.

    Attributes:
        weights, bytes: The number of copies, and the memory that they take.
        disabled_reason: Why there are none, if the device can have any.
    """

    weights: int = 0
    bytes: int = 0
    disabled_reason: str | None = None


@dataclass
class StepReport:
    """The use of full-step graphs. The field names are keys of the `compile_report` RPC.

    Attributes:
        captured_sizes: The batch sizes that have a usable full-step graph.
        rounds: The number of multi-step batches.
        ordinary: The number of fallback steps, by the reason for the fallback.
        self_check_error: How the graphs failed their self-check at start-up, if they did.
        sampler: "splice" if the plugin's fused sampler serves, and otherwise "vllm".
        sampler_fallback_reason: Why CUDA keeps vLLM's sampler.
    """

    captured_sizes: list[int] = field(default_factory=list)
    rounds: int = 0
    ordinary: dict[str, int] = field(default_factory=dict)
    self_check_error: str | None = None
    sampler: str = "vllm"
    sampler_fallback_reason: str | None = None


class Report:
    """Collects a worker's diagnostics. It is only written to: no behaviour may depend on it.

    Attributes:
        builds: The number of compilations, by the kind given to `record_build`.
        built_after_ready: The part of `builds` that followed `mark_ready`.
        dynamic_inputs: The dynamic dimensions of each graph input that has any.
        ranges: The compile ranges, by the name of each compiled model.
        choices: The kernel choices, by the name of each compiled model and of the LM head.
        step_counts: The number of steps, by padded token count and execution path.
        recaptures: How often the graphs were captured again because a weight had moved.
    """

    def __init__(self, device: str, pipeline: str, fallback_reason: str | None = None) -> None:
        self.device = device
        self.pipeline = pipeline
        self.fallback_reason = fallback_reason
        self.builds: Counter[str] = Counter()
        self.built_after_ready: Counter[str] = Counter()
        self.dynamic_inputs: dict[str, list[int]] = {}
        self.ranges: dict[str, list[RangeReport]] = {}
        self.cache = CacheReport()
        self.kernel_selection = SelectionReport()
        self.choices: dict[str, list[ChoiceReport]] = {}
        self.packing = PackingReport()
        self.steps = StepReport()
        self.step_counts: Counter[tuple[int, str]] = Counter()
        self.recaptures = 0
        self._is_ready = False
        # Each phase in order, with its start and end in seconds since `_start_time`.
        self._timeline: list[tuple[str, float, float]] = []
        self._phase = "other"
        self._start_time = time.perf_counter()

    def mark_ready(self) -> None:
        """End the start-up timeline, and discard the steps counted during start-up.

        A second call (elastic expert parallelism warms up again) keeps the counts of serving.
        """
        if not self._is_ready:
            self._switch_phase("other")
            self.step_counts.clear()
            self.steps.rounds, self.steps.ordinary = 0, {}
        self._is_ready = True

    def record_build(self, kind: str) -> None:
        """Count one compilation. `kind` is "trace", "piece", "torch.compile" or a kernel's name."""
        self.builds[kind] += 1
        if self._is_ready:
            self.built_after_ready[kind] += 1

    def record_step(self, num_tokens: int, path: str) -> None:
        """Count one fallback step by padded token count and `path`: full, piecewise or none."""
        self.step_counts[num_tokens, path] += 1

    def record_fallback_steps(self, reason: str, num_steps: int) -> None:
        """Count `num_steps` steps that replayed no full-step graph because of `reason`."""
        self.steps.ordinary[reason] = self.steps.ordinary.get(reason, 0) + num_steps

    def record_full_steps(self, num_tokens: int, num_steps: int) -> None:
        """Count one multi-step batch: `num_steps` replays of the graph for `num_tokens`."""
        self.step_counts[num_tokens, "whole"] += num_steps
        self.steps.rounds += 1

    @contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        """Attribute the block's time to the phase `name`, except that of nested phases."""
        outer_phase = self._phase
        self._switch_phase(name)
        try:
            yield
        finally:
            self._switch_phase(outer_phase)

    def _switch_phase(self, phase: str) -> None:
        if not self._is_ready:
            start = self._timeline[-1][2] if self._timeline else 0.0
            if self._timeline and self._timeline[-1][0] == self._phase:
                start = self._timeline.pop()[1]
            self._timeline.append((self._phase, start, time.perf_counter() - self._start_time))
            self._phase = phase

    def count_steps_by_range(self) -> dict[str, dict[str, int]]:
        """Return the step counts by the first model's ranges and by path; "all" without ranges."""
        entries = next(iter(self.ranges.values()), [])
        # A single size takes precedence over the range that contains it.
        narrowest_first = sorted(entries, key=lambda entry: entry.end - entry.start)
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for (num_tokens, path), count in self.step_counts.items():
            entry = next((e for e in narrowest_first if e.start <= num_tokens <= e.end), None)
            counts[str(TokenRange(entry.start, entry.end)) if entry else "all"][path] += count
        return {label: dict(paths) for label, paths in counts.items()}

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON-serialisable result of the `compile_report` RPC."""
        by_range = self.count_steps_by_range()
        num_full_steps = sum(paths.get("whole", 0) for paths in by_range.values())
        seconds: defaultdict[str, float] = defaultdict(float)
        for phase, start, end in self._timeline:
            seconds[phase] += end - start
        choices = [asdict(choice) for model in self.choices.values() for choice in model]
        return {
            "device": self.device,
            "pipeline": self.pipeline,
            "handed_over": self.fallback_reason,
            "traces": self.builds["trace"],
            "compiles": self.builds["piece"],
            "compiles_after_ready": self.built_after_ready.total(),
            "built_after_ready": dict(self.built_after_ready),
            "recaptures": self.recaptures,
            "dynamic_inputs": self.dynamic_inputs,
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
            "start_up_seconds": round(sum(seconds.values()), 3),
            "timeline": [[name, round(t0, 3), round(t1, 3)] for name, t0, t1 in self._timeline],
            "cache": asdict(self.cache),
            "kernel_selection": asdict(self.kernel_selection) | {"choices": choices},
            "packing": asdict(self.packing),
            "steps": asdict(self.steps) | {"whole": num_full_steps, "by_range": by_range},
            "ranges": [asdict(entry) for model in self.ranges.values() for entry in model],
        }


def format_summary(report: dict[str, Any]) -> list[str]:
    """Return the sentences that summarise a worker's start-up, from `Report.as_dict`'s result."""
    phases = sorted(report["seconds"].items(), key=itemgetter(1), reverse=True)
    longest = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases[:4])
    lines = [f"Ready on {report['device']} in {report['start_up_seconds']:.1f} s ({longest})."]
    if report["pipeline"] == "vllm":
        return [*lines, f"vLLM's own pipeline serves the model: {report['handed_over']}."]
    if not report["ranges"]:
        return [*lines, "Nothing is fused, because vLLM does not compile this model."]
    misses = "; ".join(dict.fromkeys(report["cache"]["misses"]))
    traced = f"Traced, because {misses}" if misses else "The cache had the trace"
    lines.append(f"{traced}. Pieces built: {report['compiles']}.")
    if (selection := report["kernel_selection"])["mode"] == "measured":
        lines.append(format_selection_summary(selection))
    if (packing := report["packing"])["weights"]:
        gibibytes = packing["bytes"] / 2**30
        lines.append(f"{packing['weights']} weights have a 12-bit copy, in {gibibytes:.1f} GiB.")
    for model, entries in groupby(report["ranges"], key=itemgetter("model")):
        layers = [(TokenRange(e["start"], e["end"]), e["layer"]) for e in entries]
        if before := len(layers[0][1]["before"]):
            after = ", ".join(f"{len(layer['after'])} at {tokens}" for tokens, layer in layers)
            lines.append(f"{model} has {before} launches a layer unfused, and {after} tokens.")
    return lines


def format_selection_summary(selection: dict[str, Any]) -> str:
    """Return sentences that count the choices in the report's `kernel_selection`."""
    choices = selection["choices"]
    source = f"Timing for {selection['seconds']:.1f} s" if selection["timed"] else "Cached timings"
    plugin_count = sum(choice["selected"] == "plugin" for choice in choices)
    text = f"{source} selected the plugin's kernel in {plugin_count} of {len(choices)} choices."
    if untimed_count := sum(not choice["timings"] for choice in choices):
        text += f" {untimed_count} were not timed: run `vllm-splice tune`."
    return text

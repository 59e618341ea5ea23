"""Decide from timings which calls use the plugin's kernels. This module runs nothing."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, NamedTuple

from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.self_check import Call
from vllm_plugin.compiler.tuning.benchmark import Benchmark, Case
from vllm_plugin.compiler.tuning.calls import CompetingCalls, describe_call
from vllm_plugin.compiler.tuning.timings import Timing
from vllm_plugin.fx.values import NUM_TOKENS
from vllm_plugin.ops.definition import OPS_BY_NAME, FusedOp
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ranges import TokenRange

# Timings that differ by less than this fraction are a tie, in which the static choice stays.
MARGIN = 0.02
# A tiling replaces another only if it saves this fraction of the time on average.
MIN_TILING_GAIN = 0.01
UNKNOWN_CALL_REASON = "not timed: this call replaces one for which the vendor's kernel was selected"
DEPENDENT_REASON = "it needs the residual addition in the matmul before it, which is the vendor's"


class Choice(NamedTuple):
    """The side that runs one call at some token counts.

    Attributes:
        rejection: Why the vendor's side runs, or None if the plugin's does.
    """

    call: Call
    tokens: TokenRange
    rejection: str | None


def get_static_rejection(kernels: KernelSet, op: FusedOp, num_tokens: int) -> str | None:
    """Return why `op` does not serve `num_tokens` tokens without a timing, or None if it does."""
    competitor = kernels.kernels[op].competitor
    if competitor and num_tokens > competitor.static_max_tokens:
        limit = competitor.static_max_tokens
        return f"not timed: {competitor.name} serves above a token count of {limit}"
    return None


def compare_sides(benchmark: Benchmark, timing: Timing, credit_us: float = 0) -> tuple[float, str]:
    """Return the kernel's gain in microseconds, negative if it loses, and its worst case as text.

    It may lose no case by more than the margin. Where it is not the static choice, it must also win
    one by the margin. It cannot win all: at a long context, both sides are bound by bandwidth.

    Args:
        credit_us: What attention may also lose at the longest context. A loss is assumed to grow in
            proportion to the context.
    """
    if not timing.kernel_us:
        return -math.inf, f"not timed: {timing.untimed_reason}"
    competitor = benchmark.competitor
    rows = list(zip(benchmark.cases, timing.kernel_us, timing.vendor_us, strict=True))

    def get_gain(row: tuple[Case, float, float]) -> float:
        case, kernel_us, vendor_us = row
        share = case.batch[0].seq_len / competitor.max_context if case.batch else 0
        return vendor_us * (1 + MARGIN) + credit_us * share - kernel_us

    case, kernel_us, vendor_us = worst = min(rows, key=get_gain)
    gain = get_gain(worst)
    if benchmark.tokens.end > competitor.static_max_tokens:
        gain = min(gain, max(vendor * (1 - MARGIN) - kernel for _, kernel, vendor in rows))
    text = f"timing: {kernel_us:.1f} us against {vendor_us:.1f} us for {competitor.name} at {case}"
    return gain, text


def choose_tiling(benchmark: Benchmark, timing: Timing, credit_us: float = 0) -> Timing:
    """Return `timing` or one of its alternatives: the fastest that does not lose, if any."""
    best = timing
    for tiling, kernel_us in timing.alternatives:
        other = replace(timing, tiling=tiling, kernel_us=kernel_us)
        best_wins, wins = (compare_sides(benchmark, x, credit_us)[0] >= 0 for x in (best, other))
        ratios = (new / old for new, old in zip(kernel_us, best.kernel_us, strict=True))
        if wins and (not best_wins or geometric_mean(ratios) <= 1 - MIN_TILING_GAIN):
            best = other
    return best


def decide_range(
    measured: Mapping[int, tuple[Benchmark, Timing]], competing: CompetingCalls
) -> dict[int, tuple[Timing, str | None]]:
    """Return the timing of each call's tiling and its rejection or None, for one range.

    Attention is decided last. At a long context it may lose what the other calls of its layer gain,
    because it gains far more at a short one, and the step is still no slower than the vendor's.

    Args:
        measured: The range's benchmarks with their timings, by the index of the call.
    """
    attention = {i: pair for i, pair in measured.items() if pair[0].competitor.max_context}
    timings = {i: choose_tiling(*pair) for i, pair in measured.items() if i not in attention}
    comparisons = {i: compare_sides(measured[i][0], timing) for i, timing in timings.items()}
    rejections = reject_calls(comparisons, competing.dependencies)
    step_gain_us = sum(
        competing.counts[index] * min(map(operator.sub, timing.vendor_us, timing.kernel_us))
        for index, timing in timings.items()
        if not rejections[index]
    )
    for index, (benchmark, timing) in attention.items():
        credit_us = max(step_gain_us, 0) / sum(competing.counts[each] for each in attention)
        timings[index] = choose_tiling(benchmark, timing, credit_us)
        gain, text = compare_sides(benchmark, timings[index], credit_us)
        rejections[index] = text if gain < 0 else None
    return {index: (timings[index], rejections[index]) for index in measured}


def reject_calls(
    comparisons: Mapping[int, tuple[float, str]], dependencies: Sequence[tuple[int, int]]
) -> dict[int, str | None]:
    """Return each call's rejection, or None if the plugin's kernel runs it.

    A slower call stays if each call that depends on it gains more than it loses. The gain of one
    call makes up for one loss only, since a node has one producer.

    Args:
        comparisons: The result of `compare_sides`, by the index of the call.
        dependencies: As in `CompetingCalls`.
    """
    gains = {index: gain for index, (gain, _) in comparisons.items()}
    rejections: dict[int, str | None] = {}
    for index, (gain, text) in comparisons.items():
        dependent_gains = [gains.get(second, 0) for first, second in dependencies if first == index]
        credit = max(min(dependent_gains, default=0), 0)
        rejections[index] = None if gain + credit >= 0 else text
    for index in [index for index, rejection in rejections.items() if rejection is None]:
        producers = [first for first, second in dependencies if second == index]
        if producers and all(rejections.get(first, DEPENDENT_REASON) for first in producers):
            rejections[index] = DEPENDENT_REASON
    return rejections


class Selection:
    """The choices for one graph, at each token count that a competing kernel serves.

    Args:
        choices: For each call, in ascending order of their token counts.
        mode: The value of the setting `kernel_selection` that is in effect.
    """

    def __init__(self, choices: Sequence[Choice], kernels: KernelSet, mode: str) -> None:
        self.choices = choices
        self._kernels = kernels
        self._mode = mode

    def get_endpoints(self) -> set[int]:
        """Return the token counts at which a used kernel starts, ends or changes its variant."""
        used = [choice for choice in self.choices if not choice.rejection]
        below = {(call, tokens.end) for call, tokens, _ in used}
        above = {(call, tokens.start - 1) for call, tokens, _ in used if tokens.start > 1}
        return {
            end
            for call, end in below | above
            if (call, end) not in below & above
            or end in self._kernels.kernels[OPS_BY_NAME[call[0]]].boundaries
        }

    def get_range_filter(self, tokens: TokenRange) -> "RangeFilter":
        """Return the choices for code that serves all of `tokens`."""
        sizes = {NUM_TOKENS: tokens.start} if tokens.single_size else {}
        rejections: dict[str, str | None] = {}
        for call, (start, end), rejection in self.choices:
            if start <= tokens.end and tokens.start <= end:
                key = describe_call(call, sizes)
                rejections[key] = rejections.get(key) or rejection
        return RangeFilter(self._kernels, self._mode, tokens.end, rejections)


class RangeFilter(NamedTuple):
    """The choices for one compile range.

    Attributes:
        rejections: The rejection or None of each known call, by its description.
    """

    kernels: KernelSet
    mode: str
    max_tokens: int
    rejections: dict[str, str | None]

    def hash_choices(self) -> str:
        """Return a hash of everything on which `get_rejection` depends within one range index."""
        return keys.hash_json([self.mode, self.rejections])

    def get_rejection(self, op: FusedOp, specs: Sequence[Any]) -> str | None:
        """Return why the vendor's kernels must run this call of `op`, or None."""
        if self.mode == "plugin" or not self.kernels.kernels[op].competitor:
            return None
        if self.mode == "static":
            return get_static_rejection(self.kernels, op, self.max_tokens)
        return self.rejections.get(describe_call((op.name, tuple(specs)), {}), UNKNOWN_CALL_REASON)

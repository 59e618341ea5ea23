"""Run benchmarks on the device's timer: once at the first start, or in a search for tilings."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import batched, chain
from statistics import fmean

from vllm_plugin.compiler.tuning.benchmark import Benchmark, Tiling
from vllm_plugin.compiler.tuning.selection import MIN_TILING_GAIN
from vllm_plugin.compiler.tuning.timings import Timing, TimingStore
from vllm_plugin.log import logger
from vllm_plugin.ops.kernel_set import KernelSet, KernelTimer, Launches
from vllm_plugin.report import Report

# The time limit of all timing in one start.
TIMEOUT_SECONDS = 2.0
TIMEOUT_REASON = "the time limit was reached"
# The number of tilings that compile in parallel.
SEARCH_BATCH_SIZE = 16


class Measurer:
    """Adds timings to `store`, within a time limit that all of its calls share.

    Args:
        search_seconds: If above 0, stored timings are repeated, and tilings are searched for this
            long. This time includes compilation, unlike TIMEOUT_SECONDS.
    """

    def __init__(
        self, kernels: KernelSet, store: TimingStore, report: Report, search_seconds: float
    ) -> None:
        assert kernels.timer is not None
        self._timer: KernelTimer = kernels.timer
        self._compile_only = kernels.compile_only or nullcontext
        self._store = store
        self._report = report
        self._search_seconds = search_seconds
        self._timed_seconds = 0.0
        self._longest_case_seconds = 0.0

    def measure(self, benchmarks: Sequence[Benchmark], time_share: float) -> None:
        """Give each of `benchmarks` a timing, in order. No error of the device is raised.

        Args:
            time_share: The fraction of the remaining time that they may take.
        """
        is_search = self._search_seconds > 0
        pending = [each for each in benchmarks if is_search or not self._store.get(*each.key)]
        if not pending:
            return
        start = time.perf_counter()
        # A search has no limit here: its result would be worthless without these timings.
        limit = float("inf") if is_search else TIMEOUT_SECONDS
        limit = self._timed_seconds + (limit - self._timed_seconds) * time_share
        try:
            with self._report.time_phase("tuning"):
                self._compile_kernels((each, self._list_tilings(each)) for each in pending)
                with self._timer:
                    for benchmark in pending:
                        self._measure_benchmark(benchmark, limit)
                if is_search:
                    self._search_tilings(benchmarks, start + self._search_seconds * time_share)
        except Exception as error:
            for benchmark in pending:
                self._record_error(benchmark, error)
        if is_search:  # It stays above 0, so that the next call repeats its timings too.
            self._search_seconds = max(self._search_seconds + start - time.perf_counter(), 1e-9)
        self._report.kernel_selection.seconds = round(self._timed_seconds, 3)

    def _list_tilings(self, benchmark: Benchmark) -> list[Tiling]:
        """Return the stored tiling or the default, and then the start tilings."""
        return [(self._store.get(*benchmark.key) or Timing()).tiling, *benchmark.start_tilings]

    def _compile_kernels(self, variants: Iterable[tuple[Benchmark, list[Tiling]]]) -> None:
        with self._compile_only():
            for benchmark, tilings in variants:
                for case in benchmark.smallest_cases:
                    # Timing raises the error again.
                    with self._timer, suppress(Exception):
                        _run_launches_once(benchmark.create_sides(case, tilings))

    def _measure_benchmark(self, benchmark: Benchmark, limit: float) -> None:
        is_search = self._search_seconds > 0
        # Small batches gain most, and time out only if the host stalls. So they may exceed their
        # graph's share of the time, and the next start repeats those that time out.
        is_small_batch = benchmark.tokens.end <= benchmark.competitor.static_max_tokens
        if is_small_batch:
            limit = max(limit, TIMEOUT_SECONDS)
        try:
            timing = self._time_start_tilings(benchmark, limit)
        except TimeoutError:
            timing = Timing(untimed_reason=TIMEOUT_REASON)
        except Exception as error:
            self._record_error(benchmark, error)
            return
        else:
            self._report.kernel_selection.timed += 1
        # Replicas that start together adopt the first one's timing, so they make the same choices.
        if is_search or not self._store.get(*benchmark.key):
            is_persistent = bool(timing.kernel_us) or not is_small_batch
            self._store.put(*benchmark.key, timing, is_persistent=is_persistent)

    def _time_start_tilings(self, benchmark: Benchmark, limit: float) -> Timing:
        """Return a new timing of the stored tiling, with the start tilings that can be launched."""
        stored = self._store.get(*benchmark.key) or Timing()
        tilings = [each for each in benchmark.start_tilings if self._can_launch(benchmark, each)]
        kernel_us, *times, vendor_us = self._time_cases(benchmark, [stored.tiling, *tilings], limit)
        alternatives = list(zip(tilings, times, strict=True))
        return Timing(
            kernel_us, vendor_us, None, stored.tiling, alternatives, stored.tried_tiling_count
        )

    def _can_launch(self, benchmark: Benchmark, tiling: Tiling) -> bool:
        try:
            with self._report.time_phase("kernels"):
                _run_launches_once(benchmark.create_sides(benchmark.cases[0], [tiling])[:1])
        except Exception as error:
            logger.debug("The tiling %s of %s raised %r.", tiling, benchmark.op.name, error)
            return False
        return True

    def _record_error(self, benchmark: Benchmark, error: Exception) -> None:
        """Leave `benchmark` untimed in this process only, unless it has a timing already."""
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        logger.warning(
            "Timing %s at %s tokens raised %s", benchmark.op.name, benchmark.tokens, reason
        )
        if not self._store.get(*benchmark.key):
            self._store.put(*benchmark.key, Timing(untimed_reason=reason), is_persistent=False)

    def _time_cases(
        self, benchmark: Benchmark, tilings: Sequence[Tiling], limit: float = float("inf")
    ) -> list[list[float]]:
        """Return each case's microseconds a call, for each of `tilings` and for the competitor.

        Raises:
            TimeoutError: If another case could take the total time of timing above `limit`.
        """
        by_case = []
        for case in benchmark.cases:
            case_start = self._timed_seconds
            if case_start + self._longest_case_seconds > limit:
                raise TimeoutError
            with self._count_time():
                sides = benchmark.create_sides(case, tilings, self._timer.cache_bytes)
            # A first call loads code and allocates workspaces, as warmup would have to otherwise.
            with self._report.time_phase("kernels"):
                _run_launches_once(sides)
            with self._count_time():
                seconds = self._timer.time_launches(sides)
            by_case.append([round(total / len(sides[0]) * 1e6, 2) for total in seconds])
            del sides  # Before the next case allocates its tensors.
            case_seconds = self._timed_seconds - case_start
            self._longest_case_seconds = max(self._longest_case_seconds, case_seconds)
        return list(map(list, zip(*by_case, strict=True)))

    @contextmanager
    def _count_time(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._timed_seconds += time.perf_counter() - start

    def _search_tilings(self, benchmarks: Sequence[Benchmark], deadline: float) -> None:
        """Try the untried tilings until `deadline`, each benchmark's most promising ones first."""
        timings = [(each, self._store.get(*each.key)) for each in benchmarks]
        queue = [
            (index, benchmark, tiling)
            for benchmark, timing in timings
            if timing and timing.kernel_us
            for index, tiling in enumerate(benchmark.list_tilings())
            if index >= timing.tried_tiling_count
        ]
        queue.sort(key=lambda item: item[0])
        report = self._report.kernel_selection
        report.untried_tilings += len(queue)
        for batch in batched(queue, SEARCH_BATCH_SIZE):
            if time.perf_counter() > deadline:
                return
            self._compile_kernels((benchmark, [tiling]) for _, benchmark, tiling in batch)
            for index, benchmark, tiling in batch:
                # Leaving the timer raises if the device has failed, so that nothing is stored.
                with self._timer:
                    timing = self._try_tiling(benchmark, tiling)
                self._store.put(*benchmark.key, replace(timing, tried_tiling_count=index + 1))
                report.tried_tilings += 1
                report.untried_tilings -= 1
            logger.info(
                "Tried %d tilings, %d remain.", report.tried_tilings, report.untried_tilings
            )

    def _try_tiling(self, benchmark: Benchmark, tiling: list[int]) -> Timing:
        """Return the timing of `tiling` if it is faster and correct, or else the stored one."""
        best = self._store.get(*benchmark.key) or Timing()
        try:
            best_us, kernel_us, vendor_us = self._time_cases(benchmark, [best.tiling, tiling])
        except Exception as error:
            logger.debug("The tiling %s of %s raised %r.", tiling, benchmark.op.name, error)
            return best
        gains = [1 - new / old for new, old in zip(kernel_us, best_us, strict=True)]
        if fmean(gains) < MIN_TILING_GAIN or min(gains) < -MIN_TILING_GAIN:
            return best
        if failure := benchmark.check_tiling(tiling):
            logger.warning("The tiling %s of %s is wrong: %s", tiling, benchmark.op.name, failure)
            return best
        return replace(best, kernel_us=kernel_us, vendor_us=vendor_us, tiling=tiling)


def _run_launches_once(sides: Sequence[Launches]) -> None:
    """Run each distinct launch, so that no layer initialises its state during a capture."""
    for launch in dict.fromkeys(chain.from_iterable(sides)):
        launch()

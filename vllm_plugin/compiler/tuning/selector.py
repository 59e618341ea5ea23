"""`KernelSelector`: from a graph's competing calls to the choices that all ranks agree on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import sympy
from vllm.config import VllmConfig

from vllm_plugin.compiler.cache.code import CodeFiles
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.compiler.check_inputs import name_specs
from vllm_plugin.compiler.self_check import Call
from vllm_plugin.compiler.tuning.benchmark import Benchmark
from vllm_plugin.compiler.tuning.calls import CompetingCalls
from vllm_plugin.compiler.tuning.measurement import Measurer
from vllm_plugin.compiler.tuning.selection import (
    Choice,
    Selection,
    decide_range,
    get_static_rejection,
)
from vllm_plugin.compiler.tuning.tiling_table import TilingTable
from vllm_plugin.compiler.tuning.timings import Timing, TimingStore
from vllm_plugin.config import get_resolved_settings
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops.definition import OPS_BY_NAME
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ranges import RangePlan, TokenRange
from vllm_plugin.ranks import gather_stage_ranks
from vllm_plugin.report import ChoiceReport, Report


def get_selection_mode(config: VllmConfig, kernels: KernelSet, store: Store) -> str:
    """Return the setting `kernel_selection`, or what replaces it if timings cannot be used."""
    mode = get_resolved_settings(config).kernel_selection
    if mode == "measured" and kernels.timer is None:
        return "plugin"
    # Without a cache, each start could choose, and so round, differently.
    return "static" if mode == "measured" and store.root is None else mode


class _Row(NamedTuple):
    benchmark: Benchmark
    timing: Timing
    rejection: str | None


class KernelSelector:
    """Selects the kernels of all of a worker's graphs, and times those that the cache lacks.

    Args:
        kernels: The kernels that all ranks have, wrapped by `tilings`.
    """

    def __init__(
        self,
        config: VllmConfig,
        kernels: KernelSet,
        tilings: TilingTable,
        files: CodeFiles,
        report: Report,
    ) -> None:
        self._config = config
        self._kernels = kernels
        self._tilings = tilings
        self._files = files
        self._report = report

    @cached_property
    def _mode(self) -> str:
        return get_selection_mode(self._config, self._kernels, self._files.store)

    @cached_property
    def _timings(self) -> TimingStore:
        assert self._kernels.timer is not None
        key = {**self._files.key, **self._kernels.timer.factors}
        return TimingStore(self._files.store, key | {"rank": self._config.parallel_config.rank})

    @cached_property
    def _measurer(self) -> Measurer:
        search_seconds = get_resolved_settings(self._config).tiling_search_seconds
        return Measurer(self._kernels, self._timings, self._report, search_seconds)

    def select_kernels(
        self,
        name: str,
        competing: CompetingCalls,
        hints: Mapping[sympy.Symbol, int],
        max_tokens: int,
        time_share: float = 1.0,
    ) -> Selection:
        """Return the choices for `competing`. All tensor-parallel ranks must call this together.

        Args:
            name: The graph's name in the report.
            hints: A value for each symbolic size other than the token count.
            time_share: The fraction of the remaining time for timing that this graph may take.
        """
        benchmarks = self._create_benchmarks(competing.calls, hints, max_tokens)
        if self._mode == "measured":
            # If the time runs out, the large batches are left, at which fusion gains least.
            ordered = [each for by_index in benchmarks for each in by_index.values()]
            self._measurer.measure(ordered, time_share)
        rows = _agree_across_ranks(
            [
                _Row(by_index[index], timing, rejection)
                for by_index in benchmarks
                for index, (timing, rejection) in self._decide_range(by_index, competing).items()
            ]
        )
        for benchmark, timing, rejection in rows:
            if timing.tiling and not rejection:
                self._tilings.add_tiling(benchmark, timing.tiling)
        if rows:
            self._report.kernel_selection.mode = self._mode
            self._report.choices[name] = [_describe_choice(name, *row) for row in rows]
        choices = [Choice(each.call, each.tokens, rejection) for each, _, rejection in rows]
        return Selection(choices, self._kernels, self._mode)

    def _create_benchmarks(
        self, calls: Sequence[Call], hints: Mapping[sympy.Symbol, int], max_tokens: int
    ) -> list[dict[int, Benchmark]]:
        """Return, for each range between the kernels' boundaries, a benchmark by call index."""
        layers = self._config.compilation_config.static_forward_context
        kernels = [self._kernels.kernels[OPS_BY_NAME[op_name]] for op_name, _ in calls]
        plan = RangePlan(max_tokens, [end for kernel in kernels for end in kernel.boundaries])
        return [
            {
                index: Benchmark(calls[index], tokens, hints, self._kernels, layers)
                for index, kernel in enumerate(kernels)
                if kernel.min_tokens_exclusive < tokens.end <= kernel.max_tokens
            }
            for tokens in plan.ranges
        ]

    def _decide_range(
        self, benchmarks: Mapping[int, Benchmark], competing: CompetingCalls
    ) -> dict[int, tuple[Timing, str | None]]:
        """Return this rank's timing and its rejection or None for each call, by its index."""
        if self._mode == "measured":
            measured = {
                index: (benchmark, self._timings.get(*benchmark.key) or Timing())
                for index, benchmark in benchmarks.items()
            }
            return decide_range(measured, competing)
        if self._mode == "static":
            return {
                index: (Timing(), get_static_rejection(self._kernels, each.op, each.tokens.end))
                for index, each in benchmarks.items()
            }
        return {index: (Timing(), None) for index in benchmarks}


def _describe_choice(
    name: str, benchmark: Benchmark, timing: Timing, rejection: str | None
) -> ChoiceReport:
    specs = name_specs(benchmark.op, benchmark.call[1])
    cold = specs.get(benchmark.competitor.cold_parameter)
    shape = cold.shape if isinstance(cold, TensorSpec) else benchmark.call[1][0].shape[1:]
    cases = zip(benchmark.cases, timing.kernel_us, timing.vendor_us, strict=False)
    return ChoiceReport(
        name,
        benchmark.op.name,
        "x".join(map(str, shape)),
        *benchmark.tokens,
        competitor=benchmark.competitor.name,
        selected="vendor" if rejection else "plugin",
        reason=rejection,
        timings=[{"case": str(c), "plugin_us": k, "vendor_us": v} for c, k, v in cases],
        tiling=timing.tiling,
    )


def _agree_across_ranks(rows: list[_Row]) -> list[_Row]:
    """Return `rows`, with each rejected that any tensor-parallel rank rejects."""
    keys = list(_number_benchmarks(row.benchmark for row in rows))
    local = {key: row.rejection for key, row in zip(keys, rows, strict=True)}
    rejections = {
        key: text for rank in gather_stage_ranks(local) for key, text in rank.items() if text
    }
    return [
        row._replace(rejection=rejections.get(key)) for key, row in zip(keys, rows, strict=True)
    ]


def _number_benchmarks(benchmarks: Iterable[Benchmark]) -> Iterator[Any]:
    """Yield a key for each that is the same on all ranks, of which only one has the bias."""
    counts: Counter[tuple[str, TokenRange]] = Counter()
    for benchmark in benchmarks:
        key = benchmark.op.name, benchmark.tokens
        counts[key] += 1
        yield *key, counts[key]

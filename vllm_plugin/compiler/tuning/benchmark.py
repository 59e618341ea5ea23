"""Time one call's kernel and its competitor, on the inputs and in the order of a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import sympy
from vllm.utils.math_utils import cdiv

from vllm_plugin.compiler.check_inputs import create_arguments, name_specs
from vllm_plugin.compiler.self_check import Call, SelfCheck
from vllm_plugin.compiler.tuning.calls import describe_call
from vllm_plugin.fx.values import NUM_TOKENS, substitute_symbols
from vllm_plugin.ops.check_spec import CheckBatch
from vllm_plugin.ops.definition import OPS_BY_NAME
from vllm_plugin.ops.kernel_set import Competitor, KernelSet, Launches
from vllm_plugin.ranges import TokenRange

# The bounds of the number of consecutive calls that are timed together. Several calls show the
# overlap of dependent launches, and amortise the graph's own launch.
MIN_LAUNCH_COUNT, MAX_LAUNCH_COUNT = 4, 12
# The timer starts with an empty cache. A tensor is read again only after this many cache sizes.
REUSE_DISTANCE = 2
Tiling = Sequence[int] | None


class Case(NamedTuple):
    """The inputs of one timing: a token count, the specs at that count, and attention's batch."""

    num_tokens: int
    specs: tuple[Any, ...]
    batch: CheckBatch

    def __str__(self) -> str:
        context = f", context {self.batch[0].seq_len}" if self.batch else ""
        if 0 < len(self.batch) < self.num_tokens:
            context += f", {self.batch[0].query_len} tokens a request"
        padding_count = sum(request.seq_len == 0 for request in self.batch)
        return f"batch {self.num_tokens - padding_count}{context}"


@dataclass
class Benchmark:
    """One call, for a range of token counts that one variant of its kernel serves.

    Attributes:
        hints: A value for each symbolic size other than the token count.
        layers: The model's layers, by name.
    """

    call: Call
    tokens: TokenRange
    hints: Mapping[sympy.Symbol, int]
    kernels: KernelSet
    layers: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.op = OPS_BY_NAME[self.call[0]]
        self.kernel = self.kernels.kernels[self.op]
        assert self.kernel.competitor is not None
        self.competitor: Competitor = self.kernel.competitor

    @cached_property
    def cases(self) -> list[Case]:
        """The first token count, at which the kernel's tiles have most padding, and the last."""
        cases = []
        for count in sorted(set(self.tokens)):
            specs = substitute_symbols(self.call[1], {**self.hints, NUM_TOKENS: count})
            batches = self.competitor.get_batches(name_specs(self.op, specs))
            cases += [Case(count, specs, batch) for batch in batches]
        return cases

    @property
    def smallest_cases(self) -> list[Case]:
        """For each token count, the case with the smallest inputs."""
        return [next(cases) for _, cases in groupby(self.cases, lambda case: case.num_tokens)]

    @cached_property
    def key(self) -> tuple[str, str]:
        """The descriptions of the call and of its cases, under which its timing is stored."""
        return describe_call(self.call, self.hints), "; ".join(map(str, self.cases))

    def create_sides(
        self, case: Case, tilings: Sequence[Tiling], cache_bytes: int = 0
    ) -> list[Launches]:
        """Return the kernel's launches with each of `tilings`, and then the competitor's.

        Args:
            cache_bytes: The size of the cache in which no launch may find its cold tensor.
        """
        op, competitor = self.op, self.competitor
        if competitor.bind_layers:
            launches, vendor = competitor.bind_layers(self.layers, name_specs(op, case.specs))
            return [*([_bind_tiling(run, each) for run in launches] for each in tilings), vendor]
        assert competitor.bind is not None
        arguments = create_arguments(op, case.specs, self.kernels, case.batch)
        cold = arguments[competitor.cold_parameter]
        copy_count = min(cdiv(REUSE_DISTANCE * cache_bytes, cold.nbytes), MAX_LAUNCH_COUNT)
        copies = [
            op.pack_arguments((arguments | {competitor.cold_parameter: copy}).values())
            for copy in (cold, *(cold.clone() for _ in range(copy_count - 1)))
        ]
        runs = (_bind_tiling(self.kernel.run, tiling) for tiling in tilings)
        sides = [[partial(run, *packed) for packed in copies] for run in runs]
        repeat_count = cdiv(MIN_LAUNCH_COUNT, len(copies))
        vendor = [competitor.bind(*packed) for packed in copies]
        return [side * repeat_count for side in (*sides, vendor)]

    @cached_property
    def start_tilings(self) -> list[list[int]]:
        """The alternatives to the kernel's default tiling that every timing includes."""
        get_tilings = self.kernel.get_start_tilings
        return self._call_with_arguments(get_tilings) if get_tilings else []

    def list_tilings(self) -> list[list[int]]:
        """Return the alternatives to the kernel's default tiling, for a search."""
        return self._call_with_arguments(self.kernel.get_tilings)

    def _call_with_arguments(self, get_tilings: Callable[..., Any]) -> list[list[int]]:
        _, specs, batch = self.smallest_cases[-1]
        arguments = create_arguments(self.op, specs, self.kernels, batch)
        return list(map(list, get_tilings(*self.op.pack_arguments(arguments.values()))))

    def check_tiling(self, tiling: Tiling) -> str | None:
        """Return how the kernel with `tiling` differs from the op's reference, or None."""
        table = {self.op: replace(self.kernel, run=_bind_tiling(self.kernel.run, tiling))}
        self_check = SelfCheck(replace(self.kernels, kernels=table, compile_only=None))
        cases = self_check.create_cases(self.call, *self.tokens, self.hints)
        return self_check.run_cases(list(cases)).get(self.op.name)


def _bind_tiling(run: Any, tiling: Tiling) -> Any:
    return run if tiling is None else partial(run, tiling=tuple(tiling))

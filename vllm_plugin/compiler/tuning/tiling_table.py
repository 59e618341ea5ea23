"""Pass a kernel the tiling that the search stored for the shapes of its call."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from vllm_plugin.compiler.tuning.benchmark import Benchmark
from vllm_plugin.fx.values import NUM_TOKENS, substitute_symbols
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.kernel_set import KernelSet


class TilingTable:
    """The tilings that replace the kernels' defaults, by op and by the shapes of the tensors."""

    def __init__(self) -> None:
        self._tilings: dict[FusedOp, dict[tuple[Any, ...], tuple[int, ...]]] = {}

    def wrap_kernels(self, kernels: KernelSet) -> KernelSet:
        """Return `kernels`, in which each that is timed looks its tiling up in this table."""
        wrapped = {
            op: replace(kernel, run=self._wrap_kernel(op, kernel.run))
            for op, kernel in kernels.kernels.items()
            if kernels.timer and kernel.competitor
        }
        return replace(kernels, kernels={**kernels.kernels, **wrapped}) if wrapped else kernels

    def add_tiling(self, benchmark: Benchmark, tiling: Sequence[int]) -> None:
        """Make the call of `benchmark` use `tiling` at all of its token counts."""
        for count in range(benchmark.tokens.start, benchmark.tokens.end + 1):
            specs = substitute_symbols(benchmark.call[1], {**benchmark.hints, NUM_TOKENS: count})
            self._tilings[benchmark.op][_get_shapes(specs)] = tuple(tiling)

    def _wrap_kernel(self, op: FusedOp, run: Callable[..., Any]) -> Callable[..., Any]:
        tilings = self._tilings[op] = {}
        described_count = len(op.described_parameters)

        def run_with_tiling(*arguments: Any, **options: Any) -> Any:
            if tilings and not options:
                flat = chain.from_iterable(x if hasattr(x, "_fields") else (x,) for x in arguments)
                if tiling := tilings.get(_get_shapes(islice(flat, described_count))):
                    return run(*arguments, tiling=tiling)
            return run(*arguments, **options)

        return run_with_tiling


def _get_shapes(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """Return the index and shape of each tensor or spec. Torch omits trailing default scalars."""
    return tuple([(index, *x.shape) for index, x in enumerate(arguments) if hasattr(x, "shape")])

"""The self-check: run each fused op's kernel at the model's shapes, against its reference."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from vllm.platforms import current_platform

from vllm_plugin.compiler.check_inputs import create_arguments, get_sample_specs, name_specs
from vllm_plugin.fx.values import NUM_TOKENS, get_value, substitute_symbols
from vllm_plugin.log import logger
from vllm_plugin.ops.check_spec import Arguments, CheckBatch
from vllm_plugin.ops.definition import OPS, OPS_BY_NAME, FusedOp
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ranges import TokenRange
from vllm_plugin.ranks import describe_failure, gather_stage_ranks, start_failure_timer

# The largest error allowed, relative to the largest expected value: a few roundings of each dtype.
RTOL = {torch.float32: 1e-3, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# An op's name, and a spec for each of its `described_parameters`.
Call = tuple[str, tuple[Any, ...]]
# An op, and a function that returns its arguments, so that they are allocated one case at a time.
Case = tuple[FusedOp, Callable[[], Arguments]]


def find_fused_calls(graph: Graph) -> list[Call]:
    """Return each distinct call of a fused op that running `graph` can make."""
    calls: dict[Call, None] = {}
    for node in graph.nodes:
        if op := OPS.get(node.target):
            specs = map_arg(node.args, get_value)
            for called in op, *op.inner_ops:
                # This drops a layer's name. The check creates its own KV cache.
                calls[called.name, specs[: len(called.described_parameters)]] = None
    return list(calls)


class SelfCheck:
    """Compares a device's kernels with their references, and disables those that differ.

    Attributes:
        disabled: The failure of each disabled op, by the op's name.
        listeners: Functions that are called with an op and its failure when the op is disabled.
    """

    def __init__(self, kernels: KernelSet) -> None:
        self._kernels = kernels
        self._checked: set[Call] = set()
        self.disabled: dict[str, str] = {}
        self.listeners: list[Callable[[FusedOp, str], None]] = []

    def check_calls(
        self, calls: Mapping[TokenRange, Sequence[Call]], hints: Mapping[sympy.Symbol, int]
    ) -> dict[str, str]:
        """Check `calls`, and return the failure of each op that fails on any rank, by its name.

        Args:
            calls: The calls of each compile range. One that was checked before is skipped.
            hints: A value for each symbolic size other than the token count.
        """
        cases = [
            case
            for compile_range, range_calls in calls.items()
            for call in range_calls
            for case in self.create_cases(call, compile_range.start, compile_range.end, hints)
        ]
        return dict(ChainMap(*gather_stage_ranks(self.run_cases(cases))))

    def create_cases(
        self, call: Call, start: int, end: float, hints: Mapping[sympy.Symbol, int]
    ) -> Iterator[Case]:
        """Yield the cases that cover `call` from `start` to `end` tokens, each only once."""
        name, symbolic_specs = call
        op = OPS_BY_NAME[name]
        kernel = self._kernels.kernels[op]
        for num_tokens in () if name in self.disabled else kernel.get_check_counts(start, end):
            specs = substitute_symbols(symbolic_specs, {**hints, NUM_TOKENS: num_tokens})
            # All ranks must run the same collectives, but only one of them has the bias.
            key = name, specs[:2] if op.is_collective else specs
            if key in self._checked:
                continue
            self._checked.add(key)
            batches: Sequence[CheckBatch] = [()]
            if kernel.check_batches:
                named = name_specs(op, specs)
                window = named.get(op.check.window_parameter or "", 0)
                # The specs of a single-size range have their own token count, not `num_tokens`.
                batches = kernel.check_batches(specs[0].shape[0], window)
                if limit := named.get("max_query_len"):
                    batches = [b for b in batches if all(r.query_len <= limit for r in b)]
            for batch in batches:
                yield op, partial(create_arguments, op, specs, self._kernels, batch)

    def run_cases(self, cases: Sequence[Case]) -> dict[str, str]:
        """Return the first failure on this rank of each op that fails one of `cases`."""
        if self._kernels.compile_only and cases:
            with self._kernels.compile_only():
                for op, get_arguments in (case for case in cases if not case[0].is_collective):
                    with suppress(Exception):  # The comparison below raises it again.
                        arguments = get_arguments()
                        for overrides in {}, *op.check.compile_variants:
                            self._run_kernel(op, arguments | overrides)
        failures: dict[str, str] = {}
        for op, get_arguments in cases:
            try:
                self._compare_with_reference(op, get_arguments())
            except Exception as error:
                failures.setdefault(op.name, f"{type(error).__name__}: {error}")
                if op.is_collective:
                    start_failure_timer(describe_failure(f"the self-check of {op.name}", error))
            if op.is_collective:  # A rank that has skipped a collective must not run the next.
                gather_stage_ranks(None)
        return failures

    def disable_ops(self, failures: Iterable[Mapping[str, str]]) -> None:
        """Replace the kernel of each op in `failures` by its fallback, with one warning each."""
        for name, failure in ChainMap(*map(dict, failures)).items():
            if name in self.disabled:
                continue
            self.disabled[name], op = failure, OPS_BY_NAME[name]
            logger.warning("The fused op %s failed its self-check and is off: %s", name, failure)
            # A layer may call the op directly, without any rule.
            fallback = self._kernels.kernels[op].fallback or op.reference
            op.install(fallback, current_platform.dispatch_key)
            for listener in self.listeners:
                listener(op, failure)

    def _convert_cache(self, op: FusedOp, tensors: Arguments) -> None:
        if (name := op.check.kv_cache_parameter) in tensors:
            tensors[name] = self._kernels.convert_cache(tensors[name])

    def _run_kernel(self, op: FusedOp, arguments: Arguments) -> tuple[Any, Arguments]:
        """Return the kernel's outputs, and the copies of the arguments that it could write to."""
        state = _clone_state(op, arguments)
        self._convert_cache(op, state)
        packed = op.pack_arguments((arguments | state).values())
        return self._kernels.kernels[op].run(*packed), state

    def _compare_with_reference(self, op: FusedOp, arguments: Arguments) -> None:
        expected_state = _clone_state(op, arguments)
        expected = op.reference(*op.pack_arguments((arguments | expected_state).values()))
        self._convert_cache(op, expected_state)
        actual, state = self._run_kernel(op, arguments)
        op.check.clear_undefined(arguments | state)
        for tensors in state, expected_state:
            tensors |= op.check.decode_outputs(arguments | tensors)
        # A float32 scale is only as precise as the activations that it was computed from.
        dtypes = (x.dtype for x in arguments.values() if isinstance(x, Tensor))
        min_rtol = op.check.rtol(arguments) if callable(op.check.rtol) else op.check.rtol
        rtol = max(min_rtol, *(RTOL.get(dtype, 0) for dtype in dtypes))
        leaves = tree_leaves((actual, state)), tree_leaves((expected, expected_state))
        decode_result = op.check.decode_result
        for actual_leaf, expected_leaf in zip(*leaves, strict=True):
            if expected_leaf is not None:
                actual_leaf, expected_leaf = map(decode_result, (actual_leaf, expected_leaf))
                assert_matches_reference(actual_leaf, expected_leaf, rtol, op.check.per_row)


@torch.inference_mode()
def check_every_kernel(
    kernels: KernelSet, dtype: torch.dtype, device: torch.device
) -> dict[str, str | None]:
    """Return each enabled kernel's failure on its op's samples, or None if it passes."""
    self_check = SelfCheck(kernels)
    cases: list[Case] = []
    for op, kernel in kernels.kernels.items():
        if not kernel.disabled_reason:
            call = op.name, get_sample_specs(op, dtype, device, kernel)
            min_tokens = kernel.min_tokens_exclusive + 1
            cases += self_check.create_cases(call, min_tokens, kernel.max_tokens, {})
    failures = ChainMap(*gather_stage_ranks(self_check.run_cases(cases)))
    return {op.name: failures.get(op.name) for op, _ in cases}


def _clone_state(op: FusedOp, arguments: Arguments) -> Arguments:
    """Return copies of the mutated arguments, and of the KV cache even if the op only reads it."""
    names = {*op.mutated_parameters, op.check.kv_cache_parameter}
    return {name: x.clone() for name, x in arguments.items() if name in names and x is not None}


def assert_matches_reference(
    actual: Tensor, expected: Tensor, rtol: float = 0, per_row: bool = False
) -> None:
    """Raise ValueError if `actual` differs from `expected` in shape, dtype or value.

    Args:
        rtol: The tolerance relative to the largest expected value, if above the dtype's `RTOL`.
        per_row: Whether to take the largest value of each row of the last dimension instead.
    """
    expected_type = f"{expected.dtype} {tuple(expected.shape)}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"the output is {actual.dtype} {tuple(actual.shape)}, not {expected_type}")
    width = expected.shape[-1] if per_row else expected.numel()
    errors = (actual.float() - expected.float()).abs().reshape(-1, width).amax(1).cpu()
    largest = expected.float().abs().reshape(-1, width).amax(1).cpu()
    if expected.dtype == torch.int8:
        # One step for an intermediate rounding to 16 bits, and one for the last rounding.
        atol = torch.full_like(largest, 2)
    else:
        # For FP8 it is one step of the largest value.
        limits = torch.finfo(expected.dtype)
        rtol = limits.eps if expected.itemsize == 1 else max(rtol, RTOL[expected.dtype])
        # Subnormal values are evenly spaced, so two roundings can differ by two of those steps.
        atol = (rtol * largest).clamp(min=2 * limits.smallest_normal * limits.eps)
    failed_rows = (~(errors <= atol)).nonzero()  # Negated, so that NaN fails.
    if len(failed_rows):
        row = int(failed_rows[0])
        raise ValueError(
            f"the output differs from its reference: max_abs_error={errors[row]:.3g} exceeds "
            f"atol={atol[row]:.3g} {f'in row {row} of' if per_row else 'for'} {expected_type}"
        )

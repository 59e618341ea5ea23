"""Exchange values between an engine's ranks: a rank that decides alone deadlocks a collective.

A rank that fails during start-up sends its error as its next value, so that the others fail too.
If they are blocked in a device's collective instead, it exits after `FAILURE_TIMEOUT_SECONDS`.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain

import torch
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group, model_parallel_is_initialized
from vllm.distributed.parallel_state import GroupCoordinator

from vllm_plugin.log import logger
from vllm_plugin.ops.kernel_set import KernelSet

FAILURE_TIMEOUT_SECONDS = 30
_failure_timers: list[threading.Timer] = []


@dataclass
class _Failure:
    """What a rank that has failed sends in place of a value."""

    message: str


class _OtherRankFailed(BaseException):
    """A rank of `group` has failed. It is no `Exception`, so that no recovery code catches it."""

    def __init__(self, message: str, group: GroupCoordinator) -> None:
        super().__init__(message)
        self.group = group


def gather_tp_ranks[T](value: T) -> list[T]:
    """Return each tensor-parallel rank's `value`. All of those ranks must call this together."""
    return _gather_groups(value, _list_groups(get_tp_group))


def gather_stage_ranks[T](value: T) -> list[T]:
    """Return the `value` of each rank whose forward pass runs collectives with this rank's.

    Those are the tensor-parallel ranks of this pipeline stage, in every data-parallel engine of an
    MoE model. All must call this together, which only start-up guarantees for several engines.
    """
    return _gather_groups(value, _list_groups(get_tp_group, get_dp_group))


def gather_all_ranks[T](value: T) -> list[T]:
    """Return `gather_stage_ranks` of every pipeline stage. All ranks must call this together."""
    return _gather_groups(value, _list_all_groups())


def _gather_groups[T](value: T, groups: list[GroupCoordinator]) -> list[T]:
    values = [value]
    for group in groups:
        values = list(chain.from_iterable(_all_gather(values, group)))
    return values


def _all_gather[T](value: T, group: GroupCoordinator) -> list[T]:
    values = [value] * group.world_size
    with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    while _failure_timers:
        _failure_timers.pop().cancel()
    if failure := next((each for each in values if isinstance(each, _Failure)), None):
        raise _OtherRankFailed(failure.message, group)
    return values


def _list_groups(*getters: Callable[[], GroupCoordinator]) -> list[GroupCoordinator]:
    """Return the groups of `getters` that have other ranks, which start together with this one."""
    groups = [get_group() for get_group in getters] if model_parallel_is_initialized() else []
    # The engines of elastic expert parallelism, whose group is a subclass, start separately.
    return [group for group in groups if group.world_size > 1 and type(group) is GroupCoordinator]


def _list_all_groups() -> list[GroupCoordinator]:
    return _list_groups(get_tp_group, get_dp_group, get_pp_group)


def describe_failure(phase: str, error: Exception) -> str:
    """Return the message for `error`, which this rank has raised in `phase`."""
    return f"Rank {get_tp_group().rank} failed in {phase}: {type(error).__name__}: {error}"


def start_failure_timer(message: str) -> None:
    """End this process with `message`, unless the other ranks join its next exchange in time.

    The executor waits for its ranks in order, so it notices a dead worker but not an exception.
    """

    def exit_worker() -> None:
        timeout = FAILURE_TIMEOUT_SECONDS
        logger.critical("%s\nThe other ranks did not respond within %s s.", message, timeout)
        os._exit(1)

    if _list_all_groups():
        timer = threading.Timer(FAILURE_TIMEOUT_SECONDS, exit_worker)
        timer.daemon = True
        _failure_timers.append(timer)
        timer.start()


def _report_failure(message: str, groups: list[GroupCoordinator]) -> None:
    for group in groups:
        start_failure_timer(message)
        with suppress(_OtherRankFailed, RuntimeError):  # The latter means that a rank has died.
            _all_gather(_Failure(message), group)


@contextmanager
def fail_together(phase: str) -> Iterator[None]:
    """Raise on every rank if the block raises on any. All ranks must enter it together."""
    try:
        yield
        gather_all_ranks(None)
    except _OtherRankFailed as failure:
        groups = _list_all_groups()
        _report_failure(str(failure), groups[groups.index(failure.group) + 1 :])
        raise RuntimeError(str(failure)) from None
    except Exception as error:
        if groups := _list_all_groups():
            _report_failure(describe_failure(phase, error), groups)
        raise


def intersect_kernel_sets(kernels: KernelSet) -> KernelSet:
    """Return the kernels that all ranks have, each with the lowest token limit of any rank."""
    local_limits = {op.name: (k.max_tokens, k.range_endpoints) for op, k in kernels.kernels.items()}
    limits_by_rank = gather_all_ranks(local_limits)
    common = {
        op: replace(kernel, range_endpoints=min(limits[op.name] for limits in limits_by_rank)[1])
        for op, kernel in kernels.kernels.items()
        if all(op.name in limits for limits in limits_by_rank)
    }
    return replace(kernels, kernels=common)

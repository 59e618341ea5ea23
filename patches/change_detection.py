"""Observe the worker's RPCs and the calls of `compute_logits`, to detect stale graphs.

Why: vLLM reports neither. Each function gives the details.
Delete when: each function's own condition holds.
"""

import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from vllm.v1.executor import multiproc_executor, uniproc_executor

from vllm_plugin.patches import wrap_function

# The methods that the engine calls at every step, and those that only read the report.
_READ_ONLY_METHODS = frozenset(
    {"execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"}
    | {"get_serving_counts", "compile_report"}
)

# Every rank gets the same calls, in the same order.
call_count = 0


def _count_call(method: object) -> None:
    global call_count
    if not (isinstance(method, str) and method in _READ_ONLY_METHODS):
        call_count += 1


@functools.cache
def count_worker_calls() -> None:
    """Count in `call_count` the executor's calls to this process's worker, other than steps.

    Ray's workers derive from `WorkerProc`.

    Why: `collective_rpc` runs any callable or extension method, which may replace weights or code
    that graphs have captured. The worker is not notified, and checking every weight at each step
    is too slow.
    Delete when: the worker has a hook that runs after each RPC.
    """

    @wrap_function(uniproc_executor, "run_method")
    def run_method(obj: Any, method: Any, args: Any, kwargs: Any) -> Any:
        _count_call(method)
        return run_method.__wrapped__(obj, method, args, kwargs)

    @wrap_function(multiproc_executor.WorkerProc, "_execute_worker_rpc")
    def execute_rpc(process: Any, rpc_request: tuple[Any, ...]) -> None:
        _count_call(rpc_request[1])
        execute_rpc.__wrapped__(process, rpc_request)


def is_engine_core_process() -> bool:
    """Return whether vLLM started this process for an engine, which users reach only by calls.

    Why: the worker is not told whether it shares the user's process.
    Delete when: the config says so.
    """
    return multiprocessing.current_process().name.startswith("EngineCore")


@contextmanager
def profile_calls(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """Call `on_call` with the frame of each Python function that the block enters.

    This replaces the current thread's profile function inside the block.

    Why: the guards of a full-step graph must know which Python functions `compute_logits` calls.
    Delete when: vLLM captures `compute_logits` itself, so that it no longer honours later changes.
    """
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, _: on_call(frame) if event == "call" else None)
    try:
        yield
    finally:
        sys.setprofile(previous)

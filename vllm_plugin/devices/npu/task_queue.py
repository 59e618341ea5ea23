"""Keep errors in torch_npu's task queue from becoming hangs or wrong outputs.

torch_npu passes launches, copies and events to a thread, which exits if one of them fails. The
error is raised once, by a later call or in a destructor that discards it, and all later tasks are
dropped silently. Code that catches an error and continues is therefore safe only while the queue
is suspended: `guard_phase` does that for start-up, and `StepMonitor` checks each step afterwards.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch_npu
from torch_npu import npu
from vllm.config import CUDAGraphMode

from vllm_plugin.log import logger
from vllm_plugin.patches.start_errors import UnsupportedError

QUEUE_THREAD_NAME = "acl_thread"
POLL_SECONDS = 1
# How long a step may take to notice that the queue has stopped, before the process exits.
EXIT_TIMEOUT_SECONDS = 10
NO_REMEDY = "No setting is known to avoid it. `vllm-splice doctor --full` checks each operator."
EAGER_REMEDY = "To run without graphs and fusion rules, start with --enforce-eager."
SERVING_REMEDY = f"{EAGER_REMEDY} With TASK_QUEUE_ENABLE=0, the call that fails raises the error."
_QUEUE_STOPPED = "torch_npu's task queue has stopped, after an error that it has printed above."
# torch_npu raises plain RuntimeErrors. All but those of a copy have a code such as ERR00100.
_TORCH_NPU_MESSAGE = re.compile(r"\bERR\d{5}\b|ACL stream synchronize failed")


def format_mode_remedy(mode: CUDAGraphMode) -> str:
    """Return the remedy for a failure that the `cudagraph_mode` `mode` avoids."""
    return f"Start with --compilation-config '{json.dumps({'cudagraph_mode': mode.name})}'."


def format_setting_remedy(**settings: object) -> str:
    """Return the remedy for a failure that the plugin's `settings` avoid."""
    return f"Start with --additional-config '{json.dumps({'splice': settings})}'."


class NpuError(UnsupportedError, RuntimeError):
    """A call into CANN has failed, and no fallback can continue."""

    @classmethod
    def create(cls, phase: str, remedy: str, cause: object) -> "NpuError":
        """Return the error for `cause` during `phase`, with the `remedy` that avoids it."""
        return cls(f"The NPU failed during {phase}. {remedy}\nCause: {cause}")


@contextmanager
def suspend_task_queue() -> Iterator[None]:
    """Make each call in the block submit its own task, so that it raises that task's error."""
    npu.current_stream()  # A device that is initialised during the block would never get a queue.
    mode = npu.get_task_queue_enable()
    npu.set_task_queue_enable(0)
    try:
        yield
    finally:
        npu.set_task_queue_enable(mode)


@contextmanager
def guard_phase(phase: str, remedy: str = NO_REMEDY) -> Iterator[None]:
    """Suspend the task queue in the block, and check afterwards that the NPU still works.

    Raises:
        NpuError: If the block raises an error of torch_npu's, or has left the NPU unusable. That of
            a nested phase is kept, since its `remedy` is more specific.
    """
    try:
        with suspend_task_queue():
            yield
    except Exception as error:
        if npu_error := _convert_error(error, phase, remedy):
            raise npu_error from error
        raise
    # A fallback in the block may have caught a device-side error, after which nothing runs.
    require_working_device(phase, remedy)


def require_working_device(phase: str, remedy: str) -> None:
    """Raise NpuError unless, after `phase`, a value can be written to the NPU and read back."""
    expected = time.monotonic_ns() % 2**31
    try:
        actual = torch.full((1,), expected, dtype=torch.int32, device="npu").item()
    except RuntimeError as error:
        raise NpuError.create(phase, remedy, error) from error
    if actual != expected:
        cause = f"It dropped a launch: {expected} was written, and {actual} read back."
        raise NpuError.create(phase, remedy, cause)


def _convert_error(error: BaseException, phase: str, remedy: str) -> NpuError | None:
    """Return the NpuError that caused `error`, a new one if torch_npu did, or else None."""
    cause: BaseException | None = error
    while cause is not None:  # Dynamo wraps the errors of its backend.
        if isinstance(cause, NpuError):
            return NpuError(*cause.args)
        cause = cause.__context__
    if isinstance(error, torch.OutOfMemoryError) or not _TORCH_NPU_MESSAGE.search(str(error)):
        return None
    return NpuError.create(phase, remedy, error)


def _wait_for_queue() -> None:
    """Wait until every task is submitted, not until it has run, and raise any pending error."""
    torch_npu._C._npu_getCurrentRawStream(npu.current_device())


def _list_queue_threads() -> list[Path]:
    """Return the /proc directory of each of this process's task queue threads."""
    directories = []
    for directory in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has exited.
            if (directory / "comm").read_text().strip() == QUEUE_THREAD_NAME:
                directories.append(directory)
    return directories


class StepMonitor:
    """Stops a worker whose task queue has failed, before it returns the output of dropped tasks.

    Waiting for an event reports no such failure: it returns at once or never.

    Args:
        unblock_device: Lets the device finish the work that waits for a dropped task.
    """

    def __init__(self, unblock_device: Callable[[], None]) -> None:
        self._unblock_device = unblock_device
        self._has_peers = self._is_started = False
        self._queue_threads: list[Path] = []
        self._error: NpuError | None = None
        self._is_closed = threading.Event()

    def start(self, has_peers: bool) -> None:
        """Start to check steps, when start-up has ended.

        Args:
            has_peers: Whether other ranks run collectives with this one. They would wait for it
                forever, and vLLM's executor notices only a dead worker, so a failure ends it.
        """
        self._has_peers, self._is_started = has_peers, True
        self._queue_threads = _list_queue_threads()
        threading.Thread(target=self._exit_on_hang, name="npu-step-monitor", daemon=True).start()

    def close(self) -> None:
        """Stop the thread that detects a hang."""
        self._is_closed.set()

    def run_step[T](self, step: Callable[..., T], *args: Any) -> T:
        """Return `step(*args)`, or raise NpuError if one of its tasks has failed."""
        if self._error:
            raise self._error
        if not self._is_started:  # vLLM's warmup runs steps too.
            return step(*args)
        try:
            if (output := step(*args)) is not None:
                _wait_for_queue()
        except Exception as error:
            if npu_error := _convert_error(error, "a step", SERVING_REMEDY):
                self._fail(npu_error)
            self.check_queue()
            raise
        self.check_queue()
        return output

    def check_queue(self) -> None:
        """Raise NpuError if the task queue has stopped, even if its error was discarded."""
        if self._is_queue_running():
            return
        try:
            _wait_for_queue()
        except RuntimeError as error:
            self._fail(NpuError.create("a step", SERVING_REMEDY, error))
        self._fail(NpuError.create("a step", SERVING_REMEDY, _QUEUE_STOPPED))

    def exit_if_peers_wait(self, error: BaseException) -> None:
        """End the process if it has peers, which must not continue with this rank's results."""
        if self._has_peers:
            _exit_process(_convert_error(error, "a step", SERVING_REMEDY) or error)

    def _is_queue_running(self) -> bool:
        return all(map(os.path.exists, self._queue_threads))

    def _fail(self, error: NpuError) -> NoReturn:
        self.exit_if_peers_wait(error)
        self._error = error
        self.close()
        # Shutdown synchronises with the device, and needs its own calls to reach it.
        with suppress(RuntimeError):
            npu.set_task_queue_enable(0)
            self._unblock_device()
        raise error

    def _exit_on_hang(self) -> None:
        while not self._is_closed.wait(POLL_SECONDS):
            if not self._is_queue_running() and not self._is_closed.wait(EXIT_TIMEOUT_SECONDS):
                _exit_process(NpuError.create("a step", SERVING_REMEDY, _QUEUE_STOPPED))


def _exit_process(error: BaseException) -> NoReturn:
    logger.critical("%s", error)
    os._exit(1)

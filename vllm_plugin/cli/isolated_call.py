"""Call functions in child processes with a timeout, so that a crash or a hang is only a result."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil

from vllm_plugin.cli.subprocess_call import describe_exit, find_root_cause, format_error
from vllm_plugin.compiler.cache.scratch import get_scratch_directory

# For a process to print its stacks after the timeout.
GRACE_SECONDS = 1
# For the driver to release a process's device and ports, which the next one needs. A process that
# is blocked in the driver may never exit.
EXIT_TIMEOUT_SECONDS = 30


class Outcome(NamedTuple):
    """The result of `call_isolated`.

    Attributes:
        value: What the first call returned, or None if any failed.
        error: The first exception, crash or timeout, or None.
        log: The output of all processes. After a crash or a timeout it has their Python stacks.
        seconds: The wall-clock time.
    """

    value: Any
    error: str | None
    log: str
    seconds: float


def call_isolated(
    calls: Sequence[Callable[[], Any]], timeout_seconds: float, start_method: str = "fork"
) -> Outcome:
    """Run each of `calls` in its own process, concurrently, and then kill those and their children.

    Args:
        start_method: That of `multiprocessing`. With "spawn", the calls are pickled.
    """
    context: Any = multiprocessing.get_context(start_method)
    start_time, processes = time.monotonic(), dict[Connection, BaseProcess]()
    with tempfile.NamedTemporaryFile(dir=get_scratch_directory()) as log_file:
        try:
            for call in calls:
                receiver, sender = context.Pipe(duplex=False)
                arguments = call, sender, log_file.name, timeout_seconds
                with sender:
                    (process := context.Process(target=_send_result, args=arguments)).start()
                processes[receiver] = process
            value, error = _receive_results(processes, timeout_seconds)
        finally:
            for receiver, process in processes.items():
                _kill_process_tree(process)
                receiver.close()
        log = log_file.read().decode(errors="replace")
    return Outcome(value, error and find_root_cause(error, log), log, time.monotonic() - start_time)


def _send_result(
    call: Callable[[], Any], sender: Connection, log_path: str, timeout_seconds: float
) -> None:
    """Send the value of `call` and its error, and wait to be killed."""
    with open(log_path, "a", buffering=1, encoding="utf-8", errors="replace") as log_file:
        for descriptor in 1, 2:
            os.dup2(log_file.fileno(), descriptor)
        faulthandler.disable()  # An import may have replaced its signal handlers.
        faulthandler.enable(log_file)
        faulthandler.register(signal.SIGALRM, log_file)
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
        try:
            result: tuple[Any, str | None] = call(), None
        except Exception as error:
            traceback.print_exc(file=log_file)
            result = None, " ".join(format_error(error).split()) or type(error).__name__
        sys.stdout.flush()
        sender.send(result)
        while True:  # An exit would break the collective of a rank that is still running.
            signal.pause()


def _receive_results(
    processes: dict[Connection, BaseProcess], timeout_seconds: float
) -> tuple[Any, str | None]:
    """Return the first process's value and None, or None and the first error of any."""
    deadline, values = time.monotonic() + timeout_seconds + GRACE_SECONDS, dict[Any, Any]()
    while pending := [receiver for receiver in processes if receiver not in values]:
        if not (ready := wait(pending, deadline - time.monotonic())):
            return None, f"No result within the timeout of {timeout_seconds:g} s."
        receiver: Any = ready[0]
        try:
            values[receiver], error = receiver.recv()
        except EOFError:
            processes[receiver].join(EXIT_TIMEOUT_SECONDS)
            error = f"The process terminated ({describe_exit(processes[receiver].exitcode or 0)})."
        if error:
            return None, error
    return values[next(iter(processes))], None


def _kill_process_tree(process: BaseProcess) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(True) if process.is_alive() else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.join(EXIT_TIMEOUT_SECONDS)

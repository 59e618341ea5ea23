"""Run a function in a process of its own, since a failed task queue or device does not recover."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

HANG_TIMEOUT_SECONDS = 100
# An engine would otherwise import these in each process.
PRELOADED_MODULES = "vllm.entrypoints.llm", "vllm.model_executor.models.qwen3", "torch._dynamo"


class ProcessResult(NamedTuple):
    """The exit code of a process, and its stdout and stderr."""

    exit_code: int
    output: str


def run_isolated(function, *args):
    """Return the result of a process that calls `function(*args)`, and assert that it has ended.

    The process is forked from one that has imported the function's module and not used the device.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__, *PRELOADED_MODULES])
    with tempfile.NamedTemporaryFile() as output_file:
        process = context.Process(
            target=_redirect_and_call, args=(output_file.name, function, args)
        )
        process.start()
        process.join(HANG_TIMEOUT_SECONDS)
        result = ProcessResult(process.exitcode, Path(output_file.name).read_text())
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert result.exit_code is not None, result.output
    return result


def _redirect_and_call(output_path, function, args):
    os.setsid()
    descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for standard_descriptor in 1, 2:
        os.dup2(descriptor, standard_descriptor)
    function(*args)

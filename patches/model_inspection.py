"""Inspect a model class without starting another interpreter.

Why: for each architecture that its cache lacks, vLLM imports itself again in a subprocess, so that
importing the class cannot initialise CUDA. That takes about 8 s before any setting is validated.
Delete when: vLLM forks for that, and does without the subprocess on platforms other than CUDA.
"""

import functools
import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.model_executor.models import registry
from vllm.utils.platform_utils import cuda_is_initialized

from vllm_plugin.patches import wrap_function

# A child can block on a lock that another thread held during the fork.
FORK_TIMEOUT_SECONDS = 20


def inspect_in_process() -> None:
    """Replace the registry's subprocess with a direct call."""
    registry._run_in_subprocess = lambda function: function()


@functools.cache
def inspect_in_fork() -> None:
    """Make the registry try a forked child first. After any failure, its own subprocess runs."""

    @wrap_function(registry, "_run_in_subprocess")
    def run_inspection(function: Callable[[], Any]) -> Any:
        if not cuda_is_initialized():
            with suppress(Exception):
                return call_in_fork(function, FORK_TIMEOUT_SECONDS)
        return run_inspection.__wrapped__(function)


def call_in_fork(function: Callable[[], Any], timeout_seconds: float) -> Any:
    """Return the result of `function` in a forked child, whose output is discarded.

    Raises:
        EOFError: The child ended without a result.
        TimeoutError: It had none after `timeout_seconds`.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_result() -> None:
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        with suppress(Exception):
            sender.send(function())

    child = context.Process(target=send_result)
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(timeout_seconds):
                raise TimeoutError(f"The child sent no result within {timeout_seconds=}.")
            return receiver.recv()
        finally:
            child.kill()
            child.join()

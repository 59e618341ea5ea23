"""Make SIGINT and SIGTERM abort an engine's start-up immediately, even during compilation.

Why: three things delay the exit.
- `vllm serve` starts the engine synchronously inside an asyncio task, for which the first SIGINT
  only requests a cancellation at the next `await`, after the whole start-up.
- While it starts, the engine process only records a signal, so its parent kills it after 5 s.
- At exit, Python's garbage collector takes seconds over the objects that vLLM's imports created.
  vLLM freezes them only after a successful start-up.
Delete when: vLLM's frontends and engine process exit on a signal during their construction.
"""

import asyncio
import atexit
import functools
import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vllm.utils.system_utils import kill_process_tree
from vllm.v1.engine import utils
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_plugin.patches import wrap_function

_INTERRUPTS = KeyboardInterrupt, SystemExit, asyncio.CancelledError


@functools.cache
def apply_patch() -> None:
    """Patch both frontends' constructors, and the wait for the engine processes."""
    AsyncLLM.__init__ = _raise_on_cancellation()(AsyncLLM.__init__)
    LLMEngine.__init__ = _skip_exit_gc_on_interrupt()(LLMEngine.__init__)

    @wrap_function(utils, "wait_for_engine_startup")
    @_skip_exit_gc_on_interrupt()
    def wait_for_engine_startup(*args: Any) -> None:
        manager = args[-1].engine_manager
        try:
            wait_for_engine_startup.__wrapped__(*args)
        except _INTERRUPTS:
            # The engines have no requests yet, and the compile cache's writes are atomic.
            if isinstance(manager, utils.CoreEngineProcManager):
                for process in filter(lambda process: process.is_alive(), manager.processes):
                    kill_process_tree(process.pid)
                    process.join()
            raise


@contextmanager
def _skip_exit_gc_on_interrupt() -> Iterator[None]:
    """If the block is interrupted, call `gc.freeze` at exit. Until then the program may run."""
    try:
        yield
    except _INTERRUPTS:
        atexit.register(gc.freeze)
        raise


def _raise_pending_cancellation() -> None:
    """Raise the CancelledError that the current task would get at its next `await`, if any."""
    with suppress(RuntimeError):  # There is no running event loop.
        if getattr(asyncio.current_task(), "_must_cancel", False):
            raise asyncio.CancelledError


@contextmanager
def _raise_on_cancellation() -> Iterator[None]:
    """Raise CancelledError in a blocking call when the SIGINT handler cancels the current task.

    The handler still decides: a program that ignores SIGINT, or only records it, is unaffected.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_sigint(*args: Any) -> None:
        handler(*args)
        _raise_pending_cancellation()

    signal.signal(signal.SIGINT, handle_sigint)
    try:
        with _skip_exit_gc_on_interrupt():
            _raise_pending_cancellation()  # From a SIGINT while the configuration was built.
            yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle_sigint:  # vLLM's S3 loader installs its own.
            signal.signal(signal.SIGINT, handler)

"""Compile Triton kernels on a thread pool.

Only the compiler runs on the pool. The calling thread specialises each kernel for its own device
and stores the result, and a kernel is loaded onto the GPU at its first launch. So no other thread
calls CUDA. Threads are as fast as processes here, because the compiler mostly releases the GIL.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, ClassVar

import triton
from triton.runtime import JITFunction, _async_compile
from triton.runtime.cache import triton_key
from vllm import envs

from vllm_plugin.patches.triton_launch import call_before_first_use, skip_launches
from vllm_plugin.report import Report

is_compile_only = ContextVar("is_compile_only", default=False)


def get_compile_thread_count() -> int:
    """Return VLLM_TRITON_JIT_WARMUP_NUM_THREADS if it is set, and otherwise the usable cores."""
    if envs.is_set("VLLM_TRITON_JIT_WARMUP_NUM_THREADS"):
        return max(envs.VLLM_TRITON_JIT_WARMUP_NUM_THREADS, 1)
    return len(os.sched_getaffinity(0))


def prefetch_compiler_key() -> None:
    """Start hashing Triton's own files, hundreds of megabytes, which every cache lookup needs."""
    threading.Thread(target=triton_key, name="triton-key", daemon=True).start()


class _ParallelCompileMode(triton.AsyncCompileMode):
    """Adds what Triton 3.6 omits.

    It builds the kernel's launcher, for which the first launch would run a C compiler. And it waits
    for a kernel that another pool is compiling, instead of compiling it again.
    """

    _pending: ClassVar[dict[str, Future]] = {}

    def submit(self, key: str, compile_kernel: Callable[[], Any], store_kernel: Any) -> Any:
        """Schedule the build of the kernel with the cache key `key`, and return its future."""
        create_launcher, earlier = triton.runtime.driver.active.launcher_cls, self._pending.get(key)

        def build_kernel() -> Any:
            kernel = earlier.result() if earlier else compile_kernel()
            create_launcher(kernel.src, kernel.metadata)
            return kernel

        result = super().submit(key, build_kernel, store_kernel)
        self._pending[key] = result.future
        result.future.add_done_callback(lambda _: self._pending.pop(key, None))
        return result

    def __exit__(self, *exception: Any) -> None:
        """Wait for the builds. Triton 3.6 would leave the mode active if that wait raises."""
        _async_compile.active_mode.set(None)
        super().__exit__(*exception)


@contextmanager
def _compile_on_threads(ignore_errors: bool) -> Iterator[None]:
    """Submit each Triton compilation in the block to a thread pool, and wait for all on exit."""
    executor = ThreadPoolExecutor(get_compile_thread_count(), "triton-build")
    try:
        with _ParallelCompileMode(executor, ignore_errors=ignore_errors):
            yield
    finally:  # Compilations are pending only if an error or Ctrl-C ended the wait for them.
        executor.shutdown(wait=False, cancel_futures=True)


@contextmanager
def compile_only(report: Report) -> Iterator[None]:
    """Make each Triton launch in the block only start its compilation, and wait for all on exit.

    A compilation error is not raised until the kernel is really launched.
    """
    with (
        report.time_phase("kernels"),
        _compile_on_threads(ignore_errors=True),
        skip_launches(is_compile_only),
    ):
        yield


def compile_in_background(
    kernels: Sequence[JITFunction],
    submit_compilations: Callable[[], None],
    report: Report,
    ignore_errors: bool = False,
) -> None:
    """Start compiling `kernels` and return without waiting.

    The next use of any of `kernels` waits for all compilations, and raises their errors.

    Args:
        kernels: The kernels that `submit_compilations` compiles.
        submit_compilations: Calls `warmup` for each specialisation to compile.
        report: Receives the time spent submitting and waiting.
        ignore_errors: Whether only a launch of the variant that failed raises its error.
    """
    # `AsyncCompileMode` is a context variable, and must not apply to other kernels meanwhile.
    context, compilations = copy_context(), ExitStack()
    context.run(compilations.enter_context, _compile_on_threads(ignore_errors))
    with report.time_phase("kernels"):
        context.run(submit_compilations)

    def wait_for_compilations() -> None:
        with report.time_phase("kernels"):
            context.run(compilations.close)

    call_before_first_use(kernels, wait_for_compilations, is_compile_only)


def compile_launches_in_background(launch_kernels: Callable[[], None], report: Report) -> None:
    """Call `compile_in_background` for what `launch_kernels` launches. No kernel runs."""
    kernels: list[JITFunction] = []

    def submit_compilations() -> None:
        with skip_launches(is_compile_only) as skipped_kernels:
            launch_kernels()
        kernels.extend(skipped_kernels)

    compile_in_background(kernels, submit_compilations, report, ignore_errors=True)

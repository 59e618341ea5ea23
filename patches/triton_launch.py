"""Intercept Triton kernel launches, so that kernels compile in parallel before their first use.

Why: Triton compiles without launching only through `JITFunction.warmup`, which needs the launch
arguments, and those are computed inside each kernel's caller. And a kernel whose compilation is
still pending is compiled again if it is launched outside the `AsyncCompileMode` that started it.
Delete when: Triton has a compile-only mode, and a launch waits for a pending compilation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
from triton.runtime import JITFunction


@contextmanager
def skip_launches(is_active: ContextVar[bool]) -> Iterator[list[JITFunction]]:
    """Make each launch inside the block only compile its kernel, and ignore its errors.

    Yields the list that collects the kernels of those launches.

    Args:
        is_active: Set to True inside the block. The patch is on the class, so this variable keeps
            it from affecting other threads.
    """
    stock_run = JITFunction.run
    kernels: list[JITFunction] = []

    def run(kernel: JITFunction, *args: Any, warmup: bool, **options: Any) -> Any:
        if not is_active.get():
            return stock_run(kernel, *args, warmup=warmup, **options)
        kernels.append(kernel)
        with suppress(Exception):
            stock_run(kernel, *args, warmup=True, **options)
        return None

    token = is_active.set(True)
    try:
        with patch.object(JITFunction, "run", run):
            yield kernels
    finally:
        is_active.reset(token)


@contextmanager
def zero_new_tensors() -> Iterator[None]:
    """Fill each uninitialised tensor that is allocated inside the block with zeros.

    Why: a skipped launch leaves its output unwritten, and a torch op may use that as an index.
    Delete when: `skip_launches` is deleted.
    """

    def add_fill(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, **options: allocate(*args, **options).zero_()

    with ExitStack() as stack:
        for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
            stack.enter_context(patch.object(owner, name, add_fill(getattr(owner, name))))
        yield


def call_before_first_use(
    kernels: Sequence[JITFunction], callback: Callable[[], None], is_skipped: ContextVar[bool]
) -> None:
    """Call `callback` once, before the next launch or warmup of any of `kernels`.

    A launch does not count while `is_skipped` is True.
    """

    def run_callback(*args: Any, **options: Any) -> None:
        if is_skipped.get():
            return
        for kernel in kernels:
            # A new list, because Triton is iterating over the old one.
            kernel.pre_run_hooks = [h for h in kernel.pre_run_hooks if h is not run_callback]
        callback()

    for kernel in set(kernels):
        kernel.add_pre_run_hook(run_callback)

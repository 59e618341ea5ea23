"""Hook Dynamo and Triton to count each compilation after the server is ready.

Why: such a compilation stalls a request, and vLLM's own JIT monitor exposes no count.
Delete when: it does.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch._dynamo.callback import callback_handler
from vllm.triton_utils import HAS_TRITON

from vllm_plugin.report import Report


@contextmanager
def count_builds(report: Report, uses_triton: bool) -> Iterator[None]:
    """Count in `report` each Dynamo trace and Triton build inside the block."""

    def on_trace(details: Any) -> None:
        report.record_build("torch.compile")

    callback_handler.register_start_callback(on_trace)
    try:
        with _count_triton_builds(report) if uses_triton and HAS_TRITON else nullcontext():
            yield
    finally:
        # `torch._dynamo.reset` removes every callback.
        if on_trace in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(on_trace)


@contextmanager
def _count_triton_builds(report: Report) -> Iterator[None]:
    from triton import knobs

    previous_hook, reports = knobs.runtime.jit_post_compile_hook, [report]

    def on_build(**details: Any) -> Any:
        for active_report in reports:
            active_report.record_build(details["fn"].name)
        return previous_hook(**details) if previous_hook else None

    knobs.runtime.jit_post_compile_hook = on_build
    try:
        yield
    finally:
        # If a later hook calls this one, it stays in that chain but counts nothing.
        reports.clear()
        if knobs.runtime.jit_post_compile_hook is on_build:
            knobs.runtime.jit_post_compile_hook = previous_hook

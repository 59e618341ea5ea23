"""Bound the wait of a rank whose graph capture has failed under vLLM's custom all-reduce.

Why: `CustomAllreduce.capture` exchanges buffer addresses with the other ranks even if its block
raises. They may be blocked in a collective that this rank has skipped, so the error never surfaces.
Delete when: it skips that exchange after an error.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

from vllm_plugin import ranks


def time_out_after_failure() -> AbstractContextManager[object]:
    """Return a context in which an error during capture calls `ranks.start_failure_timer`."""
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

    register_buffers = CustomAllreduce.capture

    @contextmanager
    def capture(communicator: CustomAllreduce) -> Iterator[None]:
        with register_buffers(communicator):
            try:
                yield
            except Exception as error:
                ranks.start_failure_timer(ranks.describe_failure("graph capture", error))
                raise

    return patch.object(CustomAllreduce, "capture", capture)

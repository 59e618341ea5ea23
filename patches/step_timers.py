"""Time the per-step methods of an in-process engine, for `vllm-splice bench --measure host-time`.

Why: vLLM does not report the host time of the scheduler or of the worker, and a profiler's overhead
would exceed the tens of microseconds that are measured.
Delete when: vLLM's iteration statistics include both times.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from vllm import LLM


@contextmanager
def time_step_methods(llm: LLM) -> Iterator[dict[str, float]]:
    """Yield the accumulated seconds of the "Scheduler" and the "Worker", without graph replays."""
    seconds: defaultdict[str, float] = defaultdict(float)

    def add_timer(owner: object, name: str, component: str, sign: int = 1) -> None:
        method = getattr(owner, name)

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[component] += sign * (time.perf_counter() - start_time)
            return result

        stack.enter_context(patch.object(owner, name, call_timed))

    (worker,) = llm.collective_rpc(lambda worker: worker)
    with ExitStack() as stack:
        for name in "schedule", "update_from_output":
            add_timer(llm.llm_engine.engine_core.engine_core.scheduler, name, "Scheduler")
        for name in "execute_model", "sample_tokens":
            add_timer(worker, name, "Worker")
        for graph in worker.model_runner.cudagraph_manager.graphs.values():
            add_timer(graph, "replay", "Worker", sign=-1)
        yield seconds

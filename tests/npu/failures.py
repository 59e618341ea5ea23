"""Serve with a failure injected into the fake CANN. These functions run under `run_isolated`."""

import contextlib
import functools
import json
import logging
import pkgutil
import time
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams
from vllm.distributed import get_tp_group, model_parallel_is_initialized

from tests.npu.fake_cann.faults import ANY_KERNEL, inject_failure
from tests.npu.serving import open_npu_engine
from vllm_plugin.devices.npu.graphs import NpuGraphs
from vllm_plugin.devices.npu.task_queue import NO_REMEDY, NpuError, require_working_device
from vllm_plugin.devices.npu.worker import NpuWorker

PROMPT = list(range(5, 14))
NEW_TOKEN_COUNT = 8
READY_MESSAGE = "The engine is ready."
WORKER = f"{NpuWorker.__module__}.{NpuWorker.__name__}"
# Fails long after the host has issued the rest of its step.
LATE = {"delay_seconds": 1}


class Injection(NamedTuple):
    """A failure during the calls of one function, on the last tensor-parallel rank.

    Attributes:
        function_name: That function's qualified name.
        name: The kernel or CANN function that fails.
        fault_options: The options of its `Fault`.
        step_index: The first step of the ready engine that has the failure. None means start-up.
        prologue: Runs before each call, with the failure active.
    """

    function_name: str
    name: str = ANY_KERNEL
    fault_options: dict | None = None
    step_index: int | None = None
    prologue: object = None


def serve_with_failure(model_directory, injection, engine_options):
    """Generate greedily, and print the time of the injection and the tokens after each step."""
    logging.basicConfig(level=logging.WARNING)
    # One step for each batch, so that `step_index` counts tokens.
    engine_options |= {"additional_config": {"splice": {"in_flight_ms": 0}}}
    with (
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
        _install_injection(injection),
        open_npu_engine(model_directory, **engine_options) as llm,
    ):
        engine = llm.llm_engine
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKEN_COUNT, ignore_eos=True)
        engine.add_request("request", {"prompt_token_ids": PROMPT}, params)
        print(READY_MESSAGE, flush=True)
        while engine.has_unfinished_requests():
            for output in engine.step():
                print(f"tokens={json.dumps(list(output.outputs[0].token_ids))}", flush=True)


@contextlib.contextmanager
def _install_injection(injection):
    original, execute_model = pkgutil.resolve_name(injection.function_name), NpuWorker.execute_model
    step_index, exit_stack = -1, contextlib.ExitStack()

    def count_step(worker, scheduled):
        nonlocal step_index
        step_index += worker.session.is_ready
        return execute_model(worker, scheduled)

    @functools.wraps(original)
    def call_with_failure(*args, **kwargs):
        is_last_rank = not model_parallel_is_initialized() or get_tp_group().is_last_rank
        is_early = injection.step_index is not None and step_index < injection.step_index
        if is_early or not is_last_rank:
            return original(*args, **kwargs)
        print(f"injection_time={time.time()}", flush=True)
        exit_stack.close()
        exit_stack.enter_context(inject_failure(injection.name, **injection.fault_options or {}))
        try:
            if injection.prologue:
                injection.prologue()
            return original(*args, **kwargs)
        finally:
            if injection.step_index is None:  # A step's tasks may still be in the queue.
                exit_stack.close()

    with (
        exit_stack,
        patch(injection.function_name, call_with_failure),
        patch.object(NpuWorker, "execute_model", count_step),
    ):
        yield


def assert_failed_queue_semantics():
    """Assert what torch_npu does after a failed task, on which the plugin's checks are based."""
    x, event = torch.ones(2, device="npu"), torch.Event()
    host = torch.zeros(2).pin_memory()
    event.record()  # torch_npu waits for the first task of a queue.
    with inject_failure("aten::neg", **LATE):
        host.copy_(x.neg(), non_blocking=True)
    event.record()
    event.synchronize()
    assert host.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match=r"Inner error.*aclnnNeg"):
        torch.npu.synchronize()
    x.add_(1).copy_(host, non_blocking=True)
    event.record()
    assert x.tolist() == [1, 1] and not event.query()
    with pytest.raises(NpuError, match="dropped a launch"):
        require_working_device("a test", NO_REMEDY)


def catch_queue_error():
    """Launch a kernel and catch its error, as a fallback would."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="npu").item()


def run_step_with_lost_error(waits_for_event):
    """Run a monitored step whose error is discarded by the destructor of an event."""

    def run_step():
        destroyed_event, event = torch.npu.Event(), torch.Event()
        destroyed_event.record()
        with inject_failure("aten::neg"):
            output = torch.ones(1, device="npu").neg()
        time.sleep(0.5)
        del destroyed_event
        event.record()
        if waits_for_event:
            event.synchronize()
        return output

    monitor = NpuGraphs().monitor
    require_working_device("a test", NO_REMEDY)
    monitor.start(has_peers=False)
    monitor.run_step(run_step)


def count_graphs_and_failures(worker):
    """Return the graphs of `worker`, and how often its device has had no stream for one."""
    from tests.npu.fake_cann.graphs import device_budget

    return len(worker.graphs), device_budget.refusal_count

"""A failure in torch_npu's task queue ends in correct tokens or a clear error, never in a hang."""

import json
import re
import time

import pytest
import torch

from tests.npu import failures
from tests.npu.failures import LATE, WORKER, Injection
from tests.npu.fake_cann.faults import inject_failure
from tests.npu.isolated import run_isolated
from tests.npu.serving import (
    TOLERANCE,
    compute_workload_error,
    count_warnings,
    needs_fake_cann,
    open_npu_engine,
)
from tests.support.engines import assert_greedy_tokens, get_disabled_ops
from vllm_plugin.devices.npu.task_queue import NpuError, guard_phase

pytestmark = needs_fake_cann
ERROR_TIMEOUT_SECONDS = 60
NPU = "vllm_plugin.devices.npu"
ATTENTION, ADD_NORM = "npu::npu_fused_infer_attention_score.out", "npu::npu_add_rms_norm"
CHECK_STEPS = "vllm_plugin.steps.self_check.check_full_steps"
CHECK_OPS = "vllm_plugin.compiler.self_check.SelfCheck.run_cases"
CHECK_REPLAY = f"{NPU}.self_check.get_decode_graph_error"
CAPTURE = f"{NPU}.graph_manager.NpuGraphManager._try_capture"
PROFILE = f"{NPU}.runner.NpuModelRunner._dummy_sampler_run"
WARM_UP = "vllm.v1.worker.gpu_worker.warmup_kernels"
ONCE, CRASH = {"max_count": 1}, {"crashes_device": True}
OVERLAPPED, TWO_RANKS = {"async_scheduling": False}, {"tensor_parallel_size": 2}


def test_the_task_queue_is_on():
    assert torch.npu.get_task_queue_enable() == 1


def test_a_guarded_phase_can_continue_after_a_failed_launch():
    x = torch.ones(2, device="npu")
    with guard_phase("a test"):
        with inject_failure("aten::neg"), pytest.raises(RuntimeError, match="aclnnNeg"):
            x.neg()
        assert x.neg().half().tolist() == [-1, -1]
    assert torch.npu.get_task_queue_enable() == 1


def test_the_innermost_phase_names_the_remedy():
    with (
        pytest.raises(NpuError, match=r"(?s)inner phase\. Inner remedy.*aclnnNeg") as raised,
        guard_phase("the outer phase", "Outer remedy."),
        guard_phase("the inner phase", "Inner remedy."),
        inject_failure("aten::neg"),
    ):
        torch.ones(2, device="npu").neg()
    assert "Outer" not in str(raised.value)


@pytest.mark.parametrize("error", [ValueError("a setting"), torch.OutOfMemoryError("ERR00100")])
def test_other_errors_pass_through_a_guarded_phase(error):
    with pytest.raises(type(error)) as raised, guard_phase("a test"):
        raise error
    assert raised.value is error


def test_an_operator_that_cannot_launch_is_replaced(model, log):
    with inject_failure(ADD_NORM) as fault, open_npu_engine(model("qwen3"), "piecewise") as llm:
        assert get_disabled_ops(log) == ["add_rms_norm"]
        assert count_warnings(log, "aclnnAddRmsNorm") == 1
        failure_count = fault.failure_count
        assert torch.npu.get_task_queue_enable() == 1
        assert compute_workload_error(llm) < TOLERANCE
        assert fault.failure_count == failure_count


@pytest.mark.slow
def test_a_failed_queue_raises_once_and_late_and_then_drops_every_task():
    result = run_isolated(failures.assert_failed_queue_semantics)
    assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.parametrize("waits_for_event", [False, True])
def test_a_step_fails_even_if_torch_npu_discards_the_error(waits_for_event):
    result = run_isolated(failures.run_step_with_lost_error, waits_for_event)
    assert result.exit_code == 1 and "task queue has stopped" in result.output, result.output
    # A step that hangs cannot raise, so the process exits.
    assert ("Traceback" in result.output) != waits_for_event


def serve_with_failure(model_directory, injection, engine_options):
    """Return the process's result and its tokens, after asserting that those are correct."""
    result = run_isolated(failures.serve_with_failure, model_directory, injection, engine_options)
    end_time = time.time()
    injection_time = re.search(r"injection_time=([\d.]+)", result.output)
    assert injection_time, result.output
    assert not result.exit_code or end_time - float(injection_time[1]) < ERROR_TIMEOUT_SECONDS
    *_, tokens = [[], *map(json.loads, re.findall(r"(?m)^tokens=(.*)", result.output))]
    if tokens:
        assert_greedy_tokens(model_directory, failures.PROMPT, tokens, TOLERANCE)
    return result, tokens


# Each case has the injection, the engine's options, and a pattern of the warning.
FALLBACKS = {
    "noise": (Injection("vllm_plugin.worker.torch_kernels.gumbel_noise.check_device"), {}, "noise"),
    "task update": (Injection(CHECK_REPLAY, ATTENTION, {"skip_count": 1}), OVERLAPPED, "Decode"),
    "event in a capture": (Injection(CAPTURE, "aclrtValueWait"), OVERLAPPED, "PIECEWISE instead"),
    "full step": (Injection(CHECK_STEPS, ATTENTION, ONCE), {}, "Full-step graphs failed"),
    "fused op on rank 1": (Injection(CHECK_OPS, ADD_NORM), TWO_RANKS, "add_rms_norm failed"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FALLBACKS)
def test_start_up_falls_back_after_a_failed_launch(model, case):
    injection, engine_options, pattern = FALLBACKS[case]
    result, tokens = serve_with_failure(model("qwen3"), injection, engine_options)
    assert (result.exit_code, len(tokens)) == (0, failures.NEW_TOKEN_COUNT), result.output
    assert re.search(f"WARNING.*{pattern}", result.output), result.output


# Each pattern is of the error's phase and remedy.
START_UP_ERRORS = {
    "first launch": (Injection(f"{WORKER}.open_device"), {}, "first launch.*910b-ops"),
    "buffers": (Injection(f"{WORKER}._make_model_runner"), {}, "buffers.*doctor"),
    "loading": (Injection(f"{NPU}.runner.NpuModelRunner.load_model"), {}, "loading.*doctor"),
    "attention": (Injection(f"{WORKER}._check_device", ATTENTION), {}, "doctor.*\n.*head size 64"),
    "crash in a replay": (Injection(CHECK_REPLAY, ATTENTION, CRASH), {}, "decode.*PIECEWISE"),
    "crash in a fused op": (Injection(CHECK_OPS, ADD_NORM, CRASH), {}, "disabled_rules.*add_rms"),
    "profiling": (Injection(PROFILE), {}, "profiling.*enforce-eager"),
    "KV cache": (Injection(f"{NPU}.runner.NpuModelRunner.initialize_kv_cache"), {}, "KV cache"),
    "warmup": (Injection(WARM_UP), {}, "warmup.*--enforce-eager"),
    "capture": (Injection(CAPTURE), {}, "capture.*cudagraph_mode.*NONE"),
    "crash in a full step": (Injection(CHECK_STEPS, ATTENTION, CRASH), {}, "whole_steps.*false"),
    "warmup on rank 1": (Injection(WARM_UP, ATTENTION), TWO_RANKS, "warmup.*--enforce-eager"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", START_UP_ERRORS)
def test_start_up_fails_with_the_phase_and_the_remedy(model, case):
    injection, engine_options, pattern = START_UP_ERRORS[case]
    result, _ = serve_with_failure(model("qwen3"), injection, engine_options)
    assert result.exit_code and failures.READY_MESSAGE not in result.output, result.output
    assert re.search(f"The NPU failed during .*{pattern}", result.output), result.output


EXECUTE, SAMPLE = (f"{NPU}.runner.NpuModelRunner.{n}" for n in ("execute_model", "sample_tokens"))
REPLAY = f"{NPU}.graphs.NpuGraph.replay"
LAST_UPDATE = {"skip_count": 3} | LATE
CAUGHT = {"fault_options": ONCE, "step_index": 2, "prologue": failures.catch_queue_error}
SERVING_ERRORS = {
    "prefill": (Injection(EXECUTE, ATTENTION, step_index=0), {}),
    "sampler": (Injection(SAMPLE, fault_options=LATE, step_index=0), {}),
    "output copy": (Injection(EXECUTE, "aclrtMemcpyAsync", LATE, step_index=2), {}),
    "task update": (Injection(REPLAY, ATTENTION, step_index=2), {}),
    "last update event": (Injection(REPLAY, "aclrtValueWrite", LAST_UPDATE, 2), OVERLAPPED),
    "caught error": (Injection(EXECUTE, **CAUGHT), {}),
    "task update on rank 1": (Injection(REPLAY, ATTENTION, step_index=2), TWO_RANKS | OVERLAPPED),
    "caught error on rank 1": (Injection(EXECUTE, **CAUGHT), TWO_RANKS),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SERVING_ERRORS)
def test_a_failure_while_serving_returns_no_wrong_token(model, case):
    result, tokens = serve_with_failure(model("qwen3"), *SERVING_ERRORS[case])
    assert result.exit_code and failures.READY_MESSAGE in result.output, result.output
    assert len(tokens) < failures.NEW_TOKEN_COUNT
    assert re.search("The NPU failed during a step.*TASK_QUEUE_ENABLE=0", result.output)

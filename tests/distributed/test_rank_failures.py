"""A rank that fails during start-up never leaves the others waiting."""

import logging
import re
import sys
import time
from contextlib import closing, suppress
from unittest.mock import patch

import pytest
import torch
from vllm.distributed import get_dp_group, get_tp_group
from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

from tests.distributed.forked_ranks import TEST_TIMEOUT_SECONDS, run_ranks
from tests.distributed.timed_worker import TimedWorker
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    get_common_ranges,
    get_report,
    open_engine,
)
from vllm_plugin import ranks
from vllm_plugin.compiler import codegen
from vllm_plugin.compiler.check_inputs import get_sample_specs
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.devices.cpu import kernels
from vllm_plugin.devices.cpu.worker import CpuWorker
from vllm_plugin.log import logger
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelSet
from vllm_plugin.patches import failed_capture
from vllm_plugin.ranges import TokenRange

CAUSE = "the injected failure"


def raise_error(*args, **options):
    raise ValueError(CAUSE)


@pytest.mark.parametrize(
    "failing_ranks", [{3}, pytest.param({0, 2, 3}, marks=pytest.mark.slow)], ids=str
)
def test_every_rank_of_every_stage_raises_the_cause(tmp_path, failing_ranks):
    def run_rank(rank):
        with ranks.fail_together("a phase"):
            if rank in failing_ranks:
                raise_error()
            with suppress(Exception):  # Recovery code must not hide the failure.
                ranks.gather_tp_ranks(rank)

    results = run_ranks(run_rank, tmp_path, tp_size=2, pp_size=2)
    assert all(CAUSE in result for result in results)
    assert results[3].startswith("ValueError") and results[1].startswith("RuntimeError('Rank ")


def test_a_failure_reaches_the_other_data_parallel_engine(tmp_path):
    def run_rank(rank):
        assert ranks.gather_stage_ranks(rank) == [0, 1, 2, 3]
        with ranks.fail_together("a phase"):
            raise_error() if rank == 3 else ranks.gather_stage_ranks(rank)

    results = run_ranks(run_rank, tmp_path, tp_size=2, dp_size=2)
    assert all(CAUSE in result for result in results)
    assert all(result.startswith("RuntimeError('Rank 3 failed") for result in results[:3])


def fail_in_a_phase(rank):
    with ranks.fail_together("a phase"):
        raise_error() if rank else get_tp_group().all_reduce(torch.ones(1))


def fail_in_capture(rank):
    communicator = object.__new__(CustomAllreduce)
    communicator.disabled, communicator._ptr = False, 0
    communicator.register_graph_buffers = get_tp_group().barrier
    with failed_capture.time_out_after_failure(), communicator.capture():
        raise_error() if rank else get_tp_group().all_reduce(torch.ones(1))


def check_all_reduce_norm(run):
    """Return the failures of the self-check of `run` as the kernel of `all_reduce_norm`."""
    op = fused.ALL_REDUCE_NORM
    call = op.name, get_sample_specs(op, torch.float32, torch.device("cpu"))
    self_check = SelfCheck(KernelSet("cpu", {op: Kernel(run)}, frozenset()))
    return self_check.check_calls({TokenRange(1, 20): [call]}, {})


def fail_in_a_collective_kernel(rank):
    return check_all_reduce_norm(raise_error if rank else fused.all_reduce_norm)


@pytest.mark.parametrize(
    "run_rank",
    [
        fail_in_a_phase,
        pytest.param(fail_in_capture, marks=pytest.mark.slow),
        pytest.param(fail_in_a_collective_kernel, marks=pytest.mark.slow),
    ],
)
def test_a_rank_exits_if_the_others_are_blocked_in_a_collective(tmp_path, capfd, run_rank):
    def run_with_log(rank):
        logger.addHandler(logging.StreamHandler(sys.__stderr__))
        return run_rank(rank)

    _, second = run_ranks(run_with_log, tmp_path, tp_size=2)
    assert second is None
    assert re.search(f"Rank 1 failed in .*{CAUSE}", capfd.readouterr().err)


@pytest.mark.slow
def test_a_rank_exits_if_another_engine_waits_for_its_token_count(tmp_path):
    def run_rank(rank):
        with ranks.fail_together("a phase"):
            raise_error() if rank else get_dp_group().cpu_all_reduce_(torch.zeros(7, 2).int())

    first, second = run_ranks(run_rank, tmp_path, tp_size=1, dp_size=2)
    assert first.startswith("RuntimeError") and second is None


def test_a_collective_kernel_that_is_wrong_on_one_rank_fails_on_both(tmp_path):
    def run_rank(rank):
        failures = check_all_reduce_norm(lambda *args: (rank + 1) * fused.all_reduce_norm(*args))
        return list(failures), any(timer.is_alive() for timer in ranks._failure_timers)

    assert run_ranks(run_rank, tmp_path, tp_size=2) == [repr((["all_reduce_norm"], False))] * 2


class FailingWorker(CpuWorker):
    """On the last rank, the phase that the config names raises."""

    def load_model(self, **options):
        """Load the model, and replace a function of that phase."""
        super().load_model(**options)
        ranks.FAILURE_TIMEOUT_SECONDS = 10
        owner, name = {
            "compilation": (codegen.RangeCodeGenerator, "generate_code"),
            "warmup": (self, "warm_up_model"),
            "capture": (self.graphs, "create_graph"),
        }[self.vllm_config.additional_config["failing_phase"]]
        if self.rank == self.parallel_config.world_size - 1:
            patch.object(owner, name, raise_error).start()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "size_option"),
    [
        ("compilation", "tensor_parallel_size"),
        ("warmup", "tensor_parallel_size"),
        ("capture", "tensor_parallel_size"),
        ("warmup", "pipeline_parallel_size"),
    ],
)
def test_an_engine_whose_last_rank_raises_fails_to_start(model, tmp_path, phase, size_option):
    options = {size_option: 2, "worker_cls": f"{__name__}.FailingWorker"}
    options |= {"additional_config": {"failing_phase": phase}}
    options |= {"compilation_config": {"cache_dir": str(tmp_path / "cache")}}
    start_time, handler = time.monotonic(), logging.FileHandler(tmp_path / "log")
    with (
        patch.object(logger, "handlers", [handler]),  # The forked workers inherit it.
        closing(handler),
        pytest.raises(Exception) as raised,
        open_engine(model("qwen3", num_hidden_layers=2), **options),
    ):
        pass
    assert time.monotonic() - start_time < TEST_TIMEOUT_SECONDS
    assert re.search(
        f"Rank 1 failed in .*{CAUSE}", f"{raised.value} {(tmp_path / 'log').read_text()}"
    )


class RecoveringWorker(TimedWorker):
    """On the last rank, timing raises, and so does a kernel in its self-check."""

    def create_kernel_set(self):
        """Return the CPU's kernels, with those two failures on the last rank."""
        if self.rank:
            kernels.silu_mul = self._get_microseconds = raise_error
        return super().create_kernel_set()


@pytest.mark.slow
def test_an_error_in_timing_or_in_the_self_check_leaves_a_working_engine(model, tmp_path):
    options = {"tensor_parallel_size": 2, "worker_cls": f"{__name__}.RecoveringWorker"}
    options |= {"compilation_config": {"cache_dir": str(tmp_path)}}
    with open_engine(model("qwen3", num_hidden_layers=2), **options) as llm:
        assert_greedy_decoding(llm, create_prompts(5, 3), 4)
        first, *_ = get_common_ranges(llm)
        choices = get_report(llm)["kernel_selection"]["choices"]
    assert choices and all(CAUSE in choice["reason"] for choice in choices)
    assert CAUSE in first["declined"]["silu_mul"]

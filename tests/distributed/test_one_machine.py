"""Tensor and pipeline parallelism over gloo, through vLLM's multiprocessing executor."""

import os
import signal

import pytest

from tests.distributed.ranks import assert_fails_for_a_dead_rank
from tests.support.architectures import SHAPES
from tests.support.engines import (
    assert_greedy_decoding,
    assert_matches_transformers,
    assert_serves_correctly,
    create_prompts,
    get_build_counts,
    get_common_ranges,
    open_engine,
)
from tests.support.models import LAYERS


def get_reports(llm):
    """Return each rank's compile report."""
    return llm.collective_rpc("compile_report")


@pytest.mark.slow
def test_tensor_parallel_ranks_with_different_isas_agree_on_ranges(model, log):
    # Only the first rank adds the output projection's bias.
    model_directory = model("llama", attention_bias=True)
    worker = "tests.distributed.ranks.PortableIsaWorker"
    with open_engine(model_directory, tensor_parallel_size=2, worker_cls=worker) as llm:
        assert_serves_correctly(llm)
        small, large = get_common_ranges(llm)
        assert (small["end"], small["matches"]["gated_linear"]) == (2, LAYERS)
        assert small["matches"]["add_rms_norm"] == large["matches"]["add_rms_norm"] == 2 * LAYERS
        first, second = get_reports(llm)
        assert first["steps"] == second["steps"]
        assert first["steps"]["whole"] > 0
        assert "inductor" not in first["seconds"]

        executor = llm.llm_engine.engine_core.engine_core.model_executor
        os.kill(executor.workers[1].proc.pid, signal.SIGKILL)
        assert_fails_for_a_dead_rank(llm, log)


@pytest.mark.parametrize(
    "layout",
    [
        {"pipeline_parallel_size": 2},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_a_kernel_that_fails_on_one_rank_is_disabled_on_all(model, layout):
    with open_engine(
        model("qwen3"), worker_cls="tests.distributed.ranks.IncorrectKernelWorker", **layout
    ) as llm:
        assert_serves_correctly(llm)
        assert_matches_transformers(llm, create_prompts(5, 300, 2))
        for report in get_reports(llm):
            assert report["ranges"][-1]["declined"]["silu_mul"].startswith("self-check")
            assert [entry["warmed"] for entry in report["ranges"]] == [True, True]


@pytest.mark.parametrize(
    "size_option",
    [pytest.param("tensor_parallel_size", marks=pytest.mark.slow), "pipeline_parallel_size"],
)
def test_ranks_share_one_cache_even_if_only_one_hits(model, tmp_path, size_option):
    def start_and_count_builds():
        settings = {"cache_dir": str(tmp_path)}
        with open_engine(model("qwen3"), compilation_config=settings, **{size_option: 2}) as llm:
            assert_greedy_decoding(llm, create_prompts(40, 2), 4)
            return [get_build_counts(report) for report in get_reports(llm)]

    assert [traces for traces, _ in start_and_count_builds()] == [1, 1]
    assert start_and_count_builds() == [(0, 0), (0, 0)]
    next(tmp_path.glob("splice/traces/*.json")).unlink()
    assert sorted(start_and_count_builds()) == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    "size_option",
    [pytest.param("tensor_parallel_size", marks=pytest.mark.slow), "pipeline_parallel_size"],
)
@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma2", "gpt2"))]
)
def test_other_architectures_are_served_on_two_ranks(model, family, size_option):
    with open_engine(model(family, **SHAPES[family]), **{size_option: 2}) as llm:
        assert_serves_correctly(llm)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL"])
def test_collectives_replay_in_each_kind_of_graph(model, mode):
    settings = {"cudagraph_mode": mode}
    with open_engine(model("qwen3"), compilation_config=settings, tensor_parallel_size=2) as llm:
        assert_serves_correctly(llm)
        assert get_common_ranges(llm)[0]["captured_sizes"]

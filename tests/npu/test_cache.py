"""The compile cache on the NPU, with piecewise and full graphs."""

import pytest

from tests.npu.serving import (
    MOE_SHAPE,
    TOLERANCE,
    compute_workload_error,
    needs_two_npus,
    open_npu_engine,
)
from tests.support.engines import get_build_counts, get_report


def run_engine(model_directory, cache_directory, **options):
    """Start an engine, check its outputs, and return each rank's report with its `num_blocks`."""
    settings = {"cache_dir": str(cache_directory)}
    with open_npu_engine(model_directory, compilation_config=settings, **options) as llm:
        assert compute_workload_error(llm) < TOLERANCE
        num_blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
        return [
            report | {"num_blocks": num_blocks} for report in llm.collective_rpc("compile_report")
        ]


def test_a_warm_start_captures_the_same_graphs_without_compiling(model, tmp_path):
    (cold,), (warm,) = (run_engine(model("llama"), tmp_path) for _ in range(2))
    assert (cold["traces"], get_build_counts(warm)) == (1, (0, 0))
    assert warm["ranges"] == cold["ranges"]
    assert warm["ranges"][0]["captured_sizes"] == [2, 4, 8, 16, 80]


@pytest.mark.slow
@needs_two_npus
def test_another_device_index_is_a_cache_hit_with_the_same_kv_cache_size(model, tmp_path):
    # Each worker needs its own process, because vLLM keeps using a process's first device.
    options = {"distributed_executor_backend": "mp", "kv_cache_memory_bytes": None}
    (cold,), (warm,) = (
        run_engine(model("qwen3"), tmp_path, device_ids=[index], **options) for index in (0, 1)
    )
    assert (cold["traces"], get_build_counts(warm)) == (1, (0, 0))
    assert warm["ranges"] == cold["ranges"]
    assert warm["num_blocks"] == pytest.approx(cold["num_blocks"], rel=0.01)


@pytest.mark.slow
@needs_two_npus
def test_one_rank_can_hit_the_cache_while_the_other_traces(model, tmp_path):
    reports = run_engine(model("qwen3"), tmp_path, tensor_parallel_size=2)
    assert [report["traces"] for report in reports] == [1, 1]
    min(tmp_path.glob("splice/traces/*")).unlink()
    for index in tmp_path.glob("splice/models/*/index-*"):
        index.unlink()
    reports = run_engine(model("qwen3"), tmp_path, tensor_parallel_size=2)
    assert sorted(map(get_build_counts, reports)) == [(0, 0), (1, 0)]


@pytest.mark.slow
def test_the_compile_count_is_independent_of_the_number_of_moe_layers(model, tmp_path):
    def count_builds(num_layers):
        model_directory = model("qwen3_moe", num_hidden_layers=num_layers, **MOE_SHAPE)
        settings = {"cache_dir": str(tmp_path / str(num_layers))}
        with open_npu_engine(model_directory, "no graphs", compilation_config=settings) as llm:
            return get_build_counts(get_report(llm))

    assert count_builds(4) == count_builds(40) == (1, 3)
    assert count_builds(40) == (0, 0)

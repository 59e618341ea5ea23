"""Tensor-parallel ranks whose timings differ select the same kernels."""

import json

import pytest

from tests.support.engines import assert_serves_correctly, get_common_ranges, open_engine
from tests.support.models import LAYERS


@pytest.mark.slow
def test_a_kernel_that_loses_on_one_rank_is_declined_on_all(model, tmp_path):
    options = {"compilation_config": {"cache_dir": str(tmp_path)}, "tensor_parallel_size": 2}
    options["worker_cls"] = "tests.distributed.timed_worker.TimedWorker"

    def start_and_count_timings():
        with open_engine(model("qwen3"), **options) as llm:
            assert_serves_correctly(llm)
            one, two, *_ = get_common_ranges(llm)
            assert [entry["matches"]["gated_linear"] for entry in (one, two)] == [LAYERS, 0]
            assert one["matches"]["norm_linear"] == two["matches"]["norm_linear"] > 0
            reports = llm.collective_rpc("compile_report")
            return [report["kernel_selection"]["timed"] for report in reports]

    first, second = start_and_count_timings()
    assert first == second > 0
    # Only one rank has its timings at the next start.
    for path in tmp_path.glob("splice/timings/*"):
        if json.loads(path.read_text())["key"]["rank"] == 0:
            path.unlink()
    assert start_and_count_timings() == [first, 0]

"""Full steps produce the outputs of fallback steps, under random traffic of every kind."""

from collections import Counter
from unittest.mock import patch

import pytest

from tests.support.engines import get_report, get_scheduler, get_worker, open_engine
from tests.support.traffic import (
    CAPTURE_SIZES,
    MAX_MODEL_LEN,
    SMALL_CACHE_OPTIONS,
    collect_outputs,
    generate_traffic,
    save_tokenizer,
)
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.graph_manager import StepGraphManager

SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
SLIDING_WINDOW |= {"layer_types": ["full_attention", "sliding_attention"]}


def serve_traffic(directory, seeds, settings, **options):
    """Return the outputs for each seed's traffic, the report and the number of preemptions."""
    options = SMALL_CACHE_OPTIONS | options | {"additional_config": {"splice": settings}}
    with open_engine(directory, compilation_config=dict(CAPTURE_SIZES), **options) as llm:
        scheduler, results = get_scheduler(llm), []
        pool = scheduler.kv_cache_manager.block_pool
        num_free_blocks, preempt = pool.get_num_free_blocks(), scheduler._preempt_request

        with patch.object(scheduler, "_preempt_request", wraps=preempt) as spy:
            for seed in seeds:
                results.append(collect_outputs(llm, generate_traffic(seed)))
                assert pool.get_num_free_blocks() == num_free_blocks, seed
                assert not get_worker(llm).model_runner.req_states.req_id_to_index, seed
        return results, get_report(llm), spy.call_count


@pytest.mark.parametrize(
    ("shape", "options", "seeds"),
    [
        ({}, {}, range(24)),
        (SLIDING_WINDOW, {"num_gpu_blocks_override": 15}, range(12)),
        pytest.param({}, {}, range(100, 400), marks=pytest.mark.slow),
        pytest.param({}, {"async_scheduling_depth": 3}, range(40), marks=pytest.mark.slow),
        pytest.param({}, {"scheduling_policy": "priority"}, range(40), marks=pytest.mark.slow),
    ],
    ids=["dense", "sliding window", "300 seeds", "three batches in flight", "priority"],
)
def test_outputs_match_fallback_steps(model, shape, options, seeds):
    directory = model("qwen3", num_hidden_layers=2, **shape)
    save_tokenizer(directory)
    expected, report, _ = serve_traffic(directory, seeds, {"whole_steps": False}, **options)
    assert report["steps"]["whole"] == 0
    # As on CUDA, the largest size launches its stages around vLLM's decode graph.
    with patch.object(StepGraphManager, "min_eager_step_size", 8):
        actual, report, num_preemptions = serve_traffic(
            directory, seeds, {"in_flight_ms": 1000}, **options
        )
    for seed, actual_outputs, expected_outputs in zip(seeds, actual, expected, strict=True):
        assert actual_outputs == expected_outputs, seed

    steps = report["steps"]
    assert steps["whole"] > 1.3 * steps["rounds"] > 10 * len(seeds)
    assert num_preemptions > len(seeds) / 4
    assert report["built_after_ready"] == {}
    if shape:
        return
    # The other cases have enough traffic to cover every kind of request and finish reason.
    assert FallbackReason.LOGPROBS in steps["ordinary"]
    streams = [stream for result in actual for stream in result.values()]
    finish_reasons = Counter(
        (s["end"][0], type(s["end"][1])) if "end" in s else "abort" for s in streams
    )
    assert {"abort", ("length", type(None)), ("stop", int), ("stop", str)} <= set(finish_reasons)
    assert any(sum(stream.get("usage", ())) == MAX_MODEL_LEN for stream in streams)

"""vLLM's histograms count tokens and steps, however many steps a multi-step batch has."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram
from vllm.config import CompilationConfig
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.stats import IterationStats, RequestStateStats

from tests.support.engines import GREEDY, create_prompts, generate_tokens, get_report, open_engine
from vllm_plugin.patches import engine_metrics, output_processor


def get_metrics(llm):
    """Return the metrics of `llm` by name, without the `vllm:` prefix."""
    return {metric.name.removeprefix("vllm:"): metric for metric in llm.get_metrics()}


def test_multi_step_batches_are_recorded_as_single_steps(model, monkeypatch):
    monkeypatch.setattr("vllm_plugin.steps.scheduler.choose_num_steps", lambda **timings: 5)
    with open_engine(model("qwen3"), disable_log_stats=False) as llm:
        latencies = []

        def record_latencies(scheduler_stats, stats, **options):
            latencies.extend(stats.inter_token_latencies_iter if stats else ())

        llm.llm_engine.logger_manager.stat_loggers.append(SimpleNamespace(record=record_latencies))
        batch = create_prompts(5, 9, 3)
        first = generate_tokens(llm, batch, 24, *[GREEDY] * 3)
        # The first request stops early, within a multi-step batch.
        stop_index = next(i for i in (9, 10, 11, 14, 15) if first[0][i] not in first[0][:i])
        stop_options = GREEDY | {"stop_token_ids": [first[0][stop_index]]}
        second = generate_tokens(llm, batch, 24, stop_options, GREEDY, GREEDY)
        metrics, steps = get_metrics(llm), get_report(llm)["steps"]
    assert steps["whole"] > 2 * steps["rounds"]
    assert len(second[0]) == stop_index + 1
    num_tokens = sum(map(len, first + second))
    latency, iterations = metrics["inter_token_latency_seconds"], metrics["iteration_tokens_total"]
    assert metrics["generation_tokens"].value == num_tokens
    assert latency.count == len(latencies) == num_tokens - 6
    assert latency.sum == pytest.approx(metrics["request_decode_time_seconds"].sum)
    assert latency.sum == pytest.approx(sum(latencies))
    assert (iterations.count, iterations.sum) == (2 * 24, num_tokens + 2 * (5 + 9 + 3))
    # Only the two prefills have more tokens than the batch has requests.
    assert iterations.buckets["8.0"] == iterations.count - 2


@pytest.mark.parametrize(("speculative_config", "expected"), [(None, [2, 2, 2]), ("ngram", [6])])
def test_speculative_decoding_keeps_one_latency_per_output(speculative_config, expected):
    """Only CUDA can start such an engine, so this drives vLLM's output processor directly."""

    class Frontend:
        """The attributes of vLLM's frontend classes that the patch reads."""

        def __init__(self):
            self.output_processor = OutputProcessor(None, collect_stats=True)
            self.vllm_config = SimpleNamespace(
                speculative_config=speculative_config,
                diffusion_config=None,
                compilation_config=CompilationConfig(),
            )

    output_processor.patch_frontend(Frontend)
    request = SimpleNamespace(is_prefilling=False, stats=RequestStateStats(), lora_name=None)
    output, stats = EngineCoreOutput("request", [7, 8, 9]), IterationStats()
    Frontend().output_processor._update_stats_from_output(request, output, 6.0, stats)
    assert stats.inter_token_latencies_iter == expected


@given(st.lists(st.sampled_from([0, 0.005, 0.25, 1, 10, 11]) | st.floats(0, 20)))
def test_observing_in_bulk_equals_observing_each_value(values):
    bulk, single = (Histogram("latency", "", registry=None) for _ in range(2))
    engine_metrics._observe_values(bulk, values)
    for value in values:
        single.observe(value)
    actual, expected = (
        [sample.value for sample in each.collect()[0].samples if "created" not in sample.name]
        for each in (bulk, single)
    )
    assert actual == pytest.approx(expected)

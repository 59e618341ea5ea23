"""Structured output, bad words and thinking budgets take full steps that equal fallback steps."""

import random
from unittest.mock import patch

import pytest

from tests.support import constraints
from tests.support.engines import get_report, get_worker, open_engine
from tests.support.traffic import CAPTURE_SIZES
from vllm_plugin.steps.graph_manager import StepDescriptor
from vllm_plugin.steps.static_sampler import SamplerFeatures

# In the mode FULL, vLLM has no decode graph, so a split step is captured.
ENGINES = {
    "default": {"compilation_config": CAPTURE_SIZES},
    "captured, synchronous": {
        "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 4, 8]},
        "async_scheduling": False,
    },
}


@pytest.fixture(
    scope="module",
    params=["default", pytest.param("captured, synchronous", marks=pytest.mark.slow)],
)
def llm(request, model):
    """Yield an engine with a reasoning parser."""
    # Its own seed keeps this tokenizer from the directory of other tests' model.
    constraints.save_byte_tokenizer(directory := model("qwen3", num_hidden_layers=2, seed=19))
    options = constraints.REASONING_OPTIONS | ENGINES[request.param]
    options["additional_config"] = {"splice": {"in_flight_ms": 10_000}}
    with open_engine(directory, block_size=16, **options) as llm:
        yield llm


@pytest.mark.parametrize("backend", constraints.BACKENDS)
def test_grammars_take_full_steps(llm, backend):
    constraints.check_grammars(llm, backend)


def test_bad_words_take_full_steps(llm):
    constraints.check_bad_words(llm)


def test_thinking_budgets_take_full_steps(llm):
    constraints.check_thinking_budgets(llm)


@pytest.mark.parametrize("seed", range(8))
def test_random_constraints_equal_fallback_steps(llm, seed):
    rng = random.Random(seed)
    requests = [constraints.draw_request(rng) for _ in range(rng.randint(1, 8))]
    constraints.compare_with_fallback_steps(llm, requests, new_tokens=24)


def test_only_a_grammar_limits_a_batch_to_one_step(llm):
    def count_steps_per_batch(**options):
        before = get_report(llm)["steps"]
        request = constraints.create_request(random.Random(0), **options)
        with patch("vllm_plugin.steps.step_budget.HOST_MARGIN", 1e6):
            constraints.generate_constrained(llm, [request], 20)
        after = get_report(llm)["steps"]
        return (after["whole"] - before["whole"]) / (after["rounds"] - before["rounds"])

    is_asynchronous = llm.llm_engine.vllm_config.scheduler_config.async_scheduling
    assert (count_steps_per_batch(bad_words=["XX"]) > 1) == is_asynchronous
    assert (count_steps_per_batch(thinking_token_budget=5, is_thinking=True) > 1) == is_asynchronous
    assert count_steps_per_batch(grammar={"regex": "[0-9]{30}"}) == 1


def test_split_steps_keep_no_logits_and_build_nothing(llm):
    runner = get_worker(llm).model_runner
    graphs = [each for each in runner.cudagraph_manager.graphs if isinstance(each, StepDescriptor)]
    captured = {each for each in graphs if SamplerFeatures.SPLIT in each.sampler_features}
    steps = runner.split_steps.items()
    assert {graph for graph, step in steps if hasattr(step, "split_outputs")} == captured
    assert get_report(llm)["steps"]["self_check_error"] is None
    assert get_report(llm)["built_after_ready"] == {}

"""Speculative decoding on the NPU, whose attention takes its KV lengths from the host."""

import pytest

from tests.npu.costs import record_decode_steps
from tests.npu.fake_cann import instruments
from tests.npu.serving import TOLERANCE, count_warnings, needs_fake_cann, open_npu_engine
from tests.support.drafts import keep_one_kv_head, save_speculative_models
from tests.support.engines import (
    GREEDY,
    compute_logprob_errors,
    create_prompts,
    generate_tokens,
    get_report,
)
from tests.support.speculation import (
    assert_drafts_ignore_rejections,
    assert_greedy_speculation,
    assert_target_distribution,
)
from tests.support.traffic import use_fallback_steps

# With a padding request, across a block boundary, and shorter than a step's queries.
LENGTHS = 5, 124, 1
GRAPHS = {"prefill_cudagraph_capture_token_sizes": [16]}
GRAPHS |= {"decode_cudagraph_capture_request_sizes": [4]}
slow = pytest.mark.slow


def open_speculative_engine(directory, method, family=None, mode="both", **options):
    """Return the context of an engine whose draft, if it is a model, keeps its logits."""
    target, speculative_config = save_speculative_models(directory, method, family)
    if method == "draft_model":
        keep_one_kv_head(speculative_config["model"])
    if method != "ngram":
        speculative_config["draft_sample_method"] = "probabilistic"
    options = {"compilation_config": GRAPHS, "disable_log_stats": False} | options
    return open_npu_engine(target, mode, speculative_config=speculative_config, **options)


@slow
@needs_fake_cann
def test_a_sampled_step_is_one_replay_and_keeps_the_distribution(tmp_path):
    graphs = GRAPHS | {"decode_cudagraph_capture_request_sizes": [20]}
    with open_speculative_engine(tmp_path, "eagle3", compilation_config=graphs) as llm:
        assert_target_distribution(llm, 200, top_k=2)
        before = get_report(llm)["steps"]["whole"]
        with instruments.capture_activity() as activity:
            generate_tokens(llm, create_prompts(30), 12, GREEDY)
        num_steps = get_report(llm)["steps"]["whole"] - before
    # The prefill has no graph, but its draft decodes do.
    assert activity.host_calls.count("graph replay") - 1 == num_steps > 0


@slow
@needs_fake_cann
def test_the_stream_limit_counts_the_drafts_graphs(tmp_path, log):
    graphs = GRAPHS | {"decode_cudagraph_capture_request_sizes": [1, 4]}
    # The target's 15 graphs fit, and the draft's 6 do not.
    with (
        instruments.limit_resources(streams=18),
        open_speculative_engine(tmp_path, "eagle3", compilation_config=graphs) as llm,
    ):
        assert count_warnings(log, "ran out of streams") == 1
        assert 0 < instruments.count_live_graphs() <= 18
        assert_greedy_speculation(llm, LENGTHS, 10, TOLERANCE)


# The tests that start an engine of their own precede this one, which runs until the module ends.
@pytest.fixture(
    scope="module",
    params=[
        "draft_model",
        *(pytest.param(name, marks=slow) for name in ("ngram", "eagle3", "mtp", "mtp deepseek_v3")),
    ],
)
def llm(request, tmp_path_factory):
    """Yield an engine with the method and the model family that the parameter names."""
    with open_speculative_engine(tmp_path_factory.mktemp("models"), *request.param.split()) as llm:
        yield llm


def test_the_output_equals_that_without_speculation(llm):
    assert_greedy_speculation(llm, LENGTHS, 8, TOLERANCE)
    steps = get_report(llm)["steps"]
    assert steps["whole"] > 0, steps
    with use_fallback_steps(llm):
        assert_greedy_speculation(llm, LENGTHS, 8, TOLERANCE)
    assert get_report(llm)["steps"]["by_range"]["1-256"]["full"] > 0


@needs_fake_cann
@pytest.mark.parametrize("options", [GREEDY, {"top_p": 0.9, "repetition_penalty": 1.2, "seed": 0}])
def test_a_speculative_step_is_one_replay_without_the_ai_cpu(llm, options):
    steps = record_decode_steps(llm, create_prompts(5, 9), options, step_count=8)
    full_steps = [step for step in steps if step.host_calls.count("graph replay") == 1]
    assert any(len(step.launches) > 5 * len(step.host_calls) for step in full_steps)
    assert [name for step in full_steps for name in step.ai_cpu_launches] == []


@slow
def test_attention_has_the_exact_lengths_after_rejections(llm):
    assert compute_logprob_errors(llm, create_prompts(2, 125, 1), 8).max() < TOLERANCE
    if llm.llm_engine.vllm_config.speculative_config.method in ("draft_model", "eagle3"):
        assert_drafts_ignore_rejections(llm, TOLERANCE)

"""Speculative full steps on the CPU, against vLLM's own speculative steps in the same engine."""

from unittest.mock import patch

import pytest

from tests.support.drafts import save_speculative_models
from tests.support.engines import (
    GREEDY,
    assert_greedy_decoding,
    create_prompts,
    generate_tokens,
    get_report,
    get_scheduler,
    get_worker,
    open_engine,
)
from tests.support.lora import LORA_OPTIONS, assert_batch_matches_peft, save_adapters
from tests.support.marks import cpu_only
from tests.support.recurrent_state import patch_num_steps
from tests.support.speculative_steps import SAMPLED_REQUESTS, assert_equals_fallback_steps
from tests.support.traffic import (
    SMALL_CACHE_OPTIONS,
    collect_outputs,
    count_steps,
    generate_traffic,
    save_tokenizer,
    use_fallback_steps,
)
from vllm_plugin.steps import drafting
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.self_check import check_full_steps

pytestmark = cpu_only

OPTIONS = SMALL_CACHE_OPTIONS | {"max_num_batched_tokens": 64, "disable_log_stats": False}
CAPTURE_SIZES = {"decode_cudagraph_capture_request_sizes": [1, 2, 4]}
CAPTURE_SIZES |= {"prefill_cudagraph_capture_token_sizes": [8]}
PROMPTS = [create_prompts(4)[0] * 3, *create_prompts(3, 5)]
SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
SLIDING_WINDOW |= {"layer_types": ["full_attention", "sliding_attention"]}


def start_engine(directory, method, model_options=(), speculation=(), **options):
    """Return the context of an engine for `method`, whose models are saved in `directory`."""
    target, speculative_config = save_speculative_models(directory, method, **dict(model_options))
    save_tokenizer(target)
    options["speculative_config"] = speculative_config | dict(speculation)
    return open_engine(target, compilation_config=dict(CAPTURE_SIZES), **OPTIONS | options)


def assert_traffic_equals_fallback_steps(llm, seeds, num_steps):
    """Assert equal outputs for random traffic, and return the full steps of the second run.

    Several steps per batch change when a request is preempted or its draft is cut, which changes
    the tokens of a seed. So their traffic is greedy.
    """
    num_full_steps = 0
    for seed in seeds:
        arrivals = generate_traffic(seed)
        for arrival in arrivals:
            if num_steps > 1:
                arrival.options |= GREEDY | {"n": 1}
            if seed % 2:  # Otherwise most batches would take fallback steps.
                arrival.options |= {"logprobs": None, "bad_words": None}
        llm.reset_prefix_cache()
        with use_fallback_steps(llm):
            expected = collect_outputs(llm, arrivals)
        llm.reset_prefix_cache()
        with patch_num_steps(num_steps), count_steps(llm) as steps:
            assert collect_outputs(llm, arrivals) == expected, seed
        num_full_steps += steps["whole"]
        assert get_scheduler(llm).kv_cache_manager.usage == 0
    return num_full_steps


class TestSharedEngine:
    """Tests that share one engine for each method, which shuts down before other tests start."""

    @pytest.fixture(
        scope="class",
        params=[
            "draft_model",
            *(pytest.param(m, marks=pytest.mark.slow) for m in ("ngram", "eagle3", "mtp")),
        ],
    )
    @classmethod
    def llm(cls, request, tmp_path_factory):
        """Yield an engine with three draft tokens."""
        with start_engine(tmp_path_factory.mktemp("models"), request.param) as llm:
            yield llm

    def test_greedy_steps_match_transformers(self, llm):
        steps = get_report(llm)["steps"]
        assert (steps["self_check_error"], steps["captured_sizes"]) == (None, [1, 2, 4])
        with count_steps(llm) as steps:
            assert_greedy_decoding(llm, PROMPTS, 20)
        assert steps.keys() == {"whole", FallbackReason.PREFILL}

    @pytest.mark.parametrize("num_steps", [1, 3])
    def test_seeded_tokens_and_metrics_match_fallback_steps(self, llm, num_steps):
        before = get_report(llm)["steps"]
        counts = assert_equals_fallback_steps(llm, PROMPTS, 40, SAMPLED_REQUESTS, num_steps)
        assert 0 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]
        steps, rounds = (get_report(llm)["steps"][key] - before[key] for key in ("whole", "rounds"))
        assert (steps > rounds) == (num_steps > 1)

    def test_a_seeded_request_that_reaches_max_model_len_matches_fallback_steps(self, llm):
        assert_equals_fallback_steps(llm, PROMPTS[:1], 200, SAMPLED_REQUESTS[:1], num_steps=5)

    @pytest.mark.parametrize("num_steps", [pytest.param(1, marks=pytest.mark.slow), 4])
    def test_random_traffic_matches_fallback_steps(self, llm, num_steps):
        assert assert_traffic_equals_fallback_steps(llm, [3, 4, 5], num_steps) > 20
        assert get_report(llm)["built_after_ready"] == {}

    @pytest.mark.parametrize("options", [{"logprobs": 1}, {"bad_words": ["<7>"]}])
    def test_uncaptured_sampling_takes_fallback_steps(self, llm, options):
        with count_steps(llm) as steps:
            generate_tokens(llm, PROMPTS[:2], 8, GREEDY | options, GREEDY | {"max_tokens": 2})
        assert steps.keys() == {FallbackReason.PREFILL, FallbackReason.SPECULATIVE_SAMPLING}

    def test_a_multi_step_batch_survives_a_change_of_code(self, llm):
        expected = generate_tokens(llm, PROMPTS[:1], 60, GREEDY)
        runner = get_worker(llm).model_runner
        run_full_steps, propose = runner._run_full_steps, runner.speculator.propose

        def patch_after_steps(scheduled, *args):
            run_full_steps(scheduled, *args)
            if scheduled.num_steps > 1:
                runner.speculator.propose = lambda *args, **kwargs: propose(*args, **kwargs)

        with (
            patch_num_steps(3),
            patch.object(runner, "_run_full_steps", patch_after_steps),
            patch.object(runner, "_run_fallback_steps", wraps=runner._run_fallback_steps) as spy,
        ):
            assert generate_tokens(llm, PROMPTS[:1], 60, GREEDY) == expected
        del runner.speculator.propose
        assert spy.called

    def test_the_self_check_finds_stale_slots_and_wrong_drafts(self, llm):
        runner, propose_drafts = get_worker(llm).model_runner, drafting.propose_drafts
        assert check_full_steps(runner) is None
        with patch.object(runner, "map_slots", lambda *_: None):
            assert check_full_steps(runner).startswith("graph size")
        with patch.object(drafting, "propose_drafts", lambda *args: propose_drafts(*args) // 2):
            runner.release_graphs()
            runner.recapture_model()
            assert "tokens and drafts" in check_full_steps(runner)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ngram", {"async_scheduling": False}),
        ("ngram", {"model_options": SLIDING_WINDOW, "num_gpu_blocks_override": 20}),
        ("eagle3", {"model_options": {"num_speculative_tokens": 1}}),
        ("draft_model", {"speculation": {"draft_sample_method": "probabilistic"}}),
    ],
    ids=["synchronous", "sliding window", "one draft token", "sampled drafts"],
)
def test_other_settings_match_fallback_steps(tmp_path, method, options):
    with start_engine(tmp_path, method, **options) as llm:
        assert get_report(llm)["steps"]["self_check_error"] is None
        for num_steps in 1, 4:
            assert assert_traffic_equals_fallback_steps(llm, [1, 7], num_steps) > 10


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_adapters_take_speculative_full_steps(tmp_path, method):
    with start_engine(tmp_path, method, **LORA_OPTIONS) as llm:
        linear, partial, _ = save_adapters(llm.model_config.model, tmp_path).values()
        batch = [linear, None, partial]
        assert assert_batch_matches_peft(llm, batch, [5, 3, 9], new_tokens=20, logprobs=None) > 3

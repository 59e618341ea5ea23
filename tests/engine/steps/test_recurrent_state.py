"""The recurrent state of Gated DeltaNet hybrids in full steps, against Transformers."""

import httpx
import pytest

from tests.engine.steps.test_random_traffic import serve_traffic
from tests.support import recurrent_state as checks
from tests.support.broken_graphs import assert_serves_with_fallback_steps
from tests.support.engines import (
    assert_greedy_decoding,
    assert_greedy_tokens,
    create_prompts,
    get_build_counts,
    get_report,
    open_engine,
)
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.servers import fetch_compile_report, run_small_server
from tests.support.traffic import save_tokenizer

OPTIONS = checks.OPTIONS | {"max_model_len": 96, "block_size": 16, "max_num_batched_tokens": 48}
FAMILY = "qwen3_5_text"


def open_hybrid_engine(model, family=FAMILY, **options):
    """Return the context of an engine for a small hybrid of `family`."""
    return open_engine(model(family, **HYBRID_SHAPES[family]), **OPTIONS | options)


@pytest.mark.parametrize(
    "family",
    [
        FAMILY,
        *(pytest.param(name, marks=pytest.mark.slow) for name in HYBRID_SHAPES if name != FAMILY),
    ],
    scope="class",
)
class TestPrefixCaching:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model, family):
        """Yield an engine whose states move at each block boundary."""
        with open_hybrid_engine(model, family) as llm:
            yield llm
            assert get_report(llm)["built_after_ready"] == {}

    def test_every_decode_step_is_full_across_block_boundaries(self, llm):
        checks.assert_decodes_across_blocks(llm)

    def test_full_steps_sample_the_tokens_of_fallback_steps(self, llm):
        checks.assert_matches_fallback_steps(llm)

    def test_a_request_resumes_from_a_cached_state(self, llm):
        checks.assert_resumes_from_cached_states(llm)

    def test_a_preempted_request_recomputes_its_state(self, llm):
        checks.assert_survives_preemption(llm)

    @pytest.mark.slow
    def test_a_recapture_keeps_the_states_of_running_requests(self, llm):
        checks.assert_recapture_keeps_states(llm)


@pytest.mark.slow
def test_without_prefix_caching_a_state_stays_in_its_block(model):
    with open_hybrid_engine(model, enable_prefix_caching=False) as llm:
        checks.assert_decodes_across_blocks(llm)
        assert_greedy_decoding(llm, create_prompts(60, 1), 6)


@pytest.mark.slow
def test_the_self_check_finds_stale_state_indices(model, log):
    with checks.skip_reload_at_new_blocks(), open_hybrid_engine(model) as llm:
        assert_serves_with_fallback_steps(llm, log)
        assert "linear_attn, state" in get_report(llm)["steps"]["self_check_error"]


@pytest.mark.slow
def test_a_warm_start_traces_and_builds_nothing(model, tmp_path):
    counts = []
    for _ in range(2):
        with open_hybrid_engine(model, compilation_config={"cache_dir": str(tmp_path)}) as llm:
            checks.assert_decodes_across_blocks(llm)
            counts.append(get_build_counts(get_report(llm)))
    assert (counts[0][0], counts[1]) == (1, (0, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"prefix_match_unit": 4}, {"async_scheduling_depth": 3}, {"enable_prefix_caching": False}],
    ids=["default", "partial hits", "three batches in flight", "no prefix cache"],
)
def test_random_traffic_gets_the_outputs_of_fallback_steps(model, options):
    save_tokenizer(directory := model(FAMILY, **HYBRID_SHAPES[FAMILY]))
    options, seeds = options | {"num_gpu_blocks_override": 34}, range(16)
    expected, _, _ = serve_traffic(directory, seeds, {"whole_steps": False}, **options)
    with checks.patch_num_steps(5):
        actual, report, num_preemptions = serve_traffic(directory, seeds, {}, **options)
    for seed, actual_outputs, expected_outputs in zip(seeds, actual, expected, strict=True):
        assert actual_outputs == expected_outputs, seed
    assert report["steps"]["whole"] > 1.3 * report["steps"]["rounds"] > 10 * len(seeds)
    assert num_preemptions > 0


@pytest.mark.slow
def test_a_server_decodes_across_blocks_in_full_steps(model, tmp_path):
    directory, (prompt,) = model(FAMILY, **HYBRID_SHAPES[FAMILY]), create_prompts(60)
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 80}
    request |= {"ignore_eos": True, "return_token_ids": True}
    with run_small_server(directory, log=tmp_path / "log") as server:
        response = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60)
        steps = fetch_compile_report(server.url)["steps"]
    assert_greedy_tokens(directory, prompt, response.json()["choices"][0]["token_ids"])
    assert (steps["whole"], steps["ordinary"]) == (79, {"a prefill": 1})
    assert "custom scheduler" not in (tmp_path / "log").read_text()

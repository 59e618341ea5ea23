"""Speculative decoding with the torch kernels, against Transformers and an engine without it."""

import pytest

from tests.support.drafts import METHODS, keep_one_kv_head, save_speculative_models
from tests.support.engines import (
    GREEDY,
    assert_matches_transformers,
    create_prompts,
    generate_tokens,
    get_build_counts,
    get_cache_invariants,
    get_report,
    open_engine,
)
from tests.support.marks import cpu_only
from tests.support.speculation import (
    assert_drafts_ignore_rejections,
    assert_greedy_speculation,
    assert_target_distribution,
)
from tests.support.traffic import use_fallback_steps

pytestmark = [cpu_only, pytest.mark.slow]

# With a padding request, and with a prefill of two chunks.
LENGTHS = 5, 290, 1
PENALIZED = GREEDY | {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "logit_bias": {9: 1}}
CASES = [(method, None) for method in METHODS] + [("mtp", "deepseek_v3")]


def open_speculative_engine(target, speculative_config, **options):
    """Return the context of an engine with graphs for one and for four requests."""
    graphs = {"decode_cudagraph_capture_request_sizes": [1, 4]}
    options |= {"speculative_config": dict(speculative_config), "compilation_config": graphs}
    return open_engine(target, disable_log_stats=False, **options)


@pytest.mark.parametrize(("method", "family"), CASES)
def test_the_output_equals_that_without_speculation(tmp_path, method, family):
    target, speculative_config = save_speculative_models(tmp_path, method, family)
    with open_speculative_engine(target, speculative_config) as llm:
        with use_fallback_steps(llm):
            prompts, completions = assert_greedy_speculation(llm, LENGTHS, 24)
            penalized = generate_tokens(llm, prompts, 24, *[PENALIZED] * len(prompts))
            assert_matches_transformers(llm, create_prompts(3, 9), new_tokens=12)
        assert get_report(llm)["steps"]["by_range"]["1-32"]["full"] > 0
        assert assert_greedy_speculation(llm, LENGTHS, 24) == (prompts, completions)
        assert get_report(llm)["steps"]["whole"] > 0
        assert_target_distribution(llm, 400)
    with open_engine(target, enforce_eager=True) as llm:
        for options, expected in (GREEDY, completions), (PENALIZED, penalized):
            assert generate_tokens(llm, prompts, 24, *[options] * len(prompts)) == expected


@pytest.mark.parametrize(
    ("method", "family", "rule"),
    [
        ("draft_model", None, "qk_norm_rope_kv_write"),
        ("eagle3", None, "rope_kv_write"),
        ("mtp", "deepseek_v3", "latent_rope_kv_write"),
    ],
)
def test_a_sampling_draft_is_fused_and_cached(tmp_path, method, family, rule):
    target, speculative_config = save_speculative_models(tmp_path, method, family)
    speculative_config["draft_sample_method"] = "probabilistic"
    if method == "draft_model":
        keep_one_kv_head(speculative_config["model"])
    with open_speculative_engine(target, speculative_config) as llm:
        cold = get_report(llm)
    _, draft = (entry for entry in cold["ranges"] if entry["start"] == 1)
    assert draft["matches"][rule] == 1
    with open_speculative_engine(target, speculative_config) as llm:
        warm = get_report(llm)
        assert_drafts_ignore_rejections(llm, 5e-3)
        with use_fallback_steps(llm):
            assert_drafts_ignore_rejections(llm, 5e-3)
            assert_target_distribution(llm, 400)
    assert get_build_counts(warm) == (0, 0)
    assert get_cache_invariants(warm) == get_cache_invariants(cold)


def test_the_default_kv_cache_holds_a_request_with_the_drafts_layers(tmp_path):
    target, speculative_config = save_speculative_models(tmp_path, "draft_model")
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": None, "max_num_seqs": 1}
    with open_speculative_engine(target, speculative_config, max_model_len=96, **options) as llm:
        prompt = create_prompts(80)
        assert len(generate_tokens(llm, prompt, 50, GREEDY)[0]) == 96 - 80

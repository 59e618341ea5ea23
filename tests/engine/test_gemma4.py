"""Gemma 4 on the CPU platform, through real vLLM, against Transformers."""

import pytest
import torch

from tests.support import decode_checks, gemma4, vision
from tests.support.engines import (
    assert_matches_transformers,
    assert_serves_after_reload,
    assert_serves_correctly,
    create_prompts,
    get_build_counts,
    get_report,
    open_engine,
)
from tests.support.models import LAYERS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/cuda covers CUDA")
TOLERANCE = 5e-3
# Long prompts take several steps, and three requests of 100 tokens exceed the cache.
OPTIONS = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 20, "max_model_len": 192}
OPTIONS |= {"block_size": 16}


class TestSharedKv:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        """Yield an engine for a model with shared KV layers and per-layer embeddings."""
        directory = gemma4.save_gemma4(tmp_path_factory.mktemp("gemma4"), gemma4.SHARED_KV)
        with open_engine(directory, **OPTIONS) as llm:
            yield llm

    def test_a_layer_takes_eight_launches(self, llm):
        entry = get_report(llm)["ranges"][0]
        expected = {"qk_norm_rope_kv_write": 2, "query_rope": 2, "per_layer_gate": LAYERS}
        assert entry["matches"].items() >= (expected | {"sandwich_linear": 2 * LAYERS - 1}).items()
        assert len(entry["layer"]["after"]) == 8

    def test_chunked_prefills_and_decodes_match_transformers(self, llm):
        assert_serves_correctly(llm)

    def test_decode_steps_are_full_steps(self, llm):
        decode_checks.assert_decodes_in_full_steps(llm, create_prompts(14, 3, 29), 8)

    def test_a_cached_prefix_is_reused(self, llm):
        decode_checks.assert_serves_cached_prefix(llm, 70, TOLERANCE)

    def test_preempted_requests_resume(self, llm):
        decode_checks.assert_resumes_after_preemption(
            llm, create_prompts(40, 45, 42), 55, TOLERANCE
        )

    def test_reloaded_weights_are_used(self, llm, tmp_path):
        assert_serves_after_reload(llm, gemma4.save_gemma4(tmp_path, gemma4.SHARED_KV, seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [gemma4.DENSE, gemma4.MOE], ids=["dense", "moe"])
def test_the_other_kinds_match_transformers_and_start_warm(shape, tmp_path):
    directory = gemma4.save_gemma4(tmp_path, shape, head_dim=256, global_head_dim=512)
    for is_warm in False, True:
        with open_engine(directory) as llm:
            assert_serves_correctly(llm)
            decode_checks.assert_decodes_in_full_steps(llm, create_prompts(14, 3, 29), 8)
            report = get_report(llm)
        assert {each["matches"]["qk_norm_rope_kv_write"] for each in report["ranges"]} == {LAYERS}
        assert (get_build_counts(report) == (0, 0)) == is_warm


@pytest.mark.slow
def test_images_longer_than_the_window_match_transformers(tmp_path):
    directory = gemma4.save_with_images(tmp_path)
    with open_engine(directory, max_num_batched_tokens=96, **vision.OPTIONS) as llm:
        assert get_report(llm)["ranges"][0]["matches"]["per_layer_gate"] == LAYERS
        vision.assert_serves_images(llm, TOLERANCE)
        vision.assert_resumes_images(llm, TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"enforce_eager": True}, {"kv_sharing_fast_prefill": True}],
    ids=["eager", "fast prefill"],
)
def test_other_deployments_match_transformers(options, tmp_path):
    with open_engine(gemma4.save_gemma4(tmp_path, gemma4.SHARED_KV), **OPTIONS | options) as llm:
        for lengths in [70], [3], [2, 1, 1]:
            assert_matches_transformers(llm, create_prompts(*lengths))

"""Models with MLA on the CPU platform, through real vLLM, against Transformers."""

import pytest
import torch

from tests.support import decode_checks, deepseek
from tests.support.engines import (
    assert_matches_transformers,
    assert_serves_after_reload,
    assert_serves_correctly,
    create_prompts,
    get_build_counts,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.models import LAYERS
from vllm_plugin.devices.cpu import native

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/cuda covers CUDA")
RULE, TOLERANCE = "latent_rope_kv_write", 5e-3
# Long prompts take several steps, and three requests of 100 tokens exceed the cache.
OPTIONS = {"max_num_batched_tokens": 48, "num_gpu_blocks_override": 17, "max_model_len": 192}
OPTIONS |= {"block_size": 16}
# Inductor would take seconds to compile the pointwise ops of a repeated MoE layer.
ONE_MOE_LAYER = {"first_k_dense_replace": LAYERS - 1}


def assert_every_layer_is_fused(llm):
    """Assert that MLA's rule matched once per layer in each compile range."""
    assert {entry["matches"][RULE] for entry in get_report(llm)["ranges"]} == {LAYERS}


class TestDeepseekV3:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        """Yield an engine for a small DeepSeek-V3."""
        directory = deepseek.save_deepseek(tmp_path_factory.mktemp("v3"), **ONE_MOE_LAYER)
        with open_engine(directory, **OPTIONS) as llm:
            yield llm

    def test_chunked_prefills_and_decodes_match_transformers(self, llm):
        assert_serves_correctly(llm)
        assert_every_layer_is_fused(llm)

    def test_decode_steps_are_full_steps(self, llm):
        decode_checks.assert_decodes_in_full_steps(llm, create_prompts(14, 3, 9), 8)

    def test_a_cached_prefix_is_reused(self, llm):
        decode_checks.assert_serves_cached_prefix(llm, 70, TOLERANCE)

    def test_preempted_requests_resume(self, llm):
        decode_checks.assert_resumes_after_preemption(
            llm, create_prompts(40, 45, 42), 55, TOLERANCE
        )

    def test_shared_experts_use_the_matmul_kernel(self, llm):
        mlp = get_worker(llm).get_model().model.layers[-1].mlp.shared_experts
        x, launches = torch.randn(2, mlp.gate_up_proj.input_size), []
        with native.observe_launches(lambda function, *_: launches.append(function.__name__)):
            output, _ = mlp.gate_up_proj(x)
        assert launches == ["splice_linear"]
        torch.testing.assert_close(output, x @ mlp.gate_up_proj.weight.T)

    def test_reloaded_weights_are_used(self, llm, tmp_path):
        assert_serves_after_reload(llm, deepseek.save_deepseek(tmp_path, seed=1, **ONE_MOE_LAYER))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v2", "glm4_moe_lite"])
def test_other_families_match_transformers_and_start_warm(family, tmp_path):
    directory = deepseek.save_deepseek(tmp_path, family)
    for is_warm in False, True:
        with open_engine(directory, **OPTIONS) as llm:
            assert_serves_correctly(llm)
            assert_every_layer_is_fused(llm)
            assert (get_build_counts(get_report(llm)) == (0, 0)) == is_warm


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"enforce_eager": True},
        {"additional_config": {"splice": {"disabled_rules": [RULE]}}},
        {"compilation_config": {"splitting_ops": ["vllm::unified_attention_with_output"]}},
        {"model_impl": "transformers"},
        {"tensor_parallel_size": 2},
    ],
    ids=["eager", "unfused", "splitting_ops", "transformers backend", "two ranks"],
)
def test_other_deployments_match_transformers(options, tmp_path):
    with open_engine(deepseek.save_deepseek(tmp_path), **OPTIONS | options) as llm:
        for lengths in [70], [3], [2, 1, 1]:
            assert_matches_transformers(llm, create_prompts(*lengths))

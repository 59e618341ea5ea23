"""The recurrent state in the NPU's full steps, in pages that it shares with keys and values."""

import pytest
from vllm.compilation.decorators import IGNORE_COMPILE_KEY

from tests.npu.costs import record_decode_steps
from tests.npu.serving import TOLERANCE, needs_fake_cann, open_npu_engine
from tests.support import recurrent_state as checks
from tests.support.engines import (
    GREEDY,
    assert_greedy_decoding,
    create_prompts,
    get_report,
    get_worker,
)
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.traffic import count_steps
from vllm_plugin.devices.npu.attention import BLOCK_SIZE

pytestmark = pytest.mark.slow
# A state has the bytes of 256 keys, so attention splits each block in two.
SHAPE = HYBRID_SHAPES["qwen3_5_text"] | {"linear_key_head_dim": 64, "linear_value_head_dim": 32}
SHAPE |= {"num_key_value_heads": 1, "max_position_embeddings": 1024}
OPTIONS = checks.OPTIONS | {"max_model_len": 640, "max_num_batched_tokens": 512, "max_num_seqs": 8}


class TestPrefixCaching:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        """Yield an engine whose states move at each block boundary."""
        with open_npu_engine(model("qwen3_5_text", **SHAPE), **OPTIONS) as llm:
            yield llm

    def test_keys_values_and_the_larger_state_are_contiguous(self, llm):
        layers = get_worker(llm).compilation_config.static_forward_context.values()
        caches = [layer.kv_cache for layer in layers]
        planes = [cache[1] if isinstance(cache, tuple) else cache[:, 0] for cache in caches]
        assert checks.get_block_size(llm) == 2 * BLOCK_SIZE
        assert [plane.is_contiguous() for plane in planes] == [True] * 4

    def test_every_decode_step_is_full_across_block_boundaries(self, llm):
        checks.assert_decodes_across_blocks(llm, TOLERANCE)

    def test_full_steps_sample_the_tokens_of_fallback_steps(self, llm):
        checks.assert_matches_fallback_steps(llm)

    def test_a_request_resumes_from_a_cached_state(self, llm):
        checks.assert_resumes_from_cached_states(llm, TOLERANCE)

    def test_a_preempted_request_recomputes_its_state(self, llm):
        checks.assert_survives_preemption(llm, TOLERANCE)

    def test_a_recapture_keeps_the_states_of_running_requests(self, llm):
        checks.assert_recapture_keeps_states(llm, TOLERANCE)

    @needs_fake_cann
    def test_a_state_copy_never_synchronizes(self, llm):
        steps = record_decode_steps(
            llm, create_prompts(2 * BLOCK_SIZE - 6, 4), GREEDY, step_count=6
        )
        assert [step.syncs + step.ai_cpu_launches for step in steps] == [[]] * 6


def test_without_prefix_caching_new_blocks_reach_the_kernel_block_table(model):
    directory = model("qwen3_5_text", **SHAPE)
    with open_npu_engine(directory, enable_prefix_caching=False, **OPTIONS) as llm:
        checks.assert_decodes_across_blocks(llm, TOLERANCE)


def test_an_uncompiled_model_takes_full_steps(model, monkeypatch):
    monkeypatch.setattr(f"vllm.model_executor.models.qwen3.Qwen3Model.{IGNORE_COMPILE_KEY}", True)
    with open_npu_engine(model("qwen3")) as llm, count_steps(llm) as counts:
        assert_greedy_decoding(llm, create_prompts(126, 1, 5), 6, TOLERANCE)
        assert get_report(llm)["traces"] == 0
    assert counts["whole"] == 5

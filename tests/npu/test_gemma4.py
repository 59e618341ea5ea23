"""Gemma 4 on the NPU platform, against Transformers."""

from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.npu.costs import record_decode_steps
from tests.npu.serving import (
    TOLERANCE,
    compute_workload_error,
    count_warnings,
    get_matches,
    needs_fake_cann,
    open_npu_engine,
)
from tests.support import decode_checks, gemma4, vision
from tests.support.engines import GREEDY, create_prompts, get_build_counts, get_report
from tests.support.models import LAYERS
from vllm_plugin.devices.npu import attention

# Those of the released models. The larger takes the operator's other layout.
HEAD_SIZES = {"head_dim": 256, "global_head_dim": 512}


@pytest.mark.slow
class TestSharedKv:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        """Yield an engine whose KV cache has seven blocks."""
        directory = tmp_path_factory.mktemp("gemma4")
        gemma4.save_gemma4(directory, gemma4.SHARED_KV, **HEAD_SIZES)
        with open_npu_engine(str(directory), num_gpu_blocks_override=8) as llm:
            yield llm

    def test_logprobs_match_transformers(self, llm):
        assert compute_workload_error(llm) < TOLERANCE
        (matches,) = get_matches(get_report(llm))
        assert (matches["qk_norm_rope_kv_write"], matches["query_rope"]) == (2, 2)

    def test_decode_steps_are_full_steps(self, llm):
        decode_checks.assert_decodes_in_full_steps(llm, create_prompts(125, 3), 8)

    def test_a_cached_prefix_is_reused(self, llm):
        decode_checks.assert_serves_cached_prefix(llm, 260, TOLERANCE)

    def test_preempted_requests_resume(self, llm):
        decode_checks.assert_resumes_after_preemption(
            llm, create_prompts(120, 125, 122), 12, TOLERANCE
        )


@pytest.mark.slow
@needs_fake_cann
def test_moe_matches_transformers_starts_warm_and_never_synchronizes(tmp_path, log):
    directory = gemma4.save_gemma4(tmp_path, gemma4.MOE, **HEAD_SIZES)
    for is_warm in False, True:
        # Without a given size, the worker measures the attention's workspace.
        with open_npu_engine(directory, kv_cache_memory_bytes=None) as llm:
            assert (get_build_counts(get_report(llm)) == (0, 0)) == is_warm
            assert get_matches(get_report(llm))[0]["qk_norm_rope_kv_write"] == LAYERS
            assert compute_workload_error(llm) < TOLERANCE
            steps = record_decode_steps(llm, create_prompts(125, 4), GREEDY, step_count=6)
            assert steps and not any(step.syncs + step.ai_cpu_launches for step in steps)
    assert count_warnings(log) == count_warnings(log, "Limiting the KV cache"), log.text


@pytest.mark.slow
def test_images_longer_than_the_window_match_transformers(tmp_path):
    with open_npu_engine(gemma4.save_with_images(tmp_path), **vision.OPTIONS) as llm:
        vision.assert_serves_images(llm, TOLERANCE)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(runs=st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 4097])), min_size=1))
def test_each_bsnd_call_has_one_query_length(runs):
    query_lengths = [length for length, count in runs[:4] for _ in range(count)]
    ends = list(accumulate(query_lengths))
    calls = attention.SeqLengths(ends, query_lengths).list_call_rows("BSND")
    assert [row for rows in calls for row in range(rows.start, rows.stop)] == [*range(len(ends))]
    for rows in calls:
        assert len(set(query_lengths[rows])) == 1
        assert rows.stop - rows.start <= attention.MAX_REQUESTS_PER_CALL

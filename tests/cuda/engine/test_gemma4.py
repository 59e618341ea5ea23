"""Gemma 4 with the CUDA worker and kernels, through real vLLM, against Transformers."""

import pytest

from tests.cuda.engine.test_models import (
    MAX_ERROR,
    SHAPE,
    count_launches,
    get_matches,
    get_max_error,
    start_engine,
)
from tests.cuda.engine.test_moe import cuda_worker  # noqa: F401 (a fixture)
from tests.kernels.cuda.operands import INTERPRETED
from tests.support import decode_checks, gemma4
from tests.support.engines import assert_greedy_decoding, create_prompts, get_report

pytestmark = [pytest.mark.slow] * INTERPRETED
# On a GPU, the heads are those of the released models.
GPU_HEADS = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8}
GPU_HEADS |= {"num_key_value_heads": 2}
OVERRIDES = SHAPE | {"sliding_window": 6} | ({} if INTERPRETED else GPU_HEADS)
TWO_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}


def assert_serves_in_full_steps(llm):
    """Check prefills, a padded batch and greedy decoding, and that nothing compiles."""
    # A prompt in two chunks, one of a single token, and a padded batch.
    assert get_max_error(llm, [[21], [1], [5, 1, 9]]) < MAX_ERROR
    assert_greedy_decoding(llm, create_prompts(7, 1, 3), 3, MAX_ERROR)
    report = get_report(llm)
    assert report["steps"]["whole"] and not report["built_after_ready"]


def test_shared_kv_layers_and_per_layer_embeddings_take_seven_launches(tmp_path, interpreted):
    layers = 4
    overrides = OVERRIDES | {"num_hidden_layers": layers}
    with start_engine(gemma4.save_gemma4(tmp_path, gemma4.SHARED_KV, **overrides)) as llm:
        expected = {"query_rope": 2, "rope_attention": layers, "per_layer_gate": layers}
        expected["sandwich_linear"] = 2 * layers - 1
        assert get_matches(llm)[0].items() >= expected.items()
        assert len(get_report(llm)["ranges"][0]["layer"]["after"]) == 7
        assert_serves_in_full_steps(llm)
        decode_checks.assert_serves_cached_prefix(llm, 34, MAX_ERROR)
        if interpreted:
            launches = count_launches(llm, interpreted, [2], 2)
            assert (launches["decode"], launches["sandwich"]) == (layers, 3 * layers - 1)


def test_experts_with_scales_run_in_the_plugins_kernels(tmp_path):
    # With every expert selected, no rounding changes the routing.
    overrides = OVERRIDES | TWO_LAYERS | {"num_experts": 3, "top_k_experts": 3}
    with start_engine(gemma4.save_gemma4(tmp_path, gemma4.MOE, **overrides)) as llm:
        assert get_matches(llm)[0].items() >= {"moe": 2, "rope_attention": 2}.items()
        assert_serves_in_full_steps(llm)

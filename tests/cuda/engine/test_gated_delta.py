"""Gated DeltaNet hybrids with the CUDA worker and kernels, against Transformers."""

import pytest

from tests.cuda.engine.test_models import (  # noqa: F401 (`cuda_worker` is a fixture)
    SHAPE,
    count_launches,
    cuda_worker,
    get_matches,
    get_max_error,
    start_engine,
)
from tests.kernels.cuda.operands import INTERPRETED
from tests.support import vision
from tests.support.engines import assert_greedy_decoding, create_prompts, get_report
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.image_hybrid import save_image_hybrid

# One layer of each kind. On a GPU, the heads are those of the released models.
LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 256}
HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# For log-probabilities in float16. A stale or misplaced state is off by tenths.
MAX_ERROR = 0.04


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=pytest.mark.slow if INTERPRETED else ())
        for family in ("qwen3_5_text", "qwen3_next")
    ],
)
def test_a_hybrid_is_fused_and_matches_transformers(model, interpreted, family):
    shape = SHAPE | HYBRID_SHAPES[family] | LAYERS | ({} if INTERPRETED else HEADS)
    with start_engine(model(family, **shape), max_model_len=64) as llm:
        matches = {"qk_norm_rope_kv_write": 1, "sigmoid_mul": 1}
        if not llm.model_config.is_moe:
            matches |= {"norm_linear": 2, "gated_linear": 2, "linear_add": 4}
        assert get_matches(llm)[0].items() >= matches.items()
        # A prompt in two chunks, one of a single token, and a padded batch.
        assert get_max_error(llm, [[21], [1], [5, 1, 9]]) < MAX_ERROR
        assert_greedy_decoding(llm, create_prompts(2, 1, 3), 3, MAX_ERROR)
        if interpreted:
            launches = count_launches(llm, interpreted, [2], 3)
            assert (launches["decode_delta"], launches["gate"]) == (1, 1)
        report = get_report(llm)
        assert report["steps"]["whole"] and not report["built_after_ready"]


@pytest.mark.slow
def test_images_and_text_match_transformers(tmp_path):
    # The helper's rotary sections are for heads of 64.
    shape = SHAPE | LAYERS | ({} if INTERPRETED else HEADS) | {"head_dim": 64}
    with start_engine(save_image_hybrid(tmp_path, **shape), **vision.OPTIONS) as llm:
        assert get_matches(llm)[0]["qk_norm_rope_kv_write"] == 1
        assert vision.compute_image_prompt_errors(llm, 3).max() < MAX_ERROR

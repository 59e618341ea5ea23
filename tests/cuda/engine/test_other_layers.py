"""OLMo 2, GPT-NeoX, Cohere and gpt-oss with the CUDA worker and kernels, against Transformers."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest

from tests.cuda.engine.test_models import (
    LAYERS,
    MAX_ERROR,
    SCALE,
    SHAPE,
    cuda_worker,  # noqa: F401 (a fixture)
    get_matches,
    get_max_error,
    start_engine,
)
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.engines import assert_greedy_decoding, create_prompts, get_report
from tests.support.gpt_oss import ALL_EXPERTS, assert_serves_gpt_oss, save_gpt_oss
from vllm_plugin.devices.mxfp4 import DequantizingMoEMethod

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "shape", "launch_count"),
    [("olmo2", {}, 7), ("gpt_neox", {"num_key_value_heads": 2 * SCALE}, 6), ("cohere", {}, 6)],
)
def test_dense_layers_are_fused_and_match_transformers(model, family, shape, launch_count):
    with start_engine(model(family, head_dim=48, **SHAPE | shape)) as llm:
        assert get_matches(llm)[0]["rope_attention"] == LAYERS
        assert get_max_error(llm) < MAX_ERROR
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 4, MAX_ERROR)
        report = get_report(llm)
    assert len(report["ranges"][0]["layer"]["after"]) == launch_count
    assert report["steps"]["whole"] > 0 and report["built_after_ready"] == {}


def test_gpt_oss_is_fused_around_vllms_mxfp4_experts(tmp_path):
    shape = SHAPE | ALL_EXPERTS | {"intermediate_size": 64 * SCALE, "hidden_size": 96 * SCALE + 64}
    quantized, reference = save_gpt_oss(tmp_path, **shape)
    # As vLLM's MXFP4 kernels do, make the MoE layer pad its input and slice its output.
    padded_sizes = shape["hidden_size"] + 32, shape["intermediate_size"]
    padding = patch.object(
        DequantizingMoEMethod, "maybe_roundup_sizes", lambda *_, **__: padded_sizes
    )
    with (
        padding if INTERPRETED else nullcontext(),
        start_engine(quantized, dtype="bfloat16") as llm,
    ):
        expected = dict.fromkeys(["rope_attention", "linear_add", "add_rms_norm"], LAYERS)
        assert get_matches(llm)[0].items() >= expected.items()
        assert_serves_gpt_oss(llm, reference, 10 * MAX_ERROR, prompt_length=35)

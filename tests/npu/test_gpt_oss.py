"""gpt-oss on the NPU platform, against Transformers in float32."""

import pytest

from tests.npu.serving import TOLERANCE, get_matches, open_npu_engine
from tests.support.engines import get_report
from tests.support.gpt_oss import ALL_EXPERTS, assert_serves_gpt_oss, save_gpt_oss


@pytest.mark.slow
@pytest.mark.parametrize("is_mxfp4", [True, False])
def test_gpt_oss_matches_transformers(tmp_path, is_mxfp4):
    quantized, reference = save_gpt_oss(tmp_path, num_hidden_layers=2, **ALL_EXPERTS)
    # vLLM serves MXFP4 only in bfloat16, which has three fewer mantissa bits.
    directory, dtype, scale = (quantized, "bfloat16", 8) if is_mxfp4 else (reference, "float16", 1)
    with open_npu_engine(directory, dtype=dtype) as llm:
        assert all(matches["rope_kv_write"] == 2 for matches in get_matches(get_report(llm)))
        assert_serves_gpt_oss(llm, reference, scale * TOLERANCE, prompt_length=300)

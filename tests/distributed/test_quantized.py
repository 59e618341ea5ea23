"""Quantised checkpoints on two tensor-parallel CPU ranks match their dequantised models."""

import pytest

from tests.engine.test_quantized_cpu import (
    FORMATS,
    HALF_ERROR,
    ORDERED_GPTQ,
    assert_matches_dequantized,
    open_small_engine,
)
from tests.support.engines import get_common_ranges
from tests.support.models import LAYERS
from tests.support.quantized_checkpoints import Awq, save_quantized

CASES = {name: FORMATS[name] for name in ("w4a16 order", "w4a16 channel", "w8a8 static asymmetric")}
CASES |= {
    "gptq order": (ORDERED_GPTQ, "bfloat16", HALF_ERROR),
    "awq": (Awq(32), "bfloat16", HALF_ERROR),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_tensor_parallel_ranks_match_the_dequantized_model(model, tmp_path, name):
    checkpoint_format, dtype, max_mean_error = CASES[name]
    source = model("llama", attention_bias=True)
    quantized, dequantized = save_quantized(source, tmp_path, checkpoint_format)
    with open_small_engine(quantized, dtype=dtype, tensor_parallel_size=2) as llm:
        assert_matches_dequantized(llm, dequantized, max_mean_error)
        (entry,) = get_common_ranges(llm)
    prefix = "w8a8" if name.startswith("w8a8") else "int4"
    assert entry["matches"][f"{prefix}_gated_linear"] == LAYERS

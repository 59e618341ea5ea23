"""Gated DeltaNet hybrids with their heads divided among ranks."""

import pytest

from tests.support.engines import assert_serves_correctly, open_engine
from tests.support.gated_delta import HYBRID_SHAPES


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_tensor_parallel_ranks_match_transformers(model, family):
    with open_engine(model(family, **HYBRID_SHAPES[family]), tensor_parallel_size=2) as llm:
        assert_serves_correctly(llm)

"""Graphs of FlashAttention 3, replayed for batches with other bounds than at their capture."""

import pytest

from tests.cuda.engine.test_steps import start_engine
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.engines import compute_logprob_errors, create_prompts

# With few heads, a GPU's result does not depend on the part of the plan that moves.
HEADS = {} if INTERPRETED else {"num_attention_heads": 32, "num_key_value_heads": 16}


@pytest.mark.parametrize("window", [6, pytest.param(None, marks=pytest.mark.slow)])
def test_short_queries_and_contexts_match_transformers(model, interpreted, window):
    settings = {"disabled_rules": ["rope_attention"], "whole_steps": False, "fused_sampler": False}
    shape = HEADS | {"sliding_window": window}
    with start_engine(model, interpreted, settings, "mistral", shape) as llm:
        # One token for each request; contexts inside the window; a context beyond it.
        for lengths in [1, 1, 1], [2, 3], [9, 1]:
            assert compute_logprob_errors(llm, create_prompts(*lengths), 2).max() < 0.02, lengths

"""`bench --measure agreement` passes rounding error and fails on wrong tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import REPOSITORY_ROOT
from vllm_plugin.cli.bench import agreement
from vllm_plugin.cli.bench.agreement import Completion

GPT2 = ["openai-community/gpt2", "--dtype=bfloat16", "--max-model-len=128", "--max-num-seqs=4"]
GPT2 += ["--max-num-batched-tokens=128", "--kv-cache-memory-bytes=64M", "--measure=agreement"]


def compute_logprobs(logits, token, dtype=torch.bfloat16):
    """Return a baseline's logprobs for one position at which the plugin chose `token`."""
    logprobs = torch.as_tensor(logits).to(dtype).float().log_softmax(-1)
    token_ids = [token, *logprobs.topk(agreement.NUM_LOGPROBS).indices.tolist()]
    return {token_id: logprobs[token_id].item() for token_id in token_ids}


def find_disagreements(tokens, logits, dtype=torch.bfloat16):
    """Compare the plugin's `tokens` with a baseline's zeros, given `logits` at every position."""
    logprobs = [compute_logprobs(logits, token, dtype) for token in tokens]
    baseline = Completion([7, 8], [0] * len(tokens), logprobs)
    return agreement.find_disagreements([Completion([7, 8], tokens)], [baseline])


@given(seed=st.integers(0, 1000), center=st.sampled_from([-400, -200, -100, -48, 0, 48, 100]))
def test_the_ulp_is_inferred_from_log_probabilities(seed, center):
    logits = center + 2 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    expected = {400: 2, 200: 1, 100: 0.5, 48: 0.25, 0: 0}[abs(center)]
    assert agreement.infer_logit_ulp(compute_logprobs(logits, 0).values()) == expected
    assert agreement.infer_logit_ulp(compute_logprobs(logits, 0, torch.float32).values()) == 0


@pytest.mark.parametrize(
    ("best_logit", "dtype", "token", "is_near_tie"),
    [
        (-100, torch.bfloat16, 2, True),
        (-100, torch.bfloat16, 3, False),
        (-100, torch.float32, 1, False),
        (10, torch.bfloat16, 1, False),
    ],
)
def test_tolerance_scales_with_logit_precision(best_logit, dtype, token, is_near_tie):
    (row,) = find_disagreements([0, token], best_logit - 0.47 * torch.arange(40), dtype)
    assert (row.position, row.token, row.baseline_token) == (1, token, 0)
    assert row.is_near_tie == is_near_tie


def test_a_near_tie_does_not_hide_a_wrong_token_after_it():
    logits = -0.11 * torch.arange(40)
    assert find_disagreements([0, 0], logits) == []
    assert agreement.count_outcomes(2, find_disagreements([0, 1, 0], logits)) == {
        "same": 1,
        "near_ties": 1,
        "different": 0,
    }
    rows = find_disagreements([0, 1, 30, 39], logits, torch.float32)
    expected = logits.log_softmax(-1)
    text = agreement.format_comparison("plain", agreement.count_outcomes(1, rows), rows)
    row = f"0 2 30 {expected[30]:.3f} 0 {expected[0]:.3f} 0.25 DIFFERENT"
    assert row in " ".join(text.split())
    assert "[7, 8]" in text and "position 2: [0, 1]" in text


@pytest.mark.slow
def test_gpt2_agrees_in_bfloat16(splice):
    result = splice("bench", *GPT2, "--prompt-tokens=32", "--json")
    assert result.status == 0, result.data or result.errors
    rows = [each for rows in result.data["disagreements"].values() for each in rows]
    assert max(each["tolerance"] for each in rows) > agreement.MIN_TOLERANCE


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the broken worker is CPU-only")
def test_broken_graph_fails_agreement_on_a_gpt2_server(splice, monkeypatch):
    """The baseline `plain` captures no graph, so the same worker is correct there."""
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    worker = "--worker-cls=tests.engine.cli.workers.BrokenGraphWorker"
    result = splice("bench", *GPT2, worker, "--interface=serve", "--json")
    assert result.status == 1, result.errors
    assert result.data["agreement"]["plain"]["different"] > 0
    for each in result.data["disagreements"]["plain"]:
        assert len(each["prompt"]) == 32 and len(each["previous_tokens"]) == each["position"]
        assert each["is_near_tie"] or each["logprob"] < each["peer_logprob"] - each["tolerance"]

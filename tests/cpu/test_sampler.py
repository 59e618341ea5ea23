"""The CPU's top-k and top-p filter against vLLM's torch implementation."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_plugin.worker.top_k_top_p import apply_top_k_top_p

VOCAB_SIZE = 200
row_filters = st.tuples(st.integers(1, VOCAB_SIZE), st.sampled_from([1e-6, 0.31, 0.87, 0.993, 1.0]))


@settings(max_examples=150)
@given(
    st.lists(row_filters, min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.integers(0, 999),
)
def test_top_k_top_p_matches_vllm(rows, use_k, use_p, has_ties, seed):
    torch.manual_seed(seed)
    logits = torch.randn(len(rows), VOCAB_SIZE) * 2
    logits = logits.round() if has_ties else logits
    logits[:, ::7] = -torch.inf
    top_k, top_p = (torch.tensor(column) for column in zip(*rows, strict=True))
    filters = top_k if use_k else None, top_p if use_p else None
    expected = apply_top_k_top_p_pytorch(logits.clone(), *filters)
    actual = apply_top_k_top_p(logits.clone(), *filters)
    # vLLM does not specify which of several tied tokens is kept.
    assert torch.equal(actual.sort().values, expected.sort().values)
    assert torch.equal(actual[actual.isfinite()], logits[actual.isfinite()])
    assert torch.equal(actual.argmax(-1), logits.argmax(-1))

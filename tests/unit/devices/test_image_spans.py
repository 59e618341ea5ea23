"""The spans of bidirectional image tokens, against vLLM's own mapping of ranges to tokens."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from vllm_plugin.devices.attention import list_image_spans

# A context length, a query length, and the bounds of disjoint ranges.
requests = st.tuples(
    st.integers(0, 20), st.integers(1, 20), st.sets(st.integers(0, 45), max_size=6)
)


@given(st.lists(requests, min_size=1, max_size=3))
def test_a_span_ends_each_tokens_keys_where_its_range_or_its_chunk_ends(requests):
    starts = torch.tensor([0, *accumulate(length for _, length, _ in requests)])
    seq_lens = torch.tensor([context + length for context, length, _ in requests])
    bounds = [sorted(each) for _, _, each in requests]
    ranges = {row: list(zip(x[::2], x[1::2], strict=False)) for row, x in enumerate(bounds)}
    token_ranges = np.full((starts[-1], 2), -1)
    fill_mm_prefix_query_ranges(token_ranges, ranges, starts, seq_lens)
    causal_ends = np.concatenate([np.arange(n) + context + 1 for context, n, _ in requests])
    limits = np.repeat(seq_lens.numpy(), starts.diff().numpy())
    expected = np.clip(token_ranges[:, 1] + 1, causal_ends, limits)

    batch = SimpleNamespace(
        mm_req_doc_ranges=ranges,
        max_query_len=int(starts.diff().max()),
        query_start_loc_cpu=starts,
        seq_lens_cpu_upper_bound=seq_lens,
    )
    actual = causal_ends.copy()
    for row, tokens, key_end in list_image_spans(batch):
        assert starts[row] <= tokens.start < tokens.stop <= starts[row + 1]
        actual[tokens] = key_end
    assert actual.tolist() == expected.tolist()

"""Penalties, token filters, grammars and thinking budgets against vLLM's Triton kernels."""

from tests.kernels.torch_kernels.harness import (
    MAX_REQUESTS,
    VOCAB_SIZE,
    compare_with_triton,
    make_choices,
    make_ints,
    make_logits,
    make_logits_rows,
    make_req_indices,
    use_torch_kernels,
)

# isort: split
import math
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.sample import bad_words, logit_bias, penalties, thinking_budget
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

NUM_ROWS = 7
NUM_WORDS = -(-VOCAB_SIZE // 32)

draft_counts = pytest.mark.parametrize("num_drafts", [0, 3])


def make_bitmask(num_rows):
    """Return random int32 words with one bit per token."""
    return make_ints(-(2**31), 2**31, num_rows, NUM_WORDS)


def make_rows(num_drafts):
    """Return the rows of `NUM_ROWS` requests with up to `num_drafts` draft tokens, and logits."""
    rows = make_logits_rows(make_choices(range(1, num_drafts + 2), NUM_ROWS))
    return rows, make_logits(len(rows.draft_indices))


@pytest.mark.parametrize("max_model_len", [30, 1300])
@compare_with_triton("_bincount_kernel", num_seeds=2)
def test_token_statistics_match_triton(max_model_len):
    prefill_lens = make_choices([max_model_len, max_model_len // 2, 9], dtype=torch.int32)
    prompt_lens = prefill_lens - make_choices([0, 8, 3], dtype=torch.int32)
    # Few distinct tokens, so that they repeat; 31 is a word's sign bit.
    token_pool = torch.cat([torch.tensor([0, 31, VOCAB_SIZE - 1]), make_ints(0, VOCAB_SIZE, 40)])
    histories = token_pool[make_ints(0, len(token_pool), MAX_REQUESTS, max_model_len)].int()
    prompt_bits, counts = make_bitmask(MAX_REQUESTS), make_ints(0, 3, MAX_REQUESTS, VOCAB_SIZE)
    penalties.bincount(
        make_req_indices(5),
        histories,
        prompt_lens,
        prefill_lens,
        prompt_bits,
        counts,
        max_model_len,
    )
    return prompt_bits, counts


@draft_counts
@compare_with_triton("_penalties_kernel", tolerance=1e-6)
def test_penalties_match_triton(num_drafts):
    rows, logits = make_rows(num_drafts)
    logits[:, ::7] = -math.inf
    penalties.apply_penalties(
        logits,
        rows.row_req_indices,
        make_ints(-1, 4, len(logits)),
        rows.draft_indices,
        torch.tensor([1.0, 1.3, 1.0, 1.0, 0.7, 2.0, 1.0, 1.1]),
        torch.tensor([0.0, 0.0, 0.4, 0.0, -0.5, 0.0, 0.0, 1.5]),
        torch.tensor([0.0, 0.0, 0.0, 0.9, 0.3, -1.0, 0.0, 0.0]),
        make_bitmask(MAX_REQUESTS),
        make_ints(-3, 4, MAX_REQUESTS, VOCAB_SIZE).clamp(min=0),
    )
    return (logits,)


def make_token_lists(width):
    """Return `width` distinct tokens per request, from a range so small that lists overlap."""
    return torch.stack([torch.randperm(20)[:width] for _ in range(MAX_REQUESTS)]).int()


@pytest.mark.parametrize("check_all_masked", [False, True])
@compare_with_triton("_bias_kernel", num_seeds=4)
def test_allowed_ids_bias_and_min_tokens_match_triton(check_all_masked):
    logits = make_logits(NUM_ROWS)
    stop_tokens = make_token_lists(4)
    # Some rows have nothing left but a stop token, as at the end of a grammar.
    req_indices = make_req_indices(NUM_ROWS)
    for row in range(0, NUM_ROWS, 2):
        logits[row] = -math.inf
        logits[row, stop_tokens[req_indices[row], 0]] = 1.5
    logit_bias.apply_logit_bias(
        logits,
        req_indices,
        make_choices([7, 7, 8, 9], NUM_ROWS),
        make_choices([0, 0, 3, 16], dtype=torch.int32),
        make_token_lists(16),
        make_choices([0, 5, 16], dtype=torch.int32),
        make_token_lists(16),
        torch.randn(MAX_REQUESTS, 16),
        torch.full((MAX_REQUESTS,), 10, dtype=torch.int32),
        make_choices([0, 2, 4, 1], dtype=torch.int32),
        make_choices([1, 1, 0], dtype=torch.int32),
        stop_tokens,
        check_all_masked,
    )
    return (logits,)


def test_listed_tokens_outside_the_vocabulary_are_ignored():
    logits = torch.zeros(1, 4)
    req_index, two = torch.tensor([0]), torch.tensor([2])
    with use_torch_kernels():
        logit_bias.apply_logit_bias(
            logits,
            req_index,
            pos=torch.tensor([0]),
            num_allowed_token_ids=torch.tensor([4]),
            allowed_token_ids=torch.tensor([[0, 1, 2, 99]]),
            num_logit_bias=two,
            logit_bias_token_ids=torch.tensor([[4, 1]]),
            logit_bias=torch.tensor([[5.0, 7.0]]),
            min_lens=two,
            num_stop_token_ids=two,
            restore_when_all_masked=torch.tensor([0]),
            stop_token_ids=torch.tensor([[-3, 2]]),
        )
    assert logits.tolist() == [[0, 7, -math.inf, -math.inf]]


@draft_counts
@compare_with_triton("_bad_words_kernel", num_seeds=5)
def test_bad_words_match_triton(num_drafts):
    max_words, max_word_len = 6, 4
    # The histories and the words' prefixes use only two token ids, so that they often match.
    words = make_ints(0, 2, MAX_REQUESTS, max_words * max_word_len)
    offsets = torch.nn.functional.pad(
        make_ints(1, max_word_len + 1, MAX_REQUESTS, max_words), (1, 0)
    )
    offsets = offsets.cumsum(1, dtype=torch.int32)
    words.scatter_(1, offsets[:, 1:].long() - 1, make_ints(0, VOCAB_SIZE, MAX_REQUESTS, max_words))
    num_words = make_choices([0, 3, max_words, max_words], dtype=torch.int32)
    offsets[torch.arange(max_words + 1) > num_words.unsqueeze(1)] = 1
    prompt_lens = make_ints(1, 6, MAX_REQUESTS)
    rows, logits = make_rows(num_drafts)
    bad_words.apply_bad_words(
        logits,
        rows.row_req_indices,
        words,
        offsets,
        num_words,
        make_ints(0, 2, MAX_REQUESTS, 12),
        prompt_lens,
        prompt_lens + make_choices([0, 1, 2, 7], dtype=torch.int32),
        make_ints(0, 2, len(logits)),
        rows.draft_indices,
        max_words,
    )
    return (logits,)


@draft_counts
@compare_with_triton("_apply_grammar_bitmask_kernel")
def test_grammar_bitmask_matches_triton(num_drafts):
    requests, (rows, logits) = [f"request {row}" for row in range(NUM_ROWS)], make_rows(num_drafts)
    batch = SimpleNamespace(req_ids=requests, cu_num_logits=rows.cu_num_logits)
    constrained = [requests[row] for row in torch.randperm(NUM_ROWS)[:5]]
    StructuredOutputsWorker(VOCAB_SIZE, mask_stride=1 + num_drafts).apply_grammar_bitmask(
        logits, batch, constrained, make_bitmask(len(constrained) * (1 + num_drafts)).numpy()
    )
    return (logits,)


@pytest.mark.parametrize(
    "markers",
    [([0], [1], [1]), ([0, 2], [1, 1, 2], [2, 2, 1, 1, 2]), ([2], [1], [2, 2, 2, 1])],
    ids=["short", "long", "overlapping"],
)
@draft_counts
@compare_with_triton(
    "_update_committed_marker_cache_kernel", "_thinking_budget_kernel", num_seeds=2
)
def test_thinking_budget_matches_triton_as_the_histories_change(markers, num_drafts):
    histories = make_ints(0, 3, MAX_REQUESTS, 24)
    histories[:, 0] = markers[0][0]
    budgets = make_choices([-1, 0, 1, 3], dtype=torch.int32)
    total_lens = make_ints(5, 14, MAX_REQUESTS)
    last_starts, last_ends, scanned = (
        torch.full((MAX_REQUESTS,), value, dtype=torch.int32) for value in (-1, -1, 0)
    )
    # A row of the state keeps the markers of its last request that had a budget.
    last_starts[budgets < 0] = 2
    snapshots = []
    for growth in (0, 0, 1, 1, 9, -15, -9):
        total_lens = (total_lens + growth).clamp(min=1)
        rows, logits = make_rows(num_drafts)
        thinking_budget.apply_thinking_budget(
            logits,
            rows.req_indices,
            rows.row_req_indices,
            budgets,
            histories,
            total_lens,
            make_ints(0, 3, len(logits)),
            rows.draft_indices,
            last_starts,
            last_ends,
            scanned,
            *(torch.tensor(marker, dtype=torch.int32) for marker in markers),
        )
        snapshots += [logits, torch.stack((last_starts, last_ends, scanned))]
    assert any(logits.max() == 1e9 for logits in snapshots[::2])
    return snapshots

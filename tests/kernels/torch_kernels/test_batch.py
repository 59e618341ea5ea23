"""The input batch's kernels against vLLM's Triton kernels."""

from tests.kernels.torch_kernels.harness import (
    MAX_REQUESTS,
    VOCAB_SIZE,
    compare_with_triton,
    make_choices,
    make_ints,
    make_offsets,
    make_req_indices,
)

# isort: split
import pytest
import torch
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.mm import rope

MAX_MODEL_LEN = 40
MAX_TOKENS = 64

batch_sizes = pytest.mark.parametrize("num_requests", [1, 6])
draft_counts = pytest.mark.parametrize("num_drafts", [0, 3])


def make_token_ids():
    """Return a random token history for every request."""
    return make_ints(0, VOCAB_SIZE, MAX_REQUESTS, MAX_MODEL_LEN)


@batch_sizes
@pytest.mark.parametrize("lookahead", [1, 3])
@compare_with_triton("_prepare_prefill_inputs_kernel")
def test_prefill_inputs_match_triton(num_requests, lookahead):
    req_indices = make_req_indices(num_requests)
    query_lens = make_ints(1, 9, num_requests)
    prefill_lens = make_choices([15, 22, MAX_MODEL_LEN], dtype=torch.int32)
    # Prompt tokens after this chunk. A negative number means that the request is decoding.
    remaining = make_choices([0, 1, 5, -1], num_requests, torch.int32)
    num_computed_tokens = prefill_lens.clone()
    num_computed_tokens[req_indices] -= (query_lens + remaining) * (remaining >= 0)
    input_ids = make_ints(0, VOCAB_SIZE, MAX_TOKENS)
    next_tokens = make_ints(0, VOCAB_SIZE, lookahead, MAX_REQUESTS)
    input_batch.prepare_prefill_inputs(
        input_ids,
        next_tokens,
        req_indices,
        make_offsets(query_lens, padding=2),
        make_token_ids(),
        prefill_lens,
        num_computed_tokens,
    )
    return input_ids, next_tokens


@pytest.mark.parametrize("query_lens", [[1], [1, 1, 1], [1, 7, 0, 3], [8] * MAX_REQUESTS])
@compare_with_triton("_prepare_pos_seq_lens_kernel")
def test_positions_and_seq_lens_match_triton(query_lens):
    positions = make_ints(0, 99, MAX_TOKENS, dtype=torch.int64)
    seq_lens = make_ints(1, 99, MAX_REQUESTS)
    input_batch.prepare_pos_seq_lens(
        make_req_indices(len(query_lens)),
        make_offsets(torch.tensor(query_lens), padding=2),
        make_ints(0, 30, MAX_REQUESTS),
        positions,
        seq_lens,
    )
    return positions, seq_lens


@batch_sizes
@draft_counts
@compare_with_triton("_combine_sampled_and_draft_tokens_kernel")
def test_sampled_and_draft_tokens_become_inputs(num_requests, num_drafts):
    input_ids, num_rows = (
        make_ints(0, VOCAB_SIZE, MAX_TOKENS),
        make_ints(1, num_drafts + 2, num_requests),
    )
    logits_indices = input_batch.combine_sampled_and_draft_tokens(
        input_ids,
        make_req_indices(num_requests),
        make_ints(0, VOCAB_SIZE, MAX_REQUESTS, 1, dtype=torch.int64),
        make_offsets(num_rows + make_ints(0, 4, num_requests), padding=2),
        make_ints(9, 13 + num_drafts, num_requests + 2),
        make_ints(9, 12, MAX_REQUESTS),
        make_ints(0, VOCAB_SIZE, MAX_REQUESTS, num_drafts, dtype=torch.int64),
        make_offsets(num_rows),
        int(num_rows.sum()),
    )
    return input_ids, logits_indices


@batch_sizes
@pytest.mark.parametrize("single_token", [True, False])
@compare_with_triton("_get_num_sampled_and_rejected_kernel")
def test_sampled_and_rejected_counts_match_triton(num_requests, single_token):
    return input_batch.get_num_sampled_and_rejected(
        make_ints(1, 3, num_requests),
        make_ints(9, 12, num_requests + 2),
        make_offsets(make_ints(2, 5, num_requests)),
        make_req_indices(num_requests),
        make_ints(9, 12, MAX_REQUESTS),
        single_token,
    )


@pytest.mark.parametrize("req_indices", [[3], [-1], [5, -1, 0, 7, -1, 2]])
@pytest.mark.parametrize("last_pipeline_stage", [True, False])
@draft_counts
@compare_with_triton("_post_update_kernel")
def test_post_update_matches_triton(req_indices, last_pipeline_stage, num_drafts):
    num_requests = len(req_indices)
    num_computed_tokens = make_ints(5, 30, MAX_REQUESTS)
    last_sampled = make_ints(0, VOCAB_SIZE, MAX_REQUESTS, 1, dtype=torch.int64)
    counts = make_ints(0, 3, MAX_REQUESTS, VOCAB_SIZE)
    all_token_ids = make_token_ids()
    width = 1 + num_drafts
    num_sampled = make_choices([width, 1, 0, min(2, width)], num_requests, torch.int32)
    # Few distinct tokens, so that a request samples one twice.
    sampled = make_ints(0, 3, num_requests, width, dtype=torch.int64) * 500
    sampled[torch.arange(width) >= num_sampled[:, None]] = -1
    drafts = make_ints(0, VOCAB_SIZE, MAX_REQUESTS, num_drafts, dtype=torch.int64)
    new_drafts = drafts[:num_requests] + 1 if num_drafts and not last_pipeline_stage else None
    total_lens = make_choices([4, 17, MAX_MODEL_LEN - width], dtype=torch.int32)
    # A prompt may fill its row while nothing is sampled for it.
    total_lens[
        [
            req_index
            for req_index, count in zip(req_indices, num_sampled, strict=True)
            if req_index > 0 and not count
        ]
    ] = MAX_MODEL_LEN
    input_batch.post_update(
        torch.tensor(req_indices),
        num_computed_tokens,
        last_sampled,
        counts if last_pipeline_stage else None,
        sampled,
        num_sampled,
        make_ints(0, 2, num_requests),
        make_offsets(make_ints(1, 5, num_requests), padding=2) if last_pipeline_stage else None,
        all_token_ids,
        total_lens,
        new_drafts,
        drafts,
    )
    return num_computed_tokens, last_sampled, counts, all_token_ids, total_lens, drafts


@batch_sizes
@compare_with_triton("_post_update_num_computed_tokens_kernel")
def test_computed_tokens_advance(num_requests):
    num_computed_tokens = make_ints(0, 30, MAX_REQUESTS)
    input_batch.post_update_num_computed_tokens(
        make_req_indices(num_requests),
        num_computed_tokens,
        make_offsets(make_ints(1, 9, num_requests), padding=2),
    )
    return (num_computed_tokens,)


@batch_sizes
@compare_with_triton("_expand_idx_mapping_kernel")
def test_req_indices_expand_to_logits(num_requests):
    cu_num_logits = make_offsets(make_ints(1, 5, num_requests))
    return input_batch.expand_idx_mapping(
        make_req_indices(num_requests), int(cu_num_logits[-1]), cu_num_logits, max_expand_len=4
    )


@batch_sizes
@compare_with_triton("_prepare_rope_positions_kernel")
def test_mrope_positions_match_triton(num_requests):
    req_indices, query_lens = make_req_indices(num_requests), make_ints(1, 9, num_requests)
    positions = torch.zeros(MAX_TOKENS, dtype=torch.int64)
    starts = make_choices([0, 11, 20, 25], num_requests)
    ranges = [torch.arange(first, first + n) for first, n in zip(starts, query_lens, strict=True)]
    positions[: query_lens.sum()] = torch.cat(ranges)
    result, stored = (
        make_ints(0, 99, 3, MAX_TOKENS + 1).long(),
        make_ints(0, 99, 3 * MAX_REQUESTS, MAX_MODEL_LEN),
    )
    rope._prepare_rope_positions_kernel[(num_requests,)](
        result,
        result.stride(0),
        stored,
        3 * MAX_MODEL_LEN,
        MAX_MODEL_LEN,
        make_ints(-9, 9, MAX_REQUESTS),
        req_indices,
        make_offsets(query_lens, padding=2),
        make_choices([20], dtype=torch.int32),
        positions,
        BLOCK_SIZE=4,
        NUM_DIMS=3,
    )
    return [result]

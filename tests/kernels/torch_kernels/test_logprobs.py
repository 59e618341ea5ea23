"""Log probabilities, ranks and NaN counts against vLLM's Triton kernels."""

from tests.kernels.torch_kernels.harness import (
    CPU,
    MAX_REQUESTS,
    VOCAB_SIZE,
    compare_with_triton,
    make_choices,
    make_ints,
    make_logits,
    make_offsets,
    make_req_indices,
    use_torch_kernels,
)

# isort: split
import math

import pytest
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import logprob, prompt_logprob

NUM_ROWS = 7


def compute_top_scores(logits, num_logprobs, **options):
    """Return the token ids, logprobs and ranks of `compute_topk_scores` for random samples."""
    sampled = make_ints(0, VOCAB_SIZE, NUM_ROWS, dtype=torch.int64)
    scores = logprob.compute_topk_scores(logits, num_logprobs, sampled, **options)
    return scores.logprob_token_ids, scores.logprobs, scores.selected_token_ranks


@pytest.mark.parametrize("num_logprobs", [0, 5, VOCAB_SIZE])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@compare_with_triton("_topk_log_softmax_kernel", "_ranks_kernel", num_seeds=1, tolerance=1e-5)
def test_logprobs_and_ranks_match_triton(num_logprobs, dtype):
    logits = make_logits(NUM_ROWS, dtype).round_()
    logits[:, 3] = -math.inf
    return compute_top_scores(logits, num_logprobs)


@pytest.mark.parametrize("num_logprobs", [0, 2, 200])
@compare_with_triton("_fill_logprob_token_ids_kernel", num_seeds=1, tolerance=1e-5)
def test_logprobs_of_requested_tokens_match_triton(num_logprobs):
    state = logprob.LogprobTokenIdsState(MAX_REQUESTS, CPU)
    state.token_ids.gpu.random_(0, VOCAB_SIZE)
    for req_index, count in enumerate(make_choices([0, 1, 5]).tolist()):
        tokens = make_ints(0, VOCAB_SIZE, count).tolist()
        state.add_request(req_index, SamplingParams(logprob_token_ids=tokens or None))
    state.apply_staged_writes()
    return compute_top_scores(
        make_logits(NUM_ROWS),
        num_logprobs,
        logprob_token_ids_state=state,
        expanded_idx_mapping=make_req_indices(NUM_ROWS),
        max_per_req_token_ids=5,
    )


@compare_with_triton("_prompt_logprobs_token_ids_kernel")
def test_prompt_targets_match_triton():
    offsets = make_offsets(make_ints(1, 9, 5), padding=2)
    targets = prompt_logprob.get_prompt_logprobs_token_ids(
        int(offsets[-1]),
        offsets,
        make_req_indices(5),
        make_ints(0, 20, MAX_REQUESTS),
        make_ints(0, VOCAB_SIZE, MAX_REQUESTS, 30),
    )
    return (targets,)


def test_a_prompt_that_fills_the_last_row_has_targets():
    req_indices, computed = torch.tensor([0]), torch.tensor([0], dtype=torch.int32)
    with use_torch_kernels():
        targets = prompt_logprob.get_prompt_logprobs_token_ids(
            3, make_offsets(torch.tensor([3])), req_indices, computed, torch.tensor([[5, 6, 7]])
        )
    assert targets[:2].tolist() == [6, 7]


@pytest.fixture
def provide_isnan(monkeypatch):
    """Define `isnan`, since Triton's interpreter has no libdevice."""
    monkeypatch.setattr("vllm.triton_utils.tldevice.isnan", lambda values: values != values)


@pytest.mark.usefixtures("provide_isnan")
@compare_with_triton("_num_nans_kernel")
def test_nan_counts_match_triton():
    logits = make_logits(NUM_ROWS)
    logits[torch.rand(logits.shape) < make_choices([0.0, 0.01, 1.0], NUM_ROWS).unsqueeze(1)] = (
        math.nan
    )
    logits[:, 0] = math.inf
    return (get_num_nans(logits),)

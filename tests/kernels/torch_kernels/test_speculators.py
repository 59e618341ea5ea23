"""The kernels of the n-gram, EAGLE, MTP and standalone speculators against vLLM's."""

from tests.kernels.torch_kernels.harness import (
    CPU,
    MAX_REQUESTS,
    VOCAB_SIZE,
    compare_with_triton,
    make_choices,
    make_ints,
    make_offsets,
    make_req_indices,
)

# isort: split
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator as standalone
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as target_dependent

MAX_MODEL_LEN = 40
MAX_TOKENS = 64
NUM_STEPS = 3

batch_sizes = pytest.mark.parametrize("num_requests", [1, 5, MAX_REQUESTS])


def make_buffers():
    """Return `InputBuffers` with stale values near `MAX_MODEL_LEN`, and its tensors."""
    buffers = InputBuffers(MAX_REQUESTS, MAX_TOKENS, CPU)
    tensors = [buffers.input_ids, buffers.positions, buffers.query_start_loc, buffers.seq_lens]
    for tensor in tensors:
        tensor.copy_(make_ints(MAX_MODEL_LEN - 4, MAX_MODEL_LEN + 1, len(tensor)))
    return buffers, tensors


def make_verified_batch(num_requests):
    """Return a padded batch of the target, and each request's number of rejected tokens."""
    query_lens = make_ints(1, 8, num_requests)
    seq_lens = make_choices([9, 20, MAX_MODEL_LEN - 1, MAX_MODEL_LEN], num_requests, torch.int32)
    ranges = [torch.arange(end - n, end) for end, n in zip(seq_lens, query_lens, strict=True)]
    positions = torch.cat([*ranges, torch.zeros(2, dtype=torch.int64)])
    query_start_loc = make_offsets(query_lens, padding=2)
    batch = SimpleNamespace(
        num_reqs=num_requests,
        num_tokens=int(query_lens.sum()),
        idx_mapping=make_req_indices(num_requests),
        input_ids=make_ints(0, VOCAB_SIZE, len(positions)),
        positions=positions,
        seq_lens=torch.nn.functional.pad(seq_lens, (0, 2)),
        query_start_loc=query_start_loc,
        query_start_loc_np=query_start_loc.numpy(),
    )
    return batch, make_ints(0, 99, num_requests) % query_lens


def make_last_sampled():
    """Return the last sampled token of every request."""
    return make_ints(0, VOCAB_SIZE, MAX_REQUESTS, 1, dtype=torch.int64)


@pytest.mark.parametrize(("min_length", "max_length"), [(1, 1), (1, 4), (2, 3), (5, 5)])
@pytest.mark.parametrize("max_model_len", [3, 90])
@compare_with_triton("_ngram_scan_kernel", "_ngram_finalize_kernel")
def test_ngram_drafts_match_triton(min_length, max_length, max_model_len):
    settings = SimpleNamespace(
        prompt_lookup_min=min_length, prompt_lookup_max=max_length, num_speculative_tokens=5
    )
    config = SimpleNamespace(
        speculative_config=settings,
        scheduler_config=SimpleNamespace(max_num_seqs=MAX_REQUESTS),
        model_config=SimpleNamespace(max_model_len=max_model_len),
    )
    lengths = make_choices([1, 2, 7, 30, 70, 90], dtype=torch.int32).clamp(max=max_model_len)
    # Three distinct tokens, so that n-grams of every length occur.
    histories = make_ints(0, 3, MAX_REQUESTS, max_model_len)
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=histories), total_len=SimpleNamespace(gpu=lengths)
    )
    batch = SimpleNamespace(num_reqs=7, idx_mapping=make_req_indices(7))
    num_sampled = make_choices([1, 3, 1, 2, 1, 1, 0], 7, torch.int32)
    drafts = NgramGPUSpeculator(config, CPU, states).propose(
        batch, *[None] * 4, num_sampled, None, make_last_sampled(), *[None] * 3
    )
    return [drafts]


@batch_sizes
@compare_with_triton("_prepare_prefill_inputs_kernel")
def test_an_eagle_prefill_matches_triton(num_requests):
    (buffers, tensors), (batch, num_rejected) = make_buffers(), make_verified_batch(num_requests)
    last_indices, step = make_ints(1, 9, MAX_REQUESTS, dtype=torch.int64), torch.tensor(2)
    target_dependent.prepare_prefill_inputs(
        last_indices,
        step,
        buffers,
        batch,
        make_ints(0, 3, num_requests),
        num_rejected,
        make_last_sampled(),
        make_ints(0, VOCAB_SIZE, 1, MAX_REQUESTS),
        MAX_REQUESTS,
    )
    return *tensors, last_indices, step


@batch_sizes
@compare_with_triton("_prepare_prefill_inputs_kernel")
def test_a_standalone_prefill_matches_triton(num_requests):
    (buffers, tensors), (batch, num_rejected) = make_buffers(), make_verified_batch(num_requests)
    input_ids = make_ints(0, VOCAB_SIZE, MAX_TOKENS + MAX_REQUESTS)
    outputs = input_ids, input_ids.long(), make_ints(1, 9, MAX_REQUESTS, dtype=torch.int64)
    standalone.prepare_prefill_inputs(
        buffers, batch, make_last_sampled(), num_rejected, *outputs, MAX_REQUESTS, MAX_MODEL_LEN
    )
    return *tensors, *outputs


@batch_sizes
@pytest.mark.parametrize("advances", [True, False])
@compare_with_triton("_prepare_decode_inputs_kernel", "_update_draft_inputs_kernel", num_seeds=2)
def test_eagle_decodes_match_triton(num_requests, advances):
    (buffers, tensors), (batch, num_rejected) = make_buffers(), make_verified_batch(num_requests)
    speculator = SimpleNamespace(
        draft_tokens=make_ints(0, VOCAB_SIZE, MAX_REQUESTS, NUM_STEPS, dtype=torch.int64),
        sample_src_positions=make_ints(0, 99, MAX_REQUESTS, dtype=torch.int64),
        input_buffers=buffers,
        max_model_len=MAX_MODEL_LEN,
        max_num_reqs=MAX_REQUESTS,
        advance_draft_positions=advances,
    )
    target_dependent.TargetDependentARSpeculator._prepare_decode_inputs(
        speculator, batch, num_rejected, num_requests, False, None
    )
    hidden_states = torch.randn(MAX_TOKENS, 6)
    tensors += [speculator.draft_tokens, speculator.sample_src_positions, hidden_states]
    snapshots = [tensor.clone() for tensor in tensors]
    for step in range(1, NUM_STEPS):
        target_dependent.update_draft_inputs(
            make_ints(0, VOCAB_SIZE, num_requests, dtype=torch.int64),
            torch.tensor(step),
            torch.randn(num_requests + 2, 6),
            speculator.draft_tokens,
            hidden_states,
            buffers,
            speculator.sample_src_positions,
            num_requests,
            torch.tensor(MAX_MODEL_LEN, dtype=torch.int32),
            NUM_STEPS,
            advances,
        )
        snapshots += [tensor.clone() for tensor in tensors]
    return snapshots

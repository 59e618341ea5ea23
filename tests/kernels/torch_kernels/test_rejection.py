"""Rejection sampling against vLLM's Triton kernels, and against the target's distribution."""

from tests.kernels.torch_kernels.harness import (
    MAX_REQUESTS,
    VOCAB_SIZE,
    compare_with_triton,
    make_choices,
    make_ints,
    make_logits,
    make_logits_rows,
    make_seeds,
    simulate_device,
    use_torch_kernels,
)

# isort: split
import math
from types import SimpleNamespace

import pytest
import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.gumbel import tl_rand32
from vllm.v1.worker.gpu.spec_decode import rejection_sampler, rejection_sampler_utils

from tests.support.speculation import assert_distribution
from vllm_plugin.worker.torch_kernels import philox, rejection

NUM_STEPS = 3


@pytest.fixture(autouse=True)
def interpret_log1p(monkeypatch):
    """Supply the one function of the GPU's math library that the kernels call."""
    library = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
    monkeypatch.setattr(rejection_sampler_utils, "tldevice", library)


def run_rejection(logits, cache, input_ids, rows, positions, temperatures, seeds, **options):
    """Call `rejection_sample`, and return its tokens, with -1 after the last, and their counts."""
    sampled, counts = rejection_sampler_utils.rejection_sample(
        logits,
        None if cache is None else SimpleNamespace(values=cache, row_mapping=None),
        input_ids,
        rows.cu_num_logits,
        positions,
        rows.req_indices,
        rows.row_req_indices,
        rows.draft_indices,
        temperatures,
        seeds,
        NUM_STEPS,
        **{"draft_temperature": temperatures} | options,
    )
    return mask_unsampled(sampled, counts), counts


def mask_unsampled(sampled, counts):
    """Return `sampled` with -1 after the first `counts` entries of each row."""
    return sampled.where(torch.arange(NUM_STEPS + 1) < counts[:, None], -1)


def make_verification(dtype=torch.float32):
    """Return logits rows, peaked logits, and inputs that are likely, unlikely or placeholders."""
    rows = make_logits_rows(make_choices([4, 4, 4, 3, 2, 1], 7))
    logits = make_logits(len(rows.draft_indices), dtype).mul_(2)
    logits[:, ::5] = -math.inf
    ranks = make_choices([0] * 7 + [1, 2], len(logits))
    input_ids = logits.topk(3).indices.gather(1, ranks[:, None]).view(-1).roll(1).int()
    input_ids[torch.randperm(len(logits))[:2]] = torch.tensor([-1, 5], dtype=torch.int32)
    return rows, logits, input_ids


@pytest.mark.parametrize("draft_vocab_size", [None, VOCAB_SIZE, VOCAB_SIZE - 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@compare_with_triton("rejection_sample", num_seeds=4)
def test_a_seed_accepts_and_samples_the_same_tokens(dtype, draft_vocab_size):
    rows, logits, input_ids = make_verification(dtype)
    temperatures, cache = make_choices([0.0, 1.0, 0.6]), None
    if draft_vocab_size:
        cache = torch.zeros(MAX_REQUESTS, NUM_STEPS + 1, VOCAB_SIZE, dtype=dtype)
        cache[rows.row_req_indices, rows.draft_indices] = logits + make_logits(len(logits), dtype)
        cache = cache[:, :NUM_STEPS, :draft_vocab_size]
    positions = make_ints(0, 100_000, len(logits), dtype=torch.int64)
    options = {"draft_temperature": temperatures * 0.9, "skip_masked_vocab_blocks": True}
    sampled, counts = run_rejection(
        logits, cache, input_ids, rows, positions, temperatures, make_seeds(), **options
    )
    assert len(counts.unique()) > 1
    return sampled, counts


@pytest.mark.parametrize("seed", range(3))
def test_greedy_verification_matches_triton(seed):
    torch.manual_seed(seed)
    rows, logits, input_ids = make_verification()
    positions, temperatures = torch.arange(len(logits)), torch.zeros(MAX_REQUESTS)
    expected = run_rejection(logits, None, input_ids, rows, positions, temperatures, make_seeds())
    with simulate_device():
        sampled, counts = rejection.verify_greedily(
            logits, input_ids, rows.cu_num_logits, rows.draft_indices, NUM_STEPS
        )
    torch.testing.assert_close((mask_unsampled(sampled, counts), counts), expected)


@triton.jit
def _store_uniform(out, seeds, positions):
    row = tl.program_id(0)
    tl.store(out + row, tl_rand32(tl.load(seeds + row), tl.load(positions + row), False))


def test_the_acceptance_draw_has_the_same_bits():
    torch.manual_seed(0)
    seeds, expected = make_seeds(), torch.empty(MAX_REQUESTS)
    seeds[:4] = torch.tensor([0, -1, -(2**63), 2**63 - 1])
    positions = torch.tensor([0, 1, 2, 1000, 2**20, 2**31 - 1, 2**31, 2**32 + 5])
    _store_uniform[(MAX_REQUESTS,)](expected, seeds, positions)
    assert torch.equal(philox.generate_uniform(seeds, positions), expected)


@pytest.mark.parametrize("req_indices", [[4, 0, 7, -1, -1], [-1, 2], [-1, -1]])
@compare_with_triton("_gumbel_sample_kernel", num_seeds=2)
def test_a_draft_samples_and_caches_its_logits(req_indices):
    cache = torch.randn(MAX_REQUESTS, NUM_STEPS, VOCAB_SIZE + 4)
    tokens = gumbel.gumbel_sample(
        make_logits(len(req_indices)).div_(10),
        torch.tensor(req_indices),
        make_choices([1.0, 0.7, 1.5, 0.0]),
        make_seeds(),
        make_ints(0, 100_000, len(req_indices), dtype=torch.int64),
        apply_temperature=True,
        is_drafting=True,
        logits_cache=cache,
        logits_cache_col=make_ints(0, NUM_STEPS, dtype=torch.int64),
    )
    return tokens, cache


@compare_with_triton("_gather_draft_sampled_kernel")
def test_verified_inputs_match_triton():
    rows = make_logits_rows(make_ints(1, 5, 6))
    return rejection_sampler.gather_draft_sampled(
        make_ints(0, VOCAB_SIZE, 40),
        make_ints(8, 14, 40, dtype=torch.int64),
        torch.randperm(40)[: len(rows.draft_indices)],
        rows.row_req_indices,
        rows.draft_indices,
        make_ints(8, 12, MAX_REQUESTS),
    )


@compare_with_triton("_flatten_sampled_kernel")
def test_flattened_tokens_match_triton():
    num_rows = make_ints(1, NUM_STEPS + 2, 6)
    row_tokens = torch.zeros(num_rows.sum(), dtype=torch.int64)
    sampled = make_ints(1, VOCAB_SIZE, 6, NUM_STEPS + 1, dtype=torch.int64)
    counts, bounds = make_ints(0, 99, 6) % num_rows + 1, make_logits_rows(num_rows).cu_num_logits
    rejection_sampler._flatten_sampled_kernel[(6,)](
        row_tokens, sampled, sampled.stride(0), counts, bounds, num_warps=1
    )
    return [row_tokens]


@pytest.mark.parametrize("is_probabilistic", [False, True])
def test_every_output_position_has_the_targets_distribution(is_probabilistic):
    torch.manual_seed(0)
    num_requests, vocab_size = 3000, 6
    target, draft = torch.randn(2, NUM_STEPS + 1, vocab_size)
    requests, temperatures = torch.arange(num_requests), torch.ones(num_requests)
    seeds = make_ints(-(2**63), 2**63 - 1, num_requests, dtype=torch.int64)
    cache = torch.zeros(num_requests, NUM_STEPS, vocab_size) if is_probabilistic else None
    input_ids = target.argmax(1).roll(1).repeat(num_requests, 1)
    positions = torch.arange(NUM_STEPS + 1).repeat(num_requests, 1)
    rows = make_logits_rows(torch.full((num_requests,), NUM_STEPS + 1), requests)
    with use_torch_kernels(on_device=True):
        for step in range(NUM_STEPS) if is_probabilistic else ():
            arguments = requests, temperatures, seeds, positions[:, step], True, True, cache
            logits = draft[step].repeat(num_requests, 1)
            input_ids[:, step + 1] = gumbel.gumbel_sample(logits, *arguments, torch.tensor(step))
        logits = target.repeat(num_requests, 1)
        sampled, counts = run_rejection(
            logits, cache, input_ids.view(-1), rows, positions.view(-1), temperatures, seeds
        )
    assert counts.unique().tolist() == [1, 2, 3, 4]
    for step, tokens in enumerate(sampled.T):
        assert_distribution(tokens[tokens >= 0], target[step].softmax(0))


def test_block_verification_is_rejected():
    rows, logits, input_ids = make_verification()
    arguments = torch.arange(len(logits)), torch.ones(MAX_REQUESTS), make_seeds()
    with use_torch_kernels(), pytest.raises(NotImplementedError, match="rejection_sample_method"):
        run_rejection(logits, None, input_ids, rows, *arguments, use_block_verification=True)

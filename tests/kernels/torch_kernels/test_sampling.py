"""Temperature, min-p and Gumbel-max sampling against vLLM's Triton kernels."""

from tests.kernels.torch_kernels.harness import (
    MAX_REQUESTS,
    VOCAB_SIZE,
    compare_with_triton,
    make_choices,
    make_ints,
    make_logits,
    make_req_indices,
    make_seeds,
    use_torch_kernels,
)

# isort: split
import math

import pytest
import torch
from vllm.triton_utils import tl, triton
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample import gumbel, min_p
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32

from vllm_plugin.worker.torch_kernels import gumbel_noise

GUMBEL_KERNELS = ("_gumbel_sample_kernel", "_gumbel_combine_kernel")


def sample_tokens(logits, req_indices, temperatures, apply_temperature=False, **options):
    """Call vLLM's `gumbel_sample` with random seeds and positions."""
    positions = make_ints(0, 100_000, len(req_indices), dtype=torch.int64)
    return gumbel.gumbel_sample(
        logits,
        req_indices,
        temperatures,
        make_seeds(),
        positions,
        apply_temperature,
        False,
        **options,
    )


@compare_with_triton("_temperature_kernel")
def test_temperature_matches_triton():
    logits = make_logits(7)
    gumbel.apply_temperature(logits, make_req_indices(7), make_choices([0.0, 1.0, 0.3, 1.7]))
    return (logits,)


@compare_with_triton("_min_p_kernel")
def test_min_p_matches_triton():
    logits = make_logits(7)
    logits[:, ::5] = -math.inf
    min_p.apply_min_p(logits, make_req_indices(7), make_choices([0.0, 0.001, 0.2, 1.0]))
    return (logits,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@compare_with_triton(*GUMBEL_KERNELS, num_seeds=1)
def test_greedy_takes_the_first_maximum(dtype):
    logits = make_logits(4, dtype)
    logits[1, [1050, 70, 900]] = 50
    logits[2, -1] = 50
    logits[3] = -math.inf
    return (sample_tokens(logits, make_req_indices(4), torch.zeros(MAX_REQUESTS)),)


@pytest.mark.parametrize("apply_temperature", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@compare_with_triton(*GUMBEL_KERNELS, num_seeds=2)
def test_a_seed_samples_the_same_tokens(apply_temperature, dtype):
    # Flat logits, so that the Gumbel noise determines the token.
    logits = make_logits(MAX_REQUESTS, dtype).div_(10)
    logits[:, ::3] = -math.inf
    req_indices = make_req_indices(MAX_REQUESTS)
    req_indices[2] = -1
    tokens = sample_tokens(
        logits, req_indices, make_choices([0.05, 1.0, 1.6, 0.0]), apply_temperature
    )
    return tokens, logits


@triton.jit
def _store_uniform_noise(out, seeds, positions, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    tokens = tl.arange(0, WIDTH)
    uniform = murmur3_uniform32(tl.load(seeds + row), tl.load(positions + row), tokens)
    tl.store(out + row * WIDTH + tokens, uniform)


def test_uniform_noise_has_the_same_bits():
    torch.manual_seed(0)
    width = 1 << 18
    seeds = make_seeds()
    seeds[:4] = torch.tensor([0, -1, -(2**63), 2**63 - 1])
    positions = torch.tensor([0, 1, 2, 1000, 2**20, 2**31 - 1, 2**31, 2**32 + 5])
    expected = torch.empty(MAX_REQUESTS, width)
    _store_uniform_noise[(MAX_REQUESTS,)](expected, seeds, positions, WIDTH=width)
    assert torch.equal(
        gumbel_noise.generate_uniform_noise(
            gumbel_noise.compute_hash_states(seeds, positions), width
        ),
        expected,
    )


def test_noise_is_finite_where_the_uniform_rounds_to_one():
    states = gumbel_noise.compute_hash_states(torch.tensor([172]), torch.tensor([0]))
    assert gumbel_noise.generate_uniform_noise(states, 1 << 17).max() == 1
    assert gumbel_noise.generate_gumbel_noise(states, 1 << 17).isfinite().all()


def test_fp64_noise_is_rejected():
    with use_torch_kernels(), pytest.raises(NotImplementedError, match="use_fp64_gumbel"):
        sample_tokens(make_logits(1), make_req_indices(1), torch.ones(MAX_REQUESTS), use_fp64=True)


def test_vllm_filters_top_k_and_top_p_without_a_kernel():
    logits = torch.full((2, VOCAB_SIZE), -20.0)
    logits[:, :4] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    kept = apply_top_k_top_p(logits, torch.tensor([3, VOCAB_SIZE]), torch.tensor([1.0, 0.6]))
    assert kept.isfinite().nonzero().tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1]]

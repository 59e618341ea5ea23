"""The sampler gives the tokens, logprobs and next step of vLLM's own kernels."""

from itertools import groupby
from random import Random

import pytest
import torch
from vllm.v1.worker.gpu.input_batch import post_update
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from tests.kernels.cuda.operands import DEVICE, create_random, poison_allocations
from tests.support.interleaving import interleave_programs
from tests.support.sampling import (
    DISTRIBUTIONS,
    LOGPROB_COLUMNS,
    Request,
    create_advance,
    create_inputs,
    create_logits,
    process_with_vllm,
    sample_with_vllm,
)
from tests.support.triton_interpreter import ACTIVE as INTERPRETED
from vllm_plugin.devices.cuda.kernels.sampler import lm_head
from vllm_plugin.devices.cuda.kernels.sampler.sample import MAX_VOCAB_SIZE, sample_tokens

# NumPy warns of the NaN and infinite values that the interpreter computes on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
GREEDY, TOP_K_TOP_P, TOP_P = Request(0.0), Request(0.7, 20, 0.8), Request(top_p=0.6)
# A GPU repeats the random tests with many more rows, so that programs of one row run concurrently.
REPEAT_COUNT = 1 if INTERPRETED else 40
# Two chunks, of which the last is partial. On a GPU each size and dtype takes seconds to compile.
VOCAB_SIZE = 4496
VARIANTS = [(VOCAB_SIZE, torch.bfloat16), (50, torch.float16), (8193, torch.float32)]


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def draw_request(random, vocab_size):
    """Return a request with any combination of features. Its token lists overlap."""

    def sample_ids(max_count):
        population = range(min(random.choice([100, 2000, vocab_size]), vocab_size))
        return tuple(random.sample(population, random.randint(1, min(max_count, len(population)))))

    request = Request(
        temperature=random.choice([0.0, 0.7, 0.7, 1.0, 1.0, 2.0]),
        top_k=random.choice([0, 0, 0, 1, 2, 20, 64, 65, 300, 3000]),
        top_p=random.choice([1.0, 1.0, 0.953, 0.807, 0.311, 0.011]),
        min_p=random.choice([0.0, 0.0, 0.0, 0.1, 0.97, 1.0]),
        seed=random.getrandbits(64) - 2**63,
        position=random.randrange(2**20),
    )
    if random.random() < 0.2:
        request = request._replace(allowed_tokens=sample_ids(1024))
    if random.random() < 0.3:
        request = request._replace(biases=[(i, random.uniform(-3, 6)) for i in sample_ids(1024)])
    if random.random() < 0.3:
        min_len = request.position + random.choice([1, 2])
        request = request._replace(stop_tokens=sample_ids(128), min_len=min_len)
    if random.random() < 0.3:
        request = request._replace(
            repetition_penalty=random.choice([1.0, 0.6, 1.3]),
            frequency_penalty=random.choice([0.0, -0.3, 0.7]),
            presence_penalty=random.choice([0.0, -0.9, 1.1]),
            prompt_tokens=sample_ids(100),
            output_tokens=sample_ids(100) + sample_ids(100),
        )
    return request


def create_batch(distribution, requests, vocab_size, dtype=torch.bfloat16, seed=0):
    """Return logits, as a view with larger values in its padding, and the other inputs."""
    values = create_logits(
        distribution, len(requests), vocab_size, torch.Generator().manual_seed(seed)
    )
    padded = torch.full((len(requests), vocab_size + 16), 99.0, dtype=dtype, device=DEVICE)
    return padded[:, :vocab_size].copy_(values), create_inputs(requests, vocab_size, DEVICE)


def vary_seeds(requests, count):
    return [r._replace(seed=r.seed ^ index) for r in requests for index in range(count)]


def assert_tokens_match_vllm(logits, inputs):
    """Assert that the sampler gives vLLM's tokens and keeps `logits`. Return the tokens."""
    original = logits.clone()
    with poison_allocations():
        tokens = sample_tokens(logits, *inputs)
    torch.testing.assert_close(logits, original, rtol=0, atol=0, equal_nan=True)
    # With NaN, vLLM's result depends on the order of its reductions.
    expected = sample_with_vllm(logits.where(~logits.isnan(), -torch.inf), inputs)
    assert tokens.tolist() == expected.tolist()
    return tokens


def assert_logprobs_match_vllm(logits, tokens, logprobs):
    expected = compute_topk_scores(logits.float(), LOGPROB_COLUMNS - 1, tokens)
    # vLLM leaves the order of equal logits to `torch.topk`. Ours is by token id.
    top_tokens = logits.sort(descending=True, stable=True).indices[:, : LOGPROB_COLUMNS - 1]
    assert logprobs.token_ids.tolist() == torch.cat([tokens[:, None], top_tokens], 1).tolist()
    torch.testing.assert_close(logprobs.scores, expected.logprobs, rtol=1e-5, atol=1e-5)
    assert logprobs.ranks.tolist() == expected.selected_token_ranks.tolist()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("seed", [0, *map(mark_slow, range(1, 12))])
def test_random_requests_give_the_tokens_of_vllm(distribution, seed):
    random = Random(f"{distribution}{seed}")
    vocab_size, dtype = VARIANTS[(seed + DISTRIBUTIONS.index(distribution)) % len(VARIANTS)]
    requests = [draw_request(random, vocab_size) for _ in range(5 * REPEAT_COUNT)]
    assert_tokens_match_vllm(*create_batch(distribution, requests, vocab_size, dtype, seed))


def create_cutoff_requests(row_logits, winner, request, filters):
    """Return, for each of `filters`, a request that just keeps `winner` and one that just does not.

    Tokens sampled at random would rarely reveal a cutoff that is wrong by one token.
    """
    logits, order = (row_logits.double() / request.temperature).sort(descending=True, stable=True)
    rank, weights = order.tolist().index(winner), (logits - logits[0]).exp()
    margin = weights[rank].item() / 2
    top_k = min(2 * rank + 2, len(weights) - 1)

    def get_top_p(sign, total):
        return ((weights[:rank].sum() + sign * margin) / total).item()

    changes = {
        "top_k": lambda sign: {"top_k": rank + (sign > 0)},
        "top_p": lambda sign: {"top_p": get_top_p(sign, weights.sum())},
        "both": lambda sign: {"top_k": top_k, "top_p": get_top_p(sign, weights[:top_k].sum())},
        "min_p": lambda sign: {"min_p": min(weights[rank].item() * (1 - sign * 1e-4), 1.0)},
    }
    return [request._replace(**changes[name](sign)) for name in filters for sign in (1, -1)]


@pytest.mark.parametrize(
    ("distribution", "vocab_size", "dtype", "filters"),
    [
        ("ties", *VARIANTS[1], ["top_k", "both"]),
        ("flat", *VARIANTS[0], ["top_k", "top_p", "both", "min_p"]),
        mark_slow("masked", *VARIANTS[0], ["top_k", "top_p", "both", "min_p"]),
        mark_slow("peaked", *VARIANTS[2], ["top_k", "top_p", "both", "min_p"]),
        mark_slow("ties", *VARIANTS[0], ["top_k", "top_p", "both"]),
        # A top-k from 65 to 1024, for which the search starts from a lower bound.
        mark_slow("flat", 496, torch.float32, ["top_k", "both"]),
        mark_slow("ties", 496, torch.float32, ["top_k", "both"]),
        mark_slow("flat", 262144, torch.bfloat16, ["top_p"]),
    ],
    ids=str,
)
def test_each_filter_ends_at_the_token_where_that_of_vllm_ends(
    distribution, vocab_size, dtype, filters
):
    # With this seed, no winner is its row's maximum, which every filter would keep.
    request = Request(temperature=1.5, seed=3)
    logits, inputs = create_batch(distribution, [request], vocab_size, dtype)
    winner = sample_with_vllm(logits, inputs).item()
    requests = create_cutoff_requests(logits[0], winner, request, filters)
    inputs = create_inputs(requests, vocab_size, DEVICE)
    tokens = assert_tokens_match_vllm(logits.expand(len(requests), -1), inputs)
    assert (tokens == winner).tolist() == [True, False] * len(filters)


@pytest.mark.parametrize(
    ("distribution", "vocab_size", "requests"),
    [
        ("flat", 262144, [TOP_K_TOP_P._replace(num_logprobs=5)]),
        mark_slow("flat", 262144, [GREEDY, Request(), TOP_P, Request(top_k=1000, top_p=0.9)]),
        # Above 262144, the selection has one more level.
        mark_slow("peaked", 262208, [GREEDY, TOP_P, Request(top_k=64)]),
        mark_slow("flat", 262208, [GREEDY, Request(top_k=64, num_logprobs=20)]),
    ],
)
def test_large_vocabularies_give_the_tokens_of_vllm(distribution, vocab_size, requests):
    logits, inputs = create_batch(distribution, vary_seeds(requests, REPEAT_COUNT), vocab_size)
    logits[:, -1] = logits.amax(1) + 0.01
    tokens = assert_tokens_match_vllm(logits, inputs)
    rows = inputs.parameters.num_logprobs[inputs.req_indices] >= 0
    if rows.any():
        logprobs = inputs.logprobs._make(tensor[rows] for tensor in inputs.logprobs)
        assert_logprobs_match_vllm(logits[rows], tokens[rows], logprobs)


@pytest.mark.parametrize("distribution", ["ties", mark_slow("masked"), mark_slow("peaked")])
def test_logprobs_are_those_of_the_unprocessed_logits_and_only_for_rows_that_ask(distribution):
    penalized = TOP_K_TOP_P._replace(biases=[(4400, 9.0)], presence_penalty=2.0, output_tokens=[0])
    requests = [r._replace(num_logprobs=n) for r, n in [(GREEDY, 0), (penalized, 5), (TOP_P, 20)]]
    logits, inputs = create_batch(distribution, [*requests, GREEDY], VOCAB_SIZE)
    unwritten = [tensor[-1].view(torch.int32).clone() for tensor in inputs.logprobs]
    tokens = assert_tokens_match_vllm(logits, inputs)
    logprobs = inputs.logprobs._make(tensor[:-1] for tensor in inputs.logprobs)
    assert_logprobs_match_vllm(logits[:-1], tokens[:-1], logprobs)
    assert all(map(torch.equal, (x[-1].view(torch.int32) for x in inputs.logprobs), unwritten))


@pytest.mark.parametrize(
    ("background", "outlier", "expected"),
    [
        (torch.nan, torch.nan, 0),
        mark_slow(-torch.inf, -torch.inf, 0),
        (0.0, torch.inf, 4100),
        mark_slow(-3e38, 1.0, 4100),
    ],
)
def test_rows_without_a_distribution_give_a_token_of_the_vocabulary(background, outlier, expected):
    requests = [GREEDY, Request(), TOP_K_TOP_P, Request(0.5, 100, 0.5, 0.1)]
    logits, inputs = create_batch("flat", requests, VOCAB_SIZE)
    logits.fill_(background)[:, 4100] = outlier
    assert sample_tokens(logits, *inputs).tolist() == [expected] * len(requests)


@pytest.mark.parametrize(
    ("request_", "count"),
    [
        (Request(top_p=0.8), 60),
        mark_slow(Request(top_p=0.9), 300),
        mark_slow(Request(0.7, 6, 0.95), 300),
        mark_slow(Request(2.0, min_p=0.3), 300),
        mark_slow(Request(1.5), 300),
    ],
)
def test_the_tokens_follow_the_filtered_distribution(request_, count):
    count *= REPEAT_COUNT
    logits = torch.full((1, 112), -torch.inf, device=DEVICE)
    logits[0, 5::14] = torch.tensor([0.0, -2.0, 1.5, -1.5, 0.5, -3.0, 1.0, -0.5])
    probabilities = process_with_vllm(logits, create_inputs([request_], 112, DEVICE))[0].softmax(0)
    requests = [request_._replace(seed=index % 10, position=index // 10) for index in range(count)]
    tokens = sample_tokens(logits.expand(count, -1), *create_inputs(requests, 112, DEVICE))
    observed, is_kept = tokens.bincount(minlength=112), probabilities > 0
    assert not observed[~is_kept].any()
    expected = count * probabilities[is_kept]
    chi_square = ((observed[is_kept] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc((is_kept.sum() - 1) / 2, chi_square / 2) > 0.001  # The p-value.


@pytest.mark.skipif(not INTERPRETED, reason="a GPU interleaves the programs of every test")
@pytest.mark.parametrize("resident_count", [6, mark_slow(2), mark_slow(3), mark_slow(8)])
def test_interleaved_programs_share_a_search_even_if_not_all_are_resident(resident_count):
    request = Request(top_p=0.1, seed=resident_count, num_logprobs=5, frequency_penalty=1.0)
    logits, inputs = create_batch("flat", [request, Request(top_k=100, top_p=0.5)], 3 * 4096)
    expected = sample_with_vllm(logits, inputs)
    with interleave_programs(Random(resident_count), resident_count) as scheduler:
        tokens = sample_tokens(logits, *inputs, create_advance(2, DEVICE))
    assert tokens.equal(expected)
    assert inputs.logprobs.ranks[0] == (logits[0] >= logits[0, tokens[0]]).sum()
    assert inputs.positions.tolist() == [request.position + 1] * 2
    assert len(list(groupby(scheduler.atomic_order))) > 12, "the programs did not interleave"


def test_the_advance_is_that_of_vllm_and_skips_padding_rows():
    penalized = TOP_P._replace(frequency_penalty=2.0, stop_tokens=[0, 1], min_len=9)
    requests = [GREEDY._replace(presence_penalty=9.0), penalized, TOP_K_TOP_P]
    logits, inputs = create_batch("peaked", requests, VOCAB_SIZE)
    _, expected_inputs = create_batch("peaked", requests, VOCAB_SIZE)
    logits[2], inputs.req_indices[2] = torch.nan, -1
    advance = create_advance(3, DEVICE)
    expected = advance._make(tensor.clone() for tensor in advance)
    counts, ones = expected_inputs.penalties.output_bin_counts, torch.ones_like(advance.seq_lens)
    for _ in range(2):
        tokens = sample_with_vllm(logits.nan_to_num(), expected_inputs)
        tokens[2] = 0
        assert sample_tokens(logits, *inputs, advance).equal(tokens)
        post_update(
            inputs.req_indices,
            expected.num_computed_tokens,
            expected.last_sampled_tokens,
            counts,
            sampled_tokens=tokens[:, None],
            num_sampled=ones,
            num_rejected=ones * 0,
            query_start_loc=torch.arange(4, dtype=torch.int32, device=DEVICE),
            all_token_ids=expected.all_token_ids,
            total_len=expected.total_len,
        )
        expected.input_ids[:2] = tokens[:2]
        expected.seq_lens[:2] += 1
        expected_inputs.positions[:2] += 1
        torch.testing.assert_close(advance, expected, rtol=0, atol=0)
        assert inputs.positions.equal(expected_inputs.positions)
        assert inputs.penalties.output_bin_counts.equal(counts)


@pytest.mark.parametrize("has_bias", [True, mark_slow(False)])
def test_the_maxima_of_the_lm_head_give_the_same_tokens_and_logprobs(has_bias):
    requests = [GREEDY, TOP_K_TOP_P._replace(biases=[(7, 2.0)]), TOP_P]
    inputs = create_inputs([r._replace(num_logprobs=5) for r in requests] + [GREEDY], 1000, DEVICE)
    hidden = create_random(torch.bfloat16, 4, 96)
    weight = create_random(torch.bfloat16, 1024, 96, scale=0.1)
    bias = create_random(torch.bfloat16, 1024) - 9 if has_bias else None
    with poison_allocations():
        logits, maxima = lm_head.compute_logits(hidden, weight, bias, 1000)
        tokens = sample_tokens(logits, *inputs, maxima=maxima)
    expected = hidden.float() @ weight.float().T + (bias if has_bias else 0)
    torch.testing.assert_close(logits.float(), expected[:, :1000], rtol=1e-2, atol=1e-2)
    assert tokens.equal(sample_with_vllm(logits, inputs))
    logprobs = inputs.logprobs._make(tensor[:3] for tensor in inputs.logprobs)
    assert_logprobs_match_vllm(logits[:3], tokens[:3], logprobs)


def test_stop_tokens_outside_the_vocabulary_are_ignored():
    request = GREEDY._replace(stop_tokens=[9, VOCAB_SIZE, 2**30, -1], min_len=99)
    logits, inputs = create_batch("flat", [request], VOCAB_SIZE)
    logits[0, 9], logits[0, 15] = 2.0, 1.0
    assert sample_tokens(logits, *inputs).item() == 15


def test_layouts_that_the_kernels_cannot_index_are_rejected():
    logits, inputs = create_batch("flat", [GREEDY] * 2, 64)
    logprobs = inputs.logprobs
    wide = logprobs._replace(token_ids=logprobs.token_ids.new_empty(2, 66))
    cases = [
        (f"vocab_size={MAX_VOCAB_SIZE + 1}", logits.new_empty(2, MAX_VOCAB_SIZE + 1), logprobs),
        ("strides", logits.T.contiguous().T, logprobs),
        ("output_bin_counts has 64", logits[:, :60], logprobs),
        ("66 columns", logits, wide),
        ("row strides", logits, logprobs._replace(ranks=logprobs.ranks.contiguous())),
    ]
    for message, bad_logits, bad_logprobs in cases:
        with pytest.raises(ValueError, match=message):
            sample_tokens(bad_logits, *inputs._replace(logprobs=bad_logprobs))
    with pytest.raises(ValueError, match="17 rows"):
        lm_head.compute_logits(logits.new_empty(17, 64), logits, None, 2)

"""Load a row's sampling parameters, and process its logits in registers as they specify."""

from typing import NamedTuple

import triton
import triton.language as tl
from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_ALLOWED_TOKEN_IDS, MAX_NUM_STOP_TOKEN_IDS

from vllm_plugin.devices.cuda.kernels.sampler.keys import NEGATIVE_INFINITY, replace_nan
from vllm_plugin.devices.cuda.kernels.sampler.records import Batch, LogitBias, Parameters, Penalties
from vllm_plugin.devices.cuda.kernels.sampler.workspace import (
    CHUNK_GROUPS,
    CHUNK_SIZE,
    GROUP_SIZE,
    MAX_BIASES,
    Workspace,
    count_chunks,
)

# The largest top-k that is selected through the group maxima.
MAX_SELECTED = tl.constexpr(64)
# The number of keys from which each level of that selection takes `MAX_SELECTED`.
LEVEL_SIZE = tl.constexpr(MAX_SELECTED.value * GROUP_SIZE.value)
_MAX_ALLOWED = tl.constexpr(MAX_NUM_ALLOWED_TOKEN_IDS)
_MAX_STOP_TOKENS = tl.constexpr(MAX_NUM_STOP_TOKEN_IDS)


class Tile(NamedTuple):
    """Token ids, as the sum of a column and a row. Each row of the sum lies within one group."""

    starts: tl.tensor
    lanes: tl.tensor


class Request(NamedTuple):
    """One row's parameters, as scalars. A padding row is greedy, with no other feature.

    Attributes:
        req_index: The request index, or -1 for a padding row.
        temperature: The divisor of the logits, which is 1 for a greedy request.
        top_k: The number of tokens to keep, which is 1 for a greedy request.
        uses_maxima: Whether `top_k` is at most `MAX_SELECTED`.
        uses_search: Whether the request has a filter, but does not use the maxima.
        bounds_search: Whether it does, and `top_k` is at most `LEVEL_SIZE`. The maxima then give
            the search a lower bound.
    """

    req_index: tl.tensor
    temperature: tl.tensor
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor
    seed: tl.tensor
    repetition_penalty: tl.tensor
    frequency_penalty: tl.tensor
    presence_penalty: tl.tensor
    has_bias: tl.tensor
    has_penalties: tl.tensor
    has_logprobs: tl.tensor
    uses_maxima: tl.tensor
    uses_search: tl.tensor
    bounds_search: tl.tensor


@triton.jit
def load_request(
    batch: Batch,
    parameters: Parameters,
    bias: LogitBias,
    penalties: Penalties,
    row: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> Request:
    """Return the parameters of `row`. This may precede `gdc_wait`."""
    index = tl.load(batch.req_indices + row).to(tl.int64)
    is_real = index >= 0
    temperature = tl.load(parameters.temperature + index, is_real, 0.0)
    top_k = tl.where(temperature == 0.0, 1, tl.load(parameters.top_k + index, is_real, 1))
    top_p = tl.load(parameters.top_p + index, is_real, 1.0)
    min_p = tl.load(parameters.min_p + index, is_real, 0.0)
    repetition = tl.load(penalties.repetition_penalty + index, is_real, 1.0)
    frequency = tl.load(penalties.frequency_penalty + index, is_real, 0.0)
    presence = tl.load(penalties.presence_penalty + index, is_real, 0.0)
    listed_count = (
        tl.load(bias.num_allowed_token_ids + index, is_real, 0)
        + tl.load(bias.num_logit_bias + index, is_real, 0)
        + tl.load(bias.num_stop_token_ids + index, is_real, 0)
    )
    return Request(
        index,
        tl.where(temperature == 0.0, 1.0, temperature),
        top_k,
        top_p,
        min_p,
        tl.load(parameters.seeds + index, is_real, 0),
        repetition,
        frequency,
        presence,
        listed_count > 0,
        (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0),
        tl.load(parameters.num_logprobs + index, is_real, -1) >= 0,
        top_k <= MAX_SELECTED,
        (top_k > MAX_SELECTED) & ((top_k < VOCAB_SIZE) | (top_p < 1.0) | (min_p > 0.0)),
        (top_k > MAX_SELECTED) & (top_k < VOCAB_SIZE) & (top_k <= LEVEL_SIZE),
    )


@triton.jit
def get_chunk_groups(chunk: tl.tensor) -> tl.tensor:
    """Return the indices of the groups in `chunk`."""
    return chunk * CHUNK_GROUPS + tl.arange(0, CHUNK_GROUPS)


@triton.jit
def get_chunk_tile(chunk: tl.tensor) -> Tile:
    """Return the tokens of `chunk`, in rows of one thread's 16-byte load of 16-bit logits."""
    starts = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE // 8) * 8
    return Tile(starts[:, None], tl.arange(0, 8)[None, :])


@triton.jit
def get_group_tile(groups: tl.tensor) -> Tile:
    """Return the tokens of `groups`, with a row for each group."""
    return Tile(groups[:, None] * GROUP_SIZE, tl.arange(0, GROUP_SIZE)[None, :])


@triton.jit
def get_tokens(tile: Tile) -> tl.tensor:
    """Return the token ids of `tile`."""
    return tile.starts + tile.lanes


@triton.jit
def load_logits(logits_row: tl.tensor, tile: Tile, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """Return the unprocessed logits of `tile` as float32, with -inf beyond the vocabulary."""
    pointers = logits_row + tile.starts + tile.lanes
    return tl.load(pointers, get_tokens(tile) < VOCAB_SIZE, NEGATIVE_INFINITY).to(tl.float32)


@triton.jit
def _load_listed_tokens(
    lists: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tuple:
    """Return row `index` of `lists`, and which of its first `count` tokens are this program's."""
    entries = tl.arange(0, WIDTH)
    tokens = tl.load(lists + index * WIDTH + entries, entries < count, -1)
    is_own = tokens // CHUNK_SIZE % tl.num_programs(1) == tl.program_id(1)
    # vLLM does not check the model's own stop tokens against the vocabulary.
    return tokens, is_own & (tokens >= 0) & (tokens < VOCAB_SIZE)


@triton.jit
def index_bias(
    bias: LogitBias,
    index: tl.tensor,
    position: tl.tensor,
    workspace: Workspace,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Convert the token lists of request `index` to `bias_words` and `bias_values`.

    The programs of a row take its chunks in turn. Each barrier orders the accesses of different
    threads to one word.
    """
    allowed_count = tl.load(bias.num_allowed_token_ids + index)
    bias_count = tl.load(bias.num_logit_bias + index)
    is_too_short = position + 1 < tl.load(bias.min_lens + index)
    stop_count = tl.where(is_too_short, tl.load(bias.num_stop_token_ids + index), 0)
    allowed, allowed_mask = _load_listed_tokens(
        bias.allowed_token_ids, index, allowed_count, _MAX_ALLOWED, VOCAB_SIZE
    )
    biased, bias_mask = _load_listed_tokens(
        bias.logit_bias_token_ids, index, bias_count, MAX_BIASES, VOCAB_SIZE
    )
    stops, stop_mask = _load_listed_tokens(
        bias.stop_token_ids, index, stop_count, _MAX_STOP_TOKENS, VOCAB_SIZE
    )
    entries = tl.arange(0, MAX_BIASES)
    values = tl.load(bias.logit_bias + index * MAX_BIASES + entries, bias_mask)
    words, banned = workspace.bias_words, tl.where(allowed_count > 0, 0xFFFF, 0)
    for chunk in range(tl.program_id(1), count_chunks(VOCAB_SIZE), tl.num_programs(1)):
        tl.store(words + get_chunk_groups(chunk), banned)
    tl.store(workspace.bias_values + get_tokens(get_group_tile(entries)), 0.0, bias_mask[:, None])
    tl.debug_barrier()
    # Of several entries in one group, any one may provide the group's row.
    tl.store(words + biased // GROUP_SIZE, banned | ((entries + 1) << 16), bias_mask)
    tl.debug_barrier()
    rows = (tl.load(words + biased // GROUP_SIZE, bias_mask, 0, cache_modifier=".cg") >> 16) - 1
    tl.store(workspace.bias_values + rows * GROUP_SIZE + biased % GROUP_SIZE, values, bias_mask)
    allowed_bits = 1 << (allowed & (GROUP_SIZE - 1))
    tl.atomic_and(words + allowed // GROUP_SIZE, ~allowed_bits, allowed_mask, "relaxed")
    tl.debug_barrier()
    tl.atomic_or(words + stops // GROUP_SIZE, 1 << (stops & (GROUP_SIZE - 1)), stop_mask, "relaxed")
    tl.debug_barrier()


@triton.jit
def adjust_logits(
    logits: tl.tensor,
    tile: Tile,
    request: Request,
    penalties: Penalties,
    workspace: Workspace,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the `logits` of `tile` after the request's bias and penalties."""
    starts, lanes = tile
    mask = starts < VOCAB_SIZE
    if request.has_bias:
        words = tl.load(workspace.bias_words + starts // GROUP_SIZE, mask, 0, cache_modifier=".cg")
        values = workspace.bias_values + ((words >> 16) - 1) * GROUP_SIZE + starts % GROUP_SIZE
        logits += tl.load(values + lanes, words >> 16 > 0, 0.0, cache_modifier=".cg")
        is_banned = (words >> starts % GROUP_SIZE) & (1 << lanes) != 0
        logits = tl.where(is_banned, NEGATIVE_INFINITY, logits)
    if request.has_penalties:
        counts_row = penalties.output_bin_counts + request.req_index * VOCAB_SIZE
        counts = tl.load(counts_row + starts + lanes, starts + lanes < VOCAB_SIZE, 0)
        prompt_row = penalties.prompt_bin_mask + request.req_index * ((VOCAB_SIZE + 31) // 32)
        prompt_bits = tl.load(prompt_row + starts // 32, mask, 0) >> starts % 32
        is_repeated = (prompt_bits & (1 << lanes) != 0) | (counts > 0)
        scale = tl.where(logits > 0, 1.0 / request.repetition_penalty, request.repetition_penalty)
        logits = tl.where(is_repeated, logits * scale, logits)
        # An explicit FMA rounds identically in every kernel that inlines this function.
        logits = tl.fma(counts.to(tl.float32), -request.frequency_penalty, logits)
        logits -= tl.where(counts > 0, request.presence_penalty, 0.0)
    return logits


@triton.jit
def apply_temperature(logits: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Return `logits / temperature`, with -inf in place of NaN."""
    return replace_nan(logits / temperature)


@triton.jit
def get_min_p_threshold(max_logit: tl.tensor, request: Request) -> tl.tensor:
    """Return the smallest processed logit that min-p keeps."""
    has_min_p = request.min_p > 0.0
    offset = tl.log(tl.where(has_min_p, tl.minimum(request.min_p, 1.0), 1.0))
    return tl.where(has_min_p, max_logit + offset, NEGATIVE_INFINITY)

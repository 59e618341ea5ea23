"""Sample under filters that may keep any number of tokens, without computing their cutoff.

The sampled token is the kept token with the largest noised logit, and the filters keep a prefix of
the tokens in key order. So the winner of the whole row is a candidate, and a round tests it by
counting and weighing the tokens above it. If it fails, the winner among those tokens is the next
candidate. Top-p takes at most `1 + ln(1 / top_p)` rounds on average.

A weight is `exp(offset)`, and an offset is a processed logit minus the row's maximum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.launch import is_last_to_finish
from vllm_plugin.devices.cuda.kernels.sampler.keys import (
    MAX_INDEX,
    MIN_KEY,
    NEGATIVE_INFINITY,
    get_index,
    get_value,
    make_key,
)
from vllm_plugin.devices.cuda.kernels.sampler.noise import find_winner
from vllm_plugin.devices.cuda.kernels.sampler.records import Penalties
from vllm_plugin.devices.cuda.kernels.sampler.request import (
    Request,
    adjust_logits,
    apply_temperature,
    get_chunk_tile,
    get_min_p_threshold,
    get_tokens,
    load_logits,
)
from vllm_plugin.devices.cuda.kernels.sampler.workspace import (
    CHUNK_SIZE,
    MAX_CHUNKS,
    Workspace,
    count_chunks,
)

# The increments of `Workspace.progress` for a completed round and for a completed search.
_ROUND = tl.constexpr(2**32)
_FINISHED = tl.constexpr(2**62)
# The weights below this offset sum to less than float32's precision.
_MIN_OFFSET = tl.constexpr(-32.0)


class Bounds(NamedTuple):
    """What is known of the weight of the top k tokens, of which top-p keeps a fraction.

    Each round also sums the tokens above `pivot`, which bisects the range of the k-th offset. That
    continues only until the bounds decide the candidate.

    Attributes:
        max_logit: The row's largest processed logit.
        min_offset: A lower bound of the k-th token's offset. `max_offset` is an upper bound.
        min_total: A lower bound of the top k tokens' weight. `max_total` is an upper bound.
    """

    max_logit: tl.tensor
    pivot: tl.tensor
    min_offset: tl.tensor
    max_offset: tl.tensor
    min_total: tl.tensor
    max_total: tl.tensor


@triton.jit
def _load_bounds(pointer: tl.tensor) -> Bounds:
    return Bounds(
        tl.load(pointer, volatile=True),
        tl.load(pointer + 1, volatile=True),
        tl.load(pointer + 2, volatile=True),
        tl.load(pointer + 3, volatile=True),
        tl.load(pointer + 4, volatile=True),
        tl.load(pointer + 5, volatile=True),
    )


@triton.jit
def _store_bounds(pointer: tl.tensor, bounds: Bounds) -> None:
    for field in tl.static_range(len(bounds)):
        tl.store(pointer + field, bounds[field])


@triton.jit
def _narrow_bounds(
    bounds: Bounds, top_k: tl.tensor, offset: tl.tensor, count: tl.tensor, excess: tl.tensor
) -> Bounds:
    """Return `bounds` narrowed by a division of the row at `offset`.

    Args:
        count: The number of tokens above the division.
        excess: The sum of their weights minus `exp(offset)` for each.
    """
    weight = excess + count * tl.exp(offset)
    covers_top_k = count >= top_k
    min_total = tl.where(
        covers_top_k,
        weight * (top_k / tl.maximum(count, top_k)),
        weight + (top_k - count) * tl.exp(bounds.min_offset),
    )
    return Bounds(
        bounds.max_logit,
        bounds.pivot,
        tl.where(covers_top_k, tl.maximum(bounds.min_offset, offset), bounds.min_offset),
        tl.where(covers_top_k, bounds.max_offset, tl.minimum(bounds.max_offset, offset)),
        tl.maximum(bounds.min_total, min_total),
        tl.minimum(bounds.max_total, excess + top_k * tl.exp(offset)),
    )


@triton.jit
def _load_by_chunk(
    pointer: tl.tensor, default: tl.constexpr, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    chunks = tl.arange(0, MAX_CHUNKS)
    return tl.load(pointer + chunks, chunks < count_chunks(VOCAB_SIZE), default, volatile=True)


@triton.jit
def _propose_candidate(
    request: Request,
    workspace: Workspace,
    sampled: tl.tensor,
    min_key: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tuple:
    """Store the best of the chunks' winners as the candidate, and its token at `sampled`.

    If the winner is below `min_key` or min-p's threshold, that bound is the candidate instead. Its
    index is `MAX_INDEX`, and the next round rejects everything below it at once.

    Returns:
        Whether the token is known to be kept, and the row's largest processed logit.
    """
    scores = _load_by_chunk(workspace.winner_scores, MIN_KEY, VOCAB_SIZE)
    winners = _load_by_chunk(workspace.winner_keys, MIN_KEY, VOCAB_SIZE)
    best_key = tl.max(_load_by_chunk(workspace.best_keys, MIN_KEY, VOCAB_SIZE))
    winner = tl.max(tl.where(scores == tl.max(scores), winners, MIN_KEY))
    threshold = get_min_p_threshold(get_value(best_key), request)
    min_key = tl.maximum(min_key, make_key(threshold, tl.full((), MAX_INDEX, tl.int32)))
    tl.store(workspace.candidate, tl.maximum(winner, min_key))
    tl.store(sampled, get_index(winner))
    needs_round = (winner < min_key) | (request.top_k < VOCAB_SIZE) | (request.top_p < 1.0)
    return (winner == best_key) | ~needs_round, get_value(best_key)


@triton.jit
def start_search(
    request: Request,
    workspace: Workspace,
    sampled: tl.tensor,
    min_key: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Propose the first candidate. Without a filter, its token at `sampled` is the result.

    Args:
        min_key: A key that is below every kept token. Its index is `MAX_INDEX`.
    """
    is_kept, max_logit = _propose_candidate(request, workspace, sampled, min_key, VOCAB_SIZE)
    # No token is above a pivot of 0, so that one costs nothing.
    pivot = tl.where(request.top_k < VOCAB_SIZE, _MIN_OFFSET / 4, NEGATIVE_INFINITY)
    pivot = tl.where(request.top_p < 1.0, pivot, 0.0)
    zero, top_k = tl.zeros((), tl.float32), request.top_k.to(tl.float32)
    bounds = Bounds(max_logit, pivot, zero + NEGATIVE_INFINITY, zero, zero + 1.0, top_k)
    _store_bounds(workspace.bounds, bounds)
    tl.store(workspace.progress, is_kept.to(tl.int64) * _FINISHED)
    tl.store(workspace.completed_tasks, 0)


@triton.jit
def _store_sums(sums: tl.tensor, weights: tl.tensor, mask: tl.tensor, offset: tl.tensor) -> None:
    """Store the `count` and `excess` of `_narrow_bounds` for the `weights` in `mask`."""
    tl.store(sums, tl.sum(mask.to(tl.float32)))
    tl.store(sums + MAX_CHUNKS, tl.sum(tl.where(mask, weights - tl.exp(offset), 0.0)))


@triton.jit
def _test_chunk(
    logits_row: tl.tensor,
    chunk: tl.tensor,
    candidate: tl.tensor,
    bounds: Bounds,
    hash_state: tl.tensor,
    request: Request,
    penalties: Penalties,
    workspace: Workspace,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Store the chunk's sums above `candidate` and the pivot, and its winner above `candidate`."""
    best_key = tl.load(workspace.best_keys + chunk)
    winner = tl.load(workspace.winner_keys + chunk, volatile=True)
    sums = workspace.partial_sums + chunk
    if (best_key > candidate) | (get_value(best_key) - bounds.max_logit > bounds.pivot):
        # This equals `chunk`. From a loop variable, the compiler would derive one more for each of
        # a thread's tokens, and double the registers.
        tile = get_chunk_tile(get_index(best_key) // CHUNK_SIZE)
        logits = load_logits(logits_row, tile, VOCAB_SIZE)
        logits = adjust_logits(logits, tile, request, penalties, workspace, VOCAB_SIZE)
        logits = apply_temperature(logits, request.temperature)
        offsets, threshold = logits - bounds.max_logit, get_value(candidate)
        weights = tl.exp(offsets)
        passes_min_p = logits >= get_min_p_threshold(bounds.max_logit, request)
        is_above_pivot = passes_min_p & (offsets > bounds.pivot)
        _store_sums(sums + 2 * MAX_CHUNKS, weights, is_above_pivot, bounds.pivot)
        is_earlier = tile.lanes < get_index(candidate) - tile.starts
        is_above = (logits > threshold) | ((logits == threshold) & is_earlier)
        _store_sums(sums, weights, is_above, threshold - bounds.max_logit)
        if (best_key > candidate) & (winner <= candidate):
            score, new_winner = find_winner(logits, get_tokens(tile), is_above, hash_state)
            tl.store(workspace.winner_scores + chunk, score)
            tl.store(workspace.winner_keys + chunk, new_winner)
    else:
        tl.store(sums + tl.arange(0, 4) * MAX_CHUNKS, 0.0)
    if best_key <= candidate:
        tl.store(workspace.winner_scores + chunk, MIN_KEY)


@triton.jit
def _finish_round(
    candidate: tl.tensor,
    bounds: Bounds,
    request: Request,
    workspace: Workspace,
    sampled: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Prepare the next round from this round's sums. Return whether `sampled` holds the result."""
    counts = _load_by_chunk(workspace.partial_sums, 0.0, VOCAB_SIZE)
    excesses = _load_by_chunk(workspace.partial_sums + MAX_CHUNKS, 0.0, VOCAB_SIZE)
    pivot_counts = _load_by_chunk(workspace.partial_sums + 2 * MAX_CHUNKS, 0.0, VOCAB_SIZE)
    pivot_excesses = _load_by_chunk(workspace.partial_sums + 3 * MAX_CHUNKS, 0.0, VOCAB_SIZE)
    count, excess, top_k = tl.sum(counts), tl.sum(excesses), request.top_k.to(tl.float32)
    offset = get_value(candidate) - bounds.max_logit
    bounds = _narrow_bounds(bounds, top_k, offset, count, excess)
    pivot_count, pivot_excess = tl.sum(pivot_counts), tl.sum(pivot_excesses)
    bounds = _narrow_bounds(bounds, top_k, bounds.pivot, pivot_count, pivot_excess)
    midpoint = (tl.maximum(bounds.min_offset, _MIN_OFFSET) + bounds.max_offset) * 0.5
    # Bisection ends at float32's precision, where `max_total` is exact.
    can_bisect = (
        (bounds.max_offset - midpoint > 2e-7 * (1.0 - bounds.max_offset))
        & (request.top_k < VOCAB_SIZE)
        & (request.top_p < 1.0)
    )
    tl.store(workspace.bounds + 1, tl.where(can_bisect, midpoint, 0.0))
    for field in tl.static_range(2, len(bounds)):
        tl.store(workspace.bounds + field, bounds[field])

    weight = excess + count * tl.exp(offset)
    is_rejected = (
        (get_index(candidate) == MAX_INDEX)
        | (count >= top_k)
        | ((request.top_p < 1.0) & (weight >= request.top_p * bounds.max_total))
    )
    is_kept = ~can_bisect | (weight < request.top_p * bounds.min_total)
    if is_rejected:
        is_kept, _ = _propose_candidate(request, workspace, sampled, candidate, VOCAB_SIZE)
    return is_kept


@triton.jit
def _claim_task(progress: tl.tensor, task_count: tl.tensor) -> tl.tensor:
    """Return a task of the current round, or -1 once the search has finished.

    Tasks are claimed in order, so a program waits only for programs that are running. The grid
    therefore need not fit the GPU at once.
    """
    state = tl.atomic_add(progress, 1, sem="acquire")
    claimed = state.to(tl.int32)
    while (state >> 32) < claimed // task_count:
        state = tl.atomic_add(progress, 0, sem="acquire")
    return tl.where(state >= _FINISHED, -1, claimed % task_count)


@triton.jit
def run_search(
    logits_row: tl.tensor,
    hash_state: tl.tensor,
    request: Request,
    penalties: Penalties,
    workspace: Workspace,
    sampled: tl.tensor,
    task_count: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Run rounds together with the row's other programs until `sampled` holds the result.

    Each round has `task_count` tasks, and the program that completes the last one finishes it.
    """
    task = _claim_task(workspace.progress, task_count)
    while task >= 0:
        candidate = tl.load(workspace.candidate, volatile=True)
        bounds = _load_bounds(workspace.bounds)
        for chunk in range(task, count_chunks(VOCAB_SIZE), task_count):
            _test_chunk(
                logits_row,
                chunk,
                candidate,
                bounds,
                hash_state,
                request,
                penalties,
                workspace,
                VOCAB_SIZE,
            )
        if is_last_to_finish(workspace.completed_tasks, task_count):
            is_kept = _finish_round(candidate, bounds, request, workspace, sampled, VOCAB_SIZE)
            tl.debug_barrier()
            tl.atomic_add(workspace.progress, tl.where(is_kept, _FINISHED, _ROUND), sem="release")
        task = _claim_task(workspace.progress, task_count)

"""Kernels that build the inputs of a draft model's forward passes.

The first pass of a step, vLLM's draft prefill, covers the target's batch, including the positions
of rejected tokens. Each later pass, a draft decode, has one token for each request.
"""

import torch
from torch import Tensor

from .indexing import Segments, get_query_bounds
from .launch import Grid


def _store_padded(buffer: Tensor, values: Tensor) -> None:
    """Write `values` to the start of `buffer`, and 0 for the padding requests of a graph."""
    buffer.zero_()[: len(values)] = values


def _store_query_ends(query_start_loc: Tensor, ends: Tensor) -> None:
    """Write the requests' query bounds, and empty queries for the padding requests of a graph."""
    query_start_loc[:1].zero_()
    query_start_loc[1 : len(ends)] = ends[:-1]
    query_start_loc[len(ends) :] = ends[-1:]


def shift_prefill_inputs(
    last_token_indices: Tensor,
    draft_step: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    target_input_ids: Tensor,
    target_positions: Tensor,
    req_indices: Tensor,
    last_sampled_tokens: Tensor,
    next_prefill_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    target_query_start_loc: Tensor,
    target_seq_lens: Tensor,
    _max_num_requests: int,
    **_tiling: int,
) -> None:
    """Build the prefill of EAGLE or MTP, whose input at each position is the target's next token.

    The entries of rejected tokens keep their previous values.
    """
    starts, ends = get_query_bounds(target_query_start_loc, req_indices)
    last_indices = ends - num_rejected - 1
    tokens = Segments(starts, ends, len(target_input_ids))
    is_accepted, size = tokens.index <= tokens.repeat_values(last_indices), tokens.size
    input_ids[:size] = target_input_ids.roll(-1)[:size].where(is_accepted, input_ids[:size])
    positions[:size] = target_positions[:size].where(is_accepted, positions[:size])

    sampled = last_sampled_tokens.view(-1).index_select(0, req_indices).to(input_ids.dtype)
    next_tokens = sampled.where(
        num_sampled > 0, next_prefill_tokens[0].index_select(0, req_indices)
    )
    input_ids.index_copy_(0, last_indices.long(), next_tokens)
    draft_step.zero_()
    _store_padded(last_token_indices, last_indices)
    _store_padded(seq_lens, target_seq_lens[: len(ends)])
    _store_query_ends(query_start_loc, ends)


def expand_prefill_inputs(
    target_input_ids: Tensor,
    target_positions: Tensor,
    last_sampled_tokens: Tensor,
    req_indices: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    last_token_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    target_query_start_loc: Tensor,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    _max_num_requests: int,
    max_model_len: int,
    **_tiling: int,
) -> None:
    """Build the prefill of a standalone draft model, with one more token for each request.

    A request has its accepted tokens, its last sampled token, and a 0 for each rejected token.
    """
    target_starts, target_ends = get_query_bounds(target_query_start_loc, req_indices)
    rows = torch.arange(len(req_indices), dtype=target_ends.dtype, device=target_ends.device)
    starts, ends = target_starts + rows, target_ends + rows + 1
    last_indices = ends - num_rejected - 1
    tokens = Segments(starts, ends, len(target_input_ids) + len(rows))
    sources = tokens.arange_from(target_starts).clamp_(max=len(target_input_ids) - 1)
    is_accepted = tokens.index < tokens.repeat_values(last_indices)
    tokens.store_values(input_ids, target_input_ids.index_select(0, sources).mul_(is_accepted))
    sampled = last_sampled_tokens.view(-1).index_select(0, req_indices)
    input_ids.index_copy_(0, last_indices.long(), sampled)

    first_positions = target_positions.index_select(0, target_starts)
    tokens.store_values(
        positions, tokens.arange_from(first_positions).clamp_(max=max_model_len - 1)
    )
    _store_padded(last_token_indices, last_indices)
    _store_padded(seq_lens, (target_seq_lens[: len(rows)] + 1).clamp_(max=max_model_len))
    _store_query_ends(query_start_loc, ends)


def fill_decode_inputs(
    first_draft_tokens: Tensor,
    _first_draft_tokens_stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    noise_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    _max_num_requests: int,
    *,
    ADVANCE_DRAFT_POSITIONS: bool,
    **_tiling: int,
) -> None:
    """Build the first decode of EAGLE or MTP, which follows each request's last accepted token."""
    num_requests = len(first_draft_tokens)
    input_ids[:num_requests] = first_draft_tokens
    noise_positions[:num_requests].add_(1)
    lengths = target_seq_lens[:num_requests] - num_rejected[:num_requests]
    if ADVANCE_DRAFT_POSITIONS:
        positions[:num_requests].add_(1).clamp_(max=max_model_len - 1)
        lengths.add_(1).clamp_(max=max_model_len)
    _store_padded(seq_lens, lengths)
    rows = torch.arange(len(query_start_loc), device=query_start_loc.device)
    query_start_loc.copy_(rows.clamp_(max=num_requests))


def advance_decode_inputs(
    grid: Grid,
    all_draft_tokens: Tensor,
    _all_draft_tokens_stride: int,
    next_hidden_states: Tensor,
    _next_hidden_states_stride: int,
    input_ids: Tensor,
    positions: Tensor,
    noise_positions: Tensor,
    seq_lens: Tensor,
    draft_tokens: Tensor,
    draft_step: Tensor,
    hidden_states: Tensor,
    _hidden_states_stride: int,
    _hidden_size: int,
    max_model_len: Tensor,
    num_steps: int,
    *,
    ADVANCE_DRAFT_POSITIONS: bool,
    **_tiling: int,
) -> None:
    """Store the `draft_tokens` of `draft_step`. Unless it is the last, build the next decode."""
    (num_requests,) = grid
    column = draft_tokens[:num_requests].unsqueeze(1)
    all_draft_tokens[:num_requests].index_copy_(1, draft_step.view(1), column)
    updates = [
        (input_ids, draft_tokens[:num_requests].to(input_ids.dtype)),
        (next_hidden_states, hidden_states[:num_requests]),
        (noise_positions, noise_positions[:num_requests] + 1),
    ]
    if ADVANCE_DRAFT_POSITIONS:
        updates.append((positions, (positions[:num_requests] + 1).minimum(max_model_len - 1)))
        updates.append((seq_lens, (seq_lens[:num_requests] + 1).minimum(max_model_len)))
    has_next_step = draft_step < num_steps - 1
    for buffer, values in updates:
        buffer[:num_requests] = values.where(has_next_step, buffer[:num_requests])

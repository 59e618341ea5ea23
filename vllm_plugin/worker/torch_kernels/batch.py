"""Kernels that build a step's inputs and record its results in the per-request state."""

import torch
from torch import Tensor

from .indexing import Segments, assign_where, gather_tokens, get_query_bounds
from .launch import reject_feature


def fill_prefill_tokens(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    _next_prefill_stride: int,
    num_lookahead: int,
    req_indices: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
    **_tiling: int,
) -> None:
    """Copy each prefilling request's chunk to `input_ids`.

    The `num_lookahead` tokens after the chunk go to `next_prefill_tokens`.
    """
    starts, ends = get_query_bounds(query_start_loc, req_indices)
    computed = num_computed_tokens.index_select(0, req_indices)
    prefill_len = prefill_lens.index_select(0, req_indices)
    prefilling = computed < prefill_len

    tokens = Segments(starts, ends, input_ids.shape[0])
    token_reqs, in_prefill = tokens.repeat_values(req_indices), tokens.repeat_values(prefilling)
    chunks = gather_tokens(all_token_ids, token_reqs, tokens.arange_from(computed))
    tokens.store_values(input_ids, chunks.where(in_prefill, input_ids[: tokens.size]))

    steps = torch.arange(num_lookahead, device=req_indices.device).unsqueeze(1)
    positions = steps + computed + ends - starts
    lookahead = gather_tokens(all_token_ids, req_indices, positions).mul_(positions < prefill_len)
    previous = next_prefill_tokens[:, req_indices]
    next_prefill_tokens[:, req_indices] = lookahead.where(prefilling, previous)


def fill_positions_and_seq_lens(
    positions: Tensor,
    seq_lens: Tensor,
    req_indices: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    _max_num_requests: int,
    **_tiling: int,
) -> None:
    """Write each token's position and each request's sequence length after this step."""
    starts, ends = get_query_bounds(query_start_loc, req_indices)
    computed = num_computed_tokens.index_select(0, req_indices)
    # A full graph also reads the `seq_lens` of its padding requests.
    seq_lens.zero_()
    torch.add(computed, ends - starts, out=seq_lens[: req_indices.shape[0]])
    tokens = Segments(starts, ends, positions.shape[0])
    tokens.store_values(positions, tokens.arange_from(computed))


def fill_rope_positions(
    rope_positions: Tensor,
    _rope_positions_stride: int,
    prefill_positions: Tensor,
    _request_stride: int,
    _axis_stride: int,
    deltas: Tensor,
    req_indices: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    positions: Tensor,
    **_tiling: int,
) -> None:
    """Write the M-RoPE position of each token on each axis to `rope_positions`.

    A prompt token's is read from `prefill_positions`. A later token's is its 1-D position plus its
    request's entry of `deltas`.
    """
    tokens = Segments(*get_query_bounds(query_start_loc, req_indices), len(positions))
    first = positions.index_select(0, tokens.starts.clamp(max=len(positions) - 1))
    prefilling = tokens.repeat_values(first < prefill_lens.index_select(0, req_indices))
    token_reqs, positions_1d = tokens.repeat_values(req_indices), positions[: tokens.size]
    num_axes = len(rope_positions)
    shifted = positions_1d + deltas.index_select(0, token_reqs)
    for axis, row in enumerate(rope_positions):
        stored = gather_tokens(prefill_positions, token_reqs * num_axes + axis, positions_1d)
        tokens.store_values(row, stored.where(prefilling, shifted))


def insert_sampled_tokens(
    input_ids: Tensor,
    req_indices: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    draft_tokens: Tensor,
    _draft_tokens_stride: int,
    cu_num_logits: Tensor,
    logits_indices: Tensor,
    *,
    NUM_NEW_SAMPLED_TOKENS: int = 1,
    **_tiling: int,
) -> None:
    """Write each decoding request's last sampled token and its draft tokens to `input_ids`.

    `logits_indices` receives the indices of those tokens, or of the last token of a prefill.
    """
    reject_feature("Sampling no token in a step", used=NUM_NEW_SAMPLED_TOKENS != 1)
    num_requests = req_indices.shape[0]
    query_ends = query_start_loc[1 : num_requests + 1]
    lengths, prefill_len = seq_lens[:num_requests], prefill_lens.index_select(0, req_indices)
    tokens = last_sampled_tokens.view(-1).index_select(0, req_indices)
    if draft_tokens.shape[1] == 0:
        torch.sub(query_ends, 1, out=logits_indices)
        is_generated = lengths > prefill_len
    else:
        starts, ends = get_query_bounds(cu_num_logits, req_indices)
        rows, num_rows = Segments(starts, ends, len(logits_indices)), ends - starts
        logits_indices.copy_(rows.arange_from(query_ends - num_rows))
        draft_indices = rows.index - rows.repeat_values(starts)
        candidates = torch.cat((tokens.unsqueeze(1), draft_tokens.index_select(0, req_indices)), 1)
        tokens = candidates[rows.segment_ids, draft_indices]
        # The first row is a prompt token if drafts pad the last token of a prefill.
        is_generated = rows.repeat_values(lengths - num_rows >= prefill_len)
        is_generated |= rows.repeat_values(lengths > prefill_len) & (draft_indices > 0)
    prompt_tokens = input_ids.index_select(0, logits_indices)
    tokens = tokens.to(input_ids.dtype).where(is_generated, prompt_tokens)
    input_ids.index_copy_(0, logits_indices, tokens)


def count_sampled_and_rejected(
    num_sampled: Tensor,
    num_rejected: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    req_indices: Tensor,
    prefill_lens: Tensor,
    *,
    IS_SINGLE_TOKEN: bool,
) -> None:
    """Write `num_sampled` and `num_rejected`. Both are 0 until a request's prefill ends."""
    prefilled = seq_lens[: req_indices.shape[0]] >= prefill_lens.index_select(0, req_indices)
    if IS_SINGLE_TOKEN:
        num_sampled.copy_(prefilled)
    else:
        num_sampled.mul_(prefilled)
    starts, ends = get_query_bounds(cu_num_logits, req_indices)
    torch.sub(ends, starts, out=num_rejected).sub_(num_sampled).mul_(prefilled)


def record_sampled_tokens(
    req_indices: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_token_counts: Tensor | None,
    output_token_counts_stride: int,
    sampled_tokens: Tensor,
    _sampled_tokens_stride: int,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    all_token_ids_stride: int,
    total_lens: Tensor,
    draft_tokens: Tensor | None,
    request_draft_tokens: Tensor,
    _num_draft_tokens: int,
    **_tiling: int,
) -> None:
    """Append each request's sampled tokens to its state, and store its `draft_tokens`, if any.

    A negative request index is skipped.
    """
    is_valid = req_indices >= 0
    req_indices = req_indices.clamp(min=0).long()
    if draft_tokens is not None:
        assign_where(request_draft_tokens, req_indices, draft_tokens, is_valid.unsqueeze(1))
    num_appended = num_sampled * is_valid
    columns, max_length = total_lens.index_select(0, req_indices), all_token_ids.shape[1]
    # Where nothing was sampled the token is arbitrary, and must not be used as an index.
    if (width := sampled_tokens.shape[1]) == 1:
        tokens = last_tokens = sampled_tokens[:, 0] * num_appended
        token_reqs, has_tokens = req_indices, num_appended
        is_new = is_stored = num_appended
    else:
        steps, counts = torch.arange(width, device=columns.device), num_appended.unsqueeze(1)
        last_tokens = sampled_tokens.gather(1, (counts - 1).clamp_(min=0).long()).view(-1)
        token_reqs, has_tokens = (
            req_indices.unsqueeze(1).repeat(1, width).view(-1),
            num_appended > 0,
        )
        columns, is_new = (columns.unsqueeze(1) + steps).view(-1), (steps < counts).view(-1).int()
        tokens, is_stored = sampled_tokens.flatten() * is_new, is_new * (columns < max_length)

    assign_where(last_sampled_tokens.view(-1), req_indices, last_tokens, has_tokens)
    offsets = torch.add(columns.clamp_(max=max_length - 1), token_reqs, alpha=all_token_ids_stride)
    assign_where(all_token_ids.view(-1), offsets, tokens, is_stored)
    total_lens.index_add_(0, req_indices, num_appended)
    if output_token_counts is not None:
        offsets = torch.add(tokens, token_reqs, alpha=output_token_counts_stride)
        output_token_counts.view(-1).index_add_(0, offsets, is_new)

    num_accepted = -num_rejected
    if query_start_loc is not None:
        starts, ends = get_query_bounds(query_start_loc, req_indices)
        num_accepted += ends - starts
    num_computed_tokens.index_add_(0, req_indices, num_accepted.mul_(is_valid))


def advance_computed_tokens(
    req_indices: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    """Add each request's query length to its entry of `num_computed_tokens`."""
    starts, ends = get_query_bounds(query_start_loc, req_indices)
    num_computed_tokens.index_add_(0, req_indices, ends - starts)


def expand_req_indices(
    req_indices: Tensor,
    expanded_req_indices: Tensor,
    position_in_request: Tensor,
    cu_num_logits: Tensor,
    **_tiling: int,
) -> None:
    """Write, for each row of logits, its request index and its position within that request."""
    logits = Segments(*get_query_bounds(cu_num_logits, req_indices), expanded_req_indices.shape[0])
    logits.store_values(expanded_req_indices, logits.repeat_values(req_indices))
    logits.store_values(position_in_request, logits.index - logits.repeat_values(logits.starts))

"""Kernels that end a request's reasoning once it has used its `thinking_token_budget`.

A negative entry of `budgets` means that the request has no budget.
"""

import torch
from torch import Tensor

from .history import DraftRows
from .indexing import iter_row_chunks

# The logit that vLLM assigns to a forced token.
_FORCED_LOGIT = 1e9
_NOT_FOUND = -1


def _find_last_marker(
    marker: Tensor, tokens: Tensor, positions: Tensor, total_len: Tensor
) -> Tensor:
    """Return the last of `positions` at which `marker` starts in each row of `tokens`, or -1."""
    is_match = positions + marker.shape[0] <= total_len.unsqueeze(1)
    for offset, token in enumerate(marker):
        is_match &= tokens.roll(-offset, 1) == token
    return positions.where(is_match, _NOT_FOUND).amax(1)


def update_reasoning_markers(
    req_indices: Tensor,
    budgets: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    total_lens: Tensor,
    last_starts: Tensor,
    last_ends: Tensor,
    scan_positions: Tensor,
    start_marker: Tensor,
    end_marker: Tensor,
    *,
    MAX_LEN: int,
    **_lengths_and_tiling: int,
) -> None:
    """Update the positions of each request's last start marker and last end marker.

    `scan_positions` caches how far each request's tokens have been searched.
    """
    has_budget = budgets[req_indices] >= 0
    for rows in iter_row_chunks(all_token_ids[: req_indices.shape[0]], mask=has_budget):
        reqs = req_indices[rows]
        total_len = total_lens[reqs]
        scanned = scan_positions[reqs]
        history_shrank = scanned > total_len
        first, last = 0, all_token_ids.shape[1]
        if scanned.is_cpu:
            last = int(total_len.max())
            first = min(int(scanned.masked_fill(history_shrank, 0).min()), last - 1)
        tokens = all_token_ids[:, first:last].index_select(0, reqs)
        positions = torch.arange(first, last, dtype=total_len.dtype, device=tokens.device)

        for marker, last_positions in ((start_marker, last_starts), (end_marker, last_ends)):
            cached = last_positions[reqs]
            found = _find_last_marker(marker, tokens, positions, total_len)
            latest = found.maximum(cached.masked_fill(history_shrank, _NOT_FOUND))
            last_positions[reqs] = latest.where(has_budget[rows], cached)
        # The newest tokens may be the beginning of a marker, so they are scanned again.
        next_scan = (total_len - (MAX_LEN - 1)).clamp_(min=0)
        scan_positions[reqs] = next_scan.where(has_budget[rows], scanned)


def force_reasoning_end(
    logits: Tensor,
    _logits_stride: int,
    req_indices: Tensor,
    budgets: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    total_lens: Tensor,
    input_ids: Tensor,
    draft_indices: Tensor,
    last_starts: Tensor,
    last_ends: Tensor,
    start_marker: Tensor,
    end_marker: Tensor,
    closing_tokens: Tensor,
    **_lengths: int,
) -> None:
    """Force the next of `closing_tokens` for each request that is reasoning past its budget."""
    column, drafts = req_indices.unsqueeze(1), DraftRows(input_ids, draft_indices)
    lengths = total_lens[column] + draft_indices.unsqueeze(1)
    max_age = max(len(start_marker), len(end_marker), len(closing_tokens))
    ages = torch.arange(max_age, 0, -1, device=logits.device)
    recent = drafts.gather_recent_tokens(slice(None), all_token_ids, column, lengths, ages)
    recent.masked_fill_(ages > lengths, _NOT_FOUND)
    is_draft = drafts.build_draft_mask(slice(None))

    def find_marker(marker: Tensor, last_committed: Tensor) -> Tensor:
        """Return where `marker` last starts in each row's sequence, with its draft tokens."""
        ends_row = (recent[:, -len(marker) :] == marker).all(1)
        starts = (lengths.squeeze(1) - len(marker)).where(is_draft & ends_row, _NOT_FOUND)
        return starts.amax(1, keepdim=True).maximum(last_committed[column])

    budget, last_start = budgets[column], find_marker(start_marker, last_starts)
    is_reasoning = (budget >= 0) & (last_start > find_marker(end_marker, last_ends))
    exhausted = is_reasoning & (lengths - last_start - len(start_marker) >= budget)

    # Row n compares the first n closing tokens with the sequence's last n tokens.
    offsets = torch.arange(len(closing_tokens), device=logits.device)
    counts = offsets.unsqueeze(1)
    is_match = recent[:, (max_age - counts + offsets).clamp_(max=max_age - 1)] == closing_tokens
    is_emitted = (is_match | (offsets >= counts)).all(2)
    next_token = closing_tokens[(offsets * is_emitted).amax(1, keepdim=True)].long()
    forced = logits.gather(1, next_token).masked_fill_(exhausted, _FORCED_LOGIT)
    logits.scatter_(1, next_token, forced)

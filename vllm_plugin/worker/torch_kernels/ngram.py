"""Kernels that propose the continuation of a request's last tokens from its own history."""

import torch
from torch import Tensor

from .indexing import gather_tokens


def find_ngram_matches(
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    req_indices: Tensor,
    total_lens: Tensor,
    num_sampled: Tensor,
    match_ends: Tensor,
    _match_ends_stride: int,
    _max_model_len: int,
    min_length: int,
    max_length: int,
    *_tiling: int,
    **_launch_options: int,
) -> None:
    """Find the longest, then latest, earlier occurrence of each request's last tokens.

    vLLM's kernel writes a score for each block of the history. This function writes the position
    after the occurrence to the first column of `match_ends`, or 0 if none has `min_length` tokens.
    """
    lengths = total_lens.index_select(0, req_indices).unsqueeze(1)
    # A batch of padding requests can have only empty histories.
    width = max(int(lengths.max()), 1) if lengths.is_cpu else all_token_ids.shape[1]
    histories = all_token_ids[:, :width].index_select(0, req_indices)
    ends = torch.arange(width, dtype=lengths.dtype, device=lengths.device)
    distances = torch.arange(1, max_length + 1, device=lengths.device)
    suffixes = gather_tokens(all_token_ids, req_indices.unsqueeze(1), lengths - distances)

    is_match = (ends < lengths) & (num_sampled > 0).unsqueeze(1)
    match_lengths = torch.zeros_like(histories)
    for distance in range(1, min(max_length + 1, width)):
        is_match[:, distance - 1] = False
        is_match[:, distance:] &= histories[:, :-distance] == suffixes[:, distance - 1, None]
        match_lengths += is_match
    longest = match_lengths.amax(1, keepdim=True).clamp_(min=min_length)
    match_ends[: len(req_indices), 0] = (ends * (match_lengths == longest)).amax(1)


def copy_ngram_drafts(
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    req_indices: Tensor,
    total_lens: Tensor,
    _num_sampled: Tensor,
    last_sampled_tokens: Tensor,
    match_ends: Tensor,
    _match_ends_stride: int,
    drafts: Tensor,
    *_sizes_and_tiling: int,
    **_launch_options: int,
) -> None:
    """Write the tokens after each match to `drafts`, and pad with the last sampled token."""
    num_requests, column = len(req_indices), req_indices.unsqueeze(1)
    starts = match_ends[:num_requests, :1]
    positions = starts + torch.arange(drafts.shape[1], device=drafts.device)
    is_available = (starts > 0) & (positions < total_lens[column])
    tokens = gather_tokens(all_token_ids, column, positions)
    drafts[:num_requests] = tokens.where(is_available, last_sampled_tokens[column])

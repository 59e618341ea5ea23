"""Kernels for log probabilities, token ranks and NaN counts."""

import torch
from torch import Tensor

from .indexing import (
    Segments,
    build_length_mask,
    gather_entries,
    gather_tokens,
    get_query_bounds,
    iter_row_chunks,
)


def gather_logprobs(
    logprobs: Tensor,
    logits: Tensor,
    _logits_stride: int,
    token_ids: Tensor,
    _token_ids_stride: int,
    _num_tokens: int,
    _vocab_size: int,
    **_tiling: int,
) -> None:
    """Write the log-softmax of `logits` at each row's `token_ids` to `logprobs`."""
    for rows in iter_row_chunks(logits):
        values = logits[rows].log_softmax(1, dtype=torch.float32)
        if values.is_cpu:
            logprobs[rows] = values.gather(1, token_ids[rows])
        else:  # An NPU runs a large `gather` on its AI CPU.
            row_indices = torch.arange(len(values), device=values.device).unsqueeze(1)
            logprobs[rows] = gather_entries(values, row_indices, token_ids[rows])


def rank_tokens(
    ranks: Tensor,
    logits: Tensor,
    _logits_stride: int,
    token_ids: Tensor,
    _vocab_size: int,
    **_tiling: int,
) -> None:
    """Write to `ranks` how many logits of each row are at least the logit of its `token_ids`."""
    thresholds = logits.gather(1, token_ids.long().unsqueeze(1))
    for rows in iter_row_chunks(logits):
        ranks[rows] = (logits[rows] >= thresholds[rows]).sum(1, dtype=torch.int32)


def count_nans(
    logits: Tensor, _logits_stride: int, num_nans: Tensor, _vocab_size: int, **_tiling: int
) -> None:
    """Write the number of NaNs in each row of `logits` to `num_nans`."""
    for rows in iter_row_chunks(logits):
        num_nans[rows] = logits[rows].isnan().sum(1, dtype=torch.int32)


def fill_logprob_token_ids(
    token_ids: Tensor,
    _token_ids_stride: int,
    is_valid: Tensor,
    _is_valid_stride: int,
    sampled_tokens: Tensor,
    top_tokens: Tensor,
    _top_tokens_stride: int,
    req_indices: Tensor,
    num_requested: Tensor,
    requested_tokens: Tensor,
    _requested_tokens_stride: int,
    *,
    NUM_TOPK: int,
    **_tiling: int,
) -> None:
    """Fill each row of the zeroed `token_ids` with the ids whose log probabilities are returned.

    The sampled token comes first, then the request's `requested_tokens` or, if it has none, its
    `top_tokens`. `is_valid` marks the filled entries.
    """
    token_ids[:, 0] = sampled_tokens
    logprob_ids = token_ids[:, 1:]
    if NUM_TOPK > 0:
        logprob_ids[:, :NUM_TOPK] = top_tokens
    counts = num_requested.index_select(0, req_indices)
    has_requested = counts > 0
    width = min(logprob_ids.shape[1], requested_tokens.shape[1])
    requested = requested_tokens[:, :width].index_select(0, req_indices)
    logprob_ids[:, :width] = requested.where(has_requested.unsqueeze(1), logprob_ids[:, :width])
    is_valid.copy_(build_length_mask(1 + counts.where(has_requested, NUM_TOPK), is_valid.shape[1]))
    token_ids.mul_(is_valid)


def fill_prompt_targets(
    targets: Tensor,
    query_start_loc: Tensor,
    req_indices: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    **_tiling: int,
) -> None:
    """Write to `targets` the token that follows each token of the batch, for prompt logprobs."""
    tokens = Segments(*get_query_bounds(query_start_loc, req_indices), targets.shape[0])
    positions = tokens.arange_from(num_computed_tokens.index_select(0, req_indices) + 1)
    token_reqs = tokens.repeat_values(req_indices)
    tokens.store_values(targets, gather_tokens(all_token_ids, token_reqs, positions))

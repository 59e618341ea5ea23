"""Kernels for repetition, frequency and presence penalties, and for their token statistics."""

import torch
from torch import Tensor

from . import indexing
from .history import DraftRows
from .launch import Grid


def count_seen_tokens(
    grid: Grid,
    req_indices: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    prompt_lens: Tensor,
    prefill_lens: Tensor,
    prompt_token_bits: Tensor,
    _prompt_token_bits_stride: int,
    output_token_counts: Tensor,
    output_token_counts_stride: int,
    *,
    BLOCK_SIZE: int,
) -> None:
    """Fill the zeroed `prompt_token_bits` and `output_token_counts` of new requests.

    A request that resumes after preemption already has output tokens, between its entries of
    `prompt_lens` and `prefill_lens`.
    """
    _, num_blocks = grid
    histories = all_token_ids[:, : num_blocks * BLOCK_SIZE]
    vocab_size = output_token_counts.shape[1]
    num_bits = prompt_token_bits.shape[1] * indexing.BITS_PER_WORD
    req_indices = req_indices.long()
    width = max(num_bits, histories.shape[1])
    for rows in indexing.iter_row_chunks(req_indices.unsqueeze(1).expand(-1, width)):
        reqs = req_indices[rows]
        tokens = histories.index_select(0, reqs)
        in_prompt = indexing.build_length_mask(prompt_lens[reqs], tokens.shape[1])
        prompt_mask = indexing.build_token_mask(tokens, in_prompt, num_bits)
        prompt_token_bits.index_copy_(0, reqs, indexing.pack_bits(prompt_mask))

        in_output = indexing.build_length_mask(prefill_lens[reqs], tokens.shape[1]) & ~in_prompt
        in_output &= indexing.is_in_vocabulary(tokens, vocab_size)
        counted = in_output.to(output_token_counts.dtype)
        offsets = torch.add(tokens * counted, reqs.unsqueeze(1), alpha=output_token_counts_stride)
        output_token_counts.view(-1).index_add_(0, offsets.view(-1), counted.view(-1))


def apply_penalties(
    logits: Tensor,
    _logits_stride: int,
    req_indices: Tensor,
    input_ids: Tensor,
    draft_indices: Tensor,
    repetition_penalties: Tensor,
    frequency_penalties: Tensor,
    presence_penalties: Tensor,
    prompt_token_bits: Tensor,
    _prompt_token_bits_stride: int,
    output_token_counts: Tensor,
    _output_token_counts_stride: int,
    vocab_size: int,
) -> None:
    """Apply each request's repetition, frequency and presence penalties to its rows of `logits`."""
    column = req_indices.unsqueeze(1)
    repetition = repetition_penalties[column]
    frequency = frequency_penalties[column]
    presence = presence_penalties[column]
    penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    for rows in indexing.iter_row_chunks(logits, mask=penalized.squeeze(1)):
        counts = output_token_counts.index_select(0, req_indices[rows]).float()
        is_draft = DraftRows(input_ids, draft_indices).build_draft_mask(rows) & (input_ids >= 0)
        counts.scatter_add_(1, input_ids.long() * is_draft, is_draft.float())
        in_output = counts.clamp(max=1)
        prompt_bits = prompt_token_bits.index_select(0, req_indices[rows])
        in_prompt = indexing.unpack_bits(prompt_bits, vocab_size)
        scores = logits[rows].float()
        scale = torch.where(scores > 0, repetition[rows].reciprocal(), repetition[rows])
        scores = torch.where(in_prompt | in_output.bool(), scale.mul_(scores), scores)
        scores.sub_(counts.mul_(frequency[rows]))
        logits[rows] = scores.sub_(in_output.mul_(presence[rows]))

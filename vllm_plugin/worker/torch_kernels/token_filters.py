"""Kernels that mask or bias token ids: allowed ids, logit bias, min tokens, bad words, grammars.

Per-request lists are rows of fixed width. Past its count, a row holds stale entries of an earlier
request.
"""

import math

import torch
from torch import Tensor

from . import indexing
from .history import DraftRows


def _build_list_mask(
    id_lists: Tensor, req_indices: Tensor, counts: Tensor, vocab_size: int
) -> Tensor:
    """Return a vocabulary mask of the first `counts` ids in each request's row of `id_lists`."""
    listed = indexing.build_length_mask(counts, id_lists.shape[1])
    return indexing.build_token_mask(id_lists.index_select(0, req_indices), listed, vocab_size)


def _mask_disallowed(logits: Tensor, req_indices: Tensor, counts: Tensor, id_lists: Tensor) -> None:
    for rows in indexing.iter_row_chunks(logits, mask=counts):
        allowed = _build_list_mask(id_lists, req_indices[rows], counts[rows], logits.shape[1])
        logits[rows].masked_fill_(~allowed & (counts[rows] > 0).unsqueeze(1), -math.inf)


def _add_biases(
    logits: Tensor, req_indices: Tensor, counts: Tensor, id_lists: Tensor, bias_lists: Tensor
) -> None:
    for rows in indexing.iter_row_chunks(logits, mask=counts):
        tokens = id_lists.index_select(0, req_indices[rows])
        listed = indexing.build_length_mask(counts[rows], tokens.shape[1])
        listed &= indexing.is_in_vocabulary(tokens, logits.shape[1])
        biases = bias_lists.index_select(0, req_indices[rows]).where(listed, 0)
        logits[rows].scatter_add_(1, (tokens * listed).long(), biases.to(logits.dtype))


def _ban_stop_tokens(
    logits: Tensor, req_indices: Tensor, counts: Tensor, id_lists: Tensor, restorable: Tensor | None
) -> None:
    """Mask each request's stop tokens, unless `restorable` is set and no other token is left."""
    for rows in indexing.iter_row_chunks(logits, mask=counts):
        scores = logits[rows]
        banned = _build_list_mask(id_lists, req_indices[rows], counts[rows], logits.shape[1])
        if restorable is not None:
            # A finished grammar leaves only stop tokens, and one token must stay unmasked.
            all_masked = scores.masked_fill(banned, -math.inf).amax(1) == -math.inf
            restore = all_masked & restorable[req_indices[rows]].bool()
            banned &= ~(restore.unsqueeze(1) & scores.isfinite())
        scores.masked_fill_(banned, -math.inf)


def apply_logit_bias(
    logits: Tensor,
    _logits_stride: int,
    _vocab_size: int,
    req_indices: Tensor,
    num_allowed: Tensor,
    allowed_token_ids: Tensor,
    _allowed_stride: int,
    num_biased: Tensor,
    biased_token_ids: Tensor,
    _biased_stride: int,
    biases: Tensor,
    _biases_stride: int,
    positions: Tensor,
    min_lens: Tensor,
    num_stop_tokens: Tensor,
    restorable: Tensor,
    stop_token_ids: Tensor,
    _stop_stride: int,
    *,
    CHECK_ALL_MASKED_ROWS: bool,
    **_tiling: int,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens` to `logits`, in that order."""
    _mask_disallowed(logits, req_indices, num_allowed[req_indices], allowed_token_ids)
    _add_biases(logits, req_indices, num_biased[req_indices], biased_token_ids, biases)
    num_banned = num_stop_tokens[req_indices] * (positions + 1 < min_lens[req_indices])
    flags = restorable if CHECK_ALL_MASKED_ROWS else None
    _ban_stop_tokens(logits, req_indices, num_banned, stop_token_ids, flags)


def ban_bad_words(
    logits: Tensor,
    _logits_stride: int,
    req_indices: Tensor,
    word_tokens: Tensor,
    _word_tokens_stride: int,
    word_offsets: Tensor,
    _word_offsets_stride: int,
    num_words: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    prompt_lens: Tensor,
    total_lens: Tensor,
    input_ids: Tensor,
    draft_indices: Tensor,
) -> None:
    """Mask the last token of each bad word whose other tokens are a suffix of the output.

    A request's words are concatenated in one row of `word_tokens`, so all their tokens are compared
    at once.
    """
    capacity = word_tokens.shape[1]
    max_num_words = word_offsets.shape[1] - 1
    counts, drafts = num_words[req_indices], DraftRows(input_ids, draft_indices)
    for rows in indexing.iter_row_chunks(logits, mask=counts):
        reqs = req_indices[rows]
        column = reqs.unsqueeze(1)
        tokens = word_tokens.index_select(0, reqs)
        is_word = indexing.build_length_mask(counts[rows], max_num_words)
        # Stale offsets would break the sorted order that `find_segments` needs.
        ends = word_offsets[reqs, 1:].where(is_word, capacity).long()
        index = torch.arange(capacity, device=logits.device).repeat(tokens.shape[0], 1)
        word = indexing.find_segments(ends, index).long().clamp_(max=max_num_words - 1)

        num_remaining = ends.gather(1, word) - 1 - index
        lengths = total_lens[column] + draft_indices[rows].unsqueeze(1)
        recent = drafts.gather_recent_tokens(rows, all_token_ids, column, lengths, num_remaining)
        differs = (recent != tokens) | (lengths - num_remaining < prompt_lens[column])
        differs &= num_remaining > 0
        num_differing = tokens.new_zeros(ends.shape).scatter_add_(1, word, differs.to(tokens.dtype))

        last_tokens = tokens.gather(1, (ends - 1).clamp_(min=0))
        is_match = is_word & (num_differing == 0)
        banned = indexing.build_token_mask(last_tokens, is_match, logits.shape[1])
        logits[rows].masked_fill_(banned, -math.inf)


def apply_grammar_bitmask(
    logits: Tensor,
    _logits_stride: int,
    mask_keys: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    _bitmask_stride: int,
    vocab_size: int,
    *,
    MASK_STRIDE: int,
) -> None:
    """Mask the tokens whose bit in `bitmask` is 0.

    A request has `MASK_STRIDE` consecutive masks. The key of the one for its row `i` of logits is
    `MASK_STRIDE * batch_index + i`.
    """
    requests = mask_keys if MASK_STRIDE == 1 else mask_keys // MASK_STRIDE
    logit_rows = cu_num_logits.index_select(0, requests).long()
    if MASK_STRIDE > 1:
        # A mask beyond the request's last row becomes a duplicate of that row's mask.
        logit_rows += mask_keys % MASK_STRIDE
        excess = (logit_rows + 1 - cu_num_logits.index_select(0, requests + 1)).clamp_(min=0)
        logit_rows -= excess
        bitmask = bitmask[torch.arange(len(bitmask), device=excess.device) - excess]
    for masks in indexing.iter_row_chunks(logits[:1].expand(len(bitmask), -1)):
        rows = logit_rows[masks]
        banned = indexing.unpack_bits(~bitmask[masks], vocab_size)
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))

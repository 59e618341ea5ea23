"""Rejection sampling, which accepts draft tokens so that the output has the target's distribution.

A request has one row of logits for each of its draft tokens, and a last row for the token that
follows them all. `input_ids` has each row's input token, so a row verifies the next row's entry.
A negative entry is a placeholder, which is always rejected.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .gumbel_noise import get_noise_device
from .indexing import Segments, iter_row_chunks
from .launch import reject_feature
from .philox import generate_uniform
from .sampling import compute_argmax, sample_with_gumbel_noise


def gather_verified_inputs(
    verified_ids: Tensor,
    verified_positions: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    req_indices: Tensor,
    draft_indices: Tensor,
    prefill_lens: Tensor,
    _num_logits: int,
    **_tiling: int,
) -> None:
    """Write the input token and position of each row of logits. A prefill has no real drafts."""
    torch.index_select(positions, 0, logits_indices, out=verified_positions)
    in_prefill = verified_positions - draft_indices < prefill_lens.index_select(0, req_indices)
    torch.index_select(input_ids, 0, logits_indices, out=verified_ids)
    verified_ids.masked_fill_(in_prefill & (draft_indices > 0), -1)


def flatten_sampled_tokens(
    row_tokens: Tensor,
    sampled: Tensor,
    _sampled_stride: int,
    num_sampled: Tensor,
    cu_num_logits: Tensor,
    **_launch_options: int,
) -> None:
    """Write the token that each row of logits has produced, if any, to the zeroed `row_tokens`."""
    rows = Segments(cu_num_logits[:-1], cu_num_logits[1:], len(row_tokens))
    columns = rows.index - rows.repeat_values(rows.starts)
    tokens = sampled[rows.segment_ids, columns.clamp(max=sampled.shape[1] - 1)]
    rows.store_values(row_tokens, tokens.mul_(columns < rows.repeat_values(num_sampled)))


def _list_request_rows(cu_num_logits: Tensor, num_steps: int) -> Tensor:
    """Return `num_steps + 1` row indices for each request. Its last row is repeated as padding."""
    steps = torch.arange(num_steps + 1, device=cu_num_logits.device)
    return (cu_num_logits[:-1, None] + steps).minimum(cu_num_logits[1:, None] - 1)


def _get_draft_tokens(input_ids: Tensor, draft_indices: Tensor) -> Tensor:
    """Return the draft token that each row verifies, or a negative number."""
    return input_ids.long().masked_fill(draft_indices == 0, -1).roll(-1)


def _count_accepted(is_accepted: Tensor, request_rows: Tensor) -> Tensor:
    """Return, for each request, how many of its rows precede the first that is not accepted."""
    num_rejections = (~is_accepted)[request_rows].cumsum(1, dtype=torch.int32)
    return (num_rejections == 0).sum(1, dtype=torch.int32)


def verify_greedily(
    logits: Tensor, input_ids: Tensor, cu_num_logits: Tensor, draft_indices: Tensor, num_steps: int
) -> tuple[Tensor, Tensor]:
    """Return the results of `sample_with_rejection` for a batch whose temperatures are all 0."""
    best_tokens, request_rows = compute_argmax(logits), _list_request_rows(cu_num_logits, num_steps)
    is_accepted = best_tokens == _get_draft_tokens(input_ids, draft_indices)
    return best_tokens[request_rows], _count_accepted(is_accepted, request_rows).add_(1)


def _compute_draft_logprobs(
    cached_logits: Tensor, req_indices: Tensor, steps: Tensor, temperatures: Tensor, width: int
) -> Tensor:
    """Return the draft's log-probabilities of `width` tokens, for each request index and step."""
    scores = cached_logits[req_indices, steps.clamp(max=cached_logits.shape[1] - 1)].float()
    logprobs = scores.div_(temperatures[req_indices].unsqueeze(1)).log_softmax(1)
    return torch.nn.functional.pad(logprobs, (0, width - logprobs.shape[1]), value=-math.inf)


def sample_with_rejection(
    logits: Tensor,
    draft_logits: Any,
    input_ids: Tensor,
    cu_num_logits: Tensor,
    positions: Tensor,
    req_indices: Tensor,
    row_req_indices: Tensor,
    draft_indices: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    num_steps: int,
    synthetic_rates: Tensor | None = None,
    *,
    draft_temperature: Tensor,
    skip_masked_vocab_blocks: bool = False,
    fly_entropy_threshold: float = 0,
    fly_entropy_top_k: int = 0,
    **variants: Any,
) -> tuple[Tensor, Tensor]:
    """Replace vLLM's `rejection_sample`, whose four kernels exchange statistics of logits blocks.

    Args:
        logits: The target's, after temperature and every filter.
        draft_logits: vLLM's `DraftLogitsCache`, or None if each draft token had probability 1.
        draft_indices: The index of each row among those of its request.
        variants: Options that select another algorithm. They must all be off.

    Returns:
        For each request, a row with its accepted tokens and one sampled token, and their count.
    """
    is_variant = synthetic_rates is not None or any(variants.values())
    reject_feature("A rejection_sample_method other than standard", used=is_variant)
    vocab_size, draft_tokens = logits.shape[1], _get_draft_tokens(input_ids, draft_indices)
    row_temperatures = temperatures[row_req_indices]
    is_random, has_draft = row_temperatures != 0, draft_tokens >= 0

    # A draft token is accepted with probability min(1, target / draft).
    log_ratios = torch.zeros_like(row_temperatures)
    for rows in iter_row_chunks(logits, mask=is_random & has_draft):
        tokens = draft_tokens[rows].clamp(min=0).unsqueeze(1)
        ratios = logits[rows].log_softmax(1, dtype=torch.float32).gather(1, tokens)
        if draft_logits is not None:
            keys = row_req_indices[rows], draft_indices[rows], draft_temperature, vocab_size
            ratios -= _compute_draft_logprobs(draft_logits.values, *keys).gather(1, tokens)
        log_ratios[rows] = ratios.squeeze(1)
    noise_device = get_noise_device(logits.device)
    uniform = generate_uniform(seeds[row_req_indices].to(noise_device), positions.to(noise_device))
    passes_test = has_draft & (log_ratios > uniform.to(logits.device).log_())
    is_accepted = passes_test.where(is_random, compute_argmax(logits) == draft_tokens)
    request_rows = _list_request_rows(cu_num_logits, num_steps)
    num_accepted = _count_accepted(is_accepted, request_rows)

    # The token after a rejection is sampled from max(target - draft, 0).
    last_rows = cu_num_logits[:-1] + num_accepted
    scores, has_residual = logits[last_rows].float(), (is_random & has_draft)[last_rows]
    for rows in iter_row_chunks(scores, mask=has_residual):
        if draft_logits is None:
            tokens = draft_tokens[last_rows[rows]].clamp_(min=0).unsqueeze(1)
            residuals = scores[rows].scatter(1, tokens, -math.inf)
        else:
            keys = req_indices[rows], num_accepted[rows], draft_temperature, vocab_size
            logprobs = scores[rows].log_softmax(1)
            ratios = _compute_draft_logprobs(draft_logits.values, *keys).sub_(logprobs).exp_()
            residuals = logprobs.add_((-ratios).log1p_()).where(ratios < 1, -math.inf)
        scores[rows] = residuals.where(has_residual[rows].unsqueeze(1), scores[rows])
    last_tokens = torch.empty_like(last_rows, dtype=torch.int64)
    sample_with_gumbel_noise(
        last_tokens, scores, temperatures[req_indices], seeds[req_indices], positions[last_rows]
    )
    is_accepted = request_rows < last_rows.unsqueeze(1)
    sampled = draft_tokens[request_rows].where(is_accepted, last_tokens.unsqueeze(1))
    return sampled, num_accepted.add_(1)

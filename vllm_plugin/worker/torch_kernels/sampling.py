"""Kernels for temperature, min-p and Gumbel-max sampling."""

import math

import torch
from torch import Tensor

from .gumbel_noise import compute_hash_states, generate_gumbel_noise, get_noise_device
from .indexing import iter_row_chunks
from .launch import reject_feature

# Added to a draft's positions, so that its noise is independent of the target's.
_DRAFT_POSITION_OFFSET = 1 << 30


def apply_temperature(
    logits: Tensor,
    _logits_stride: int,
    req_indices: Tensor,
    temperatures: Tensor,
    _vocab_size: int,
    **_tiling: int,
) -> None:
    """Divide each row of `logits` by its request's temperature, unless that is 0."""
    temperature = temperatures.index_select(0, req_indices)
    logits.div_(temperature.masked_fill_(temperature == 0, 1).unsqueeze(1))


def apply_min_p(
    logits: Tensor,
    _logits_stride: int,
    req_indices: Tensor,
    min_ps: Tensor,
    _vocab_size: int,
    **_tiling: int,
) -> None:
    """Mask the logits whose probability is below `min_p` times their row's largest."""
    min_p = min_ps.index_select(0, req_indices)
    log_min_p = min_p.log().unsqueeze(1)
    for rows in iter_row_chunks(logits, mask=min_p):
        scores = logits[rows]
        scores.masked_fill_(scores < scores.amax(1, keepdim=True) + log_min_p[rows], -math.inf)


def compute_argmax(scores: Tensor) -> Tensor:
    """Return the index of the first maximum of each row of `scores`."""
    if scores.is_cpu:
        # NumPy's argmax is vectorized and torch's is not. They agree on ties and NaN.
        return torch.from_numpy(scores.float().numpy().argmax(1))
    return scores.argmax(1)


def sample_tokens(
    block_argmax: Tensor,
    _block_argmax_stride: int,
    _block_maxima: Tensor,
    _block_maxima_stride: int,
    draft_logits_cache: Tensor | None,
    _cache_row_stride: int,
    _cache_column_stride: int,
    draft_step: Tensor,
    _cache_source: Tensor | None,
    _cache_source_stride: int,
    _cache_rows: Tensor | None,
    logits: Tensor,
    _logits_stride: int,
    _draft_bias: Tensor | None,
    _draft_bias_stride: int,
    req_indices: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperatures: Tensor,
    _vocab_size: int,
    *,
    IS_DRAFTING: bool,
    APPLY_TEMPERATURE: bool,
    USE_FP64: bool,
    HAS_BIAS: bool,
    **_tiling: int,
) -> None:
    """Sample one token per row of `logits` with the Gumbel-max trick.

    A row with temperature 0 or a negative request index is sampled greedily. vLLM's kernel writes
    the argmax of each block of the vocabulary, and a second kernel reduces them. This function
    writes the argmax of the whole row to the first column of `block_argmax`. A draft model's
    `logits` are also stored in `draft_logits_cache`, for rejection sampling.
    """
    reject_feature("A bias on a draft's logits", used=HAS_BIAS)
    reject_feature("use_fp64_gumbel", used=USE_FP64)
    temperature = temperatures[req_indices].masked_fill_(req_indices < 0, 0)
    row_seeds = seeds[req_indices]
    if IS_DRAFTING:
        positions = positions + _DRAFT_POSITION_OFFSET
    if draft_logits_cache is not None:
        _store_draft_logits(draft_logits_cache, req_indices, draft_step, logits)
        row_seeds ^= draft_step * 2**32
    if APPLY_TEMPERATURE:
        logits = logits.float() / temperature.masked_fill(temperature == 0, 1).unsqueeze(1)
    sample_with_gumbel_noise(block_argmax[:, 0], logits, temperature, row_seeds, positions)


def _store_draft_logits(cache: Tensor, req_indices: Tensor, step: Tensor, logits: Tensor) -> None:
    """Set `cache[req_indices, step] = logits`, except in rows with a negative request index."""
    # Such a row repeats the write of a valid row. If there is none, it writes the old values back.
    rows = torch.arange(len(logits), device=logits.device)
    rows = rows.where(req_indices >= 0, req_indices.argmax())
    requests, entries = req_indices[rows], cache.flatten(0, 1)[:, : logits.shape[1]]
    indices = requests.clamp(min=0) * cache.shape[1] + step
    entries.index_copy_(0, indices, logits[rows].where(requests[:, None] >= 0, entries[indices]))


def sample_with_gumbel_noise(
    sampled: Tensor, logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor
) -> None:
    """Write a sample of each row of `logits` to `sampled`, or its argmax if `temperature` is 0."""
    if logits.is_cpu:
        sampled.copy_(compute_argmax(logits))
        if not any(temperature.tolist()):
            return
    hash_device = get_noise_device(logits.device)
    states = compute_hash_states(seeds.to(hash_device), positions.to(hash_device))
    is_random = (temperature != 0).unsqueeze(1)
    for rows in iter_row_chunks(logits, mask=temperature):
        # The noise is finite, so a weight of zero leaves a greedy row exactly as it was.
        noise = generate_gumbel_noise(states[rows], logits.shape[1]).to(logits.device)
        sampled[rows] = compute_argmax(
            noise.mul_(is_random[rows].float()).add_(logits[rows].float())
        )


def collect_sampled_tokens(
    block_argmax: Tensor,
    _block_argmax_stride: int,
    _block_maxima: Tensor,
    _block_maxima_stride: int,
    sampled: Tensor,
    _num_blocks: int,
    **_tiling: int,
) -> None:
    """Copy the tokens that `sample_tokens` wrote to `sampled`."""
    sampled.copy_(block_argmax[:, 0])

"""Top-k and top-p filtering with NumPy.

vLLM's torch implementation sorts the logits with their indices, which on the CPU takes as long as a
step.
"""

import numpy as np
from torch import Tensor


def apply_top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Return float32 `logits` with the tokens outside each row's `top_k` and `top_p` set to -inf.

    Float32 `logits` are changed in place. If both filters are None, `logits` is returned as it is.
    """
    if top_k is None and top_p is None:
        return logits
    logits = logits.float()
    num_rows, vocab_size = logits.shape
    ks = [vocab_size] * num_rows if top_k is None else top_k.tolist()
    ps = [1.0] * num_rows if top_p is None else top_p.tolist()
    for row, k, p in zip(logits.numpy(), ks, ps, strict=True):
        if k < vocab_size or p < 1:
            _filter_row(row, k, p)
    return logits


def _filter_row(row: np.ndarray, k: int, p: float) -> None:
    """Set the logits of `row` that top-`k` or top-`p` excludes to -inf, in place."""
    ascending = np.sort(row)
    # Top-k keeps every token that ties with the k-th largest.
    num_dropped = int(np.searchsorted(ascending, ascending[-k]))
    if p < 1 and np.isfinite(ascending[-1]):
        cdf = np.cumsum(np.exp(ascending[num_dropped:] - ascending[-1]), dtype=np.float64)
        num_dropped += int(np.searchsorted(cdf[:-1], (1 - p) * cdf[-1], side="right"))
    threshold = ascending[num_dropped]
    np.putmask(row, row < threshold, -np.inf)
    # The top-p cutoff can fall among equal logits. Keep the lowest ids, as greedy decoding does.
    if num_tied := num_dropped - np.searchsorted(ascending, threshold):
        row[np.flatnonzero(row == threshold)[-num_tied:]] = -np.inf

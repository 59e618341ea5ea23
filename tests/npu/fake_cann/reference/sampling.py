"""Top-k and top-p filtering."""

import torch

from . import rules
from .registry import register_kernel


@register_kernel("npu_top_k_top_p")
def top_k_top_p(logits, p, k):
    """Return `logits` with -inf outside each row's `k` largest, and then outside its mass `p`."""
    rules.require(p is not None or k is not None, "p and k must not both be None")
    rules.require_rank(2, 2, logits=logits)
    rules.require_dtype(rules.FLOAT_DTYPES, logits=logits)
    rules.require_dtype([logits.dtype], p=p)
    rules.require_dtype([torch.int32], k=k)
    rules.require_shape([(len(logits),)], p=p, k=k)
    values, order = logits.float().sort(stable=True)
    if k is not None:
        # The documented limit is 1024. vllm-ascend passes the vocabulary's size by default.
        rules.require_between(1, logits.shape[1], min_k=int(k.min()), max_k=int(k.max()))
        thresholds = values[torch.arange(len(k)), -k.long()]
        values[values < thresholds[:, None]] = -torch.inf
    if p is not None:
        rules.require_between(0, 1, min_p=float(p.min()), max_p=float(p.max()))
        is_dropped = values.softmax(1).cumsum(1) <= 1 - p.float()[:, None]
        values[:, :-1][is_dropped[:, :-1]] = -torch.inf
    return values.gather(1, order.argsort()).to(logits.dtype)

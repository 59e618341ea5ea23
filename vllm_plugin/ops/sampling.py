"""The sampler's top-k and top-p filter, for a device whose vendor has an operator for it."""

import itertools
from functools import partial

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import NUM_TOKENS, Arguments, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, infer_same

# The check's most likely tokens, which have about 66%, 24% and 9% of the probability.
_CHECK_TOP_LOGITS = 0.0, -1.0, -2.0
# Pairs of top-k and top-p. No `top_p` is near a cumulative probability, where rounding decides.
_CHECK_FILTERS = (1, 1.0), (40, 1.0), (1025, 1.0), (2**30, 1.0), (2**30, 0.8), (2, 0.5), (40, 0.95)
CHECK_ROWS = len(_CHECK_FILTERS)


def top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Return `logits` with -inf for the tokens outside each row's `top_k` and then `top_p`.

    `logits` and `top_p` are float32. `top_k` is int32, from 1 to the vocabulary's size. At most one
    of the two filters is None.
    """
    # Its module imports FlashInfer and Triton, if they are installed.
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits.clone(), top_k, top_p)


def create_filter_samples(vocab_size: int) -> tuple[Sample, Sample, Sample]:
    """Return the samples of a call with both filters."""
    top_k, top_p = (Sample((NUM_TOKENS,), dtype) for dtype in (torch.int32, torch.float32))
    return Sample((NUM_TOKENS, vocab_size), torch.float32), top_k, top_p


def _draw_distinct_logits(arguments: Arguments, context: CheckContext) -> None:
    """Give each row distinct logits in a random order, and the next of `_CHECK_FILTERS`."""
    num_rows, vocab_size = arguments["logits"].shape
    descending = torch.linspace(-17, -21, vocab_size, dtype=torch.float32)
    descending[: len(_CHECK_TOP_LOGITS)] = torch.tensor(_CHECK_TOP_LOGITS)
    generator = torch.Generator().manual_seed(0)
    rows = [descending[torch.randperm(vocab_size, generator=generator)] for _ in range(num_rows)]
    arguments["logits"].copy_(torch.stack(rows))
    filters = itertools.islice(itertools.cycle(_CHECK_FILTERS), num_rows)
    for name, values in zip(("top_k", "top_p"), zip(*filters, strict=True), strict=True):
        if (tensor := arguments[name]) is not None:
            tensor.copy_(torch.tensor(values, dtype=tensor.dtype).clamp(max=vocab_size))


TOP_K_TOP_P = FusedOp(
    "top_k_top_p",
    top_k_top_p,
    infer_same,
    CheckSpec(
        create_filter_samples(4096),
        _draw_distinct_logits,
        decode_result=partial(torch.nan_to_num, nan=torch.nan, neginf=-64),
    ),
)

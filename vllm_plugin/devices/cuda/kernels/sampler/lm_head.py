"""The LM head for a few tokens, whose epilogue writes the group maxima that the sampler needs."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import tilings
from vllm_plugin.devices.cuda.kernels.launch import Launcher, query_device
from vllm_plugin.devices.cuda.kernels.matmul_loop import multiply_rows, prefetch_rows
from vllm_plugin.devices.cuda.kernels.sampler.keys import NEGATIVE_INFINITY, replace_nan
from vllm_plugin.devices.cuda.kernels.sampler.workspace import GROUP_SIZE, count_groups

MAX_ROWS = tilings.FEW_TOKENS


@Launcher
def _lm_head_kernel(
    row_count: tl.tensor,
    outputs: tl.tuple,
    operands: tl.tuple,
    hidden_stride: tl.tensor,
    logits_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    K: tl.constexpr,
    TILING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    prefetch_bytes: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """Write the logits of `TILING.weight_rows` tokens for every row, and their group maxima."""
    if USE_PDL:
        gdc_launch_dependents()
    logits, maxima = outputs
    hidden, weight, bias = operands
    block_n: tl.constexpr = TILING.weight_rows
    block_groups: tl.constexpr = block_n // GROUP_SIZE
    tokens = tl.program_id(0) * block_n + tl.arange(0, block_n)
    weight_rows = weight + tl.minimum(tokens, VOCAB_SIZE - 1)[:, None].to(tl.int64) * K
    if USE_PDL:
        prefetch_rows(weight_rows, K, prefetch_bytes)
        gdc_wait()
    rows = tl.arange(0, BLOCK_M)[:, None]
    row_mask, token_mask = rows < row_count, tokens[None, :] < VOCAB_SIZE
    hidden_rows = hidden + rows * hidden_stride
    products = multiply_rows(hidden_rows, row_mask, weight_rows, K, TILING, None, False)
    if bias is not None:
        products += tl.load(bias + tokens[None, :], token_mask, 0.0).to(tl.float32)
    rounded = products.to(logits.dtype.element_ty)
    tl.store(logits + rows * logits_stride + tokens[None, :], rounded, row_mask & token_mask)
    values = tl.where(token_mask, replace_nan(rounded.to(tl.float32)), NEGATIVE_INFINITY)
    groups = tl.program_id(0) * block_groups + tl.arange(0, block_groups)[None, :]
    group_maxima = tl.max(tl.reshape(values, (BLOCK_M, block_groups, GROUP_SIZE)), 2)
    tl.store(maxima + rows * count_groups(VOCAB_SIZE) + groups, group_maxima, row_mask)


def compute_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Return the first `vocab_size` logits of each row, and the `maxima` of `sample_tokens`.

    Args:
        hidden: `[rows, width]` in a 16-bit dtype, with at most `MAX_ROWS` contiguous rows.
        weight: Contiguous, with at least `vocab_size` rows. Its row count is the logits' stride,
            as in vLLM.
    """
    row_count, width = hidden.shape
    if row_count > MAX_ROWS:
        raise ValueError(f"hidden has {row_count} rows, but the LM head's limit is {MAX_ROWS}")
    logits = hidden.new_empty(row_count, len(weight))[:, :vocab_size]
    maxima = hidden.new_empty((row_count, count_groups(vocab_size)), dtype=torch.float32)
    device = query_device()
    tiling = tilings.get_lm_head_tiling(weight.itemsize, device)
    prefetch_bytes = tilings.get_prefetch_bytes(vocab_size, device)
    scalars = hidden.stride(0), len(weight), vocab_size, width, tiling, MAX_ROWS, prefetch_bytes
    grid, records = (
        (cdiv(vocab_size, tiling.weight_rows), 1),
        ((logits, maxima), (hidden, weight, bias)),
    )
    _lm_head_kernel(grid, row_count, records, scalars, tiling.num_warps, tiling.num_stages)
    return logits, maxima

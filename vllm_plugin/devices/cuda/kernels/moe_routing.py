"""An MoE layer's router: the kernel for its logits, and the selection of experts from them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import tilings
from vllm_plugin.devices.cuda.kernels.launch import Launcher, allocate_like, get_row_stride

# The sort keys of an entry that has been selected, and of one that cannot be. Scores have larger.
SELECTED, EXCLUDED = tl.constexpr(-(2**31) + 1), tl.constexpr(-(2**31) + 2)


@Launcher
def _router_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    x_stride: tl.tensor,
    eps: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    K: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    ROUNDS_LOGITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Normalise one token, and multiply it by `BLOCK_N` weight rows that are loaded early."""
    if USE_PDL:
        gdc_launch_dependents()
    normed, weight, norm_weight, x, logits = operands
    # The launcher's key has only the first tensor's dtype, and the scalars.
    tl.static_assert(weight.dtype.element_ty.primitive_bitwidth == WEIGHT_BITS)
    dtype: tl.constexpr = normed.dtype.element_ty
    expert, token = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    k = tl.arange(0, BLOCK_K)[None, :]
    tile = tl.load(weight + expert[:, None] * K + k, (expert[:, None] < NUM_EXPERTS) & (k < K), 0.0)
    if norm_weight is not None:
        multiplier = tl.load(norm_weight + k, k < K, 0.0)
    if USE_PDL:
        gdc_wait()
    row = tl.load(x + token * x_stride + k, k < K, 0.0)
    if norm_weight is not None:
        row = row.to(tl.float32)
        row = (row * tl.rsqrt(tl.sum(row * row) / K + eps) * multiplier.to(tl.float32)).to(dtype)
    tl.store(normed + token * K + k, row, (k < K) & (tl.program_id(0) == 0))
    result = tl.sum(tile.to(tl.float32) * row.to(tl.float32), 1)
    if ROUNDS_LOGITS:
        result = result.to(dtype).to(tl.float32)
    tl.store(logits + token * NUM_EXPERTS + expert, result, expert < NUM_EXPERTS)


def moe_router(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    num_experts: int,
    weight_dtype: torch.dtype,
    logits_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Run `fused.MOE_ROUTER`."""
    num_tokens, width = x.shape
    normed, logits = allocate_like(x), x.new_empty(num_tokens, num_experts, dtype=torch.float32)
    tiling = tilings.get_one_token_tiling(width, weight.itemsize)
    block_n = min(tiling.weight_rows, 16)
    formats = 8 * weight.itemsize, logits_dtype != torch.float32
    scalars = get_row_stride(x), eps, num_experts, width, *formats, block_n, tiling.block_k
    grid, operands = (
        (cdiv(num_experts, block_n), num_tokens),
        (normed, weight, norm_weight, x, logits),
    )
    _router_kernel(grid, num_tokens, (operands,), scalars, tiling.num_warps)
    return normed, logits


@triton.jit
def _mask_largest(values: tl.tensor, is_candidate: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return the mask of each row's `COUNT` largest candidates. A tie goes to the lowest index.

    It has exactly `COUNT` entries for any values. Integer keys make each reduction one instruction.
    """
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), EXCLUDED + 1)
    keys = tl.where(is_candidate, keys, EXCLUDED)
    index = tl.arange(0, values.shape[1])[None, :]
    for _ in range(COUNT):
        is_largest = keys == tl.max(keys, 1)[:, None]
        first = tl.min(tl.where(is_largest, index, values.shape[1]), 1)[:, None]
        keys = tl.where(index == first, SELECTED, keys)
    return keys == SELECTED


@triton.jit
def _mask_best_groups(
    choices: tl.tensor, SUMS_TWO: tl.constexpr, ROUTING: tl.constexpr, GROUP_BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the mask of the columns in each row's best groups, of `GROUP_BLOCK` columns each."""
    top_groups: tl.constexpr = ROUTING.top_groups
    group_count: tl.constexpr = choices.shape[1] // GROUP_BLOCK
    groups = tl.reshape(choices, (choices.shape[0], group_count, GROUP_BLOCK))
    scores = tl.max(groups, 2)
    if SUMS_TWO:
        is_best = groups == scores[:, :, None]
        second = tl.max(tl.where(is_best, -float("inf"), groups), 2)
        scores += tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, scores, second)
    is_group = tl.arange(0, group_count)[None, :] < ROUTING.num_groups
    is_selected = _mask_largest(scores, is_group, top_groups)[:, :, None]
    return tl.reshape(tl.broadcast_to(is_selected, groups.shape), choices.shape)


@triton.jit
def route_tokens(
    logits: tl.tensor,
    score_bias: tl.tensor,
    is_padding: tl.tensor,
    num_tokens: tl.tensor,
    ROUTING: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Compute `moe_decode.route_tokens`, with each group padded to a power of two.

    Returns:
        Each column's expert, the bit mask of the tokens that select it, and `[BLOCK_M, columns]`
        weights. Padding rows select nothing.
    """
    top_k: tl.constexpr = ROUTING.top_k
    group_size: tl.constexpr = NUM_EXPERTS // ROUTING.num_groups
    group_block: tl.constexpr = triton.next_power_of_2(group_size)
    column = tl.arange(0, triton.next_power_of_2(ROUTING.num_groups * group_block))
    if ROUTING.num_groups == 1:
        expert, is_expert = column, column < NUM_EXPERTS
    else:
        expert = column // group_block * group_size + column % group_block
        is_expert = (column % group_block < group_size) & (expert < NUM_EXPERTS)
    token = tl.arange(0, BLOCK_M)[:, None]
    is_candidate = is_expert[None, :]
    row = tl.minimum(token, num_tokens - 1)
    values = tl.load(logits + row * NUM_EXPERTS + expert[None, :], is_candidate, -float("inf"))
    is_routed = (token < num_tokens) & ~tl.load(is_padding + row)
    if ROUTING.scoring == "softmax":
        scores = tl.exp(values - tl.max(values, 1)[:, None])
        scores *= 1 / tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(values)
    scores = tl.where(scores == scores, scores, 0.0)
    choices = scores
    if score_bias is not None:
        choices += tl.load(score_bias + expert, is_expert, 0.0)[None, :]
    if ROUTING.num_groups > 1:
        choices = tl.where(is_candidate, choices, -float("inf"))
        is_candidate &= _mask_best_groups(choices, score_bias is not None, ROUTING, group_block)
    is_selected = _mask_largest(choices, is_candidate, top_k) & is_routed
    weights = tl.where(is_selected, scores, 0.0)
    if ROUTING.renormalize:
        total = tl.sum(weights, 1)[:, None]
        weights *= 1 / tl.where(total > 0, total, 1.0)
    return expert, tl.sum(is_selected.to(tl.int32) << token, 0), weights * ROUTING.scale

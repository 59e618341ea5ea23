"""Routing tokens to experts and back."""

import torch

from . import rules
from .quantization import quantize_rows
from .registry import register_kernel

GATHER, SCATTER = 0, 1
UNQUANTIZED, DYNAMIC = -1, 1


@register_kernel("npu_moe_gating_top_k_softmax")
def gating_top_k_softmax(x, k):
    """Return the top-`k` softmax weights of `x`, their expert ids and their row indices."""
    rules.require_dtype(rules.FLOAT_DTYPES, x=x)
    rules.require_rank(2, 3, x=x)
    rules.require_between(1, min(x.shape[-1], 1024), k=k)
    weights, experts = x.float().softmax(-1).sort(descending=True, stable=True)
    weights, experts = weights[..., :k].contiguous(), experts[..., :k].contiguous()
    # Numbered by token first, and then by top-k index.
    rows = torch.arange(experts.numel(), dtype=torch.int32).view(k, *x.shape[:-1])
    return weights.to(x.dtype), experts.int(), rows.movedim(0, -1).contiguous()


@register_kernel("npu_moe_gating_top_k", renorm=0, out_flag=False)
def gating_top_k(
    x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor, eps
):
    """Return the renormalised top-`k` sigmoid weights of the best groups, and their expert ids."""
    rules.require_dtype(rules.FLOAT_DTYPES, x=x)
    rules.require_dtype([x.dtype], bias=bias)
    rules.require_rank(2, 2, x=x)
    rules.require_one_of([1], norm_type=norm_type)  # Only some releases have softmax.
    rules.require_one_of([0, 1], group_select_mode=group_select_mode)
    group_size, remainder = divmod(x.shape[1], group_count)
    rules.require_between(1, 2048, experts=x.shape[1])
    rules.require(group_size > 2 and not remainder, "groups must have one size, above 2 experts")
    rules.require_between(1, group_count, k_group=k_group)
    rules.require_between(1, k_group * group_size, k=k)
    scores = x.float().sigmoid()
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    group_scores = groups.topk(1 + group_select_mode).values.sum(-1)
    is_dropped = group_scores.argsort(descending=True, stable=True).argsort() >= k_group
    candidates = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    experts = candidates.argsort(descending=True, stable=True)[:, :k]
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(-1, keepdim=True) + eps) * routed_scaling_factor
    return weights.to(x.dtype), experts.int(), None


@register_kernel("npu_moe_init_routing_v2", expert_capacity=-1, drop_pad_mode=0)
def init_routing_v2(
    x,
    expert_idx,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    active_expert_range,
    row_idx_type,
    quant_mode,
):
    """Return the rows of `x` sorted by expert, their indices, the experts' counts and scales."""
    rules.require_one_of([UNQUANTIZED, DYNAMIC], quant_mode=quant_mode)
    rules.require_dtype(rules.FLOAT_DTYPES, x=x)
    rules.require_dtype([torch.int32], expert_idx=expert_idx)
    rules.require_rank(2, 2, x=x, expert_idx=expert_idx)
    rules.require(len(x) == len(expert_idx), "x and expert_idx must have a row per token")
    rules.require_between(1, 10240, expert_num=expert_num)
    rules.require_indices_below(expert_num, expert_idx=expert_idx)
    rules.require(
        active_num in (-1, 0) or active_num >= expert_idx.numel(),
        "an active_num that drops tokens is not modelled",
    )
    # Neither default is supported, and the key-value form of the counts (2) is not modelled.
    rules.require_one_of([True], expert_tokens_num_flag=expert_tokens_num_flag)
    rules.require_one_of([1], expert_tokens_num_type=expert_tokens_num_type)
    rules.require_one_of([GATHER, SCATTER], row_idx_type=row_idx_type)
    first, end = active_expert_range or (0, expert_num)
    rules.require(0 <= first < end <= expert_num, "active_expert_range must lie within expert_num")

    experts = expert_idx.flatten()
    order = experts.argsort(stable=True)
    order = order[(experts[order] >= first) & (experts[order] < end)]
    # The rows after those of the active experts are undefined.
    expanded = x.new_full((len(experts), x.shape[1]), torch.nan)
    expanded[: len(order)] = x[order // expert_idx.shape[1]]
    row_idx = torch.full_like(experts, -1)
    if row_idx_type == GATHER:
        row_idx[order] = torch.arange(len(order), dtype=torch.int32)
    else:
        row_idx[: len(order)] = order
    rows, scales = quantize_rows(expanded.float()) if quant_mode == DYNAMIC else (expanded, None)
    return rows, row_idx, experts.bincount(minlength=expert_num)[first:end].clone(), scales


@register_kernel("npu_moe_token_unpermute", padded_mode=False)
def token_unpermute(permuted_tokens, sorted_indices, probs):
    """Restore the token order, and sum each token's rows weighted by `probs`."""
    rules.require_dtype(rules.FLOAT_DTYPES, permuted_tokens=permuted_tokens, probs=probs)
    rules.require_dtype([torch.int32], sorted_indices=sorted_indices)
    rules.require_rank(2, 2, permuted_tokens=permuted_tokens, probs=probs)
    rows = len(permuted_tokens)
    rules.require_shape([(rows,)], sorted_indices=sorted_indices)
    # The documents omit that -1 is skipped. vllm-ascend relies on that for another rank's experts.
    is_skipped = sorted_indices == -1
    rules.require_indices_below(rows, sorted_indices=sorted_indices[~is_skipped])
    rules.require_unique(sorted_indices=sorted_indices[~is_skipped])
    restored = permuted_tokens[sorted_indices].masked_fill(is_skipped[:, None], 0)
    if probs is None:
        return restored
    rules.require(probs.numel() == rows, "probs must have an entry per row of permuted_tokens")
    rules.require_between(1, 512, top_k=probs.shape[1])
    weighted = restored.float().unflatten(0, probs.shape) * probs.float()[..., None]
    return weighted.sum(1).to(permuted_tokens.dtype)

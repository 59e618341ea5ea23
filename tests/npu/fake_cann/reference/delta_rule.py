"""The recurrent gated delta rule."""

import torch

from . import rules
from .registry import register_kernel


@register_kernel("npu_recurrent_gated_delta_rule")
def recurrent_gated_delta_rule(
    query, key, value, state, beta, scale, actual_seq_lengths, ssm_state_indices, g
):
    """Advance each sequence's block of `state` in place by one token, and return its output."""
    rules.require_dtype([torch.bfloat16], query=query, key=key, value=value, state=state, beta=beta)
    rules.require_dtype([torch.float32], g=g)
    indices = {"actual_seq_lengths": actual_seq_lengths, "ssm_state_indices": ssm_state_indices}
    rules.require_dtype([torch.int32], **indices)
    rules.require_rank(3, 3, query=query, value=value)
    (num_tokens, num_key_heads, key_size), (_, num_heads, value_size) = query.shape, value.shape
    rules.require_like(query, key=key)
    rules.require_shape([(num_tokens, num_heads)], beta=beta, g=g)
    rules.require_shape([(len(state), num_heads, value_size, key_size)], state=state)
    rules.require_shape([(num_tokens,)], **indices)
    rules.require_contiguous(state=state)
    rules.require_between(1, 256, Nk=num_key_heads, Nv=num_heads, Dk=key_size, Dv=value_size)
    rules.require(num_heads % num_key_heads == 0, "Nk must divide Nv")
    rules.require((actual_seq_lengths == 1).all(), "only sequences of one token are modelled")
    rules.require_indices_below(len(state), ssm_state_indices=ssm_state_indices)

    query, key = (x.float().repeat_interleave(num_heads // num_key_heads, 1) for x in (query, key))
    blocks = state[ssm_state_indices].float() * g.exp()[..., None, None]
    error = value.float() - torch.einsum("thvk,thk->thv", blocks, key)
    blocks += torch.einsum("th,thv,thk->thvk", beta.float(), error, key)
    state[ssm_state_indices] = blocks.bfloat16()
    return (scale * torch.einsum("thvk,thk->thv", blocks, query)).bfloat16()

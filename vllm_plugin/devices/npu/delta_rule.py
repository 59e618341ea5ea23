"""The gated delta rule on the NPU: torch_npu's operator for decodes, and matmuls for prefills."""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional
from vllm.utils.math_utils import next_power_of_2

from vllm_plugin.ops import gated_delta
from vllm_plugin.ops.gated_delta import DeltaStates, DeltaWeights, RuleInputs

CHUNK_TOKENS = 64
# The operator's limit on the head count and on both head sizes.
MAX_OPERATOR_SIZE = 256


def gated_delta_decode(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, output: Tensor
) -> None:
    """Run `fused.GATED_DELTA_DECODE`. The operator takes only a contiguous bfloat16 state."""
    state, rule = states.recurrent_state, gated_delta.apply_recurrent_rule
    is_bfloat16 = qkvz.dtype == state.dtype == torch.bfloat16
    if is_bfloat16 and state.is_contiguous() and max(state.shape[1:]) <= MAX_OPERATOR_SIZE:
        rule = _apply_operator
    rows = gated_delta.advance_states(qkvz[:, None], ba[:, None], weights, states, rule=rule)
    output.copy_(rows[:, 0])


def _apply_operator(inputs: RuleInputs, states: DeltaStates, has_context: bool) -> Tensor:
    """Apply the `DeltaRule` in place, for one token of each request, all of which have context."""
    indices = states.state_indices
    # With inputs of zero, a padding row leaves the null block unchanged.
    query, key, value, log_decay, beta = (
        gated_delta.mask_padding(x[:, 0], indices) for x in inputs
    )
    output = torch_npu.npu_recurrent_gated_delta_rule(
        *(x.bfloat16() for x in (query, key, value)),
        states.recurrent_state,
        beta=beta.bfloat16(),
        scale=1.0,
        actual_seq_lengths=torch.ones_like(indices),
        ssm_state_indices=indices,
        g=log_decay,
    )
    return output.float()[:, None]


def _invert_unit_triangle(lower: Tensor) -> Tensor:
    """Return the inverse of the identity plus the part of `lower` that is below its diagonal.

    Each step merges pairs of inverted diagonal blocks. A power series would cancel catastrophically
    when a chunk's keys are similar.
    """
    positions = torch.arange(size := lower.shape[-1], device=lower.device)
    rows, columns = positions[:, None], positions[None]
    inverse = (rows == columns).float().expand_as(lower)
    for level in range(size.bit_length() - 1):
        row_blocks, column_blocks = rows // 2**level, columns // 2**level
        is_merged = (row_blocks % 2 == 1) & (column_blocks == row_blocks - 1)
        inverse = inverse - inverse @ (lower * is_merged) @ inverse
    return inverse


def apply_chunked_rule(inputs: RuleInputs, states: DeltaStates, has_context: bool) -> Tensor:
    """Apply the `DeltaRule` with matmuls within each chunk, and a loop only over the chunks."""
    num_tokens = inputs.query.shape[1]
    size = min(CHUNK_TOKENS, next_power_of_2(num_tokens))

    def split_chunks(x: Tensor) -> Tensor:
        """Return `[chunks, requests, H, size, width]`. A token of zeros changes no state."""
        x = x.reshape(*x.shape[:3], -1)
        x = functional.pad(x, (0, 0, 0, 0, 0, -num_tokens % size))
        return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    query, key, value, log_decay, beta = map(split_chunks, inputs)
    log_decay = log_decay.cumsum(-2)
    # The decay from the chunk's start to each token, and from each token to each later one.
    decay, pair_decay = log_decay.exp(), (log_decay - log_decay.mT).clamp(max=0).exp().tril()
    solver = _invert_unit_triangle(key @ key.mT * pair_decay * beta) * beta.mT
    # A chunk's deltas are `value - recall @ state.mT`, for the state at its start.
    value, recall = solver @ value, solver @ (key * decay)
    scores = query @ key.mT * pair_decay
    query, key = query * decay, key * pair_decay[..., -1, :, None]

    def apply_chunks(state: Tensor) -> tuple[Tensor, Tensor]:
        state, outputs = state.float(), []
        for index in range(len(query)):
            delta = value[index] - recall[index] @ state.mT
            outputs.append(query[index] @ state.mT + scores[index] @ delta)
            state = state * decay[index, ..., -1:, :] + delta.mT @ key[index]
        return torch.cat(outputs, 2).transpose(1, 2)[:, :num_tokens], state

    cache, indices = states.recurrent_state, states.state_indices
    return gated_delta.update_blocks(cache, indices, has_context, apply_chunks)

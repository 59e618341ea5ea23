"""The tensors that the sampler reads and writes. The per-request ones have vLLM's names."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """The tensors of one call, by row.

    Attributes:
        req_indices: The request index of each row, or -1 for a padding row.
        maxima: The maximum of each group of unprocessed logits.
        workspace: Uninitialised memory. See `workspace.py`.
        sampled: Receives the token ids.
    """

    logits: Tensor
    req_indices: Tensor
    positions: Tensor
    maxima: Tensor
    workspace: Tensor
    sampled: Tensor


class Parameters(NamedTuple):
    """The fields of vLLM's `SamplingStates`, by request. `num_logprobs` is -1 for none."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    num_logprobs: Tensor


class LogitBias(NamedTuple):
    """The fields of vLLM's `LogitBiasState`, by request."""

    num_allowed_token_ids: Tensor
    allowed_token_ids: Tensor
    num_logit_bias: Tensor
    logit_bias_token_ids: Tensor
    logit_bias: Tensor
    min_lens: Tensor
    num_stop_token_ids: Tensor
    stop_token_ids: Tensor


class Penalties(NamedTuple):
    """The fields of vLLM's `PenaltiesState`, by request."""

    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    prompt_bin_mask: Tensor
    output_bin_counts: Tensor


class Logprobs(NamedTuple):
    """The outputs for the rows whose requests ask for logprobs. All three have one row stride.

    Attributes:
        token_ids: The sampled token, then the tokens with the largest unprocessed logits.
        scores: The log-probability of each of `token_ids`, from the unprocessed logits.
        ranks: The number of unprocessed logits that are at least the sampled token's.
    """

    token_ids: Tensor
    scores: Tensor
    ranks: Tensor


class Advance(NamedTuple):
    """The state to update for the next decode step: four tensors by request, then two by row."""

    num_computed_tokens: Tensor
    total_len: Tensor
    last_sampled_tokens: Tensor
    all_token_ids: Tensor
    input_ids: Tensor
    seq_lens: Tensor

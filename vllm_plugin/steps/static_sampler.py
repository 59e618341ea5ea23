"""The stages of vLLM's sampler that a full-step graph can capture, and their static buffers."""

import enum
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin.patches.instance_overrides import copy_sampler


class SamplerFeatures(enum.Flag):
    """What a captured sampler computes. A feature has no effect on requests that do not use it.

    Attributes:
        GUMBEL_NOISE: Random sampling. A sampler without it is greedy.
        TEMPERATURE: A temperature other than 0 and 1.
        FILTERS: Top-k, top-p and min-p.
        PENALTIES: The penalties, `logit_bias`, `allowed_token_ids` and `min_tokens`.
        LOGPROBS: Up to `MAX_LOGPROBS` raw log-probabilities.
        SPLIT: Structured output, bad words and thinking budgets. The graph ends at the logits, and
            the host launches the sampler; see `split_step.py`.
        PARAMETERS: Everything in a captured sampler that affects the sampled token.
        ALL: Everything in a captured sampler.
        ANY: The variant for split steps, which covers every batch.
    """

    GREEDY = 0
    GUMBEL_NOISE = enum.auto()
    TEMPERATURE = enum.auto()
    FILTERS = enum.auto()
    PENALTIES = enum.auto()
    LOGPROBS = enum.auto()
    SPLIT = enum.auto()
    PARAMETERS = GUMBEL_NOISE | TEMPERATURE | FILTERS | PENALTIES
    ALL = PARAMETERS | LOGPROBS
    ANY = ALL | SPLIT


class SamplerStage(NamedTuple):
    """One stage of vLLM's sampler.

    Attributes:
        feature: The feature that the stage belongs to.
        state: vLLM's object that holds the stage's parameters and launches its kernel.
        is_used: For each request index, whether that request needs the stage.
        example: Values of host arrays of `state` that make vLLM launch the stage.
        buffers: The `UvaBackedTensor` attributes of `state` that the stage adds, each with its
            value for a request that does not use it. `BatchBuffers` has a static buffer for each.
    """

    feature: SamplerFeatures
    state: object
    is_used: np.ndarray
    example: Mapping[str, float]
    buffers: Mapping[str, float]


def list_sampler_stages(sampler: Sampler) -> list[SamplerStage]:
    """Return the stages of `sampler` that can be captured. A later `example` overrides."""
    states, penalties = sampler.sampling_states, sampler.penalties_state
    bias = next(each for each in sampler.logits_processors if isinstance(each, LogitBiasState))
    temperature, vocab_size = states.temperature.np, states.vocab_size
    return [
        SamplerStage(
            SamplerFeatures.GUMBEL_NOISE,
            states,
            is_used=temperature != 0,
            example={"temperature": 1},
            buffers={"temperature": 0, "seeds": 0},
        ),
        SamplerStage(
            SamplerFeatures.TEMPERATURE,
            states,
            is_used=(temperature != 0) & (temperature != 1),
            example={"temperature": 0.5},
            buffers={},
        ),
        SamplerStage(
            SamplerFeatures.FILTERS,
            states,
            is_used=(states.top_k.np != vocab_size) | (states.top_p.np < 1) | (states.min_p.np > 0),
            example={"top_k": 1, "top_p": 0.5, "min_p": 0.5},
            buffers={"top_k": vocab_size, "top_p": 1, "min_p": 0},
        ),
        SamplerStage(
            SamplerFeatures.PENALTIES,
            bias,
            is_used=bias.use_logit_bias,
            example={"use_logit_bias": True},
            buffers={"num_allowed_token_ids": 0, "num_logit_bias": 0}
            | {"min_lens": 0, "num_stop_token_ids": 0, "restore_when_all_masked": 0},
        ),
        SamplerStage(
            SamplerFeatures.PENALTIES,
            penalties,
            is_used=penalties.use_penalty,
            example={"use_penalty": True},
            buffers={"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
        ),
    ]


def has_uncaptured_processors(sampler: Sampler, req_indices: np.ndarray) -> bool:
    """Return whether a request at `req_indices` has bad words or a thinking budget."""
    bad_words = next(each for each in sampler.logits_processors if isinstance(each, BadWordsState))
    thinking = sampler.thinking_budget_state
    return bool(
        bad_words.num_bad_words.np[req_indices].any()
        or (thinking.enabled and thinking.use_thinking_budget[req_indices].any())
    )


def get_required_features(sampler: Sampler, req_indices: np.ndarray) -> SamplerFeatures:
    """Return the features that any of the requests at `req_indices` uses."""
    features = SamplerFeatures.GREEDY
    for stage in list_sampler_stages(sampler):
        if stage.is_used[req_indices].any():
            features |= stage.feature
    if sampler.get_logprobs_dims(req_indices) is not None:
        features |= SamplerFeatures.LOGPROBS
    if has_uncaptured_processors(sampler, req_indices):
        features |= SamplerFeatures.SPLIT
    return features


def create_static_sampler(
    sampler: Sampler, features: SamplerFeatures, buffers: Mapping[str, Tensor]
) -> Sampler:
    """Return a copy of `sampler` that always computes `features`, with parameters in `buffers`."""
    host_values: defaultdict[object, dict[str, float]] = defaultdict(dict)
    for stage in list_sampler_stages(sampler):
        if stage.feature in features:
            host_values[stage.state] |= {**stage.buffers, **stage.example}
        elif stage.state is sampler.sampling_states:  # Unlike a logits processor, it is required.
            host_values[stage.state] |= stage.buffers
    processes_logits = bool(features & ~SamplerFeatures.GUMBEL_NOISE)
    return copy_sampler(sampler, host_values, buffers, processes_logits)

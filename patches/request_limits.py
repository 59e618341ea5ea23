"""Reject a request whose sampling parameters would crash the engine.

Why: vLLM checks some capacities only in the worker, and others only while the engine decodes the
request. An exception in either stops the engine for all requests. `Platform.validate_request` runs
before vLLM adds the model's EOS ids and tokenizes `bad_words`, so it cannot count them.
Delete when: `InputProcessor` checks these limits.
"""

from __future__ import annotations

import functools
from collections.abc import Sized
from numbers import Integral
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.exceptions import VLLMValidationError

from vllm_plugin.patches import wrap_function

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import ModelConfig

TARGET_MODULE = "vllm.v1.engine.input_processor"
INT32_MAX = 2**31 - 1
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


@functools.cache
def apply_patch() -> None:
    """Make `InputProcessor` check the parameters of each request that it builds."""
    from vllm.v1.engine.input_processor import InputProcessor

    @wrap_function(InputProcessor, "process_inputs")
    def process_inputs(processor: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs.__wrapped__(processor, *args, **kwargs)
        if request.sampling_params is not None:
            check_sampling_params(request.sampling_params, processor.model_config)
        _check_decodable(request.params)
        return request


def check_sampling_params(params: SamplingParams, model: ModelConfig) -> None:
    """Raise VLLMValidationError, which is an HTTP 400, if `params` exceed an engine's limit."""
    # The worker adds a token count to the prompt's length in an int32.
    max_count = INT32_MAX - model.max_model_len
    vocab_size = model.get_vocab_size()
    bounds = {
        "max_tokens": (1, max_count),
        "min_tokens": (0, max_count),
        # Each of the `n` sequences adds its index to the seed.
        "seed": (INT64_MIN, INT64_MAX - (params.n - 1)),
        "top_k": (-1, INT64_MAX),
        # `--max-logprobs` may be above the vocabulary's size, which torch.topk cannot return.
        "logprobs": (-1, vocab_size),
        "prompt_logprobs": (-1, vocab_size),
        "prompt_logprob_start": (0, max_count),
    }
    for name, (lower, upper) in bounds.items():
        value = getattr(params, name)
        if value is not None and not (isinstance(value, Integral) and lower <= int(value) <= upper):
            message = f"{name} must be an integer from {lower} to {upper}, got {value!r}."
            raise VLLMValidationError(message, parameter=name)
    _check_token_lists(params, vocab_size)


def _check_decodable(params: SamplingParams | PoolingParams) -> None:
    """Decode `params` as the engine will, which checks types and runs `__post_init__` again."""
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    try:
        frames = MsgpackEncoder().encode(params)
    except (TypeError, OverflowError):
        # An in-process engine takes any object. Otherwise vLLM raises this to the caller itself.
        return
    try:
        MsgpackDecoder(type(params)).decode(frames)
    except msgspec.ValidationError as error:
        raise VLLMValidationError(f"Invalid {type(params).__name__}: {error}.") from None


def _check_token_lists(params: SamplingParams, vocab_size: int) -> None:
    """Reject a list of token ids that exceeds the capacity of the worker's buffer for it."""
    from vllm import envs
    from vllm.v1.worker.gpu.sample import logit_bias

    def check_count(name: str, token_ids: Sized | None, limit: int, subject: str = "") -> None:
        if token_ids and len(token_ids) > limit:
            message = f"{subject or name} has {len(token_ids)} token ids. The limit is {limit}."
            raise VLLMValidationError(message, parameter=name)

    check_count("logit_bias", params.logit_bias, logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS)
    check_count("allowed_token_ids", params.allowed_token_ids, logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS)
    subject = "stop_token_ids, with the model's EOS ids,"
    check_count("stop_token_ids", params.stop_token_ids, envs.VLLM_MAX_STOP_TOKEN_IDS, subject)
    if params.min_tokens:
        stop_ids = {*params.all_stop_token_ids, *(params.stop_token_ids or ())}
        subject = f"With min_tokens, {subject}"
        check_count("stop_token_ids", stop_ids, logit_bias.MAX_NUM_STOP_TOKEN_IDS, subject)
    # vLLM compares these with the tokenizer's size. Its kernel would write into another row.
    if ids := [word[-1] for word in params.bad_words_token_ids or () if word[-1] >= vocab_size]:
        message = f"bad_words has the token ids {ids}. The model's vocabulary size is {vocab_size}."
        raise VLLMValidationError(message, parameter="bad_words")

"""vLLM's Gumbel noise, a function of the seed, the position and the token id alone.

The operations and their order are those of `vllm.v1.worker.gpu.sample.gumbel`, so a seed gives the
same tokens. vLLM's own functions are not Triton functions on a host without a GPU driver.
"""

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.sampler.keys import (
    NEGATIVE_INFINITY,
    find_max_key,
    get_index,
    make_key,
)


@triton.jit
def _hash_word(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Return the MurmurHash3 `state` after the low 32 bits of `word`."""
    word = word.to(tl.uint32) * 0xCC9E2D51
    state ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64


@triton.jit
def hash_position(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Return the hash state that all tokens share for an int64 `seed` at `position`."""
    state = _hash_word(tl.zeros((), tl.uint32), seed)
    return _hash_word(_hash_word(state, seed >> 32), position)


@triton.jit
def compute_noise(hash_state: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the noise of `tokens`. `hash_state` is the result of `hash_position`."""
    bits = _hash_word(hash_state, tokens) ^ 16  # The length of the hashed data in bytes.
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    bits ^= bits >> 16
    high, low = (bits >> 16).to(tl.float32), (bits & 0xFFFF).to(tl.float32)
    uniform = high * 2.0**-16 + (low + 0.5) * 2.0**-32
    # -log(1 - uniform), by its Taylor series where the subtraction would lose precision.
    series = 1 / 8
    for degree in tl.static_range(7, 0, -1):
        series = 1 / degree + uniform * series
    logarithm = tl.log(tl.maximum(1.0 - uniform, 2.0**-24))
    return -tl.log(tl.where(uniform < 0.25, uniform * series, -logarithm))


@triton.jit
def find_winner(
    logits: tl.tensor, tokens: tl.tensor, mask: tl.tensor, hash_state: tl.tensor
) -> tl.tuple:
    """Sample one of the `tokens` in `mask`. Return the keys of its noised logit and its logit."""
    scores = tl.where(mask, logits + compute_noise(hash_state, tokens), NEGATIVE_INFINITY)
    score_key = find_max_key(scores, tokens)
    token = get_index(score_key)
    return score_key, make_key(tl.max(tl.where(tokens == token, logits, NEGATIVE_INFINITY)), token)

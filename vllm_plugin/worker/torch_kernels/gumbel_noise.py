"""The Gumbel noise of vLLM's sampler, so that a seed samples the same tokens as on a GPU.

A token's noise comes from the 32-bit MurmurHash3 of four words: the two halves of the seed, the
position and the token id. Torch has little unsigned arithmetic, so the words are int32: products
and sums wrap to the same bits, and only right shifts need their sign extension masked off.
"""

from functools import cache

import torch
from torch import Tensor

from .philox import generate_uniform

_HASHED_BYTES = 16
_LARGEST_BELOW_ONE = 1 - 2**-24
# The devices that failed `check_device`.
_host_fallback_devices: set[torch.device] = set()


def get_noise_device(device: torch.device) -> torch.device:
    """Return the device that generates the noise for `device`: the CPU if it failed its check."""
    return torch.device("cpu") if device in _host_fallback_devices else device


def check_device(device: torch.device) -> bool:
    """Return whether `device` generates the host's noise. If not, fall back to the host for it.

    The hashes need integer arithmetic that wraps and is exact, which a device may lack.
    """
    seeds = torch.tensor([0, -1, 2**62 + 12345, -(2**40) - 7])
    positions = torch.tensor([0, 1, 4095, 2**17 + 3])
    expected = generate_gumbel_noise(compute_hash_states(seeds, positions), 1000)
    try:
        states = compute_hash_states(seeds.to(device), positions.to(device))
        actual = generate_gumbel_noise(states, 1000)
        # Logarithms may round differently, but one wrong bit in a hash changes a draw entirely.
        is_correct = torch.allclose(actual.cpu(), expected, rtol=0, atol=0.02)
        draws = generate_uniform(seeds.to(device), positions.to(device))
        is_correct &= torch.allclose(draws.cpu(), generate_uniform(seeds, positions))
    except RuntimeError:
        is_correct = False
    (_host_fallback_devices.discard if is_correct else _host_fallback_devices.add)(device)
    return is_correct


def _to_signed(word: int) -> int:
    """Return the int32 value that has the bits of the uint32 `word`."""
    return word - (1 << 32) if word >> 31 else word


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """Return the logical right shift of int32 `words` by `bits`."""
    # An NPU shifts on its AI CPU. With the low bits cleared the division is exact even in float32,
    # because each shift here leaves at most 19 bits.
    shifted = words >> bits if words.is_cpu else (words & -(1 << bits)).floor_divide_(1 << bits)
    return shifted.bitwise_and_((1 << (32 - bits)) - 1)


def _rotate_left(words: Tensor, bits: int) -> Tensor:
    return _shift_right(words, 32 - bits).bitwise_or_(words * (1 << bits))


def _scramble_words(words: Tensor) -> Tensor:
    """Return the part of a hash round that depends only on the new word.

    A round rotates `state ^ word`. Rotating the two separately gives the same bits, and keeps the
    rotation out of the work that is done for every pair of request and token.
    """
    scrambled = _rotate_left(words * _to_signed(0xCC9E2D51), 15).mul_(0x1B873593)
    return _rotate_left(scrambled, 13)


def _mix_word(rotated_state: Tensor | int, scrambled: Tensor) -> Tensor:
    """Return the hash state after one round on the result of `_scramble_words`."""
    return (scrambled ^ rotated_state).mul_(5).add_(_to_signed(0xE6546B64))


@cache
def _get_scrambled_token_ids(vocab_size: int, device: torch.device) -> Tensor:
    return _scramble_words(torch.arange(vocab_size, dtype=torch.int32, device=device))


def compute_hash_states(seeds: Tensor, positions: Tensor) -> Tensor:
    """Return a column with each row's hash state, before the token id is mixed in."""
    # Reinterpreted rather than converted, because a device may saturate a narrowing conversion.
    halves = torch.stack((seeds, positions), dim=1).view(torch.int32)
    words = _scramble_words(halves[:, :3]).unbind(1)
    state = torch.zeros_like(words[0])
    for word in words:
        state = _rotate_left(_mix_word(state, word), 13)
    return state.unsqueeze(1)


def generate_uniform_noise(states: Tensor, vocab_size: int) -> Tensor:
    """Return one float32 in (0, 1] for each of `states` and each token id."""
    hashes = _mix_word(states, _get_scrambled_token_ids(vocab_size, states.device))
    hashes.bitwise_xor_(_HASHED_BYTES)
    hashes.bitwise_xor_(_shift_right(hashes, 16)).mul_(_to_signed(0x85EBCA6B))
    hashes.bitwise_xor_(_shift_right(hashes, 13)).mul_(_to_signed(0xC2B2AE35))
    # The hash ends by folding its upper half into its lower. Each half is exact in float32.
    upper = _shift_right(hashes, 16)
    lower = hashes.bitwise_and_(0xFFFF).bitwise_xor_(upper)
    return lower.float().add_(0.5).mul_(2**-32).add_(upper.float(), alpha=2**-16)


def generate_gumbel_noise(states: Tensor, vocab_size: int) -> Tensor:
    """Return `-log(-log(1 - u))` for the uniform noise `u` of each state and token id.

    In this form the largest values come from a small `u`, where float32 is precise.
    """
    uniform = generate_uniform_noise(states, vocab_size).clamp_(max=_LARGEST_BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()

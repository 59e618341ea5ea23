"""Triton's `tl.rand`, so that a seed accepts the same draft tokens as on a GPU.

It is Philox 4x32 with ten rounds. Each 32-bit word is held in an int64, whose wrapping product has
both halves of the words' product.
"""

from functools import cache

import torch
from torch import Tensor

from .indexing import split_words

_NUM_ROUNDS = 10
_WORD_MASK = 0xFFFFFFFF
_MULTIPLIERS = 0xCD9E8D57, 0xD2511F53
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
# The largest float32 whose product with every non-negative int32 is below 1.
_SCALE = 4.6566127342e-10


@cache
def _get_constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the multipliers, and the offsets of the two keys in each round, as columns."""
    key_offsets = torch.outer(torch.arange(_NUM_ROUNDS), torch.tensor(_KEY_INCREMENTS))
    return torch.tensor(_MULTIPLIERS)[:, None].to(device), key_offsets[..., None].to(device)


def _get_high_words(values: Tensor) -> Tensor:
    """Return `values >> 32`. An NPU would shift on its AI CPU."""
    return values >> 32 if values.is_cpu else split_words(values)[..., 1].long()


def generate_uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """Return a float32 in (0, 1) for each pair of int64 `seeds` and `positions`."""
    multipliers, key_offsets = _get_constants(seeds.device)
    zeros = torch.zeros_like(positions)
    # Words 0 and 2, and words 1 and 3. Only the former need their upper bits cleared.
    even = torch.stack((positions & _WORD_MASK, zeros))
    odd = torch.stack((_get_high_words(positions), zeros))
    for keys in key_offsets + torch.stack((seeds, _get_high_words(seeds))):
        products = even.flip(0).mul_(multipliers)
        even = _get_high_words(products).bitwise_xor_(odd).bitwise_xor_(keys)
        even &= _WORD_MASK
        odd = products
    magnitudes = even[0].minimum(_WORD_MASK - even[0])
    return magnitudes.clamp_(min=1).float().mul_(_SCALE)

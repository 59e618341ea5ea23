"""Lossless 12-bit copies of bfloat16 weights, which the one-token matmul reads in their place.

A weight keeps its sign and mantissa, and 4 bits of its exponent relative to a base for its row.
Eight weights are three int32 words. Each half of a word has one weight in the bits that it has in
bfloat16, and the upper 4 bits of its exponent field hold a third of the seventh or eighth weight.

A group with a weight below the row's 16 exponents is an exception. Its first word is `EXCEPTION`,
and the kernel loads that group from the original, which larger batches need anyway.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP_SIZE = tl.constexpr(8)
# All bits set. A group that happens to begin with this word is simply an exception too.
EXCEPTION = tl.constexpr(-1)
# As int32: the sign bits of both halves, and all the bits that a half keeps of its own weight.
SIGN_BITS, OWN_BITS = tl.constexpr(0x80008000 - 2**32), tl.constexpr(0x87FF87FF - 2**32)
# The weights of one step of `pack_into`, which limits its temporary memory.
CHUNK_ELEMENTS = 1 << 24


class PackedWeight(NamedTuple):
    """The packed copy of a `[rows, width]` weight.

    Attributes:
        words: int32 `[rows, 3, width / 8]`.
        bases: int32 `[rows]`, with the row's lowest exponent in the exponent field of each half.
    """

    words: Tensor
    bases: Tensor


# The copies that the matmul reads, by the address and shape of their original.
packed_copies: dict[tuple[int, torch.Size], PackedWeight] = {}


def get_key(weight: Tensor) -> tuple[int, torch.Size]:
    """Return the key of `weight` in `packed_copies`."""
    return weight.data_ptr(), weight.shape


def get_copy(weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the `copy` argument of `load_rows` for `weight`."""
    return packed_copies.get(get_key(weight), (None, None))


def allocate_copy(weight: Tensor) -> PackedWeight:
    """Return an uninitialised copy for `weight`, whose width is a multiple of 8."""
    num_rows, width = weight.shape
    words = weight.new_empty(num_rows, 3, width // GROUP_SIZE.value, dtype=torch.int32)
    return PackedWeight(words, words.new_empty(num_rows))


def pack_into(weight: Tensor, copy: PackedWeight) -> None:
    """Overwrite `copy` with the contiguous bfloat16 `weight`."""
    step = max(CHUNK_ELEMENTS // weight.size(1), 1)
    for rows, words, bases in zip(*(x.split(step) for x in (weight, *copy)), strict=True):
        exponents = (rows.view(torch.int16) >> 7) & 0xFF
        lowest = (exponents.amax(1, keepdim=True) - 15).clamp(min=0)
        is_exception = (exponents < lowest).unflatten(1, (-1, GROUP_SIZE.value)).any(2)
        bases.copy_(lowest[:, 0].int() * 0x00800080)
        pairs = (rows.view(torch.int32) - bases[:, None]) & OWN_BITS.value
        first, second, third, last = pairs.unflatten(1, (-1, 4)).unbind(2)
        words[:, 0] = (first | (last & 0x000F000F) << 11).masked_fill(is_exception, EXCEPTION.value)
        words[:, 1] = second | (last & 0x00F000F0) << 7
        words[:, 2] = third | (last & 0x07000700) << 3 | (last >> 1) & 0x40004000


@triton.jit
def _load_packed_rows(
    weight: tl.tensor,
    copy: tl.tuple,
    first_row: tl.tensor,
    end_row: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the result of `load_rows` in float32, decoded from `copy`."""
    num_groups: tl.constexpr = K // GROUP_SIZE
    block: tl.constexpr = BLOCK_K // GROUP_SIZE
    # Without vector loads, consecutive groups go to consecutive threads, as in the original.
    index = tl.max_contiguous(tl.arange(0, BLOCK_N * block), 1)
    row, group = first_row + index // block, index % block
    words = copy[0] + (row.to(tl.int64) * (3 * num_groups) + group)
    mask = (row < end_row) & (group < num_groups)
    first = tl.load(words, mask, 0, eviction_policy="evict_first")
    second = tl.load(words + num_groups, mask, 0, eviction_policy="evict_first")
    third = tl.load(words + 2 * num_groups, mask, 0, eviction_policy="evict_first")
    base = tl.load(copy[1] + row, mask, 0)
    last = (first >> 11) & 0x000F000F | (second >> 7) & 0x00F000F0
    last |= (third >> 3) & 0x07000700 | (third << 1) & SIGN_BITS
    even = tl.join((first & OWN_BITS) + base, (third & OWN_BITS) + base)
    odd = tl.join((second & OWN_BITS) + base, last + base)
    pairs = tl.reshape(tl.join(even, odd), (BLOCK_N * block, 4))
    originals = weight.to(tl.pointer_type(tl.int32)) + (row.to(tl.int64) * num_groups + group) * 4
    pairs = tl.load(originals[:, None] + tl.arange(0, 4), (first == EXCEPTION)[:, None], pairs)
    halves = tl.join(pairs << 16, pairs & -65536).to(tl.float32, bitcast=True)
    return tl.reshape(halves, (BLOCK_N, BLOCK_K))


@triton.jit
def load_rows(
    weight: tl.tensor,
    copy: tl.tuple,
    first_row: tl.tensor,
    end_row: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the rows of `weight` from `first_row`, with zeros from `end_row` and column `K` on.

    `copy` is a `PackedWeight`, or two Nones. Either way a thread gets the same columns, so that
    sums are added in the same order.
    """
    if copy[0] is None:
        row, k = first_row + tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_K)[None, :]
        mask = (row < end_row) & (k < K)
        tile = tl.load(weight + row.to(tl.int64) * K + k, mask, 0.0, eviction_policy="evict_first")
    else:
        tile = _load_packed_rows(weight, copy, first_row, end_row, K, BLOCK_N, BLOCK_K)
    return tile

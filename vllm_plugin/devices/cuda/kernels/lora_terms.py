"""The product of `lora_shrink`'s result with the B matrices, for any kernel to add to its own.

`operands` is a record with the fields `shrunk`, `slots` and `lora_b`, which `ops.lora` describes.
Only `shrunk` is written by the forward pass, so the others may be read before `gdc_wait`.
`STAGES.lora` is a `LoraLayout`, which Triton 3.6 cannot pass to a function on its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.launch import prefetch


class LoraLayout(NamedTuple):
    """The constexpr sizes of a layer's adapters.

    Attributes:
        block_rank: The power of two that is at least `rank`.
        slice_starts: The first output of each slice but the first.
    """

    num_slots: int
    rank: int
    block_rank: int
    num_slices: int
    slice_starts: tuple[int, ...]


@triton.jit
def _get_slices(row: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    slices = tl.zeros_like(row)
    for index in tl.static_range(STAGES.lora.num_slices - 1):
        slices += row >= STAGES.lora.slice_starts[index]
    return slices


@triton.jit
def _locate_rows(
    lora_b: tl.tensor, row: tl.tensor, slot: tl.tensor, STAGES: tl.constexpr
) -> tl.tensor:
    return lora_b + (row.to(tl.int64) * STAGES.lora.num_slots + slot) * STAGES.lora.rank


@triton.jit
def load_one_token_rows(
    operands: tl.tuple, row: tl.tensor, row_mask: tl.tensor, STAGES: tl.constexpr
) -> tl.tensor:
    """Return the B matrix of the first token's slot at each `row`, or zeros without a slot."""
    slot, column = tl.load(operands.slots), tl.arange(0, STAGES.lora.block_rank)[None, :]
    mask = row_mask[:, None] & (column < STAGES.lora.rank) & (slot >= 0)
    return tl.load(_locate_rows(operands.lora_b, row[:, None], slot, STAGES) + column, mask, 0.0)


@triton.jit
def expand_one_token(
    operands: tl.tuple, rows: tl.tensor, row: tl.tensor, STAGES: tl.constexpr
) -> tl.tensor:
    """Return the first token's term at each `row`, whose `rows` are from `load_one_token_rows`."""
    column = tl.arange(0, STAGES.lora.block_rank)[None, :]
    offsets = _get_slices(row, STAGES)[:, None] * STAGES.lora.rank + column
    shrunk = tl.load(operands.shrunk + offsets, column < STAGES.lora.rank, 0.0)
    return tl.sum(rows.to(tl.float32) * shrunk.to(tl.float32), 1)


@triton.jit
def add_slot_term(
    sums: tl.tensor,
    operands: tl.tuple,
    slot: tl.tensor,
    token: tl.tensor,
    has_slot: tl.tensor,
    row: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Return the float32 tile `sums`, `[tokens, rows]`, plus the term of one `slot`.

    Args:
        token: A column of token indices.
        has_slot: A column that is True for the tokens of `slot`.
        row: A vector of the layer's outputs, which must all exist.
    """
    num_slices: tl.constexpr = STAGES.lora.num_slices
    step: tl.constexpr = 32 if STAGES.lora.rank % 32 == 0 else 16
    slices, lanes = _get_slices(row, STAGES)[None, :], tl.arange(0, step)
    shrunk = operands.shrunk + token.to(tl.int64) * (num_slices * STAGES.lora.rank) + lanes[None, :]
    rows = _locate_rows(operands.lora_b, row[None, :], slot, STAGES) + lanes[:, None]
    for start in tl.range(0, STAGES.lora.rank, step, num_stages=1):
        tile = tl.load(rows + start)
        for index in tl.static_range(num_slices):
            x = tl.load(shrunk + index * STAGES.lora.rank + start, has_slot, 0.0)
            in_slice = tl.where(slices == index, tile, tl.zeros_like(tile))
            sums = tl.dot(x, in_slice, sums, input_precision="ieee")
    return sums


@triton.jit
def load_token_slots(
    operands: tl.tuple,
    token: tl.tensor,
    token_mask: tl.tensor,
    row: tl.tensor,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """Return the slot of each of the column `token`, and prefetch their B matrices at `row`."""
    slots = tl.load(operands.slots + token, token_mask, -1)
    if USE_PDL:
        prefetch(_locate_rows(operands.lora_b, row[None, :], tl.maximum(slots, 0), STAGES))
    return slots


@triton.jit
def add_all_terms(
    sums: tl.tensor,
    operands: tl.tuple,
    token: tl.tensor,
    slots: tl.tensor,
    row: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Return `add_slot_term` of each slot that occurs in `slots`, from `load_token_slots`."""
    slot = tl.max(slots)
    while slot >= 0:
        sums = add_slot_term(sums, operands, slot, token, slots == slot, row, STAGES)
        slot = tl.max(tl.where(slots < slot, slots, -1))
    return sums

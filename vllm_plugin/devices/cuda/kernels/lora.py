"""LoRA's two products, and a layer whose matmul adds the second one before its epilogue.

The tiled kernels have a program for each slot, which computes the tokens of its tile that have that
slot, and ends at once if there are none. So a batch needs no sorting, and no metadata but `slots`.
The program of slot 0 also writes the tokens without a slot.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels import matmul, pointwise
from vllm_plugin.devices.cuda.kernels.launch import (
    NUM_COUNTERS,
    Launcher,
    allocate_like,
    get_counters,
    get_row_stride,
    is_last_to_finish,
    query_device,
)
from vllm_plugin.devices.cuda.kernels.lora_terms import LoraLayout, add_slot_term
from vllm_plugin.devices.cuda.kernels.matmul import Epilogue, Matmul, Prologue
from vllm_plugin.devices.cuda.kernels.matmul_loop import load_norm, multiply_rows, prefetch_rows
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS, Tiling
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.lora import RANK_ALIGNMENT

# Up to this many tokens, a tile has FEW_TOKENS of them. Larger batches are mostly prefills, whose
# consecutive tokens share a slot.
MAX_DECODE_TOKENS = 256
PREFILL_BLOCK_M = 64
CHECK_TOKENS = (1, FEW_TOKENS + 3, MAX_DECODE_TOKENS + 3)
# A split of fewer columns would not repay the merge.
MIN_SPLIT_WIDTH = 1024
MAX_SPLITS = 8
PREFETCH_ROW_BYTES = tl.constexpr(4096)
EXPAND_BLOCK_N = 64
# The one-token matmul holds a tile of B matrices of this rank in registers.
MAX_FUSED_RANK = 128


class ExpandOperands(NamedTuple):
    """The tensors of `_expand_kernel`."""

    out: Tensor
    base_output: Tensor
    shrunk: Tensor
    slots: Tensor
    lora_b: Tensor


@Launcher
def _shrink_one_token_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    prologue: Prologue,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiply one token by one row of its A matrices, which is in registers when the wait ends."""
    if USE_PDL:
        gdc_launch_dependents()
    out, slots, lora_a = operands
    slot, column = tl.load(slots), tl.arange(0, BLOCK)
    mask = column < WIDTH
    start = (slot.to(tl.int64) * NUM_ROWS + tl.program_id(0)) * WIDTH
    weights = tl.load(lora_a + start + column, mask & (slot >= 0), 0.0).to(tl.float32)
    if prologue.norm_weight is not None:
        norm_weight = tl.load(prologue.norm_weight + column, mask, 0.0)
    if USE_PDL:
        gdc_wait()
    x, scale = tl.load(prologue.x + column, mask, 0.0).to(tl.float32), 1.0
    if prologue.norm_weight is not None:  # The product need not wait for this sum.
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= pointwise.convert_weight(norm_weight, STAGES.norm_kind == "offset_rms")
    tl.store(out + tl.program_id(0), tl.sum(weights * x) * scale)


@Launcher
def _shrink_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    prologue: Prologue,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    width: tl.tensor,
    NUM_SLOTS: tl.constexpr,
    TILING: tl.constexpr,
    x_stride: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiply a tile of tokens by a tile of one slot's rows, in one split of the columns.

    The grid's second axis is the split. The last split to finish adds all of them, in order.
    """
    if USE_PDL:
        gdc_launch_dependents()
    out, slots, lora_a, partials, counters = operands
    has_offset: tl.constexpr = STAGES.norm_kind == "offset_rms"
    row_tiles: tl.constexpr = NUM_ROWS // TILING.weight_rows
    step: tl.constexpr = TILING.num_slices * TILING.block_k
    slot, tile = tl.program_id(0) % NUM_SLOTS, tl.program_id(0) // NUM_SLOTS
    token = tile // row_tiles * TILING.block_m + tl.arange(0, TILING.block_m)[:, None]
    token_slots = tl.load(slots + token, token < num_tokens, NUM_SLOTS)
    if (slot > 0) & (tl.max((token_slots == slot).to(tl.int32)) == 0):
        return
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    split_width = tl.cdiv(width, num_splits * step) * step
    first_column = split * split_width
    num_columns = tl.minimum(width - first_column, split_width)
    row = tile % row_tiles * TILING.weight_rows + tl.arange(0, TILING.weight_rows)
    weight_rows = lora_a + (slot * NUM_ROWS + row[:, None]).to(tl.int64) * width + first_column
    if USE_PDL:
        prefetch_rows(weight_rows, num_columns, PREFETCH_ROW_BYTES)
    norm = None
    if prologue.norm_weight is not None:
        norm = load_norm(prologue.norm_weight, eps, width, has_offset)
    token = token.to(tl.int64)
    x_rows, has_slot = prologue.x + token * x_stride + first_column, token_slots == slot
    if USE_PDL:
        gdc_wait()
    products = multiply_rows(x_rows, has_slot, weight_rows, num_columns, TILING, norm, has_offset)
    offsets = token * NUM_ROWS + row[None, :]
    if num_splits > 1:
        tl.store(partials + split * num_tokens * NUM_ROWS + offsets, products, has_slot)
        if not is_last_to_finish(counters + tl.program_id(0), num_splits):
            return
        products = tl.zeros_like(products)
        for index in tl.range(0, num_splits, num_stages=1):
            addresses = partials + index * num_tokens * NUM_ROWS + offsets
            products += tl.load(addresses, has_slot, 0.0, cache_modifier=".cg")
    tl.store(out + offsets, tl.where(has_slot, products, 0.0), tl.maximum(token_slots, 0) == slot)


@Launcher
def _expand_kernel(
    num_tokens: tl.tensor,
    operands: ExpandOperands,
    STAGES: tl.constexpr,
    num_outputs: tl.tensor,
    base_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add one slot's term to a tile of the base layer's output."""
    if USE_PDL:
        gdc_launch_dependents()
    slot = tl.program_id(0) % STAGES.lora.num_slots
    token = tl.program_id(0) // STAGES.lora.num_slots * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    token_slots = tl.load(operands.slots + token, token < num_tokens, STAGES.lora.num_slots)
    if (slot > 0) & (tl.max((token_slots == slot).to(tl.int32)) == 0):
        return
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (tl.maximum(token_slots, 0) == slot) & (column[None, :] < num_outputs)
    token = token.to(tl.int64)
    if USE_PDL:
        gdc_wait()
    base = tl.load(operands.base_output + token * base_stride + column[None, :], mask, 0.0)
    row, zeros = tl.minimum(column, num_outputs - 1), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    term = add_slot_term(zeros, operands, slot, token, token_slots == slot, row, STAGES)
    tl.store(operands.out + token * num_outputs + column[None, :], base.to(tl.float32) + term, mask)


def _get_block_m(num_tokens: int) -> int:
    return FEW_TOKENS if num_tokens <= MAX_DECODE_TOKENS else PREFILL_BLOCK_M


@cache
def _get_shrink_tiling(block_m: int, itemsize: int) -> Tiling:
    if block_m == FEW_TOKENS:
        return Tiling(RANK_ALIGNMENT, 128 // itemsize, 4, num_slices=4, num_stages=3)
    return Tiling(RANK_ALIGNMENT, 256 // itemsize, 4, 1, 3, block_m, tokens_first=True)


@cache
def _get_layout(num_slots: int, rank: int, slice_sizes: tuple[int, ...]) -> LoraLayout:
    starts = tuple(accumulate(slice_sizes[:-1]))
    return LoraLayout(num_slots, rank, next_power_of_2(rank), len(slice_sizes), starts)


def _run_shrink(
    prologue: Prologue, slots: Tensor, lora_a: Tensor, norm_kind: str = "rms", eps: float = 0.0
) -> Tensor:
    """Return `lora_shrink` of the input, after the RMSNorm of `prologue` if it has a weight."""
    x, (num_slots, num_rows, width) = prologue.x, lora_a.shape
    num_tokens, out = math.prod(x.shape[:-1]), x.new_empty(*x.shape[:-1], num_rows)
    scalars = eps, pointwise.get_stages(norm_kind), num_rows, width
    if num_tokens == 1 and width <= pointwise.MAX_WIDTH:
        block = next_power_of_2(width)
        records, num_warps = ((out, slots, lora_a), prologue), min(max(block // 1024, 4), 16)
        _shrink_one_token_kernel((num_rows, 1), 1, records, (*scalars, block), num_warps)
        return out
    tiling = _get_shrink_tiling(_get_block_m(num_tokens), x.itemsize)
    num_tiles = cdiv(num_tokens, tiling.block_m) * (num_rows // tiling.weight_rows)
    num_splits = 1
    if prologue.norm_weight is None and num_tiles * num_slots <= NUM_COUNTERS:
        num_idle = 2 * query_device().num_sms // num_tiles
        num_splits = max(min(width // MIN_SPLIT_WIDTH, num_idle, MAX_SPLITS), 1)
    partials = x.new_empty(num_splits * out.numel() if num_splits > 1 else 1, dtype=torch.float32)
    _shrink_kernel(
        (num_tiles * num_slots, num_splits),
        num_tokens,
        ((out, slots, lora_a, partials, get_counters(x.device)), prologue),
        (*scalars, num_slots, tiling, get_row_stride(x)),
        tiling.num_warps,
        tiling.num_stages,
    )
    return out


def shrink(x: Tensor, slots: Tensor, lora_a: Tensor) -> Tensor:
    """Run `fused.LORA_SHRINK`."""
    return _run_shrink(Prologue(x), slots, lora_a)


def expand(
    output: Tensor, shrunk: Tensor, slots: Tensor, lora_b: Tensor, slice_sizes: Sequence[int]
) -> Tensor:
    """Run `fused.LORA_EXPAND`. `shrunk` must be contiguous."""
    (num_outputs, num_slots, rank), num_tokens = lora_b.shape, math.prod(output.shape[:-1])
    operands = ExpandOperands(allocate_like(output), output, shrunk, slots, lora_b)
    layout, block_m = _get_layout(num_slots, rank, tuple(slice_sizes)), _get_block_m(num_tokens)
    grid = cdiv(num_tokens, block_m) * num_slots, cdiv(num_outputs, EXPAND_BLOCK_N)
    scalars = (
        pointwise.get_stages(lora=layout),
        num_outputs,
        get_row_stride(output),
        block_m,
        EXPAND_BLOCK_N,
    )
    # Without a limit, Blackwell's assembler spills to raise occupancy.
    max_registers = 255 if query_device().capability >= 100 else None
    _expand_kernel(grid, num_tokens, (operands,), scalars, max_registers=max_registers)
    return operands.out


def linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    norm_kind: str,
    norm_bias: Tensor | None,
    slots: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    slice_sizes: Sequence[int],
    gate_activation: str | None,
    residual: Tensor | None,
    factor: float,
) -> Tensor:
    """Run `fused.LORA_LINEAR`: one launch that shrinks, and the matmul, which expands."""
    prologue = Prologue(x, norm_weight, norm_bias)
    if (
        norm_weight is not None
        and not Matmul(prologue, weight, Epilogue(), pointwise.get_stages(norm_kind))
        .get_shape()
        .has_norm
    ):
        prologue = Prologue(pointwise.norm(x, norm_weight, eps, norm_kind, norm_bias))
    shrunk = _run_shrink(prologue, slots, lora_a, norm_kind, eps)
    layout = _get_layout(*lora_b.shape[1:], tuple(slice_sizes))
    is_gated = gate_activation is not None
    stages = pointwise.get_stages(norm_kind, gate_activation, is_gated, factor, layout)
    epilogue = Epilogue(bias, residual, shrunk=shrunk, slots=slots, lora_b=lora_b)
    return matmul.run_matmul(Matmul(prologue, weight, epilogue, stages, eps))


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels, or none if `config` has no LoRA."""
    if config.lora_config is None:
        return {}
    base = matmul.get_kernels(config)[fused.LINEAR]
    # As for the base matmul without a timing: Blackwell's tensor-core tiles were not measured.
    max_tokens = FEW_TOKENS if query_device().capability < 100 else 1
    is_too_large = config.lora_config.max_lora_rank > MAX_FUSED_RANK
    return {
        fused.LORA_SHRINK: Kernel(shrink, check_tokens=CHECK_TOKENS),
        fused.LORA_EXPAND: Kernel(expand, check_tokens=CHECK_TOKENS),
        fused.LORA_LINEAR: Kernel(
            linear,
            range_endpoints=tuple(end for end in base.range_endpoints if end <= max_tokens),
            get_unsupported_reason=base.get_unsupported_reason,
            disabled_reason=f"max_lora_rank exceeds {MAX_FUSED_RANK}" if is_too_large else None,
            check_tokens=(1, FEW_TOKENS),
        ),
    }

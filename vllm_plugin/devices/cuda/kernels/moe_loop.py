"""The inner loop of both MoE launches: a product with the matrices of the selected experts.

The distinct selected experts fill slots in ascending order. A slot's entry has the expert in its
high half and the mask of its tokens in the low half.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_plugin.devices.cuda.kernels.pointwise import FP8_MAX, MIN_SCALE
from vllm_plugin.devices.cuda.kernels.quantized_outputs import round_up_scales
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS

TOKEN_BITS = tl.constexpr(FEW_TOKENS)
# The columns that one iteration of a search for each token's largest input reads.
MAXIMUM_BLOCK = tl.constexpr(256)


class Operands(NamedTuple):
    """The tensors of one projection. Only FP8 matrices have more than `weight` and `hidden`.

    Attributes:
        input_scale: The static scale of the projection's input.
        hidden: The activations between the projections, as `[slots, tokens, width]`.
        row_weights: The routing weight of each row of `hidden`, which applies after quantisation.
        row_scales: For per-token input scaling, the scale of each row of `hidden`.
        counters: With `row_scales`, one counter per slot for `is_last_to_finish`.
    """

    weight: Tensor | None
    scales: Tensor | None
    input_scale: Tensor | None
    hidden: Tensor | None
    row_weights: Tensor | None
    row_scales: Tensor | None
    counters: Tensor | None


@triton.jit
def compute_token_scales(rows: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the dynamic FP8 scale of each of the `[tokens, 1]` row addresses `rows`."""
    maxima = tl.zeros((rows.shape[0], MAXIMUM_BLOCK), tl.float32)
    for start in tl.range(0, WIDTH, MAXIMUM_BLOCK, loop_unroll_factor=4):
        k = start + tl.arange(0, MAXIMUM_BLOCK)[None, :]
        values = tl.load(rows + k, is_row & (k < WIDTH), 0.0, cache_modifier=".cg")
        maxima = tl.maximum(maxima, tl.abs(values.to(tl.float32)))
    return tl.maximum(tl.max(maxima, 1, keep_dims=True) * (1 / FP8_MAX), MIN_SCALE)


@triton.jit
def _compute_group_scales(inputs: tl.tensor, MATMUL: tl.constexpr) -> tl.tensor:
    """Return the dynamic FP8 scales of `[slices, tokens, group]` float32 `inputs`."""
    scales = tl.maximum(tl.max(tl.abs(inputs), 2, keep_dims=True) * (1 / FP8_MAX), MIN_SCALE)
    if MATMUL.input_scaling == "group_ue8m0":
        scales = round_up_scales(scales)
    return scales


@triton.jit
def multiply_slots(
    operands: Operands,
    row: tl.tensor,
    x: tl.tensor,
    num_tokens: tl.tensor,
    entries: tl.tensor,
    num_slots: tl.tensor,
    MATMUL: tl.constexpr,
    IS_HIDDEN: tl.constexpr,
) -> tl.tensor:
    """Return the sum over slots of `x[slot] @ weight[expert, row].T`, as `[tokens, rows]`.

    Args:
        x: The address of the `[slots, num_tokens, width]` input. Unselected rows are not read.
        entries: The address of the slots' entries, or if `num_slots` is None the only entry.
        IS_HIDDEN: Whether `x` is `operands.hidden`, to which the row weights and scales belong.
    """
    width: tl.constexpr = MATMUL.width
    block_k: tl.constexpr = MATMUL.block_k
    num_slices: tl.constexpr = MATMUL.num_slices
    num_chunks: tl.constexpr = (width + block_k - 1) // block_k
    # Triton divides the stages between the load of an entry and the loads that depend on it.
    num_stages: tl.constexpr = MATMUL.num_stages if num_slots is None else 2 * MATMUL.num_stages - 1
    num_items = num_chunks if num_slots is None else num_slots * num_chunks
    row, token = row[None, :, None], tl.arange(0, MATMUL.block_m)[None, :, None]
    if MATMUL.input_scaling == "static":
        fixed_scales = tl.load(operands.input_scale) + tl.zeros(token.shape, tl.float32)
    elif MATMUL.input_scaling == "token" and not IS_HIDDEN:
        x_row = tl.arange(0, MATMUL.block_m)[:, None]
        is_row = (entries >> x_row) & 1 != 0
        fixed_scales = compute_token_scales(x + x_row * width, is_row, width)[None, :, :]
    result = tl.zeros((num_slices, row.shape[1], token.shape[1]), tl.float32)
    for start in tl.range(0, num_items, num_slices, num_stages=num_stages):
        item = start + tl.arange(0, num_slices)[:, None, None]
        if num_slots is None:
            entry, slot, first_k = entries, 0, item * block_k
            is_item = item < num_items
        else:
            slot, first_k = item // num_chunks, item % num_chunks * block_k
            entry = tl.load(entries + slot, item < num_items, 0)
            is_item = entry != 0
        k = first_k + tl.arange(0, block_k)[None, None, :]
        mask = is_item & (k < width)
        first_row = (entry >> TOKEN_BITS) * MATMUL.num_rows
        matrix = operands.weight + first_row.to(tl.int64) * width
        tile = tl.load(matrix + (row * width + k), mask, 0.0, eviction_policy="evict_first")
        is_selected = (entry >> token) & 1 != 0
        input_row = slot * num_tokens + token
        inputs = tl.load(x + input_row * width + k, mask & is_selected, 0.0)
        if operands.scales is None:
            result = tl.dot(tile, tl.trans(inputs, 0, 2, 1), result)
        else:
            index = (first_row + row) // MATMUL.scale_rows * (width // MATMUL.scale_columns)
            scale = tl.load(operands.scales + index + first_k // MATMUL.scale_columns, is_item, 0.0)
            values = inputs.to(tl.float32)
            if MATMUL.input_scaling == "group" or MATMUL.input_scaling == "group_ue8m0":
                factors = _compute_group_scales(values, MATMUL)
            elif MATMUL.input_scaling == "token" and IS_HIDDEN:
                factors = tl.load(operands.row_scales + input_row, is_selected, 1.0)
            else:
                factors = fixed_scales
            # The conversion saturates, and float16 represents every FP8 value.
            values = (values * tl.div_rn(1.0, factors)).to(tl.float8e4nv).to(tl.float16)
            if IS_HIDDEN:
                factors *= tl.load(operands.row_weights + input_row, is_selected, 0.0)
            products = tl.dot(tile.to(tl.float16), tl.trans(values, 0, 2, 1))
            result += products * scale * tl.trans(factors, 0, 2, 1)
    return tl.trans(tl.sum(result, 0))

"""An MoE layer's experts for a few tokens, in two launches that read each selected expert once.

Every program of the first launch repeats the routing, which takes less time than a launch would.
No sum is split across programs, so the order of additions never varies.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import moe_tilings
from vllm_plugin.devices.cuda.kernels.launch import (
    Launcher,
    get_counters,
    get_row_stride,
    is_last_to_finish,
    prefetch,
    query_device,
)
from vllm_plugin.devices.cuda.kernels.moe_loop import (
    TOKEN_BITS,
    Operands,
    compute_token_scales,
    multiply_slots,
)
from vllm_plugin.devices.cuda.kernels.moe_routing import route_tokens
from vllm_plugin.devices.cuda.kernels.moe_tilings import MoeTiling
from vllm_plugin.devices.cuda.kernels.pointwise import apply_activation
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS
from vllm_plugin.ops.moe_layer import ExpertLayout, ExpertWeights, Routing

# The columns that one iteration of a shared expert's gate reads.
GATE_BLOCK = tl.constexpr(512)


class GateUpInputs(NamedTuple):
    """The other tensors of `_gate_up_kernel`. It writes `slots`: a count, then the entries."""

    x: Tensor
    logits: Tensor
    score_bias: Tensor | None
    expert_scales: Tensor | None
    is_padding: Tensor
    shared_gate: Tensor | None
    down_weight: Tensor
    slots: Tensor


@triton.jit
def _store_activation(
    operands: Operands,
    x: tl.tensor,
    num_tokens: tl.tensor,
    tile: tl.tensor,
    slot: tl.tensor,
    entry: tl.tensor,
    token_weights: tl.tensor,
    LAYOUT: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    """Store one tile of a slot's `activation(gate) * up * token_weights`, for its tokens.

    For FP8 matrices, `token_weights` go to `operands.row_weights` instead.
    """
    width: tl.constexpr = MATMUL.num_rows // 2
    block_n: tl.constexpr = MATMUL.block_n // 2
    lane = tl.arange(0, 2 * block_n)  # Gate and up rows alternate.
    n = tl.minimum(tile * block_n + lane // 2, width - 1)
    run = n // LAYOUT.run_length * 2 + (1 - lane % 2 if LAYOUT.is_up_first else lane % 2)
    row = run * LAYOUT.run_length + n % LAYOUT.run_length
    products = multiply_slots(operands, row, x, num_tokens, entry, None, MATMUL, False)
    gate, up = tl.split(tl.reshape(products, (products.shape[0], block_n, 2)))
    values = apply_activation(gate, LAYOUT) * up
    token, column = tl.arange(0, MATMUL.block_m)[:, None], tile * block_n + tl.arange(0, block_n)
    hidden_row, is_selected = slot * num_tokens + token, (entry >> token) & 1 != 0
    if operands.row_weights is None:
        values *= token_weights[:, None]
    else:
        is_writer = is_selected & (tile == 0)
        tl.store(operands.row_weights + hidden_row, token_weights[:, None], is_writer)
    hidden = operands.hidden + hidden_row * width
    tl.store(hidden + column[None, :], values, is_selected & (column[None, :] < width))
    if operands.row_scales is not None:  # noqa: SIM102 (only this condition is a constexpr)
        if is_last_to_finish(operands.counters + slot, (width + block_n - 1) // block_n):
            scales = compute_token_scales(hidden, is_selected, width)
            tl.store(operands.row_scales + hidden_row, scales, is_selected)


@triton.jit
def _compute_shared_weights(
    inputs: GateUpInputs, num_tokens: tl.tensor, MATMUL: tl.constexpr
) -> tl.tensor:
    """Return each token's weight for the shared expert."""
    token = tl.arange(0, MATMUL.block_m)[:, None]
    weights = tl.full((token.shape[0],), 1.0, tl.float32)
    if inputs.shared_gate is not None:
        products = tl.zeros((token.shape[0], GATE_BLOCK), tl.float32)
        for start in range(0, MATMUL.width, GATE_BLOCK):
            k = start + tl.arange(0, GATE_BLOCK)[None, :]
            mask = k < MATMUL.width
            x = tl.load(inputs.x + token * MATMUL.width + k, mask & (token < num_tokens), 0.0)
            products += x.to(tl.float32) * tl.load(inputs.shared_gate + k, mask, 0.0).to(tl.float32)
        weights = tl.sigmoid(tl.sum(products, 1))
    return weights


@triton.jit
def _prefetch_down(
    weight: tl.tensor, expert: tl.tensor, tile: tl.tensor, MATMUL: tl.constexpr
) -> None:
    """Prefetch this gate and up tile's share of an expert's down projection, 64 bytes at a time."""
    size: tl.constexpr = MATMUL.num_rows // 2 * MATMUL.width
    share: tl.constexpr = MATMUL.block_n // 2 * MATMUL.width
    step: tl.constexpr = 512 // weight.dtype.element_ty.primitive_bitwidth
    for start in range(0, share, 256 * step):
        offset = tl.minimum(tile * share + start + tl.arange(0, 256) * step, size - 1)
        prefetch(weight + expert.to(tl.int64) * size + offset)


@Launcher
def _gate_up_kernel(
    num_tokens: tl.tensor,
    inputs: GateUpInputs,
    routed: Operands,
    shared: Operands,
    ROUTING: tl.constexpr,
    LAYOUT: tl.constexpr,
    MATMUL: tl.constexpr,
    SHARED_LAYOUT: tl.constexpr,
    SHARED_MATMUL: tl.constexpr,
    PREFETCH_SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Route, and compute one tile of one slot's activations. The shared expert's come first."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
    block_m: tl.constexpr = MATMUL.block_m
    num_experts: tl.constexpr = LAYOUT.num_experts
    num_tiles: tl.constexpr = (MATMUL.num_rows + MATMUL.block_n - 1) // MATMUL.block_n
    shared_tiles: tl.constexpr = (SHARED_MATMUL.num_rows + MATMUL.block_n - 1) // MATMUL.block_n
    program = tl.program_id(0) - shared_tiles
    if program >= 0:
        slot, tile = program // num_tiles, program % num_tiles
        expert, tokens, weights = route_tokens(
            inputs.logits,
            inputs.score_bias,
            inputs.is_padding,
            num_tokens,
            ROUTING,
            num_experts,
            block_m,
        )
        if inputs.expert_scales is not None:
            scales = tl.load(inputs.expert_scales + expert, expert < num_experts, 0.0)
            weights *= scales.to(tl.float32)[None, :]
        is_used = (tokens != 0).to(tl.int32)
        is_own = (tokens != 0) & (tl.cumsum(is_used) == slot + 1)
        entry = tl.sum(tl.where(is_own, expert << TOKEN_BITS | tokens, 0))
        if tile == 0:
            tl.store(inputs.slots + 1 + slot, entry)
        if program == 0:
            tl.store(inputs.slots, tl.sum(is_used))
        if entry != 0:
            own_weights = tl.sum(tl.where(is_own[None, :], weights, 0.0), 1)
            _store_activation(
                routed, inputs.x, num_tokens, tile, slot, entry, own_weights, LAYOUT, MATMUL
            )
            if slot < PREFETCH_SLOTS:
                _prefetch_down(inputs.down_weight, entry >> TOKEN_BITS, tile, MATMUL)
    elif shared.weight is not None:
        _store_activation(
            shared,
            inputs.x,
            num_tokens,
            tl.program_id(0),
            0,
            (1 << num_tokens) - 1,
            _compute_shared_weights(inputs, num_tokens, SHARED_MATMUL),
            SHARED_LAYOUT,
            SHARED_MATMUL,
        )


@Launcher
def _down_kernel(
    num_tokens: tl.tensor,
    tensors: tl.tuple,
    routed: Operands,
    shared: Operands,
    residual_stride: tl.tensor,
    FACTOR: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    MATMUL: tl.constexpr,
    SHARED_MATMUL: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sum some output columns over all slots. `NUM_SLOTS` is None unless the count is fixed."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
    out, residual, slots = tensors
    n = tl.program_id(0) * MATMUL.block_n + tl.arange(0, MATMUL.block_n)
    row, token = tl.minimum(n, MATMUL.num_rows - 1), tl.arange(0, MATMUL.block_m)[:, None]
    mask = (token < num_tokens) & (n[None, :] < MATMUL.num_rows)
    if residual is not None:
        addend = tl.load(residual + token * residual_stride + n[None, :], mask)
    num_slots = tl.load(slots) if NUM_SLOTS is None else NUM_SLOTS
    result = multiply_slots(
        routed, row, routed.hidden, num_tokens, slots + 1, num_slots, MATMUL, True
    )
    if shared.weight is not None:
        entry = (1 << num_tokens) - 1
        result += multiply_slots(
            shared, row, shared.hidden, num_tokens, entry, None, SHARED_MATMUL, True
        )
    result *= FACTOR
    if residual is not None:
        result += addend.to(tl.float32)
    tl.store(out + token * MATMUL.num_rows + n[None, :], result, mask)


def _allocate_hidden(
    x: Tensor, num_slots: int, width: int, input_scaling: str | None, first_counter: int
) -> tuple[Tensor | None, ...]:
    """Return the fields of `Operands` from `hidden` on, which both projections share."""
    allocate_rows = partial(x.new_empty, num_slots, len(x), dtype=torch.float32)
    is_per_token = input_scaling == "token"
    return (
        x.new_empty(num_slots, len(x), width) if width else None,
        allocate_rows() if input_scaling else None,
        allocate_rows() if is_per_token else None,
        get_counters(x.device)[first_counter:] if is_per_token else None,
    )


def moe_decode(
    x: Tensor,
    logits: Tensor,
    residual: Tensor | None,
    factor: float,
    routing: Routing,
    layout: ExpertLayout,
    weights: ExpertWeights,
    tiling: tuple[int, ...] | None = None,
) -> Tensor:
    """Run `fused.MOE_DECODE`."""
    (num_tokens, hidden_size), shared_width = x.shape, layout.shared_width
    if num_tokens > FEW_TOKENS:
        raise ValueError(f"num_tokens={num_tokens} exceeds the MoE kernels' limit {FEW_TOKENS}")
    shape = num_tokens == 1, hidden_size, layout
    tiling = MoeTiling._make(tiling or moe_tilings.get_default_tiling(*shape, query_device()))
    gate_up, down, shared_gate_up, shared_down = moe_tilings.plan_matmuls(*shape, tiling)
    num_slots = min(num_tokens * routing.top_k, layout.num_experts)
    slots = x.new_empty(1 + num_slots, dtype=torch.int32)
    hidden = _allocate_hidden(x, num_slots, layout.expert_width, layout.input_scaling, 0)
    # The offset is the same for every `num_tokens`, because Triton specialises on its alignment.
    shared_hidden = _allocate_hidden(
        x, 1, shared_width, layout.shared_input_scaling, layout.num_experts
    )

    routing_inputs = x, logits, weights.score_bias, weights.expert_scales, weights.is_padding
    records: tuple[tuple[Tensor | None, ...], ...] = (
        GateUpInputs(*routing_inputs, weights.shared_gate, weights.down, slots),
        Operands(weights.gate_up, weights.gate_up_scales, weights.gate_up_input_scale, *hidden),
        Operands(
            weights.shared_gate_up,
            weights.shared_gate_up_scales,
            weights.shared_gate_up_input_scale,
            *shared_hidden,
        ),
    )
    shared_layout = ExpertLayout(1, shared_width, shared_width)
    scalars = routing, layout, gate_up, shared_layout, shared_gate_up, tiling.prefetch_slots
    num_programs = num_slots * cdiv(gate_up.num_rows, gate_up.block_n)
    num_programs += cdiv(shared_gate_up.num_rows, gate_up.block_n)
    # Without a limit, Blackwell's assembler spills in this variant to raise occupancy.
    limit = 255 if layout.has_expert_scales and query_device().capability == 100 else None
    _gate_up_kernel((num_programs, 1), num_tokens, records, scalars, gate_up.num_slices, 1, limit)

    out = torch.empty_like(x)
    records = (
        (out, residual, slots),
        Operands(weights.down, weights.down_scales, weights.down_input_scale, *hidden),
        Operands(
            weights.shared_down,
            weights.shared_down_scales,
            weights.shared_down_input_scale,
            *shared_hidden,
        ),
    )
    fixed_slots = num_slots if num_tokens == 1 else None
    down_scalars = get_row_stride(residual), factor, fixed_slots, down, shared_down
    grid = cdiv(hidden_size, down.block_n), 1
    _down_kernel(grid, num_tokens, records, down_scalars, down.num_slices)
    return out

"""The decode step of a Gated DeltaNet layer in one launch, and the output gates of heads."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels import launch
from vllm_plugin.devices.cuda.kernels.launch import (
    Launcher,
    is_last_to_finish,
    prefetch,
    query_device,
)
from vllm_plugin.ops import fused, gated_delta
from vllm_plugin.ops.gated_delta import DeltaStates, DeltaWeights
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

# One program holds a head's whole state in registers, because the norm needs all its rows.
MAX_HEAD_SIZE = 128
# A warp's share of the state, and a thread's register limit. Two programs then fit an SM, so that
# one computes while the other waits for memory. The code for sm_100 would spill with the default.
WARP_BUDGETS = {100: (4096, 255)}
DEFAULT_WARP_BUDGET = 2048, 128
# A larger batch is bound by its states' memory traffic, so fusion would save nothing.
MAX_REQUESTS = 64
GATE_TILE_SIZE = 1024
L2_NORM_EPS = tl.constexpr(gated_delta.L2_NORM_EPS)


class DecodeTensors(NamedTuple):
    """The tensors of `_decode_delta_kernel`: those of its op, and `launch.get_counters`."""

    qkvz: Tensor
    ba: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor
    recurrent_state: Tensor
    state_indices: Tensor
    output: Tensor
    counters: Tensor


class LayerShape(NamedTuple):
    """The constexpr sizes of a layer. `block` is a power of 2 that holds either head size."""

    num_key_heads: int
    group_size: int
    key_size: int
    value_size: int
    num_taps: int
    block: int
    interleaved: bool


@triton.jit
def _locate_operands(head: tl.tensor, part: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return where a value head's operands start.

    Args:
        part: For each element, 0 to 3 for the query, the key, the value and `z`.

    Returns:
        Each part's first channel and its first column of `qkvz`, then the columns of `b` and `a`.
    """
    K: tl.constexpr = SHAPE.key_size
    V: tl.constexpr = SHAPE.value_size
    NUM_GROUPS: tl.constexpr = SHAPE.num_key_heads
    GROUP_SIZE: tl.constexpr = SHAPE.group_size
    group, member = head // GROUP_SIZE, head % GROUP_SIZE
    value_head = (part - 2) * NUM_GROUPS * GROUP_SIZE + head
    channel = tl.where(
        part < 2, (part * NUM_GROUPS + group) * K, 2 * NUM_GROUPS * K + value_head * V
    )
    if SHAPE.interleaved:
        offset = tl.where(part < 2, part * K, 2 * K + ((part - 2) * GROUP_SIZE + member) * V)
        column = group * 2 * (K + GROUP_SIZE * V) + offset
        b_column = group * 2 * GROUP_SIZE + member
        a_column = b_column + GROUP_SIZE
    else:
        column, b_column, a_column = channel, head, head + NUM_GROUPS * GROUP_SIZE
    return channel, column, b_column, a_column


def _decode_delta_kernel(
    num_requests: tl.tensor,
    t: DecodeTensors,
    qkvz_stride: tl.tensor,
    ba_stride: tl.tensor,
    conv_stride: tl.tensor,
    state_stride: tl.tensor,
    index_stride: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
    STATE_DTYPES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Advance one value head of one request. `STATE_DTYPES` only selects the compiled variant."""
    if USE_PDL:
        gdc_launch_dependents()
    K: tl.constexpr = SHAPE.key_size
    V: tl.constexpr = SHAPE.value_size
    BLOCK: tl.constexpr = SHAPE.block
    NUM_STORED: tl.constexpr = SHAPE.num_taps - 1
    NUM_HEADS: tl.constexpr = SHAPE.num_key_heads * SHAPE.group_size
    NUM_CHANNELS: tl.constexpr = 2 * SHAPE.num_key_heads * K + NUM_HEADS * V
    request, head = tl.program_id(0) // NUM_HEADS, tl.program_id(0) % NUM_HEADS
    block = tl.load(t.state_indices + request * index_stride).to(tl.int64)
    # The four parts are one vector. Triton would repeat a smaller load in each of the state's
    # layouts, and a tile of taps would impose its layout on the state. Either spills registers.
    part, index = tl.arange(0, 4 * BLOCK) // BLOCK, tl.arange(0, 4 * BLOCK) % BLOCK
    channel, column, b_column, a_column = _locate_operands(head, part, SHAPE)
    mask = index < tl.where(part < 2, K, V)
    is_convolved, is_gate = mask & (part < 3), mask & (part == 3)
    taps = t.conv_weight + (channel + index) * SHAPE.num_taps
    last_tap = tl.load(taps + NUM_STORED, is_convolved, 1.0).to(tl.float32)
    factor = tl.load(t.norm_weight + index, is_gate, 1.0).to(tl.float32)
    a_log, dt_bias = tl.load(t.a_log + head), tl.load(t.dt_bias + head)
    head_state = t.recurrent_state + block * state_stride + head * (V * K)
    if USE_PDL:
        prefetch(head_state + tl.minimum(tl.arange(0, 4 * BLOCK) * 32, V * K - 1))
        gdc_wait()

    output_row = t.output + tl.program_id(0) * V
    if block == 0:
        tl.store(output_row + index, 0.0, is_gate)
        return
    history = t.conv_state + block * conv_stride + channel + index
    current = tl.load(t.qkvz + request * qkvz_stride + column + index, mask, 0.0).to(tl.float32)
    b = tl.load(t.ba + request * ba_stride + b_column).to(tl.float32)
    a = tl.load(t.ba + request * ba_stride + a_column).to(tl.float32) + dt_bias.to(tl.float32)
    total = current * last_tap
    window = (current,)  # The convolution's inputs, newest first.
    for tap in tl.static_range(NUM_STORED - 1, -1, -1):
        stored = tl.load(history + tap * NUM_CHANNELS, is_convolved, 0.0).to(tl.float32)
        total += stored * tl.load(taps + tap, is_convolved, 0.0).to(tl.float32)
        window += (stored,)  # type: ignore[assignment]
    row = tl.arange(0, BLOCK)
    state_pointers = head_state + row[:, None] * K + row[None, :]
    state_mask = (row < V)[:, None] & (row < K)[None, :]
    state = tl.load(state_pointers, state_mask, 0.0).to(tl.float32)
    # Several threads may load one element, and all must have done so before it is overwritten.
    tl.debug_barrier()
    if SHAPE.group_size > 1:  # The last head of a group stores the query's and the key's inputs.
        counter = t.counters + tl.program_id(0) // SHAPE.group_size
        is_convolved &= (part == 2) | is_last_to_finish(counter, SHAPE.group_size)
    for age in tl.static_range(NUM_STORED):
        tl.store(history + (NUM_STORED - 1 - age) * NUM_CHANNELS, window[age], is_convolved)

    activated = total * tl.sigmoid(total) * factor
    query_and_key, value_and_gate = tl.split(
        tl.permute(tl.reshape(activated, 2, 2, BLOCK), 2, 1, 0)
    )
    query, key = tl.split(query_and_key)
    query *= tl.rsqrt((tl.sum(query * query) + L2_NORM_EPS) * K)
    key *= tl.rsqrt(tl.sum(key * key) + L2_NORM_EPS)
    softplus = tl.where(a > 20.0, a, tl.log(1.0 + tl.exp(tl.minimum(a, 20.0))))
    state *= tl.exp(-tl.exp(a_log) * softplus)
    delta = tl.split(value_and_gate)[0] - tl.sum(state * key[None, :], 1)
    state += delta[:, None] * (key * tl.sigmoid(b))[None, :]
    tl.store(state_pointers, state, state_mask)
    output = tl.sum(state * query[None, :], 1)
    scale = tl.rsqrt(tl.sum(output * output) / V + eps)
    repeated = tl.reshape(tl.broadcast_to(output[None, :], 4, BLOCK), 4 * BLOCK)
    tl.store(output_row + index, activated * scale * repeated, is_gate)


_launch_decode = Launcher(_decode_delta_kernel, do_not_specialize=["index_stride"])


def gated_delta_decode(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, output: Tensor
) -> None:
    """Run `fused.GATED_DELTA_DECODE`."""
    _, num_heads, value_size, key_size = states.recurrent_state.shape
    num_key_heads, num_taps = states.num_key_heads, weights.conv_weight.shape[1]
    block, group_size = next_power_of_2(max(key_size, value_size)), num_heads // num_key_heads
    shape = LayerShape(
        num_key_heads, group_size, key_size, value_size, num_taps, block, weights.interleaved
    )
    counters = launch.get_counters(qkvz.device)
    tensors = DecodeTensors._make((qkvz, ba, *weights[:4], *states, output, counters))
    strides = (x.stride(0) for x in (qkvz, ba, *states))
    dtypes = f"{states.conv_state.dtype} {states.recurrent_state.dtype}"
    warp_share, max_registers = WARP_BUDGETS.get(query_device().capability, DEFAULT_WARP_BUDGET)
    _launch_decode(
        (len(qkvz) * num_heads, 1),
        len(qkvz),
        (tensors,),
        (*strides, weights.eps, shape, dtypes),
        num_warps=cdiv(block * block, warp_share),
        max_registers=max_registers,
    )


class GateTensors(NamedTuple):
    """The tensors of `_gate_kernel`. `output` may be `x`."""

    x: Tensor
    gate: Tensor
    norm_weight: Tensor | None
    output: Tensor


@Launcher
def _gate_kernel(
    num_rows: tl.tensor,
    t: GateTensors,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Gate `BLOCK_ROWS` heads: with a `norm_weight` as `gated_norm`, otherwise as `sigmoid_mul`."""
    if USE_PDL:
        gdc_launch_dependents()
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    token, head = (row // NUM_HEADS).to(tl.int64), row % NUM_HEADS
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    if t.norm_weight is not None:
        weight = tl.load(t.norm_weight + column, column < WIDTH, 0.0)
    if USE_PDL:
        gdc_wait()
    x = tl.load(t.x + token * x_stride + head * WIDTH + column, mask, 0.0).to(tl.float32)
    gate = tl.load(t.gate + token * gate_stride + head * gate_head_stride + column, mask, 0.0)
    gate = gate.to(tl.float32)
    if t.norm_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * weight.to(tl.float32) * gate
    tl.store(t.output + row.to(tl.int64) * WIDTH + column, x * tl.sigmoid(gate), mask)


def _run_gate(tensors: GateTensors, eps: float = 0.0) -> Tensor:
    num_tokens, num_heads, width = tensors.x.shape
    num_rows, block = num_tokens * num_heads, next_power_of_2(width)
    block_rows = cdiv(GATE_TILE_SIZE, block)
    strides = tensors.x.stride(0), *tensors.gate.stride()[:2]
    scalars = *strides, eps, num_heads, width, block_rows, block
    _gate_kernel((cdiv(num_rows, block_rows), 1), num_rows, (tensors,), scalars)
    return tensors.output


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """Run `fused.SIGMOID_MUL`."""
    return _run_gate(GateTensors(x, gate, None, launch.allocate_like(x)))


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    """Run `fused.GATED_NORM`."""
    _run_gate(GateTensors(x, gate, weight, x), eps)


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels."""
    # The check makes the third row a padding row.
    tokens = (5,)
    return {
        fused.GATED_DELTA_DECODE: Kernel(gated_delta_decode, (MAX_REQUESTS,), check_tokens=tokens),
        fused.GATED_NORM: Kernel(gated_norm, check_tokens=tokens),
        fused.SIGMOID_MUL: Kernel(sigmoid_mul, check_tokens=tokens),
    }

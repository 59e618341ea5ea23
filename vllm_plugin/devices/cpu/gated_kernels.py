"""The kernels of Gated DeltaNet and gated attention, which follow the rules of `kernels.py`."""

import torch
from torch import Tensor

from vllm_plugin.devices.cpu import native
from vllm_plugin.devices.cpu.operands import (
    create_layout_error,
    get_address,
    get_context,
    get_heads,
    get_rows,
)
from vllm_plugin.ops.gated_delta import DeltaStates, DeltaWeights


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """Run `fused.SIGMOID_MUL`."""
    if (gate.dtype, gate.shape, gate.device, gate.stride(2)) != (x.dtype, x.shape, x.device, 1):
        raise create_layout_error(gate, f"{x.dtype} {tuple(x.shape)}, last stride 1")
    out = x.new_empty(x.shape)
    native.launch_kernel(
        native.load_library().splice_sigmoid_mul,
        *get_context(x),
        *x.shape,
        *get_heads(x, x.dtype, x.shape),
        gate.data_ptr(),
        *gate.stride()[:2],
        out.data_ptr(),
    )
    return out


def _get_state(cache: Tensor, *shape: int) -> tuple[int, int, int]:
    """Return the address, dtype and block stride of a recurrent state's cache."""
    if cache.shape == shape and cache[0].is_contiguous() and cache.is_cpu:
        return cache.data_ptr(), get_context(cache)[0], cache.stride(0)
    raise create_layout_error(cache, f"{shape}, with contiguous blocks")


def gated_delta(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: DeltaStates,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
) -> None:
    """Run `fused.GATED_DELTA`."""
    dtype, num_tokens, num_requests = qkvz.dtype, len(qkvz), len(seq_lens)
    num_blocks, num_heads, value_size, key_size = state_shape = states.recurrent_state.shape
    num_key_heads, num_taps = states.num_key_heads, weights.conv_weight.shape[1]
    if num_key_heads < 1 or num_heads % num_key_heads:
        raise ValueError(f"{num_heads=} is not a multiple of {num_key_heads=}")
    num_channels = 2 * num_key_heads * key_size + num_heads * value_size
    native.launch_kernel(
        native.load_library().splice_gated_delta,
        *get_context(qkvz),
        num_tokens,
        num_key_heads,
        num_heads,
        key_size,
        value_size,
        num_taps,
        *get_rows(qkvz, dtype, (num_tokens, num_channels + num_heads * value_size)),
        *get_rows(ba, dtype, (num_tokens, 2 * num_heads)),
        int(weights.interleaved),
        get_address(weights.conv_weight, dtype, num_channels, num_taps),
        get_address(weights.dt_bias, dtype, num_heads),
        get_address(weights.a_log, torch.float32, num_heads),
        get_address(weights.norm_weight, dtype, value_size),
        weights.eps,
        num_blocks,
        *_get_state(states.conv_state, num_blocks, num_taps - 1, num_channels),
        *_get_state(states.recurrent_state, *state_shape),
        num_requests,
        get_address(states.state_indices, torch.int32, num_requests),
        get_address(query_start_loc, torch.int32, num_requests + 1),
        get_address(seq_lens, torch.int32, num_requests),
        get_address(output, dtype, num_tokens, num_heads, value_size),
    )

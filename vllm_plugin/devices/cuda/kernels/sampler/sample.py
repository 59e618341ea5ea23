"""Sample a token for each row of logits, in three launches."""

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels.launch import get_row_stride, query_device
from vllm_plugin.devices.cuda.kernels.sampler.finish import finish_sampling_kernel
from vllm_plugin.devices.cuda.kernels.sampler.records import (
    Advance,
    Batch,
    LogitBias,
    Logprobs,
    Parameters,
    Penalties,
)
from vllm_plugin.devices.cuda.kernels.sampler.request import MAX_SELECTED
from vllm_plugin.devices.cuda.kernels.sampler.scan import scan_logits_kernel
from vllm_plugin.devices.cuda.kernels.sampler.select import select_tokens_kernel
from vllm_plugin.devices.cuda.kernels.sampler.workspace import (
    CHUNK_SIZE,
    MAX_CHUNKS,
    count_chunks,
    count_groups,
    get_workspace_size,
)

MAX_VOCAB_SIZE = MAX_CHUNKS.value * CHUNK_SIZE.value
SCAN_WARPS, SELECT_WARPS, FINISH_WARPS = 8, 8, 8
# With these limits per thread, an SM runs 2 programs of either launch.
SCAN_REGISTERS, FINISH_REGISTERS = 128, 128
MAX_REGISTERS = 255
# Most programs of the third launch exit at once, so more than an SM runs would only add latency.
SCAN_PROGRAMS_PER_SM, FINISH_PROGRAMS_PER_SM = 4, 2
_NO_ADVANCE = Advance._make([None] * len(Advance._fields))


def _check_layouts(logits: Tensor, penalties: Penalties, logprobs: Logprobs) -> None:
    """Raise `ValueError` for tensors that the kernels would index incorrectly."""
    vocab_size, column_count = logits.shape[1], logprobs.token_ids.shape[1]
    if vocab_size > MAX_VOCAB_SIZE:
        raise ValueError(f"vocab_size={vocab_size} exceeds the sampler's limit {MAX_VOCAB_SIZE}")
    if logits.stride(1) != 1:
        raise ValueError(f"logits has strides {logits.stride()}, but its rows must be contiguous")
    if (width := penalties.output_bin_counts.shape[1]) != vocab_size:
        raise ValueError(f"output_bin_counts has {width} columns, but vocab_size={vocab_size}")
    if column_count > MAX_SELECTED.value + 1:
        raise ValueError(
            f"logprobs has {column_count} columns; the limit is {MAX_SELECTED.value + 1}"
        )
    if len(strides := {tensor.stride(0) for tensor in logprobs}) > 1:
        raise ValueError(f"the tensors of logprobs have different row strides: {sorted(strides)}")


def _get_grid(row_count: int, vocab_size: int, programs_per_sm: int) -> tuple[int, int]:
    """Return a grid that splits each row until the GPU has `programs_per_sm` programs per SM."""
    split_count = cdiv(programs_per_sm * query_device().num_sms, max(row_count, 1))
    return row_count, min(split_count, count_chunks(vocab_size))


def sample_tokens(
    logits: Tensor,
    req_indices: Tensor,
    positions: Tensor,
    parameters: Parameters,
    bias: LogitBias,
    penalties: Penalties,
    logprobs: Logprobs,
    advance: Advance | None = None,
    maxima: Tensor | None = None,
) -> Tensor:
    """Return the int64 token that vLLM's sampler gives for each row of `logits`.

    The kernels read each request's parameters on the device, so the launches do not depend on
    them. They read `req_indices` and the per-request scalars before `gdc_wait`, so the preceding
    kernel must not write those.

    Args:
        logits: `[rows, vocab_size]`, in any float dtype. They are not modified. NaN counts as -inf.
        req_indices: The request index of each row. A row with -1 gets token 0 and updates nothing.
        positions: The position of each row's input token.
        logprobs: Receives the rows whose `parameters.num_logprobs` is not negative.
        advance: If given, it is updated for the next decode step, as are `positions` and
            `penalties.output_bin_counts`.
        maxima: The group maxima of `logits`, from `lm_head.compute_logits`.
    """
    _check_layouts(logits, penalties, logprobs)
    row_count, vocab_size = logits.shape
    has_maxima = maxima is not None
    if maxima is None:
        maxima = logits.new_empty((row_count, count_groups(vocab_size)), dtype=torch.float32)
    workspace = logits.new_empty((row_count, get_workspace_size(vocab_size)), dtype=torch.float32)
    sampled = logits.new_empty(row_count, dtype=torch.int64)
    batch = Batch(logits, req_indices, positions, maxima, workspace, sampled)
    inputs, advance = (batch, parameters, bias, penalties), advance or _NO_ADVANCE
    strides = logits.stride(0), logprobs.token_ids.stride(0)

    grid = _get_grid(row_count, vocab_size, SCAN_PROGRAMS_PER_SM)
    scalars: tuple[int, ...] = logits.stride(0), vocab_size, has_maxima
    scan_logits_kernel(grid, row_count, inputs, scalars, SCAN_WARPS, max_registers=SCAN_REGISTERS)

    scalars = *strides, logprobs.token_ids.shape[1], vocab_size
    select_tokens_kernel((row_count, 2), row_count, (*inputs, logprobs), scalars, SELECT_WARPS)

    grid = _get_grid(row_count, vocab_size, FINISH_PROGRAMS_PER_SM)
    records = *inputs, logprobs, advance
    scalars = *strides, get_row_stride(advance.all_token_ids), vocab_size
    # Other sizes are loaded one logit at a time, which takes more registers than the limit.
    registers = FINISH_REGISTERS if vocab_size % 16 == 0 else MAX_REGISTERS
    finish_sampling_kernel(grid, row_count, records, scalars, FINISH_WARPS, max_registers=registers)
    return sampled

"""The first launch: read each row once, in parallel, and reduce it to what its request needs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_plugin.devices.cuda.kernels.launch import Launcher
from vllm_plugin.devices.cuda.kernels.sampler.keys import (
    NEGATIVE_INFINITY,
    find_max_key,
    replace_nan,
)
from vllm_plugin.devices.cuda.kernels.sampler.noise import find_winner, hash_position
from vllm_plugin.devices.cuda.kernels.sampler.records import Batch, LogitBias, Parameters, Penalties
from vllm_plugin.devices.cuda.kernels.sampler.request import (
    adjust_logits,
    apply_temperature,
    get_chunk_groups,
    get_chunk_tile,
    get_tokens,
    index_bias,
    load_logits,
    load_request,
)
from vllm_plugin.devices.cuda.kernels.sampler.workspace import (
    CHUNK_GROUPS,
    GROUP_SIZE,
    Workspace,
    count_chunks,
    count_groups,
    get_workspace,
)

# The chunks that a program has in flight where it does too little work to hide the memory latency.
_RAW_STAGES = tl.constexpr(4)


@triton.jit
def _store_maxima(maxima: tl.tensor, chunk: tl.tensor, logits: tl.tensor) -> None:
    """Store the maximum of each group in the `logits` of `chunk`."""
    groups = tl.reshape(replace_nan(logits), (CHUNK_GROUPS, GROUP_SIZE))
    tl.store(maxima + get_chunk_groups(chunk), tl.max(groups, 1))


@triton.jit
def _store_softmax_terms(logits: tl.tensor, workspace: Workspace, chunk: tl.tensor) -> None:
    """Store the chunk's `raw_maxima` and `raw_sums`. A NaN logit makes the sum NaN, as in vLLM."""
    maximum = tl.max(replace_nan(logits))
    offset = tl.where(maximum == NEGATIVE_INFINITY, 0.0, maximum)
    tl.store(workspace.raw_maxima + chunk, maximum)
    tl.store(workspace.raw_sums + chunk, tl.sum(tl.exp(logits - offset)))


@Launcher
def scan_logits_kernel(
    row_count: tl.tensor,
    batch: Batch,
    parameters: Parameters,
    bias: LogitBias,
    penalties: Penalties,
    logits_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    HAS_MAXIMA: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Store group maxima for a small top-k and for logprobs, and otherwise a winner per chunk.

    The grid is `(rows, splits)`. With `HAS_MAXIMA`, the LM head has written `batch.maxima`.
    """
    if USE_PDL:
        gdc_launch_dependents()
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    request = load_request(batch, parameters, bias, penalties, row, VOCAB_SIZE)
    is_adjusted = request.has_bias | request.has_penalties
    reads_raw, reads_processed = request.has_logprobs, is_adjusted | ~request.uses_maxima
    if not HAS_MAXIMA:
        reads_raw |= ~reads_processed & (request.req_index >= 0)
    if ~reads_raw & ~reads_processed & (split > 0):
        return
    if USE_PDL:
        gdc_wait()
    workspace = get_workspace(batch.workspace, row, VOCAB_SIZE)
    logits_row, position = batch.logits + row * logits_stride, tl.load(batch.positions + row)
    chunk_count: tl.constexpr = count_chunks(VOCAB_SIZE)
    if reads_raw:
        for chunk in tl.range(split, chunk_count, tl.num_programs(1), num_stages=_RAW_STAGES):
            raw_logits = load_logits(logits_row, get_chunk_tile(chunk), VOCAB_SIZE)
            if not HAS_MAXIMA:
                _store_maxima(batch.maxima + row * count_groups(VOCAB_SIZE), chunk, raw_logits)
            if request.has_logprobs:
                _store_softmax_terms(raw_logits, workspace, chunk)
    if request.has_bias:
        index_bias(bias, request.req_index, position, workspace, VOCAB_SIZE)
    if reads_processed:
        for chunk in range(split, chunk_count, tl.num_programs(1)):
            tile = get_chunk_tile(chunk)
            logits = load_logits(logits_row, tile, VOCAB_SIZE)
            logits = adjust_logits(logits, tile, request, penalties, workspace, VOCAB_SIZE)
            if request.uses_maxima | request.bounds_search:
                _store_maxima(workspace.adjusted_maxima, chunk, logits)
            if ~request.uses_maxima:
                logits, tokens = apply_temperature(logits, request.temperature), get_tokens(tile)
                hash_state = hash_position(request.seed, position)
                score, winner = find_winner(logits, tokens, True, hash_state)
                tl.store(workspace.winner_scores + chunk, score)
                tl.store(workspace.winner_keys + chunk, winner)
                tl.store(workspace.best_keys + chunk, find_max_key(logits, tokens))

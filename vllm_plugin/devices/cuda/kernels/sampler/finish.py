"""The third launch: complete the searches, rank the sampled tokens and advance to the next step."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from vllm_plugin.devices.cuda.kernels.launch import Launcher
from vllm_plugin.devices.cuda.kernels.sampler.noise import hash_position
from vllm_plugin.devices.cuda.kernels.sampler.records import (
    Advance,
    Batch,
    LogitBias,
    Logprobs,
    Parameters,
    Penalties,
)
from vllm_plugin.devices.cuda.kernels.sampler.request import (
    get_chunk_tile,
    get_tokens,
    load_logits,
    load_request,
)
from vllm_plugin.devices.cuda.kernels.sampler.search import run_search
from vllm_plugin.devices.cuda.kernels.sampler.workspace import (
    Workspace,
    count_chunks,
    get_workspace,
)


@triton.jit
def _store_sampled_logprob(
    logits_row: tl.tensor,
    token: tl.tensor,
    workspace: Workspace,
    logprobs: Logprobs,
    offset: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Store column 0 of the row at `offset`, and add this program's chunks to the row's rank."""
    split, logit = tl.program_id(1), tl.load(logits_row + token).to(tl.float32)
    if split == 0:
        value = logit - tl.load(workspace.normalizer) - tl.load(workspace.normalizer + 1)
        tl.store(logprobs.token_ids + offset, token)
        tl.store(logprobs.scores + offset, value)
    for chunk in range(split, count_chunks(VOCAB_SIZE), tl.num_programs(1)):
        if tl.load(workspace.raw_maxima + chunk) >= logit:
            tile = get_chunk_tile(chunk)
            is_counted = load_logits(logits_row, tile, VOCAB_SIZE) >= logit
            is_counted &= get_tokens(tile) < VOCAB_SIZE
            tl.atomic_add(logprobs.ranks + offset, tl.sum(is_counted.to(tl.int32)), sem="relaxed")


@triton.jit
def _advance_request(
    advance: Advance,
    row: tl.tensor,
    index: tl.tensor,
    token: tl.tensor,
    token_ids_stride: tl.tensor,
) -> None:
    """Append `token` to request `index`, and make it the next input of `row`."""
    total_len = tl.load(advance.total_len + index)
    num_computed_tokens = tl.load(advance.num_computed_tokens + index)
    seq_len = tl.load(advance.seq_lens + row)
    tl.store(advance.all_token_ids + index * token_ids_stride + total_len, token)
    tl.store(advance.total_len + index, total_len + 1)
    tl.store(advance.num_computed_tokens + index, num_computed_tokens + 1)
    tl.store(advance.last_sampled_tokens + index, token)
    tl.store(advance.input_ids + row, token)
    tl.store(advance.seq_lens + row, seq_len + 1)


@Launcher
def finish_sampling_kernel(
    row_count: tl.tensor,
    batch: Batch,
    parameters: Parameters,
    bias: LogitBias,
    penalties: Penalties,
    logprobs: Logprobs,
    advance: Advance,
    logits_stride: tl.tensor,
    logprobs_stride: tl.tensor,
    token_ids_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Complete each row. The grid is `(rows, splits)`, and most rows need only their first program.

    A search reads the position and the token counts, so the advance follows its last round.
    """
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    request = load_request(batch, parameters, bias, penalties, row, VOCAB_SIZE)
    if (split > 0) & ~request.uses_search & ~request.has_logprobs:
        return
    if USE_PDL:
        gdc_wait()
    workspace = get_workspace(batch.workspace, row, VOCAB_SIZE)
    logits_row, sampled = batch.logits + row * logits_stride, batch.sampled + row
    position = tl.load(batch.positions + row)
    if request.uses_search:
        hash_state, task_count = hash_position(request.seed, position), tl.num_programs(1)
        run_search(
            logits_row, hash_state, request, penalties, workspace, sampled, task_count, VOCAB_SIZE
        )
    token = tl.load(sampled, volatile=True)
    if request.has_logprobs:
        offset = row * logprobs_stride
        _store_sampled_logprob(logits_row, token, workspace, logprobs, offset, VOCAB_SIZE)
    if advance.input_ids is not None and (split == 0) & (request.req_index >= 0):
        _advance_request(advance, row, request.req_index, token, token_ids_stride)
        tl.store(batch.positions + row, position + 1)
        counts_row = penalties.output_bin_counts + request.req_index * VOCAB_SIZE
        tl.atomic_add(counts_row + token, 1, sem="relaxed")

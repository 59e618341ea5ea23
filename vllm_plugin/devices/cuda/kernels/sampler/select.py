"""The second launch: find a row's largest logits through the group maxima, and sample from them.

The largest `n` logits lie in the `n` groups with the largest maxima, and those lie in the `n` sets
of groups with the largest maxima. Keys make that order strict, so ties need no special case. A set
is the groups whose indices are congruent modulo a stride, which makes its loads coalesce.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_plugin.devices.cuda.kernels.launch import Launcher
from vllm_plugin.devices.cuda.kernels.sampler.keys import (
    MAX_INDEX,
    MIN_KEY,
    NEGATIVE_INFINITY,
    find_max_key,
    get_index,
    get_value,
    make_key,
    select_largest,
)
from vllm_plugin.devices.cuda.kernels.sampler.noise import compute_noise, hash_position
from vllm_plugin.devices.cuda.kernels.sampler.records import (
    Batch,
    LogitBias,
    Logprobs,
    Parameters,
    Penalties,
)
from vllm_plugin.devices.cuda.kernels.sampler.request import (
    LEVEL_SIZE,
    MAX_SELECTED,
    Request,
    adjust_logits,
    apply_temperature,
    get_group_tile,
    get_min_p_threshold,
    get_tokens,
    load_logits,
    load_request,
)
from vllm_plugin.devices.cuda.kernels.sampler.search import start_search
from vllm_plugin.devices.cuda.kernels.sampler.workspace import (
    GROUP_SIZE,
    MAX_CHUNKS,
    Workspace,
    count_chunks,
    count_groups,
    get_workspace,
)

_LEVEL_BITS = tl.constexpr(LEVEL_SIZE.value.bit_length() - 1)
_SELECTED_BITS = tl.constexpr(MAX_SELECTED.value.bit_length() - 1)


@triton.jit
def _load_set_keys(
    maxima: tl.tensor,
    first_groups: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    MIN_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the key of the best group among `first_groups + i * stride`, over all `i`."""
    member_count: tl.constexpr = (count_groups(VOCAB_SIZE) + MIN_STRIDE - 1) // MIN_STRIDE
    block: tl.constexpr = triton.next_power_of_2(member_count) if member_count <= 16 else 8
    keys = tl.full((LEVEL_SIZE,), MIN_KEY, tl.int64)
    for first_member in range(0, member_count, block):
        groups = first_groups[None, :] + (first_member + tl.arange(0, block))[:, None] * stride
        mask = groups < (VOCAB_SIZE + GROUP_SIZE - 1) // GROUP_SIZE
        values = tl.load(maxima + groups, mask, NEGATIVE_INFINITY)
        values = apply_temperature(values, temperature)
        best_values = tl.max(values, 0)
        best_groups = tl.min(tl.where(values == best_values[None, :], groups, MAX_INDEX), 0)
        keys = tl.maximum(keys, make_key(best_values, best_groups))
    return keys


@triton.jit
def _load_first_level(
    maxima: tl.tensor, temperature: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the keys of `LEVEL_SIZE` sets that cover the row."""
    first_groups = tl.arange(0, LEVEL_SIZE)
    return _load_set_keys(maxima, first_groups, LEVEL_SIZE, temperature, LEVEL_SIZE, VOCAB_SIZE)


@triton.jit
def _find_lower_bound(keys: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the `count`-th largest of `keys`, with all but its first 20 bits cleared."""
    bit = tl.full((), 1, tl.int64) << 62
    bound = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= count, 0, bit << 1)
    for _ in range(19):
        bound = tl.where(tl.sum((keys >= bound + bit).to(tl.int32)) >= count, bound + bit, bound)
        bit >>= 1
    return bound


@triton.jit
def _sample_sorted(keys: tl.tensor, request: Request, position: tl.tensor) -> tl.tensor:
    """Apply min-p, top-k and top-p to the descending `keys`, and return the sampled token."""
    ranks, logits, tokens = tl.arange(0, MAX_SELECTED), get_value(keys), get_index(keys)
    max_logit = tl.max(logits)
    is_kept = (ranks < request.top_k) & (logits >= get_min_p_threshold(max_logit, request))
    if request.top_p < 1.0:
        weights = tl.where(is_kept, tl.exp(logits - max_logit), 0.0)
        is_kept &= (tl.cumsum(weights, 0) - weights < request.top_p * tl.sum(weights)) | (
            ranks == 0
        )
    scores = logits + compute_noise(hash_position(request.seed, position), tokens)
    return get_index(find_max_key(tl.where(is_kept, scores, NEGATIVE_INFINITY), tokens))


@triton.jit
def _store_top_logprobs(
    keys: tl.tensor,
    workspace: Workspace,
    logprobs: Logprobs,
    offset: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Store the descending `keys` from column 1 of the row at `offset`, and reset its rank."""
    chunks = tl.arange(0, MAX_CHUNKS)
    mask = chunks < count_chunks(VOCAB_SIZE)
    maxima = tl.load(workspace.raw_maxima + chunks, mask, NEGATIVE_INFINITY)
    sums = tl.load(workspace.raw_sums + chunks, mask, 0.0)
    max_logit = tl.max(maxima)
    log_sum = tl.log(tl.sum(sums * tl.exp(maxima - max_logit)))
    tl.store(workspace.normalizer, max_logit)
    tl.store(workspace.normalizer + 1, log_sum)
    columns = 1 + tl.arange(0, MAX_SELECTED)
    values = get_value(keys) - max_logit - log_sum
    tl.store(logprobs.token_ids + offset + columns, get_index(keys), columns < COLUMN_COUNT)
    tl.store(logprobs.scores + offset + columns, values, columns < COLUMN_COUNT)
    tl.store(logprobs.ranks + offset, 0)


@Launcher
def select_tokens_kernel(
    row_count: tl.tensor,
    batch: Batch,
    parameters: Parameters,
    bias: LogitBias,
    penalties: Penalties,
    logprobs: Logprobs,
    logits_stride: tl.tensor,
    logprobs_stride: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sample each row's token or start its search, and store its top logprobs.

    The grid is `(rows, 2)`. A row's second program selects from the unprocessed logits.
    """
    if USE_PDL:
        gdc_launch_dependents()
    row, is_raw = tl.program_id(0).to(tl.int64), tl.program_id(1) == 1
    request = load_request(batch, parameters, bias, penalties, row, VOCAB_SIZE)
    if is_raw & ~request.has_logprobs:
        return
    if USE_PDL:
        gdc_wait()
    workspace = get_workspace(batch.workspace, row, VOCAB_SIZE)
    if request.req_index < 0:
        tl.store(batch.sampled + row, 0)
        return
    if ~is_raw & ~request.uses_maxima:
        min_key = tl.full((), MIN_KEY, tl.int64)
        if request.bounds_search:
            set_keys = _load_first_level(workspace.adjusted_maxima, request.temperature, VOCAB_SIZE)
            min_key = _find_lower_bound(set_keys, request.top_k)
        start_search(request, workspace, batch.sampled + row, min_key, VOCAB_SIZE)
        return
    position = tl.load(batch.positions + row)
    logits_row = batch.logits + row * logits_stride
    temperature = tl.where(is_raw, 1.0, request.temperature)
    is_adjusted = ~is_raw & (request.has_bias | request.has_penalties)
    maxima = batch.maxima + row * count_groups(VOCAB_SIZE)
    if is_adjusted:
        maxima = workspace.adjusted_maxima
    keys = _load_first_level(maxima, temperature, VOCAB_SIZE)

    if ~is_raw & (request.top_k == 1):
        group = get_group_tile(get_index(tl.max(keys, 0, keep_dims=True)))
        values = load_logits(logits_row, group, VOCAB_SIZE)
        values = adjust_logits(values, group, request, penalties, workspace, VOCAB_SIZE)
        best_key = find_max_key(apply_temperature(values, temperature), get_tokens(group))
        tl.store(batch.sampled + row, get_index(best_key))
        return

    # Each level divides the selected sets, then the selected groups, into `GROUP_SIZE` parts.
    # One loop holds all levels, so that the sorting network is compiled once.
    second_stride: tl.constexpr = LEVEL_SIZE * GROUP_SIZE
    set_levels: tl.constexpr = 1 if count_groups(VOCAB_SIZE) <= second_stride else 2
    selected = tl.zeros((MAX_SELECTED,), tl.int64)
    for level in range(set_levels + 2):
        selected = select_largest(keys, _LEVEL_BITS, _SELECTED_BITS)
        groups = get_index(selected)
        if level < set_levels:
            stride = tl.where(level == 0, LEVEL_SIZE, second_stride)
            subsets = (groups & (stride - 1))[:, None] + tl.arange(0, GROUP_SIZE)[None, :] * stride
            subsets = tl.reshape(subsets, (LEVEL_SIZE,))
            keys = _load_set_keys(
                maxima, subsets, stride * GROUP_SIZE, temperature, second_stride, VOCAB_SIZE
            )
        elif level == set_levels:
            tile = get_group_tile(groups)
            logits = load_logits(logits_row, tile, VOCAB_SIZE)
            if is_adjusted:
                logits = adjust_logits(logits, tile, request, penalties, workspace, VOCAB_SIZE)
            token_keys = make_key(apply_temperature(logits, temperature), get_tokens(tile))
            keys = tl.reshape(token_keys, (LEVEL_SIZE,))
    if is_raw:
        offset = row * logprobs_stride
        _store_top_logprobs(selected, workspace, logprobs, offset, COLUMN_COUNT, VOCAB_SIZE)
    else:
        tl.store(batch.sampled + row, _sample_sorted(selected, request, position))

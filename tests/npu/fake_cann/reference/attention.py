"""Paged attention in the TND and BSND layouts.

torch_npu's documentation disallows TND with a block table, and limits TND to bfloat16, certain head
sizes and equal head counts. vllm-ascend does all of that by default, and CANN's documentation
allows it up to a head size of 256, so this follows practice. BSND is documented up to 512.
"""

from collections import defaultdict
from itertools import pairwise

import torch

from . import rules
from .registry import KERNELS, register_kernel

NAME = "npu_fused_infer_attention_score"
NO_MASK, CAUSAL, BAND = 0, 3, 4
UNLIMITED = 2**31 - 1
MASK_SIZE = 2048
MAX_HEAD_SIZES = {"TND": 256, "BSND": 512}

_MASK_SAMPLE_ROWS = torch.tensor([0, 777, MASK_SIZE - 1])
_MASK_SAMPLE = torch.arange(MASK_SIZE) > _MASK_SAMPLE_ROWS[:, None]
# Bounds the memory that the scores of a long prompt take.
_QUERY_CHUNK_ROWS = 256
_UNMODELLED = {
    "inner_precise": 0,
    "antiquant_mode": 0,
    "key_antiquant_mode": 0,
    "value_antiquant_mode": 0,
}


@register_kernel(NAME, **_UNMODELLED)
def attention(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    num_key_value_heads,
    scale,
    pre_tokens,
    next_tokens,
    input_layout,
    sparse_mode,
    block_size,
    softmax_lse_flag,
    query_rope,
    key_rope,
):
    """Return paged attention's output and log-sum-exp, which is empty unless it is requested."""
    rules.require_one_of(MAX_HEAD_SIZES, input_layout=input_layout)
    rules.require_rank(len(input_layout), len(input_layout), query=query)
    rules.require_contiguous(query=query)
    if is_latent := query_rope is not None or key_rope is not None:
        _check_latent_mode(query, key, query_rope, key_rope, actual_seq_lengths, sparse_mode)
        rules.require(block_table is not None and not softmax_lse_flag, "MLA is paged, without LSE")
    else:
        rules.require_between(1, MAX_HEAD_SIZES[input_layout], head_size=query.shape[-1])
        group_size = num_heads // (num_key_value_heads or num_heads)
        rules.require(group_size <= 64, "at most 64 query heads may share a KV head")
    output_shape = query.shape
    if input_layout == "BSND":
        rules.require(actual_seq_lengths is None, "BSND is not modelled with actual_seq_lengths")
        rules.require(not softmax_lse_flag, "BSND is not modelled with softmax_lse_flag")
        rules.require(query.shape[1] > 1 or atten_mask is None, "a BSND decode takes no atten_mask")
        actual_seq_lengths = [query.shape[1] * (row + 1) for row in range(len(query))]
        query = query.flatten(0, 1)
    kv_heads = num_key_value_heads or num_heads
    if block_table is None:
        rules.require_one_of(["TND"], input_layout=input_layout)
        rules.require_shape([(len(key), kv_heads, query.shape[2])], key=key)
        key, value, actual_seq_lengths_kv, block_table = _split_into_blocks(
            key, value, actual_seq_lengths_kv
        )
        block_size = key.shape[1]
    _check_tensors(query, key, value, num_heads, kv_heads, block_size)
    query_lengths = _get_query_lengths(actual_seq_lengths, len(query))
    _check_requests(query_lengths, actual_seq_lengths_kv, block_table, block_size)
    _check_phase_limits(query, key, query_lengths, actual_seq_lengths_kv)
    _check_mask(atten_mask, sparse_mode)
    window = _get_window(sparse_mode, pre_tokens, next_tokens)

    # Requests of one shape are computed together, which keeps large decode batches quick.
    requests_by_shape = defaultdict(list)
    for request, (rows, keys) in enumerate(zip(query_lengths, actual_seq_lengths_kv, strict=True)):
        if rows:
            requests_by_shape[rows, -(-keys // block_size)].append(request)

    query_ends, kv_lengths = torch.tensor(actual_seq_lengths), torch.tensor(actual_seq_lengths_kv)
    output = torch.full_like(query, torch.nan)
    log_sums = torch.full((*query.shape[:2], 1), torch.nan)
    if is_latent:
        query = torch.cat((query, query_rope), dim=-1)
    for (rows, blocks), requests in requests_by_shape.items():
        if not blocks:
            continue
        block_ids = block_table[requests, :blocks]
        rules.require_indices_below(len(key), block_table=block_ids)
        keys, values = (_gather_blocks(cache, block_ids, kv_heads) for cache in (key, value))
        if is_latent:
            keys = torch.cat((keys, _gather_blocks(key_rope, block_ids, 1)), dim=-1)
        ends, lengths = query_ends[requests, None], kv_lengths[requests, None]
        # A request's queries are aligned with the end of its keys.
        for from_end in torch.arange(-rows, 0).split(_QUERY_CHUNK_ROWS):
            visible = _get_visible_mask(lengths + from_end, lengths, blocks * block_size, *window)
            result, sums = _attend(query[ends + from_end].float() * scale, keys, values, visible)
            output[ends + from_end], log_sums[ends + from_end] = result.to(query.dtype), sums
    return output.view(output_shape), log_sums if softmax_lse_flag else log_sums.new_empty(0)


def attention_out(out, workspace, **arguments):
    """Compute the `.out` overload, which writes its results to `out`."""
    with rules.name_op_in_errors(f"{NAME}.out"):
        rules.require(len(out) == 2, "out must hold the output and the log-sum-exp")
        rules.require_like(arguments["query"], out=out[0])
        rules.require_contiguous(out=out[0], workspace=workspace)
    output, log_sums = KERNELS[NAME](**arguments)
    out[0].copy_(output)
    if log_sums.numel():
        with rules.name_op_in_errors(f"{NAME}.out"):
            rules.require_like(log_sums, log_sums=out[1])
        out[1].copy_(log_sums)
    return tuple(out)


KERNELS[f"{NAME}.out"] = attention_out


def _split_into_blocks(key, value, kv_ends, block_size=128):
    """Return keys and values of [tokens, heads, head_size] as caches, with lengths and a table."""
    rules.require_like(key, value=value)
    rules.require_contiguous(key=key, value=value)
    rules.require(kv_ends, "actual_seq_lengths_kv is required")
    lengths = _get_query_lengths(kv_ends, len(key))  # Without a block table they are cumulative.
    width = -(-max(lengths) // block_size)

    def create_cache(tokens):
        rows = torch.nn.utils.rnn.pad_sequence(tokens.flatten(1).split(lengths), batch_first=True)
        rows = torch.nn.functional.pad(rows, (0, 0, 0, width * block_size - max(lengths)))
        return rows.reshape(-1, block_size, rows.shape[2])

    table = torch.arange(len(lengths) * width, dtype=torch.int32).view(-1, width)
    return create_cache(key), create_cache(value), lengths, table


def _gather_blocks(cache, block_ids, kv_heads):
    """Return whole blocks as [requests, kv_heads, keys, head_size]."""
    blocks = cache.index_select(0, block_ids.flatten())
    by_head = blocks.view(len(block_ids), -1, kv_heads, cache.shape[2] // kv_heads).transpose(1, 2)
    return by_head.to(torch.float32, memory_format=torch.contiguous_format)


def _get_window(sparse_mode, pre_tokens, next_tokens):
    """Return how many keys a query attends to before and after its own.

    A band therefore holds pre_tokens + 1 + next_tokens keys, as in CANN's golden function. The
    documentation has single-token queries ignore it, but CANN does so only in the other layouts.
    """
    if sparse_mode != BAND:
        return UNLIMITED, 0 if sparse_mode == CAUSAL else UNLIMITED
    rules.require(
        min(pre_tokens, next_tokens) >= 0, "negative pre_tokens and next_tokens are not modelled"
    )
    return min(pre_tokens, UNLIMITED), min(next_tokens, UNLIMITED)


def _get_visible_mask(positions, kv_lengths, key_count, before, after):
    """Return [requests, rows, keys] for query positions of [requests, rows]."""
    keys = torch.arange(key_count)
    last = torch.minimum(positions + after, kv_lengths - 1)
    return (keys >= (positions - before)[..., None]) & (keys <= last[..., None])


def _attend(queries, keys, values, visible):
    requests, rows, heads, head_size = queries.shape
    kv_heads = keys.shape[1]
    grouped = queries.transpose(1, 2).reshape(requests, kv_heads, -1, head_size)
    scores = grouped @ keys.mT
    # The mask is added, so that a masked NaN propagates, and a fully masked row is NaN.
    # The hardware's documentation guarantees nothing stronger.
    bias = torch.where(visible, 0.0, -torch.inf)
    scores.view(requests, -1, rows, keys.shape[2]).add_(bias[:, None])
    results = scores.softmax(-1) @ values, scores.logsumexp(-1)
    return (x.view(requests, heads, rows, -1).transpose(1, 2) for x in results)


def _check_latent_mode(query, key, query_rope, key_rope, query_ends, sparse_mode):
    """Check the documented limits of MLA on a cache of latents, in the TND layout."""
    rules.require(None not in (query_rope, key_rope), "query_rope and key_rope come together")
    rules.require_shape([(len(query), heads, 512) for heads in (32, 64, 128)], query=query)
    rules.require_shape([(len(key), size, 512) for size in (16, 128)], key=key)
    rules.require_shape([(*query.shape[:2], 64)], query_rope=query_rope)
    rules.require_shape([(*key.shape[:2], 64)], key_rope=key_rope)
    rules.require_dtype([query.dtype], query_rope=query_rope, key_rope=key_rope)
    rules.require_contiguous(query_rope=query_rope, key_rope=key_rope)
    query_lengths = _get_query_lengths(query_ends, len(query))
    rules.require_between(
        1, 16, shortest_query=min(query_lengths), longest_query=max(query_lengths)
    )
    rules.require_one_of([CAUSAL if max(query_lengths) > 1 else NO_MASK], sparse_mode=sparse_mode)


def _check_tensors(query, key, value, heads, kv_heads, block_size):
    rules.require_rank(3, 3, query=query, key=key)
    rules.require_dtype(rules.HALF_DTYPES, query=query)
    rules.require_dtype([query.dtype], key=key)
    rules.require_like(key, value=value)
    rules.require_contiguous(query=query, key=key, value=value)
    tokens, _, head_size = query.shape
    rules.require_between(1, 65536, tokens=tokens)
    rules.require_between(1, 256, num_heads=heads, num_key_value_heads=kv_heads)
    rules.require(heads % kv_heads == 0, "num_key_value_heads must divide num_heads")
    rules.require(kv_heads * head_size <= 65535, "a cache row must have at most 65535 elements")
    rules.require_between(16, 512, block_size=block_size)
    rules.require_shape([(tokens, heads, head_size)], query=query)
    rules.require_shape([(len(key), block_size, kv_heads * head_size)], key=key)


def _get_query_lengths(ends, tokens):
    rules.require(ends, "actual_seq_lengths is required")
    lengths = [end - start for start, end in pairwise([0, *ends])]
    rules.require(min(lengths) >= 0, "actual_seq_lengths must be cumulative")
    rules.require(ends[-1] == tokens, f"actual_seq_lengths must end at {tokens}, not {ends[-1]}")
    return lengths


def _check_requests(query_lengths, kv_lengths, block_table, block_size):
    # Two documented rules are left out because vllm-ascend breaks them. Its padding request has
    # more queries than keys, and shared prefixes let requests list more blocks than the cache has.
    rules.require(kv_lengths, "actual_seq_lengths_kv is required")
    rules.require_rank(2, 2, block_table=block_table)
    rules.require_dtype([torch.int32], block_table=block_table)
    rules.require_contiguous(block_table=block_table)
    rules.require(
        len(query_lengths) == len(kv_lengths) == len(block_table),
        "actual_seq_lengths, actual_seq_lengths_kv and block_table must have a row per request,"
        f" but have {len(query_lengths)}, {len(kv_lengths)} and {len(block_table)}",
    )
    rules.require_between(1, 4096, requests=len(kv_lengths))
    rules.require(min(kv_lengths) >= 0, "actual_seq_lengths_kv must not be negative")
    rules.require(
        max(kv_lengths) <= block_table.shape[1] * block_size,
        f"block_table is too narrow for {max(kv_lengths)} keys",
    )


def _check_phase_limits(query, key, query_lengths, kv_lengths):
    """Check the documented limits that differ between prefill and decode batches."""
    block_size = key.shape[1]
    if max(query_lengths) > 1:
        rules.require(block_size % 128 == 0, "block_size must be a multiple of 128 for a prefill")
        rules.require(query.shape[2] % 16 == 0, "head_size must be a multiple of 16 for a prefill")
    else:
        rules.require(block_size % 16 == 0, "block_size must be a multiple of 16")
        rules.require(key.numel() < 2**31, "a cache's element count must fit int32 for a decode")
        rules.require(max(kv_lengths) <= 262144, "a decode may have at most 262144 keys")


def _check_mask(mask, sparse_mode):
    rules.require_one_of([NO_MASK, CAUSAL, BAND], sparse_mode=sparse_mode)
    if sparse_mode == NO_MASK:
        rules.require(mask is None, "sparse_mode 0 takes no atten_mask")
        return
    rules.require(mask is not None, f"sparse_mode {sparse_mode} needs an atten_mask")
    square = (MASK_SIZE, MASK_SIZE)
    rules.require_shape([square, (1, *square), (1, 1, *square)], atten_mask=mask)
    rules.require_dtype([torch.bool, torch.int8, torch.uint8], atten_mask=mask)
    rules.require_contiguous(atten_mask=mask)
    # Reading all 4 MiB would cost more than a decode step's attention does.
    mask = mask.view(square)
    rules.require(
        not mask.diagonal().any()
        and mask.diagonal(1).all()
        and (mask[_MASK_SAMPLE_ROWS] == _MASK_SAMPLE).all(),
        "atten_mask must be 1 strictly above the diagonal and 0 elsewhere",
    )

"""QK-norm, rotary embedding and the KV write in one launch, from helpers that attention shares.

Each element of a head is rotated with one other, its paired element. Loads are separate from
arithmetic, so that a kernel can have all its loads in flight at once.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels.launch import Launcher, allocate_like, query_device
from vllm_plugin.devices.cuda.kernels.pointwise import ROW_CHECK_TOKENS, convert_weight
from vllm_plugin.ops import fused
from vllm_plugin.ops.cache_format import FP8_CACHE_DTYPES
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.rotary import PagedCache, RotaryInputs, RotaryOptions

HEADS_PER_PROGRAM = 8
# The elements that one iteration of a sum over all heads loads.
SUMMED_COLUMNS = tl.constexpr(1024)
E4M3_LIMIT = tl.constexpr(448)
_Description = tuple["RotaryScalars", "HeadLayout"]


class HeadLayout(NamedTuple):
    """The constexpr shape of a layer's heads. `RotaryOptions` describes the last seven fields.

    Attributes:
        block: `size`, rounded up to a power of two.
        second_offset: The index in a row of `cos` at which the entries for second elements begin.
        query_stride, key_stride, value_stride: The distance between two heads of a token.
        table_itemsize: That of `cos` and `sin`. `Launcher` selects a variant by it.
        norm_spans_heads: As in `RotaryInputs`.
        cache_limit: The largest value of an FP8 cache, or 0. `Launcher` selects a variant by it.
    """

    num_heads: int
    num_kv_heads: int
    size: int
    block: int
    second_offset: int
    query_stride: int
    key_stride: int
    value_stride: int
    table_itemsize: int
    norm_spans_heads: bool
    cache_limit: int
    weight_offset: bool
    rotary_dim: int
    interleaved: bool
    normalizes_value: bool
    shares_cache: bool
    per_head_scales: bool
    quantizes_query: bool


class RotaryScalars(NamedTuple):
    """The row strides of the `RotaryInputs`, and the norms' epsilon."""

    query_stride: int
    key_stride: int
    value_stride: int
    cos_stride: int
    sin_stride: int
    eps: float


@triton.jit
def get_columns(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the column indices in every row, or Triton would broadcast through shared memory."""
    return tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))


@triton.jit
def _is_first_of_pair(column: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return column % 2 == 0 if HEAD.interleaved else column < HEAD.rotary_dim // 2


@triton.jit
def load_pairs(
    heads: tl.tensor, mask: tl.tensor, column: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Return the elements of the heads that start at `heads`, and their paired elements."""
    distance: tl.constexpr = 1 if HEAD.interleaved else HEAD.rotary_dim // 2
    paired = tl.where(_is_first_of_pair(column, HEAD), column + distance, column - distance)
    elements = tl.load(heads + column, mask & (column < HEAD.size), 0.0)
    return elements, tl.load(heads + paired, mask & (column < HEAD.rotary_dim), 0.0)


@triton.jit
def load_weights(
    weight: tl.tensor, head: tl.tensor, mask: tl.tensor, column: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Return `load_pairs` of the part of a norm's `weight` that applies to each `head`."""
    if HEAD.norm_spans_heads:
        pairs = load_pairs(weight + head * HEAD.size, mask, column, HEAD)
    else:
        pairs = load_pairs(weight, True, column, HEAD)
    return pairs


@triton.jit
def _compute_mean_square(row: tl.tensor, num_heads: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Return the mean square of the `num_heads` adjacent heads that start at `row`.

    `row` is one address, or a column of them.
    """
    width = num_heads * HEAD.size
    if len(row.shape):
        sums = tl.zeros((row.shape[0],), tl.float32)
        for offset in tl.range(0, width, HEAD.block, num_stages=1):
            index = offset + tl.arange(0, HEAD.block)[None, :]
            part = tl.load(row + index, index < width, 0.0).to(tl.float32)
            sums += tl.sum(part * part, 1)
        total = sums[:, None]
    else:
        squares = tl.zeros((SUMMED_COLUMNS,), tl.float32)
        for start in tl.static_range(0, HEAD.num_heads * HEAD.size, SUMMED_COLUMNS):
            column = start + tl.arange(0, SUMMED_COLUMNS)
            elements = tl.load(row + column, column < width, 0.0).to(tl.float32)
            squares += elements * elements
        total = tl.sum(squares)
    return total / width


@triton.jit
def load_cos_sin(
    inputs: RotaryInputs,
    scalars: RotaryScalars,
    token: tl.tensor,
    column: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """Return the multiplier of each element of `token`, and that of its paired element."""
    row = tl.load(inputs.positions + token) if inputs.positions is not None else token
    is_first = _is_first_of_pair(column, HEAD)
    if HEAD.interleaved:
        index = column // 2 + column % 2 * HEAD.second_offset
    else:
        index = tl.where(is_first, column, column + (HEAD.second_offset - HEAD.rotary_dim // 2))
    cos = tl.load(inputs.cos + row * scalars.cos_stride + index, column < HEAD.rotary_dim, 1.0)
    cos = cos.to(tl.float32)
    sin = tl.load(inputs.sin + row * scalars.sin_stride + index, column < HEAD.rotary_dim, 0.0)
    sin = sin.to(tl.float32)
    return cos, tl.where(is_first, -sin, sin)


@triton.jit
def rotate_heads(
    pairs: tl.tuple,
    weights: tl.tuple,
    cos_sin: tl.tuple,
    eps: tl.tensor,
    row: tl.tensor,
    num_heads: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """Return the rotated heads, normalised if there are `weights`. Both come from `load_pairs`.

    `row` is the address of all the token's `num_heads` heads, for a norm that spans them.
    """
    elements, paired = pairs[0].to(tl.float32), pairs[1].to(tl.float32)
    if weights is None:
        result = elements * cos_sin[0] + paired * cos_sin[1]
    else:
        result = elements * (cos_sin[0] * convert_weight(weights[0], HEAD.weight_offset))
        result += paired * (cos_sin[1] * convert_weight(weights[1], HEAD.weight_offset))
        if HEAD.norm_spans_heads:
            result *= tl.rsqrt(_compute_mean_square(row, num_heads, HEAD) + eps)
        else:
            result *= tl.rsqrt(tl.sum(elements * elements, 1) / HEAD.size + eps)[:, None]
    return result.to(pairs[0].dtype)


@triton.jit
def normalize_values(values: tl.tensor, eps: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Return value heads as the cache stores them. They must be zero past the head's size."""
    if HEAD.normalizes_value:
        wide = values.to(tl.float32)
        wide *= tl.rsqrt(tl.sum(wide * wide, 1) / HEAD.size + eps)[:, None]
        values = wide.to(values.dtype)
    return values


@triton.jit
def load_scales(cache: tl.tuple, kv_head: tl.tensor, HEAD: tl.constexpr) -> tl.tuple:
    """Return the query, key and value scales of `kv_head`, from a record that has these fields."""
    index = tl.minimum(kv_head, HEAD.num_kv_heads - 1) if HEAD.per_head_scales else 0
    query_scale, key_scale = tl.load(cache.query_scale + index), tl.load(cache.key_scale + index)
    return query_scale, key_scale, tl.load(cache.value_scale + index)


@triton.jit
def _convert_to_fp8(x: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Return the float32 `x` in the cache's dtype. The GPU's conversion saturates."""
    # On Ada, Triton first truncates to float16. A sticky bit keeps that from creating a tie.
    bits = x.to(tl.int32, bitcast=True)
    x = (bits | ((bits & 0x1FFF) + 0x1FFF) & 0x2000).to(tl.float32, bitcast=True)
    return x.to(tl.float8e4nv) if HEAD.cache_limit == E4M3_LIMIT else x.to(tl.float8e5)


@triton.jit
def quantize_query(heads: tl.tensor, scales: tl.tuple, HEAD: tl.constexpr) -> tl.tensor:
    """Return `cache_format.quantize_query` of `heads`, with the result of `load_scales`."""
    return _convert_to_fp8(heads.to(tl.float32) * tl.div_rn(1.0, scales[0]), HEAD)


@triton.jit
def quantize_entries(entries: tl.tuple, scales: tl.tuple, HEAD: tl.constexpr) -> tl.tuple:
    """Return `cache_format.quantize_entries` of the keys and of the values in `entries`."""
    keys = _convert_to_fp8(tl.div_rn(entries[0].to(tl.float32), scales[1]), HEAD)
    return keys, _convert_to_fp8(tl.div_rn(entries[1].to(tl.float32), scales[2]), HEAD)


@triton.jit
def get_slot_offset(slot: tl.tensor, cache_strides: tl.tuple, block_size: tl.tensor) -> tl.tensor:
    """Return the offset of `slot` in a cache with these block, head and slot strides."""
    return slot // block_size * cache_strides[0] + slot % block_size * cache_strides[2]


@Launcher
def _rope_kv_write_kernel(
    num_slots: tl.tensor,
    inputs: RotaryInputs,
    outputs: tl.tuple,
    cache: PagedCache,
    scalars: RotaryScalars,
    HEAD: tl.constexpr,
    cache_strides: tl.tuple,
    block_size: tl.tensor,
    GROUP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Process `GROUP` of one token's query heads, or of its key and value heads, per program."""
    num_query_groups: tl.constexpr = (HEAD.num_heads + GROUP - 1) // GROUP
    token = tl.program_id(0).to(tl.int64)
    is_query = tl.program_id(1) < num_query_groups
    group = tl.program_id(1) - tl.where(is_query, 0, num_query_groups)
    head = (group * GROUP + tl.arange(0, GROUP))[:, None]
    num_heads = tl.where(is_query, HEAD.num_heads, HEAD.num_kv_heads)
    mask = head < num_heads
    column = get_columns(GROUP, HEAD.block)
    query = inputs.query + token * scalars.query_stride
    source = tl.where(is_query, query, inputs.key + token * scalars.key_stride)
    query_out = outputs[0] + token * HEAD.num_heads * HEAD.size
    out = outputs[1] + token * HEAD.num_kv_heads * HEAD.size
    if not HEAD.quantizes_query:
        out = tl.where(is_query, query_out, out)
    if HEAD.cache_limit:
        kv_head = tl.where(is_query, head // (HEAD.num_heads // HEAD.num_kv_heads), head)
        scales = load_scales(cache, kv_head, HEAD)
    weights = None
    if inputs.query_weight is not None:
        weight = tl.where(is_query, inputs.query_weight, inputs.key_weight)
        weights = load_weights(weight, head, mask, column, HEAD)
    if USE_PDL:
        gdc_wait()
    offset = tl.where(is_query, head * HEAD.query_stride, head * HEAD.key_stride)
    pairs = load_pairs(source + offset, mask, column, HEAD)
    mask &= column < HEAD.size
    if cache.kv_cache is not None:
        slot = tl.load(cache.slot_mapping + token, (token < num_slots) & ~is_query, -1)
        value = inputs.value + token * scalars.value_stride
        values = tl.load(value + head * HEAD.value_stride + column, mask & ~is_query, 0.0)
    cos_sin = load_cos_sin(inputs, scalars, token, column, HEAD)
    rotated = rotate_heads(pairs, weights, cos_sin, scalars.eps, source, num_heads, HEAD)
    if HEAD.quantizes_query:
        quantized = quantize_query(rotated, scales, HEAD)
        tl.store(query_out + head * HEAD.size + column, quantized, mask & is_query)
        mask &= ~is_query
    tl.store(out + head * HEAD.size + column, rotated, mask)
    if cache.kv_cache is not None and slot >= 0:
        cached = cache.kv_cache + get_slot_offset(slot, cache_strides, block_size)
        cached += head.to(tl.int64) * cache_strides[1] + column
        if HEAD.cache_limit:
            entries = rotated, normalize_values(values, scalars.eps, HEAD)
            fp8_keys, fp8_values = quantize_entries(entries, scales, HEAD)
            tl.store(cached, fp8_keys, mask)
            tl.store(cached + HEAD.size, fp8_values, mask)
        else:
            tl.store(cached, rotated, mask)
            tl.store(cached + HEAD.size, normalize_values(values, scalars.eps, HEAD), mask)


@Launcher
def _cos_sin_kernel(
    num_tokens: tl.tensor,
    tensors: tl.tuple,
    scale: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute a batch's `cos` and `sin`, for which Transformers takes nine launches per step."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
    cos, sin, frequencies, positions = tensors
    token, column = tl.program_id(0), tl.arange(0, BLOCK)
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + column % PAIRS)
    offset = token.to(tl.int64) * 2 * PAIRS + column
    tl.store(cos + offset, tl.cos(angle) * scale, column < 2 * PAIRS)
    tl.store(sin + offset, tl.sin(angle) * scale, column < 2 * PAIRS)


@functools.cache
def _describe_layer(
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], ...],
    variant: tuple[int, bool],
    options: RotaryOptions,
) -> _Description:
    num_heads, num_kv_heads, size, table_width = shape
    second_offset, block = table_width - options.rotary_dim // 2, next_power_of_2(size)
    # The stride of a single head is arbitrary, and must not select a variant.
    counts = num_heads, num_kv_heads, num_kv_heads
    head_strides = (x[1] if count > 1 else size for x, count in zip(strides, counts, strict=False))
    sizes = num_heads, num_kv_heads, size, block, second_offset
    cache_limit = int(torch.finfo(options.cache_dtype).max) if options.cache_dtype else 0
    flags = *options[1:6], options.per_head_scales, options.quantizes_query
    layout = HeadLayout._make((*sizes, *head_strides, *variant, cache_limit, *flags))
    return RotaryScalars._make((*(x[0] for x in strides), options.eps)), layout


def describe_inputs(inputs: RotaryInputs, options: RotaryOptions) -> _Description:
    """Return the scalar arguments that go with `inputs`."""
    query, key, value, cos, sin, _, _, _ = inputs
    strides = query.stride(), key.stride(), value.stride(), cos.stride(), sin.stride()
    _, num_heads, size = query.shape
    variant = cos.itemsize, inputs.norm_spans_heads
    return _describe_layer((num_heads, key.size(1), size, cos.size(1)), strides, variant, options)


def rope_kv_write(
    inputs: RotaryInputs, options: RotaryOptions, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Run `fused.ROPE_KV_WRITE`."""
    (kv_cache, slot_mapping), (scalars, head) = cache[:2], describe_inputs(inputs, options)
    query_dtype = options.cache_dtype if options.quantizes_query else None
    query = torch.empty_like(inputs.query, dtype=query_dtype, memory_format=torch.contiguous_format)
    outputs = query, allocate_like(inputs.key)
    paging = ((0, 0, 0), 0) if kv_cache is None else (kv_cache.stride()[:3], kv_cache.size(2))
    groups = cdiv(head.num_heads, HEADS_PER_PROGRAM) + cdiv(head.num_kv_heads, HEADS_PER_PROGRAM)
    num_slots = 0 if slot_mapping is None else slot_mapping.numel()
    grid, records = (inputs.query.size(0), groups), (inputs, outputs, cache)
    _rope_kv_write_kernel(grid, num_slots, records, (scalars, head, *paging, HEADS_PER_PROGRAM))
    return outputs


def rope_angles(
    frequencies: Tensor, positions: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Run `fused.ROPE_ANGLES`."""
    num_tokens, num_pairs = len(positions), len(frequencies)
    cos, sin = (frequencies.new_empty(num_tokens, 2 * num_pairs, dtype=dtype) for _ in range(2))
    scalars = scale, num_pairs, next_power_of_2(2 * num_pairs)
    _cos_sin_kernel((num_tokens, 1), num_tokens, ((cos, sin, frequencies, positions),), scalars)
    return cos, sin


def get_cache_dtypes() -> frozenset[torch.dtype]:
    """Return the FP8 dtypes of a KV cache that this GPU converts to. Ampere has no instruction."""
    return frozenset(FP8_CACHE_DTYPES.values() if query_device().capability >= 89 else ())


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels."""
    return {
        fused.ROPE_ANGLES: Kernel(rope_angles, check_tokens=ROW_CHECK_TOKENS),
        fused.ROPE_KV_WRITE: Kernel(rope_kv_write, check_tokens=ROW_CHECK_TOKENS),
    }

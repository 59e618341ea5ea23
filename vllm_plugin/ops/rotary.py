"""Rotary embedding and the write to the paged KV cache."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from vllm_plugin.ops import cache_format
from vllm_plugin.ops.check_spec import NUM_TOKENS, Arguments, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output, describe_like, flatten_signature
from vllm_plugin.ops.norms import normalize_float


class RotaryInputs(NamedTuple):
    """The tensors that QK-norm, rotary embedding and the KV write read.

    Attributes:
        query, key, value: `[tokens, heads, head_size]`, with unit stride in a head.
        cos, sin: One row per token, or with `positions` one per position, with unit stride in a
            row. A row has `rotary_dim / 2` entries, used for both elements of each pair, or
            `rotary_dim`, of which the second half is for the second elements. Both have the
            query's dtype, or both are float32.
        positions: int64 and contiguous.
        query_weight, key_weight: The weights of each head's RMS norm, or None for no norm. If they
            have `heads * head_size` entries, one norm spans all of a token's heads.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    query_weight: Tensor | None
    key_weight: Tensor | None

    @property
    def norm_spans_heads(self) -> bool:
        """Whether the norms of the query and the key are over all heads, which are adjacent."""
        return self.query_weight is not None and self.query_weight.shape[0] > self.query.shape[2]


class RotaryOptions(NamedTuple):
    """The scalar arguments of QK-norm and rotary embedding.

    Attributes:
        weight_offset: Whether the norms are of the kind "offset_rms".
        rotary_dim: The number of leading elements of a head that are rotated.
        interleaved: Whether a pair's elements are adjacent, and not `rotary_dim / 2` apart.
        normalizes_value: Whether each value head is stored after an RMS norm without a weight.
        shares_cache: Whether the layer reads the cache that another layer has written. Nothing is
            stored, and `key` and `value` give only the number of KV heads.
        cache_dtype, per_head_scales, quantizes_query: As in `CacheFormat`.
    """

    eps: float
    weight_offset: bool
    rotary_dim: int
    interleaved: bool
    normalizes_value: bool = False
    shares_cache: bool = False
    cache_dtype: torch.dtype | None = None
    per_head_scales: bool = False
    quantizes_query: bool = False


class PagedCache(NamedTuple):
    """The KV write's destination.

    Attributes:
        kv_cache, slot_mapping: As in `kv_write`. Both are None if there is nothing to store.
        query_scale, key_scale, value_scale: Those of an FP8 cache, as in `cache_format`.
    """

    kv_cache: Tensor | None
    slot_mapping: Tensor | None
    query_scale: Tensor | None = None
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None


NO_CACHE = PagedCache(None, None)
_NO_DESTINATION = {"kv_cache": None, "slot_mapping": None}
# The least scales of the self-check. A value of 1/2 stays far below the largest of any FP8 dtype.
_CHECK_SCALES = {"query_scale": 0.11, "key_scale": 0.023, "value_scale": 0.3}
SAMPLE_QUERY, SAMPLE_KEY = Sample((NUM_TOKENS, 4, 64)), Sample((NUM_TOKENS, 2, 64))
_POSITIONS, _TABLE, _WEIGHT = Sample((NUM_TOKENS,), torch.int64), Sample((99, 32)), Sample((64,))
_FREQUENCIES = Sample((32,), torch.float32)
_INPUT_SAMPLES = SAMPLE_QUERY, SAMPLE_KEY, SAMPLE_KEY, _TABLE, _TABLE, _POSITIONS, _WEIGHT, _WEIGHT
ROTARY_SAMPLES = *_INPUT_SAMPLES, *RotaryOptions(1e-5, False, 64, False, normalizes_value=True)


def rope_angles(
    frequencies: Tensor, positions: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return scaled cosines and sines, `[tokens, 2 * frequencies]` with both halves the same.

    `frequencies` is float32 and `positions` int64, both contiguous.
    """
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
    return (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)


def kv_write(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Store tokens in a paged cache of shape `[blocks, kv_heads, block_size, 2 * head_size]`.

    The cache has any strides but the last, which is 1. `slot_mapping` is int64. It may be shorter
    than the batch. Tokens beyond it, and those whose slot is negative, are padding and are skipped.
    """
    (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
    slots, block_size = slot_mapping[tokens], kv_cache.shape[2]
    kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key, value), dim=-1)[tokens]


def rope_kv_write(
    inputs: RotaryInputs, options: RotaryOptions, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Return the query and key after QK-norm and rotary embedding, and store key and value.

    The query is in FP8 if `options.quantizes_query`. The returned key never is.
    """
    rows = slice(None) if inputs.positions is None else inputs.positions
    cos, sin = inputs.cos[rows].float().unsqueeze(1), inputs.sin[rows].float().unsqueeze(1)
    eps, weight_offset, rotary_dim, interleaved, normalizes_value, *_ = options
    half = rotary_dim // 2
    first = slice(0, rotary_dim, 2) if interleaved else slice(0, half)
    second = slice(1, rotary_dim, 2) if interleaved else slice(half, rotary_dim)

    def rotate_heads(heads: Tensor, weight: Tensor | None) -> Tensor:
        x = heads.flatten(1) if inputs.norm_spans_heads else heads
        x = normalize_float(x, weight, eps, "offset_rms" if weight_offset else "rms").view_as(heads)
        out = x.clone(memory_format=torch.contiguous_format)
        out[..., first] = x[..., first] * cos[..., :half] - x[..., second] * sin[..., :half]
        out[..., second] = x[..., second] * cos[..., -half:] + x[..., first] * sin[..., -half:]
        return out.to(heads.dtype)

    query = rotate_heads(inputs.query, inputs.query_weight)
    key = rotate_heads(inputs.key, inputs.key_weight)
    if (dtype := options.cache_dtype) and options.quantizes_query:
        query = cache_format.quantize_query(query, cache.query_scale, dtype)
    if cache.kv_cache is not None and cache.slot_mapping is not None:
        value = inputs.value
        if normalizes_value:
            value = normalize_float(value, value.new_ones(1), eps).to(value.dtype)
        stored_key = key
        if dtype:
            stored_key = cache_format.quantize_entries(key, cache.key_scale, dtype)
            value = cache_format.quantize_entries(value, cache.value_scale, dtype)
        kv_write(stored_key, value, cache.kv_cache, cache.slot_mapping)
    return query, key


def unpack_rotary_arguments(arguments: tuple[Any, ...]) -> tuple[RotaryInputs, RotaryOptions]:
    """Return the two records with which a rotary op's flat `arguments` begin."""
    # This runs for each layer, and `tuple.__new__` takes half the time of a NamedTuple's `_make`.
    return tuple.__new__(RotaryInputs, arguments[:8]), tuple.__new__(RotaryOptions, arguments[8:17])


def set_layer_signature(run_op: Callable[..., Any], reference: Callable[..., Any]) -> None:
    """Give `run_op` the flat parameters of `reference`, with a layer's name for the last record."""
    *parameters, last = inspect.signature(reference).parameters.values()
    parameters.append(last.replace(name="layer_name", annotation=LayerNameType))
    signature = inspect.signature(run_op).replace(parameters=parameters)
    run_op.__signature__ = flatten_signature(signature)  # type: ignore[attr-defined]


def _wrap_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return the op, which looks up the layer's cache at call time to hide it from compilers."""

    def run_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(arguments[-1]))
        inputs, options = unpack_rotary_arguments(arguments)
        scales = cache_format.get_scales(layer) if options.cache_dtype else ()
        if slots is None or options.shares_cache:
            kv_cache = slots = None
        elif options.cache_dtype:
            kv_cache = kv_cache.view(options.cache_dtype)
        cache = PagedCache(kv_cache, slots, *scales)
        query, key = kernel(inputs, options, cache)
        # Attention takes the empty tensor, which orders it after the write.
        return query, key, key.new_empty(0)

    set_layer_signature(run_op, rope_kv_write)
    return run_op


def draw_positions(arguments: Arguments, context: CheckContext, limit: int | None = None) -> None:
    """Fill `positions`, if given, with random values below `limit`, by default the table's size."""
    if (positions := arguments.get("positions")) is not None:
        positions.random_(limit or len(arguments["cos"]), generator=context.generator)


def create_check_slots(num_tokens: int, context: CheckContext) -> tuple[Tensor, int]:
    """Return scattered slots for the check of a cache write, and the block count that they need."""
    slot_mapping = torch.arange(num_tokens).flip(0) * 3
    if context.skips_negative_slots:
        slot_mapping[1::5] = -1
    return slot_mapping, 3 * num_tokens // context.block_size + 1


def add_check_scales(arguments: Arguments) -> None:
    """Add the scales of an FP8 cache, which all differ, or None for each if there is none."""
    arguments |= dict.fromkeys(_CHECK_SCALES)
    if arguments.get("cache_dtype"):
        key = arguments["key"]
        count = key.shape[1] if arguments["per_head_scales"] else 1
        factors = torch.linspace(1, 3, count, dtype=torch.float32).to(key.device)
        arguments |= {name: factors * scale for name, scale in _CHECK_SCALES.items()}


def _infer_outputs(*arguments: Any) -> list[Output]:
    (query, key, *_), options = unpack_rotary_arguments(arguments)
    query_dtype = options.cache_dtype if options.quantizes_query else None
    return [describe_like(query, dtype=query_dtype), describe_like(key), ((0,), key.dtype)]


def _add_empty_cache(arguments: Arguments, context: CheckContext) -> None:
    draw_positions(arguments, context)
    add_check_scales(arguments)
    if arguments.get("shares_cache"):
        arguments |= _NO_DESTINATION
        return
    key = arguments["key"]
    num_tokens, num_heads, head_size = key.shape
    slot_mapping, num_blocks = create_check_slots(num_tokens, context)
    shape = num_blocks, num_heads, context.block_size, 2 * head_size
    arguments["kv_cache"] = key.new_zeros(shape, dtype=arguments.get("cache_dtype"))
    arguments["slot_mapping"] = slot_mapping.to(key.device)


# `rope_angles` has no table to bound its positions.
_draw_any_positions = partial(draw_positions, limit=4500)
ROPE_ANGLES = FusedOp(
    "rope_angles",
    rope_angles,
    lambda pairs, positions, _, dtype: [((*positions.shape, 2 * pairs.shape[0]), dtype)] * 2,
    CheckSpec(lambda dtype: (_FREQUENCIES, _POSITIONS, 0.125, dtype), _draw_any_positions),
)
_CHECK = CheckSpec(
    (SAMPLE_KEY, SAMPLE_KEY), _add_empty_cache, _NO_DESTINATION, kv_cache_parameter="kv_cache"
)
# The CPU's attention layer calls this op directly, outside the traced graph.
KV_WRITE = FusedOp("kv_write", kv_write, lambda *_: [], _CHECK, mutated_parameters={"kv_cache"})
ROPE_KV_WRITE = FusedOp(
    "rope_kv_write",
    rope_kv_write,
    _infer_outputs,
    # The profiling run has no cache.
    replace(
        _CHECK,
        samples=ROTARY_SAMPLES,
        generated_parameters=PagedCache._fields,
        compile_variants=[_NO_DESTINATION],
    ),
    mutated_parameters={"kv_cache"},
    float32_parameters={"cos", "sin"},
    wrap_kernel=_wrap_kernel,
)
# The same without `positions`, and with `rotary_dim` entries in each row of `cos` and `sin`.
PACKED_ROPE_KV_WRITE = replace(ROPE_KV_WRITE, name="packed_rope_kv_write")

"""An MLA layer's latent norm, rotary embedding and cache write, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels.launch import Launcher, allocate_like
from vllm_plugin.devices.cuda.kernels.pointwise import ROW_CHECK_TOKENS
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.latent_attention import LatentCache, LatentInputs

# The query elements of one program.
QUERY_BLOCK = 1024


class LatentLayout(NamedTuple):
    """The constexpr sizes of a layer. A `block` is its size, rounded up to a power of two."""

    query_width: int
    head_size: int
    latent_dim: int
    latent_block: int
    rotary_dim: int
    rotary_block: int


@triton.jit
def _load_rotated(
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    cos_sin: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    """Return the `column`s of a `row` of heads, with each head's last `ROTARY_DIM` rotated."""
    index = column % HEAD_SIZE - (HEAD_SIZE - ROTARY_DIM)
    is_rotated = mask & (index >= 0)
    elements = tl.load(row + column, mask, 0.0)
    paired = tl.load(row + (column ^ 1), is_rotated, 0.0).to(tl.float32)
    cos = tl.load(cos_sin + index // 2, is_rotated, 1.0).to(tl.float32)
    sin = tl.load(cos_sin + ROTARY_DIM // 2 + index // 2, is_rotated, 0.0).to(tl.float32)
    rotated = elements.to(tl.float32) * cos + paired * tl.where(column % 2 == 0, -sin, sin)
    return rotated.to(elements.dtype)


@Launcher
def _latent_rope_kv_write_kernel(
    num_slots: tl.tensor,
    inputs: LatentInputs,
    outputs: tl.tuple,
    cache: LatentCache,
    row_strides: tl.tuple,
    cache_strides: tl.tuple,
    block_size: tl.tensor,
    eps: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Process one token's latent and key in program 0, and `BLOCK` query elements in the others."""
    if USE_PDL:
        gdc_wait()
    token = tl.program_id(0).to(tl.int64)
    cos_sin = inputs.cos_sin + tl.load(inputs.positions + token) * SIZES.rotary_dim
    if tl.program_id(1) > 0:
        column = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)
        mask, source = column < SIZES.query_width, inputs.query + token * row_strides[0]
        query = _load_rotated(source, column, mask, cos_sin, SIZES.head_size, SIZES.rotary_dim)
        tl.store(outputs[0] + token * SIZES.query_width + column, query, mask)
    else:
        latent_column, key_column = (
            tl.arange(0, SIZES.latent_block),
            tl.arange(0, SIZES.rotary_block),
        )
        latent_mask, key_mask = latent_column < SIZES.latent_dim, key_column < SIZES.rotary_dim
        x = tl.load(inputs.latent + token * row_strides[1] + latent_column, latent_mask, 0.0)
        weight = tl.load(inputs.norm_weight + latent_column, latent_mask, 0.0)
        key_row = inputs.key + token * row_strides[2]
        key = _load_rotated(
            key_row, key_column, key_mask, cos_sin, SIZES.rotary_dim, SIZES.rotary_dim
        )
        wide = x.to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(wide * wide) / SIZES.latent_dim + eps)
        latent = (wide * inverse_rms * weight.to(tl.float32)).to(x.dtype)
        tl.store(outputs[1] + token * SIZES.latent_dim + latent_column, latent, latent_mask)
        tl.store(outputs[2] + token * SIZES.rotary_dim + key_column, key, key_mask)
        if cache.slot_mapping is not None:
            slot = tl.load(cache.slot_mapping + token, token < num_slots, -1)
            block, offset = slot // block_size, slot % block_size
            latents = cache.latents + block * cache_strides[0] + offset * cache_strides[1]
            keys = cache.keys + block * cache_strides[2] + offset * cache_strides[3]
            tl.store(latents + latent_column, latent, latent_mask & (slot >= 0))
            tl.store(keys + key_column, key, key_mask & (slot >= 0))


def latent_rope_kv_write(
    inputs: LatentInputs, eps: float, cache: LatentCache
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `fused.LATENT_ROPE_KV_WRITE`."""
    query, latent, key = inputs[:3]
    (num_tokens, num_heads, head_size), widths = query.shape, (latent.size(1), key.size(1))
    blocks = (size for width in widths for size in (width, next_power_of_2(width)))
    sizes = LatentLayout(num_heads * head_size, head_size, *blocks)
    num_slots = 0
    paging: tuple[tuple[int, ...], int] = (0, 0, 0, 0), 0
    if cache.latents is not None and cache.keys is not None and cache.slot_mapping is not None:
        num_slots = len(cache.slot_mapping)
        paging = cache.latents.stride()[:2] + cache.keys.stride()[:2], cache.keys.size(1)
    outputs = allocate_like(query), allocate_like(latent), allocate_like(key)
    row_strides = query.stride(0), latent.stride(0), key.stride(0)
    grid = num_tokens, 1 + cdiv(sizes.query_width, QUERY_BLOCK)
    scalars = row_strides, *paging, eps, sizes, QUERY_BLOCK
    _latent_rope_kv_write_kernel(grid, num_slots, (inputs, outputs, cache), scalars)
    return outputs


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels."""
    return {fused.LATENT_ROPE_KV_WRITE: Kernel(latent_rope_kv_write, check_tokens=ROW_CHECK_TOKENS)}

"""Rotary position embeddings."""

import torch

from . import rules
from .registry import register_kernel

MODES = ("half", "interleave")


@register_kernel("npu_mrope", cache_mode="default")
def mrope(positions, query, key, cos_sin_cache, head_size, mrope_section, rotary_mode):
    """Return `query` and `key` rotated by the rows `positions` of `cos_sin_cache`."""
    plain = mrope_section is None or list(mrope_section) == [0, 0, 0]
    rules.require(plain, "mrope_section is only modelled as [0, 0, 0] or None")
    rules.require_one_of(MODES, rotary_mode=rotary_mode)
    rules.require_rank(2, 2, query=query, key=key, cos_sin_cache=cos_sin_cache)
    rules.require_not_empty(query=query, key=key, cos_sin_cache=cos_sin_cache)
    rules.require_dtype(rules.FLOAT_DTYPES, query=query)
    rules.require_dtype([query.dtype], key=key, cos_sin_cache=cos_sin_cache)
    rules.require_dtype([torch.int64], positions=positions)
    rules.require_shape([(len(query),)], positions=positions)
    # The kernel takes the row strides of these two. CANN would copy the others.
    rules.require(query.stride(1) == key.stride(1) == 1, "rows of query and key must be contiguous")
    rules.require_contiguous(positions=positions, cos_sin_cache=cos_sin_cache)
    rules.require(len(key) == len(query), "query and key must have the same number of tokens")
    rules.require_indices_below(len(cos_sin_cache), positions=positions)
    rotary_dim = cos_sin_cache.shape[1]
    alignment = 64 // query.element_size()
    rules.require(rotary_dim <= head_size, "the rotary dimension must not exceed head_size")
    rules.require(
        rotary_dim % alignment == head_size % alignment == 0,
        f"the rotary dimension and head_size must be multiples of {alignment}",
    )
    rules.require(
        query.shape[1] % head_size == key.shape[1] % head_size == 0,
        "head_size must divide the widths of query and key",
    )

    cos, sin = (
        torch.cat([part, part], -1) if rotary_mode == "half" else part.repeat_interleave(2, -1)
        for part in cos_sin_cache[positions, None].chunk(2, -1)
    )

    def embed(x):
        heads = x.unflatten(1, (-1, head_size))
        rotated = _rotate(heads[..., :rotary_dim], cos, sin, rotary_mode)
        return torch.cat([rotated, heads[..., rotary_dim:]], -1).flatten(1)

    return embed(query), embed(key)


@register_kernel("npu_rotary_mul")
def rotary_mul(input, r1, r2, rotary_mode):
    """Return `input` rotated by the cosines `r1` and the sines `r2`."""
    rules.require_one_of(MODES, rotary_mode=rotary_mode)
    rules.require_rank(4, 4, input=input, r1=r1)
    rules.require_dtype(rules.FLOAT_DTYPES, input=input)
    rules.require_dtype([input.dtype], r1=r1)
    rules.require_like(r1, r2=r2)
    head_size = input.shape[3]
    rules.require(head_size < 896 and head_size % 2 == 0, "head_size must be even and below 896")
    rules.require(
        any(
            _is_valid_layout(layout, input, r1, rotary_mode) for layout in ("BNSD", "BSND", "SBND")
        ),
        f"no layout lets r1 of {list(r1.shape)} broadcast over {list(input.shape)} in"
        f" {rotary_mode} mode, with the batch and the heads below 1000",
    )
    rules.require(not (torch.stack([r1, r2]).abs() > 1).any(), "r1 and r2 must lie in [-1, 1]")
    return _rotate(input, r1, r2, rotary_mode)


@register_kernel("npu_apply_rotary_pos_emb")
def apply_rotary_pos_emb(query, key, cos, sin, layout, rotary_mode):
    """Rotate `query` and `key` by `cos` and `sin`, and return them."""
    rules.require_one_of(["BSND", "TND"], layout=layout)
    rules.require_one_of(["half"], rotary_mode=rotary_mode)
    rules.require_rank(len(layout), len(layout), query=query, key=key)
    rules.require_not_empty(query=query, key=key)
    rules.require_contiguous(query=query, key=key, cos=cos, sin=sin)  # CANN would copy them.
    rules.require_dtype(rules.FLOAT_DTYPES, query=query)
    rules.require_dtype([query.dtype], key=key, cos=cos, sin=sin)
    *tokens, _, head_size = query.shape
    rules.require_one_of([64, 128], head_size=head_size)
    rules.require_shape([(*tokens, key.shape[-2], head_size)], key=key)
    rules.require_shape([(*tokens, 1, head_size)], cos=cos, sin=sin)
    # In place, although the schema declares no mutation.
    return tuple(x.copy_(_rotate(x, cos, sin, rotary_mode)) for x in (query, key))


@register_kernel("npu_qkv_rms_norm_rope_cache", cache_mode="PA_NZ")
def qkv_rms_norm_rope_cache(
    qkv,
    q_gamma,
    k_gamma,
    cos,
    sin,
    index,
    q_out,
    k_cache,
    v_cache,
    qkv_size,
    head_nums,
    epsilon,
    is_output_qkv,
):
    """Normalize and rotate the q and k of `qkv`, fill the outputs, and return q, k and v."""
    rules.require(is_output_qkv, "is_output_qkv is only modelled as True")
    batch, seq_len, heads, head_size = qkv_size
    tokens, (q_heads, k_heads, v_heads) = batch * seq_len, head_nums
    rules.require_one_of([128], head_size=head_size)
    rules.require(heads == sum(head_nums), "head_nums must add up to qkv_size[2]")
    rules.require(k_heads == v_heads and q_heads % k_heads == 0, "head_nums must describe GQA")
    rules.require_not_empty(qkv=qkv)
    rules.require_dtype(rules.HALF_DTYPES, qkv=qkv)
    tensors = {"q_gamma": q_gamma, "k_gamma": k_gamma, "cos": cos, "sin": sin, "q_out": q_out}
    tensors |= {"k_cache": k_cache, "v_cache": v_cache}
    rules.require_dtype([qkv.dtype], **tensors)
    rules.require_dtype([torch.int64], index=index)
    rules.require_contiguous(qkv=qkv, index=index, **tensors)  # CANN would copy them.
    rules.require_shape([(tokens, heads * head_size)], qkv=qkv)
    rules.require_shape([(head_size,)], q_gamma=q_gamma, k_gamma=k_gamma)
    rules.require_shape([(tokens, head_size)], cos=cos, sin=sin)
    rules.require_shape([(tokens,)], index=index)
    rules.require_shape([(tokens, q_heads * head_size)], q_out=q_out)
    blocks, _, block_size, _ = k_cache.shape
    cache_shape = blocks, k_heads * head_size // 16, block_size, 16
    rules.require_shape([cache_shape], k_cache=k_cache, v_cache=v_cache)
    rules.require(block_size % 32 == 0, "the block size must be a multiple of 32")
    rules.require(blocks >= -(-seq_len // block_size) * batch, "the caches have too few blocks")
    slots = index[index != -1]
    rules.require_indices_below(blocks * block_size, index=slots)
    rules.require_unique(index=slots)

    def embed(x, gamma):
        rms = (x.float().square().mean(-1, keepdim=True) + epsilon).sqrt()
        return _rotate(x / rms * gamma, cos[:, None], sin[:, None], "half").to(qkv.dtype)

    q, k, v = qkv.view(tokens, heads, head_size).split(head_nums, 1)
    q, k, v = (x.flatten(1) for x in (embed(q, q_gamma), embed(k, k_gamma), v))
    q_out.copy_(q)
    for cache, rows in (k_cache, k), (v_cache, v):
        cache[slots // block_size, :, slots % block_size] = rows.view(tokens, -1, 16)[index != -1]
    return q, k, v


def _is_valid_layout(layout, x, cos, mode):
    """Return whether the shapes are valid in `layout`. The op takes no layout argument."""
    sizes = dict(zip(layout, x.shape, strict=True))
    if mode == "half":
        broadcasts, small = ["BN", "N", ""], max(sizes["B"], sizes["N"]) < 1000
    else:
        broadcasts, small = ["BN"], sizes["B"] * sizes["N"] < 1000
    shapes = [tuple(1 if axis in axes else sizes[axis] for axis in layout) for axes in broadcasts]
    return small and cos.shape in shapes


def _rotate(x, cos, sin, mode):
    x_float = x.float()
    if mode == "half":
        first, second = x_float.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    else:
        rotated = torch.stack([-x_float[..., 1::2], x_float[..., ::2]], -1).flatten(-2)
    return (x_float * cos.float() + rotated * sin.float()).to(x.dtype)

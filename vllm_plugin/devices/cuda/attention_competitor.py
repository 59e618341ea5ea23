"""What runs on CUDA in place of the fused attention, and the batches on which both are timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_plugin.devices.cuda.kernels import rotary
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS
from vllm_plugin.ops.attention import DecodeBatch, Softmax
from vllm_plugin.ops.check_spec import Arguments, CheckBatch, CheckRequest
from vllm_plugin.ops.kernel_set import Competitor
from vllm_plugin.ops.rotary import RotaryInputs, RotaryOptions

SHORT_CONTEXT, LONG_CONTEXT = 128, 32768
# The KV cache of a timed batch is no larger than this, which shortens the long context.
MAX_KV_CACHE_BYTES = 512 << 20
# Of the small batches, this one divides worst among the SMs. A larger range begins with its worst.
UNEVEN_REQUEST_COUNT = 11


def _bind_flash_attention(
    config: VllmConfig, softmax: Softmax, batch: DecodeBatch, output: Tensor, shared: Arguments
) -> Callable[..., Any]:
    """Bind FlashAttention's own arguments, as they are in a full graph."""
    (_, num_heads, head_size), options = output.shape, config.attention_config
    _, num_kv_heads, block_size, _ = batch.kv_cache.shape
    version = options.flash_attn_version or flash_attn.get_flash_attn_version(
        head_size=head_size,
        requires_softcap=bool(softmax.soft_cap),
        has_sinks=softmax.has_sinks,
        fp8_kv_cache=batch.key_scale is not None,
    )
    num_splits = options.flash_attn_max_num_splits_for_cuda_graph if version == 3 else 0
    scheduler_metadata = None
    if version == 3:
        scheduler_metadata = flash_attn.get_scheduler_metadata(
            batch_size=len(batch.seq_lens),
            num_heads_q=num_heads,
            num_heads_kv=num_kv_heads,
            headdim=head_size,
            cache_seqlens=batch.seq_lens,
            qkv_dtype=batch.kv_cache.dtype,
            page_size=block_size,
            num_splits=num_splits,
            **shared,
        )
    return partial(
        flash_attn._FA4_DENSE_ATTENTION_KERNEL,
        scheduler_metadata=scheduler_metadata,
        fa_version=version,
        num_splits=num_splits,
        s_aux=batch.sinks,
    )


def _bind_triton_attention(batch: DecodeBatch, output: Tensor) -> Callable[..., Any]:
    """Bind the own arguments of vLLM's Triton attention, which splits a small batch's contexts."""
    from vllm.v1.attention.backends import triton_attn

    num_tokens, num_heads, head_size = output.shape
    shape = num_tokens, num_heads, triton_attn.NUM_PAR_SOFTMAX_SEGMENTS
    allocate = partial(output.new_empty, dtype=torch.float32)
    return partial(
        triton_attn.unified_attention,
        seq_threshold_3D=triton_attn.MIN_LAUNCH_GRID_SIZE_2D // batch.kv_cache.size(1),
        num_par_softmax_segments=shape[2],
        softmax_segm_output=allocate((*shape, next_power_of_2(head_size))),
        softmax_segm_max=allocate(shape),
        softmax_segm_expsum=allocate(shape),
        sinks=batch.sinks,
        kv_quant_mode=KVQuantMode.NONE if batch.key_scale is None else KVQuantMode.FP8_PER_TENSOR,
    )


def _uses_triton_attention(config: VllmConfig) -> bool:
    return config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN


def _bind_attention(
    config: VllmConfig,
    inputs: RotaryInputs,
    options: RotaryOptions,
    softmax: Softmax,
    output: Tensor,
    batch: DecodeBatch,
) -> Callable[[], None]:
    """Bind the KV write and vLLM's attention."""
    kv_cache, _, block_table, seq_lens = batch[:4]
    max_len = config.model_config.max_model_len
    halves = kv_cache.transpose(1, 2).split(output.size(2), dim=-1)
    keys, values = map(canonicalize_singleton_dim_strides, halves)
    padding = max(cdiv(max_len, kv_cache.size(2)) - block_table.size(1), 0)
    block_table = functional.pad(block_table, (0, padding))
    cache, query_starts = batch.get_destination(options.shares_cache), batch.get_query_starts()
    scales = batch.query_scale if options.quantizes_query else None, *cache[-2:]
    shape = len(seq_lens), kv_cache.size(1)
    descales = {
        name: None if scale is None else canonicalize_singleton_dim_strides(scale.expand(shape))
        for name, scale in zip(("q_descale", "k_descale", "v_descale"), scales, strict=True)
    }
    shared = {
        "cu_seqlens_q": query_starts,
        "max_seqlen_q": int(query_starts.diff().max()),
        "max_seqlen_k": max_len,
        "causal": True,
        "window_size": (softmax.window - 1, 0) if softmax.window else (-1, -1),
    }
    if _uses_triton_attention(config):
        attend = _bind_triton_attention(batch, output)
    else:
        attend = _bind_flash_attention(config, softmax, batch, output, shared)

    def launch() -> None:
        query, _ = rotary.rope_kv_write(inputs, options, cache)
        attend(
            q=query,
            k=keys,
            v=values,
            out=output,
            seqused_k=seq_lens,
            block_table=block_table,
            softmax_scale=softmax.scale,
            softcap=softmax.soft_cap,
            **descales,
            **shared,
        )

    return launch


def _get_attention_batches(config: VllmConfig, specs: Arguments) -> list[CheckBatch]:
    """Return batches with a short context and with the longest that can be timed.

    With speculative decoding there are two of each: a decode step and a verification step.
    """
    key, max_len = specs["key"], config.model_config.max_model_len
    num_tokens, num_kv_heads, head_size = key.shape
    # The cache's random values are drawn in the key's dtype, even if it stores FP8.
    token_bytes = 2 * num_kv_heads * head_size * key.dtype.itemsize
    batches: list[CheckBatch] = []
    for query_len in sorted({1, min(specs["max_query_len"], num_tokens)}):
        query_lens = [min(query_len, rest) for rest in range(num_tokens, 0, -query_len)]
        affordable = MAX_KV_CACHE_BYTES // (len(query_lens) * token_bytes)
        longest = max(min(LONG_CONTEXT, affordable, specs["window"] or max_len, max_len), query_len)
        for seq_len in sorted({min(SHORT_CONTEXT, longest), longest}):
            batches.append([CheckRequest(seq_len, each) for each in query_lens])
        if (num_tokens, query_len) == (FEW_TOKENS, 1):
            padding = [CheckRequest(0)] * (num_tokens - UNEVEN_REQUEST_COUNT)
            batches.append([CheckRequest(longest)] * UNEVEN_REQUEST_COUNT + padding)
    return batches


def get_attention_competitor(config: VllmConfig, static_max_tokens: int) -> Competitor:
    """Return the competitor of `fused.ROPE_ATTENTION`."""
    return Competitor(
        "Triton attention" if _uses_triton_attention(config) else "FlashAttention",
        static_max_tokens,
        partial(_bind_attention, config),
        cold_parameter="kv_cache",
        get_batches=partial(_get_attention_batches, config),
        max_context=config.model_config.max_model_len,
    )

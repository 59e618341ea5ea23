"""CUDA's `KernelSet`, and the conditions under which a layer keeps vLLM's attention."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_plugin.compiler.inductor import get_matmul_precision
from vllm_plugin.devices.cuda import moe, quantized_linear
from vllm_plugin.devices.cuda.competitors import get_competitors
from vllm_plugin.devices.cuda.kernel_timer import CudaKernelTimer
from vllm_plugin.devices.cuda.kernels import (
    attention,
    gated_delta,
    latent_rotary,
    lora,
    matmul,
    mrope,
    pointwise,
    quantized_outputs,
    rotary,
    sandwich_matmul,
)
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.features.predicates import has_backend_for_head_sizes
from vllm_plugin.ops.attention import ROPE_ATTENTION, Softmax
from vllm_plugin.ops.definition import QuantScheme
from vllm_plugin.ops.kernel_set import KernelSet

# Older GPUs have no FP8 instructions, and vLLM's kernels widen the weights there.
MIN_FP8_CAPABILITY = 89
ATTENTION_IMPLS = frozenset({"FlashAttentionImpl", "FlashInferImpl", "TritonAttentionImpl"})
# Models with bidirectional image attention get a pair of the above.
ATTENTION_IMPLS |= {"CompositeAttentionImpl"}
# The MLA implementations whose unquantised cache has vLLM's plain layout.
ATTENTION_IMPLS |= {"CutlassMLAImpl", "FlashAttnMLAImpl", "FlashInferMLAImpl"}
ATTENTION_IMPLS |= {"FlashMLAImpl", "TritonMLAImpl"}
DECODE_IMPLS = "FlashAttentionImpl", "TritonAttentionImpl"


def create_kernel_set(config: VllmConfig) -> KernelSet:
    """Return the kernels that the current GPU can run for `config`."""
    table = {
        op: kernel
        for module in (
            matmul,
            quantized_linear,
            sandwich_matmul,
            pointwise,
            quantized_outputs,
            rotary,
            mrope,
            latent_rotary,
            attention,
            gated_delta,
            moe,
            lora,
        )
        for op, kernel in module.get_kernels(config).items()
        if op.quant_scheme is not QuantScheme.FP8 or query_device().capability >= MIN_FP8_CAPABILITY
    }
    for op, competitor in get_competitors(config).items():
        if op in table:
            table[op] = replace(table[op], competitor=competitor)
    reason = _get_disabled_reason(config)
    table[ROPE_ATTENTION] = replace(table[ROPE_ATTENTION], disabled_reason=reason)
    return KernelSet(
        "cuda",
        table,
        ATTENTION_IMPLS,
        block_size=config.cache_config.block_size,
        get_inductor_target=get_inductor_target,
        get_softmax=partial(get_softmax, config),
        cache_dtypes=rotary.get_cache_dtypes(),
        # Triton's interpreter needs no GPU.
        timer=CudaKernelTimer() if torch.cuda.is_available() else None,
    )


def get_inductor_target() -> dict[str, object]:
    """Return the properties of the GPU and the settings that Inductor's code depends on."""
    index, matmul = torch.cuda.current_device(), torch.backends.cuda.matmul
    gpu = torch.cuda.get_device_properties(index)
    return {
        "matmul_precision": get_matmul_precision(matmul),
        "fp16_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduction": matmul.allow_bf16_reduced_precision_reduction,
        # Generated code contains its device index.
        "device_index": index,
        "gpu": f"{gpu.name} sm_{gpu.major}{gpu.minor} x{gpu.multi_processor_count}",
        "cuda": str(torch.version.cuda),
        "triton": triton.__version__,
    }


def _describe_first_used(features: dict[str, object]) -> str | None:
    return next((f"vLLM's attention is kept for {f}" for f, used in features.items() if used), None)


def _get_disabled_reason(config: VllmConfig) -> str | None:
    """Return why `config` rules out the fused attention for all layers, or None."""
    options, speculative = config.attention_config, config.speculative_config
    backend = options.backend or options.flash_attn_version
    is_chosen = options.backend_per_kind or (backend and not has_backend_for_head_sizes(config))
    features = {
        "the attention backend that the settings choose": is_chosen,
        # A connector loads and saves each layer around vLLM's op.
        "a KV connector": config.kv_transfer_config,
        "the draft's own attention backend": speculative and speculative.attention_backend,
        "fast prefill for shared KV": config.cache_config.kv_sharing_fast_prefill,
        "a window that keeps the prompt": config.model_config.rswa_window,
    }
    return _describe_first_used(features)


def get_softmax(config: VllmConfig, layer: AttentionLayerBase) -> Softmax | str:
    """Return the softmax parameters of `layer`, or why it keeps vLLM's attention.

    The fused kernel replaces only FlashAttention and vLLM's Triton attention, whose batch metadata
    it can read.
    """
    impl: Any = getattr(layer, "impl", None)
    impl = getattr(impl, "causal_impl", impl)  # The part of a composite that serves decode steps.
    if type(layer) is not Attention or type(impl).__name__ not in DECODE_IMPLS:
        return "vLLM's attention is kept for any but a plain FlashAttention or Triton layer"
    is_triton = type(impl).__name__ == "TritonAttentionImpl"
    features = {
        "Triton attention in float32": is_triton and layer.dtype == torch.float32,
        "chunked attention": is_triton and impl.chunk_lookback >= 0,
        "ALiBi": impl.alibi_slopes is not None,
        "sinks in another dtype": impl.sinks is not None and impl.sinks.dtype != layer.dtype,
        "sinks in a composite backend": impl.sinks is not None and impl is not layer.impl,
        # Its token is not at the position whose entry the target has stored.
        "a draft layer that reads the target's cache": layer.is_draft_layer
        and layer.kv_sharing_target_layer_name,
        "context parallelism": impl.dcp_world_size > 1,
    }
    # vLLM's window counts the tokens before the query, and is -1 if there is none.
    window, soft_cap = impl.sliding_window[0] + 1, float(impl.logits_soft_cap)
    max_query_len = attention.get_max_query_len(config, layer.is_draft_layer, layer.head_size)
    softmax = Softmax(impl.scale, window, soft_cap, impl.sinks is not None, max_query_len)
    return _describe_first_used(features) or softmax

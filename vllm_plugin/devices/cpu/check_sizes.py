"""The sizes with which the self-check reaches each code path of the kernels in `csrc/`."""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.v1.attention.backend import AttentionType

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.devices.cpu.attention import PagedAttention
from vllm_plugin.devices.cpu.moe import CpuMoEMethod
from vllm_plugin.fx.values import NUM_TOKENS, Size, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import CheckBatch, CheckRequest

# The constants of the same names in csrc/, each at its largest over dtypes and instruction sets.
MAX_DOT_TOKENS = 28
BLOCK_TOKENS = 128
PACK_TOKENS = 512
DOT_BLOCK_ROWS = 768
PANEL_BLOCK_ROWS = 96
PREFILL_ROWS = 128
PREFILL_KEYS = 48
MIN_KEYS_PER_SPLIT = 256
DELTA_TOKENS = 32
QUANTIZED_BLOCK_TOKENS = 48
QUANTIZED_BLOCK_TILES = 24

# Added to a tile size, so that the last tile is partial.
REMAINDER = 13
# Dot products have a variant for 1 to 4 tokens, and 7 takes two groups. The others take panels.
MATMUL_TOKENS = (2, 3, 7, MAX_DOT_TOKENS + 1, BLOCK_TOKENS + 3, PACK_TOKENS + 5)
# The check gives one expert 15 of 16 tokens, which must still exceed `PACK_TOKENS`.
EXPERT_TOKENS = (*MATMUL_TOKENS[:-1], PACK_TOKENS * 9 // 8)
# The quantised microkernel has a variant for 1 to 6 tokens, and 7 and 11 take two of them each.
QUANTIZED_TOKENS = (2, 7, 11, QUANTIZED_BLOCK_TOKENS + 5, PACK_TOKENS + 5)
# The other kernels loop over tokens. This many are enough work to be split among threads.
ROW_TOKENS = (131,)
# The check has two long requests, each of which takes two passes over its state.
GATED_DELTA_TOKENS = (2 * DELTA_TOKENS + REMAINDER,)
# A decode whose keys are split into parts, with or without the window that the check uses.
SPLIT_SEQ_LEN = 2 * MIN_KEYS_PER_SPLIT + 3 * REMAINDER
MAX_WINDOW = SPLIT_SEQ_LEN - REMAINDER


def _get_mixed_batch(window: int) -> CheckBatch:
    """Return decodes, a padding row, a short chunk, a whole prompt and a chunk after a context."""
    chunk = PREFILL_ROWS + REMAINDER
    return [
        CheckRequest(1),
        CheckRequest(SPLIT_SEQ_LEN),
        CheckRequest(0),
        CheckRequest(PREFILL_KEYS + window, query_len=2),
        CheckRequest(PREFILL_KEYS - REMAINDER, query_len=PREFILL_KEYS - REMAINDER),
        CheckRequest(chunk + PREFILL_KEYS + window, query_len=chunk),
    ]


# The last two rows belong to no request.
ATTENTION_TOKENS = (sum(request.query_len for request in _get_mixed_batch(0)) + 2,)


def get_attention_batches(num_tokens: int, window: int) -> list[CheckBatch]:
    """Return the batches for `num_tokens`, which is 1 or the count in `ATTENTION_TOKENS`."""
    return [[CheckRequest(SPLIT_SEQ_LEN)] if num_tokens == 1 else _get_mixed_batch(window)]


def get_matmul_outputs(num_tokens: int) -> int:
    """Return the number of output columns that gives each thread more than one block of them."""
    block_rows = DOT_BLOCK_ROWS if num_tokens <= MAX_DOT_TOKENS else PANEL_BLOCK_ROWS
    return torch.get_num_threads() * (block_rows + REMAINDER)


def get_layer_calls(layers: Iterable[nn.Module]) -> Iterator[Call]:
    """Yield the calls that the attention and MoE layers among `layers` make."""
    for layer in layers:
        impl = getattr(layer, "impl", None)
        if isinstance(impl, PagedAttention) and impl.attn_type != AttentionType.ENCODER_ONLY:
            dtype, window = cast(torch.dtype, layer.dtype), min(impl.window, MAX_WINDOW)
            query = _create_spec(dtype, NUM_TOKENS, impl.num_heads, impl.head_size)
            key = _create_spec(dtype, NUM_TOKENS, impl.num_kv_heads, impl.head_size)
            cache = _create_spec(dtype, 1, impl.num_kv_heads, 1, 2 * impl.head_size)
            sinks = None if impl.sinks is None else _create_spec(dtype, impl.num_heads)
            key_ends = _create_spec(torch.int32, NUM_TOKENS)
            specs = query, cache, impl.scale, window, impl.soft_cap, query, sinks, key_ends
            yield fused.KV_WRITE.name, (key, key)
            yield fused.PAGED_ATTENTION.name, specs
        elif isinstance(getattr(layer, "quant_method", None), CpuMoEMethod):
            yield _get_experts_call(layer)


def _create_spec(dtype: torch.dtype, *shape: Size) -> TensorSpec:
    return TensorSpec.from_shape(shape, dtype, torch.device("cpu"))


def _get_experts_call(layer: RoutedExperts) -> Call:
    """Return the layer's call, with each dimension limited to the size that reaches all paths."""
    _, hidden_size, intermediate_size = layer.w2_weight.shape
    hidden_size = min(hidden_size, DOT_BLOCK_ROWS + REMAINDER)
    intermediate_size = min(intermediate_size, PANEL_BLOCK_ROWS + REMAINDER)
    dtype, top_k = layer.w2_weight.dtype, min(layer.top_k, 2)
    num_experts, has_bias = top_k + 3, layer.moe_config.has_bias
    return fused.EXPERTS.name, (
        _create_spec(dtype, NUM_TOKENS, hidden_size),
        _create_spec(torch.float32, NUM_TOKENS, top_k),
        _create_spec(torch.int32, NUM_TOKENS, top_k),
        _create_spec(dtype, num_experts, 2 * intermediate_size, hidden_size),
        _create_spec(dtype, num_experts, hidden_size, intermediate_size),
        layer.activation.value,
        _create_spec(dtype, num_experts, 2 * intermediate_size) if has_bias else None,
        _create_spec(dtype, num_experts, hidden_size) if has_bias else None,
    )

"""The CPU kernels on tensors, and their `Kernel` entries. `vllm_plugin.ops` defines the results.

Each kernel makes one `native.launch_kernel`, and never reads or copies a tensor's values, so that
replaying the launch is the same as calling the function. Layouts are checked here, because the
library receives only addresses. Indices held in tensors are checked there.
"""

import math
from functools import partial

import torch
from torch import Tensor

from vllm_plugin.devices.cpu import check_sizes, gated_kernels, native
from vllm_plugin.devices.cpu.graphs import record_as_one_call
from vllm_plugin.devices.cpu.native import Argument
from vllm_plugin.devices.cpu.operands import (
    create_layout_error,
    get_address,
    get_context,
    get_heads,
    get_norm,
    get_rows,
)
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.rotary import PagedCache, RotaryInputs, RotaryOptions

# The largest token count for which a compiled graph uses these matmuls, if they have a limit.
SMALL_BATCH = 32
_NO_CACHE = (None, 0, 0, 0, 0, 0, None, 0)
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}


def _get_cache(cache: Tensor, dtype: torch.dtype, num_heads: int, size: int) -> tuple[int, ...]:
    """Return the address, block count, block size and first three strides of a paged KV cache."""
    (num_blocks, heads, block_size, width), (*strides, step) = cache.shape, cache.stride()
    if cache.dtype is dtype and (heads, width, step) == (num_heads, 2 * size, 1) and cache.is_cpu:
        return cache.data_ptr(), num_blocks, block_size, *strides
    expected = f"{dtype} (blocks, {num_heads}, block_size, {2 * size}), last stride 1"
    raise create_layout_error(cache, expected)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    kind: str = "rms",
    bias: Tensor | None = None,
    factor: float = 1.0,
    inner_weight: Tensor | None = None,
    sum_scale: Tensor | None = None,
    parallel: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `fused.ADD_NORM`, or with the defaults `fused.ADD_RMS_NORM`."""
    dtype, shape = x.dtype, x.shape
    out = x if weight is None else x.new_empty(shape)
    residual_sum = x if residual is None else x.new_empty(shape)
    native.launch_kernel(
        native.load_library().splice_add_norm,
        *get_context(x),
        math.prod(shape[:-1]),
        shape[-1],
        *get_rows(x, dtype, shape),
        *get_rows(residual, dtype, shape),
        *get_norm(x, weight, eps, kind, bias),
        get_address(inner_weight, dtype, shape[-1]),
        factor,
        get_address(sum_scale, dtype, 1),
        *get_rows(parallel, dtype, shape),
        out.data_ptr(),
        residual_sum.data_ptr(),
    )
    return out, residual_sum


def norm(
    x: Tensor, weight: Tensor, eps: float, kind: str = "rms", bias: Tensor | None = None
) -> Tensor:
    """Run `fused.NORM`, or with the defaults `fused.RMS_NORM`."""
    return add_norm(x, None, weight, eps, kind, bias)[0]


def norm_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, kind: str) -> Tensor:
    """Run `fused.NORM_ADD`."""
    return add_norm(x, residual, None, eps, kind, inner_weight=weight)[1]


def activate(x: Tensor, activation: str, is_gated: bool = False) -> Tensor:
    """Run `fused.ACTIVATE`, or if `is_gated` `fused.ACT_MUL`."""
    *batch_shape, input_width = x.shape
    width = input_width >> is_gated
    out = x.new_empty((*batch_shape, width))
    native.launch_kernel(
        native.load_library().splice_activate,
        *get_context(x),
        math.prod(batch_shape),
        width,
        native.ACTIVATION_CODES[activation],
        is_gated,
        *get_rows(x, x.dtype, (*batch_shape, width << is_gated)),
        out.data_ptr(),
    )
    return out


def norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    norm_kind: str = "rms",
    norm_bias: Tensor | None = None,
    is_gated: bool = False,
    residual: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    """Run `fused.NORM_LINEAR`. The last three parameters serve the other linear ops."""
    dtype, shape = x.dtype, x.shape
    k, n = shape[-1], weight.shape[0] >> is_gated
    out = x.new_empty(out_shape := (*shape[:-1], n))
    native.launch_kernel(
        native.load_library().splice_linear,
        *get_context(x),
        math.prod(out_shape[:-1]),
        k,
        n,
        native.ACTIVATION_CODES[activation],
        is_gated,
        *get_rows(x, dtype, shape),
        *get_norm(x, norm_weight, eps, norm_kind, norm_bias),
        get_address(weight, dtype, n << is_gated, k),
        get_address(bias, dtype, n << is_gated),
        factor,
        *get_rows(residual, dtype, out_shape),
        out.data_ptr(),
    )
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `fused.LINEAR`."""
    return norm_linear(x, None, 0.0, weight, bias)


def linear_add(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, factor: float = 1.0
) -> Tensor:
    """Run `fused.LINEAR_ADD`."""
    return norm_linear(x, None, 0.0, weight, bias, residual=residual, factor=factor)


act_mul = partial(activate, is_gated=True)
silu_mul = partial(act_mul, activation="silu")
gated_linear = partial(norm_linear, is_gated=True)


def experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Run `fused.EXPERTS`."""
    dtype, (num_tokens, top_k), (num_experts, k, n) = x.dtype, topk_ids.shape, down.shape
    out, sizes = x.new_empty(num_tokens, k), (num_tokens, k, n, num_experts, top_k)
    native.launch_kernel(
        native.load_library().splice_experts,
        *get_context(x),
        *sizes,
        native.ACTIVATION_CODES[activation],
        *get_rows(x, dtype, (num_tokens, k)),
        get_address(topk_weights, torch.float32, num_tokens, top_k),
        get_address(topk_ids, torch.int32, num_tokens, top_k),
        get_address(gate_up, dtype, num_experts, 2 * n, k),
        get_address(down, dtype, num_experts, k, n),
        get_address(gate_up_bias, dtype, num_experts, 2 * n),
        get_address(down_bias, dtype, num_experts, k),
        out.data_ptr(),
    )
    return out


def _get_write_arguments(
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor | None,
    slot_mapping: Tensor | None,
    any_head_stride: bool = False,
) -> tuple[Argument, ...]:
    """Return the arguments that `splice_kv_write` takes, and `splice_rope_kv_write` begins with."""
    dtype, shape = key.dtype, key.shape
    destination: tuple[Argument, ...] = _NO_CACHE
    if kv_cache is not None and slot_mapping is not None:
        num_slots, cache = slot_mapping.numel(), _get_cache(kv_cache, dtype, shape[1], shape[2])
        destination = *cache, get_address(slot_mapping, torch.int64, num_slots), num_slots
    layout = dtype, shape, any_head_stride
    sources = *get_heads(key, *layout), *get_heads(value, *layout)
    return *get_context(key), *shape, *sources, *destination


def kv_write(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Run `fused.KV_WRITE`."""
    arguments = _get_write_arguments(key, value, kv_cache, slot_mapping)
    native.launch_kernel(native.load_library().splice_kv_write, *arguments)


def rope_kv_write(
    inputs: RotaryInputs, options: RotaryOptions, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Run `fused.ROPE_KV_WRITE`."""
    query, key, value, cos, sin, positions, query_weight, key_weight = inputs
    dtype, (num_tokens, _, size), num_heads = key.dtype, key.shape, query.shape[1]
    rotary_dim, table_shape = options.rotary_dim, cos.shape
    if rotary_dim % 2 or rotary_dim > size or table_shape[1] not in (rotary_dim // 2, rotary_dim):
        raise ValueError(f"{rotary_dim=} does not fit head_size={size} and {cos.shape=}")
    spans_heads, has_float32_tables = inputs.norm_spans_heads, cos.dtype is torch.float32
    table_dtype = cos.dtype if has_float32_tables else dtype
    query_out, key_out = query.new_empty(query.shape), key.new_empty(key.shape)
    native.launch_kernel(
        native.load_library().splice_rope_kv_write,
        *_get_write_arguments(key, value, *cache[:2], not spans_heads),
        num_heads,
        *get_heads(query, dtype, (num_tokens, num_heads, size), not spans_heads),
        *get_rows(cos, table_dtype, table_shape),
        *get_rows(sin, table_dtype, table_shape),
        *table_shape,
        get_address(positions, torch.int64, num_tokens),
        get_address(query_weight, dtype, num_heads * size if spans_heads else size),
        get_address(key_weight, dtype, key.shape[1] * size if spans_heads else size),
        options.eps,
        native.NORM_CODES["offset_rms" if options.weight_offset else "rms"],
        rotary_dim,
        int(options.interleaved),
        int(options.normalizes_value),
        query.stride(1),
        key.stride(1),
        value.stride(1),
        int(has_float32_tables),
        int(spans_heads),
        query_out.data_ptr(),
        key_out.data_ptr(),
    )
    return query_out, key_out


def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    output: Tensor,
    sinks: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> None:
    """Run `fused.PAGED_ATTENTION`."""
    num_tokens, num_heads, size = shape = query.shape
    dtype, num_kv_heads = query.dtype, kv_cache.shape[1]
    num_requests, table_width = table_shape = block_table.shape
    if num_kv_heads == 0 or num_heads % num_kv_heads:
        raise ValueError(f"{num_heads=} is not a multiple of {num_kv_heads=}")
    native.launch_kernel(
        native.load_library().splice_paged_attention,
        *get_context(query),
        num_tokens,
        num_heads,
        num_kv_heads,
        size,
        *get_heads(query, dtype, shape),
        *_get_cache(kv_cache, dtype, num_kv_heads, size),
        num_requests,
        *get_rows(block_table, torch.int32, table_shape),
        table_width,
        get_address(query_start_loc, torch.int32, num_requests + 1),
        get_address(seq_lens, torch.int32, num_requests),
        scale,
        window,
        soft_cap,
        *get_heads(output, dtype, shape),
        get_address(sinks, dtype, num_heads),
        get_address(key_ends, torch.int32, num_tokens),
    )


def get_matmul_token_limit(dtype: torch.dtype) -> int | None:
    """Return the most tokens for which these matmuls are faster than torch's, or None for any."""
    if dtype not in native.DTYPE_CODES:
        return 0
    if native.get_active_isa() == "portable":
        # Narrow vectors suffice only while memory-bound, and they convert float16 slowly.
        return 0 if dtype is torch.float16 else 2
    if dtype is torch.float32:
        return 128  # Above this, torch's BLAS is as fast.
    if dtype is torch.bfloat16 and native.get_active_isa() == "avx512_bf16":
        return None
    # Torch's native 16-bit instructions help only once the matmul is no longer memory-bound.
    capabilities = torch.cpu.get_capabilities()
    return 4 if any(capabilities.get(name) for name in _NATIVE_INSTRUCTIONS[dtype]) else None


def get_kernels(dtype: torch.dtype) -> KernelTable:
    """Return the entries of this module's kernels, for a model in `dtype`."""
    limit = get_matmul_token_limit(dtype)
    row_kernel = partial(Kernel, check_tokens=check_sizes.ROW_TOKENS)
    matmul_kernel = partial(
        Kernel,
        range_endpoints=() if limit is None else (min(limit, SMALL_BATCH),),
        check_tokens=check_sizes.MATMUL_TOKENS,
        check_outputs=check_sizes.get_matmul_outputs,
    )
    return {
        fused.RMS_NORM: row_kernel(norm),
        fused.ADD_RMS_NORM: row_kernel(add_norm),
        fused.NORM: row_kernel(norm),
        fused.ADD_NORM: row_kernel(add_norm),
        fused.NORM_ADD: row_kernel(norm_add),
        fused.ACTIVATE: row_kernel(activate),
        fused.SILU_MUL: row_kernel(silu_mul),
        fused.ACT_MUL: row_kernel(act_mul),
        fused.SIGMOID_MUL: row_kernel(gated_kernels.sigmoid_mul),
        fused.ROPE_KV_WRITE: row_kernel(rope_kv_write),
        fused.NORM_LINEAR: matmul_kernel(norm_linear),
        fused.GATED_LINEAR: matmul_kernel(gated_linear),
        fused.LINEAR_ADD: matmul_kernel(linear_add),
        fused.LINEAR: matmul_kernel(linear),
        # These references read indices on the host, so a graph must replay each as one call.
        fused.KV_WRITE: row_kernel(kv_write, fallback=record_as_one_call(fused.KV_WRITE.reference)),
        fused.PAGED_ATTENTION: Kernel(
            paged_attention,
            check_tokens=check_sizes.ATTENTION_TOKENS,
            check_batches=check_sizes.get_attention_batches,
            fallback=record_as_one_call(fused.PAGED_ATTENTION.reference),
        ),
        fused.GATED_DELTA: Kernel(
            gated_kernels.gated_delta,
            check_tokens=check_sizes.GATED_DELTA_TOKENS,
            fallback=record_as_one_call(fused.GATED_DELTA.reference),
        ),
        fused.EXPERTS: Kernel(
            experts,
            check_tokens=check_sizes.EXPERT_TOKENS,
            fallback=record_as_one_call(fused.EXPERTS.reference),
        ),
    }

"""The fused ops on torch_npu's operators, each with the limits that its operator documents.

An operand is made contiguous unless the operator is documented to take it as it is.
"""

import functools
import itertools
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import SAMPLE_VECTOR
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.norms import ADD_RMS_NORM_SAMPLES, RMS_NORM_SAMPLES
from vllm_plugin.ops.rotary import PagedCache, RotaryInputs, RotaryOptions, unpack_rotary_arguments

# The feature table rejects a larger `max_num_batched_tokens`.
MAX_BATCH_TOKENS = 65536
# torch's `approximate` argument of each GELU.
_GELU_MODES = {"gelu": "none", "gelu_tanh": "tanh"}


@functools.cache
def get_constant(value: float, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a read-only vector that is filled with `value`. Only the first call is a launch."""
    return torch.full((size,), value, dtype=dtype, device="cpu").to(device)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Run `fused.RMS_NORM`."""
    return torch_npu.npu_rms_norm(x.contiguous(), weight, eps)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Run `fused.ADD_RMS_NORM`."""
    outputs = torch_npu.npu_add_rms_norm(x.contiguous(), residual.contiguous(), weight, eps)
    return outputs[0], outputs[2]


def norm(x: Tensor, weight: Tensor, eps: float, kind: str, bias: Tensor | None) -> Tensor:
    """Run `fused.NORM`."""
    if kind == "layer":
        return functional.layer_norm(x.contiguous(), weight.shape, weight, bias, eps)
    operator = torch_npu.npu_gemma_rms_norm if kind == "offset_rms" else torch_npu.npu_rms_norm
    normed = operator(x.contiguous(), weight, eps)[0]
    return normed if bias is None else normed.add_(bias)


def scaled_add(x: Tensor, addend: Tensor, factor: float) -> Tensor:
    """Run `fused.SCALED_ADD`."""
    return torch.add(addend, x, alpha=factor)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    kind: str,
    bias: Tensor | None,
    factor: float,
    inner_weight: Tensor | None,
    sum_scale: Tensor | None = None,
    parallel: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `fused.ADD_NORM`. The add is part of the norm's launch if it is not scaled or Gemma's."""
    if inner_weight is not None:
        x = norm(x, inner_weight, eps, kind, None)
    if parallel is not None:
        x, factor = scaled_add(x, parallel, factor), 1.0
    is_plain_sum = factor == 1 and sum_scale is None
    if is_plain_sum and kind == "rms" and bias is None:
        return add_rms_norm(x, residual, weight, eps)
    if is_plain_sum and kind == "layer":
        bias = get_constant(0, len(weight), x.dtype, x.device) if bias is None else bias
        normed, _, _, residual_sum = torch_npu.npu_add_layer_norm(
            x.contiguous(), residual.contiguous(), weight, bias, eps, additional_output=True
        )
        return normed, residual_sum
    residual_sum = scaled_add(x, residual, factor)
    if sum_scale is not None:
        residual_sum.mul_(sum_scale)
    return norm(residual_sum, weight, eps, kind, bias), residual_sum


def silu_mul(x: Tensor) -> Tensor:
    """Run `fused.SILU_MUL`."""
    return torch_npu.npu_swiglu(x.contiguous())


def act_mul(x: Tensor, activation: str) -> Tensor:
    """Run `fused.ACT_MUL`. `npu_gelu_mul` would take at most 1024 columns."""
    if activation == "silu":
        return silu_mul(x)
    approximate = int(_GELU_MODES[activation] == "tanh")
    return torch_npu.npu_geglu(x.contiguous(), -1, approximate, activate_left=True)[0]


def activate(x: Tensor, activation: str) -> Tensor:
    """Run `fused.ACTIVATE`."""
    if activation == "silu":
        return functional.silu(x)
    return torch_npu.npu_gelu(x.contiguous(), approximate=_GELU_MODES[activation])


def kv_write(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Store tokens in a cache of shape `[blocks, 2, block_size, kv_heads * head_size]`."""
    keys, values = kv_cache.unflatten(-1, key.shape[1:]).unbind(1)
    key, value = (x[: len(slot_mapping)].contiguous() for x in (key, value))
    torch_npu.npu_scatter_pa_kv_cache(key, value, keys, values, slot_mapping, cache_mode="Norm")


def convert_reference_cache(cache: Tensor) -> Tensor:
    """Return a copy of `cache`, converted from the reference's layout to that of `kv_write`."""
    planes = cache.unflatten(-1, (2, -1)).permute(3, 0, 2, 1, 4).contiguous()
    return planes.flatten(3).transpose(0, 1)


def rope_kv_write(
    inputs: RotaryInputs, options: RotaryOptions, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Run `fused.ROPE_KV_WRITE`."""
    query, key, value, cos, sin, positions, query_weight, key_weight = inputs
    if positions is None and _has_one_angle_per_pair(cos, options.rotary_dim):
        positions = _get_row_indices(query.device)[: len(query)]
    if query_weight is not None and key_weight is not None:
        kind = "offset_rms" if options.weight_offset else "rms"
        first_dim = 1 if inputs.norm_spans_heads else 2
        query, key = (
            norm(x.flatten(first_dim), weight, options.eps, kind, None).view(x.shape)
            for x, weight in ((query, query_weight), (key, key_weight))
        )
    elif positions is None:
        # `npu_apply_rotary_pos_emb` works in place, although its schema does not say so.
        query, key = (x.clone(memory_format=torch.contiguous_format) for x in (query, key))
    if positions is not None:
        rotated = torch_npu.npu_mrope(
            positions,
            query.flatten(1),
            key.flatten(1),
            join_columns(cos, sin),
            query.shape[2],
            mrope_section=[0, 0, 0],
            rotary_mode="interleave" if options.interleaved else "half",
        )
        query, key = rotated[0].view(query.shape), rotated[1].view(key.shape)
    else:
        cos_sin = (x.contiguous().unsqueeze(1) for x in (cos, sin))
        torch_npu.npu_apply_rotary_pos_emb(query, key, *cos_sin, layout="TND")
    if cache.kv_cache is not None and cache.slot_mapping is not None:
        if options.normalizes_value:
            ones = get_constant(1, value.shape[2], value.dtype, value.device)
            value = rms_norm(value, ones, options.eps)
        kv_write(key, value, cache.kv_cache, cache.slot_mapping)
    return query, key


def _has_one_angle_per_pair(cos: Any, rotary_dim: int) -> bool:
    """Return whether `cos` has the rows of a table, as M-RoPE's has, which `npu_mrope` reads."""
    return 2 * cos.shape[1] == rotary_dim


@functools.cache
def _get_row_indices(device: torch.device) -> Tensor:
    return torch.arange(MAX_BATCH_TOKENS, device="cpu").to(device)


def join_columns(*parts: Tensor) -> Tensor:
    """Return the matrices `parts` side by side, without a copy if they were split from one."""
    first = parts[0]
    *offsets, width = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    if all(
        part.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and part.storage_offset() == first.storage_offset() + offset
        and part.stride(1) == 1
        and (len(part) == 1 or part.stride(0) == width)
        for part, offset in zip(parts, offsets, strict=True)
    ):
        return first.as_strided((len(first), width), (width, 1))
    return torch.cat(parts, dim=1)


def _get_rotary_reason(*specs: Any) -> str | None:
    """Return why `rope_kv_write` cannot take arguments with these `specs`, or None if it can."""
    inputs, (_, _, rotary_dim, interleaved, *_) = unpack_rotary_arguments(specs)
    head_size, cos = inputs.query.shape[2], inputs.cos
    uses_table = inputs.positions is not None or _has_one_angle_per_pair(cos, rotary_dim)
    if cos.dtype != inputs.query.dtype:
        return "the rotary operators need cosines and sines in the query's dtype"
    if uses_table and (head_size % 32 or rotary_dim % 32):
        return "npu_mrope needs a head size and a rotary width that are multiples of 32"
    if not uses_table and head_size not in (64, 128):
        return "npu_apply_rotary_pos_emb needs a head size of 64 or 128"
    if not uses_table and (interleaved or cos.shape[1] < head_size):
        return "npu_apply_rotary_pos_emb rotates the two halves of a whole head"
    return None


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    # These reach `npu_add_layer_norm` and `npu_gemma_rms_norm`.
    add_norm_samples = *ADD_RMS_NORM_SAMPLES, "layer", SAMPLE_VECTOR, 1.0, None, None, None
    return {
        fused.RMS_NORM: Kernel(rms_norm),
        fused.ADD_RMS_NORM: Kernel(add_rms_norm),
        fused.NORM: Kernel(norm, samples=(*RMS_NORM_SAMPLES, "offset_rms", None)),
        fused.ADD_NORM: Kernel(add_norm, samples=add_norm_samples),
        fused.SCALED_ADD: Kernel(scaled_add),
        fused.SILU_MUL: Kernel(silu_mul),
        fused.ACT_MUL: Kernel(act_mul),
        fused.ACTIVATE: Kernel(activate),
        fused.ROPE_KV_WRITE: Kernel(rope_kv_write, get_unsupported_reason=_get_rotary_reason),
    }

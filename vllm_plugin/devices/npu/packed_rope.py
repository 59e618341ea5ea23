"""QK-norm and RoPE in one launch of `npu_qkv_rms_norm_rope_cache`, followed by the KV write.

The operator can write only a cache in the NZ layout, which attention does not read here. So it
skips every slot, and returns contiguous keys and values for `kernels.kv_write`.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.npu import kernels
from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import NUM_TOKENS, Sample
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.rotary import PagedCache, RotaryInputs, RotaryOptions, unpack_rotary_arguments

HEAD_SIZE = 128
# The operator loads one head at a time, so it saves launches but is not known to save bandwidth.
MAX_TOKENS = 256
_NZ_BLOCK_SIZE, _NZ_WIDTH = 32, 16
# A norm with this weight, and its square as epsilon, returns its input: in float32, that epsilon
# absorbs any mean square below 2**55. The weight exceeds the range of float16.
_IDENTITY_WEIGHT = 2.0**40


def packed_rope_kv_write(
    inputs: RotaryInputs, options: RotaryOptions, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Run `fused.PACKED_ROPE_KV_WRITE`."""
    query, key, value, cos, sin, _, query_weight, key_weight = inputs
    (num_tokens, num_heads, _), num_kv_heads, eps = query.shape, key.shape[1], options.eps
    if query_weight is None:
        weight = kernels.get_constant(_IDENTITY_WEIGHT, HEAD_SIZE, query.dtype, query.device)
        query_weight, key_weight, eps = weight, weight, _IDENTITY_WEIGHT**2
    block_shape = num_kv_heads * HEAD_SIZE // _NZ_WIDTH, _NZ_BLOCK_SIZE, _NZ_WIDTH
    unused_caches = query.new_empty(2, cdiv(num_tokens, _NZ_BLOCK_SIZE), *block_shape)
    rotated_query = query.new_empty(query.shape)
    _, keys, values = torch_npu.npu_qkv_rms_norm_rope_cache(
        kernels.join_columns(query.flatten(1), key.flatten(1), value.flatten(1)),
        query_weight,
        key_weight,
        cos.contiguous(),
        sin.contiguous(),
        kernels.get_constant(-1, MAX_TOKENS, torch.int64, query.device)[:num_tokens],
        rotated_query.flatten(1),
        *unused_caches,
        qkv_size=[1, num_tokens, num_heads + 2 * num_kv_heads, HEAD_SIZE],
        head_nums=[num_heads, num_kv_heads, num_kv_heads],
        epsilon=eps,
        is_output_qkv=True,
    )
    key = keys.view(key.shape)
    if cache.kv_cache is not None and cache.slot_mapping is not None:
        kernels.kv_write(key, values.view(value.shape), cache.kv_cache, cache.slot_mapping)
    return rotated_query, key


def _get_unsupported_reason(*specs: Any) -> str | None:
    """Return why the kernel cannot take arguments with these `specs`, or None if it can."""
    inputs, options = unpack_rotary_arguments(specs)
    query, key, value = specs[:3]
    packed_strides = (query.shape[1] + 2 * key.shape[1]) * HEAD_SIZE, HEAD_SIZE, 1
    requirements = {
        f"a head size of {HEAD_SIZE}": query.shape[2] == HEAD_SIZE,
        "to rotate the two halves of a whole head": not options.interleaved
        and options.rotary_dim == HEAD_SIZE,
        "plain RMSNorms of the query's and the key's heads only": not (
            inputs.norm_spans_heads or options.weight_offset or options.normalizes_value
        ),
        "a query, key and value from one projection": not options.shares_cache
        and query.stride == key.stride == value.stride == packed_strides,
        "bfloat16 to skip its norms": inputs.query_weight is not None
        or query.dtype == torch.bfloat16,
    }
    unmet = (name for name, is_met in requirements.items() if not is_met)
    return next((f"npu_qkv_rms_norm_rope_cache needs {name}" for name in unmet), None)


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    query, key = (Sample((NUM_TOKENS, n, HEAD_SIZE), stride=(1024, HEAD_SIZE, 1)) for n in (4, 2))
    cos, weight = Sample((NUM_TOKENS, HEAD_SIZE)), Sample((HEAD_SIZE,))
    options = RotaryOptions(1e-5, False, HEAD_SIZE, False)
    kernel = Kernel(
        packed_rope_kv_write,
        range_endpoints=(MAX_TOKENS,),
        get_unsupported_reason=_get_unsupported_reason,
        samples=(query, key, key, cos, cos, None, weight, weight, *options),
    )
    return {fused.PACKED_ROPE_KV_WRITE: kernel}

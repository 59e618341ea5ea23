"""CPU implementations of vLLM's CUDA ops for quantised matmuls, with the real weight layouts.

They share no code with the plugin's references. Marlin's layout comes from vLLM's Python packers,
and Machete's from the operand layout of Hopper's tensor-core instruction.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

SHIFTS = 4 * torch.arange(8, dtype=torch.int32)
SCHEMAS = {
    "machete_prepack_B": "(Tensor B, ScalarType a_type, int b_type, "
    "ScalarType? group_scales_type) -> Tensor",
    "machete_mm": "(Tensor A, Tensor B, int b_type, ScalarType? out_type, Tensor? group_scales, "
    "Tensor? group_zeros, int? group_size, Tensor? channel_scales, Tensor? token_scales, "
    "str? schedule) -> Tensor",
    "gptq_marlin_repack": "(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits) "
    "-> Tensor",
    "marlin_gemm": "(Tensor a, Tensor? c_or_none, Tensor b_q_weight, Tensor? b_bias_or_none, "
    "Tensor b_scales, Tensor? global_scale, Tensor? b_zeros_or_none, Tensor workspace, "
    "int b_type_id, SymInt size_m, SymInt size_n, SymInt size_k, bool use_atomic_add, "
    "bool use_fp32_reduce, bool is_zp_float) -> Tensor",
    "per_token_group_fp8_quant": "(Tensor input, Tensor! output_q, Tensor! output_s, "
    "int group_size, float eps, float fp8_min, float fp8_max, bool scale_ue8m0, "
    "bool dummy_is_scale_transposed, bool dummy_is_tma_aligned) -> ()",
    "cutlass_scaled_mm": "(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, "
    "Tensor? bias) -> ()",
}


def _split_words(words):
    """Return the nibbles of `words` as one vector."""
    return (words.reshape(-1, 1) >> SHIFTS & 15).flatten()


def _unpack_gptq(words):
    """Return the `[K, N]` values of GPTQ's `[K / 8, N]` words."""
    return (words[:, None] >> SHIFTS[:, None] & 15).flatten(0, 1)


def _get_machete_offsets(input_count, output_count):
    """Return the index of each weight's nibble, as `[K, N]`."""
    k, n = torch.arange(input_count)[:, None], torch.arange(output_count)
    block = k // 64 * (output_count // 128) + n // 128
    thread = n % 128 // 16 * 32 + n % 8 * 4 + k % 8 // 2
    register = n % 16 // 8 + k % 16 // 8 * 2
    return ((block * 256 + thread) * 4 + k % 64 // 16) * 8 + k % 2 * 4 + register


def _multiply(x, values, scales, offsets):
    """Multiply by the `[K, N]` `values`, with `[groups, N]` scales. The weights are rounded."""
    weight = values.view(len(scales), -1, values.size(1)) * scales.float()[:, None]
    return x.float() @ (weight + offsets[:, None]).flatten(0, 1).to(x.dtype).float()


def _invert(permute, stored):
    """Return the tensor that `permute` maps to `stored`."""
    order = permute(torch.arange(stored.numel()).view(stored.shape)).flatten()
    return stored.flatten()[order.argsort()].view(stored.shape)


def machete_prepack_B(words, *_):
    """Return GPTQ's `words` in Machete's layout."""
    values = _unpack_gptq(words)
    nibbles = torch.empty(values.numel(), dtype=torch.int32)
    nibbles[_get_machete_offsets(*values.shape)] = values
    return (nibbles.view(-1, 8) << SHIFTS).sum(1).int().view(words.shape)


def machete_mm(x, words, _type_id, _out_type, scales, zeros, *_):
    """Multiply by a weight in Machete's layout."""
    values = _split_words(words)[_get_machete_offsets(x.size(1), words.size(1))]
    offsets = -8 * scales.float() if zeros is None else zeros.float()
    return _multiply(x, values, scales, offsets).to(x.dtype)


def gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits):
    """Return GPTQ's `b_q_weight` in Marlin's layout. vLLM passes the sizes by keyword."""
    order = marlin_utils_test.get_weight_perm(num_bits)
    values = _unpack_gptq(b_q_weight.cpu())
    words = marlin_utils_test.marlin_weights(values, size_k, size_n, num_bits, order)
    return words.to(b_q_weight.device)


def marlin_gemm(x, _out, words, bias, scales, _global_scale, zeros, *_):
    """Multiply by a weight in Marlin's layout."""
    sizes = x.size(1), scales.size(1)
    order, group_size = marlin_utils_test.get_weight_perm(4), sizes[0] // len(scales)
    values = _invert(
        lambda each: marlin_utils_test.marlin_permute_weights(each, *sizes, order),
        _split_words(words).view(sizes),
    )
    scales = _invert(
        lambda each: marlin_utils.marlin_permute_scales(each, *sizes, group_size), scales
    )
    zero_points = 8
    if zeros is not None and zeros.numel():
        # Without its last step, which packs them, it only permutes the zero points.
        with patch.object(marlin_utils, "pack_cols", lambda each, *_: each):
            zero_points = _invert(
                lambda each: marlin_utils.marlin_zero_points(each, *scales.shape, 4),
                _split_words(zeros).view(scales.shape),
            )
    product = _multiply(x, values, scales, -zero_points * scales.float())
    if bias is not None:
        product += _invert(marlin_utils.marlin_permute_bias, bias)
    return product.to(x.dtype)


def per_token_group_fp8_quant(x, values, scales, group_size, *options):
    """Quantise `x` with vLLM's torch implementation."""
    with set_current_vllm_config(VllmConfig()):
        op = QuantFP8(False, GroupShape(1, group_size), use_ue8m0=options[3])
    for output, result in zip((values, scales), op._quantize_group_native(x), strict=True):
        output.copy_(result)


def cutlass_scaled_mm(out, x, weight, x_scales, weight_scales, bias):
    """Multiply two 8-bit matrices. Each has one scale, or one for each row, column or block."""

    def dequantize(values, scales):
        scales = torch.atleast_2d(scales)
        for dim, (size, count) in enumerate(zip(values.shape, scales.shape, strict=True)):
            if 1 < count < size:
                scales = scales.repeat_interleave(128, dim).narrow(dim, 0, size)
        return values.float() * scales

    product = dequantize(x, x_scales) @ dequantize(weight, weight_scales)
    out.copy_(product if bias is None else product + bias)


@contextmanager
def define_vendor_ops():
    """Define the ops of `SCHEMAS` for CPU tensors. vLLM's library of them needs a GPU driver."""
    with (
        torch.library._scoped_library("_C", "FRAGMENT") as library,
        patch.object(marlin_utils, "get_marlin_workspace", lambda _: torch.zeros(1).int()),
    ):
        for name, schema in SCHEMAS.items():
            library.define(name + schema)
            library.impl(name, globals()[name], "CPU")
        library.impl(
            "machete_mm", lambda x, words, *_: x.new_empty(x.size(0), words.size(1)), "Meta"
        )
        yield

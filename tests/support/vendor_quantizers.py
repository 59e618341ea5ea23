"""CPU implementations of vLLM's CUDA ops for int8 and NVFP4 inputs.

They share no code with the plugin's references: NVFP4 comes from vLLM's emulation.
"""

from contextlib import contextmanager

import torch
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4

from tests.support.vendor_matmuls import define_vendor_ops

SCHEMAS = {
    "dynamic_scaled_int8_quant": "(Tensor! result, Tensor input, Tensor! scale, Tensor!? azp) "
    "-> ()",
    "static_scaled_int8_quant": "(Tensor! result, Tensor input, Tensor scale, Tensor? azp) -> ()",
    "scaled_fp4_quant.out": "(Tensor input, Tensor input_scale, bool is_sf_swizzled_layout, *, "
    "Tensor(a!) output, Tensor(b!) output_scale) -> ()",
    "silu_and_mul_nvfp4_quant": "(Tensor! result, Tensor! result_block_scale, Tensor input, "
    "Tensor input_global_scale) -> ()",
    "cutlass_scaled_fp4_mm": "(Tensor! out, Tensor a, Tensor b, Tensor block_scale_a, "
    "Tensor block_scale_b, Tensor alpha, Tensor? bias) -> ()",
}


def static_scaled_int8_quant(values, x, scale, zero_point):
    """Round `x / scale` to int8, after which the optional `zero_point` is added."""
    rounded = (x.float() / scale).nan_to_num().round()
    values.copy_((rounded if zero_point is None else rounded + zero_point).clamp(-128, 127))


def dynamic_scaled_int8_quant(values, x, scales, zero_points):
    """Round the rows `x` to int8, with a scale and an optional zero point for each."""
    least, largest = x.float().aminmax(dim=1, keepdim=True)
    if zero_points is None:
        scales.copy_(largest.maximum(-least) / 127)
    else:
        scales.copy_((largest - least) / 255)
        zero_points.copy_((-128 - least / scales).nan_to_num().round())
    static_scaled_int8_quant(values, x, scales, zero_points)


def scaled_fp4_quant(x, multiplier, _is_tiled, *, output, output_scale):
    """Quantise `x` to NVFP4, with the scales in tiles. The padding is zero."""
    numbers, scales = nvfp4.ref_nvfp4_quant(x, multiplier, 16)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.bucketize(numbers.abs(), magnitudes) + 8 * (numbers < 0)
    output.zero_()[:, : x.shape[1] // 2] = codes[:, ::2] + 16 * codes[:, 1::2]
    stored = output_scale.view(torch.uint8).zero_()
    offsets = torch.arange(stored.numel()).view(stored.shape)
    offsets = nvfp4.convert_swizzled_to_linear(offsets, len(x), 2 * output.shape[1], 16)
    stored.view(-1)[offsets[:, : scales.shape[1]]] = scales.to(torch.float8_e4m3fn).view(
        torch.uint8
    )


def silu_and_mul_nvfp4_quant(values, scales, x, multiplier):
    """Quantise `silu(gate) * up` to NVFP4."""
    gate, up = x.float().chunk(2, -1)
    rows = torch.nn.functional.silu(gate) * up
    scaled_fp4_quant(rows, multiplier, True, output=values, output_scale=scales)


def cutlass_scaled_fp4_mm(out, x, weight, x_scales, weight_scales, multiplier, _bias):
    """Multiply two NVFP4 matrices, whose scales are in tiles."""
    x, weight = (
        nvfp4.dequantize_to_dtype(values, scales, torch.ones(1), torch.float32)
        for values, scales in ((x, x_scales), (weight, weight_scales))
    )
    out.copy_(x @ weight.T * multiplier)


@contextmanager
def define_vendor_quantizers():
    """Define the ops of `SCHEMAS` for CPU tensors, in addition to those of `define_vendor_ops`."""
    with define_vendor_ops(), torch.library._scoped_library("_C", "FRAGMENT") as library:
        for name, schema in SCHEMAS.items():
            library.define(name + schema)
            library.impl(name, globals()[name.removesuffix(".out")], "CPU")
        yield

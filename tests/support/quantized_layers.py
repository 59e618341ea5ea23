"""Quantised linear layers on vLLM's own CUDA kernel classes, beside their dequantised weights."""

from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.kernels.linear.fp8 import cutlass, deep_gemm, flashinfer
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearLayerConfig
from vllm.model_executor.kernels.linear.mixed_precision import machete, marlin
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearLayerConfig
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

from vllm_plugin.ops import block_fp8
from vllm_plugin.ops.fp8 import FP8_DTYPE

INT4_KERNELS = {"machete": machete.MacheteLinearKernel, "marlin": marlin.MarlinLinearKernel}
BLOCK_FP8_KERNELS = {
    block_fp8.CUTLASS_OP: cutlass.CutlassFp8BlockLinearKernel,
    block_fp8.DEEP_GEMM_OP: deep_gemm.DeepGemmFp8BlockLinearKernel,
    block_fp8.TRTLLM_OP: flashinfer.FlashInferTrtllmFp8BlockLinearKernel,
    block_fp8.FLASHINFER_OP: flashinfer.FlashInferFp8DeepGemmDynamicBlockLinearKernel,
}


class QuantizedLayer(NamedTuple):
    """A layer and its kernel. `weight` is dequantised, as `[N, K]`, and `bias` is not permuted."""

    kernel: Any
    layer: torch.nn.Module
    weight: torch.Tensor
    bias: torch.Tensor | None

    def run(self, x):
        """Return the result of vLLM's kernel."""
        return self.kernel.apply_weights(self.layer, x, self.layer.bias)


def _create_layer(bias, **parameters):
    layer = torch.nn.Module()
    layer.bias = None if bias is None else torch.nn.Parameter(bias.clone(), requires_grad=False)
    for name, value in parameters.items():
        layer.register_parameter(name, value)
    return layer


def create_int4_layer(
    layout, output_count, width, group_size, has_zeros, has_bias, dtype, device="cpu"
):
    """Return a random layer that vLLM has repacked. A `group_size` of -1 means one group."""
    weight_type = scalar_types.uint4 if has_zeros else scalar_types.uint4b8
    group_count, shape = width // group_size if group_size > 0 else 1, (width, output_count)
    values = torch.randint(16, shape, dtype=torch.int32, device=device)
    zeros = torch.randint(16, (group_count, output_count), dtype=torch.int32, device=device)
    # Three significant bits, so that their products with the zero points are exact.
    scales = torch.randint(4, 8, zeros.shape, device=device).to(dtype) / 1024
    centered = values.view(group_count, -1, output_count) - (zeros[:, None] if has_zeros else 8)
    weight = (centered * scales.float()[:, None]).flatten(0, 1).T
    bias = torch.randn(output_count, dtype=dtype, device=device) if has_bias else None

    pack = partial(quant_utils.pack_quantized_values_into_int32, wtype=weight_type)
    create_packed = partial(parameter.PackedvLLMParameter, packed_factor=8, packed_dim=0)
    dims = {"input_dim": 0, "output_dim": 1, "weight_loader": None}
    config = MPLinearLayerConfig(shape, shape, weight_type, dtype, group_size, has_zeros)
    kernel_class = INT4_KERNELS[layout]
    with (
        patch.object(parameter, "get_tensor_model_parallel_rank", lambda: 0),
        patch.object(parameter, "get_tensor_model_parallel_world_size", lambda: 1),
        patch.object(kernel_class, "can_implement", lambda *_: (True, None)),
    ):
        transposed_dims = dims | {"input_dim": 1, "output_dim": 0}
        layer = _create_layer(
            bias,
            words=create_packed(data=pack(values), **dims),
            scales=parameter.GroupQuantScaleParameter(data=scales, **dims),
            zeros=create_packed(data=pack(zeros.T), **transposed_dims) if has_zeros else None,
        )
        kernel = kernel_class(config, "words", "scales", "zeros" if has_zeros else None)
        kernel.process_weights_after_loading(layer)
    return QuantizedLayer(kernel, layer, weight, bias)


def create_block_fp8_layer(vendor_op, output_count, width, has_bias, dtype, device="cpu"):
    """Return a random layer whose kernel calls `vendor_op`."""
    values = (50 * torch.randn(output_count, width, device=device)).to(FP8_DTYPE)
    scales = (torch.rand(-(-output_count // 128), width // 128, device=device) + 0.5) / 1024
    weight = values.float() * scales.kron(scales.new_ones(128, 128))[:output_count]
    bias = torch.randn(output_count, dtype=dtype, device=device) if has_bias else None
    create = partial(torch.nn.Parameter, requires_grad=False)
    layer = _create_layer(bias, weight=create(values), weight_scale_inv=create(scales))
    keys = quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym
    vllm_config = VllmConfig()
    vllm_config.compilation_config.custom_ops = ["all"]
    with set_current_vllm_config(vllm_config):
        kernel = BLOCK_FP8_KERNELS[vendor_op](
            Fp8LinearLayerConfig(*keys, values.shape, dtype, dtype)
        )
    kernel.quant_fp8 = kernel.quant_fp8.forward_cuda
    return QuantizedLayer(kernel, layer, weight, bias)

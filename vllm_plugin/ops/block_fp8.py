"""The linear op for FP8 weights with one scale for each block of 128 outputs by 128 inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import SAMPLE_ROWS, SAMPLE_VECTOR, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import QuantScheme
from vllm_plugin.ops.fp8 import FP8_DTYPE, MATMUL_RTOL
from vllm_plugin.ops.int8 import MIN_WEIGHT_SCALE
from vllm_plugin.ops.moe_layer import SCALE_BLOCK
from vllm_plugin.ops.norms import RMS_NORM_SAMPLES
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput, define_linear_op
from vllm_plugin.ops.quantized_outputs import quantize_groups


class BlockFp8Weight(NamedTuple):
    """A layer's contiguous tensors, for N outputs and K inputs.

    Attributes:
        weight: The FP8 values, `[N, K]`.
        scales: In float32, `[N / 128, K / 128]`. The first size is rounded up.
        is_ue8m0: Whether the scales of the input's groups are rounded up to powers of two.
        vendor_op: The name of vLLM's matmul that the call replaces, against which it is timed.
    """

    weight: Tensor
    scales: Tensor
    is_ue8m0: bool
    vendor_op: str

    def count_outputs(self, width: int) -> int:
        """Return N, for input rows of `width` columns."""
        return self.weight.shape[0]

    def dequantize(self) -> Tensor:
        """Return the weights in float32, as `[N, K]`."""
        row_scales = self.scales.repeat_interleave(SCALE_BLOCK, 0)[: len(self.weight), :, None]
        return self.weight.float().unflatten(1, (-1, SCALE_BLOCK)).mul_(row_scales).flatten(1)


def block_fp8_linear(
    inputs: LinearInput, blocks: BlockFp8Weight, epilogue: LinearEpilogue
) -> Tensor:
    """Return the layer's output. The normalised rows are quantised in groups of 128 columns."""
    values, scales = quantize_groups(inputs.normalize(), blocks.is_ue8m0)
    rows = (values.float().unflatten(1, (-1, SCALE_BLOCK)) * scales[..., None]).flatten(1)
    return epilogue.apply(rows @ blocks.dequantize().T).to(inputs.x.dtype)


CUTLASS_OP, DEEP_GEMM_OP = "_C::cutlass_scaled_mm", "vllm::fp8_gemm_nt_op"
TRTLLM_OP = "vllm::trtllm_cutlass_fp8_block_gemm"
FLASHINFER_OP = "vllm::dynamic_flashinfer_deepgemm_blockscale_gemm"
_WEIGHT = Sample((SAMPLE_WIDTH, SAMPLE_WIDTH), FP8_DTYPE)
_SCALES = Sample((SAMPLE_WIDTH // SCALE_BLOCK,) * 2, torch.float32)
_EPILOGUE = SAMPLE_VECTOR, None, False, SAMPLE_ROWS, 0.5
_SAMPLES = *RMS_NORM_SAMPLES, "rms", None, _WEIGHT, _SCALES, False, CUTLASS_OP, *_EPILOGUE
BLOCK_FP8_LINEAR = define_linear_op(
    "block_fp8_linear",
    block_fp8_linear,
    BlockFp8Weight,
    CheckSpec(_SAMPLES, rtol=MATMUL_RTOL),
    scale_parameters={"scales": MIN_WEIGHT_SCALE},
    quant_scheme=QuantScheme.FP8,
)

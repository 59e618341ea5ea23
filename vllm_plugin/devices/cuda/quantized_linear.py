"""The entries of the 4-bit and block FP8 matmul, and the kernels of vLLM's that they replace."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types
from vllm.utils.math_utils import round_up

from vllm_plugin.compiler.check_inputs import create_specs
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.devices.cuda.competitors import Launch, get_static_matmul_tokens
from vllm_plugin.devices.cuda.kernels import pointwise, quantized_matmul
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.kernels.quantized_matmul import get_shape, run_quantized_linear
from vllm_plugin.devices.cuda.kernels.quantized_tilings import (
    SEGMENT_SHAPES,
    TOKEN_ENDPOINTS,
    list_tilings,
)
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS
from vllm_plugin.fx.values import NUM_TOKENS
from vllm_plugin.ops import block_fp8, fused
from vllm_plugin.ops.block_fp8 import BlockFp8Weight
from vllm_plugin.ops.check_spec import SAMPLE_ROWS, SAMPLE_VECTOR, SAMPLE_WIDTH, Sample
from vllm_plugin.ops.int4 import MACHETE_LAYOUT, MARLIN_LAYOUT, Int4Weight, create_int4_samples
from vllm_plugin.ops.kernel_set import Competitor, Kernel, KernelSet, KernelTable
from vllm_plugin.ops.moe_layer import SCALE_BLOCK
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput, pack_records

# The smallest group of either layout.
MIN_CHUNK_SIZE = 32


def get_int4_shapes(
    layout: str, width: int, output_count: int, group_count: int
) -> list[tuple[int, int]]:
    """Return the shapes of the weight, the scales and the zero points."""
    groups = group_count, output_count
    if layout == MACHETE_LAYOUT:
        return [(width // 8, output_count), groups, groups]
    return [(width // 16, 2 * output_count), groups, (group_count, output_count // 8)]


def _create_weight_samples(layout: str, group_count: int, has_zeros: bool) -> Int4Weight:
    words, scales, zeros = get_int4_shapes(layout, SAMPLE_WIDTH, SAMPLE_WIDTH, group_count)
    zero_sample = Sample(zeros, torch.int32 if layout == MARLIN_LAYOUT else None)
    samples: Any = Sample(words, torch.int32), Sample(scales), zero_sample if has_zeros else None
    return Int4Weight._make((*samples, None, layout))


def _run_vendor_int4(inputs: LinearInput, packed: Int4Weight, epilogue: LinearEpilogue) -> Tensor:
    """Run vLLM's matmul, with the norm and the activation as separate launches."""
    x, (weight, scales, zeros, _, layout) = quantized_matmul.normalize_input(inputs), packed
    weight_type = scalar_types.uint4b8 if zeros is None else scalar_types.uint4
    (group_count, output_count), width, bias = scales.shape, x.size(1), epilogue.bias
    if layout == MACHETE_LAYOUT:
        group_size = width // group_count if group_count > 1 else -1
        product = _custom_ops.machete_mm(x, weight, weight_type, None, scales, zeros, group_size)
        if bias is not None:
            product += bias
    else:
        zeros = weight.new_empty(0) if zeros is None else zeros
        product = marlin_utils.apply_gptq_marlin_linear(
            x, weight, scales, zeros, None, weight_type, output_count, width, bias
        )
    activation = epilogue.activation
    return pointwise.act_mul(product, activation, epilogue.is_gated) if activation else product


@cache
def _check_layout(
    layout: str, is_grouped: bool, has_zeros: bool, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise ValueError unless vLLM's matmul reads random bits as the op's reference does."""
    op, weight = fused.INT4_LINEAR, _create_weight_samples(layout, 1 + is_grouped, has_zeros)
    samples: Any = SAMPLE_ROWS, SAMPLE_VECTOR
    arguments = *LinearInput(samples[0]), *weight, *LinearEpilogue(samples[1])
    self_check = SelfCheck(KernelSet(device.type, {op: Kernel(_run_vendor_int4)}, frozenset()))
    call = op.name, create_specs(arguments, dtype, device)
    cases = list(self_check.create_cases(call, FEW_TOKENS, FEW_TOKENS, {}))
    if failure := self_check.run_cases(cases).get(op.name):
        raise ValueError(f"vLLM's kernel for {layout=} does not confirm that layout: {failure}")


def _run_int4(
    inputs: LinearInput,
    packed: Int4Weight,
    epilogue: LinearEpilogue,
    tiling: tuple[int, ...] | None = None,
) -> Tensor:
    """Run `fused.INT4_LINEAR`. The first call, which is the self-check's, checks the layout."""
    scales, has_zeros = packed.scales, packed.zeros is not None
    _check_layout(packed.layout, len(scales) > 1, has_zeros, scales.dtype, scales.device)
    return run_quantized_linear(inputs, packed, epilogue, tiling)


def _run_vendor_block_fp8(
    inputs: LinearInput, blocks: BlockFp8Weight, epilogue: LinearEpilogue
) -> Tensor:
    """Run vLLM's matmul, with the launches that would remain around it."""
    x, (weight, scales, is_ue8m0, vendor_op), vllm_ops = inputs.x, blocks, torch.ops.vllm
    if vendor_op == block_fp8.FLASHINFER_OP:
        rows = quantized_matmul.normalize_input(inputs)
        product = vllm_ops.flashinfer_fp8_blockscale_gemm(rows, weight, scales)
        if epilogue.activation:
            return pointwise.act_mul(product, epilogue.activation, epilogue.is_gated)
        return product
    # All need column-major scales, and DeepGEMM needs columns that are aligned to 16 bytes.
    stride = round_up(len(x), 4) if vendor_op == block_fp8.DEEP_GEMM_OP else len(x)
    x_scales = scales.new_empty_strided((len(x), x.size(1) // SCALE_BLOCK), (1, stride))
    values = quantized_matmul.quantize_input(inputs, is_ue8m0, x_scales)
    # The activation is omitted: the launch that quantises the next layer's input computes it.
    if vendor_op == block_fp8.CUTLASS_OP:
        return _custom_ops.cutlass_scaled_mm(values, weight.T, x_scales, scales.T, x.dtype)
    if vendor_op == block_fp8.TRTLLM_OP:
        return vllm_ops.trtllm_cutlass_fp8_block_gemm(values, weight, x_scales, scales)
    product = x.new_empty(len(x), len(weight))
    vllm_ops.fp8_gemm_nt_op(values, x_scales, weight, scales, product, is_ue8m0)
    return product


def _get_int4_reason(inputs: LinearInput, packed: Int4Weight, is_gated: bool) -> str | None:
    layout, width = packed.layout, inputs.x.shape[1]
    if layout not in SEGMENT_SHAPES or packed.input_order is not None:
        return f"the kernel reads neither {layout=} nor reordered inputs"
    output_count, group_count = packed.count_outputs(width), packed.scales.shape[0]
    shapes = get_int4_shapes(layout, width, output_count, group_count)
    pairs = zip(packed[:3], shapes, strict=True)
    if width % group_count or any(x is not None and x.shape != shape for x, shape in pairs):
        return f"the weight's tensors do not have the shapes {shapes}"
    shape = get_shape(inputs, packed, LinearEpilogue(is_gated=is_gated))
    segment_rows, segment_columns = SEGMENT_SHAPES[layout]
    if shape.chunk_size < max(segment_columns, MIN_CHUNK_SIZE):
        return f"group_size={shape.group_size} is too small for {layout=}"
    if output_count % (segment_rows * (2 if is_gated else 1)):
        return f"{output_count=} is not a whole number of tiles of {layout=}"
    return None


def _get_unsupported_reason(weight_type: type, *specs: Any) -> str | None:
    inputs, weight, epilogue = pack_records(weight_type, *specs)
    (num_rows, width), dtype = inputs.x.shape, inputs.x.dtype
    if dtype.itemsize != 2:
        return f"tensor cores would round {dtype}"
    if num_rows != NUM_TOKENS and not (isinstance(num_rows, int) and num_rows <= FEW_TOKENS):
        return "the matmul has more rows than the batch has tokens"
    if width > pointwise.MAX_WIDTH or width * weight.count_outputs(width) >= 2**31:
        return f"the weight has more than {pointwise.MAX_WIDTH} inputs, or 2**31 entries"
    if weight_type is Int4Weight:
        return _get_int4_reason(inputs, weight, epilogue.is_gated)
    return None


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of the two ops, each with its competitor."""

    def create_kernel(
        run: Callable[..., Tensor],
        run_vendor: Callable[..., Tensor],
        weight_type: type,
        samples: tuple[Any, ...] | None = None,
    ) -> Kernel:
        def bind_vendor(*records: Any) -> Launch:
            return partial(run_vendor, *records)

        static_tokens = get_static_matmul_tokens()
        return Kernel(
            run,
            range_endpoints=TOKEN_ENDPOINTS,
            get_unsupported_reason=partial(_get_unsupported_reason, weight_type),
            check_tokens=(2, *TOKEN_ENDPOINTS),
            competitor=Competitor(
                "vLLM's kernel", static_tokens, bind_vendor, residual_parameter="residual"
            ),
            get_tilings=lambda *records: list_tilings(get_shape(*records), query_device()),
            samples=samples,
        )

    layout = MACHETE_LAYOUT if query_device().capability == 90 else MARLIN_LAYOUT
    samples = create_int4_samples(*_create_weight_samples(layout, 2, has_zeros=True))
    return {
        fused.INT4_LINEAR: create_kernel(_run_int4, _run_vendor_int4, Int4Weight, samples),
        fused.BLOCK_FP8_LINEAR: create_kernel(
            run_quantized_linear, _run_vendor_block_fp8, BlockFp8Weight
        ),
    }

"""The CPU's quantised matmuls against float64 products, on every instruction set."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    pack_quantized_values_into_int32,
)
from vllm.scalar_type import scalar_types

from tests.cpu.test_kernels import assert_identical, create_contiguous, create_strided
from vllm_plugin.compiler.check_inputs import create_specs
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.devices.cpu.kernel_set import create_kernel_set
from vllm_plugin.devices.cpu.quantization import large_batches
from vllm_plugin.devices.cpu.quantization.input_order import sort_inputs
from vllm_plugin.devices.cpu.quantization.kernels import int4_linear, w8a8_linear
from vllm_plugin.devices.cpu.quantization.large_batches import should_dequantize
from vllm_plugin.devices.cpu.quantization.layers import pack_tiles
from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import NUM_TOKENS, Sample
from vllm_plugin.ops.int4 import TILED_LAYOUT, Int4Weight
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput
from vllm_plugin.ops.w8a8 import W8A8Weight
from vllm_plugin.ranges import TokenRange

pytestmark = pytest.mark.usefixtures("each_isa")
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
token_counts = st.integers(0, 14) | st.sampled_from([49, 530])
tile_counts = st.integers(1, 5) | st.sampled_from([27, 67])
norm_kinds = st.sampled_from([None, "rms", "offset_rms", "layer"])
# The activation, whether it is a gate, and whether there is a residual.
epilogues = st.sampled_from(
    [(None, False, False), (None, False, True), ("silu", True, False), ("gelu_tanh", False, False)]
)


def create_stages(dtype, token_count, width, output_count, norm_kind, epilogue):
    """Return a random `LinearInput`, and a `LinearEpilogue` for a product of `output_count`."""
    inputs = LinearInput(create_strided(dtype, token_count, width))
    if norm_kind:
        norm_bias = create_contiguous(dtype, width) if norm_kind == "layer" else None
        inputs = LinearInput(inputs.x, create_contiguous(dtype, width), 1e-5, norm_kind, norm_bias)
    activation, is_gated, has_residual = epilogue
    residual = (create_strided(dtype, token_count, output_count), 0.5) if has_residual else ()
    bias = create_contiguous(dtype, output_count)
    return inputs, LinearEpilogue(bias, activation, is_gated, *residual)


def create_int4_weight(dtype, output_count, groups, has_zeros, is_sorted=True):
    """Return a random `Int4Weight` whose inputs are in `groups`, and its dequantised form."""
    shape = output_count, int(groups.max()) + 1
    values = torch.randint(16, (output_count, len(groups)), dtype=torch.int32)
    scales = ((torch.rand(shape) + 0.5) / (4 * len(groups) ** 0.5)).to(dtype)
    zeros = torch.randint(16, shape, dtype=torch.uint8) if has_zeros else None
    weight = (values - (zeros[:, groups] if has_zeros else 8)) * scales[:, groups].double()
    words, order = pack_quantized_values_into_int32(values, scalar_types.uint4, 1), None
    if not is_sorted:
        words, scales, zeros, order = sort_inputs(words, scales, zeros, groups)
    zeros = pack_tiles(zeros) if has_zeros else None
    return Int4Weight(pack_tiles(words), pack_tiles(scales), zeros, order, TILED_LAYOUT), weight


def create_int8_weight(output_count, width, is_static=False, is_symmetric=True):
    """Return a random `W8A8Weight`, and its dequantised form."""
    values = torch.randint(-128, 128, (output_count, width), dtype=torch.int8)
    scales = (torch.rand(output_count, 1) + 0.5) / (64 * width**0.5)
    words = torch.nn.functional.pad(values, (0, -width % 4)).unflatten(1, (-1, 4))
    scale = torch.tensor([0.02]) if is_static else None  # Large inputs saturate.
    zero_point = torch.tensor([-50], dtype=torch.int32) if is_static and not is_symmetric else None
    packed = W8A8Weight(
        pack_tiles(words), pack_tiles(scales).flatten(1), scale, zero_point, is_symmetric
    )
    return packed, values * scales.double()


def get_atol(inputs, kernel_atol):
    """Return `kernel_atol`, plus the rounding of each operand if torch's matmul runs instead."""
    return kernel_atol + 3 * torch.finfo(inputs.x.dtype).eps * should_dequantize(inputs.x)


def assert_close(actual, expected, atol):
    """Allow one ulp of the result's dtype, and `atol` relative to the largest value."""
    largest = expected.abs().max().item() if expected.numel() else 0
    ulp = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), expected.float(), rtol=ulp, atol=atol * largest)


@settings(max_examples=40)
@given(
    dtypes,
    token_counts,
    tile_counts,
    st.sampled_from([8, 24, 32, 64, 128, 320, 512]),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from(["sorted", "shuffled", "partial"]),
    norm_kinds,
    epilogues,
)
@example(torch.bfloat16, 49, 67, 64, 3, True, "partial", "rms", ("silu", True, False))
def test_int4_linear_computes_the_dequantized_layer(
    dtype, token_count, tile_count, group_size, group_count, has_zeros, order, norm_kind, epilogue
):
    torch.manual_seed(token_count)
    output_count = 16 * tile_count << epilogue[1]
    groups = torch.arange(group_count).repeat_interleave(group_size)
    if order != "sorted":
        groups = groups[torch.randperm(len(groups))]
    if order == "partial":  # As on one of two tensor-parallel ranks.
        groups = groups[: max(8, len(groups) // 16 * 8)]
    packed, weight = create_int4_weight(dtype, output_count, groups, has_zeros, order == "sorted")
    inputs, stages = create_stages(
        dtype, token_count, len(groups), output_count, norm_kind, epilogue
    )
    expected = stages.apply((inputs.normalize().double() @ weight.T).float())
    assert_close(int4_linear(inputs, packed, stages), expected, get_atol(inputs, 2e-4))
    assert_close(fused.INT4_LINEAR.reference(inputs, packed, stages), expected, 1e-5)


@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e30])
def test_int4_linear_is_more_precise_than_bfloat16_inputs_with_outliers(outlier):
    torch.manual_seed(0)
    packed, weight = create_int4_weight(torch.float32, 256, torch.arange(2048) // 128, True)
    x = torch.randn(8, 2048)
    x[:, 5::300] *= outlier
    expected = x.double() @ weight.T
    error = int4_linear(LinearInput(x), packed, LinearEpilogue()) - expected
    assert error.norm() < (x.bfloat16().double() @ weight.T - expected).norm() / 8


@settings(max_examples=40)
@given(
    dtypes,
    token_counts,
    tile_counts,
    st.integers(1, 130) | st.just(1200),
    st.booleans(),
    st.booleans(),
    norm_kinds,
    epilogues,
)
@example(torch.float32, 49, 67, 101, False, True, None, (None, False, True))
def test_w8a8_linear_computes_the_dequantized_layer_on_quantized_inputs(
    dtype, token_count, tile_count, width, is_static, is_symmetric, norm_kind, epilogue
):
    torch.manual_seed(width)
    output_count = 16 * tile_count << epilogue[1]
    packed, weight = create_int8_weight(output_count, width, is_static, is_symmetric)
    inputs, stages = create_stages(dtype, token_count, width, output_count, norm_kind, epilogue)
    values, scale = packed.quantize_input(inputs.normalize())
    expected = stages.apply(((values * scale).double() @ weight.T).float())
    # A norm's result may be on the other side of a rounding boundary.
    atol = get_atol(inputs, 1e-2 if norm_kind else 1e-5)
    assert_close(w8a8_linear(inputs, packed, stages), expected, atol)
    assert_close(fused.W8A8_LINEAR.reference(inputs, packed, stages), expected, 1e-5)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_input_quantization_is_that_of_compressed_tensors(is_symmetric):
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize

    torch.manual_seed(0)
    packed, _ = create_int8_weight(16, 4, is_static=True, is_symmetric=is_symmetric)
    x = 2 * torch.randn(50, 64)
    arguments = QuantizationArgs(num_bits=8, symmetric=is_symmetric)
    values, scale = packed.quantize_input(x)
    expected = fake_quantize(x, packed.input_scale, packed.input_zero_point, arguments)
    torch.testing.assert_close(values * scale, expected)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_w8a8_linear_is_exact_at_the_limits_of_int8(is_symmetric):
    width, zero_point = 32768, None if is_symmetric else torch.tensor([127], dtype=torch.int32)
    values = torch.tensor([-128, 127], dtype=torch.int8).repeat(8)
    weight = values.view(1, 1, 16, 1).repeat(1, width // 4, 1, 4)
    packed = W8A8Weight(weight, torch.ones(1, 16), torch.ones(1), zero_point, is_symmetric)
    actual = w8a8_linear(LinearInput(torch.full((1, width), -999.0)), packed, LinearEpilogue())
    assert_identical(actual[0], values.float() * width * (-128 if is_symmetric else -255))


def create_kernel_cases():
    """Return each kernel with a random weight of 1024 outputs and 256 inputs."""
    torch.manual_seed(0)
    int4, _ = create_int4_weight(torch.bfloat16, 1024, torch.arange(256) // 64, True)
    flags = (False, True), (False, False), (True, True)
    int8 = (create_int8_weight(1024, 256, *each)[0] for each in flags)
    return [(int4_linear, int4), *((w8a8_linear, packed) for packed in int8)]


def test_a_row_depends_on_neither_the_batch_nor_the_thread_count(monkeypatch):
    monkeypatch.setattr(large_batches, "MAX_PORTABLE_TOKENS", math.inf)
    for kernel, packed in create_kernel_cases():
        x, gate = torch.randn(101, 256).bfloat16(), LinearEpilogue(None, "silu", True)
        x[3], x[4, 9], x[5, 200] = 0, math.nan, math.inf
        expected = torch.cat([kernel(LinearInput(row), packed, gate) for row in x.split(1)])
        assert not expected[3].any()
        assert expected[4].isnan().all()
        assert expected[6:].isfinite().all()
        torch.set_num_threads(3)
        try:
            assert_identical(kernel(LinearInput(x), packed, gate), expected)
        finally:
            torch.set_num_threads(1)


def test_invalid_operands_are_rejected_before_the_kernel_reads_them():
    (_, int4), (_, int8), *_ = create_kernel_cases()
    inputs, plain = LinearInput(torch.ones(2, 256).bfloat16()), LinearEpilogue()
    for index in -1, 256:
        order = torch.arange(256, dtype=torch.int32).index_fill(0, torch.tensor(77), index)
        with pytest.raises(IndexError, match="input_order"):
            int4_linear(inputs, int4._replace(input_order=order), plain)
    with pytest.raises(ValueError, match="marlin"):
        int4_linear(inputs, int4._replace(layout="marlin"), plain)
    with pytest.raises(ValueError, match="group_count=3"):
        int4_linear(inputs, int4._replace(scales=int4.scales[:, :3]), plain)
    with pytest.raises(ValueError, match="gate"):
        w8a8_linear(inputs, create_int8_weight(48, 256)[0], LinearEpilogue(None, "silu", True))
    for kernel, packed in (int4_linear, int4), (w8a8_linear, int8):
        with pytest.raises(ValueError, match="contiguous"):
            kernel(LinearInput(torch.ones(2, 512).bfloat16()), packed, plain)


@pytest.mark.parametrize("case_index", [0, 1])
def test_the_self_check_finds_an_error_in_the_last_block(case_index):
    kernel, packed = create_kernel_cases()[case_index]
    op = (fused.INT4_LINEAR, fused.W8A8_LINEAR)[case_index]
    samples = (Sample(x.shape, x.dtype) if torch.is_tensor(x) else x for x in packed)
    stages = LinearEpilogue(Sample((1024,)), residual=Sample((NUM_TOKENS, 1024)))
    arguments = *LinearInput(Sample((NUM_TOKENS, 256))), *samples, *stages
    call = op.name, create_specs(arguments, torch.bfloat16, torch.device("cpu"))

    def run_with_error(*records):
        output = kernel(*records)
        output[512:, 400:] = 0
        return output

    kernel_set = create_kernel_set(torch.bfloat16)
    for run, expected in (kernel, set()), (run_with_error, {op.name}):
        replaced = replace(kernel_set, kernels={op: replace(kernel_set.kernels[op], run=run)})
        assert SelfCheck(replaced).check_calls({TokenRange(1, 8192): [call]}, {}).keys() == expected

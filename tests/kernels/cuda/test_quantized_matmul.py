"""The matmul for 4-bit and block FP8 weights, on layers that vLLM's kernel classes have packed."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    DEVICE,
    INTERPRETED,
    activations,
    assert_close,
    create_random,
    create_strided_rows,
    norm_kinds,
    poison_allocations,
)
from tests.support import vendor_matmuls
from tests.support.quantized_layers import create_block_fp8_layer, create_int4_layer
from vllm_plugin.compiler.check_inputs import create_arguments, get_sample_specs
from vllm_plugin.compiler.self_check import check_every_kernel
from vllm_plugin.devices.cuda import quantized_linear
from vllm_plugin.devices.cuda.kernel_set import MIN_FP8_CAPABILITY
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.kernels.quantized_matmul import run_quantized_linear
from vllm_plugin.fx.values import NUM_TOKENS, substitute_symbols
from vllm_plugin.ops import fused
from vllm_plugin.ops.block_fp8 import CUTLASS_OP, BlockFp8Weight
from vllm_plugin.ops.int4 import Int4Weight
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput
from vllm_plugin.ops.quantized_outputs import quantize_groups

OPS = fused.INT4_LINEAR, fused.BLOCK_FP8_LINEAR
dtypes = st.sampled_from([torch.float16, torch.bfloat16])
token_counts = st.sampled_from([1, 1, 2, 7, 16])
examples = settings(max_examples=12 if INTERPRETED else 20)


@pytest.fixture(autouse=True, scope="module")
def vendor_ops():
    """Define vLLM's CUDA ops for the CPU, unless there is a GPU."""
    with vendor_matmuls.define_vendor_ops() if INTERPRETED else nullcontext():
        yield


def get_kernel_set(*ops):
    """Return the CUDA kernels of `ops`."""
    table = quantized_linear.get_kernels(SimpleNamespace())
    return KernelSet(DEVICE, {op: table[op] for op in ops}, frozenset())


def skip_without_fp8():
    """Skip the test on a GPU for which the plugin has no FP8 kernels."""
    if query_device().capability < MIN_FP8_CAPABILITY:
        pytest.skip("this GPU has no FP8 kernels")


@st.composite
def draw_stages(draw, dtype, width, output_count, bias):
    """Draw the input and the epilogue of a layer."""
    num_tokens = draw(token_counts)
    inputs = LinearInput(create_strided_rows(dtype, num_tokens, width))
    if draw(st.booleans()):
        kind = draw(norm_kinds)
        norm_bias = create_random(dtype, width) if kind == "layer" else None
        inputs = LinearInput(inputs.x, create_random(dtype, width), 1e-2, kind, norm_bias)
    stage = draw(st.sampled_from(["gate", "residual", "activation", None]))
    if stage == "residual":
        residual = create_strided_rows(dtype, num_tokens, output_count)
        factor = draw(st.sampled_from([1.0, 0.22]))
        return inputs, LinearEpilogue(bias, residual=residual, factor=factor)
    return inputs, LinearEpilogue(bias, stage and draw(activations), stage == "gate")


def check_product(data, op, records, rows, layer, min_rtol=0):
    """Compare the kernel, with a drawn tiling, with `rows` times the dequantised weight."""
    inputs, _, epilogue = records
    expected = epilogue._replace(bias=layer.bias).apply(rows @ layer.weight.T).to(inputs.x.dtype)
    assert_close(op.reference(*records), expected)
    tilings = get_kernel_set(op).kernels[op].get_tilings(*records)
    tiling = data.draw(st.one_of(st.none(), st.sampled_from(tilings)), label="tiling")
    # On a GPU the second launch takes the launcher's fast path.
    for _ in range(1 if INTERPRETED else 2):
        with poison_allocations():
            assert_close(run_quantized_linear(*records, tiling), expected, min_rtol)


@pytest.mark.parametrize(
    ("layout", "group_sizes"), [("machete", (128, 64, -1)), ("marlin", (128, 64, 32, -1))]
)
@examples
@given(st.data(), dtypes, st.booleans(), st.booleans())
def test_int4_matches_the_dequantised_weight(layout, group_sizes, data, dtype, has_zeros, has_bias):
    torch.manual_seed(0)
    sizes = data.draw(
        st.sampled_from([(128, 128), (256, 384), (384, 1152), (128, 2304)]), label="sizes"
    )
    options = (
        data.draw(st.sampled_from(group_sizes), label="group_size"),
        has_zeros,
        has_bias,
        dtype,
    )
    if layout == "marlin" and not INTERPRETED:  # Some builds of vLLM lack its repacking kernel.
        repack = patch("vllm._custom_ops.gptq_marlin_repack", vendor_matmuls.gptq_marlin_repack)
    else:
        repack = nullcontext()
    with repack:
        layer = create_int4_layer(layout, *sizes, *options, DEVICE)
    parameters = layer.layer
    weight = Int4Weight(parameters.words, parameters.scales, parameters.zeros, None, layout)
    inputs, epilogue = data.draw(draw_stages(dtype, sizes[1], sizes[0], parameters.bias))
    check_product(data, fused.INT4_LINEAR, (inputs, weight, epilogue), inputs.normalize(), layer)


@examples
@given(st.data(), dtypes, st.booleans(), st.booleans())
def test_block_fp8_matches_the_dequantised_weight(data, dtype, is_ue8m0, has_bias):
    skip_without_fp8()
    torch.manual_seed(0)
    sizes = data.draw(
        st.sampled_from([(128, 128), (200, 384), (384, 1152), (48, 2304)]), label="sizes"
    )
    layer = create_block_fp8_layer(CUTLASS_OP, *sizes, has_bias, dtype, DEVICE)
    weight = BlockFp8Weight(layer.layer.weight, layer.layer.weight_scale_inv, is_ue8m0, CUTLASS_OP)
    inputs, epilogue = data.draw(draw_stages(dtype, sizes[1], sizes[0], layer.bias))
    values, scales = quantize_groups(inputs.normalize(), is_ue8m0)
    rows = values.float() * scales.repeat_interleave(128, 1)
    check_product(data, fused.BLOCK_FP8_LINEAR, (inputs, weight, epilogue), rows, layer, 2e-2)


@pytest.mark.parametrize("scale", [0.0, 2e4])
def test_a_zero_or_huge_float16_row_is_normalised(scale):
    layer = create_int4_layer("machete", 128, 256, 128, False, False, torch.float16, DEVICE)
    weight = Int4Weight(layer.layer.words, layer.layer.scales, None, None, "machete")
    x = (scale * torch.rand(1, 256, device=DEVICE)).half()
    inputs = LinearInput(x, torch.full_like(x[0], 20), 1e-6)
    expected = (inputs.normalize() @ layer.weight.T).half()
    assert_close(run_quantized_linear(inputs, weight, LinearEpilogue()), expected)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_self_check_passes_and_the_competitor_computes_the_product(op):
    if op is fused.BLOCK_FP8_LINEAR:
        skip_without_fp8()
    kernels, device = get_kernel_set(op), torch.device(DEVICE)
    assert check_every_kernel(kernels, torch.bfloat16, device) == {op.name: None}
    specs = get_sample_specs(op, torch.bfloat16, device, kernels.kernels[op])
    arguments = create_arguments(op, substitute_symbols(specs, {NUM_TOKENS: 4}), kernels)
    inputs, weight, _ = op.pack_arguments(arguments.values())
    product = kernels.kernels[op].competitor.bind(inputs, weight, LinearEpilogue())()
    assert_close(product, op.reference(inputs, weight, LinearEpilogue()), 3e-2)


def test_the_self_check_fails_if_vllm_reads_another_layout():
    def swap_words(multiply):
        return lambda x, words, *rest: multiply(x, words.flip(1), *rest)

    machete, marlin = quantized_linear._custom_ops, quantized_linear.marlin_utils
    quantized_linear._check_layout.cache_clear()
    with (
        patch.object(machete, "machete_mm", swap_words(machete.machete_mm)),
        patch.object(
            marlin, "apply_gptq_marlin_linear", swap_words(marlin.apply_gptq_marlin_linear)
        ),
    ):
        kernels = get_kernel_set(fused.INT4_LINEAR)
        (failure,) = check_every_kernel(kernels, torch.bfloat16, torch.device(DEVICE)).values()
    assert "layout=" in failure and "max_abs_error" in failure

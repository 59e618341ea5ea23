"""The kernel that quantises a norm or an activation, against its reference and vLLM's ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4

from tests.kernels.cuda.operands import (
    DEVICE,
    INTERPRETED,
    activations,
    assert_close,
    create_random,
    create_strided_rows,
    norm_kinds,
)
from tests.support.cuda_kernels import get_kernel
from tests.support.quantized_outputs import SCHEMES, create_outputs
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.kernels.pointwise import RowInputs
from vllm_plugin.devices.cuda.kernels.quantized_outputs import Outputs, run_quantize
from vllm_plugin.ops import fused
from vllm_plugin.ops.quantized_outputs import GROUP_SIZES, dequantize_groups

dtypes = st.sampled_from([torch.float16, torch.bfloat16])
# Fewer columns than a program takes, and more, which are no power of two.
widths = st.sampled_from([128, 1152])


@pytest.fixture(params=SCHEMES, scope="module")
def scheme(request):
    """Return each key of `SCHEMES` that the GPU can convert to."""
    if query_device().capability < 89 and "int8" not in request.param:
        pytest.skip("the GPU has no FP8")
    return request.param


def assert_quantized_close(actual, expected):
    """Assert that two results of `create_outputs` differ only by a few roundings."""
    values, scales, _, scheme = actual
    if scheme in GROUP_SIZES:
        rows, expected_rows = dequantize_groups(*actual), dequantize_groups(*expected)
        is_equal = torch.isclose(rows, expected_rows, rtol=1e-4, atol=0)
    else:
        is_equal = values.float() == expected[0].float()
        torch.testing.assert_close(values.float(), expected[0].float(), rtol=0.13, atol=1)
        torch.testing.assert_close(scales, expected[1], rtol=1e-4, atol=0)
    assert is_equal.float().mean() > 0.99


def check_op(op, get_arguments, num_tokens, width, scheme):
    """Compare the kernel of `op` with its reference. Return the leading arguments of each."""
    calls = []
    # On a GPU the second launch takes the launcher's fast path.
    for run in op.reference, *[get_kernel(op).run] * (1 if INTERPRETED else 2):
        calls.append((get_arguments(), create_outputs(scheme, num_tokens, width, DEVICE)))
        run(*calls[-1][0], *calls[-1][1])
        assert_quantized_close(calls[-1][1], calls[0][1])
    return calls[-1][0], calls[0][0]


@settings(max_examples=4)
@given(st.data(), dtypes, widths, norm_kinds, st.integers(0, 2**16))
def test_a_norm_matches_its_reference(scheme, data, dtype, width, kind, seed):
    torch.manual_seed(seed)
    x, residual, parallel = (create_strided_rows(dtype, 3, width) for _ in range(3))
    x[1], residual[1] = 0, 0
    weight, bias, inner_weight = create_random(dtype, 3, width)
    has_residual, has_options, keeps_norm = (data.draw(st.booleans()) for _ in range(3))
    options = None, 1.0, None, None, None
    if has_residual and has_options:
        options = bias, 0.5, inner_weight, create_random(dtype, 1), parallel

    def get_arguments():
        outputs = (x.new_zeros(x.shape) if used else None for used in (keeps_norm, has_residual))
        return x, residual if has_residual else None, weight, 1e-2, kind, *options, *outputs

    actual, expected = check_op(fused.QUANTIZED_NORM, get_arguments, 3, width, scheme)
    for output, expected_output in zip(actual[-2:], expected[-2:], strict=True):
        if output is not None:
            assert_close(output, expected_output)


@settings(max_examples=3)
@given(dtypes, widths, activations, st.integers(0, 2**16))
def test_a_gated_activation_matches_its_reference(scheme, dtype, width, activation, seed):
    torch.manual_seed(seed)
    x = create_strided_rows(dtype, 3, 2 * width)
    x[1] = 0
    check_op(fused.QUANTIZED_ACT_MUL, lambda: (x, activation), 3, width, scheme)


def test_a_sigmoid_gate_matches_its_reference(scheme):
    torch.manual_seed(0)
    x, gate = create_random(torch.half, 3, 12, 96), create_random(torch.half, 3, 12, 192)[..., 96:]
    check_op(fused.QUANTIZED_SIGMOID_MUL, lambda: (x, gate), 3, 12 * 96, scheme)


def quantize(x, scheme):
    """Return the `create_outputs` of `x`, which the kernel has only quantised."""
    values, scales, input_scale, name = outputs = create_outputs(scheme, *x.shape, DEVICE)
    run_quantize(RowInputs(x, input_scale=input_scale), Outputs(values, scales), name)
    return outputs


@pytest.mark.parametrize("scheme", ["nvfp4"], indirect=True)
def test_nvfp4_has_the_rounding_and_the_tiles_of_vllm(scheme):
    torch.manual_seed(0)
    x = create_random(torch.half, 131, 192)  # Two tiles of rows, and three of groups.
    # Every tie. The largest value gives the group the scale 1.
    x[0, :16] = torch.tensor([6, 5, 3.5, 2.5, 1.75, 1.25, 0.75, 0.25]).repeat(2)
    x[0, 8:16] *= -1
    values, scales, multiplier, _ = quantize(x, scheme)
    expected_values, expected_scales = nvfp4.ref_nvfp4_quant(x.cpu(), multiplier.cpu(), 16)
    scales = nvfp4.convert_swizzled_to_linear(scales.view(fused.FP8_DTYPE).cpu(), *x.shape, 16)
    is_equal = nvfp4.break_fp4_bytes(values.cpu(), torch.float32) == expected_values
    assert is_equal[0, :16].all() and is_equal.float().mean() > 0.99
    assert (scales.float() == expected_scales).float().mean() > 0.99


@pytest.mark.skipif(INTERPRETED, reason="vLLM's op needs a GPU")
@pytest.mark.parametrize("scheme", ["int8", "static int8"], indirect=True)
def test_int8_matches_the_op_of_vllm(scheme):
    x = create_random(torch.half, 5, 1152)
    outputs = quantize(x, scheme)
    values, scales, _ = _custom_ops.scaled_int8_quant(x, outputs[2])
    assert_quantized_close(outputs, (values, None if outputs[1] is None else scales))

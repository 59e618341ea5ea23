"""Quantisation to FP8, and the small matmuls on FP8 weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    DEVICE,
    activations,
    check_kernel,
    create_random,
    create_strided_rows,
    few_examples,
    widths,
)
from tests.support.cuda_kernels import run_kernel
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.ops import fused

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
# A term or two of a sum may have been rounded the other way.
MATMUL_RTOL = 1e-2


@pytest.fixture(autouse=True)
def skip_without_fp8():
    """Skip on a GPU older than Ada."""
    if query_device().capability < 89:
        pytest.skip("the GPU has no FP8")


def create_input_scale(is_static):
    """Return None, or a static scale so small that the largest inputs saturate."""
    return torch.tensor(0.005, device=DEVICE) if is_static else None


def create_weight_and_scale(out_features, width, per_channel):
    """Return a column-major FP8 weight, and its scale per output channel or per tensor."""
    scale = torch.rand((out_features, 1) if per_channel else (), device=DEVICE) + 0.5
    return create_random(
        fused.FP8_DTYPE, out_features, width, scale=50
    ).t(), scale / 50 * width**-0.5


@few_examples
@given(num_tokens=st.integers(1, 20), width=widths, activation=activations, is_static=st.booleans())
def test_quantization_matches_its_reference(dtype, num_tokens, width, activation, is_static):
    torch.manual_seed(num_tokens)
    x = create_strided_rows(dtype, num_tokens, width)
    residual = create_random(dtype, num_tokens, width)
    check_kernel(fused.FP8_QUANTIZE, x, create_input_scale(is_static))
    check_kernel(
        fused.ADD_RMS_NORM_FP8,
        x,
        residual,
        create_random(dtype, width),
        1e-2,
        create_input_scale(is_static),
    )
    check_kernel(
        fused.ACT_MUL_FP8,
        create_strided_rows(dtype, num_tokens, 2 * width),
        activation,
        create_input_scale(is_static),
    )


@pytest.mark.parametrize("num_tokens", [1, 2, 16])
@settings(few_examples, max_examples=6)
@given(
    # The widest has a launch of its own for quantisation even at one token.
    width=st.sampled_from([96, 1040, 4112]),
    out_features=st.sampled_from([16, 48]),
    activation=activations,
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_matmuls_match_their_references(dtype, num_tokens, width, out_features, activation, flags):
    torch.manual_seed(num_tokens)
    is_static, per_channel, has_bias = flags
    x, norm_weight = create_strided_rows(dtype, num_tokens, width), create_random(dtype, width)
    bias = create_random(dtype, 2 * out_features) if has_bias else None
    layer = (
        create_input_scale(is_static),
        *create_weight_and_scale(2 * out_features, width, per_channel),
        bias,
    )
    residual = create_strided_rows(dtype, num_tokens, 2 * out_features)
    check_kernel(fused.FP8_LINEAR, x, norm_weight, 1e-2, *layer, None, None, min_rtol=MATMUL_RTOL)
    check_kernel(
        fused.FP8_LINEAR, x, norm_weight, 1e-2, *layer, activation, None, min_rtol=MATMUL_RTOL
    )
    check_kernel(fused.FP8_LINEAR, x, None, 0.0, *layer, None, residual, min_rtol=MATMUL_RTOL)


@pytest.mark.parametrize(("num_tokens", "rows_per_sm"), [(5, 40), (5, 70), (70, 10)])
def test_larger_tilings_match_the_reference(dtype, num_tokens, rows_per_sm):
    torch.manual_seed(0)
    layer = create_weight_and_scale(
        rows_per_sm * query_device().num_sms + 2, 1040, per_channel=True
    )
    arguments = create_random(dtype, num_tokens, 1040), None, 0.0, None, *layer, None, "silu", None
    check_kernel(fused.FP8_LINEAR, *arguments, min_rtol=MATMUL_RTOL)


@pytest.mark.parametrize("num_tokens", [1, 2])
def test_a_row_of_zeros_gives_zeros(dtype, num_tokens):
    x = torch.zeros(num_tokens, 96, dtype=dtype, device=DEVICE)
    layer = create_weight_and_scale(16, 96, per_channel=False)
    assert not run_kernel(fused.FP8_LINEAR, x, None, 0.0, None, *layer, None, None, None).any()

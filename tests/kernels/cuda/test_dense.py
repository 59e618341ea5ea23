"""The matmul kernels, and the pointwise kernel between them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    INTERPRETED,
    activations,
    check_kernel,
    create_random,
    create_strided_rows,
    each_dtype,
    few_examples,
    norm_kinds,
    widths,
)
from tests.support.cuda_kernels import get_kernel, run_kernel
from vllm_plugin.devices.cuda.kernels import tilings
from vllm_plugin.devices.cuda.kernels.launch import get_counters
from vllm_plugin.ops import fused

pytestmark = each_dtype


@few_examples
@given(num_tokens=st.integers(1, 20), width=widths, activation=activations)
def test_rms_norms_and_activations_match_their_references(dtype, num_tokens, width, activation):
    torch.manual_seed(num_tokens)
    x = create_strided_rows(dtype, num_tokens, width)
    residual = create_random(dtype, num_tokens, width)
    check_kernel(fused.RMS_NORM, x, create_random(dtype, width), 1e-2)
    check_kernel(fused.ADD_RMS_NORM, x, residual, create_random(dtype, width), 1e-2)
    check_kernel(fused.SILU_MUL, create_strided_rows(dtype, num_tokens, 2 * width))
    check_kernel(fused.ACT_MUL, create_strided_rows(dtype, num_tokens, 2 * width) * 3, activation)
    check_kernel(fused.ACTIVATE, x * 3, activation)


@few_examples
@given(
    num_tokens=st.integers(1, 4),
    width=widths,
    kind=norm_kinds,
    flags=st.lists(st.booleans(), min_size=2, max_size=2),
)
def test_each_kind_of_norm_matches_its_reference(dtype, num_tokens, width, kind, flags):
    torch.manual_seed(num_tokens)
    x = create_strided_rows(dtype, num_tokens, width) + 2
    residual = create_random(dtype, num_tokens, width)
    bias, inner_weight = (create_random(dtype, width) if flag else None for flag in flags)
    norm = create_random(dtype, width), 1e-2, kind, bias
    check_kernel(fused.NORM, x, *norm)
    check_kernel(fused.ADD_NORM, x, residual, *norm, 1.0 if flags[0] else 0.22, inner_weight)
    sum_scale, parallel = create_random(dtype, 1), create_strided_rows(dtype, num_tokens, width)
    check_kernel(fused.ADD_NORM, x, residual, *norm, 1.0, inner_weight, sum_scale, parallel)
    check_kernel(fused.NORM_ADD, x, residual, *norm[:3])


@pytest.mark.parametrize("num_tokens", [1, 3])
@pytest.mark.parametrize(("kind", "has_bias"), [("offset_rms", 0), ("layer", 0), ("layer", 1)])
def test_matmuls_with_offset_or_layer_norms_match_their_references(
    dtype, num_tokens, kind, has_bias
):
    torch.manual_seed(num_tokens)
    x, norm_weight = create_strided_rows(dtype, num_tokens, 50) + 2, create_random(dtype, 50)
    weight, bias = create_random(dtype, 38, 50, scale=0.15), create_random(dtype, 38)
    variant = "gelu_tanh", kind, create_random(dtype, 50) if has_bias else None
    check_kernel(fused.NORM_LINEAR, x, norm_weight, 1e-2, weight, bias, *variant)
    check_kernel(fused.GATED_LINEAR, x, norm_weight, 1e-2, weight, bias, *variant)
    check_kernel(
        fused.LINEAR_ADD, x, weight, bias, create_strided_rows(dtype, num_tokens, 38), 0.22
    )


@pytest.mark.parametrize("num_tokens", [1, 2, 16, 17])
@settings(few_examples, max_examples=4)
@given(
    width=widths,
    out_features=st.sampled_from([24, 37, 128]),
    has_bias=st.booleans(),
    activation=activations,
)
def test_matmuls_match_their_references(
    dtype, num_tokens, width, out_features, has_bias, activation
):
    torch.manual_seed(num_tokens)
    x, norm_weight = create_strided_rows(dtype, num_tokens, width), create_random(dtype, width)
    weight = create_random(dtype, 2 * out_features, width, scale=width**-0.5)
    bias = create_random(dtype, 2 * out_features) if has_bias else None
    check_kernel(fused.LINEAR, x, weight, bias)
    check_kernel(fused.NORM_LINEAR, x, norm_weight, 1e-2, weight, bias)
    check_kernel(fused.GATED_LINEAR, x, norm_weight, 1e-2, weight, bias, activation)
    check_kernel(fused.GATED_LINEAR, x, None, 0.0, weight, bias, activation)
    check_kernel(
        fused.LINEAR_ADD, x, weight, bias, create_strided_rows(dtype, num_tokens, 2 * out_features)
    )


@few_examples
@given(
    num_tokens=st.integers(1, tilings.MAX_TOKENS),
    width=st.sampled_from([50, 97, 576, 1030]),
    out_features=st.sampled_from([24, 70]),
    is_gated=st.booleans(),
    data=st.data(),
)
def test_any_offered_tiling_matches_the_reference(
    dtype, num_tokens, width, out_features, is_gated, data
):
    torch.manual_seed(num_tokens)
    x = create_strided_rows(dtype, num_tokens, width)
    layer = create_random(dtype, out_features, width, scale=0.1), create_random(dtype, out_features)
    if is_gated:
        op, args = fused.GATED_LINEAR, (x, create_random(dtype, width), 1e-2, *layer, "silu")
    else:
        op, args = fused.LINEAR_ADD, (x, *layer, create_random(dtype, num_tokens, out_features))
    tiling = data.draw(st.sampled_from(get_kernel(op).get_tilings(*args)))
    check_kernel(op, *args, tiling=tuple(tiling))


# With 130 columns, the last of four splits has none.
@pytest.mark.parametrize("width", [130, 1040])
def test_a_split_sum_is_reproducible_and_resets_its_counters(dtype, width):
    torch.manual_seed(0)
    tiling = tilings.Tiling(64, 64, num_warps=4, block_m=32, num_splits=4, fuses_norm=False)
    x, weight = create_random(dtype, 40, width), create_random(dtype, 100, width)
    args = x, weight, None, create_random(dtype, 40, 100)
    check_kernel(fused.LINEAR_ADD, *args, tiling=tiling)
    first = run_kernel(fused.LINEAR_ADD, *args, tiling=tiling)
    for _ in range(1 if INTERPRETED else 200):
        assert torch.equal(run_kernel(fused.LINEAR_ADD, *args, tiling=tiling), first)
    assert not get_counters(x.device).any()


@pytest.mark.parametrize(("width", "offset"), [(97, 0), (96, 1)])
def test_norm_weights_need_not_form_aligned_pairs(dtype, width, offset):
    torch.manual_seed(0)
    x, norm_weight = create_random(dtype, 3, width), create_random(dtype, 97)[offset:]
    check_kernel(fused.NORM_LINEAR, x, norm_weight, 1e-6, create_random(dtype, 24, width), None)


def test_too_many_tokens_are_rejected(dtype):
    x = create_random(dtype, tilings.MAX_TOKENS + 1, 16)
    with pytest.raises(ValueError, match="num_tokens=257"):
        run_kernel(fused.LINEAR, x, x, None)


@few_examples
@given(
    num_tokens=st.integers(2, 40),
    width=st.sampled_from([50, 896, 1100, 2048]),
    tile=st.sampled_from([(16, 8, 8), (16, 16, 4), (32, 32, 8)]),
    kind=st.sampled_from(["rms", "offset_rms"]),
)
def test_weights_in_registers_match_the_reference(dtype, num_tokens, width, tile, kind):
    torch.manual_seed(num_tokens)
    shape = tilings.MatmulShape(64, 38, width, dtype.itemsize, False)
    # None, as for float32 or rows that do not fit, selects the default tiling.
    tiling = tilings.get_register_tiling(shape, *tile)
    x, norm_weight = create_strided_rows(dtype, num_tokens, width), create_random(dtype, width)
    layer = create_random(dtype, 38, width, scale=width**-0.5), create_random(dtype, 38)
    check_kernel(fused.GATED_LINEAR, x, norm_weight, 1e-2, *layer, "gelu", kind, tiling=tiling)
    check_kernel(fused.LINEAR_ADD, x, *layer, create_random(dtype, num_tokens, 38), tiling=tiling)


@pytest.mark.parametrize("num_tokens", [1, 3])
def test_a_huge_activation_does_not_overflow_before_its_norm(dtype, num_tokens):
    torch.manual_seed(0)
    x, norm_weight = create_random(dtype, num_tokens, 96), create_random(dtype, 96).abs() + 4
    x[:, 5] = 60000
    check_kernel(
        fused.NORM_LINEAR, x, norm_weight, 1e-6, create_random(dtype, 24, 96, scale=0.1), None
    )


def test_one_large_norm_weight_does_not_underflow_small_activations(dtype):
    torch.manual_seed(0)
    x, norm_weight = create_random(dtype, 3, 96, scale=0.01), create_random(dtype, 96, scale=0.1)
    x[:, 5], norm_weight[5] = 0, 30
    weight = create_random(dtype, 24, 96, scale=0.1)
    check_kernel(fused.NORM_LINEAR, x, norm_weight, 1e-6, weight, None)


@pytest.mark.parametrize("num_tokens", [2, 16, 70])
def test_nan_in_a_padding_row_does_not_reach_other_rows(dtype, num_tokens):
    torch.manual_seed(0)
    x, norm_weight, weight = (
        create_random(dtype, num_tokens, 96),
        create_random(dtype, 96),
        create_random(dtype, 48, 96),
    )
    expected = run_kernel(fused.GATED_LINEAR, x, norm_weight, 1e-6, weight, None, "silu")
    x[-1] = float("nan")
    assert torch.equal(
        run_kernel(fused.GATED_LINEAR, x, norm_weight, 1e-6, weight, None, "silu")[:-1],
        expected[:-1],
    )

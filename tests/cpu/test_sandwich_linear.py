"""The CPU's matmul with a sandwich norm before it."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cpu.test_kernels import activations, booleans, create_contiguous, create_strided, dtypes
from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.cpu.sandwich_linear import sandwich_linear
from vllm_plugin.ops import fused


@settings(max_examples=40)
@given(
    dtype=dtypes,
    shape=st.tuples(st.integers(1, 32), st.integers(8, 130), st.integers(1, 70)),
    optional=st.tuples(booleans, booleans, booleans),
    kind=st.sampled_from(["rms", "offset_rms"]),
    activation=st.none() | activations,
    is_gated=booleans,
)
def test_the_kernel_matches_its_reference(dtype, shape, optional, kind, activation, is_gated):
    (m, k, n), is_gated = shape, is_gated and activation is not None
    torch.manual_seed(k)
    tensors = create_contiguous(dtype, 1), create_contiguous(dtype, k), create_strided(dtype, m, n)
    sum_scale, norm_weight, multiplier = (
        tensor if is_given else None for tensor, is_given in zip(tensors, optional, strict=True)
    )
    rows = create_strided(dtype, m, k), create_strided(dtype, m, k)
    norms = create_contiguous(dtype, k), sum_scale, norm_weight, 1e-2, kind
    weight = create_contiguous(dtype, n << is_gated, k, scale=k**-0.5)
    arguments = *rows, *norms, weight, activation, is_gated, multiplier
    expected = fused.SANDWICH_LINEAR.reference(*arguments)
    for result, reference in zip(sandwich_linear(*arguments), expected, strict=True):
        assert_matches_reference(result, reference)

"""The one-token matmul with a sandwich norm before it, and its competitor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    assert_close,
    check_kernel,
    create_random,
    few_examples,
)
from vllm_plugin.devices.cuda.kernels import sandwich_matmul
from vllm_plugin.ops import fused


def create_arguments(dtype, width, num_outputs, form, kind="rms", num_tokens=1):
    """Return the arguments before the projection `form` of a Gemma layer."""
    torch.manual_seed(width)
    rows = (create_random(dtype, num_tokens, width) for _ in range(2))
    sum_scale = create_random(dtype, 1) if form == "qkv" else None
    norm_weight = None if form == "per-layer gate" else create_random(dtype, width)
    is_gated, activation = form == "gate and up", None if form == "qkv" else "gelu_tanh"
    weight = create_random(dtype, num_outputs << is_gated, width, scale=width**-0.5)
    multiplier = create_random(dtype, 1, num_outputs) if norm_weight is None else None
    norms = create_random(dtype, width), sum_scale, norm_weight, 1e-2, kind
    return *rows, *norms, weight, activation, is_gated, multiplier


@pytest.mark.parametrize("form", ["qkv", "gate and up", "per-layer gate"])
@few_examples
@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    width=st.sampled_from([50, 1152, 2560, 4096]),
    num_outputs=st.sampled_from([8, 13]),
    kind=st.sampled_from(["rms", "offset_rms"]),
)
def test_the_kernel_and_its_competitor_match_the_reference(form, dtype, width, num_outputs, kind):
    arguments = create_arguments(dtype, width, num_outputs, form, kind)
    check_kernel(fused.SANDWICH_LINEAR, *arguments)
    product = sandwich_matmul._bind_separate_launches(*arguments)()
    assert_close(product, fused.SANDWICH_LINEAR.reference(*arguments)[0], min_rtol=4e-3)


def test_several_tokens_are_rejected():
    arguments = create_arguments(torch.float16, 64, 8, "qkv", num_tokens=2)
    with pytest.raises(ValueError, match=r"\(2, 64\)"):
        sandwich_matmul.sandwich_linear(*arguments)

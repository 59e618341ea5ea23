"""The kernel variants of Gemma 4 and gpt-oss compile for each GPU, and are safe to overlap."""

import pytest
import torch

from tests.cuda.host.test_compiles import assert_kernels_are_valid, record_compilations
from tests.support.cuda_kernels import run_kernel
from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.ops import fused

each_gpu = pytest.mark.parametrize(
    "capability",
    [pytest.param(each, marks=() if each == 90 else pytest.mark.slow) for each in GPU_PROPERTIES],
)


def allocate(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@each_gpu
@pytest.mark.parametrize("width", [1536, pytest.param(2816, marks=pytest.mark.slow)])
def test_the_sandwich_matmul_fits_the_device(capability, width):
    x, vector, weight = allocate(1, width), allocate(width), allocate(4096, width)
    with record_compilations(capability) as compiled:
        for norms, epilogue in [
            ((allocate(1), vector), (None, False, None)),
            ((None, vector), ("gelu_tanh", True, None)),
            ((None, None), ("gelu_tanh", False, allocate(1, 4096))),
        ]:
            run_kernel(fused.SANDWICH_LINEAR, x, x, vector, *norms, 1e-6, "rms", weight, *epilogue)
    assert_kernels_are_valid(compiled, capability)


@each_gpu
@pytest.mark.parametrize(
    ("num_heads", "head_size", "feature"),
    [
        (8, 512, "normalizes_value"),
        pytest.param(8, 512, "shares_cache", marks=pytest.mark.slow),
        pytest.param(4, 512, "normalizes_value", marks=pytest.mark.slow),
        pytest.param(2, 256, "normalizes_value", marks=pytest.mark.slow),
        pytest.param(8, 256, "normalizes_value", marks=pytest.mark.slow),
        pytest.param(8, 256, "shares_cache", marks=pytest.mark.slow),
        pytest.param(8, 64, "sinks", marks=pytest.mark.slow),
    ],
)
def test_attention_fits_the_device(capability, num_heads, head_size, feature):
    heads = allocate(4, 2 * num_heads + 4, head_size).split([2 * num_heads, 2, 2], 1)
    indices, weight = allocate(4, dtype=torch.int64), allocate(head_size)
    inputs = *heads, *allocate(9, head_size).chunk(2, -1), indices, weight, weight
    flags = feature == "normalizes_value", feature == "shares_cache"
    rotary = *inputs, *fused.RotaryOptions(1e-6, False, head_size, False, *flags)
    cache = allocate(2, 2, 16, 2 * head_size)
    sinks = allocate(2 * num_heads) if feature == "sinks" else None
    softmax = fused.Softmax(1.0, 0 if head_size == 512 else 512, 0.0, sinks is not None)
    tables = allocate(4, 9, dtype=torch.int32), allocate(4, dtype=torch.int32)
    output = allocate(*heads[0].shape)
    with record_compilations(capability) as compiled:
        run_kernel(fused.ROPE_KV_WRITE, *rotary, cache, indices)
        run_kernel(fused.ROPE_ATTENTION, *rotary, *softmax, output, cache, indices, *tables, sinks)
    assert_kernels_are_valid(compiled, capability)

"""The LoRA kernels compile for each GPU, without spills, to code that may overlap."""

import pytest
import torch

from tests.cuda.host.ptx import find_early_accesses
from tests.cuda.host.test_compiles import (
    READ_ONLY_ARGUMENTS,
    assert_fits_device,
    record_compilations,
)
from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.devices.cuda.kernels import lora

# The second and third operands of the shrink kernels are `slots` and `lora_a`.
READ_ONLY = READ_ONLY_ARGUMENTS | {"slots", "lora_b", "operands[2]"}
# The input size, the slice sizes, the number of slots and the rank.
SMALL_QKV, LARGE_QKV = (1024, (2048, 1024, 1024), 4, 16), (4096, (4096, 1024, 1024), 8, 128)


def create_tensor(*shape):
    """Return a bfloat16 tensor without memory."""
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def launch_layer(width, slice_sizes, num_slots, rank, fused_counts, other_counts):
    """Launch a layer with each prologue and epilogue, and its separate products."""
    num_rows, slots = sum(slice_sizes), create_tensor(4096).int()
    lora_a = create_tensor(num_slots, len(slice_sizes) * rank, width)
    adapters = slots, lora_a, create_tensor(num_rows, num_slots, rank), slice_sizes
    for count in fused_counts:
        x, layer = create_tensor(count, width), (create_tensor(num_rows, width), None, "rms", None)
        for activation in None, "silu":
            lora.linear(x, create_tensor(width), 1e-6, *layer, *adapters, activation, None, 1.0)
        lora.linear(x, None, 0.0, *layer, *adapters, None, create_tensor(count, num_rows), 1.0)
    for count in other_counts:
        shrunk = lora.shrink(create_tensor(count, width), slots, lora_a)
        lora.expand(create_tensor(count, num_rows), shrunk, slots, *adapters[2:])


@pytest.mark.parametrize(
    ("capability", "shape"),
    [
        pytest.param(n, shape, marks=() if (n, shape) == (90, SMALL_QKV) else pytest.mark.slow)
        for n in GPU_PROPERTIES
        for shape in (SMALL_QKV, LARGE_QKV)
    ],
)
def test_the_checked_variants_serve_any_batch_and_are_safe_to_overlap(capability, shape):
    with record_compilations(capability) as kernels:
        launch_layer(*shape, (1, 16) if capability < 100 else (1,), lora.CHECK_TOKENS)
        checked = set(kernels)
        launch_layer(*shape, (2,) if capability < 100 else (), (2, 32, 256, 257, 4096))
    assert set(kernels) == checked
    for kernel in checked:
        assert_fits_device(kernel, capability)
        if capability >= 90:
            accesses = find_early_accesses(kernel)
            assert accesses.keys() <= {"ld", "prefetch"}
            assert set().union(*accesses.values()) <= READ_ONLY

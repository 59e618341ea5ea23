"""The quantising kernel compiles for each GPU, without spills, to code that may overlap."""

import pytest
import torch

from tests.cuda.host.test_compiles import (
    assert_fits_device,
    assert_safe_to_overlap,
    record_compilations,
)
from tests.support.fake_gpu import GPU_PROPERTIES
from tests.support.quantized_outputs import SCHEMES, create_outputs
from vllm_plugin.devices.cuda.kernels import quantized_outputs as kernels

HIDDEN_SIZE, MLP_SIZE = 7168, 18944


def compile_ops(capability, variant):
    """Return the distinct kernels of the three ops for one key of `SCHEMES`."""
    with record_compilations(capability) as compiled:
        for num_tokens in 1, 5, 16:
            x = torch.empty(num_tokens, HIDDEN_SIZE, dtype=torch.bfloat16)
            outputs = create_outputs(variant, *x.shape)
            options = 1e-6, "offset_rms", None, 1.0, x[0], None, None
            kernels.quantized_norm(x, x, x[0], *options, x, x, *outputs)
            heads = x.view(num_tokens, -1, 256)
            kernels.quantized_sigmoid_mul(heads, heads.repeat(1, 1, 2)[..., 256:], *outputs)
            gate_up = x.new_empty(num_tokens, 2 * MLP_SIZE)
            outputs = create_outputs(variant, num_tokens, MLP_SIZE)
            kernels.quantized_act_mul(gate_up, "silu", *outputs)
    return set(compiled)


@pytest.mark.parametrize(
    ("capability", "variant"),
    [
        pytest.param(*case, marks=() if case == (90, "group_ue8m0") else pytest.mark.slow)
        for capability in GPU_PROPERTIES
        for variant in SCHEMES
        if capability >= 89 or "int8" in variant
        for case in [(capability, variant)]
    ],
)
def test_one_variant_serves_any_batch_and_is_safe_to_overlap(capability, variant):
    compiled = compile_ops(capability, variant)
    assert len(compiled) == 3
    for kernel in compiled:
        assert_fits_device(kernel, capability)
        if capability >= 90:
            assert_safe_to_overlap(kernel)

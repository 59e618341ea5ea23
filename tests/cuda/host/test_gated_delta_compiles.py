"""The Gated DeltaNet kernels compile for each GPU, without spills, to code that may overlap."""

import pytest
import torch

from tests.cuda.host.ptx import find_early_accesses
from tests.cuda.host.test_compiles import assert_fits_device, record_compilations
from tests.support.delta_operands import DeltaLayer, create_delta_operands
from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.devices.cuda.kernels import gated_delta

LAYERS = {
    "Qwen3.5-0.8B": DeltaLayer(),
    "Qwen3.5-27B": DeltaLayer(group_size=3),
    "Qwen3-Next": DeltaLayer(group_size=2, interleaved=True, state_dtype=torch.bfloat16),
    "odd sizes": DeltaLayer(3, 2, 96, 80, num_taps=3),
}
DEFAULT_CASE = 90, "Qwen3.5-27B"
READ_ONLY_ARGUMENTS = {"a_log", "dt_bias", "norm_weight", "conv_weight", "state_indices"}


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        pytest.param(*case, marks=() if case == DEFAULT_CASE else pytest.mark.slow)
        for case in [(capability, name) for capability in GPU_PROPERTIES for name in LAYERS]
    ],
)
def test_kernels_fit_the_device_and_are_safe_to_overlap(capability, name):
    _, _, weights, _, output = operands = create_delta_operands(LAYERS[name], 2, [1, 0])
    with record_compilations(capability) as kernels:
        gated_delta.gated_delta_decode(*operands)
        gated_delta.gated_norm(output, output, weights.norm_weight, weights.eps)
        gated_delta.sigmoid_mul(output, output)
    assert len(kernels) == 3
    for kernel in kernels:
        assert_fits_device(kernel, capability)
        if capability >= 90:
            early_accesses = find_early_accesses(kernel)
            assert early_accesses.keys() <= {"ld", "prefetch"}
            assert early_accesses.get("ld", set()) <= READ_ONLY_ARGUMENTS

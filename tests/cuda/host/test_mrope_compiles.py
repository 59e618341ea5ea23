"""The M-RoPE kernel compiles for each GPU, without spills, to code that may overlap."""

import pytest
import torch

from tests.cuda.host.ptx import find_early_accesses
from tests.cuda.host.test_compiles import assert_fits_device, record_compilations
from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.devices.cuda.kernels.mrope import mrope_cos_sin


@pytest.mark.parametrize(
    "capability",
    [pytest.param(n, marks=() if n == 90 else pytest.mark.slow) for n in GPU_PROPERTIES],
)
def test_one_variant_serves_any_batch_and_is_safe_to_overlap(capability):
    table, positions = torch.empty(9, 128, dtype=torch.bfloat16), torch.zeros(3, 17).long()
    with record_compilations(capability) as kernels:
        for is_interleaved in True, False:
            for rows in positions[:, :1], positions[:, :16].contiguous():
                mrope_cos_sin(table, rows, 16, 40, is_interleaved)
    assert len(set(kernels)) == 2
    for kernel in kernels:
        assert_fits_device(kernel, capability)
        assert capability < 90 or not find_early_accesses(kernel)

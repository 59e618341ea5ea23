"""MLA's kernel compiles for each GPU without spills, to code that is safe to overlap."""

import pytest
import torch

from tests.cuda.host.test_compiles import (
    assert_fits_device,
    assert_safe_to_overlap,
    record_compilations,
)
from tests.support.latent_operands import create_write_arguments
from vllm_plugin.devices.cuda.kernels.latent_rotary import latent_rope_kv_write
from vllm_plugin.ops.latent_attention import LatentCache, split_latent_cache

OTHER_GPUS = [pytest.param(capability, marks=pytest.mark.slow) for capability in (80, 89, 100, 120)]


@pytest.mark.parametrize("capability", [90, *OTHER_GPUS])
def test_the_kernel_compiles_with_and_without_a_cache(capability):
    inputs, cache, slots = create_write_arguments((4, 128, 128, 512, 64), torch.bfloat16)
    with record_compilations(capability) as compiled:
        latent_rope_kv_write(inputs, 1e-6, LatentCache(*split_latent_cache(cache, 512), slots))
        latent_rope_kv_write(inputs, 1e-6, LatentCache())
    assert len(compiled) == 2
    for kernel in compiled:
        assert_fits_device(kernel, capability)
        if capability >= 90:
            assert_safe_to_overlap(kernel)

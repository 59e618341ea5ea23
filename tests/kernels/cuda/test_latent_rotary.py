"""MLA's fused norm, RoPE and cache write against its reference."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.operands import DEVICE
from tests.support.latent_operands import DTYPES, WRITE_SHAPES, assert_write_matches_reference
from vllm_plugin.devices.cuda.kernels.latent_rotary import latent_rope_kv_write


@settings(max_examples=12, deadline=None, derandomize=True)
@given(WRITE_SHAPES, DTYPES, st.booleans())
@example((3, 16, 128, 512, 64), torch.bfloat16, True)
def test_the_kernel_matches_its_reference(shape, dtype, has_cache):
    assert_write_matches_reference(latent_rope_kv_write, shape, dtype, has_cache, DEVICE)

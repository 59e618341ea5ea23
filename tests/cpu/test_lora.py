"""The CPU's LoRA kernels, on every instruction set."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.lora_operands import LoraLayer, create_lora_operands, lora_layers
from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.cpu import lora
from vllm_plugin.ops import fused

pytestmark = pytest.mark.usefixtures("each_isa")


@settings(max_examples=20)
@given(
    layer=lora_layers,
    num_tokens=st.sampled_from([1, 2, 16, 35]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    seed=st.integers(0, 99),
)
def test_both_products_match_their_references(layer, num_tokens, dtype, seed):
    x, output, shrunk, slots, lora_a, lora_b = create_lora_operands(
        layer, num_tokens, dtype, seed=seed
    )
    arguments = x, slots, lora_a
    assert_matches_reference(lora.shrink(*arguments), fused.LORA_SHRINK.reference(*arguments))
    arguments = output[None], shrunk[None], slots, lora_b, layer.slice_sizes
    assert_matches_reference(lora.expand(*arguments), fused.LORA_EXPAND.reference(*arguments))


def test_a_slot_that_does_not_exist_is_an_error():
    x, _, _, slots, lora_a, _ = create_lora_operands(LoraLayer(32, (8,)), 2, torch.float32)
    with pytest.raises(ValueError, match="at least 2 slots"):
        lora.shrink(x, slots[:1], lora_a)
    with pytest.raises(IndexError, match="slots"):
        lora.shrink(x, slots.fill_(len(lora_a)), lora_a)

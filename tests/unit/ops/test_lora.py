"""The references of the LoRA ops, which are also the NPU's kernels, against a loop over tokens."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.lora_operands import create_lora_operands, lora_layers
from vllm_plugin.ops import fused


@settings(max_examples=15)
@given(layer=lora_layers, num_tokens=st.integers(1, 9), seed=st.integers(0, 99))
def test_each_token_gets_the_term_of_its_own_slot(layer, num_tokens, seed):
    x, output, _, slots, lora_a, lora_b = create_lora_operands(
        layer, num_tokens, torch.float32, seed=seed
    )
    expected = output.clone()
    for token, slot in enumerate(slots[:num_tokens].tolist()):
        if slot >= 0:
            factors = lora_b[:, slot].split(layer.slice_sizes), lora_a[slot].split(layer.rank)
            expected[token] += torch.cat([b @ a @ x[token] for b, a in zip(*factors, strict=True)])

    # The Transformers backend's activations have a batch dimension.
    shrunk = fused.LORA_SHRINK.reference(x[None], slots, lora_a)
    actual = fused.LORA_EXPAND.reference(output[None], shrunk, slots, lora_b, layer.slice_sizes)
    torch.testing.assert_close(actual, expected[None], rtol=0, atol=1e-4)

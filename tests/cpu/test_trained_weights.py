"""The 4-bit kernel on a trained model, whose activations have outliers."""

from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.quantized_checkpoints import Gptq, save_quantized
from vllm_plugin.devices.cpu.quantization.kernels import int4_linear
from vllm_plugin.devices.cpu.quantization.layers import pack_tiles
from vllm_plugin.ops.int4 import TILED_LAYOUT, Int4Weight
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A compiler translates a program from one language into another. Its first pass"


def run_kernel(packed, x):
    """Return the product of `x` and the `Int4Weight` `packed`."""
    return int4_linear(LinearInput(x), packed, LinearEpilogue())


@pytest.mark.slow
@torch.no_grad()
def test_the_error_is_far_below_that_of_bfloat16_inputs(tmp_path):
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    tokens = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    quantized, dequantized = save_quantized(source, tmp_path, Gptq(64))
    tensors = load_file(Path(quantized, "model.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(
        dequantized, dtype=torch.float32, use_kernels=False
    )
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    expected = model(tokens).logits.log_softmax(-1)

    for layer in layers.values():
        layer.forward = lambda x, weight=layer.weight: x.bfloat16().float() @ weight.T
    bfloat16_error = (model(tokens).logits.log_softmax(-1) - expected).abs().mean()
    for name, layer in layers.items():
        words, scales = tensors[f"{name}.qweight"].T, tensors[f"{name}.scales"].T.float()
        packed = Int4Weight(pack_tiles(words), pack_tiles(scales), None, None, TILED_LAYOUT)
        layer.forward = partial(run_kernel, packed)
    error = (model(tokens).logits.log_softmax(-1) - expected).abs().mean()

    print(f"mean logprob error {error:.5f}, and {bfloat16_error:.5f} with bfloat16 inputs")
    assert error < bfloat16_error / 5

"""Quantise a model to W8A8, in int8 or FP8, in the compressed-tensors format."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support.models import VOCAB_SIZE

MAX_VALUES = {torch.int8: 127, torch.float8_e4m3fn: 448}


@torch.no_grad()
def save_w8a8(model_directory, output_directory, static, per_channel=True, dtype=torch.int8):
    """Quantise the model in `model_directory`, and save two checkpoints in `output_directory`.

    Args:
        static: Whether activation scales are static and per tensor, or dynamic and per token.
        per_channel: Whether weight scales are per output channel, or per tensor.

    Returns:
        The directory of the quantised model, and that of the same weights dequantised.
    """
    model = AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.float32, use_kernels=False
    )
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and name != "lm_head"
    }
    state = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    if static:
        state |= _calibrate_input_scales(model, layers, dtype)
    for name, layer in layers.items():
        absmax = layer.weight.abs().amax(1, keepdim=True)
        scale = (absmax if per_channel else absmax.max().reshape(1)) / MAX_VALUES[dtype]
        values = layer.weight / scale
        values = (values if dtype.is_floating_point else values.round()).to(dtype)
        state |= {f"{name}.weight": values, f"{name}.weight_scale": scale}
        layer.weight.copy_(values.float() * scale)

    quantized = Path(output_directory, "quantized")
    dequantized = Path(output_directory, "dequantized")
    model.save_pretrained(dequantized)
    quantized.mkdir()
    save_file(state, quantized / "model.safetensors")
    config = json.loads((dequantized / "config.json").read_text())
    config["quantization_config"] = create_quantization_config(static, per_channel, dtype)
    (quantized / "config.json").write_text(json.dumps(config))
    return str(quantized), str(dequantized)


def _calibrate_input_scales(model, layers, dtype):
    """Return the static input scale of each of `layers`, calibrated on random tokens."""
    scales = {}
    for name, layer in layers.items():

        def record_scale(layer, inputs, name=name):
            scales[f"{name}.input_scale"] = inputs[0].abs().max().reshape(1) / MAX_VALUES[dtype]

        layer.register_forward_pre_hook(record_scale)
    model(torch.randint(VOCAB_SIZE, (64, 16), generator=torch.Generator().manual_seed(0)))
    return scales


def create_quantization_config(static=False, per_channel=True, dtype=torch.int8, **input_overrides):
    """Return a checkpoint's `quantization_config`. `input_overrides` apply to the activations."""
    number_type = "float" if dtype.is_floating_point else "int"
    common = {"num_bits": 8, "type": number_type, "symmetric": True}
    weights = common | {"strategy": "channel" if per_channel else "tensor", "dynamic": False}
    inputs = common | {"strategy": "tensor" if static else "token", "dynamic": not static}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs | input_overrides,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{number_type}-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }

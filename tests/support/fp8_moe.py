"""Quantise an MoE model to FP8, with per-tensor, per-channel or block scales."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.w8a8 import create_quantization_config
from vllm_plugin.ops.fp8 import FP8_DTYPE, FP8_MAX
from vllm_plugin.ops.moe_layer import get_scale_block

ATTENTION_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"
STATIC_INPUT_SCALE = 0.1


def save_fp8_moe(model_directory, output_directory, scaling, includes_attention=False):
    """Return the directories of a quantised copy of a model, and of that copy dequantised.

    With "tensor" `scaling` the input scales are static. Otherwise they are dynamic.
    """
    weights = load_file(Path(model_directory, "model.safetensors"))
    quantized, ignored = dict(weights), ["lm_head"]
    for name, weight in list(weights.items()):
        layer = name.removesuffix(".weight")
        if weight.dim() != 2 or not layer.startswith("model.layers."):
            continue
        is_attention = layer.endswith(ATTENTION_PROJECTIONS)
        if not layer.endswith("_proj") or (is_attention and not includes_attention):
            ignored.append(layer)
            continue
        rows, columns = get_scale_block(scaling, *weight.shape)
        blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
        scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
        if scaling == "tensor":  # vLLM would quantise gate and up again, with their larger scale.
            scales.fill_(1 / FP8_MAX if "down_proj" not in layer else 2 / FP8_MAX)
            quantized[f"{layer}.input_scale"] = torch.tensor(STATIC_INPUT_SCALE)
        values = (blocks / scales).to(FP8_DTYPE)
        quantized[name] = values.view(weight.shape)
        scale_name = f"{name}_scale_inv" if scaling == "block" else f"{name}_scale"
        quantized[scale_name] = scales.view(() if scaling == "tensor" else (len(blocks), -1))
        weights[name] = (values.float() * scales).view(weight.shape)

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ignored}
    if scaling == "block":
        settings["weight_block_size"] = [128, 128]
    elif scaling == "channel":
        settings = create_quantization_config(dtype=FP8_DTYPE) | {"ignore": ignored}
    else:
        settings["activation_scheme"] = "static"
    directories = [Path(output_directory, name) for name in ("quantized", "dequantized")]
    for directory, tensors in zip(directories, (quantized, weights), strict=True):
        shutil.copytree(model_directory, directory)
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    config = directories[0] / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": settings})
    )
    return [str(directory) for directory in directories]

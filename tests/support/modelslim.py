"""Quantise a checkpoint into the layout that ModelSlim's `ascendv1_saver` writes."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantized_checkpoints import measure_column_ranges

DESCRIPTION_FILE = "quant_model_description.json"
SHARD_COUNT = 2
# ModelSlim's recipes leave routers, MLA's up-projection and MTP's mixer unquantised.
PROJECTION = re.compile(r"(.*layers\.\d+\..*(?<!kv_b_)(?<!eh_)(?:proj\w*|\.w[123]))\.weight")
ROW_PARALLEL = re.compile(r"o_proj|down_proj|w2")
# ModelSlim stores partial sums of `scale_bias` for this many tensor-parallel ranks.
MAX_RANKS = 16
# The projections that read each norm, and so can absorb the shift of its output.
READERS = {
    "input_layernorm": ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "post_attention_layernorm": ("gate_proj", "up_proj"),
    "q_a_layernorm": ("q_b_proj",),
}


def save_modelslim(model_directory, output_directory, types, shifted_norms=(), dtype="bfloat16"):
    """Quantise the model in `model_directory`, and save two checkpoints in `output_directory`.

    Args:
        types: Maps a regular expression to the type of the projections whose name it finds. The
            first match decides, and a projection without one stays FLOAT.
        shifted_norms: Keys of `READERS`. As in ModelSlim's asymmetric smoothing, such a norm gets a
            bias that the biases of its readers cancel, so the model's function does not change.
        dtype: The dtype of the model that ModelSlim was given.

    Returns:
        The directory of the quantised model, and that of the same weights dequantised.
    """
    weights = load_file(Path(model_directory, "model.safetensors"))
    layer_types = {
        match[1]: next((types[key] for key in types if re.search(key, match[1])), "FLOAT")
        for match in filter(None, map(PROJECTION.fullmatch, weights))
    }
    has_static_layers = not {"W8A8", "W8A8_MIX"}.isdisjoint(layer_types.values())
    input_ranges = measure_column_ranges(model_directory) if has_static_layers else {}
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in weights.items()}
    description = dict.fromkeys(tensors, "FLOAT")
    shifts = _shift_norms(tensors, layer_types, shifted_norms)
    for layer, layer_type in layer_types.items():
        weight, bias = weights[f"{layer}.weight"].float(), weights.get(f"{layer}.bias")
        quantized = {}
        if layer_type != "FLOAT":
            quantized, weight = _quantize_weight(layer, layer_type, weight)
        weights[f"{layer}.weight"], shift = weight, shifts.get(layer)
        if shift is not None:
            bias = (0 if bias is None else bias) - weight @ shift
        if bias is not None:
            tensors[f"{layer}.bias"] = bias.float()
        if layer_type in ("W8A8", "W8A8_MIX"):
            inputs = _get_input_range(input_ranges, layer) + (0 if shift is None else shift)
            quantized |= _get_static_tensors(quantized, inputs, bias, dtype)
        if layer_type == "W8A8":
            del quantized["weight_scale"], quantized["weight_offset"]
        tensors |= {f"{layer}.{name}": tensor for name, tensor in quantized.items()}
        description |= {f"{layer}.{name}": layer_type for name in quantized}
    description = dict.fromkeys(tensors, "FLOAT") | description
    description |= {"version": "1.0.0", "model_quant_type": "W8A8", "group_size": 0}
    directories = [Path(output_directory, name) for name in ("quantized", "dequantized")]
    config = json.loads(Path(model_directory, "config.json").read_text())
    for directory in directories:
        shutil.copytree(model_directory, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    (directories[0] / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    save_description(directories[0], description | {"metadata": {}, "optional": {}})
    save_tensors(directories[0], tensors)
    save_file(weights, directories[1] / "model.safetensors", {"format": "pt"})
    return tuple(map(str, directories))


def load_description(directory):
    """Return the description of the checkpoint in `directory`."""
    return json.loads(Path(directory, DESCRIPTION_FILE).read_text())


def save_description(directory, description):
    """Write `description` into the checkpoint in `directory`."""
    Path(directory, DESCRIPTION_FILE).write_text(json.dumps(description, indent=4))


def load_tensors(directory):
    """Return a copy of every tensor of the checkpoint in `directory`."""
    shards = map(load_file, Path(directory).glob("*.safetensors"))
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


def save_tensors(directory, tensors):
    """Write `tensors` as shards with an index, under ModelSlim's file names."""
    names, weight_map = sorted(tensors), {}
    for index in range(SHARD_COUNT):
        file_name = f"quant_model_weights-{index + 1:05}-of-{SHARD_COUNT:05}.safetensors"
        shard = {name: tensors[name].clone().contiguous() for name in names[index::SHARD_COUNT]}
        save_file(shard, Path(directory, file_name))
        weight_map |= dict.fromkeys(shard, file_name)
    index_file = Path(directory, "quant_model_weights.safetensors.index.json")
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _shift_norms(tensors, layers, shifted_norms):
    """Add a bias for each norm in `shifted_norms` to `tensors`, and return it by reader."""
    shifts, generator = {}, torch.Generator().manual_seed(0)
    for name, weight in list(tensors.items()):
        match = re.fullmatch(r"(.*layers\.\d+\.).*?(\w+)\.weight", name)
        if match and match[2] in shifted_norms:
            bias = (torch.randn(len(weight), generator=generator) / 2 + 0.5).bfloat16()
            tensors[name.removesuffix("weight") + "bias"] = bias.to(weight.dtype)
            readers = (
                x for x in layers if x.startswith(match[1]) and x.endswith(READERS[match[2]])
            )
            shifts |= dict.fromkeys(readers, bias.float())
    return shifts


def _quantize_weight(layer, layer_type, weight):
    """Return the tensors of a symmetric weight with a scale per output, and its float32 values."""
    is_int4 = layer_type == "W4A8_DYNAMIC"
    scale = weight.abs().amax(1, keepdim=True) / (7.5 if is_int4 else 127)
    values = (weight / scale).round().clamp(max=7 if is_int4 else 127).to(torch.int8)
    tensors = {"weight": values, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
    if is_int4:
        tensors["weight"] = values[1::2] << 4 | values[::2] & 15
        parts = (values * scale).unflatten(1, (MAX_RANKS if ROW_PARALLEL.search(layer) else 1, -1))
        tensors["scale_bias"] = 8 * parts.sum(2)
    return tensors, values * scale


def _get_static_tensors(quantized, inputs, bias, dtype):
    """Return the tensors that quantise `inputs` asymmetrically, and fold the optional `bias`."""
    low, high = inputs.min().clamp(max=0), inputs.max().clamp(min=0)
    input_scale = ((high - low) / 255).reshape(1)
    input_offset = (-128 - low / input_scale).round()
    deq_scale = input_scale * quantized["weight_scale"][:, 0]
    folded_bias = 0 if bias is None else bias / deq_scale
    quant_bias = folded_bias - quantized["weight"].float().sum(1) * input_offset
    return {
        "input_scale": input_scale,
        "input_offset": input_offset,
        "deq_scale": deq_scale if dtype == "bfloat16" else deq_scale.view(torch.int32).long(),
        "quant_bias": quant_bias.round().int(),
    }


def _get_input_range(ranges, layer):
    """Return the range of `layer`. An MTP layer, which Transformers lacks, has the last layer's."""
    if ".experts." in layer:  # Transformers stacks them. Only W8A8_MIX has this unused range.
        return torch.tensor([-4.0, 4.0])
    previous = re.sub(r"(?<=layers\.)\d+", lambda index: str(int(index[0]) - 1), layer)
    return ranges[layer if layer in ranges else previous]

"""The format of ModelSlim checkpoints, whose description maps each tensor's name to a type."""

import re
from typing import Any

from vllm_plugin.patches.start_errors import UnsupportedError

METHOD = "ascend"
DESCRIPTION_FILE, WEIGHTS_FILE = "quant_model_description.json", "quant_model_weights.safetensors"
FLOAT, STATIC, DYNAMIC, MIXED, INT4 = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC"
# The tensors that a layer of each type needs beside `weight`. A mixed layer runs as a dynamic one.
REQUIRED_TENSORS = {
    STATIC: ("input_scale", "input_offset", "deq_scale", "quant_bias"),
    DYNAMIC: ("weight_scale",),
    MIXED: ("weight_scale",),
    INT4: ("weight_scale",),
}
# The tensors that it may also have. `weight_offset` must be zero, and the others are redundant.
UNUSED_TENSORS = {
    STATIC: ("weight_offset", "weight_scale"),
    DYNAMIC: ("weight_offset",),
    MIXED: ("weight_offset", *REQUIRED_TENSORS[STATIC]),
    INT4: ("weight_offset", "scale_bias"),
}
KV_CACHE_FIELDS = "kv_cache_type", "kv_quant_type", "fa_quant_type", "indexer_quant_type"
# Earlier versions store one int4 value in each byte.
PACKED_INT4_VERSION = "1.0.0"
EXPERT_NAME = re.compile(r"\.experts\.\d+\.")


def get_tensor_types(description: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `description` that are not metadata."""
    return {name: value for name, value in description.items() if "." in name}


def get_layer_types(description: dict[str, Any]) -> dict[str, str]:
    """Return the type of each quantised layer, by the layer's name."""
    return {
        name.removesuffix(".weight"): value
        for name, value in description.items()
        if name.endswith(".weight") and value != FLOAT
    }


def check_description(description: dict[str, Any], model: str) -> None:
    """Raise UnsupportedError for the first unsupported entry in the `description` of `model`."""

    def reject(name: str, reason: str) -> UnsupportedError:
        value = description.get(name)
        return UnsupportedError(f"In {DESCRIPTION_FILE} of {model}, {name} is {value!r}: {reason}.")

    tensor_types, layer_types = get_tensor_types(description), get_layer_types(description)
    for name, value in description.items():
        if value and (name in KV_CACHE_FIELDS or name.endswith(".quant_type")):
            raise reject(name, "the NPU device does not support a quantised KV cache or attention")
    if isinstance(metadata := description.get("metadata"), dict) and metadata.get("quarot"):
        raise reject("metadata", "the NPU device does not support online QuaRot rotations")
    if not tensor_types:
        raise UnsupportedError(f"{DESCRIPTION_FILE} of {model} lists no tensors.")
    for name, value in tensor_types.items():
        if value not in (FLOAT, *REQUIRED_TENSORS):
            raise reject(
                name, f"the NPU device supports only {FLOAT}, {', '.join(REQUIRED_TENSORS)}"
            )
    if INT4 in layer_types.values():
        if description.get("group_size"):
            raise reject("group_size", f"{INT4} weights must have one scale per output (0)")
        if description.get("version") != PACKED_INT4_VERSION:
            raise reject("version", f"{INT4} weights must be of version {PACKED_INT4_VERSION}")
    for name in tensor_types:
        if reason := _get_tensor_reason(name, tensor_types[name], layer_types):
            raise reject(name, reason)


def _get_tensor_reason(name: str, tensor_type: str, layer_types: dict[str, str]) -> str | None:
    """Return why the tensor `name` cannot be loaded, or None if it can."""
    layer, _, suffix = name.rpartition(".")
    if layer.endswith("norm.module"):
        return "this is the format for MindIE. Save the checkpoint as ascendV1"
    if (layer_type := layer_types.get(layer)) is None:
        return None if tensor_type == FLOAT else f"{layer}.weight is not listed with that type"
    if suffix not in ("weight", "bias", *REQUIRED_TENSORS[layer_type], *UNUSED_TENSORS[layer_type]):
        return f"a {layer_type} layer has no such tensor"
    if EXPERT_NAME.search(name) and (layer_type == STATIC or suffix == "bias"):
        return "quantised experts must have dynamic activations and no bias"
    if layer.endswith(("lm_head", "embed_tokens", "kv_b_proj")):
        return f"the NPU device needs this layer in {FLOAT}"
    return None

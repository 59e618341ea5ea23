"""Check that each quantised projection of a checkpoint has its scales, in the right shapes.

vLLM leaves a missing scale uninitialised, and fails on a misshapen one without naming it. Only the
safetensors headers are read.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from vllm.config import VllmConfig
from vllm.transformers_utils.utils import parse_safetensors_file_metadata
from vllm.utils.math_utils import cdiv

from vllm_plugin.features import modelslim
from vllm_plugin.features.quantization import OTHER, classify_quantization
from vllm_plugin.patches.start_errors import UnsupportedError

WEIGHTS_FILE = "model.safetensors"
LOAD_FORMATS = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor"
# A projection as Transformers names it, and the tensor's own name. Other layouts are not checked.
PROJECTION_TENSOR = re.compile(r"(.*\.(?:\w*proj\w*|block_sparse_moe\..*\.w\d))\.(\w+)")
DECODER_TENSOR = re.compile(r"\.layers\.(\d+)\..*\.(?:weight|bias)$")
FP8_DTYPE = "F8_E4M3"
# A layer's entries in the header, each with a `dtype` and a `shape`, by the tensor's own name.
Layer = dict[str, dict[str, Any]]


class Expected(NamedTuple):
    """A tensor that a layer must have.

    Attributes:
        shape: Its shape, its element count, or None if any will do.
        cause: The fields of `quantization_config`, or the ModelSlim type, that imply `shape`.
        may_have_more_rows: Whether a model may pad each head's rows to whole blocks.
    """

    name: str
    shape: list[int] | int | None = None
    cause: str = ""
    may_have_more_rows: bool = False


def _expect_awq(quant: Any, layer: Layer) -> Iterator[Expected]:
    if shape := _get_matrix_shape(layer, "qweight"):
        (input_size, word_count), cause = shape, _describe_packing(quant)
        group_count = _count_groups(input_size, quant.group_size)
        yield Expected("scales", [group_count, word_count * quant.pack_factor], cause)
        yield Expected("qzeros", [group_count, word_count], cause)


def _expect_gptq(quant: Any, layer: Layer) -> Iterator[Expected]:
    if shape := _get_matrix_shape(layer, "qweight"):
        group_count = _count_groups(shape[0] * quant.pack_factor, quant.group_size)
        # The field `dynamic` overrides the others for some layers.
        has_overrides = any(quant.dynamic.values())
        scales_shape = None if has_overrides else [group_count, shape[1]]
        yield Expected("scales", scales_shape, _describe_packing(quant))
        if not quant.is_sym:
            yield Expected("qzeros")
        if getattr(quant, "has_group_order", False):  # vLLM's own config rejects `desc_act`.
            yield Expected("g_idx")


def _expect_fp8(quant: Any, layer: Layer) -> Iterator[Expected]:
    if shape := _get_matrix_shape(layer, "weight", FP8_DTYPE):
        if block := quant.weight_block_size:
            name = "weight_scale" if "weight_scale" in layer else "weight_scale_inv"
            yield _expect_blocks(name, shape, block, f"weight_block_size={block}")
        else:
            yield Expected("weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale")
        if quant.activation_scheme == "static":
            yield Expected("activation_scale" if "activation_scale" in layer else "input_scale")


def _expect_modelopt(quant: Any, layer: Layer) -> Iterator[Expected]:
    if _get_matrix_shape(layer, "weight", FP8_DTYPE):
        yield Expected("weight_scale")
    elif shape := _get_matrix_shape(layer, "weight", "U8"):
        group_count = _count_groups(2 * shape[1], quant.group_size)
        yield Expected("weight_scale", [shape[0], group_count], f"group_size={quant.group_size}")
        yield Expected("weight_scale_2")


def _expect_scheme(scheme: dict[str, Any], layer: Layer) -> Iterator[Expected]:
    """Yield nothing if the layer's weight is not stored as this compressed-tensors scheme's."""
    weights, inputs = scheme["weights"], scheme["input_activations"]
    packed_dtype, word_bits = ("I32", 32) if weights.type == "int" else ("U8", 8)
    if shape := _get_matrix_shape(layer, "weight_packed", packed_dtype):
        shape = [shape[0], shape[1] * word_bits // weights.num_bits]
    elif weights.num_bits == 8:
        shape = _get_matrix_shape(layer, "weight", "I8" if weights.type == "int" else FP8_DTYPE)
    if not shape:
        return
    cause = f"num_bits={weights.num_bits}, strategy={weights.strategy}"
    if weights.strategy == "block":
        block = weights.block_structure
        yield _expect_blocks("weight_scale", shape, block, f"block_structure={block}")
    elif weights.strategy in ("tensor", "channel"):
        yield Expected("weight_scale", 1 if weights.strategy == "tensor" else shape[0], cause)
    else:
        scales_shape = [shape[0], _count_groups(shape[1], weights.group_size)]
        yield Expected("weight_scale", scales_shape, f"{cause}, group_size={weights.group_size}")
    required = {
        "weight_zero_point": not weights.symmetric,
        "weight_g_idx": (weights.actorder, weights.strategy) == ("group", "group"),
        "weight_global_scale": weights.strategy == "tensor_group",
        "input_global_scale": inputs and inputs.strategy == "tensor_group",
        "input_scale": inputs and not inputs.dynamic,
    }
    yield from (Expected(name) for name, is_required in required.items() if is_required)


def _expect_compressed_tensors(quant: Any, layer: Layer) -> Iterator[Expected]:
    """Yield the tensors of the config group that the layer fits best."""
    groups = (list(_expect_scheme(scheme, layer)) for scheme in quant.target_scheme_map.values())

    def count_errors(tensors: list[Expected]) -> int:
        return sum(_describe_error(expected, layer) is not None for expected in tensors)

    yield from min(filter(None, groups), key=count_errors, default=())


# By the name of vLLM's quantisation config.
EXPECTED_TENSORS: dict[str, Callable[[Any, Layer], Iterator[Expected]]] = {
    "auto_awq": _expect_awq,
    "auto_gptq": _expect_gptq,
    "fp8": _expect_fp8,
    "modelopt": _expect_modelopt,
    "modelopt_fp4": _expect_modelopt,
    "compressed-tensors": _expect_compressed_tensors,
}


def _get_matrix_shape(layer: Layer, name: str, dtype: str = "I32") -> list[int] | None:
    entry = layer.get(name)
    return entry["shape"] if entry and (entry["dtype"], len(entry["shape"])) == (dtype, 2) else None


def _count_groups(input_size: int, group_size: int) -> int:
    return 1 if group_size == -1 else cdiv(input_size, group_size)


def _describe_packing(quant: Any) -> str:
    return f"bits={quant.weight_bits}, group_size={quant.group_size}"


def _expect_blocks(name: str, shape: list[int], block: list[int], cause: str) -> Expected:
    return Expected(name, list(map(cdiv, shape, block)), cause, may_have_more_rows=True)


def _describe_error(
    expected: Expected, layer: Layer, source: str = "quantization_config"
) -> str | None:
    """Return how the layer's tensor differs from `expected`, or None if it does not."""
    if expected.name not in layer:
        return "is missing"
    actual, shape = layer[expected.name]["shape"], expected.shape
    if isinstance(shape, int):
        is_valid, description = math.prod(actual) == shape, f"{shape} values"
    else:
        is_valid, description = shape in (None, actual), str(shape)
        if shape and expected.may_have_more_rows:
            is_valid = actual[1:] == shape[1:] and actual[0] >= shape[0]
    reason = f"its weight and {source} ({expected.cause}) require {description}"
    return None if is_valid else f"has the shape {actual}, but {reason}"


def _find_weight_files(config: VllmConfig) -> list[Path] | None:
    """Return the checkpoint's safetensors files, or None unless all are on this machine."""
    model = config.model_config

    def find_file(name: str) -> Path | None:
        if Path(model.model).is_dir():
            return path if (path := Path(model.model, name)).is_file() else None
        cached = try_to_load_from_cache(
            model.model, name, config.load_config.download_dir, model.revision
        )
        return Path(cached) if isinstance(cached, str) else None

    is_modelslim = model.quantization == modelslim.METHOD
    if is_modelslim and Path(model.model).is_dir():  # vLLM reads no index of that name.
        return list(Path(model.model).glob("*.safetensors")) or None
    name = modelslim.WEIGHTS_FILE if is_modelslim else WEIGHTS_FILE
    index = find_file(f"{name}.index.json")
    names = set(json.loads(index.read_text())["weight_map"].values()) if index else {name}
    paths = list(filter(None, map(find_file, names)))
    return paths if len(paths) == len(names) else None


def _iter_errors(config: VllmConfig, entries: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Yield each tensor that a projection needs, and how its header in `entries` differs."""
    layers: dict[str, Layer] = defaultdict(dict)
    for name, entry in entries.items():
        if match := PROJECTION_TENSOR.fullmatch(name):
            layers[match[1]][match[2]] = entry
    quant = config.quant_config
    for prefix, layer in layers.items():
        for expected in EXPECTED_TENSORS[quant.get_name()](quant, layer):
            yield f"{prefix}.{expected.name}", _describe_error(expected, layer)


def _iter_modelslim_errors(
    config: VllmConfig, entries: dict[str, Any]
) -> Iterator[tuple[str, str | None]]:
    """Yield each tensor that a ModelSlim description implies, and how `entries` differs."""
    description, source = config.quant_config.description, modelslim.DESCRIPTION_FILE
    layer_types = modelslim.get_layer_types(description)
    # The layers after the last are for MTP, and may have been deleted if nothing speculates.
    layer_count = config.model_config.get_total_num_hidden_layers()
    for name in description:
        if match := DECODER_TENSOR.search(name):
            is_needed = int(match[1]) < layer_count or config.speculative_config
            yield name, "is missing" if is_needed and name not in entries else None
    for name, entry in entries.items():
        prefix, _, suffix = name.rpartition(".")
        if suffix != "weight":
            continue
        layer_type = layer_types.get(prefix, modelslim.FLOAT)
        is_quantized = layer_type != modelslim.FLOAT
        if is_quantized != (entry["dtype"] == "I8"):
            yield name, f"has the dtype {entry['dtype']}, but its type in {source} is {layer_type}"
        for suffix in modelslim.REQUIRED_TENSORS.get(layer_type, ()):
            row_count = math.prod(entry["shape"][:-1]) * (2 if layer_type == modelslim.INT4 else 1)
            tensor = f"{prefix}.{suffix}"
            expected = Expected(tensor, 1 if suffix.startswith("input") else row_count, layer_type)
            yield tensor, _describe_error(expected, entries, source)


def _check_files(config: VllmConfig) -> bool:
    """Raise UnsupportedError for the first bad tensor. Return whether the files could be read."""
    entries: dict[str, Any] = {}
    try:
        if (paths := _find_weight_files(config)) is None:
            return False
        for path in sorted(paths):
            entries |= parse_safetensors_file_metadata(path)
    except Exception:  # vLLM's loader reports a file that is not in the safetensors format.
        return False
    is_modelslim = config.quant_config.get_name() == modelslim.METHOD
    for tensor, error in (_iter_modelslim_errors if is_modelslim else _iter_errors)(
        config, entries
    ):
        if error:
            raise UnsupportedError(f"In {config.model_config.model}, {tensor} {error}.")
    return True


@contextmanager
def check_checkpoint(config: VllmConfig) -> Iterator[None]:
    """Check the checkpoint before the block loads it, or afterwards if the block downloads it."""
    quant = config.quant_config
    is_pending = (
        quant is not None
        and quant.get_name() in (*EXPECTED_TENSORS, modelslim.METHOD)
        and OTHER not in classify_quantization(config)
        and config.load_config.load_format in LOAD_FORMATS
        and not _check_files(config)
    )
    try:
        yield
    finally:
        if is_pending:
            _check_files(config)

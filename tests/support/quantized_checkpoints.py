"""Write a model as a quantised checkpoint, and as the float32 model that it dequantises to.

compressed-tensors' own compressors write its formats. AWQ and GPTQ are packed by vLLM's utilities:
gptqmodel needs another torch, and importing auto-round patches Transformers, the tests' reference.
Weights are rounded to the nearest value. An activation order is a seeded permutation.
"""

import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32, unpack_from_int32
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

# The decoder's projections, including those of experts, but no router or Gated DeltaNet gate.
QUANTIZED_WEIGHT = re.compile(r"(.*layers\.\d+\..*(?:proj(?!_[ab]\b)\w*|\.w[123]))\.weight")
# Projections that vLLM merges into one layer, because they have the same input.
MERGED_PROJECTION = re.compile(r"\.([qkv]_proj|gate_proj|up_proj|w[13])$")


@dataclass
class Layer:
    """A linear layer to quantise.

    Attributes:
        weight: The float32 weight, of shape [output_size, input_size].
        merged_absmax: The largest magnitude in the weights that vLLM merges with this one.
        input_range: The smallest and the largest input, if the format needs calibration.
        input_order: The input channels in activation order, shared by merged layers.
    """

    weight: torch.Tensor
    merged_absmax: torch.Tensor
    input_range: tuple[torch.Tensor, torch.Tensor] | None
    input_order: torch.Tensor


@dataclass(frozen=True)
class CompressedTensors:
    """A preset of compressed-tensors, such as W8A8, W4A16, FP8_BLOCK, NVFP4 or MXFP4A16.

    Attributes:
        weights, inputs: Overrides of the preset's `weights` and `input_activations`.
        group_order: Whether to write `actorder: group` and `weight_g_idx`, as releases did before
            the library removed them.
    """

    preset: str
    weights: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)
    group_order: bool = False

    @property
    def scheme(self):
        """The library's description of the format."""
        fields = preset_name_to_scheme(self.preset, ["Linear"]).model_dump()
        for key, overrides in (("weights", self.weights), ("input_activations", self.inputs)):
            if overrides:
                fields[key] |= {"zp_dtype": None} | overrides
        scheme = QuantizationScheme(**fields)
        scheme.format = infer_module_format(torch.nn.Linear, scheme).value
        return scheme

    @property
    def needs_calibration(self):
        """Whether the checkpoint has scales for the inputs."""
        inputs = self.scheme.input_activations
        return inputs is not None and inputs.dynamic is not True

    def create_config(self, ignored=("lm_head",)):
        """Return the `quantization_config`, in which the layers in `ignored` are unquantised."""
        group = json.loads(self.scheme.model_dump_json())
        if self.group_order:
            group["weights"]["actorder"] = "group"
        return {
            "quant_method": "compressed-tensors",
            "format": group["format"],
            "quantization_status": "compressed",
            "ignore": list(ignored),
            "config_groups": {"group_0": group},
        }

    def quantize_layer(self, layer):
        """Return the checkpoint's tensors for `layer`, and its dequantised weight."""
        scheme = self.scheme
        weight = layer.weight[:, layer.input_order] if self.group_order else layer.weight
        state = {"weight": weight} | _calculate_weight_scales(weight, layer, scheme.weights)
        if self.needs_calibration:
            state |= _calculate_input_scales(layer, scheme.input_activations)
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors = compressor.compress(state, scheme)
        dequantized = compressor.decompress(tensors, scheme)["weight"].float()
        if tensors["weight_scale"].dtype == torch.float32:
            tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
        if self.group_order:
            inverse = layer.input_order.argsort()
            values = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)
            tensors["weight_packed"] = pack_to_int32(values[:, inverse], 4)
            tensors["weight_g_idx"] = (inverse // scheme.weights.group_size).int()
            dequantized = dequantized[:, inverse]
        return tensors, dequantized


def _calculate_weight_scales(weight, layer, arguments):
    """Return the scales and zero points of `weight`. Each scale is exact in bfloat16."""
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": arguments.block_structure,
    }.get(arguments.strategy, (1, arguments.group_size))
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    minimum, maximum = blocks.amin((1, 3)), blocks.amax((1, 3))
    if arguments.strategy == "tensor":
        minimum, maximum = minimum[0], maximum[0]
    state = {}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(-layer.merged_absmax, layer.merged_absmax)
    scale, zero_point = calculate_qparams(
        minimum, maximum, arguments, state.get("weight_global_scale")
    )
    return state | {"weight_scale": scale.bfloat16().float(), "weight_zero_point": zero_point}


def _calculate_input_scales(layer, arguments):
    """Return the static quantisation parameters of the inputs of `layer`."""
    if arguments.strategy == "tensor_group":
        return {"input_global_scale": generate_gparam(*layer.input_range)}
    scale, zero_point = calculate_qparams(*layer.input_range, arguments)
    return {"input_scale": scale, "input_zero_point": zero_point}


@dataclass(frozen=True)
class BlockFp8:
    """DeepSeek's FP8 format: `quant_method: fp8`, with one scale for each 128 x 128 weights."""

    needs_calibration = False

    def create_config(self, ignored=("lm_head",)):
        """Return the `quantization_config`, in which the layers in `ignored` are unquantised."""
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": list(ignored),
        }

    def quantize_layer(self, layer):
        """Return the checkpoint's tensors for `layer`, and its dequantised weight."""
        tensors, dequantized = CompressedTensors("FP8_BLOCK").quantize_layer(layer)
        scale = tensors["weight_scale"].float()
        return {"weight": tensors["weight"], "weight_scale_inv": scale}, dequantized


@dataclass(frozen=True)
class Awq:
    """AutoAWQ's GEMM format, with 4 bits and zero points."""

    group_size: int = 128
    needs_calibration = False

    def create_config(self, ignored=()):
        """Return the `quantization_config`. vLLM finds unquantised layers by their dtype."""
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group_size,
            "zero_point": True,
            "version": "gemm",
        }

    def quantize_layer(self, layer):
        """Return the checkpoint's tensors for `layer`, and its dequantised weight."""
        values, scales, zeros, dequantized = _round_to_uint4(layer.weight, self.group_size, False)
        tensors = {
            "qweight": awq_pack(values.T, 4, *values.T.shape),
            "qzeros": awq_pack(zeros.T, 4, *zeros.T.shape),
            "scales": scales.T.half(),
        }
        return tensors, dequantized


@dataclass(frozen=True)
class Gptq:
    """GPTQ's format with 4 bits. A `group_size` of -1 is one group for each output channel."""

    group_size: int = 128
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str = "gptq"
    lm_head: bool = False
    needs_calibration = False

    def create_config(self, ignored=()):
        """Return the `quantization_config`. vLLM finds unquantised layers by their dtype."""
        return {"quant_method": "gptq", "bits": 4} | vars(self)

    def quantize_layer(self, layer):
        """Return the checkpoint's tensors for `layer`, and its dequantised weight."""
        input_size = layer.weight.shape[1]
        group_size = input_size if self.group_size == -1 else self.group_size
        order = layer.input_order if self.desc_act else torch.arange(input_size)
        values, scales, zeros, dequantized = _round_to_uint4(
            layer.weight[:, order], group_size, self.sym
        )
        inverse = order.argsort()
        # The first version of the format stores each zero point minus 1, with borrows in a word.
        zero_offset = 0x11111111 if self.checkpoint_format == "gptq" else 0
        tensors = {
            "qweight": gptq_pack(values[:, inverse].T, 4, *values.T.shape),
            "qzeros": pack_cols(zeros.T, 4, *zeros.T.shape) - zero_offset,
            "scales": scales.T.half(),
            "g_idx": (inverse // group_size).int(),
        }
        return tensors, dequantized[:, inverse]


def _round_to_uint4(weight, group_size, symmetric):
    """Return the values, scales, zero points and dequantised form of `weight`.

    Each scale is exact in float16, in which it is stored, and in bfloat16.
    """
    groups = weight.unflatten(1, (-1, group_size))
    minimum, maximum = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    extent = 2 * torch.maximum(-minimum, maximum) if symmetric else maximum - minimum
    scales = (extent / 15).clamp(min=2**-14).bfloat16().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-minimum / scales).round().clamp(0, 15)
    values = ((groups / scales).round() + zeros).clamp(0, 15)
    dequantized = ((values - zeros) * scales).flatten(1)
    return values.flatten(1).int(), scales[..., 0], zeros[..., 0].int(), dequantized


@torch.no_grad()
def save_quantized(model_directory, output_directory, checkpoint_format):
    """Quantise the model in `model_directory`, and save two checkpoints in `output_directory`.

    Args:
        checkpoint_format: A `CompressedTensors`, `BlockFp8`, `Awq` or `Gptq`.

    Returns:
        The directory of the quantised bfloat16 model, and that of the dequantised float32 model.
    """
    source = load_file(Path(model_directory, "model.safetensors"))
    quantized = {name: tensor.bfloat16() for name, tensor in source.items()}
    dequantized = {name: tensor.float() for name, tensor in quantized.items()}
    weights = {m[1]: dequantized[m[0]] for m in map(QUANTIZED_WEIGHT.fullmatch, source) if m}
    if getattr(checkpoint_format, "lm_head", False):
        weights["lm_head"] = dequantized["lm_head.weight"]
    ranges = _measure_input_ranges(model_directory) if checkpoint_format.needs_calibration else {}
    merged_names = {name: MERGED_PROJECTION.sub("", name) for name in weights}
    for name, weight in weights.items():
        merged = [weights[other] for other in weights if merged_names[other] == merged_names[name]]
        generator = torch.Generator().manual_seed(zlib.crc32(merged_names[name].encode()))
        layer = Layer(
            weight,
            torch.stack([other.abs().max() for other in merged]).max().reshape(1),
            ranges.get(name, ranges.get(None)),
            torch.randperm(weight.shape[1], generator=generator),
        )
        tensors, dequantized[f"{name}.weight"] = checkpoint_format.quantize_layer(layer)
        del quantized[f"{name}.weight"]
        quantized |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}

    matrices = {name.removesuffix(".weight") for name in source if source[name].dim() == 2}
    ignored = sorted(
        {name for name in matrices - set(weights) if "embed" not in name} | {"lm_head"}
    )
    config = json.loads(Path(model_directory, "config.json").read_text())
    fields = {"dtype": "bfloat16", "quantization_config": checkpoint_format.create_config(ignored)}
    return (
        _save_checkpoint(Path(output_directory, "quantized"), quantized, config | fields),
        _save_checkpoint(Path(output_directory, "dequantized"), dequantized, config),
    )


@torch.no_grad()
def measure_column_ranges(model_directory):
    """Return each linear layer's least and largest input in each column, on random tokens."""
    model = AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.float32, use_kernels=False
    )
    ranges = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):

            def record_range(layer, inputs, name=name):
                ranges[name] = torch.stack(inputs[0].flatten(0, -2).aminmax(dim=0))

            layer.register_forward_pre_hook(record_range)
    generator = torch.Generator().manual_seed(0)
    model(torch.randint(model.config.vocab_size, (64, 16), generator=generator))
    return ranges


def _measure_input_ranges(model_directory):
    """Return the range of each linear layer's inputs, and at None their union."""
    columns = measure_column_ranges(model_directory).items()
    ranges = {name: (x.min().reshape(1), x.max().reshape(1)) for name, x in columns}
    minima, maxima = zip(*ranges.values(), strict=True)
    return ranges | {None: (min(minima), max(maxima))}


def _save_checkpoint(directory, tensors, config):
    """Write `tensors` and `config` into the new `directory`, and return its path."""
    directory.mkdir(parents=True)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)

"""Classify a quantisation config into the formats that the feature table has rows for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_plugin.features import modelslim

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.quantization import QuantSpec
    from vllm.model_executor.layers.quantization import QuantizationConfig

OTHER = "other_quantization"
FP8_BLOCK = [128, 128]
GPTQ_FORMAT_BY_BITS = {4: "gptq", 8: "w8a16"}
MODELOPT_FORMAT_BY_ALGORITHM = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "block_fp8",
    "W8A16_FP8": "w8a16",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
# An MoE model has one of these rows in place of its formats' rows. The default is "quantized_moe".
MOE_CODE_BY_FORMAT = {"fp8": "fp8_moe", "block_fp8": "fp8_moe", OTHER: OTHER}


def classify_quantization(config: VllmConfig) -> set[str]:
    """Return the `Feature.code` of each quantisation row that applies. Formats can be mixed."""
    if (quant := config.quant_config) is None:
        return set()
    formats = {OTHER} if quant.online_quantization_config else _find_formats(quant)
    if config.model_config.is_moe:
        return {MOE_CODE_BY_FORMAT.get(name, "quantized_moe") for name in formats}
    return formats


def uses_modelslim(config: VllmConfig) -> bool:
    """Return whether the model or its draft is a ModelSlim checkpoint."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return any(x and x.quantization == modelslim.METHOD for x in (config.model_config, draft))


def has_vllm_format(config: VllmConfig) -> bool:
    """Return whether the model is quantised in a format that vLLM itself loads."""
    return config.quant_config is not None and config.quant_config.get_name() != modelslim.METHOD


def has_cache_scheme(config: VllmConfig) -> bool:
    """Return whether a compressed-tensors checkpoint quantises the KV cache without an option."""
    scheme = getattr(config.quant_config, "kv_cache_scheme", None)
    return scheme is not None and config.cache_config.cache_dtype == "auto"


def _find_formats(quant: QuantizationConfig) -> set[str]:
    """Return the formats of the layers that `quant` quantises."""
    match quant.get_name():
        case "gpt_oss_mxfp4":  # Every device serves this format, which has only experts.
            return set()
        case modelslim.METHOD:  # It has a row of its own, for dense and MoE models.
            return set()
        case "mxfp4":
            return {"mxfp4"}
        case "auto_awq":
            return {"awq"}
        case "auto_gptq":
            overrides = {rule.get("bits", quant.weight_bits) for rule in quant.dynamic.values()}
            return {GPTQ_FORMAT_BY_BITS.get(n, OTHER) for n in overrides | {quant.weight_bits}}
        case "fp8" if quant.store_dtype in (None, "fp8"):
            return {_classify_fp8_block(quant.weight_block_size)}
        case "modelopt" | "modelopt_fp4":
            return {MODELOPT_FORMAT_BY_ALGORITHM.get(quant.quant_method, OTHER)}
        case "modelopt_mixed":
            algorithms = {layer.get("quant_algo", "") for layer in quant.quantized_layers.values()}
            return {MODELOPT_FORMAT_BY_ALGORITHM.get(name.upper(), OTHER) for name in algorithms}
        case "compressed-tensors" if not quant.transform_config:
            return {_classify_scheme(quant, scheme) for scheme in quant.target_scheme_map.values()}
        case "online" if quant.args.linear:
            specs = filter(None, (quant.args.linear, quant.args.moe))
            return {_classify_online_spec(spec) for spec in specs}
    return {OTHER}


def _classify_fp8_block(block_size: list[int] | None) -> str:
    """Return the format of FP8 inputs and weights whose weight scales have `block_size`."""
    if block_size is None:
        return "fp8"
    return "block_fp8" if list(block_size) == FP8_BLOCK else OTHER


def _classify_scheme(quant: QuantizationConfig, scheme: dict[str, Any]) -> str:
    """Return the format of one config group of a compressed-tensors checkpoint."""
    weights, inputs = scheme["weights"], scheme["input_activations"]
    if scheme.get("output_activations"):
        return OTHER
    if quant._is_nvfp4_format(weights):
        return "nvfp4"
    if quant._is_mxfp4(weights):
        return "mxfp4" if inputs is None or quant._is_mxfp4(inputs) else OTHER
    if quant._is_fp8_w8a8(weights, inputs):
        return _classify_fp8_block(weights.block_structure)
    is_packed = (scheme["format"] or quant.quant_format) == "pack-quantized"
    if inputs is None and weights.type == "float":
        return "w8a16" if quant._is_fp8_w8a16(weights, inputs) else OTHER
    if is_packed and quant._is_wNa16_group_channel(weights, inputs):
        return {4: "w4a16", 8: "w8a16"}.get(weights.num_bits, OTHER)
    is_int8 = not is_packed and all(
        operand and (operand.type, operand.num_bits) == ("int", 8) for operand in (weights, inputs)
    )
    if not (is_int8 and weights.symmetric):
        return OTHER
    return "int8" if inputs.symmetric else "asymmetric_int8"


def _classify_online_spec(spec: QuantSpec) -> str:
    """Return the format to which vLLM quantises one kind of layer while it loads."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    formats = {
        quant_utils.kFp8StaticTensorSym: "fp8",
        quant_utils.kFp8StaticChannelSym: "fp8",
        quant_utils.kFp8Static128BlockSym: "block_fp8",
    }
    return formats.get(spec.weight, OTHER) if spec.fields_set == {"weight"} else OTHER

"""vLLM's AWQ, GPTQ and compressed-tensors configs, without Marlin's limits and with more variants.

The variants are activation order, and GPTQ with zero points.
"""

import copy
import functools
from typing import Any, ClassVar, Self

from torch import nn
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.layers.linear import LinearBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsEmbeddingWNA16Int,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsScheme,
    CompressedTensorsWNA16,
)
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from vllm_plugin.devices.cpu.quantization.input_order import create_group_parameter
from vllm_plugin.devices.cpu.quantization.layers import CpuInt4LinearKernel, CpuInt8LinearKernel
from vllm_plugin.features.table import OTHER_MODEL
from vllm_plugin.patches.start_errors import UnsupportedError

# The values of `actorder` with which a checkpoint has `weight_g_idx`.
GROUP_ORDERS = "group", "dynamic", True
# GPTQ's first format stores each word of zero points minus this.
GPTQ_ZERO_OFFSET = 0x11111111


class CpuAwqMethod(AutoAWQMarlinLinearMethod):
    """vLLM's method for AWQ layers, whose constructor requires a GPU that runs Marlin."""

    def __init__(self, quant_config: AutoAWQConfig) -> None:
        self.quant_config = quant_config


class CpuAwqConfig(AutoAWQConfig):
    """AWQ on the CPU."""

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Return `CpuAwqMethod` for a quantised layer."""
        if not self.zero_point:
            raise UnsupportedError(
                f"The CPU does not serve AWQ with zero_point=False. {OTHER_MODEL}"
            )
        method = super().get_quant_method(layer, prefix)
        return CpuAwqMethod(self) if isinstance(method, AutoAWQLinearMethod) else method


class CpuGptqMethod(AutoGPTQLinearMethod):
    """vLLM's method for GPTQ layers, whose constructor requires a GPU that runs Marlin."""

    def __init__(self, quant_config: "CpuGptqConfig") -> None:
        self.quant_config, self.use_batch_invariant = quant_config, False

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Also create `g_idx`, if the checkpoint has an activation order."""
        super().create_weights(layer, *args, **kwargs)
        if self.quant_config.has_group_order:
            create_group_parameter(layer, self.kernel.config, "g_idx", ("scales", "qzeros"))

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Restore the zero points of the first format, and pack the weights."""
        if self.quant_config.full_config.get("checkpoint_format") != "gptq_v2":
            layer.qzeros.data += GPTQ_ZERO_OFFSET
        self.kernel.process_weights_after_loading(layer)


class CpuGptqConfig(AutoGPTQConfig):
    """GPTQ on the CPU.

    Attributes:
        has_group_order: The checkpoint's `desc_act`, which vLLM's config rejects.
    """

    TYPE_MAP: ClassVar = AutoGPTQConfig.TYPE_MAP | {(4, False): scalar_types.uint4}
    has_group_order = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Return the config for a checkpoint's `quantization_config`."""
        parsed = super().from_config(config | {"desc_act": False})
        parsed.has_group_order = cls.get_from_keys(config, ["desc_act"]) and parsed.group_size != -1
        return parsed

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        """Keep `g_idx` if there is an activation order."""
        return WeightsMapper() if self.has_group_order else super().get_checkpoint_weight_mapper()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Return `CpuGptqMethod` for a quantised layer."""
        return get_linear_quant_method(self, layer, prefix, CpuGptqMethod)


class GroupOrderScheme(CompressedTensorsWNA16):
    """compressed-tensors W4A16 with `actorder: group`."""

    def create_weights(self, layer: nn.Module, **kwargs: Any) -> None:
        """Also create `weight_g_idx`."""
        super().create_weights(layer, **kwargs)
        scale_names = "weight_scale", "weight_zero_point"
        create_group_parameter(layer, self.kernel.config, "weight_g_idx", scale_names)


class CpuCompressedTensorsConfig(CompressedTensorsConfig):
    """compressed-tensors on the CPU."""

    @classmethod
    def _quantization_scheme_map_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Keep `actorder: group`, which the library's validation rejects."""
        config, ordered_targets = copy.deepcopy(config), []
        for group in config.get("config_groups", {}).values():
            if (weights := group.get("weights") or {}).get("actorder") in GROUP_ORDERS:
                del weights["actorder"]
                ordered_targets += group["targets"]
        schemes = super()._quantization_scheme_map_from_config(config)
        for scheme in map(schemes.get, ordered_targets):
            scheme["weights"] = scheme["weights"].model_copy(update={"actorder": "group"})
        return schemes

    def _get_scheme_from_parts(self, weight_quant: Any, **kwargs: Any) -> CompressedTensorsScheme:
        scheme = super()._get_scheme_from_parts(weight_quant, **kwargs)
        if (weight_quant.actorder, weight_quant.strategy) != ("group", "group"):
            return scheme
        return GroupOrderScheme(
            scheme.strategy, scheme.num_bits, scheme.group_size, scheme.symmetric, scheme.layer_name
        )

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Raise UnsupportedError for a quantised embedding, whose kernel needs Triton."""
        method = super().get_quant_method(layer, prefix)
        if isinstance(method, CompressedTensorsEmbeddingWNA16Int):
            raise UnsupportedError(
                f"The CPU does not serve a quantised embedding, such as {prefix}. {OTHER_MODEL}"
            )
        return method


@functools.cache
def register_formats() -> None:
    """Make vLLM use these configs and the CPU's linear kernels, once per process."""
    register_linear_kernel(CpuInt4LinearKernel, PlatformEnum.OOT, "mp")
    register_linear_kernel(CpuInt8LinearKernel, PlatformEnum.OOT, "int8")
    for method in CpuAwqMethod, CpuGptqMethod:
        register_weight_loader_v2_supported_method(method)
    for config in CpuAwqConfig, CpuGptqConfig:
        register_quantization_config(config.get_name())(config)
    register_quantization_config("compressed-tensors")(CpuCompressedTensorsConfig)

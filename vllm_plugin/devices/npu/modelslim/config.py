"""vLLM's quantisation config for ModelSlim checkpoints."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.models.utils import WeightsMapper

from vllm_plugin.features.modelslim import DESCRIPTION_FILE, FLOAT, METHOD, get_tensor_types
from vllm_plugin.patches.start_errors import UnsupportedError

# For the models and drafts that merge these projections without a `packed_modules_mapping`.
MERGED_LAYERS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}


class ModelSlimConfig(QuantizationConfig):
    """Selects each layer's method by the type of its weight in the checkpoint's `description`."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.description = description
        # By the checkpoint's names, and also by vLLM's.
        self._tensor_types = {
            name: value
            for name, value in get_tensor_types(description).items()
            if name.endswith((".weight", ".bias"))
        }

    @classmethod
    def get_name(cls) -> str:
        """Return the value of `--quantization`."""
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        """Return every model dtype. The feature table rejects float32 on the NPU."""
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        """Return 0. The feature table rejects the format on a GPU, by name."""
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        """Return the name of the description's file."""
        return [DESCRIPTION_FILE]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSlimConfig":
        """Return the config of the description `config`."""
        return cls(config)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        """Add the model's names for the tensors. A nested or draft model may use the old ones."""
        self._tensor_types |= hf_to_vllm_mapper.apply_dict(self._tensor_types)

    def find_tensors(self, prefix: str, suffix: str) -> list[str]:
        """Return the listed tensors `suffix` of the layer `prefix`, or of those that it merges."""
        parent, _, name = prefix.replace(".mtp_block.", ".").rpartition(".")
        names = [name, *(MERGED_LAYERS | self.packed_modules_mapping).get(name, ())]
        tensors = (f"{parent}.{name}.{suffix}".lstrip(".") for name in names)
        return [tensor for tensor in tensors if tensor in self._tensor_types]

    def get_layer_type(self, prefix: str) -> str:
        """Return the type of the linear layer `prefix`."""
        return self._get_common_type(self.find_tensors(prefix, "weight"))

    def get_linear_format(self, prefix: str) -> str:
        """Return the layer's type, so that vLLM merges only layers of one type where it can."""
        return self.get_layer_type(prefix)

    def _get_common_type(self, weights: Iterable[str]) -> str:
        """Return the type of `weights`, which one matmul merges. Raise if they differ."""
        names = {self._tensor_types[name]: name for name in weights}
        if len(names) > 1:
            listing = " and ".join(f"{name} is {value!r}" for value, name in names.items())
            raise UnsupportedError(
                f"In {DESCRIPTION_FILE}, {listing}, but vLLM merges them, so they need one type."
            )
        return next(iter(names), FLOAT)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Return the method of `layer`, or None for vLLM's unquantised one."""
        from vllm_plugin.devices.npu.modelslim import experts, linear

        if isinstance(layer, LinearBase):
            if (layer_type := self.get_layer_type(prefix)) == FLOAT:
                return UnquantizedLinearMethod()
            return linear.ModelSlimLinearMethod(layer_type)
        if not isinstance(layer, RoutedExperts):
            return None
        gate_up, down = (
            [
                weight
                for expert in range(layer.global_num_experts)
                for name in names
                for weight in self.find_tensors(f"{prefix}.{expert}.{name}", "weight")
            ]
            for names in (
                [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name],
                [layer.ckpt_down_proj_name],
            )
        )
        types = self._get_common_type(gate_up), self._get_common_type(down)
        if FLOAT not in types:
            return experts.ModelSlimMoEMethod(layer.moe_config, *types)
        self._get_common_type(gate_up + down)
        return None


@functools.cache
def register_config() -> None:
    """Register `--quantization ascend` with vLLM, once per process."""
    register_quantization_config(METHOD)(ModelSlimConfig)

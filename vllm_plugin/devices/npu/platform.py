"""The NPU platform.

Only workers initialise the device, because a process that has done so cannot fork them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import torch
import torch_npu
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_plugin.devices.npu.install import VISIBLE_DEVICES
from vllm_plugin.devices.platform import TorchPlatform
from vllm_plugin.patches.compilation_settings import has_resolved_settings
from vllm_plugin.patches.spawn_method import force_spawn
from vllm_plugin.patches.start_errors import UnsupportedError

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from contextlib import AbstractContextManager

    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig


class SpliceNpuPlatform(TorchPlatform, Platform):
    """Ascend NPUs, through torch_npu."""

    _enum = PlatformEnum.OOT
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    ray_device_key = "NPU"
    device_control_env_var = VISIBLE_DEVICES
    ray_noset_device_env_vars: ClassVar = [f"RAY_EXPERIMENTAL_NOSET_{VISIBLE_DEVICES}"]
    splice_worker = "vllm_plugin.devices.npu.worker.NpuWorker"
    splice_attention = "vllm_plugin.devices.npu.attention.NpuAttentionBackend"
    splice_latent_attention = "vllm_plugin.devices.npu.latent_attention.NpuLatentBackend"
    splice_communicator = "vllm_plugin.devices.npu.communicator.HcclCommunicator"
    # The model dtypes that the attention operator accepts. The first is the default.
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16]

    @classmethod
    def check_fallback(cls, vllm_config: VllmConfig, reason: str) -> None:
        """Raise UnsupportedError if vLLM's own pipeline would compile with Inductor."""
        from vllm_plugin.config.resolution import is_compilation_enabled

        uses_inductor = vllm_config.compilation_config.backend == "inductor"
        if uses_inductor and is_compilation_enabled(vllm_config):
            raise UnsupportedError(
                "Inductor generates no code for the NPU, but vLLM's pipeline would use it: "
                f"{reason}. Leave that setting unset, or start with --enforce-eager."
            )

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        """Also translate vllm-ascend's settings, unless vLLM is rebuilding the config."""
        from vllm_plugin.devices.npu.migration import translate_settings

        if not has_resolved_settings(vllm_config):
            translate_settings(vllm_config)
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Also spawn the workers if this process has initialised the NPU."""
        super().check_and_update_config(vllm_config)
        # vLLM calls this again once the workers run and the KV cache is sized. No fork follows.
        if not vllm_config.cache_config.num_gpu_blocks and torch_npu.npu.is_initialized():
            force_spawn()

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Choose the KV block size, which for a hybrid model follows from the size of its state."""
        from vllm_plugin.devices.npu.cache_layout import set_hybrid_block_size

        if vllm_config.model_config.is_hybrid:
            set_hybrid_block_size(vllm_config)
        else:
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attention_backend_name(cls, layer: AttentionSelectorConfig) -> str:
        """Return a backend without a KV cache for an encoder-only `layer`."""
        if layer.attn_type == "encoder_only":
            return "vllm_plugin.devices.npu.encoder_attention.NpuEncoderBackend"
        return super().get_attention_backend_name(layer)

    @classmethod
    def describe_device(cls) -> dict[str, str]:
        """Also return the device count, and the versions of CANN and the driver."""
        facts = super().describe_device() | {"visible NPUs": str(torch_npu.npu.device_count())}
        for label, module in {"CANN": "CANN", "driver": "DRIVER"}.items():
            facts[label] = torch_npu.npu.utils.get_cann_version(module) or "unknown"
        return facts

    @classmethod
    def get_operator_checks(cls) -> Mapping[str, Callable[[torch.dtype, torch.device], object]]:
        """Return the checks of attention, MoE and the other operators that layers call."""
        from vllm_plugin.devices.npu.operator_checks import CHECKS

        return CHECKS

    @classmethod
    def suspend_launch_queue(cls) -> AbstractContextManager[None]:
        """Return a context that bypasses torch_npu's task queue."""
        from vllm_plugin.devices.npu.task_queue import suspend_task_queue

        return suspend_task_queue()

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        """Return the device's model, such as Ascend910B4."""
        return torch_npu.npu.get_device_name(device_id)

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        """Return the bytes that tensors occupy on `device`."""
        return torch_npu.npu.memory_allocated(device)

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Make `device` this thread's current device."""
        torch_npu.npu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Seed the generator of every NPU."""
        torch_npu.npu.manual_seed_all(seed)

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        """Return whether the current stream is capturing a graph."""
        return torch_npu.npu.is_current_stream_capturing()

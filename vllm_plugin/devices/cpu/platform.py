"""The CPU platform. It is out-of-tree, so that it runs on vLLM's default CUDA wheel."""

from __future__ import annotations

import platform
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_plugin.devices.platform import TorchPlatform

if TYPE_CHECKING:
    from collections.abc import Callable

    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults


class SpliceCpuPlatform(TorchPlatform, Platform):
    """The CPU, with the plugin's C++ kernels and recorded graphs."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    # vLLM asks Ray for an accelerator for each rank, which Ray can count without hardware.
    ray_device_key = "GPU"
    splice_worker = "vllm_plugin.devices.cpu.worker.CpuWorker"
    splice_attention = "vllm_plugin.devices.cpu.attention.PagedAttentionBackend"
    splice_latent_attention = "vllm_plugin.devices.cpu.latent_attention.CpuLatentBackend"
    splice_communicator = "vllm_plugin.devices.cpu.communicator.GlooCommunicator"
    # A replay saves about as much time as the computation of a few tokens takes.
    max_padding_tokens = 7

    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        """Return small sizes: replay saves only Python time, and padding costs computation."""
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        return CUDAGraphCaptureDefaults(8, max_prefill_tokens=4, max_decode_requests=8)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """Register the CPU's formats. vLLM calls this only for a quantised model's config."""
        from vllm_plugin.devices.cpu.quantization.formats import register_formats

        register_formats()

    @classmethod
    def make_kernel_capturable(cls, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Return `kernel` as one recorded call: on the CPU it reads values, to skip rows."""
        from vllm_plugin.devices.cpu.graphs import record_as_one_call

        return record_as_one_call(kernel)

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        """Return an Inductor pass manager that looks up no CUDA ops."""
        return "vllm_plugin.devices.cpu.inductor_passes.CpuPassManager"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        """Return the processor architecture."""
        return platform.machine()

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """Return the host's memory in bytes."""
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        """Return this process's resident set size in bytes."""
        return psutil.Process().memory_info().rss

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Do nothing. The output thread of each rank calls this."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Seed torch's default generator."""
        torch.manual_seed(seed)

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        """Return a placeholder: CPU graphs have no memory pool."""
        return (0, 0)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        """Return False: there are no host-to-device copies."""
        return False

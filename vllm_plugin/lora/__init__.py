"""LoRA on the plugin's ops. vLLM's classes still load, cache and shard the adapters."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin.config import BACKEND


def runs_on_plugin_ops(config: VllmConfig) -> bool:
    """Return whether `config` enables LoRA, unless CUDA falls back to vLLM's pipeline."""
    keeps_vllm_kernels = current_platform.is_cuda() and config.compilation_config.backend != BACKEND
    return config.lora_config is not None and not keeps_vllm_kernels

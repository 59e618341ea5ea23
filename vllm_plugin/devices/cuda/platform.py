"""The CUDA platform."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from vllm.platforms.cuda import CudaPlatform, _get_backend_priorities

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.platform import SplicePlatform
from vllm_plugin.features import find_cuda_fallback, reject_unsupported
from vllm_plugin.patches import after_import, compilation_settings, compiled_models

if TYPE_CHECKING:
    from argparse import ArgumentParser

    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

ATTENTION_SUBCLASSES = {
    "vllm.v1.attention.backends.triton_flash_attn.TritonFlashAttentionBackend": (
        "vllm_plugin.devices.cuda.image_attention.ImageAttentionBackend"
    ),
}


class SpliceCudaPlatform(SplicePlatform, CudaPlatform):
    """vLLM's CUDA platform, with the plugin's pipeline and worker."""

    splice_worker = "vllm_plugin.devices.cuda.worker.CudaWorker"
    has_kernel_timer = True

    def __init__(self) -> None:
        """Also keep a model out of breakable graphs if the plugin can compile it."""
        super().__init__()
        apply_patch = partial(compiled_models.apply_patch, self.prefers_compilation)
        after_import.register_patch(compiled_models.TARGET_MODULE, apply_patch)

    @classmethod
    def prefers_compilation(cls, vllm_config: VllmConfig) -> bool:
        """Return whether the plugin's pipeline serves a model that vLLM would leave uncompiled."""
        from vllm_plugin.config.resolution import get_fallback_reason

        if compilation_settings.has_resolved_settings(vllm_config):  # vLLM has rebuilt the config.
            return not get_resolved_settings(vllm_config).fallback_reason
        if not compiled_models.has_compiled_class(vllm_config.model_config):
            return False
        return not get_fallback_reason(vllm_config, cls.get_fallback_reason(vllm_config))

    @classmethod
    def get_fallback_reason(cls, vllm_config: VllmConfig) -> str | None:
        """Return why the worker class, the GPU or a feature needs vLLM's own pipeline, or None."""
        if vllm_config.parallel_config.worker_cls not in ("auto", cls.splice_worker):
            return "a custom worker_cls is set"
        if not cls.has_device_capability(80):
            return "the GPU is older than Ampere"
        feature = find_cuda_fallback(vllm_config)
        return f"the engine uses {feature.name}" if feature else None

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        """Also raise UnsupportedError for a feature that neither pipeline serves on a GPU."""
        reject_unsupported(vllm_config, "cuda")
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        """Also make vLLM inspect model classes in a fork of this process."""
        from vllm_plugin.patches import model_inspection

        super().pre_register_and_update(parser)
        model_inspection.inspect_in_fork()

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        """Return the backend that vLLM selects, or the plugin's subclass of it."""
        path = cls._select_attention_backend(selected_backend, attn_selector_config, num_heads)
        return ATTENTION_SUBCLASSES.get(path, path)

    @classmethod
    def _select_attention_backend(
        cls,
        selected_backend: AttentionBackendEnum | None,
        layer: AttentionSelectorConfig,
        num_heads: int | None,
    ) -> str:
        """Return vLLM's choice, without importing the other backends if its first is valid.

        vLLM imports every candidate, and FlashInfer alone takes seconds.
        """
        if selected_backend is None:
            first, *_ = _get_backend_priorities(
                use_mla=layer.use_mla,
                device_capability=cls.get_device_capability(),
                num_heads=num_heads,
                kv_cache_dtype=layer.kv_cache_dtype,
                use_non_causal=layer.use_non_causal,
                head_size=layer.head_size,
                use_mm_prefix=layer.use_mm_prefix,
            )
            with suppress(ValueError):
                return super().get_attn_backend_cls(first, layer, num_heads)
        return super().get_attn_backend_cls(selected_backend, layer, num_heads)

"""The mixins that all of the plugin's platforms share.

At module level, a platform module must import nothing that asks vLLM for the current platform: vLLM
would then import it half-initialised, and the selected platform would depend on import order.
"""

from __future__ import annotations

import math
import pkgutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm_plugin.config import BACKEND, get_resolved_settings
from vllm_plugin.devices import support
from vllm_plugin.devices.detect import log_platform_choice
from vllm_plugin.devices.kv_connectors import check_kv_connectors
from vllm_plugin.devices.modelslim import detect_checkpoint
from vllm_plugin.features.checkpoint_fields import check_quantization_fields
from vllm_plugin.patches import (
    after_import,
    compilation_settings,
    log_filters,
    modelslim,
    quantization_fields,
    request_limits,
    start_errors,
)
from vllm_plugin.steps import RECURRENT_SCHEDULER_CLASS_NAME, SCHEDULER_CLASS_NAME

if TYPE_CHECKING:
    from argparse import ArgumentParser
    from collections.abc import Callable, Mapping

    import torch
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


def _patch_lora_requests() -> None:
    from vllm_plugin.patches import lora_requests  # It imports vLLM's engine.

    lora_requests.apply_patch()


class SplicePlatform:
    """Adds the plugin's pipeline and worker to the vLLM platform class that follows it in the MRO.

    Attributes:
        splice_worker: The qualified name of the device's worker class.
        has_kernel_timer: Whether its kernels are timed against a vendor's, and so can be tuned.
        max_padding_tokens: A batch runs without a graph if its smallest graph would pad it by more.
    """

    splice_worker: str
    has_kernel_timer = False
    max_padding_tokens: float = math.inf

    def __init__(self) -> None:
        """Apply the process-wide patches. vLLM creates the platform before it reads any setting."""
        super().__init__()
        for patch in compilation_settings, request_limits:
            after_import.register_patch(patch.TARGET_MODULE, patch.apply_patch)
        after_import.register_patch("vllm.v1.engine.core", _patch_lora_requests)
        check_fields = partial(quantization_fields.apply_patch, check_quantization_fields)
        after_import.register_patch(quantization_fields.TARGET_MODULE, check_fields)
        detect_modelslim = partial(modelslim.apply_patch, detect_checkpoint)
        after_import.register_patch(modelslim.TARGET_MODULE, detect_modelslim)
        log_filters.apply_patch(SCHEDULER_CLASS_NAME, RECURRENT_SCHEDULER_CLASS_NAME)
        start_errors.install_log_filters()

    @classmethod
    def log_warnings(cls) -> None:
        """Log which platform was selected. vLLM calls this once it has configured logging."""
        log_platform_choice()
        super().log_warnings()  # type: ignore[misc]

    @classmethod
    def get_compile_backend(cls) -> str:
        """Return the default of `compilation_config.backend`."""
        return BACKEND

    @classmethod
    def describe_device(cls) -> dict[str, str]:
        """Return the facts about the device that `vllm-splice doctor` prints."""
        return {"device": cls.get_device_name()}  # type: ignore[attr-defined]

    @classmethod
    def get_operator_checks(cls) -> Mapping[str, Callable[[torch.dtype, torch.device], object]]:
        """Return, for `doctor --full`, the checks of operators that no kernel's samples reach."""
        return {}

    @classmethod
    def suspend_launch_queue(cls) -> AbstractContextManager[None]:
        """Return a context in which a launch that fails raises at its own call."""
        return nullcontext()

    @classmethod
    def get_fallback_reason(cls, vllm_config: VllmConfig) -> str | None:
        """Return why this device needs vLLM's own pipeline for `vllm_config`, or None."""
        return None

    @classmethod
    def check_fallback(cls, vllm_config: VllmConfig, reason: str) -> None:
        """Raise UnsupportedError if vLLM's own pipeline, selected for `reason`, cannot run here."""

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        """Apply the patches whose targets can be imported only once a platform exists."""
        from vllm_plugin.patches import engine_metrics, report_route, start_interrupt

        compilation_settings.check_breakable_cudagraph()
        engine_metrics.apply_patch()
        report_route.apply_patch()
        start_interrupt.apply_patch()
        if parser is not None:  # vLLM's command line. A Python program keeps its tracebacks.
            start_errors.install_excepthook()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        """Resolve the plugin's settings. vLLM calls this before it fills in its own defaults."""
        from vllm_plugin.config import parsing, resolution

        if compilation_settings.has_resolved_settings(vllm_config):
            # In a rebuilt config, vLLM's defaults would be mistaken for the user's values.
            user_settings = parsing.parse_user_settings(vllm_config)
            settings = replace(get_resolved_settings(vllm_config), **vars(user_settings))
        else:
            passes = vllm_config.compilation_config.pass_config
            flags = compilation_settings.get_overwritten_flags(passes)
            reason = cls.get_fallback_reason(vllm_config)
            settings = resolution.resolve_settings(vllm_config, reason, flags)
            if settings.fallback_reason:
                cls.check_fallback(vllm_config, settings.fallback_reason)
        compilation_settings.attach_resolved_settings(vllm_config, settings)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Select the worker and the scheduler, once vLLM has filled in its defaults."""
        from vllm_plugin.config import resolution, sizes
        from vllm_plugin.steps.eligibility import choose_scheduler

        sizes.warn_of_padded_sizes(vllm_config, cls.max_padding_tokens)
        resolution.add_attention_to_splitting_ops(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = cls.splice_worker
        super().check_and_update_config(vllm_config)  # type: ignore[misc]
        if vllm_config.parallel_config.worker_cls == cls.splice_worker:
            choose_scheduler(vllm_config)


class TorchPlatform(SplicePlatform):
    """The mixin for a device that has neither Triton nor vLLM's compiled ops.

    Attributes:
        splice_attention: The qualified name of the device's `TorchAttentionBackend`.
        splice_latent_attention: That of its backend for MLA layers.
        splice_communicator: The qualified name of the device's communicator class.
    """

    device_name: str
    splice_attention: str
    splice_latent_attention: str
    splice_communicator: str
    # For vLLM's own torch.compile calls outside the model's graph, such as the activation of shared
    # experts. Inductor would write to torch's shared cache, and generates no code for the NPU.
    simple_compile_backend = "eager"

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        """Also make vLLM inspect model classes in this process, and keep the capture defaults."""
        from vllm_plugin.patches import model_capture_sizes, model_inspection

        super().pre_register_and_update(parser)
        model_capture_sizes.apply_patch()
        model_inspection.inspect_in_process()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        """Also disable the passes and graphs that need CUDA, and reject such KV connectors."""
        check_kv_connectors(vllm_config, cls.device_name)
        support.reject_cuda_passes(vllm_config, cls.device_name)
        super().apply_config_platform_defaults(vllm_config)
        support.disable_cuda_passes(vllm_config)  # Only now: a user's False disables a rule.
        support.restrict_graphs(vllm_config, cls.device_name)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Also raise UnsupportedError for rejected features, and dequantise MXFP4 experts."""
        super().check_and_update_config(vllm_config)
        support.adapt_attention_settings(vllm_config)
        support.check_config_support(vllm_config, cls.device_name)
        if vllm_config.quant_config and vllm_config.quant_config.get_name() == "gpt_oss_mxfp4":
            from vllm_plugin.devices.mxfp4 import DequantizingMxfp4Config

            vllm_config.quant_config = DequantizingMxfp4Config()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Replace the model runner's Triton kernels with PyTorch implementations."""
        from vllm_plugin.patches import non_cuda_devices
        from vllm_plugin.worker import torch_kernels

        non_cuda_devices.disable_triton()
        torch_kernels.register_overrides(cls.make_kernel_capturable)

    @classmethod
    def make_kernel_capturable(cls, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Return one of the runner's torch kernels in a form that the device's graphs can hold."""
        return kernel

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: vLLM's compiled ops are for GPUs."""

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        """Return the qualified name of the device's communicator class."""
        return cls.splice_communicator

    @classmethod
    def get_attention_backend_name(cls, layer: AttentionSelectorConfig) -> str:
        """Return the qualified name of the `TorchAttentionBackend` for `layer`."""
        return cls.splice_latent_attention if layer.use_mla else cls.splice_attention

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        """Return the device's attention backend. Raise UnsupportedError if it rejects the layer."""
        name = cls.get_attention_backend_name(attn_selector_config)
        return pkgutil.resolve_name(name).select_backend(selected_backend, attn_selector_config)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: object) -> type:
        """Return a placeholder: the device's MLA backend computes prefills too."""
        from vllm_plugin.devices.latent_attention import UnusedPrefillBackend

        return UnusedPrefillBackend

    @classmethod
    def get_punica_wrapper(cls) -> str:
        """Return a class for vLLM's LoRA manager to construct. No layer calls it."""
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        """Return True, so that a collective is one op in the traced graph."""
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Return True, so that attention is one op in the traced graph."""
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        """Return True: the device captures and replays graphs."""
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        """Return True: sliding-window and full-attention layers may be in different KV groups."""
        return True

    @classmethod
    def supports_eplb(cls) -> bool:
        """Return True, so that the feature table rejects it: vLLM's error names no flag."""
        return True

"""Reject what the devices without Triton do not support, before any weights load."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_plugin import features
from vllm_plugin.config import BACKEND, CAPTURE_SIZE_LISTS
from vllm_plugin.features import modelslim
from vllm_plugin.features.predicates import has_backend_for_head_sizes
from vllm_plugin.features.table import OTHER_MODEL
from vllm_plugin.patches.compilation_settings import get_overwritten_flags
from vllm_plugin.patches.start_errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CUDA_ONLY_PASSES = (
    "fuse_norm_quant",
    "fuse_act_quant",
    "fuse_attn_quant",
    "fuse_allreduce_rms",
    "fuse_rope_kvcache_cat_mla",
)
GRAPH_SETTINGS = (
    "cudagraph_mode",
    *CAPTURE_SIZE_LISTS,
    "max_cudagraph_capture_size",
    "max_prefill_cudagraph_capture_tokens",
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
    "use_inductor_graph_partition",
)


def reject_layer_variants(variants: Mapping[str, object], message_prefix: str) -> None:
    """Raise one UnsupportedError that names each of a layer's `variants` whose value is true."""
    if used := [name for name, is_used in variants.items() if is_used]:
        raise UnsupportedError(f"{message_prefix} {', '.join(used)}. {OTHER_MODEL}")


def check_config_support(config: VllmConfig, device_name: str) -> None:
    """Raise UnsupportedError if the feature table or the attention backend rejects `config`."""
    features.reject_unsupported(config, device_name)
    if config.quant_config and config.quant_config.get_name() == modelslim.METHOD:
        modelslim.check_description(config.quant_config.description, config.model_config.model)
    if config.model_config:
        from vllm_plugin.devices.attention import check_attention_config

        check_attention_config(config, config.model_config)
        if speculative := config.speculative_config:
            check_attention_config(config, speculative.draft_model_config)


def adapt_attention_settings(config: VllmConfig) -> None:
    """Undo vLLM's choice of a CUDA backend for the model, and keep bidirectional images whole."""
    if not config.model_config:
        return
    if has_backend_for_head_sizes(config):
        config.attention_config.backend = config.attention_config.flash_attn_version = None
    if config.model_config.is_mm_prefix_lm:
        config.scheduler_config.disable_chunked_mm_input = True


def reject_cuda_passes(config: VllmConfig, device_name: str) -> None:
    """Raise UnsupportedError if the user enabled a pass that needs CUDA kernels."""
    passes = config.compilation_config.pass_config
    for name in CUDA_ONLY_PASSES:
        if name in get_overwritten_flags(passes) or getattr(passes, name):
            raise UnsupportedError(
                f"pass_config.{name} needs vLLM's CUDA kernels, which the {device_name.upper()} "
                "lacks. Leave it unset."
            )


def disable_cuda_passes(config: VllmConfig) -> None:
    """Disable the passes that need CUDA kernels, some of which vLLM enables by default."""
    for name in CUDA_ONLY_PASSES:
        setattr(config.compilation_config.pass_config, name, False)


def restrict_graphs(config: VllmConfig, device_name: str) -> None:
    """In vLLM's pipeline, disable graphs by default, and reject them for a compiled model."""
    from vllm.config import CUDAGraphMode

    from vllm_plugin.config.resolution import is_compilation_enabled

    compilation = config.compilation_config
    if compilation.backend == BACKEND:
        return
    given = [name for name in GRAPH_SETTINGS if getattr(compilation, name)]
    if not given:
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    elif is_compilation_enabled(config):
        raise UnsupportedError(
            f"{given[0]} cannot be honoured on the {device_name.upper()} with backend "
            f"{compilation.backend!r}: only the plugin's own pipeline can be captured there. "
            "Leave one of the two unset."
        )

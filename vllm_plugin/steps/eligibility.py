"""Decide from an engine's config which graphs it can capture, and which scheduler it gets."""

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_plugin import features, lora
from vllm_plugin.config import BACKEND, get_resolved_settings
from vllm_plugin.features.predicates import has_recurrent_state
from vllm_plugin.steps import (
    RECURRENT_SCHEDULER_CLASS_NAME,
    SCHEDULER_CLASS_NAME,
    SPECULATIVE_SCHEDULER_CLASS_NAME,
)


def get_full_step_fallback_reason(config: VllmConfig) -> str | None:
    """Return the report's key for the first feature that excludes full-step graphs, or None."""
    used = features.find_used(config, lambda support: not support.full_step)
    has_vllm_lora = config.lora_config and not lora.runs_on_plugin_ops(config)
    return next((feature.report_key for feature in used), "LoRA" if has_vllm_lora else None)


def can_capture_mixed_batches(config: VllmConfig) -> bool:
    """Return whether one full graph per size may replace vLLM's default piecewise graphs."""
    compilation = config.compilation_config
    return (
        compilation.backend == BACKEND
        and get_resolved_settings(config).has_default_graph_mode
        and compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        and not features.find_used(config, lambda support: not support.mixed_batch)
    )


def choose_scheduler(config: VllmConfig) -> None:
    """Select the multi-step scheduler if the user chose none and full-step graphs are possible."""
    scheduler, observability = config.scheduler_config, config.observability_config
    # These report each scheduler output as one forward pass.
    needs_single_steps = (
        observability.enable_logging_iteration_details
        or observability.enable_mfu_metrics
        or config.profiler_config.profiler
    )
    if (
        scheduler.scheduler_cls is None
        and scheduler.async_scheduling
        and get_resolved_settings(config).whole_steps
        and config.model_config is not None
        and config.compilation_config.cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        and not (needs_single_steps or get_full_step_fallback_reason(config))
    ):
        if config.speculative_config:
            scheduler.scheduler_cls = SPECULATIVE_SCHEDULER_CLASS_NAME
        elif has_recurrent_state(config.model_config):
            scheduler.scheduler_cls = RECURRENT_SCHEDULER_CLASS_NAME
        else:
            scheduler.scheduler_cls = SCHEDULER_CLASS_NAME

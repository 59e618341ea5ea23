"""Let a full-step graph advance the metadata of vLLM's MLA backends.

Of those, only Triton's has vLLM's hook for it. A backend without an adapter here, such as FlashMLA,
which plans its tiles once per metadata object, keeps fallback steps.
"""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.steps.eligibility import get_full_step_fallback_reason
from vllm_plugin.steps.recurrent_state import list_attention_groups


def _keep_views(builder: Any, metadata: Any) -> None:
    """Do nothing: the decode metadata only has views of buffers that a step updates in place."""


def _update_schedule(builder: Any, metadata: Any) -> None:
    """Recompute FlashAttention 3's schedule from the current lengths, into its static buffer."""
    decode = metadata.decode
    if decode.scheduler_metadata is None:
        return
    schedule = builder._schedule_decode(
        num_reqs=len(decode.seq_lens),
        cu_query_lens=decode.query_start_loc,
        max_query_len=decode.max_query_len,
        seqlens=decode.seq_lens,
        max_seq_len=decode.max_seq_len,
        causal=True,
        max_num_splits=decode.max_num_splits,
    )
    decode.scheduler_metadata.copy_(schedule)
    # The kernel would act on entries that a larger batch has left.
    builder.scheduler_metadata[len(schedule) :].zero_()


# By class name, because importing a backend takes seconds. A subclass may add metadata.
_UPDATE_FUNCTIONS = {
    "CutlassMLAMetadataBuilder": _keep_views,
    "FlashAttnMLAMetadataBuilder": _update_schedule,
    "FlashInferMLAMetadataBuilder": _keep_views,
}


def _create_adapter(builder_class: type) -> type:
    members = {
        "supports_draft_decode_metadata_update": True,
        "update_draft_decode_metadata": _UPDATE_FUNCTIONS[builder_class.__name__],
    }
    return type(f"FullStep{builder_class.__name__}", (builder_class,), members)


def adapt_latent_builders(runner: GPUModelRunner) -> None:
    """Add the hook of a full step to each metadata builder of `runner` that has an adapter."""
    if get_full_step_fallback_reason(runner.vllm_config):  # A draft model would use the hook too.
        return
    for group in list_attention_groups(runner):
        for builder in group.metadata_builders:
            if type(builder).__name__ in _UPDATE_FUNCTIONS:
                replace_class(builder, _create_adapter(type(builder)))

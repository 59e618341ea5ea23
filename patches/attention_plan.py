"""Make FlashAttention 3 plan a replay for the context length that its graph was captured with.

Why: the layout of its scheduler metadata depends on whether the longest context exceeds the sliding
window. vLLM captures with `max_model_len` and plans each replay with the batch's own longest
context, so the captured kernel misreads the plan of a batch that fits in the window.
Delete when: vLLM builds a replay's attention metadata with the bounds of the capture.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

NO_WINDOW = -1, -1


def plan_with_max_model_len() -> AbstractContextManager[object]:
    """Return a context in which batches that fit in a graph have `max_seq_len=max_model_len`."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    build_metadata = FlashAttentionMetadataBuilder.build

    def build(
        builder: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        if (
            builder.aot_schedule
            and builder.aot_sliding_window != NO_WINDOW
            and builder.use_full_cuda_graph
            and batch.num_actual_tokens <= builder.max_cudagraph_size
        ):
            batch = replace(batch, max_seq_len=builder.model_config.max_model_len)
        return build_metadata(builder, common_prefix_len, batch, fast_build)

    return patch.object(FlashAttentionMetadataBuilder, "build", build)

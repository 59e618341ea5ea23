"""Decode graphs for models with bidirectional attention among image tokens, on Hopper GPUs.

vLLM serves a batch that prefills an image with its Triton attention, and any other with
FlashAttention. Its composite of the two cannot update metadata inside a graph, and allows Gemma 3
no full graphs at all.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.composite import MMPrefixAttentionRouting
from vllm.v1.attention.backends.triton_flash_attn import TritonFlashAttentionBackend
from vllm.v1.kv_cache_interface import KVCacheSpec

CAUSAL_VARIANT = MMPrefixAttentionRouting.capture_variant


class SingleTokenRouting(MMPrefixAttentionRouting):
    """Routes every batch with one token for each request to FlashAttention.

    Such a query has no later key to unmask. vLLM also allows for an earlier key of the image behind
    the sliding window, but it passes no image that is longer than a window which may be exceeded.
    """

    def select(self, metadata: CommonAttentionMetadata) -> int:
        """Return the index of the backend that serves the batch."""
        return CAUSAL_VARIANT if metadata.max_query_len == 1 else super().select(metadata)


class ImageMetadataBuilder(TritonFlashAttentionBackend.get_builder_cls()):  # type: ignore[misc]
    """vLLM's composite builder, with `SingleTokenRouting` and FlashAttention's in-graph update."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.routing = SingleTokenRouting(self.layer_names, self.vllm_config)
        # A draft model would update metadata that was built for Triton's kernel.
        self.supports_draft_decode_metadata_update = (
            self.causal_builder.supports_draft_decode_metadata_update
            and not self.vllm_config.speculative_config
        )

    @classmethod
    def get_cudagraph_support(cls, config: VllmConfig, spec: KVCacheSpec) -> AttentionCGSupport:
        """Return the support for decode batches, which both backends have."""
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Update the `metadata` of a decode batch for the next step."""
        self.causal_builder.update_draft_decode_metadata(metadata)


class ImageAttentionBackend(TritonFlashAttentionBackend):
    """vLLM's TRITON_FLASH_ATTN backend, with `ImageMetadataBuilder`."""

    @staticmethod
    def get_builder_cls() -> type[ImageMetadataBuilder]:
        """Return `ImageMetadataBuilder`."""
        return ImageMetadataBuilder

"""vLLM's attention backend interface for the CPU's paged attention kernel."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, CommonAttentionMetadata

from vllm_plugin.devices.attention import (
    MetadataBuilder,
    TorchAttention,
    TorchAttentionBackend,
    list_image_spans,
)
from vllm_plugin.devices.cpu.graphs import record_as_one_call
from vllm_plugin.ops.fused import KV_WRITE, PAGED_ATTENTION


@dataclass
class PagedMetadata:
    """Views of persistent buffers, from which a replay reads each step's values.

    Attributes:
        key_ends: As in `paged_attention`, for a model with bidirectional image tokens.
    """

    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    causal: bool | Tensor = True
    key_ends: Tensor | None = None


class PagedMetadataBuilder(MetadataBuilder[PagedMetadata]):
    """Builds `PagedMetadata`. Its buffers are persistent, so graphs can capture any batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._key_ends = None
        if self.vllm_config.model_config.is_mm_prefix_lm:
            scheduler = self.vllm_config.scheduler_config
            # A draft model adds a token to each request of a padded dummy batch.
            max_tokens = scheduler.max_num_batched_tokens + scheduler.max_num_seqs
            self._key_ends = torch.zeros(max_tokens, dtype=torch.int32)

    def build_metadata(self, batch: CommonAttentionMetadata) -> PagedMetadata:
        """Return views of the tensors of `batch`, and of the ends of its image spans."""
        if (key_ends := self._key_ends) is not None:
            key_ends.zero_()
            for span in list_image_spans(batch):
                key_ends[span.tokens] = span.key_end
        return PagedMetadata(
            batch.block_table_tensor, batch.query_start_loc, batch.seq_lens, batch.causal, key_ends
        )


class PagedAttention(TorchAttention[PagedMetadata]):
    """Paged attention with the C++ kernel for decoders, and torch's SDPA for encoders."""

    def get_unsupported_features(self) -> dict[str, object]:
        """Return each attention feature that the CPU lacks, mapped to whether it is used."""
        is_encoder = self.attn_type == AttentionType.ENCODER_ONLY
        return {"a soft cap in an encoder": is_encoder and self.soft_cap}

    def do_kv_cache_update(
        self, layer: Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Write `key` and `value` to `kv_cache` at `slot_mapping`. An encoder has no cache."""
        if self.attn_type != AttentionType.ENCODER_ONLY:
            key, value = _make_heads_contiguous(key), _make_heads_contiguous(value)
            KV_WRITE.target(key, value, kv_cache, slot_mapping)

    def forward_encoder(
        self, query: Tensor, key: Tensor, value: Tensor, metadata: PagedMetadata, output: Tensor
    ) -> None:
        """Run encoder attention as one recorded call, since it reads lengths on the host."""
        record_as_one_call(self._run_sdpa)(query, key, value, metadata.query_start_loc, output)

    def _run_sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, starts: Tensor, output: Tensor
    ) -> None:
        """Write each request's bidirectional attention to `output`, with a two-sided window."""
        output.zero_()
        for start, end in pairwise(starts.tolist()):
            mask = None
            if self.window:
                mask = torch.ones(end - start, end - start, dtype=torch.bool)
                mask.triu_(1 - self.window).tril_(self.window - 1)
            q, k, v = (x[None, start:end].transpose(1, 2) for x in (query, key, value))
            result = scaled_dot_product_attention(q, k, v, mask, scale=self.scale, enable_gqa=True)
            output[start:end] = result[0].transpose(0, 1)

    def forward_decoder(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: PagedMetadata,
        output: Tensor,
        uses_image_spans: bool = False,
    ) -> None:
        """Write attention of `query` over the paged `kv_cache` to `output`."""
        self.require_causal(metadata.causal)
        key_ends = metadata.key_ends if uses_image_spans else None
        PAGED_ATTENTION.target(
            _make_heads_contiguous(query),
            kv_cache,
            metadata.block_table,
            metadata.query_start_loc,
            metadata.seq_lens,
            self.scale,
            self.window,
            self.soft_cap,
            output,
            None if self.sinks is None else self.sinks.to(query.dtype),
            None if key_ends is None else key_ends[: len(query)],
        )


def _make_heads_contiguous(x: Tensor) -> Tensor:
    """Return `x`, or a copy, in which each token's `[heads, head_size]` are contiguous."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


class PagedAttentionBackend(TorchAttentionBackend):
    """The CPU's attention backend."""

    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    impl_class = PagedAttention
    builder_class = PagedMetadataBuilder
    head_sizes = range(1, 513)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        """Return whether `attn_type` is decoder or encoder-only attention."""
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

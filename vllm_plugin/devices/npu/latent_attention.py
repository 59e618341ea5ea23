"""The NPU's MLA backend, on the latent mode of `npu_fused_infer_attention_score`.

That mode attends to the cache without expanding it. It is documented only for DeepSeek's sizes,
for 32, 64 or 128 heads, and for at most 16 query tokens in a row of the batch.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_plugin.devices.latent_attention import (
    LatentMetadata,
    TorchLatentAttention,
    TorchLatentBackend,
)
from vllm_plugin.devices.npu import attention, kernels
from vllm_plugin.devices.npu.attention import NpuAttention, NpuMetadata
from vllm_plugin.features.predicates import NPU_MLA_QUERY_TOKENS as MAX_QUERY_TOKENS
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.latent_attention import LatentCache, LatentInputs

LATENT_DIM, ROTARY_DIM = 512, 64
MIN_HEADS, MAX_HEADS = 32, 128


def write_entries(
    latent: Tensor, key: Tensor, latents: Tensor, keys: Tensor, slots: Tensor
) -> None:
    """Store `latent` and `key`, each `[tokens, 1, width]`, in contiguous caches at `slots`."""
    entries = (x[: len(slots)].contiguous() for x in (latent, key))
    caches = latents.unsqueeze(2), keys.unsqueeze(2)
    torch_npu.npu_scatter_pa_kv_cache(*entries, *caches, slots, cache_mode="Norm")


def latent_rope_kv_write(
    inputs: LatentInputs, eps: float, cache: LatentCache
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `fused.LATENT_ROPE_KV_WRITE`."""
    rotary_dim = inputs.key.shape[1]
    plain, part = inputs.query.split([inputs.query.shape[2] - rotary_dim, rotary_dim], dim=-1)
    rotated, key = torch_npu.npu_mrope(
        inputs.positions,
        part.contiguous().flatten(1),
        inputs.key.contiguous(),
        inputs.cos_sin,
        rotary_dim,
        mrope_section=[0, 0, 0],
        rotary_mode="interleave",
    )
    latent = kernels.rms_norm(inputs.latent, inputs.norm_weight, eps)
    if cache.slot_mapping is not None:
        write_entries(latent.unsqueeze(1), key.unsqueeze(1), *cache)  # type: ignore[arg-type]
    return torch.cat((plain, rotated.view(part.shape)), dim=-1), latent, key


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    return {fused.LATENT_ROPE_KV_WRITE: Kernel(latent_rope_kv_write)}


def split_queries(metadata: NpuMetadata) -> NpuMetadata:
    """Return the metadata of the same batch, in rows of at most `MAX_QUERY_TOKENS` queries."""
    request_indices = metadata.lengths.split_at_blocks(MAX_QUERY_TOKENS)
    return NpuMetadata(
        attention.select_rows(metadata.block_table, request_indices), metadata.lengths
    )


class NpuLatentAttention(TorchLatentAttention[NpuMetadata], NpuAttention):  # type: ignore[misc]
    """MLA as multi-query attention between two per-head matmuls.

    `forward_decoder` is that attention: it maps queries of `head_size` to latents. `num_heads`
    counts the heads that it takes, of which the last may be padding.
    """

    layout = "TND"

    def __init__(self, *, num_heads: int, **options: Any) -> None:
        super().__init__(num_heads=max(next_power_of_2(num_heads), MIN_HEADS), **options)

    def get_unsupported_features(self) -> dict[str, object]:
        """Return each limit of the operator, mapped to whether this layer exceeds it."""
        return {
            f"a kv_lora_rank other than {LATENT_DIM}": self.latent_dim != LATENT_DIM,
            f"MLA with more than {MAX_HEADS} heads": self.num_heads > MAX_HEADS,
        }

    @staticmethod
    def split_cache(kv_cache: Tensor, latent_dim: int = LATENT_DIM) -> tuple[Tensor, Tensor]:
        """Return the latents and the rotary keys, each `[blocks, block_size, width]`.

        The operator takes no strides, so the layer's memory holds all latents, then all keys.
        """
        shape = torch.Size((len(kv_cache), attention.BLOCK_SIZE))
        latents, keys = kv_cache.view(-1).tensor_split([shape.numel() * latent_dim])
        return latents.view(*shape, -1), keys.view(*shape, -1)

    def write_cache(self, latent: Tensor, key: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        """Store `latent` and `key` in `kv_cache` at `slots`."""
        write_entries(latent, key, *self.split_cache(kv_cache), slots)

    def create_cache(self, entries: Tensor) -> Tensor:
        """Return a cache that holds `entries`, of shape `[blocks, block_size, head_size]`."""
        kv_cache, rows = entries.new_zeros(entries.shape), entries.flatten(0, 1).unsqueeze(1)
        slots = torch.arange(len(rows), device=rows.device)
        self.write_cache(rows[..., :LATENT_DIM], rows[..., LATENT_DIM:], kv_cache, slots)
        return kv_cache

    def forward_latent(
        self,
        query: Tensor,
        kv_cache: Tensor,
        up_weight: Tensor,
        metadata: NpuMetadata,
        output: Tensor,
    ) -> None:
        """Write MLA to `output`."""
        num_heads, key_size = query.shape[1], query.shape[2] - ROTARY_DIM
        head_weights = up_weight.view(num_heads, -1, LATENT_DIM)
        absorbed = query[..., :key_size].transpose(0, 1) @ head_weights[:, :key_size]
        query = torch.cat((absorbed.transpose(0, 1), query[..., key_size:]), dim=-1)
        if num_heads < self.num_heads:
            query = pad(query, (0, 0, 0, self.num_heads - num_heads))
        attended = query.new_empty(len(query), self.num_heads, LATENT_DIM)
        self.forward_decoder(query, kv_cache, metadata, attended)
        values = attended[:, :num_heads].transpose(0, 1) @ head_weights[:, key_size:].mT
        output.copy_(values.transpose(0, 1))

    def get_workspace_bytes(self, query: Tensor, kv_cache: Tensor, metadata: NpuMetadata) -> int:
        """Return the bytes of the workspace and of the temporaries for a prefill like `query`."""
        latent_cache = query.new_empty(len(kv_cache), attention.BLOCK_SIZE, self.head_size)
        rows = split_queries(metadata)
        # The absorbed queries, their concatenation, its two parts, and the operator's output.
        return super().get_workspace_bytes(query, latent_cache, rows) + 4 * query.nbytes

    def _get_kwargs(
        self, query: Tensor, kv_cache: Tensor, block_table: Tensor, is_causal: bool = True
    ) -> dict[str, Any]:
        """Return the operator's keyword arguments, except the lengths and the outputs."""
        latents, keys = self.split_cache(kv_cache)
        inputs = query[..., :LATENT_DIM].contiguous(), latents[:, None].expand(-1, 2, -1, -1)
        # A batch of single tokens must have no mask.
        arguments = super()._get_kwargs(*inputs, block_table, len(query) > len(block_table))
        return arguments | {"query_rope": query[..., LATENT_DIM:].contiguous(), "key_rope": keys}


class NpuLatentMetadataBuilder(attention.NpuMetadataBuilder):
    """Builds the NPU's `LatentMetadata`."""

    def build_metadata(self, batch: CommonAttentionMetadata) -> LatentMetadata:  # type: ignore[override]
        """Overwrite `lengths` with those of one step's batch, and return the batch's metadata."""
        metadata = super().build_metadata(batch)
        return LatentMetadata(metadata if self.has_graph_shape(batch) else split_queries(metadata))


class NpuLatentBackend(TorchLatentBackend, attention.NpuAttentionBackend):
    """The NPU's MLA backend."""

    impl_class: type[NpuAttention] = NpuLatentAttention
    builder_class = NpuLatentMetadataBuilder
    head_sizes = range(LATENT_DIM + ROTARY_DIM, LATENT_DIM + ROTARY_DIM + 1)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Return `spec` unchanged: a cache of shape `[blocks, block_size, head_size]`."""
        return spec

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Return the layout in which a layer's cache is contiguous, and stays as it is bound."""
        return (KVCacheLayout.LHBNC,)

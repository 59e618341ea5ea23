"""The CPU's MLA backend and its two kernels, which follow the rules of `kernels.py`."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.devices.cpu import check_sizes, native
from vllm_plugin.devices.cpu.attention import (
    PagedAttentionBackend,
    PagedMetadata,
    PagedMetadataBuilder,
)
from vllm_plugin.devices.cpu.graphs import record_as_one_call
from vllm_plugin.devices.cpu.operands import (
    create_layout_error,
    get_address,
    get_context,
    get_heads,
    get_rows,
)
from vllm_plugin.devices.latent_attention import (
    LatentMetadata,
    TorchLatentAttention,
    TorchLatentBackend,
)
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.latent_attention import LatentCache, LatentInputs

# More than fit one decode task with any instruction set, so that the heads form several groups.
MAX_CHECK_HEADS = 40


def _get_entries(cache: Tensor | None, dtype: torch.dtype, width: int) -> tuple[int | None, ...]:
    """Return the address, block count, block size and strides of `[blocks, block_size, width]`."""
    if cache is None:
        return None, 0, 0, 0, 0
    if (cache.dtype, cache.shape[2:], cache.stride(-1)) == (dtype, (width,), 1) and cache.is_cpu:
        return cache.data_ptr(), *cache.shape[:2], *cache.stride()[:2]
    raise create_layout_error(cache, f"{dtype} (blocks, block_size, {width}), last stride 1")


def latent_rope_kv_write(
    inputs: LatentInputs, eps: float, cache: LatentCache
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `fused.LATENT_ROPE_KV_WRITE`."""
    query, latent, key, norm_weight, cos_sin, positions = inputs
    dtype, (num_tokens, _, head_size) = query.dtype, query.shape
    latent_dim, rotary_dim = latent.shape[1], key.shape[1]
    if rotary_dim % 2 or rotary_dim > head_size:
        raise ValueError(f"{rotary_dim=} is odd or exceeds {head_size=}")
    num_slots = 0 if cache.slot_mapping is None else len(cache.slot_mapping)
    outputs = query.new_empty(query.shape), key.new_empty(latent.shape), key.new_empty(key.shape)
    native.launch_kernel(
        native.load_library().splice_latent_rope_kv_write,
        *get_context(query),
        *query.shape,
        latent_dim,
        rotary_dim,
        *get_heads(query, dtype, query.shape),
        *get_rows(latent, dtype, (num_tokens, latent_dim)),
        *get_rows(key, dtype, (num_tokens, rotary_dim)),
        get_address(norm_weight, dtype, latent_dim),
        eps,
        get_address(cos_sin, dtype, len(cos_sin), rotary_dim),
        len(cos_sin),
        get_address(positions, torch.int64, num_tokens),
        *_get_entries(cache.latents, dtype, latent_dim),
        *_get_entries(cache.keys, dtype, rotary_dim),
        get_address(cache.slot_mapping, torch.int64, num_slots),
        min(num_slots, num_tokens),
        *(output.data_ptr() for output in outputs),
    )
    return outputs


def latent_attention(
    query: Tensor,
    kv_cache: Tensor,
    up_weight: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    output: Tensor,
) -> None:
    """Run `fused.LATENT_ATTENTION`."""
    dtype, (num_tokens, num_heads, head_size) = query.dtype, query.shape
    entry_size, latent_dim, value_size = kv_cache.shape[2], up_weight.shape[1], output.shape[2]
    num_requests, table_width = block_table.shape
    key_size = head_size - (entry_size - latent_dim)
    if not (num_heads and 0 <= key_size <= head_size):
        raise ValueError(f"{query.shape=} does not fit {entry_size=} and {latent_dim=}")
    native.launch_kernel(
        native.load_library().splice_latent_attention,
        *get_context(query),
        num_tokens,
        num_heads,
        key_size,
        value_size,
        latent_dim,
        entry_size,
        *get_heads(query, dtype, query.shape),
        *_get_entries(kv_cache, dtype, entry_size),
        get_address(up_weight, dtype, num_heads * (key_size + value_size), latent_dim),
        num_requests,
        *get_rows(block_table, torch.int32, block_table.shape),
        table_width,
        get_address(query_start_loc, torch.int32, num_requests + 1),
        get_address(seq_lens, torch.int32, num_requests),
        scale,
        *get_heads(output, dtype, (num_tokens, num_heads, value_size)),
    )


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    return {
        fused.LATENT_ROPE_KV_WRITE: Kernel(
            latent_rope_kv_write, check_tokens=check_sizes.ROW_TOKENS
        ),
        fused.LATENT_ATTENTION: Kernel(
            latent_attention,
            check_tokens=check_sizes.ATTENTION_TOKENS,
            check_batches=check_sizes.get_attention_batches,
            fallback=record_as_one_call(fused.LATENT_ATTENTION.reference),
        ),
    }


class CpuLatentAttention(TorchLatentAttention[PagedMetadata]):
    """MLA with the C++ kernel."""

    def get_unsupported_features(self) -> dict[str, object]:
        """Return each attention feature that the CPU lacks, mapped to whether it is used."""
        return {"an odd kv_lora_rank": self.head_size % 2}

    def write_cache(self, latent: Tensor, key: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        """Store each entry with the plain KV write, as if its halves were a key and a value."""
        halves = torch.cat((latent, key), dim=-1).chunk(2, dim=-1)
        fused.KV_WRITE.target(*halves, kv_cache.unsqueeze(1), slots)

    def forward_latent(
        self,
        query: Tensor,
        kv_cache: Tensor,
        up_weight: Tensor,
        metadata: PagedMetadata,
        output: Tensor,
    ) -> None:
        """Write MLA to `output`."""
        self.require_causal(metadata.causal)
        batch = metadata.block_table, metadata.query_start_loc, metadata.seq_lens
        query = query.contiguous()
        fused.LATENT_ATTENTION.target(query, kv_cache, up_weight, *batch, self.scale, output)


def get_layer_calls(layers: Iterable[Any]) -> Iterator[Call]:
    """Yield the calls that the MLA layers among `layers` make, for the self-check."""
    for layer in layers:
        if isinstance(impl := getattr(layer, "impl", None), CpuLatentAttention):
            create_spec = partial(
                TensorSpec.from_shape, dtype=layer.act_dtype, device=torch.device("cpu")
            )
            num_heads = min(impl.num_heads, MAX_CHECK_HEADS)
            head_rows = layer.qk_nope_head_dim + layer.v_head_dim
            query = create_spec((NUM_TOKENS, num_heads, layer.qk_head_dim))
            weight = create_spec((num_heads * head_rows, impl.latent_dim))
            output = create_spec((NUM_TOKENS, num_heads, layer.v_head_dim))
            cache, half = (
                create_spec((1, 1, impl.head_size)),
                create_spec((NUM_TOKENS, 1, impl.head_size // 2)),
            )
            yield fused.LATENT_ATTENTION.name, (query, cache, weight, impl.scale, output)
            yield fused.KV_WRITE.name, (half, half)


class CpuLatentMetadataBuilder(PagedMetadataBuilder):
    """Builds the CPU's `LatentMetadata`."""

    def build_metadata(self, batch: CommonAttentionMetadata) -> LatentMetadata:  # type: ignore[override]
        """Return views of the tensors of `batch`."""
        return LatentMetadata(super().build_metadata(batch))


class CpuLatentBackend(TorchLatentBackend):
    """The CPU's MLA backend."""

    supported_dtypes: ClassVar = PagedAttentionBackend.supported_dtypes
    impl_class = CpuLatentAttention
    builder_class = CpuLatentMetadataBuilder
    head_sizes = range(2, 2049)

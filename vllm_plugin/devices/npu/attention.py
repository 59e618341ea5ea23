"""vLLM's attention backend interface for `npu_fused_infer_attention_score`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_plugin.devices.attention import (
    ImageSpan,
    MetadataBuilder,
    TorchAttention,
    TorchAttentionBackend,
    list_image_spans,
)
from vllm_plugin.devices.npu import kernels
from vllm_plugin.devices.npu.graphs import capturing_graph
from vllm_plugin.features.predicates import get_max_decode_tokens

# The only block size that all of the operator's documentation allows.
BLOCK_SIZE = 128
MAX_REQUESTS_PER_CALL = 4096
MASK_SIZE = 2048
CAUSAL_MODE, BAND_MODE = 3, 4
# Larger heads take the BSND layout, in which all requests of a call have the same query length.
MAX_TND_HEAD_SIZE = 256


@dataclass
class SeqLengths:
    """A batch's sequence lengths. The operator takes them from the host, also on a graph replay.

    Attributes:
        query_ends: The exclusive end of each row's query tokens in the batch.
        kv_lengths: Each row's number of keys, including those of this step.
        num_requests: How many rows are requests. The remaining rows are padding.
    """

    query_ends: list[int] = field(default_factory=list)
    kv_lengths: list[int] = field(default_factory=list)
    num_requests: int = 0

    def advance(self) -> None:
        """Add one key to each request, for the next decode step of the same batch."""
        self.kv_lengths = [n + (row < self.num_requests) for row, n in enumerate(self.kv_lengths)]

    def has_single_queries(self) -> bool:
        """Return whether each row has exactly one query token."""
        return self.query_ends == list(range(1, len(self.query_ends) + 1))

    def split_at_blocks(self, size: int = BLOCK_SIZE) -> list[int]:
        """Split each request's queries at block boundaries, and return each chunk's request index.

        A chunk's keys end with the block of its queries, so no query reads a later block.
        `size` is that of a block, or a divisor of it for shorter chunks.
        """
        chunks = []
        requests = zip(pairwise([0, *self.query_ends]), self.kv_lengths, strict=True)
        for index, ((start, end), length) in enumerate(requests):
            first_block_end = ((length - (end - start)) // size + 1) * size
            for chunk_length in (*range(first_block_end, length, size), length):
                chunks.append((index, end - (length - chunk_length), chunk_length))
        request_indices, self.query_ends, self.kv_lengths = map(list, zip(*chunks, strict=True))
        return request_indices

    def list_call_rows(self, layout: str) -> list[slice]:
        """Return the rows of each call of the operator that the batch needs in `layout`."""
        run_lengths = [len(self.query_ends)]
        if layout != "TND":
            query_lengths = (end - start for start, end in pairwise([0, *self.query_ends]))
            run_lengths = [len(list(run)) for _, run in groupby(query_lengths)]
        return [
            slice(first, min(first + MAX_REQUESTS_PER_CALL, end))
            for start, end in pairwise(accumulate(run_lengths, initial=0))
            for first in range(start, end, MAX_REQUESTS_PER_CALL)
        ]

    def to_kwargs(self, layout: str) -> dict[str, list[int] | None]:
        """Return the lengths as the operator's keyword arguments for `layout`."""
        query_ends = self.query_ends if layout == "TND" else None
        return {"actual_seq_lengths": query_ends, "actual_seq_lengths_kv": self.kv_lengths}


@dataclass
class NpuMetadata:
    """One step's attention metadata.

    Attributes:
        block_table: The block ids of each row of `lengths`.
        lengths: The builder's single instance, which every step overwrites, so that a captured
            graph finds the current values.
        image_spans: Each span of the batch, with the block ids of its request as one row.
        selected_rows: If set, `lengths` describes queries that are each repeated equally often, and
            these are the repetitions whose results are kept. See `speculation.py`.
    """

    block_table: Tensor
    lengths: SeqLengths
    image_spans: Sequence[tuple[ImageSpan, Tensor]] = ()
    selected_rows: Tensor | None = None


def select_rows(block_table: Tensor, request_indices: list[int]) -> Tensor:
    """Return a row of `block_table` for each chunk of `SeqLengths.split_at_blocks`."""
    if len(request_indices) == len(block_table):
        return block_table
    rows = async_tensor_h2d(request_indices, block_table.device, torch.int64)
    return block_table.index_select(0, rows)


class NpuMetadataBuilder(MetadataBuilder[NpuMetadata]):
    """Builds `NpuMetadata` from the host's copies of the batch's lengths."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.lengths = SeqLengths()
        self._max_decode_tokens = get_max_decode_tokens(self.vllm_config)

    def has_graph_shape(self, batch: CommonAttentionMetadata) -> bool:
        """Return whether `batch` may replay a full graph, so that its rows cannot be split."""
        is_uniform = batch.num_actual_tokens == batch.num_reqs * batch.max_query_len
        return batch.max_query_len <= (self._max_decode_tokens if is_uniform else 1)

    def build_metadata(self, batch: CommonAttentionMetadata) -> NpuMetadata:
        """Overwrite `lengths` with those of one step's batch, and return the batch's metadata."""
        NpuAttention.require_causal(batch.causal)
        ends, query_len = batch.query_start_loc_cpu[1:].tolist(), batch.max_query_len
        # The upper bound is exact. With speculative decoding, `speculation.py` has made it so.
        kv_lengths = batch.seq_lens_cpu_upper_bound[: len(ends)].tolist()
        if padding := (batch.num_actual_tokens - ends[-1]) // query_len:
            # A decode graph's padding rows become requests without context, which read block 0.
            ends = list(range(query_len, batch.num_actual_tokens + 1, query_len))
            kv_lengths[-padding:] = [query_len] * padding
        self.lengths.query_ends, self.lengths.kv_lengths = ends, kv_lengths
        self.lengths.num_requests = len(ends) - padding
        block_table = batch.block_table_tensor[: len(ends)]
        spans = [(span, block_table[span.row, None]) for span in list_image_spans(batch)]
        if self.vllm_config.cache_config.enable_prefix_caching and not self.has_graph_shape(batch):
            # The mask does not cancel a NaN. One in a later block would propagate to earlier
            # blocks, which the prefix cache shares with other requests.
            block_table = select_rows(block_table, self.lengths.split_at_blocks())
        return NpuMetadata(block_table, self.lengths, spans)


@functools.cache
def get_causal_mask(device: torch.device) -> Tensor:
    """Return the fixed mask that the operator takes for any causal or banded attention."""
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device="cpu").triu(1).to(device)


class NpuAttention(TorchAttention[NpuMetadata]):
    """Paged attention."""

    @property
    def layout(self) -> str:
        """The operator's `input_layout` for this layer's head size."""
        return "TND" if self.head_size <= MAX_TND_HEAD_SIZE else "BSND"

    def get_unsupported_features(self) -> dict[str, object]:
        """Return each limit of the operator, mapped to whether this layer exceeds it."""
        heads, kv_heads = self.num_heads, self.num_kv_heads
        return {
            "soft caps": self.soft_cap,
            "more than 256 heads": heads > 256,
            "more than 64 query heads for a KV head": heads > 64 * kv_heads,
            "keys wider than 65535": kv_heads * self.head_size > 65535,
            f"a window or sinks with heads larger than {MAX_TND_HEAD_SIZE}": self.layout != "TND"
            and (self.window or self.sinks is not None),
        }

    def do_kv_cache_update(
        self, layer: object, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Write `key` and `value` to `kv_cache` at `slot_mapping`."""
        kernels.kv_write(key, value, kv_cache, slot_mapping)

    def forward_decoder(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: NpuMetadata,
        output: Tensor,
        uses_image_spans: bool = False,
    ) -> None:
        """Write attention of `query` over the paged `kv_cache` to `output`."""
        lengths = metadata.lengths
        if metadata.selected_rows is not None:
            repeated = query[:, None].expand(-1, lengths.query_ends[0], -1, -1).flatten(0, 1)
            results = output.new_empty(len(repeated), *output.shape[1:])
            self._run_operator(repeated, kv_cache, metadata, results)
            output.copy_(results.index_select(0, metadata.selected_rows))
            return
        if (num_tokens := lengths.query_ends[-1]) < len(query):
            # Later layers process the padding rows, and MoE routing finds no expert for a NaN.
            output[num_tokens:].zero_()
            query, output = query[:num_tokens], output[:num_tokens]
        if len(call_rows := lengths.list_call_rows(self.layout)) == 1:
            self._run_operator(query, kv_cache, metadata, output)
        else:
            for rows in call_rows:
                start = lengths.query_ends[rows.start - 1] if rows.start else 0
                ends = [end - start for end in lengths.query_ends[rows]]
                chunk_lengths = SeqLengths(ends, lengths.kv_lengths[rows])
                chunk = NpuMetadata(metadata.block_table[rows], chunk_lengths)
                tokens = slice(start, start + ends[-1])
                self._run_operator(query[tokens], kv_cache, chunk, output[tokens])
        # A call has one kind of mask, so the rows of an image are computed again.
        for (_, tokens, key_end), block_ids in metadata.image_spans if uses_image_spans else ():
            image = NpuMetadata(block_ids, SeqLengths([tokens.stop - tokens.start], [key_end]))
            self._run_operator(query[tokens], kv_cache, image, output[tokens], is_causal=False)

    def _run_operator(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: NpuMetadata,
        output: Tensor,
        is_causal: bool = True,
    ) -> None:
        """Call the operator once, and apply the sinks.

        During capture the call becomes a graph task, which each replay updates with new lengths.
        """
        lengths, layout = metadata.lengths, self.layout
        # A request's only query attends to all its keys, so the operator needs no mask.
        is_causal &= bool(self.window) or not lengths.has_single_queries()
        arguments = self._get_kwargs(query.contiguous(), kv_cache, metadata.block_table, is_causal)
        sums_shape = (1,) if self.sinks is None else (*output.shape[:2], 1)
        log_sums = output.new_empty(sums_shape, dtype=torch.float32)
        results = [output if layout == "TND" else output.view_as(arguments["query"]), log_sums]
        operator = torch_npu.npu_fused_infer_attention_score.out
        if (graph := capturing_graph.get()) is None:
            operator(**arguments, **lengths.to_kwargs(layout), out=results)
        else:
            arguments |= {"workspace": _allocate_max_workspace(arguments, lengths), "out": results}
            # The graph's pool keeps the memory, and reuses it once this call has returned.
            weak_arguments = tree_map_only(Tensor, torch_npu._C._weak_ref_tensor, arguments)
            graph.add_task(lambda: operator(**weak_arguments, **lengths.to_kwargs(layout)))
        if self.sinks is not None:
            # The keys' share of the softmax. The operator's own sinks take only bfloat16.
            output.mul_((log_sums - self.sinks[:, None]).sigmoid())

    def get_workspace_bytes(self, query: Tensor, kv_cache: Tensor, metadata: NpuMetadata) -> int:
        """Return the size of the largest workspace that the operator needs for these arguments."""
        arguments = self._get_kwargs(query, kv_cache, metadata.block_table)
        return _allocate_max_workspace(arguments, metadata.lengths).nbytes

    def _get_kwargs(
        self, query: Tensor, kv_cache: Tensor, block_table: Tensor, is_causal: bool = True
    ) -> dict[str, Any]:
        """Return the operator's keyword arguments, except the lengths and the outputs."""
        keys, values = kv_cache.unbind(1)
        if self.layout == "BSND":
            query = query.unflatten(0, (len(block_table), -1))
        mask: dict[str, Any] = {}
        if self.window:
            # A query attends to its own token, the `pre_tokens` before and the `next_tokens` after.
            mask = {"sparse_mode": BAND_MODE, "pre_tokens": self.window - 1}
            mask["next_tokens"] = 0 if is_causal else len(query)
        elif is_causal:
            mask = {"sparse_mode": CAUSAL_MODE}
        return {
            "query": query,
            "key": keys,
            "value": values,
            "atten_mask": get_causal_mask(query.device) if mask else None,
            "block_table": block_table,
            "input_layout": self.layout,
            "block_size": keys.shape[1],
            "num_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "scale": self.scale,
            "softmax_lse_flag": self.sinks is not None,
            **mask,
        }


def _allocate_max_workspace(arguments: dict[str, Any], lengths: SeqLengths) -> Tensor:
    """Return a workspace that suffices for `arguments` with any KV lengths."""
    allocate = torch_npu._npu_fused_infer_attention_score_get_max_workspace
    return allocate(**arguments, **lengths.to_kwargs(arguments["input_layout"]))


class NpuAttentionBackend(TorchAttentionBackend):
    """The NPU's attention backend."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16]
    impl_class = NpuAttention
    builder_class = NpuMetadataBuilder
    head_sizes = range(16, 513, 16)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[int]:
        """Return the operator's only block size."""
        return [BLOCK_SIZE]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        """Return whether `block_size` is `BLOCK_SIZE` or unspecified."""
        return block_size in (None, BLOCK_SIZE)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Return `spec` for a cache of shape `[blocks, 2, block_size, kv_heads * head_size]`."""
        if spec.head_size_v != spec.head_size:
            raise ValueError(f"NPU attention needs {spec.head_size_v=} to equal {spec.head_size=}.")
        token_bytes = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return replace(spec, num_head_slots=2, state_content_bytes=token_bytes)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Return the layout with contiguous keys, then values: the operators take no strides.

        vLLM needs the second for pages of several shapes, and `cache_layout.py` then rearranges it.
        """
        return KVCacheLayout.LHBNC, KVCacheLayout.LBHNC

"""Check the NPU's attention operators at the model's shapes, before serving.

They are not fused ops, so the compiler's self-check does not cover them. The attention operator's
documentation and its use in practice disagree about what it supports, and it may ignore an argument
instead of rejecting it.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.attention import ImageSpan
from vllm_plugin.devices.npu import attention, kernels
from vllm_plugin.devices.npu.attention import BLOCK_SIZE, NpuAttention, NpuMetadata, SeqLengths
from vllm_plugin.devices.npu.graphs import NpuGraphs, is_stream_limit_error
from vllm_plugin.devices.npu.latent_attention import NpuLatentAttention, split_queries
from vllm_plugin.ops import fused
from vllm_plugin.ops.attention import build_block_table
from vllm_plugin.ops.check_spec import CheckBatch, CheckRequest

# The longest sequences exceed the mask's 2048 positions, and the prefill exceeds 128 query rows.
MIXED_BATCH = [CheckRequest(9, 9), CheckRequest(140), CheckRequest(attention.MASK_SIZE + 150, 135)]
# In the last request of that batch, across a block boundary.
IMAGE_SPAN = ImageSpan(2, slice(20, 140), attention.MASK_SIZE + 145)
# The operator runs a different kernel for a batch of single tokens.
DECODE_BATCH = [CheckRequest(1), CheckRequest(600), CheckRequest(129)]
# And another for few requests with long contexts, whose keys it splits among the cores.
LONG_DECODE_BATCH = [CheckRequest(8192)]
# It has more query rows than the mask.
LONG_PREFILL_BATCH = [CheckRequest(attention.MASK_SIZE + 150, attention.MASK_SIZE + 150)]
ALL_BATCHES = MIXED_BATCH, DECODE_BATCH, LONG_DECODE_BATCH, LONG_PREFILL_BATCH
# The reference runs on the host, for only this many of each request's last query rows.
MAX_COMPARED_ROWS = 160
# Short enough that an off-by-one window exceeds the tolerance.
WINDOW = 3
# The attention and MoE operators round their intermediate results.
TOLERANCE = 2e-2


@contextmanager
def fail_startup_on_error(subject: str, dtype: torch.dtype) -> Iterator[None]:
    """Re-raise the block's error as a RuntimeError that names `subject` and `dtype`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            f"{subject} failed its check on this NPU in {dtype}, so it cannot serve: {error}"
        ) from error


def select_batches(max_seq_len: int, max_num_tokens: int) -> list[CheckBatch]:
    """Return the batches to check for an engine with these limits on a request and on a step."""
    batches: list[CheckBatch] = [MIXED_BATCH, DECODE_BATCH]
    if max_seq_len > max(request.seq_len for request in DECODE_BATCH):
        batches.append(LONG_DECODE_BATCH)
    if max_num_tokens > attention.MASK_SIZE:
        batches.append(LONG_PREFILL_BATCH)
    return batches


def check_attention(
    layers: list[NpuAttention],
    dtype: torch.dtype,
    device: torch.device,
    has_images: bool = False,
    batches: Sequence[CheckBatch] = ALL_BATCHES,
) -> None:
    """Raise RuntimeError if the attention or KV write of a layer mismatches its reference.

    Args:
        has_images: Whether the model has bidirectional attention among image tokens.
    """
    for subject, layer in _iter_test_layers(layers):
        with fail_startup_on_error(subject, dtype):
            for batch in batches:
                if batch is LONG_PREFILL_BATCH and isinstance(layer, NpuLatentAttention):
                    continue  # It splits a prefill into requests of a few rows.
                _compare_attention(layer, layer.forward_decoder, batch, dtype, device)
            if has_images:
                run_attention = partial(layer.forward_decoder, uses_image_spans=True)
                _compare_attention(layer, run_attention, MIXED_BATCH, dtype, device, [IMAGE_SPAN])


def get_decode_graph_error(
    layers: list[NpuAttention],
    dtype: torch.dtype,
    device: torch.device,
    graphs: NpuGraphs,
    batches: Sequence[CheckBatch] = ALL_BATCHES,
) -> str | None:
    """Return the error of replaying attention with other lengths than were captured, or None."""

    def run_graph(
        layer: NpuAttention, query: Tensor, cache: Tensor, metadata: NpuMetadata, output: Tensor
    ) -> None:
        graph, lengths = graphs.create_graph(), metadata.lengths
        real_lengths, lengths.kv_lengths = lengths.kv_lengths, [1] * len(query)
        try:
            with graphs.use_capture_stream(), graphs.capture(graph, pool=None):
                layer.forward_decoder(query, cache, metadata, output)
            lengths.kv_lengths = real_lengths
            graph.replay()
        finally:
            graphs.release()

    decode_batches = [batch for batch in batches if all(r.query_len == 1 for r in batch)]
    try:
        for (_, layer), batch in itertools.product(_iter_test_layers(layers), decode_batches):
            _compare_attention(layer, partial(run_graph, layer), batch, dtype, device)
    except (RuntimeError, ValueError) as error:
        # If this graph gets no stream, no other will, and the graph manager reports that.
        return None if is_stream_limit_error(error) else str(error)
    return None


def _iter_test_layers(layers: list[NpuAttention]) -> Iterator[tuple[str, NpuAttention]]:
    """Yield a description of each of `layers`, and a copy with the check's scale and window."""
    for layer in layers:
        clone = copy.copy(layer)
        clone.scale, clone.window = layer.head_size**-0.5, WINDOW if layer.window else 0
        kind = "Sliding-window attention" if layer.window else "Attention"
        heads = f"{layer.num_heads} heads, {layer.num_kv_heads} KV heads"
        yield f"{kind} with {heads} and head size {layer.head_size}", clone


def _compare_attention(
    layer: NpuAttention,
    run_attention: Callable[..., None],
    batch: CheckBatch,
    dtype: torch.dtype,
    device: torch.device,
    spans: Sequence[ImageSpan] = (),
) -> None:
    """Raise ValueError if `run_attention` mismatches the reference on random inputs for `batch`."""
    query_ends = list(itertools.accumulate(request.query_len for request in batch))
    kv_lengths = [request.seq_len for request in batch]
    table = build_block_table(batch, BLOCK_SIZE)
    generator = torch.Generator().manual_seed(0)
    cache_shape = int(table.max()) + 1, layer.num_kv_heads, BLOCK_SIZE, 2 * layer.head_size
    cache = torch.randn(cache_shape, generator=generator).to(dtype)
    if isinstance(layer, NpuLatentAttention):  # An entry is both the key and the value.
        cache[..., layer.head_size :] = cache[..., : layer.head_size]
    shape = query_ends[-1], layer.num_heads, layer.head_size
    query = torch.randn(shape, generator=generator).to(dtype)
    row_counts = [min(request.query_len, MAX_COMPARED_ROWS) for request in batch]
    rows = [i for end, n in zip(query_ends, row_counts, strict=True) for i in range(end - n, end)]
    starts, seq_lens = torch.tensor([0, *row_counts]).cumsum(0), torch.tensor(kv_lengths)
    expected = torch.empty_like(query[rows])
    sinks = None if layer.sinks is None else layer.sinks.cpu()
    key_ends = torch.zeros(len(query), dtype=torch.int32)
    for span in spans:
        key_ends[span.tokens] = span.key_end
    softmax = layer.scale, layer.window, 0
    fused.PAGED_ATTENTION.reference(
        query[rows], cache, table, starts, seq_lens, *softmax, expected, sinks, key_ends[rows]
    )
    table = table.to(device)
    images = [(span, table[span.row, None]) for span in spans]
    metadata = NpuMetadata(table, SeqLengths(query_ends, kv_lengths), images)
    if isinstance(layer, NpuLatentAttention):
        metadata, expected = split_queries(metadata), expected[..., : layer.latent_dim]
        kv_cache = layer.create_cache(cache[:, 0, :, : layer.head_size].to(device))
    else:
        kv_cache = _write_cache(layer, cache, device)
    output = torch.zeros(len(query), *expected.shape[1:], dtype=dtype, device=device)
    run_attention(query.to(device), kv_cache, metadata, output)
    actual = output.cpu()[rows]
    assert_matches_reference(actual.flatten(1), expected.flatten(1), TOLERANCE, per_row=True)


def _write_cache(layer: NpuAttention, cache: Tensor, device: torch.device) -> Tensor:
    """Return the reference's `cache` as the layer's KV write stores it, or raise ValueError."""
    entries = cache.transpose(1, 2).flatten(0, 1)
    kv_cache = kernels.convert_reference_cache(torch.zeros_like(cache, device=device))
    order = torch.randperm(len(entries), generator=torch.Generator().manual_seed(0))
    for slots in order[:1], order[1:]:  # As a decode step and as a prefill.
        key, value = entries[slots].to(device).chunk(2, -1)
        layer.do_kv_cache_update(None, key, value, kv_cache, slots.to(device))
    if not torch.equal(kv_cache.cpu(), kernels.convert_reference_cache(cache)):
        raise ValueError(f"the KV cache differs from the {len(entries)} tokens written to it")
    return kv_cache

"""A batch for the fused attention, and the comparison of its kernels with the reference."""

from functools import partial
from itertools import accumulate

import torch
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    DEVICE,
    assert_close,
    create_random,
    create_rotary_arguments,
    poison_allocations,
)
from vllm_plugin.devices.cuda.kernels import attention
from vllm_plugin.ops import cache_format, fused
from vllm_plugin.ops.attention import DecodeBatch, Softmax

# Pairs of head size and rotary dimension.
head_dims = st.sampled_from([(64, 64), (80, 80), (96, 24), (128, 32), (128, 128), (256, 256)])
rotary_flags = st.tuples(st.sampled_from([False, True, "offset"]), st.booleans(), st.booleans())


def create_scales(count):
    """Return `count` query, key and value scales, none of them a power of two."""
    factors = torch.linspace(1, 2.7, count, device=DEVICE)
    return [factors * scale for scale in (0.07, 0.03, 0.011)]


class DecodeStep:
    """A decode batch, in which a length of 0 is padding. Unused cache entries are NaN.

    With `query_lens`, the number of new tokens of each request, it is a verification step.
    """

    def __init__(
        self,
        dtype,
        seq_lens,
        head_counts=(4, 2),
        head_dims=(64, 64),
        flags=(),
        block_size=16,
        query_lens=None,
    ):
        torch.manual_seed(sum(seq_lens))
        self.seq_lens, self.block_size, self.scales = seq_lens, block_size, []
        self.query_lens, self.is_verification = query_lens or [1] * len(seq_lens), bool(query_lens)
        self.inputs, self.options = create_rotary_arguments(
            dtype, sum(self.query_lens), head_counts, head_dims, *flags
        )
        blocks_per_request = max(seq_lens) // block_size + 1
        block_ids = torch.randperm(len(seq_lens) * blocks_per_request, device=DEVICE)
        self.block_table = block_ids.view(-1, blocks_per_request).int()
        shape = self.block_table.numel(), block_size, head_counts[1], 2 * head_dims[0]
        self.cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE).transpose(1, 2)
        for block_ids, seq_len, count in zip(
            self.block_table, seq_lens, self.query_lens, strict=True
        ):
            positions = torch.arange(max(seq_len - count, 0), device=DEVICE)
            context = create_random(dtype, len(positions), *shape[2:])
            self.cache[block_ids[positions // block_size], :, positions % block_size] = context

    def quantize(self, dtype, per_head_scales, quantizes_query):
        """Convert the cache to the FP8 `dtype`."""
        layer_format = cache_format.CacheFormat(dtype, per_head_scales, quantizes_query)
        self.options = self.options._replace(**layer_format._asdict())
        self.scales = create_scales(self.cache.size(1) if per_head_scales else 1)
        halves = zip(self.cache.transpose(1, 2).chunk(2, -1), self.scales[1:], strict=True)
        entries = [cache_format.quantize_entries(half, scale, dtype) for half, scale in halves]
        self.cache = torch.cat(entries, -1).transpose(1, 2)

    def run_attention(self, function, window=0, soft_cap=0.0, sinks=None):
        """Run the attention `function`. Return its output without padding, and the KV cache."""
        query, cache, size = self.inputs.query, self.cache.clone(), self.block_size
        requests = zip(self.block_table.tolist(), self.seq_lens, self.query_lens, strict=True)
        slots = [
            block_ids[position // size] * size + position % size if seq_len else -1
            for block_ids, seq_len, count in requests
            for position in range(seq_len - count, seq_len)
        ]
        slots = torch.tensor(slots, device=DEVICE)
        seq_lens, query_starts = (
            torch.tensor(values, dtype=torch.int32, device=DEVICE)
            for values in (self.seq_lens, list(accumulate(self.query_lens, initial=0)))
        )
        optional = sinks, query_starts if self.is_verification else None, *self.scales
        batch = DecodeBatch(cache, slots, self.block_table, seq_lens, *optional)
        output = query.new_full(query.shape, torch.nan)
        scale, max_query_len = query.shape[-1] ** -0.5, max(*self.query_lens, 2)
        softmax = Softmax(scale, window, soft_cap, sinks is not None, max_query_len)
        function(self.inputs, self.options, softmax, output, batch)
        return output[slots >= 0], cache

    def check_outputs(self, tiling=None, **softmax):
        """Compare the kernel's output and KV cache with the reference's, and return the output."""
        kernel = partial(attention.rope_attention, tiling=tiling)
        with poison_allocations():
            output, cache = self.run_attention(kernel, **softmax)
        expected, expected_cache = self.run_attention(fused.ROPE_ATTENTION.reference, **softmax)
        # Row by row, since a long request's average is far smaller than a short one's.
        assert_close(list(output), list(expected), 1e-2 if self.scales else 0)
        assert torch.equal(cache.float().isnan(), expected_cache.float().isnan())
        if self.scales:  # A rare key is on a rounding boundary.
            assert (cache.float().nan_to_num() != expected_cache.float().nan_to_num()).sum() <= 2
        else:
            assert_close(cache.nan_to_num(), expected_cache.nan_to_num())
        return output

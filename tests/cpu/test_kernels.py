"""The CPU kernels against the reference ops and a non-paged attention, on every instruction set."""

import itertools
import math
import re
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import Tensor

from tests.support.graphs import assert_tensors_close
from vllm_plugin.devices.cpu import kernels, native
from vllm_plugin.ops import fused
from vllm_plugin.ops.rotary import PagedCache, RotaryInputs, RotaryOptions

pytestmark = pytest.mark.usefixtures("each_isa")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EPS = 1e-5
KERNELS = kernels.get_kernels(torch.float32)
NO_CACHE = PagedCache(None, None)

dtypes, booleans = st.sampled_from(DTYPES), st.booleans()
batch_shapes = st.one_of(
    st.tuples(st.integers(0, 40)), st.sampled_from([(), (2, 3), (5, 1), (150,), (530,)])
)
widths = st.integers(1, 130) | st.sampled_from([576, 601, 1200])
head_sizes = st.integers(1, 40) | st.sampled_from([64, 80, 128, 512])
norm_kinds = st.sampled_from(["rms", "offset_rms", "layer"])
activations = st.sampled_from(list(fused.ACTIVATIONS))
cache_orders = st.permutations(range(3))


def create_strided(dtype, *shape):
    """Return random rows, misaligned and with NaN between them."""
    rows = torch.full((*shape[:-1], shape[-1] + 3), math.nan, dtype=dtype)[..., 1:-2]
    return rows.copy_(torch.randn(shape))


def create_contiguous(dtype, *shape, scale=1.0):
    """Return a random contiguous tensor, with NaN on both sides."""
    return create_strided(dtype, math.prod(shape)).mul_(scale).view(shape)


def create_heads(dtype, num_tokens, num_heads, head_size):
    """Return random `[num_tokens, num_heads, head_size]` values, with NaN between tokens."""
    return create_strided(dtype, num_tokens, num_heads * head_size).unflatten(
        1, (num_heads, head_size)
    )


def create_poisoned_cache(dtype, shape, order):
    """Return a KV cache of NaN, whose first three dimensions are laid out in `order`."""
    memory = torch.full((*(shape[i] for i in order), shape[3] + 1), math.nan, dtype=dtype)
    return memory[..., 1:].permute(*(order.index(i) for i in range(3)), 3)


def assert_within_one_ulp(actual, expected):
    """Allow one ulp of the dtype, plus float32's error from summing in another order."""
    ulp = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=ulp + 1e-5, atol=3e-5, equal_nan=True)


def assert_identical(actual, expected):
    """Assert exact equality, with NaN equal to NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_kernel(op, *args):
    """Compare the kernel of `op` with its reference on `args`."""
    actual = KERNELS[op].run(*args)
    has_norm = op in (fused.NORM_LINEAR, fused.GATED_LINEAR) and args[1] is not None
    if has_norm and (native.get_active_isa(), args[0].dtype) == ("avx512_bf16", torch.bfloat16):
        # The bfloat16 dot product rounds the norm's result first, as the unfused model does.
        args = kernels.norm(*args[:3], *(args[6:] or ("rms", None))), None, *args[2:]
    expected = op.reference(*args)
    if isinstance(actual, Tensor):
        actual, expected = (actual,), (expected,)
    for result, expected_result in zip(actual, expected, strict=True):
        assert result.is_contiguous()
        assert_within_one_ulp(result, expected_result)


@given(dtypes, batch_shapes, widths)
def test_elementwise_kernels_match_their_references(dtype, batch_shape, width):
    torch.manual_seed(width)
    x = create_strided(dtype, *batch_shape, width)
    residual = create_contiguous(dtype, *batch_shape, width)
    check_kernel(fused.ADD_RMS_NORM, x, residual, create_contiguous(dtype, width), EPS)
    check_kernel(fused.SILU_MUL, create_strided(dtype, *batch_shape, 2 * width).mul_(4))
    for activation in fused.ACTIVATIONS:
        check_kernel(
            fused.ACT_MUL, create_strided(dtype, *batch_shape, 2 * width).mul_(4), activation
        )
        check_kernel(fused.ACTIVATE, 4 * x, activation)


@given(dtypes, batch_shapes, widths, norm_kinds, booleans, booleans, st.sampled_from([1.0, 0.25]))
def test_norms_match_their_references(
    dtype, batch_shape, width, kind, has_bias, has_inner_norm, factor
):
    torch.manual_seed(width)
    x = create_strided(dtype, *batch_shape, width).add_(1)
    residual = create_contiguous(dtype, *batch_shape, width)
    norm = (
        create_contiguous(dtype, width),
        1e-2,
        kind,
        create_contiguous(dtype, width) if has_bias else None,
    )
    check_kernel(fused.NORM, x, *norm)
    check_kernel(fused.NORM_ADD, x, residual, *norm[:3])
    options = [factor, create_contiguous(dtype, width) if has_inner_norm else None]
    if factor != 1:
        options += create_contiguous(dtype, 1), create_strided(dtype, *batch_shape, width)
    normed, residual_sum = kernels.add_norm(x, residual, *norm, *options)
    assert_within_one_ulp(residual_sum, fused.ADD_NORM.reference(x, residual, *norm, *options)[1])
    assert_within_one_ulp(normed, fused.NORM.reference(residual_sum, *norm))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(dtype):
    torch.manual_seed(0)
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for other in (torch.zeros_like(x), x, x.roll(1), x[torch.randperm(len(x))]):
        assert_identical(kernels.add_norm(x, other, torch.ones_like(x), EPS)[1], x + other)


def test_silu_saturates():
    gate = torch.tensor([-math.inf, -1e30, -200, -88.5, -71, 0, 71, 200, 1e30, math.inf, math.nan])
    check_kernel(fused.SILU_MUL, torch.cat((gate, torch.ones_like(gate))))


@given(dtypes, batch_shapes, widths, st.integers(1, 110), booleans, norm_kinds, activations)
@example(torch.bfloat16, (3,), 70, 1700, True, "layer", "gelu")
@example(torch.bfloat16, (45,), 1200, 200, True, "rms", "silu")
def test_matmuls_match_their_references(dtype, batch_shape, k, width, has_bias, kind, activation):
    torch.manual_seed(k)
    x, norm = create_strided(dtype, *batch_shape, k), create_contiguous(dtype, k)
    gate_up = create_contiguous(dtype, 2 * width, k, scale=k**-0.5)
    weight = create_contiguous(dtype, width, k, scale=k**-0.5)
    gate_up_bias, bias = (
        (create_contiguous(dtype, 2 * width), create_contiguous(dtype, width))
        if has_bias
        else (None, None)
    )
    check_kernel(fused.LINEAR, x, weight, bias)
    check_kernel(fused.NORM_LINEAR, x, norm, EPS, weight, bias)
    check_kernel(fused.LINEAR_ADD, x, weight, bias, create_strided(dtype, *batch_shape, width))
    check_kernel(fused.GATED_LINEAR, x, norm, EPS, gate_up, gate_up_bias, "silu")
    check_kernel(fused.GATED_LINEAR, x, None, EPS, gate_up, gate_up_bias, activation)
    variant = activation, kind, create_contiguous(dtype, k) if has_bias else None
    check_kernel(fused.NORM_LINEAR, x, norm, 1e-2, weight, bias, *variant)
    check_kernel(
        fused.LINEAR_ADD, x, weight, bias, create_strided(dtype, *batch_shape, width), 0.22
    )


@settings(max_examples=30)
@given(dtypes, st.sampled_from([0, 1, 5, 70]), widths, st.integers(1, 5), activations)
def test_moe_matches_one_matmul_per_expert(dtype, num_tokens, k, top_k, activation):
    torch.manual_seed(k)
    x, topk_weights = create_strided(dtype, num_tokens, k), torch.rand(num_tokens, top_k)
    gate_up = create_contiguous(dtype, 5, 2 * 37, k, scale=k**-0.5)
    down = create_contiguous(dtype, 5, k, 37, scale=0.1)
    topk_ids = torch.rand(num_tokens, 5).topk(top_k).indices
    hidden = (
        fused.GATED_LINEAR.reference(x, None, 0, weight, None, activation) for weight in gate_up
    )
    expert_outputs = torch.stack([*map(fused.LINEAR.reference, hidden, down, [None] * 5)], 1)
    selected = expert_outputs.float()[torch.arange(num_tokens)[:, None], topk_ids]
    expected = (selected * topk_weights[..., None]).sum(1)
    actual = kernels.experts(x, topk_weights, topk_ids.int(), gate_up, down, activation)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(actual, expected.to(dtype), rtol=tolerance, atol=tolerance)
    if num_tokens:
        with pytest.raises(IndexError, match="topk_ids"):
            kernels.experts(x, topk_weights, topk_ids.int() + 5, gate_up, down, activation)


@settings(max_examples=20)
@given(st.sampled_from([1, 5, 70]), st.integers(1, 4), st.integers(1, 5))
def test_the_experts_of_two_ranks_add_up_to_all_experts(num_tokens, first_count, top_k):
    torch.manual_seed(num_tokens)
    x = create_contiguous(torch.float32, num_tokens, 40)
    topk_weights, topk_ids = torch.rand(num_tokens, 5).topk(top_k)
    weights = torch.randn(5, 32, 40) / 6, torch.randn(5, 40, 16) / 4
    expected = fused.EXPERTS.reference(x, topk_weights, topk_ids, *weights, "silu")
    for run_experts in kernels.experts, fused.EXPERTS.reference:
        total = 0
        for first, end in (0, first_count), (first_count, 5):
            local_ids = (topk_ids - first).where((first <= topk_ids) & (topk_ids < end), -1).int()
            total += run_experts(
                x, topk_weights, local_ids, *(w[first:end] for w in weights), "silu"
            )
        torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=20)
@given(dtypes, st.sampled_from([1, 5, 70]), widths, st.sampled_from(["silu", "swigluoai"]))
def test_moe_with_biases_matches_the_reference(dtype, num_tokens, n, activation):
    torch.manual_seed(n)
    x, (topk_weights, topk_ids) = create_strided(dtype, num_tokens, 40), torch.rand(70, 5).topk(2)
    routing = topk_weights[:num_tokens], topk_ids[:num_tokens].int()
    # Many of the products exceed the clamped SwiGLU's limit of 7.
    weights = create_contiguous(dtype, 5, 2 * n, 40), create_contiguous(dtype, 5, 40, n, scale=0.1)
    biases = create_contiguous(dtype, 5, 2 * n), create_contiguous(dtype, 5, 40)
    arguments = x, *routing, *weights, activation, *biases
    assert_tensors_close([kernels.experts(*arguments)], [fused.EXPERTS.reference(*arguments)])


@pytest.mark.parametrize("num_tokens", [3, 7, 40])
def test_nan_in_a_padding_token_stays_in_its_row(num_tokens):
    torch.manual_seed(0)
    x = create_contiguous(torch.bfloat16, num_tokens, 50)
    weight = create_contiguous(torch.bfloat16, 20, 50, scale=0.1)
    x[1] = math.nan
    check_kernel(
        fused.GATED_LINEAR, x, create_contiguous(torch.bfloat16, 50), EPS, weight, None, "silu"
    )


@given(dtypes, st.integers(0, 9), st.integers(1, 3), head_sizes, cache_orders, st.data())
def test_rope_and_kv_write_match_their_references(
    dtype, num_tokens, num_kv_heads, head_size, order, data
):
    torch.manual_seed(head_size)
    query = create_heads(dtype, num_tokens, 2 * num_kv_heads, head_size)
    key = create_heads(dtype, num_tokens, num_kv_heads, head_size)
    value = create_heads(dtype, num_tokens, num_kv_heads, head_size)
    block_size = data.draw(st.integers(1, 5))
    num_slots = num_tokens - data.draw(st.integers(0, num_tokens))
    slot_mapping = torch.randperm(9 * block_size)[:num_slots]
    slot_mapping[torch.rand(len(slot_mapping)) < 0.2] = -1
    shape = (9, num_kv_heads, block_size, 2 * head_size)

    actual = create_poisoned_cache(dtype, shape, order)
    expected = create_poisoned_cache(dtype, shape, order)
    kernels.kv_write(key, value, actual, slot_mapping)
    fused.KV_WRITE.reference(key, value, expected, slot_mapping)
    assert_identical(actual, expected)

    if head_size == 1:
        return
    num_pairs = head_size // 2 - data.draw(st.integers(0, head_size // 2 - 1))
    positions = torch.randint(20, (num_tokens,)) if data.draw(booleans) else None
    cos_sin_shape = (
        num_tokens if positions is None else 20,
        num_pairs * data.draw(st.integers(1, 2)),
    )
    table_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    cos = create_strided(table_dtype, *cos_sin_shape)
    sin = create_contiguous(table_dtype, *cos_sin_shape)
    norms = [create_contiguous(dtype, head_size) if data.draw(booleans) else None for _ in range(2)]
    if data.draw(booleans):
        norms = [create_contiguous(dtype, x.shape[1] * head_size) for x in (query, key)]
    elif data.draw(booleans):
        query, value = (create_strided(dtype, *x.shape) for x in (query, value))
        key = create_strided(dtype, num_tokens, num_kv_heads, 3 * head_size)[..., :head_size]
    rotation = (data.draw(booleans), 2 * num_pairs, data.draw(booleans))
    args = (
        RotaryInputs(query, key, value, cos, sin, positions, *norms),
        RotaryOptions(EPS, *rotation),
    )
    check_kernel(fused.ROPE_KV_WRITE, *args, NO_CACHE)

    actual = create_poisoned_cache(dtype, shape, order)
    expected = create_poisoned_cache(dtype, shape, order)
    _, rotated_key = kernels.rope_kv_write(*args, PagedCache(actual, slot_mapping))
    fused.KV_WRITE.reference(rotated_key, value, expected, slot_mapping)
    assert_identical(actual, expected)

    args = args[0], args[1]._replace(normalizes_value=True)
    actual, expected = (torch.zeros(shape, dtype=dtype) for _ in range(2))
    kernels.rope_kv_write(*args, PagedCache(actual, slot_mapping))
    fused.ROPE_KV_WRITE.reference(*args, PagedCache(expected, slot_mapping))
    assert_within_one_ulp(actual[..., head_size:], expected[..., head_size:])


@dataclass
class AttentionBatch:
    """Attention inputs in which everything that must not be read is poisoned."""

    requests: list[tuple[int, int]]  # Query and context lengths. A context of -1 marks padding.
    dtype: torch.dtype = torch.float32
    num_kv_heads: int = 2
    group_size: int = 3
    head_size: int = 24
    block_size: int = 4
    order: tuple[int, ...] = (0, 1, 2)
    window: int = 0
    soft_cap: float = 0.0
    has_sinks: bool = False
    span_length: int = 0  # Every other run of this many positions is bidirectional.

    def __post_init__(self):
        torch.manual_seed(self.head_size)
        lengths = [
            0 if context_len < 0 else query_len + context_len
            for query_len, context_len in self.requests
        ]
        query_start_loc = [0, *itertools.accumulate(query_len for query_len, _ in self.requests)]
        self.seq_lens = torch.tensor(lengths, dtype=torch.int32)
        self.query_start_loc = torch.tensor(query_start_loc, dtype=torch.int32)
        self.scale = 2 * self.head_size**-0.5
        self.query = create_heads(
            self.dtype, query_start_loc[-1] + 2, self.num_kv_heads * self.group_size, self.head_size
        )
        self.expected = torch.zeros(self.query.shape, dtype=self.dtype)
        self.sinks = None
        if self.has_sinks:
            self.sinks = 4 * create_contiguous(self.dtype, self.query.shape[1])
            self.sinks[1:2] = -math.inf
        self.key_ends = torch.zeros(len(self.query), dtype=torch.int32)

        block_counts = [math.ceil(length / self.block_size) for length in lengths]
        shape = (sum(block_counts) + 1, self.num_kv_heads, self.block_size, 2 * self.head_size)
        self.cache = create_poisoned_cache(self.dtype, shape, list(self.order))
        table_shape = len(block_counts), max(block_counts, default=0) + 2
        self.block_table = torch.full(table_shape, -1).int()[:, 1:]
        block_ids = torch.randperm(sum(block_counts)).split(block_counts)
        for index, (query_len, context_len) in enumerate(self.requests):
            if query_len == 0 or context_len < 0:
                continue
            first_visible = max(context_len - self.window + 1, 0) if self.window else 0
            visible = torch.arange(first_visible, context_len + query_len)
            entries = create_contiguous(
                self.dtype, len(visible), self.num_kv_heads, 2 * self.head_size
            )
            block_index, offset = visible // self.block_size, visible % self.block_size
            self.block_table[index, block_index] = block_ids[index][block_index].int()
            self.cache[block_ids[index][block_index], :, offset] = entries
            rows = slice(query_start_loc[index], query_start_loc[index + 1])
            if self.span_length:
                runs = visible[-query_len:] // self.span_length
                self.key_ends[rows] = (runs + 1) * self.span_length * (runs % 2)
            key_ends = self.key_ends[rows] - first_visible
            self.expected[rows] = self._compute_dense_attention(self.query[rows], entries, key_ends)

    def _compute_dense_attention(self, query, entries, key_ends):
        keys, values = entries.double().repeat_interleave(self.group_size, dim=1).chunk(2, dim=-1)
        scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * self.scale
        if self.soft_cap:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        positions = torch.arange(len(keys))
        distance = positions[-len(query) :, None] - positions
        is_masked = (distance < 0) & (positions >= key_ends[:, None])
        is_masked |= distance >= (self.window or len(keys))
        scores = scores.masked_fill(is_masked, -math.inf)
        if self.has_sinks:
            sinks = self.sinks.double()[:, None, None].expand(-1, len(query), 1)
            scores = torch.cat((scores, sinks), dim=-1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values)

    def run_kernel(self):
        """Return the output of the paged attention kernel."""
        output = create_heads(self.dtype, *self.query.shape).fill_(math.nan)
        layout = (self.block_table, self.query_start_loc, self.seq_lens)
        options = (self.scale, self.window, self.soft_cap)
        extras = self.sinks, self.key_ends if self.span_length else None
        kernels.paged_attention(self.query, self.cache, *layout, *options, output, *extras)
        return output


@given(
    requests=st.lists(
        st.tuples(st.integers(0, 4) | st.integers(5, 70), st.integers(-1, 2) | st.integers(0, 150)),
        max_size=4,
    ),
    dtype=dtypes,
    num_kv_heads=st.integers(1, 2),
    group_size=st.integers(1, 9),
    head_size=head_sizes,
    block_size=st.sampled_from([1, 3, 16, 128]),
    order=cache_orders,
    window=st.just(0) | st.integers(1, 100),
    soft_cap=st.sampled_from([0.0, 2.0, 50.0]),
    has_sinks=booleans,
    span_length=st.just(0) | st.integers(2, 60),
)
def test_paged_attention_matches_dense_attention(**options):
    batch = AttentionBatch(**options)
    assert_within_one_ulp(batch.run_kernel(), batch.expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 600, 2**40])
def test_paged_attention_matches_on_a_long_mixed_batch(dtype, window):
    batch = AttentionBatch(
        [(1, 1500), (2, -1), (2, 800), (0, 9), (1, 3), (200, 500)],
        dtype,
        window=window,
        has_sinks=window == 0,
        span_length=110 * (window == 600),
    )
    assert_within_one_ulp(batch.run_kernel(), batch.expected)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_results_do_not_depend_on_the_thread_count(dtype):
    batch = AttentionBatch([(1, 1500), (90, 20), (1, 3)])
    weight, norm = create_contiguous(dtype, 1010, 203), create_contiguous(dtype, 203)
    inputs = [create_contiguous(dtype, num_tokens, 203) for num_tokens in (1, 3, 5, 40, 300)]
    heads = create_heads(torch.float32, 300, 4, 32)
    cos_sin = create_contiguous(torch.float32, 300, 16)
    rotary = RotaryInputs(heads, heads, heads, cos_sin, cos_sin, None, None, None)

    def run_kernels(num_threads):
        torch.set_num_threads(num_threads)
        try:
            return [
                batch.run_kernel(),
                *(kernels.gated_linear(x, norm, EPS, weight, None, "silu") for x in inputs),
                kernels.add_norm(weight, weight, norm, EPS),
                kernels.silu_mul(weight[:, 1:]),
                kernels.rope_kv_write(rotary, RotaryOptions(EPS, False, 32, True), NO_CACHE),
            ]
        finally:
            torch.set_num_threads(1)

    expected = run_kernels(1)
    assert_identical(run_kernels(2), expected)
    assert_identical(run_kernels(3), expected)


def test_bad_slot_or_position_raises_before_writing():
    x, cos_sin, cache = torch.ones(2, 1, 4), torch.ones(5, 2), torch.zeros(2, 1, 3, 8)

    def run_rope(positions, slot_mapping):
        inputs = RotaryInputs(x, x, x, cos_sin, cos_sin, torch.tensor(positions), None, None)
        options = RotaryOptions(EPS, False, 4, False)
        kernels.rope_kv_write(inputs, options, PagedCache(cache, torch.tensor(slot_mapping)))

    with pytest.raises(IndexError, match="slot_mapping"):
        kernels.kv_write(x, x, cache, torch.tensor([0, 6]))
    with pytest.raises(IndexError, match="slot_mapping"):
        run_rope([0, 1], [0, 6])
    for position in (-1, 5):
        with pytest.raises(IndexError, match="positions"):
            run_rope([0, position], [0, 1])
    assert not cache.any()


@pytest.mark.parametrize(
    ("field", "index", "value", "error"),
    [
        ("block_table", (0, 1), -1, IndexError),
        ("block_table", (0, 1), 4, IndexError),
        ("seq_lens", 0, 1, ValueError),
        ("seq_lens", 0, 13, ValueError),
        ("query_start_loc", 0, -1, ValueError),
        ("query_start_loc", 1, 4, ValueError),
        ("query_start_loc", 2, 6, ValueError),
    ],
)
def test_bad_attention_layout_raises(field, index, value, error):
    batch = AttentionBatch([(2, 5), (1, 0)])
    getattr(batch, field)[index] = value
    with pytest.raises(error, match="paged_attention"):
        batch.run_kernel()


def test_tensors_with_an_unsupported_layout_or_dtype_are_rejected():
    x = torch.ones(4, 4)
    for inputs, weight, invalid_value in [
        (x, x.bfloat16(), "torch.bfloat16"),
        (x, x.T, "strides (1, 4)"),
        (x.T, x, "strides (1, 4)"),
        (x, torch.ones(4, 5), "(4, 5)"),
        (x, x.to("meta"), "meta"),
        (x.double(), x.double(), "torch.float64"),
    ]:
        with pytest.raises(ValueError, match=re.escape(invalid_value)):
            kernels.linear(inputs, weight, None)


def test_an_unsupported_isa_is_rejected():
    with pytest.raises(ValueError, match="'mmx'"):
        native.set_active_isa("mmx")


def test_the_matmul_token_limit_depends_on_dtype_and_isa():
    assert kernels.get_matmul_token_limit(torch.float64) == 0
    assert kernels.get_matmul_token_limit(torch.float32) in range(1, 512)
    if native.get_active_isa() == "portable":
        assert kernels.get_matmul_token_limit(torch.bfloat16) in range(8)
    if native.get_active_isa() == "avx512_bf16":
        assert kernels.get_matmul_token_limit(torch.bfloat16) is None

"""A packed copy holds every bit of its weight, and gives the same products."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cuda.operands import INTERPRETED, create_random, few_examples
from tests.support.cuda_kernels import run_kernel
from vllm_plugin.devices.cuda.kernels import packed_weights
from vllm_plugin.devices.cuda.kernels.packed_weights import EXCEPTION, get_copy, load_rows
from vllm_plugin.ops import fused

DTYPE = torch.bfloat16


@contextmanager
def use_copy(weight):
    """Make the kernels read a packed copy of `weight`, and yield it."""
    copy = packed_weights.allocate_copy(weight)
    packed_weights.pack_into(weight, copy)
    with patch.dict(packed_weights.packed_copies, {packed_weights.get_key(weight): copy}):
        yield copy


@triton.jit
def unpack_kernel(out, weight, copy, N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Store two rows per program, with their padding."""
    first_row = tl.program_id(0) * 2
    index = (first_row + tl.arange(0, 2))[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + index, load_rows(weight, copy, first_row, N, K, 2, BLOCK_K))


def unpack(weight, original):
    """Return the bits that the kernel decodes. It takes exceptions from `original`."""
    (row_count, width), block = weight.shape, triton.next_power_of_2(weight.size(1))
    out = weight.new_ones(row_count + row_count % 2, block, dtype=torch.float32)
    unpack_kernel[(len(out) // 2,)](out, original, tuple(get_copy(weight)), *weight.shape, block)
    assert not out[row_count:].any() and not out[:, width:].any()
    return (out[:row_count, :width].view(torch.int32) >> 16).to(torch.int16)


@few_examples
@given(seed=st.integers(0, 999), width=st.sampled_from([8, 72, 512]))
def test_every_bit_pattern_survives(seed, width):
    """Sorted patterns give rows within 16 exponents. Shuffled ones give mostly exceptions."""
    torch.manual_seed(seed)
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    start = seed * 61 % (len(patterns) - 5 * width)
    rows = patterns[start : start + 5 * width], patterns[torch.randperm(2**16)[: 2 * width]]
    extremes = torch.tensor([0.0, -0.0, 1e-40, float("inf"), float("nan"), 3e38, -3e38, 1.0])
    extremes = extremes.to(DTYPE).view(torch.int16).repeat_interleave(width)
    bits = torch.cat((*rows, extremes)).view(-1, width).to(create_random(DTYPE, 1).device)
    weight = bits.view(DTYPE)
    with use_copy(weight):
        assert torch.equal(unpack(weight, weight), bits)


def test_only_exceptions_are_read_from_the_original():
    torch.manual_seed(0)
    weight = create_random(DTYPE, 16, 4096, scale=0.02)
    weight[3, 17] = 0
    with use_copy(weight) as copy, patch.object(packed_weights, "CHUNK_ELEMENTS", 3 * 4096):
        packed_weights.pack_into(weight, copy)
        is_exception = (copy.words[:, 0] == EXCEPTION.value).repeat_interleave(8, 1)
        assert is_exception[3, 16:24].all() and is_exception.float().mean() < 0.003
        assert copy.words.nbytes == weight.nbytes * 3 // 4
        original = weight.where(is_exception, 7)
        assert torch.equal(unpack(weight, original), weight.view(torch.int16))


@pytest.mark.parametrize("width", [72, 1152] if INTERPRETED else [72, 1152, 2048, 4096, 14336])
def test_products_are_bit_identical(width):
    torch.manual_seed(0)
    row_count = 38 if INTERPRETED else 4098
    x, norm_weight = create_random(DTYPE, 1, width), create_random(DTYPE, width)
    weight, bias = create_random(DTYPE, row_count, width), create_random(DTYPE, row_count)
    weight[::5, 9] = 1e-9
    sandwich = x, x, norm_weight, None, norm_weight, 1e-6, "offset_rms", weight, "silu", True, None

    def compute_products():
        return (
            run_kernel(fused.NORM_LINEAR, x, norm_weight, 1e-6, weight, bias),
            run_kernel(fused.GATED_LINEAR, x, norm_weight, 1e-6, weight, None, "silu"),
            run_kernel(fused.LINEAR_ADD, x, weight, None, bias[None]),
            *(run_kernel(fused.SANDWICH_LINEAR, *sandwich) if width <= 4096 else ()),
        )

    expected = compute_products()
    with use_copy(weight) as copy:
        assert all(map(torch.equal, compute_products(), expected))
        copy.words[:, 1] ^= 1 << 15
        assert not any(map(torch.equal, compute_products()[:4], expected))

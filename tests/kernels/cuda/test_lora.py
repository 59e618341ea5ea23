"""The LoRA kernels, and the matmuls that add the adapters' term, against their references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cuda.operands import (
    DEVICE,
    INTERPRETED,
    assert_close,
    create_random,
    few_examples,
    norm_kinds,
    poison_allocations,
)
from tests.support.lora_operands import LoraLayer, create_lora_operands, lora_layers
from vllm_plugin.devices.cuda.kernels import lora
from vllm_plugin.ops import fused

half_dtypes, seeds = st.sampled_from([torch.float16, torch.bfloat16]), st.integers(0, 99)


def check_kernel(kernel, op, *arguments, min_rtol=0):
    """Compare `kernel` with the reference of `op`. A GPU's second launch takes the fast path."""
    for _ in range(1 if INTERPRETED else 2):
        with poison_allocations():
            assert_close(kernel(*arguments), op.reference(*arguments), min_rtol)


def check_products(layer, num_tokens, dtype, seed=0):
    """Check `lora_shrink` and `lora_expand` on random operands."""
    x, output, shrunk, slots, lora_a, lora_b = create_lora_operands(
        layer, num_tokens, dtype, DEVICE, seed
    )
    check_kernel(lora.shrink, fused.LORA_SHRINK, x, slots, lora_a)
    check_kernel(lora.expand, fused.LORA_EXPAND, output, shrunk, slots, lora_b, layer.slice_sizes)


@few_examples
@given(layer=lora_layers, num_tokens=st.sampled_from([1, 2, 19]), dtype=half_dtypes, seed=seeds)
def test_both_products_match_their_references(layer, num_tokens, dtype, seed):
    check_products(layer, num_tokens, dtype, seed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("num_tokens", [1, 19, lora.MAX_DECODE_TOKENS + 3])
def test_wide_rows_are_split_among_programs(num_tokens, dtype):
    check_products(LoraLayer(2 * lora.MIN_SPLIT_WIDTH + 50, (24,), 2), num_tokens, dtype, seed=1)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take minutes")
@pytest.mark.parametrize("num_tokens", [1, 16, 128, 2000])
def test_the_layers_of_an_8b_model(num_tokens):
    for layer in LoraLayer(4096, (4096, 1024, 1024), 8, 64), LoraLayer(14336, (4096,), 8, 64):
        check_products(layer, num_tokens, torch.bfloat16)


@pytest.mark.parametrize("form", ["norm", "gate", "residual"])
@few_examples
@given(
    layer=lora_layers,
    num_tokens=st.sampled_from([1, 1, 5, 16]),
    dtype=half_dtypes,
    norm_kind=norm_kinds,
    seed=seeds,
)
def test_a_fused_layer_matches_its_reference(form, layer, num_tokens, dtype, norm_kind, seed):
    if form == "gate":
        layer = layer._replace(slice_sizes=layer.slice_sizes[:1] * 2)
    x, output, _, *adapters = create_lora_operands(layer, num_tokens, dtype, DEVICE, seed)
    width, num_rows = layer.input_size, output.shape[1]
    norm_weight = None if form == "residual" else create_random(dtype, width)
    weight = create_random(dtype, num_rows, width, scale=width**-0.5)
    bias = create_random(dtype, num_rows) if seed % 2 else None
    epilogue = {"gate": ("silu", None, 1.0), "residual": (None, output, 0.5)}
    arguments = x, norm_weight, 1e-2, weight, bias, norm_kind, None, *adapters, layer.slice_sizes
    arguments += epilogue.get(form, (None, None, 1.0))
    # The norm's result and the first product are rounded to 16 bits.
    check_kernel(lora.linear, fused.LORA_LINEAR, *arguments, min_rtol=4e-3)

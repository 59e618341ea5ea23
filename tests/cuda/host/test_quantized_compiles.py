"""The matmul for 4-bit and block FP8 weights compiles for each GPU, and is safe to overlap."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cuda.host.ptx import disassemble_kernel
from tests.cuda.host.test_compiles import (
    LLAMA_8B,
    MATMUL_WEIGHT,
    OTHER_SHAPES,
    QWEN3_SMALL,
    assert_fits_device,
    assert_safe_to_overlap,
    record_compilations,
)
from tests.cuda.host.test_tilings import devices
from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.devices.cuda import quantized_linear
from vllm_plugin.devices.cuda.kernel_set import MIN_FP8_CAPABILITY
from vllm_plugin.devices.cuda.kernels import quantized_tilings
from vllm_plugin.devices.cuda.kernels.launch import NUM_COUNTERS
from vllm_plugin.devices.cuda.kernels.quantized_matmul import run_quantized_linear
from vllm_plugin.devices.cuda.kernels.quantized_tilings import QuantizedShape
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.block_fp8 import CUTLASS_OP, BlockFp8Weight
from vllm_plugin.ops.int4 import Int4Weight
from vllm_plugin.ops.quantized_linear import LinearEpilogue, LinearInput

BF16, slow = torch.bfloat16, pytest.mark.slow


def create_weight(layout, output_count, width, group_size=128, has_zeros=False, dtype=BF16):
    """Return an uninitialised weight."""
    if layout == "block_fp8":
        values = torch.empty(output_count, width, dtype=fused.FP8_DTYPE)
        return BlockFp8Weight(
            values, torch.empty(output_count // 128, width // 128), False, CUTLASS_OP
        )
    shapes = quantized_linear.get_int4_shapes(layout, width, output_count, width // group_size)
    dtypes = torch.int32, dtype, torch.int32 if layout == "marlin" else dtype
    words, scales, zeros = (torch.empty(x, dtype=y) for x, y in zip(shapes, dtypes, strict=True))
    return Int4Weight(words, scales, zeros if has_zeros else None, None, layout)


def compile_layer(capability, layout, shape, dtype=BF16, token_counts=(1, 5), **options):
    """Return the matmul kernels of a layer's three kinds of projection, for each token count."""
    hidden_size, mlp_size, num_heads, num_kv_heads, head_size = shape
    qkv_size = (num_heads + 2 * num_kv_heads) * head_size

    def allocate(*sizes):
        return torch.empty(sizes, dtype=dtype)

    with record_compilations(capability) as compiled:
        for count in token_counts:
            normed = LinearInput(allocate(count, hidden_size), allocate(hidden_size), 1e-6)
            for inputs, output_count, epilogue in [
                (normed, qkv_size, LinearEpilogue(allocate(qkv_size))),
                (normed, 2 * mlp_size, LinearEpilogue(None, "silu", True)),
                (
                    LinearInput(allocate(count, mlp_size)),
                    hidden_size,
                    LinearEpilogue(residual=normed.x),
                ),
            ]:
                weight = create_weight(
                    layout, output_count, inputs.x.size(1), dtype=dtype, **options
                )
                run_quantized_linear(inputs, weight, epilogue)
    return [kernel for kernel in compiled if kernel.name == "_quantized_kernel"]


def iter_cases():
    """Yield each GPU with each layout that vLLM can choose for it. Hopper's two are not slow."""
    for capability in GPU_PROPERTIES:
        layouts = ["marlin"] + ["machete"] * (capability == 90)
        for layout in layouts + ["block_fp8"] * (capability >= MIN_FP8_CAPABILITY):
            is_default = capability == 90 and layout != "marlin"
            yield pytest.param(capability, layout, LLAMA_8B, {}, marks=() if is_default else slow)
            zeros = {} if layout == "block_fp8" else {"has_zeros": True}
            groups = (
                {} if layout == "block_fp8" else {"group_size": 32 + 32 * (layout == "machete")}
            )
            for shape, options in (
                (OTHER_SHAPES["70B"], zeros | {"dtype": torch.float16}),
                (QWEN3_SMALL, zeros | groups),
            ):
                yield pytest.param(capability, layout, shape, options, marks=slow)


@pytest.mark.parametrize(("capability", "layout", "shape", "options"), list(iter_cases()), ids=str)
def test_the_kernels_fit_the_device_and_are_safe_to_overlap(capability, layout, shape, options):
    kernels = compile_layer(capability, layout, shape, **options)
    assert len(kernels) == 6
    for kernel in kernels:
        assert_fits_device(kernel, capability)
        if capability >= 90:
            assert {MATMUL_WEIGHT, "group_scales"} <= assert_safe_to_overlap(kernel)["prefetch"]


def count_loop_instructions(kernel):
    """Return the SASS instructions of the loop that has the tensor-core instructions."""
    sass = disassemble_kernel(kernel)
    jumps = re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass)
    loops = (sass[sass.index(f"{jump[1]}:") : jump.end()] for jump in jumps)
    return min(loop.count(";") for loop in loops if "MMA" in loop)


@pytest.mark.parametrize("layout", ["machete", "block_fp8", pytest.param("marlin", marks=slow)])
def test_a_weight_takes_few_instructions_at_one_token(layout):
    for kernel in compile_layer(90, layout, LLAMA_8B, token_counts=(1,)):
        (tile,) = (x for x in kernel.src.constants.values() if hasattr(x, "split_chunks"))
        weight_count = tile.weight_rows * tile.num_slices * tile.chunk_size
        # A layout conversion of the weights, or a repeated one of the input, exceeds this.
        assert count_loop_instructions(kernel) * 32 * kernel.metadata.num_warps < 3.3 * weight_count


@st.composite
def draw_shape(draw):
    """Draw a shape that the kernel supports."""
    layout = draw(st.sampled_from(list(quantized_tilings.SEGMENT_SHAPES)))
    group_sizes = {"block_fp8": [128], "machete": [64, 128], "marlin": [32, 64, 128]}[layout]
    sizes = 128 * draw(st.integers(1, 1000)), 128 * draw(st.integers(1, 256))
    max_tokens = draw(st.sampled_from(quantized_tilings.TOKEN_ENDPOINTS))
    return QuantizedShape(
        layout, max_tokens, *sizes, draw(st.sampled_from(group_sizes)), draw(st.booleans())
    )


@given(draw_shape(), devices)
def test_every_tiling_fits_the_device_and_covers_all_columns(shape, device):
    default = quantized_tilings.get_default_tiling(shape, device)
    for tiling in default, *quantized_tilings.list_tilings(shape, device):
        assert quantized_tilings.fits_device(shape, tiling, device)
        tile = quantized_tilings.get_tile_shape(shape, tiling, device)
        assert 0 <= tile.num_splits * tile.split_chunks - tile.num_chunks < tile.split_chunks
        assert tile.num_splits == 1 or shape.num_rows // tile.weight_rows <= NUM_COUNTERS


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"dtype": torch.float32}, "torch.float32"),
        ({"num_rows": 2 * NUM_TOKENS}, "more rows"),
        ({"group_size": 32}, "group_size=32"),
        ({"layout": "marlin", "group_size": 32}, None),
        ({"layout": "marlin", "output_count": 192}, "output_count=192"),
        ({"claimed_layout": "marlin"}, "shapes"),
        ({"claimed_layout": "tiled"}, "layout='tiled'"),
    ],
    ids=str,
)
def test_an_unsupported_call_is_declined_with_its_reason(gpu, changes, reason):
    options = {"layout": "machete", "output_count": 256, "width": 128, "dtype": BF16} | changes
    shape = options.pop("num_rows", NUM_TOKENS), options["width"]
    layout = options.pop("claimed_layout", options["layout"])
    words, scales, *_ = create_weight(**options)
    x, words, scales = (
        TensorSpec.from_shape(tuple(sizes), dtype, words.device)
        for sizes, dtype in (
            (shape, scales.dtype),
            (words.shape, words.dtype),
            (scales.shape, scales.dtype),
        )
    )
    arguments = (
        *LinearInput(x),
        words,
        scales,
        None,
        None,
        layout,
        *LinearEpilogue(None, "silu", True),
    )
    actual = quantized_linear.get_kernels(None)[fused.INT4_LINEAR].get_unsupported_reason(
        *arguments
    )
    assert actual is None if reason is None else reason in actual

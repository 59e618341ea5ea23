"""The attention kernels for FP8 caches and for verification compile, and are safe to overlap."""

import re

import pytest
import torch

from tests.cuda.host.test_compiles import (
    assert_kernels_are_valid,
    get_constants,
    record_compilations,
)
from tests.cuda.host.test_gemma4_compiles import allocate
from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.devices.cuda.kernels import attention, rotary
from vllm_plugin.devices.cuda.kernels.attention_tilings import WIDE_TILE
from vllm_plugin.ops.attention import DecodeBatch, Softmax
from vllm_plugin.ops.cache_format import CacheFormat
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.rotary import RotaryInputs, RotaryOptions

FP8 = CacheFormat(FP8_DTYPE, per_head_scales=True, quantizes_query=True)
# The query heads per KV head, the head size, the tokens per request, and further properties.
LAYERS = {
    "qwen3 in fp8": (2, 128, 1, {"cache_format": FP8}),
    "llama verifying 5": (4, 128, 5, {"has_norm": False}),
}
SLOW_LAYERS = {
    "qwen3 verifying 4": (2, 128, 4, {}),
    "qwen3-32b verifying 6 in fp8": (8, 128, 6, {"cache_format": FP8}),
    "gpt-oss verifying 16": (8, 64, 16, {"has_sinks": True, "window": 128}),
    "heads of 96 verifying 3": (1, 96, 3, {"window": 2047}),
    "heads of 256 verifying 4": (8, 256, 4, {}),
    "heads of 256 in fp8": (8, 256, 1, {"cache_format": FP8}),
    "heads of 512 in fp8": (8, 512, 1, {"cache_format": CacheFormat(FP8_DTYPE)}),
}


def create_arguments(
    group, head_size, query_len, cache_format=None, has_norm=True, has_sinks=False, window=0
):
    """Return the arguments of `rope_attention` for a layer with 8 KV heads."""
    heads = allocate(16, 8 * group + 16, head_size).split([8 * group, 8, 8], 1)
    indices, weight = allocate(16, dtype=torch.int64), allocate(head_size) if has_norm else None
    inputs = RotaryInputs(*heads, *allocate(9, head_size).chunk(2, -1), indices, weight, weight)
    options = RotaryOptions(1e-6, False, head_size, False, False, False, *cache_format or ())
    cache = allocate(2, 8, 16, 2 * head_size, dtype=options.cache_dtype or torch.bfloat16)
    table, seq_lens, starts = (allocate(*shape, dtype=torch.int32) for shape in ([4, 9], [4], [5]))
    scales = [allocate(8, dtype=torch.float32)] * 3 if cache_format else []
    optional = allocate(8 * group) if has_sinks else None, starts if query_len > 1 else None
    batch = DecodeBatch(cache, indices, table, seq_lens, *optional, *scales)
    softmax = Softmax(0.1, window, 0.0, has_sinks, query_len)
    return inputs, options, softmax, allocate(*heads[0].shape), batch


@pytest.mark.parametrize(
    ("capability", "layer"),
    [
        pytest.param(
            capability,
            layer,
            marks=() if capability == 90 and name in LAYERS else pytest.mark.slow,
            id=f"{capability}-{name}",
        )
        for capability in GPU_PROPERTIES
        for name, layer in (LAYERS | SLOW_LAYERS).items()
        if capability >= 89 or "fp8" not in name
    ],
)
def test_the_kernels_fit_the_device(capability, layer):
    inputs, options, *_, batch = arguments = create_arguments(*layer[:3], **layer[3])
    with record_compilations(capability) as compiled:
        attention.rope_attention(*arguments)
        if options.cache_dtype:
            rotary.rope_kv_write(inputs, options, batch.get_destination(shares_cache=False))
    assert_kernels_are_valid(compiled, capability)


@pytest.mark.parametrize(
    ("group", "head_size"),
    [(2, 128), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(4, 64), (16, 128), (1, 96)])],
)
def test_the_start_tilings_fit_hopper(group, head_size):
    arguments = create_arguments(group, head_size, 1)
    with record_compilations(90) as compiled:
        for tiling in attention.list_start_tilings(*arguments):
            attention.rope_attention(*arguments, tiling)
    assert_kernels_are_valid(compiled, 90)
    assert WIDE_TILE in {get_constants(kernel)["PLAN"].tile for kernel in compiled}


@pytest.mark.parametrize("capability", [90, pytest.param(89, marks=pytest.mark.slow)])
def test_the_e5m2_write_divides_exactly_and_saturates(capability):
    inputs, options, *_, batch = create_arguments(4, 128, 1, CacheFormat(torch.float8_e5m2))
    with record_compilations(capability) as compiled:
        rotary.rope_kv_write(inputs, options, batch.get_destination(shares_cache=False))
    assert_kernels_are_valid(compiled, capability)
    assert re.search(r"div\.rn\.f32.*cvt\.rn\.satfinite\.e5m2", compiled[0].asm["ptx"], re.DOTALL)


def test_request_counts_cause_no_recompilation(gpu):
    *arguments, batch = create_arguments(4, 128, 5, has_norm=False)
    for num_requests, num_blocks in (4, 9), (1, 1), (2, 16):
        table = allocate(4, num_blocks, dtype=torch.int32)
        changes = {"block_table": table, "seq_lens": batch.seq_lens[:num_requests]}
        attention.rope_attention(*arguments, batch._replace(**changes))
    assert len(attention.verify_kernel._kernel.device_caches[gpu.device][0]) == 1

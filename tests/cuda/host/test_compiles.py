"""Every kernel compiles for Ampere, Ada, Hopper and Blackwell, to code that is safe to overlap."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only
from triton.language.extra.cuda import gdc_wait
from triton.runtime import JITFunction

from tests.cuda.host.ptx import WAIT, disassemble_kernel, find_early_accesses
from tests.support.cuda_kernels import run_kernel
from tests.support.fake_gpu import GPU_PROPERTIES, FakeGpuDriver
from vllm_plugin.devices.cuda.kernel_set import MIN_FP8_CAPABILITY
from vllm_plugin.devices.cuda.kernels import attention
from vllm_plugin.devices.cuda.kernels.attention_tilings import MAX_TILE, get_default_tiling
from vllm_plugin.devices.cuda.kernels.launch import DeviceProperties, use_dependent_launch
from vllm_plugin.devices.cuda.kernels.tilings import TOKEN_ENDPOINTS
from vllm_plugin.ops import fused
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.rotary import RotaryInputs, RotaryOptions

# What a model's forward pass does not write. The interpreter's tests check the cache by address.
MATMUL_WEIGHT = "operands[1]"
WEIGHTS = {MATMUL_WEIGHT, "weight", "bias", "weight_scale", "input_scale", "sum_scale"}
WEIGHTS |= {"group_scales", "group_zeros"}
NORM_WEIGHTS = {"norm_weight", "norm_bias", "inner_weight", "query_weight", "key_weight"}
READ_ONLY_ARGUMENTS = {*WEIGHTS, *NORM_WEIGHTS, *fused.DecodeBatch._fields}
# The checks below select kernels by these names.
KERNEL_NAMES = {
    "_one_token_kernel",
    "_tensor_core_kernel",
    "_sandwich_kernel",
    "_rows_kernel",
    "_cos_sin_kernel",
    "_rope_kv_write_kernel",
    "decode_kernel",
    "verify_kernel",
}
MATMUL_OPS = {
    fused.LINEAR,
    fused.NORM_LINEAR,
    fused.GATED_LINEAR,
    fused.LINEAR_ADD,
    fused.FP8_LINEAR,
}
# Hidden size, intermediate size, query heads, KV heads and head size.
QWEN3_SMALL, LLAMA_8B = (1024, 3072, 16, 8, 128), (4096, 14336, 32, 8, 128)
LLAMA_1B = 2048, 8192, 32, 8, 64
OTHER_SHAPES = {
    "odd widths": (896, 4864, 14, 2, 64),
    "heads of 96": (3072, 8192, 32, 32, 96),
    "heads of 256": (2304, 9216, 8, 4, 256),
    "70B": (8192, 28672, 64, 8, 128),
    "an eighth of 70B": (8192, 3584, 8, 1, 128),
}


def iter_layer_calls(shape, dtype, token_counts, has_fp8, has_other_norms):
    """Yield each call of a layer: its number of launches, its op and its arguments."""
    hidden_size, mlp_size, num_heads, num_kv_heads, head_size = shape

    def allocate(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    qkv_size = (num_heads + 2 * num_kv_heads) * head_size
    norm_weight, scale = allocate(hidden_size), allocate(dtype=torch.float32)
    gate_up, down = allocate(2 * mlp_size, hidden_size), allocate(hidden_size, mlp_size)
    for num_tokens in token_counts:
        x, activated = allocate(num_tokens, hidden_size), allocate(num_tokens, mlp_size)
        norm = x, norm_weight, 1e-6
        yield 1, fused.NORM_LINEAR, *norm, allocate(qkv_size, hidden_size), allocate(qkv_size)
        yield 1, fused.GATED_LINEAR, *norm, gate_up, None, "silu"
        yield 1, fused.LINEAR_ADD, activated, down, None, x
        yield 1, fused.LINEAR, x, allocate(32003, hidden_size), None
        if has_other_norms:
            gelu_linear = *norm, gate_up, None, "gelu_tanh"
            yield 1 + (num_tokens > 1), fused.NORM_LINEAR, *gelu_linear, "layer", norm_weight
            yield 1, fused.GATED_LINEAR, *gelu_linear, "offset_rms"
            yield 1, fused.LINEAR_ADD, activated, down, None, x, 0.22
        if has_fp8:
            channel_scales = allocate(2 * mlp_size, 1, dtype=torch.float32)
            fp8_up = None, allocate(*gate_up.shape, dtype=FP8_DTYPE).t(), channel_scales, None
            fp8_down = scale, allocate(*down.shape, dtype=FP8_DTYPE).t(), scale, None
            # Quantisation is a separate launch, except for one token with a small K.
            counts = [1 if num_tokens == 1 and k <= 4096 else 2 for k in (hidden_size, mlp_size)]
            yield counts[0], fused.FP8_LINEAR, *norm, *fp8_up, "gelu", None
            yield counts[1], fused.FP8_LINEAR, activated, None, 0.0, *fp8_down, None, x
    yield 1, fused.RMS_NORM, x, norm_weight, 1e-6
    yield 1, fused.ADD_RMS_NORM, x, x, norm_weight, 1e-6
    yield 1, fused.ACT_MUL, allocate(5, 2 * mlp_size), "gelu_tanh"
    if has_other_norms:
        yield 1, fused.ADD_NORM, x, x, norm_weight, 1e-6, "offset_rms", None, 0.22, norm_weight
        sum_options = 1.0, norm_weight, allocate(1), x
        yield 1, fused.ADD_NORM, x, x, norm_weight, 1e-6, "layer", None, *sum_options
        yield 1, fused.NORM_ADD, x, x, norm_weight, 1e-6, "rms"
        yield 1, fused.ACTIVATE, activated, "gelu"
    if has_fp8:
        yield 1, fused.ADD_RMS_NORM_FP8, x, x, norm_weight, 1e-6, scale
        yield 1, fused.ACT_MUL_FP8, allocate(5, 2 * mlp_size), "silu", None

    head_counts = [num_heads, num_kv_heads, num_kv_heads]
    qkv = allocate(4, sum(head_counts), head_size).split(head_counts, 1)
    cos_sin = allocate(9, head_size).chunk(2, -1)
    indices, cache = allocate(4, dtype=torch.int64), allocate(2, num_kv_heads, 64, 2 * head_size)
    inputs = RotaryInputs(*qkv, *cos_sin, indices, allocate(head_size), allocate(head_size))
    rotary = *inputs, *RotaryOptions(1e-6, has_other_norms, head_size, False)
    yield 1, fused.ROPE_ANGLES, allocate(head_size // 2, dtype=torch.float32), indices, 1.0, dtype
    yield 1, fused.ROPE_KV_WRITE, *rotary, None, None
    yield 1, fused.ROPE_KV_WRITE, *rotary, cache, indices
    if has_other_norms:
        # Qwen3.5's strided query, and OLMo 2's norms over all heads with float32 tables.
        strided = inputs._replace(query=allocate(4, num_heads, 2 * head_size)[..., :head_size])
        tables = allocate(2, 4, head_size, dtype=torch.float32)
        spanning = RotaryInputs(*qkv, *tables, None, *(allocate(x[0].numel()) for x in qkv[:2]))
        variants = [(*each, *rotary[len(inputs) :]) for each in (strided, spanning)]
        yield from ((1, fused.ROPE_KV_WRITE, *each, cache, indices) for each in variants)
    if dtype != torch.float32:
        batch = cache, indices, allocate(4, 9, dtype=torch.int32), allocate(4, dtype=torch.int32)
        output = allocate(4, num_heads, head_size)
        for each in [*variants, rotary] if has_other_norms else [rotary]:
            yield 1, fused.ROPE_ATTENTION, *each, 0.1, 4096, 30.0, False, 1, output, *batch


@contextmanager
def record_compilations(capability):
    """Make each launch only compile for `capability`, and yield the list of the kernels."""
    compiled, original_run = [], JITFunction.run

    def compile_without_launch(kernel, *args, warmup, **kwargs):
        compiled.append(original_run(kernel, *args, warmup=True, **kwargs))

    with (
        patch.object(triton.runtime.driver, "_active", FakeGpuDriver(capability)),
        patch.object(JITFunction, "run", compile_without_launch),
    ):
        yield compiled


def compile_layer(capability, shape, dtype):
    """Compile each call of a layer of `shape` for `capability`, and return the kernels."""
    with record_compilations(capability) as compiled:
        token_counts = (1,) if dtype == torch.float32 else (1, 5)
        variants = token_counts, capability >= MIN_FP8_CAPABILITY, shape != LLAMA_8B
        for launch_count, op, *args in iter_layer_calls(shape, dtype, *variants):
            previous_count = len(compiled)
            run_kernel(op, *args)
            assert len(compiled) - previous_count == launch_count
    return compiled


def assert_fits_device(kernel, capability):
    """Assert that `kernel` fits shared memory, spills no register, and uses PDL where it exists."""
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= GPU_PROPERTIES[capability][1] * 1024
    # The sine of a huge angle takes some local memory.
    assert "STL" not in disassemble_kernel(kernel) or kernel.name == "_cos_sin_kernel", (
        "registers spill"
    )
    assert (WAIT in kernel.asm["ptx"]) == kernel.metadata.launch_pdl == (capability >= 90)
    assert not find_miscompiled_products(kernel)
    if kernel.name == "decode_kernel":
        assert_all_programs_are_resident(kernel, capability)


def find_miscompiled_products(kernel):
    """Return the shapes of the batched products for which Triton 3.6 and 3.8 emit wrong code.

    If a warp has several batches that are smaller than an instruction, their accumulators overlap.
    """
    shapes = re.findall(r"tt\.dot .*-> tensor<(\d+)x(\d+)x(\d+)xf32", kernel.asm["ttgir"])
    return [
        (batch_count, rows, columns)
        for batch_count, rows, columns in (map(int, shape) for shape in shapes)
        if batch_count > kernel.metadata.num_warps and (rows < 16 or columns < 8)
    ]


def get_constants(kernel):
    """Return the constexpr arguments of a compiled `kernel` by name."""
    return {kernel.src.fn.arg_names[i]: x for (i, *_), x in kernel.src.constants.items()}


def assert_all_programs_are_resident(kernel, capability):
    """Assert that shared memory holds as many decode programs as the split budget assumes."""
    num_sms, shared_kib = GPU_PROPERTIES[capability]
    head = get_constants(kernel)["HEAD"]
    device = DeviceProperties(capability, num_sms, shared_kib * 1024)
    resident_count = get_default_tiling(head.block * 2, device).programs_per_sm
    if get_constants(kernel)["PLAN"].tile > MAX_TILE:
        resident_count = 1
    # CUDA reserves 1 KiB for each program.
    assert (kernel.metadata.shared + 1024) * resident_count <= device.shared_bytes + 1024


def assert_safe_to_overlap(kernel):
    """Assert that `kernel` only loads read-only data before `gdc_wait`. Return those accesses."""
    early_accesses = find_early_accesses(kernel)
    assert early_accesses.keys() <= {"ld", "prefetch"}, "a store precedes gdc_wait"
    assert set().union(*early_accesses.values()) <= READ_ONLY_ARGUMENTS, "a load precedes gdc_wait"
    return early_accesses


def assert_loads_before_wait(kernel, early_accesses):
    """Assert that `kernel` starts loading its weights or KV cache before `gdc_wait`."""
    is_matmul = kernel.name in ("_one_token_kernel", "_sandwich_kernel", "_tensor_core_kernel")
    if is_matmul and MATMUL_WEIGHT not in early_accesses.get("prefetch", ()):
        assert MATMUL_WEIGHT in early_accesses["ld"]
        # Only weights are loaded with this policy, and the assembler must not have delayed any.
        before, _, after = disassemble_kernel(kernel).partition("ACQBULK")
        assert "LDG.E.EF.128" in before and "LDG.E.EF" not in after
    elif kernel.name == "_tensor_core_kernel":
        assert early_accesses["prefetch"] - {"norm_weight"} == {MATMUL_WEIGHT}
    elif kernel.name in ("decode_kernel", "verify_kernel"):
        assert "kv_cache" in early_accesses["prefetch"]
        plan = get_constants(kernel)["PLAN"]
        assert ("kv_cache" in early_accesses["ld"]) == plan.loads_first_tile


def assert_kernels_are_valid(kernels, capability):
    """Assert that each distinct one of `kernels` fits the device and is safe to overlap."""
    assert kernels
    for kernel in dict.fromkeys(kernels):
        assert kernel.name in KERNEL_NAMES
        assert_fits_device(kernel, capability)
        if capability >= 90:
            assert_loads_before_wait(kernel, assert_safe_to_overlap(kernel))


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        (80, QWEN3_SMALL, torch.bfloat16),
        pytest.param(89, LLAMA_8B, torch.float16, marks=pytest.mark.slow),
        (90, LLAMA_8B, torch.bfloat16),
        pytest.param(90, QWEN3_SMALL, torch.float32, marks=pytest.mark.slow),
        pytest.param(100, LLAMA_8B, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(120, QWEN3_SMALL, torch.bfloat16, marks=pytest.mark.slow),
        *(
            pytest.param(
                capability, shape, torch.bfloat16, marks=pytest.mark.slow, id=f"{capability}-{name}"
            )
            for name, shape in OTHER_SHAPES.items()
            for capability in (89, 90, 100, 120)
        ),
    ],
    ids=str,
)
def test_kernels_fit_the_device_and_are_safe_to_overlap(capability, shape, dtype):
    assert_kernels_are_valid(compile_layer(capability, shape, dtype), capability)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        (90, QWEN3_SMALL, torch.bfloat16),
        *(
            pytest.param(capability, shape, dtype, marks=pytest.mark.slow)
            for shape, dtype in ((LLAMA_1B, torch.float16), (LLAMA_8B, torch.bfloat16))
            for capability in GPU_PROPERTIES
        ),
    ],
    ids=str,
)
def test_matmuls_for_larger_batches_fit_the_device_and_are_safe_to_overlap(
    capability, shape, dtype
):
    has_fp8 = capability >= MIN_FP8_CAPABILITY and shape == LLAMA_8B
    with record_compilations(capability) as compiled:
        for _, op, *args in iter_layer_calls(shape, dtype, TOKEN_ENDPOINTS[2:], has_fp8, False):
            if op in MATMUL_OPS:
                run_kernel(op, *args)
    assert_kernels_are_valid(compiled, capability)


def test_dependent_launch_can_be_disabled(gpu):
    with (
        use_dependent_launch(False),
        patch.object(JITFunction, "run", autospec=True, return_value=None) as run,
    ):
        run_kernel(fused.SILU_MUL, torch.empty(2, 64))
    (function, *arguments), options = run.call_args
    kernel = function.run(*arguments, **options)
    assert not kernel.metadata.launch_pdl and "griddepcontrol" not in kernel.asm["ptx"]


def unsafe_kernel(weight, x, out, VIOLATION: tl.constexpr):
    """Add `weight` and `x`, breaking the rule for `gdc_wait` that `VIOLATION` names."""
    column = tl.arange(0, 128)
    value = tl.load(weight + column)
    if VIOLATION == "reads":
        value += tl.load(tl.where(tl.program_id(0) > 0, x, weight) + column)
    if VIOLATION == "writes":
        tl.store(out + column, value)
    if VIOLATION != "skips" or tl.program_id(0) > 0:
        gdc_wait()
    tl.store(out + column, value + tl.load(x + column))


@pytest.mark.parametrize("violation", ["reads", "writes", "skips"])
def test_the_ptx_check_finds_each_kind_of_violation(gpu, violation):
    def compile_variant(violation):
        return triton.jit(unsafe_kernel).warmup(*torch.empty(3, 128), violation, grid=(1,))

    assert assert_safe_to_overlap(compile_variant("none")) == {"ld": {"weight"}}
    with pytest.raises(AssertionError, match="precedes gdc_wait"):
        assert_safe_to_overlap(compile_variant(violation))


def test_the_fast_path_passes_the_addresses_and_values_of_the_first_launch(gpu, monkeypatch):
    launches = []
    monkeypatch.setattr(gpu, "launcher_cls", lambda *_: lambda *args: launches.append(args))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(attention.decode_kernel, "_compiled", {})
    *_, (_, op, *args) = iter_layer_calls(QWEN3_SMALL, torch.bfloat16, (1,), False, True)
    partials = torch.empty(1)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: partials)
    for _ in range(2):
        run_kernel(op, *args)
    # The three arguments after the kernel's metadata are Triton's launch metadata and hooks.
    first, second = (launch[:6] + launch[9:] for launch in launches)
    assert all(type(address) is int for address in second[7])
    assert tree_map_only(torch.Tensor, torch.Tensor.data_ptr, first) == second


def test_the_count_and_the_block_table_stride_cause_no_recompilation(gpu):
    *_, (_, op, *args, _, seq_lens) = iter_layer_calls(
        QWEN3_SMALL, torch.bfloat16, (1,), False, True
    )
    for num_requests, num_blocks in (4, 9), (1, 1), (2, 16):
        run_kernel(op, *args, torch.empty(4, num_blocks).int(), seq_lens[:num_requests])
    assert len(attention.decode_kernel._kernel.device_caches[gpu.device][0]) == 1

"""The rules under CUDA's token limits and shape limits, with each op running its reference."""

import re
from dataclasses import replace

import pytest
import torch
import triton
from torch.nn.functional import dropout, gelu, linear, silu

from tests.support.dense_operands import (
    DYNAMIC_DIMS,
    WIDTH,
    add_rms_norm,
    create_operands,
    rms_norm,
)
from tests.support.fake_gpu import FakeGpuDriver
from tests.support.graphs import LARGE, SMALL, assert_tensors_close, fuse_function, get_cpu_kernels
from tests.support.moving_output_op import copy_to_new_address
from vllm_plugin.devices.cuda.kernel_set import create_kernel_set
from vllm_plugin.ops import fused
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.report import NO_MATCH_REASON


@pytest.fixture
def fuse_for_cuda(configure, monkeypatch):
    """Yield `fuse_function` for a Hopper's kernel set, in which each op runs its reference."""
    monkeypatch.setattr(triton.runtime.driver, "_active", FakeGpuDriver())
    cuda_kernels = create_kernel_set(configure(dtype="bfloat16"))
    table = {op: replace(kernel, run=op.reference) for op, kernel in cuda_kernels.kernels.items()}
    kernels = replace(cuda_kernels, device_type="cpu", kernels=table)
    original_kernels = get_cpu_kernels()
    kernels.install("CPU")
    yield lambda *args, **options: fuse_function(*args, kernels=kernels, **options)
    original_kernels.install("CPU")


def create_mlp(activation, chunked=False):
    """Return a gated MLP with `activation`. It splits with `chunk` if `chunked`, or else slices."""

    def run_layer(x, residual, norm_weight, weight, gate_up_weight):
        gate_up = linear(rms_norm(x, norm_weight, 1e-2, None), gate_up_weight)
        gate, up = (
            gate_up.chunk(2, dim=-1) if chunked else (gate_up[..., :WIDTH], gate_up[..., WIDTH:])
        )
        return (residual + dropout(linear(up * activation(gate), weight), 0.1, False),)

    return run_layer


ACTIVATIONS = {"gelu": gelu, "gelu_tanh": lambda x: gelu(x, approximate="tanh"), "silu": silu}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_gated_activation_is_fused(fuse_for_cuda, activation, chunked):
    large_matches = {"rms_norm": 1, "silu_mul" if activation == "silu" else "gelu_mul": 1}
    for compile_range, expected in (
        (SMALL, {"gated_linear": 1, "linear_add": 1}),
        (LARGE, large_matches),
    ):
        result = fuse_for_cuda(
            create_mlp(ACTIVATIONS[activation], chunked),
            create_operands(),
            DYNAMIC_DIMS,
            compile_range=compile_range,
        )
        assert result.matches == expected
        assert_tensors_close(result.run(), result.run_unfused())


def test_the_blackwell_skinny_gemm_is_fused(fuse_for_cuda):
    gemm = torch.ops.vllm.cuda_skinny_unquantized_gemm

    def run_layer(x, residual, norm_weight, weight, gate_up_weight):
        gate, up = gemm(rms_norm(x, norm_weight, 1e-2, None), gate_up_weight).chunk(2, dim=-1)
        residual = residual + gemm(silu(gate) * up, weight)
        return gemm(rms_norm(residual, norm_weight, 1e-2, None), gate_up_weight), gemm(x, weight)

    small = fuse_for_cuda(run_layer, create_operands(), DYNAMIC_DIMS)
    assert small.matches == {"gated_linear": 1, "linear_add": 1, "norm_linear": 1, "linear": 1}
    assert_tensors_close(small.run(), small.run_unfused())
    large = fuse_for_cuda(run_layer, create_operands(), DYNAMIC_DIMS, compile_range=LARGE)
    assert large.module.code.count("ops.vllm.cuda_skinny_unquantized_gemm") == 4


def test_an_all_reduce_prevents_linear_add(fuse_for_cuda):
    """A custom op replaces the all-reduce between each matmul and its residual add."""

    def run_shard(x, residual, norm_weight, weight, gate_up_weight):
        x, residual = add_rms_norm.default(
            copy_to_new_address(linear(x, weight)), residual, norm_weight, 1e-2, None
        )
        gate_up = linear(x, gate_up_weight)
        x = copy_to_new_address(linear(silu(gate_up[..., :WIDTH]) * gate_up[..., WIDTH:], weight))
        x, residual = add_rms_norm.default(x, residual, norm_weight, 1e-2, None)
        return linear(x, gate_up_weight), residual

    result = fuse_for_cuda(run_shard, create_operands(), DYNAMIC_DIMS)
    assert result.matches == {"linear": 3, "gated_linear": 1, "add_rms_norm": 2}
    assert_tensors_close(result.run(), result.run_unfused())


def test_a_matmul_with_k_above_the_kernel_limit_is_declined(fuse_for_cuda):
    args = torch.randn(2, 32784), torch.randn(4, 32784)
    result = fuse_for_cuda(lambda x, weight: (linear(x, weight),), args, {0: 0})
    assert not result.matches
    assert re.match("limit: .*32768", result.declined["linear"])


def test_a_matmul_with_more_rows_than_tokens_is_declined(fuse_for_cuda):
    args = torch.randn(5, 64), torch.randn(4, 8)
    result = fuse_for_cuda(lambda x, weight: (linear(x.view(-1, 8), weight),), args, {0: 0})
    assert not result.matches
    assert result.declined["linear"].startswith("limit")


def test_a_norm_before_a_pointwise_op_is_left_to_inductor(fuse_for_cuda):
    def run_layer(x, residual, norm_weight, weight, gate_up_weight):
        return (linear(residual[None] + rms_norm(x, norm_weight, 1e-2, None)[None], weight),)

    result = fuse_for_cuda(run_layer, create_operands(), DYNAMIC_DIMS, compile_range=LARGE)
    assert not result.matches
    assert "Inductor" in result.declined["rms_norm"]


def create_fp8_operands(is_static, per_channel):
    """Return the result of `create_operands` with FP8 weights, their scales and an input scale."""
    x, residual, norm_weight, weight, gate_up_weight = create_operands()
    scales = [
        torch.rand((len(w), 1) if per_channel else ()) / 100 + 0.01
        for w in (weight, gate_up_weight)
    ]
    weights = [(weight * 100).to(FP8_DTYPE).t() for weight in (weight, gate_up_weight)]
    return x, residual, norm_weight, *weights, *scales, torch.tensor(0.004) if is_static else None


def run_fp8_linear(x, weight, weight_scale, input_scale, bias=None):
    """Quantise `x` and multiply it by the FP8 `weight`, as an unfused FP8 layer does."""
    values, scale = fused.FP8_QUANTIZE.target(x.reshape(-1, WIDTH), input_scale)
    return fused.FP8_MATMUL.target(values, weight, scale, weight_scale, x.dtype, bias)


def run_fp8_layer(
    x, residual, norm_weight, weight, gate_up_weight, weight_scale, gate_up_scale, scale
):
    """Run an output projection, a gated MLP and the next layer's projection, all in FP8."""
    x, residual = add_rms_norm.default(
        run_fp8_linear(x, weight, weight_scale, scale), residual, norm_weight, 1e-2, None
    )
    gate_up = run_fp8_linear(x, gate_up_weight, gate_up_scale, scale)
    x = run_fp8_linear(
        gelu(gate_up[..., :WIDTH]) * gate_up[..., WIDTH:], weight, weight_scale, scale, norm_weight
    )
    residual = residual + x
    return run_fp8_linear(
        rms_norm(residual, norm_weight, 0.5, None), gate_up_weight, gate_up_scale, scale
    ), residual


@pytest.mark.parametrize(("is_static", "per_channel"), [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("compile_range", "expected"),
    [
        (SMALL, {"fp8_linear_add": 2, "fp8_gated_linear": 1, "fp8_linear": 1}),
        (LARGE, {"add_rms_norm_fp8": 2, "act_mul_fp8": 1}),
    ],
    ids=["small", "large"],
)
def test_the_compile_range_selects_the_fp8_rules(
    fuse_for_cuda, is_static, per_channel, compile_range, expected
):
    result = fuse_for_cuda(
        run_fp8_layer,
        create_fp8_operands(is_static, per_channel),
        DYNAMIC_DIMS,
        compile_range=compile_range,
    )
    assert result.matches == expected
    assert_tensors_close(result.run(), result.run_unfused())


def share_quantized_input(
    x, residual, norm_weight, weight, gate_up_weight, weight_scale, gate_up_scale, scale
):
    """Pass one quantised input to two matmuls."""
    values, token_scale = fused.FP8_QUANTIZE.target(x, scale)
    layers = (weight, weight_scale), (gate_up_weight, gate_up_scale)
    return [fused.FP8_MATMUL.target(values, w, token_scale, s, x.dtype, None) for w, s in layers]


def compute_input_scale(
    x, residual, norm_weight, weight, gate_up_weight, weight_scale, gate_up_scale, scale
):
    """Compute the static input scale in the graph."""
    return (run_fp8_linear(x, weight, weight_scale, residual.abs().max() / 448),)


def use_row_major_weight(
    x, residual, norm_weight, weight, gate_up_weight, weight_scale, gate_up_scale, scale
):
    """Multiply by an FP8 weight that is not column-major."""
    return (run_fp8_linear(x, weight.t(), weight_scale, scale),)


def change_result_dtype(
    x, residual, norm_weight, weight, gate_up_weight, weight_scale, gate_up_scale, scale
):
    """Request a float16 result for a float32 input."""
    values, token_scale = fused.FP8_QUANTIZE.target(x, scale)
    return (fused.FP8_MATMUL.target(values, weight, token_scale, weight_scale, torch.half, None),)


@pytest.mark.parametrize(
    ("run_layer", "reason_prefix"),
    [
        (share_quantized_input, "outside user"),
        (compute_input_scale, "a weight is computed in the graph"),
        (use_row_major_weight, "layout"),
        (change_result_dtype, "dtype"),
    ],
)
def test_an_unsafe_fp8_rewrite_is_declined(fuse_for_cuda, run_layer, reason_prefix):
    result = fuse_for_cuda(run_layer, create_fp8_operands(True, True), DYNAMIC_DIMS)
    assert not result.matches
    assert result.declined["fp8_linear"].startswith(reason_prefix)
    assert_tensors_close(result.run(), result.run_unfused())


def create_cos_sin(
    dtype=torch.bfloat16, sine_scale=1.5, sine_dtype=None, returns_intermediate=False
):
    """Return a function that computes RoPE's cos and sin as Transformers does."""

    def compute_cos_sin(positions, frequencies):
        half = positions[..., None].float() * frequencies.to(device="cpu", dtype=torch.float)
        full = torch.cat((half, half), dim=-1)
        cos, sin = full.cos() * 1.5, full.sin() * sine_scale
        tables = cos.to(dtype=dtype), sin.to(dtype=sine_dtype or dtype)
        return (*tables, full) if returns_intermediate else tables

    return compute_cos_sin


@pytest.mark.parametrize(
    ("options", "reason_prefix"),
    [
        ({}, None),
        ({"dtype": torch.float32}, None),
        ({"sine_scale": 1.0}, NO_MATCH_REASON),
        ({"sine_dtype": torch.float16}, "dtype"),
        ({"returns_intermediate": True}, "outside user"),
    ],
)
def test_rope_cos_sin_is_fused_or_declined(fuse_for_cuda, options, reason_prefix):
    args = torch.tensor([[5, 0, 131071]]), torch.logspace(0, -4, 12)
    result = fuse_for_cuda(create_cos_sin(**options), args, {0: 1})
    assert result.matches == ({} if reason_prefix else {"rope_angles": 1})
    assert result.declined.get("rope_angles", "").startswith(reason_prefix or "")
    assert_tensors_close(result.run(), result.run_unfused())

"""The rules that fuse an all-reduce with the norm after it, on a group of two equal ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear
from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from tests.support.dense_operands import rms_norm
from tests.support.graphs import (
    LARGE,
    SMALL,
    assert_tensors_close,
    fuse_function,
    get_cpu_kernels,
)
from tests.support.marks import cpu_only
from tests.support.vendor_quantizers import define_vendor_quantizers
from vllm_plugin.ops import fused
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.kernel_set import Kernel
from vllm_plugin.ops.quantized_outputs import dequantize_groups

pytestmark = cpu_only
GROUP_NAME, NUM_TOKENS, WIDTH, EPS = "two equal ranks", 5, 64, 1e-2
add_rms_norm = torch.ops.vllm_ir.fused_add_rms_norm.maybe_inplace
RULES = "all_reduce_norm", "quantized_all_reduce_norm"


@pytest.fixture(autouse=True)
def _register_group(monkeypatch):
    group = SimpleNamespace(_all_reduce_out_place=lambda x: 2 * x)
    monkeypatch.setitem(parallel_state._groups, GROUP_NAME, lambda: group)
    with define_vendor_quantizers():
        yield


def all_reduce(x):
    return torch.ops.vllm.all_reduce(x, group_name=GROUP_NAME)


def fuse_layer(run_layer, compile_range=SMALL, only=RULES, dtype=torch.float32):
    """Fuse `run_layer(x, residual, norm_weight, weight, scale)`, with the CPU's other kernels."""
    torch.manual_seed(0)
    shapes = (NUM_TOKENS, WIDTH), (NUM_TOKENS, WIDTH), (WIDTH,), (WIDTH, WIDTH)
    operands = [*(torch.randn(shape, dtype=dtype) for shape in shapes), torch.tensor([0.3])]
    ops = fused.ALL_REDUCE_NORM, fused.QUANTIZED_ALL_REDUCE_NORM
    table = {op: Kernel(op.reference, range_endpoints=(16,)) for op in ops}
    kernels = replace(get_cpu_kernels(), kernels=get_cpu_kernels().kernels | table)
    options = {"compile_range": compile_range, "only": only, "kernels": kernels}
    return fuse_function(run_layer, operands, {0: 0, 1: 0}, **options)


def run_native(x, residual, norm_weight, weight, scale):
    for _ in range(2):
        x, residual = add_rms_norm(all_reduce(linear(x, weight)), residual, norm_weight, EPS, None)
    return x, residual


def run_gemma(x, residual, norm_weight, weight, scale):
    return add_rms_norm(all_reduce(x * 3), residual, norm_weight.float() + 1.0, EPS, None)


def run_transformers(x, residual, norm_weight, weight, scale):
    x, residual = x[None], residual[None]
    for _ in range(2):
        residual = residual + all_reduce(linear(x, weight))
        x = rms_norm(residual, norm_weight, EPS, None)
    return (residual + x,)


def run_shared_expert(x, residual, norm_weight, weight, scale):
    routed = linear(x, weight)
    routed += x
    return add_rms_norm(all_reduce(routed).view(-1, WIDTH), residual, norm_weight, EPS, None)


@pytest.mark.parametrize(
    ("run_layer", "count"),
    [(run_native, 2), (run_gemma, 1), (run_transformers, 2), (run_shared_expert, 1)],
)
def test_each_form_is_fused_up_to_the_token_limit(run_layer, count):
    result = fuse_layer(run_layer, only=None)  # The later rules must respect the overwritten input.
    assert result.matches.get("all_reduce_norm") == count, result.declined["all_reduce_norm"]
    assert "vllm.all_reduce" not in result.module.code
    assert_tensors_close(result.run(), result.run_unfused())
    assert "16" in fuse_layer(run_layer, LARGE).declined["all_reduce_norm"]


def reduce_an_input(x, residual, norm_weight, weight, scale):
    return add_rms_norm(all_reduce(x.view(-1, WIDTH)), residual, norm_weight, EPS, None)


def read_an_alias_afterwards(x, residual, norm_weight, weight, scale):
    partial = linear(x, weight)
    alias = partial[:, :3]
    return *add_rms_norm(all_reduce(partial), residual, norm_weight, EPS, None), alias + 1


def return_the_reduced_rows(x, residual, norm_weight, weight, scale):
    reduced = all_reduce(linear(x, weight))
    return *add_rms_norm(reduced, residual, norm_weight, EPS, None), reduced


def reduce_strided_rows(x, residual, norm_weight, weight, scale):
    partial = torch.cat([x, x], 1)[:, :WIDTH]
    return add_rms_norm(all_reduce(partial), residual, norm_weight, EPS, None)


@pytest.mark.parametrize(
    ("run_layer", "reason"),
    [
        (reduce_an_input, "mutation"),
        (read_an_alias_afterwards, "outside user"),
        (return_the_reduced_rows, "outside user"),
        (reduce_strided_rows, "layout"),
    ],
)
def test_a_near_miss_is_declined(run_layer, reason):
    result = fuse_layer(run_layer)
    assert result.matches == {}
    assert result.declined["all_reduce_norm"].startswith(reason)


def multiply_in_fp8(normed, weight, scale):
    values, scales = fused.FP8_QUANTIZE.target(normed, scale)
    operands = weight.to(FP8_DTYPE).t(), scales, torch.ones(1), normed.dtype, None
    return fused.FP8_MATMUL.target(values, *operands)


def quantize_to_nvfp4(normed, weight, scale):
    multiplier = scale.new_ones(())
    return dequantize_groups(*_custom_ops.scaled_fp4_quant(normed, scale), multiplier, "nvfp4")


def create_native_quantizer():
    with set_current_vllm_config(VllmConfig()):
        quantizer = QuantFP8(True, GroupShape.PER_TENSOR)
    return lambda normed, weight, scale: quantizer.forward_native(normed, scale)[0].float()


@pytest.mark.parametrize(
    ("create_consumer", "rule"),
    [
        (lambda: multiply_in_fp8, "quantized_all_reduce_norm"),
        (create_native_quantizer, "quantized_all_reduce_norm"),
        (lambda: quantize_to_nvfp4, "quantized_all_reduce_norm"),
        (lambda: lambda x, weight, _: multiply_in_fp8(x, weight, None), "all_reduce_norm"),
        (lambda: lambda x, *rest: multiply_in_fp8(x, *rest) + x, "all_reduce_norm"),
    ],
    ids=["fp8", "vLLM's fp8", "nvfp4", "dynamic fp8", "a second user"],
)
def test_a_static_quantisation_is_fused_too(create_consumer, rule):
    consume = create_consumer()

    def run_layer(x, residual, norm_weight, weight, scale):
        x, residual = add_rms_norm(all_reduce(linear(x, weight)), residual, norm_weight, EPS, None)
        return consume(x, weight, scale), residual

    result = fuse_layer(run_layer, dtype=torch.float16)
    assert result.matches == {rule: 1}
    for actual, expected in zip(result.run(), result.run_unfused(), strict=True):
        # A few elements are rounded the other way.
        assert (actual - expected).abs().mean() < 0.01 * expected.abs().mean()

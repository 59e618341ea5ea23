"""The rules for 4-bit and block FP8 weights match what vLLM's own kernel classes call."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional
from vllm.platforms import current_platform

from tests.support.graphs import SMALL, fuse_function, fuse_trace, get_cpu_kernels, trace_function
from tests.support.marks import cpu_only
from tests.support.quantized_layers import create_block_fp8_layer, create_int4_layer
from tests.support.vendor_matmuls import define_vendor_ops
from vllm_plugin.compiler.self_check import SelfCheck, find_fused_calls
from vllm_plugin.ops import block_fp8, fused
from vllm_plugin.ops.kernel_set import Kernel, KernelSet

pytestmark = cpu_only

WIDTH, DTYPE, vllm_ir = 256, torch.bfloat16, torch.ops.vllm_ir
OPS = fused.INT4_LINEAR, fused.BLOCK_FP8_LINEAR
KERNELS = KernelSet("cpu", {op: Kernel(op.reference) for op in OPS}, frozenset())


@pytest.fixture(autouse=True, scope="module")
def vendor_ops():
    """Let vLLM's CUDA layers run on the CPU."""
    is_cuda_alike = patch.object(type(current_platform), "is_cuda_alike", lambda _: True)
    KERNELS.install("CPU")  # The CPU's own 4-bit kernel reads another layout.
    with define_vendor_ops(), is_cuda_alike, torch.no_grad():
        yield
    get_cpu_kernels().install("CPU")


def int4(layout, group_size=128, has_zeros=False, has_bias=False):
    """Return the prefix of the rule names, and a function from an output count to a layer."""
    options = group_size, has_zeros, has_bias, DTYPE
    return "int4", lambda count: create_int4_layer(layout, count, WIDTH, *options)


def fp8(vendor_op, has_bias=False):
    """Return the same as `int4`, for block FP8."""
    create = partial(create_block_fp8_layer, vendor_op, width=WIDTH, has_bias=has_bias, dtype=DTYPE)
    return "block_fp8", create


def create_inputs():
    """Return rows, a residual and a norm's weight."""
    return [torch.randn(shape, dtype=DTYPE) for shape in ((5, WIDTH), (5, WIDTH), WIDTH)]


def assert_results_close(actual, expected, rtol):
    """Compare two lists of tensors, relative to each one's largest magnitude."""
    for output, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(output, reference, rtol=0, atol=rtol * reference.abs().max())


def run_block(layers, x, residual, norm_weight):
    """Run a decoder layer's four matmuls and a GELU layer. Each of `layers` is a function."""
    output, gate_up, down, projection, expansion = layers
    x, residual = vllm_ir.fused_add_rms_norm.default(output(x), residual, norm_weight, 0.05, None)
    x = gate_up(x.view(1, -1, WIDTH))
    residual = residual + down(functional.silu(x[..., :WIDTH]) * x[..., WIDTH:]).view(-1, WIDTH)
    x = projection(vllm_ir.rms_norm.default(residual, norm_weight.float() + 1.0, 0.05, None))
    return functional.gelu(expansion(x)), residual


@pytest.mark.parametrize(
    ("prefix", "create_layer"),
    [
        int4("machete"),
        int4("machete", 64, has_zeros=True, has_bias=True),
        int4("marlin", -1, has_bias=True),
        int4("marlin", 32, has_zeros=True),
        fp8(block_fp8.CUTLASS_OP),
        fp8(block_fp8.CUTLASS_OP, has_bias=True),
    ],
)
def test_every_matmul_of_a_layer_is_fused(prefix, create_layer):
    torch.manual_seed(0)
    layers = [create_layer(factor * WIDTH) for factor in (1, 2, 1, 1, 1)]
    inputs, functions = create_inputs(), [layer.run for layer in layers]
    result = fuse_function(
        lambda *x: run_block(functions, *x), inputs, {0: 0, 1: 0}, kernels=KERNELS
    )
    counts = {"linear_add": 2, "gated_linear": 1, "gelu_linear": 1, "linear": 1}
    assert result.matches == {f"{prefix}_{name}": count for name, count in counts.items()}
    assert "_C." not in result.module.code and "empty" not in result.module.code
    assert "rms_norm" not in result.module.code
    rtol = 0.02 if prefix == "int4" else 0.1
    assert_results_close(result.run(), result.run_unfused(), rtol)
    dense = [partial(functional.linear, weight=x.weight.to(DTYPE), bias=x.bias) for x in layers]
    assert_results_close(result.run(), run_block(dense, *inputs), rtol)
    assert SelfCheck(KERNELS).check_calls({SMALL: find_fused_calls(result.module.graph)}, {}) == {}


@pytest.mark.parametrize(
    "vendor_op", [block_fp8.DEEP_GEMM_OP, block_fp8.TRTLLM_OP, block_fp8.FLASHINFER_OP]
)
def test_each_of_vllms_block_fp8_matmuls_is_matched(vendor_op):
    layer, (x, *_) = fp8(vendor_op, has_bias=True)[1](WIDTH), create_inputs()
    with torch.library._scoped_library("vllm", "FRAGMENT") as library:
        # Tracing runs the op once, and its library needs a GPU.
        result = None if vendor_op == block_fp8.DEEP_GEMM_OP else x
        library.impl(vendor_op, lambda *_: result, "CPU", allow_override=True)
        traced = trace_function(lambda x: (layer.run(x),), [x], {0: 0})
    result = fuse_trace(*traced, kernels=KERNELS)
    assert result.matches == {"block_fp8_linear": 1}
    assert_results_close(result.run(), [x @ layer.weight.T.to(DTYPE) + layer.bias], 0.06)


def test_a_bias_is_not_fused_if_the_product_is_read_before_it_is_added():
    layer = int4("machete", has_bias=True)[1](WIDTH)

    def run_layer(x):
        product = layer.kernel.apply_weights(layer.layer, x)
        copy = product.clone()
        return product.add_(layer.bias).view(-1, WIDTH) + x, copy

    result = fuse_function(run_layer, create_inputs()[:1], {0: 0}, kernels=KERNELS)
    assert result.matches == {"int4_linear": 1}
    assert_results_close(result.run(), result.run_unfused(), 0.02)

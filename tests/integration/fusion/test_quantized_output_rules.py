"""Each input quantisation of vLLM's matmuls is fused into the norm or the activation before it."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.platforms import current_platform

from tests.support.graphs import LARGE, fuse_function
from tests.support.marks import cpu_only
from tests.support.vendor_quantizers import define_vendor_quantizers
from vllm_plugin.compiler.inductor import compile_piece
from vllm_plugin.compiler.self_check import SelfCheck, find_fused_calls
from vllm_plugin.fx.nodes import get_op_name, is_unfused_pointwise
from vllm_plugin.fx.values import NUM_TOKENS
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelSet

pytestmark = cpu_only

WIDTH, vllm_ir = 384, torch.ops.vllm_ir
NORM_OPS = fused.ADD_RMS_NORM, fused.ADD_NORM, fused.RMS_NORM, fused.NORM, fused.QUANTIZED_NORM
GATE_OPS = fused.SILU_MUL, fused.ACT_MUL, fused.SIGMOID_MUL, fused.FP8_QUANTIZE
OPS = *NORM_OPS, *GATE_OPS, fused.QUANTIZED_ACT_MUL, fused.QUANTIZED_SIGMOID_MUL
KERNELS = KernelSet("cpu", {op: Kernel(op.reference) for op in OPS}, frozenset())


@pytest.fixture(autouse=True, scope="module")
def cuda_ops():
    """Define vLLM's CUDA ops for the CPU."""
    with define_vendor_quantizers():
        yield


def quantize_groups(x, _scale, group_size=128, use_ue8m0=False, **layout):
    options = {"dtype": fused.FP8_DTYPE, "use_ue8m0": use_ue8m0}
    return fp8_utils.per_token_group_quant_fp8(x, group_size, **options, **layout)


QUANTIZERS = {
    "group": quantize_groups,
    "cutlass group": partial(quantize_groups, column_major_scales=True),
    "deepgemm group": partial(
        quantize_groups, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=True
    ),
    "fp8": lambda x, _: fused.FP8_QUANTIZE.target(x, None),
    "static fp8": lambda x, scale: fused.FP8_QUANTIZE.target(x, scale),
    "int8": lambda x, _: _custom_ops.scaled_int8_quant(x.contiguous())[:2],
    "static int8": lambda x, scale: (_custom_ops.scaled_int8_quant(x, scale)[0], scale.view(1, 1)),
    "nvfp4": lambda x, scale: _custom_ops.scaled_fp4_quant(x, scale),
}


def add_natively(x, residual, weight):
    return vllm_ir.fused_add_rms_norm.default(x, residual, weight, 0.05, None)


def add_separately(x, residual, weight):
    return vllm_ir.rms_norm.default(total := x + residual, weight, 0.05, None), total


def normalize_only(x, residual, weight):
    return (vllm_ir.rms_norm.default(x, weight, 0.05, None),)


def normalize_twice(x, residual, weight):
    """Compute Gemma's norms around a residual addition."""
    inner = vllm_ir.rms_norm.default(x, weight.float() + 1.0, 0.05, None)
    return add_natively(inner, residual, weight.float() + 1.0)


def share_result(normalize, *inputs):
    """Also return the norm's result, which the gates of a Gated DeltaNet layer read."""
    normed, *others = normalize(*inputs)
    return normed, normed, *others


def gate_rows(activation, x, residual, weight):
    gate, up = torch.cat([x, residual], 1).chunk(2, -1)
    return (activation(gate) * up,)


def gate_heads(x, residual, weight):
    gate = torch.cat([residual, x], 1).view(-1, 4, WIDTH // 2)[..., : WIDTH // 4]
    return (x * torch.sigmoid(gate.reshape(-1, WIDTH)),)


# Each producer's function, and the rule that makes it a fused op.
PRODUCERS = {
    "native add": (add_natively, "add_rms_norm"),
    "separate add": (add_separately, "add_rms_norm"),
    "unused sum": (lambda *inputs: add_natively(*inputs)[:1], "add_rms_norm"),
    "norm": (normalize_only, "rms_norm"),
    "sandwich": (normalize_twice, "sandwich_norm"),
    "shared add": (partial(share_result, add_natively), "add_rms_norm"),
    "shared norm": (partial(share_result, normalize_only), "rms_norm"),
    "silu": (partial(gate_rows, functional.silu), "silu_mul"),
    "gelu": (partial(gate_rows, functional.gelu), "gelu_mul"),
    "sigmoid": (gate_heads, "sigmoid_mul"),
}


def dequantize(values, scales):
    """Return the rows that a result of `QUANTIZERS` stands for, up to NVFP4's multiplier."""
    if values.dtype == torch.uint8:
        values = nvfp4.break_fp4_bytes(values, torch.float32)
        scales = nvfp4.convert_swizzled_to_linear(scales, *values.shape, 16)[
            :, : values.size(1) // 16
        ]
    scales = torch.atleast_2d(scales.float())
    return values.float() * scales.repeat_interleave(values.size(1) // scales.size(1), 1)


def fuse_block(produce, quantize, width=WIDTH, scale=0.05):
    """Fuse the quantisation of `produce(x, residual, weight)[0]`, and check the results."""

    def run_block(x, residual, weight, scale):
        rows, *others = produce(x, residual, weight)
        return *quantize(rows.view(-1, width), scale), *others

    torch.manual_seed(0)
    arguments = [torch.randn(shape).half() for shape in ((5, WIDTH), (5, WIDTH), WIDTH)]
    with torch.no_grad(), patch.object(type(current_platform), "is_cuda_alike", lambda _: True):
        arguments.append(torch.tensor([scale]))
        result = fuse_function(run_block, arguments, {0: 0, 1: 0}, kernels=KERNELS)
    actual, expected = result.run(), result.run_unfused()
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    # Only the unfused graph rounds to float16 before it quantises, which moves a few values.
    rows, expected_rows = dequantize(*actual[:2]), dequantize(*expected[:2])
    assert torch.isclose(rows, expected_rows, rtol=4e-3, atol=0).float().mean() > 0.95
    torch.testing.assert_close(actual[2:], expected[2:], rtol=4e-3, atol=4e-3)
    return result


@pytest.mark.parametrize(
    ("producer", "quantizer", "rule"),
    [
        ("native add", "group", "add_rms_norm_group_fp8"),
        ("separate add", "cutlass group", "add_rms_norm_group_fp8"),
        ("shared add", "cutlass group", "add_rms_norm_group_fp8"),
        ("norm", "deepgemm group", "rms_norm_group_fp8"),
        ("shared norm", "int8", "quantized_norm"),
        ("native add", "int8", "quantized_norm"),
        ("unused sum", "static int8", "quantized_norm"),
        ("native add", "nvfp4", "quantized_norm"),
        ("sandwich", "fp8", "quantized_norm"),
        ("norm", "static fp8", "quantized_norm"),
        ("silu", "deepgemm group", "quantized_act_mul"),
        ("silu", "int8", "quantized_act_mul"),
        ("silu", "nvfp4", "silu_mul_nvfp4"),
        ("gelu", "nvfp4", "quantized_act_mul"),
        ("sigmoid", "static fp8", "quantized_sigmoid_mul"),
        ("sigmoid", "cutlass group", "quantized_sigmoid_mul"),
    ],
)
def test_a_producer_and_its_quantisation_become_one_op(producer, quantizer, rule):
    produce, first_rule = PRODUCERS[producer]
    result = fuse_block(
        produce, QUANTIZERS[quantizer], scale=64.0 if quantizer == "nvfp4" else 0.05
    )
    assert result.matches == {first_rule: 1, rule: 1}
    nodes = [node for node in result.module.graph.nodes if get_op_name(node) != "cat"]
    assert sum("::" in (get_op_name(node) or "") for node in nodes) == 1
    assert not any(map(is_unfused_pointwise, nodes))  # Or Inductor would compile the piece.
    calls = {LARGE: find_fused_calls(result.module.graph)}
    assert SelfCheck(KERNELS).check_calls(calls, {}) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("producer", "quantizer"), [("shared add", "deepgemm group"), ("silu", "int8")]
)
def test_inductor_keeps_the_writes_and_the_strides(configure, producer, quantizer):
    """It compiles a piece that also has a pointwise op, such as the bias of a block FP8 layer."""
    result = fuse_block(PRODUCERS[producer][0], QUANTIZERS[quantizer])
    compiled, _ = compile_piece(result.module, LARGE, {NUM_TOKENS: 5}, configure())
    actual, expected = compiled(*result.inputs), result.run()
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    torch.testing.assert_close([x.float() for x in actual], [x.float() for x in expected])


def read_before_quantizing(x, residual, weight):
    normed, total = add_natively(x, residual, weight)
    return normed, normed.abs(), total


@pytest.mark.parametrize(
    ("produce", "quantize", "width", "reason"),
    [
        (add_natively, partial(quantize_groups, group_size=64), WIDTH, "nothing of this form"),
        (add_natively, quantize_groups, 128, "width"),
        (read_before_quantizing, quantize_groups, WIDTH, "outside user"),
        (add_natively, partial(_custom_ops.scaled_fp4_quant, padded_n=448), WIDTH, "layout"),
        (partial(share_result, PRODUCERS["silu"][0]), QUANTIZERS["int8"], WIDTH, "outside user"),
    ],
    ids=["group size", "other width", "earlier reader", "padded columns", "shared activation"],
)
def test_a_near_miss_keeps_vllms_op(produce, quantize, width, reason):
    result = fuse_block(produce, quantize, width, scale=64.0)
    assert len(result.matches) == 1 and "torch.ops._C." in result.module.code
    reasons = [
        text for rule, text in result.declined.items() if "quantized" in rule or "group" in rule
    ]
    assert any(reason in text for text in reasons), reasons


@pytest.mark.parametrize("quantizer", ["deepgemm group", "nvfp4"])
def test_the_self_check_finds_wrong_scales(quantizer):
    def reverse_scales(*arguments):
        fused.QUANTIZED_NORM.reference(*arguments)
        arguments[-3].copy_(arguments[-3].flip(1) * 2)

    graph = fuse_block(add_natively, QUANTIZERS[quantizer], scale=64.0).module.graph
    kernels = KernelSet("cpu", {fused.QUANTIZED_NORM: Kernel(reverse_scales)}, frozenset())
    failures = SelfCheck(kernels).check_calls({LARGE: find_fused_calls(graph)}, {})
    assert "differs from its reference" in failures["quantized_norm"]

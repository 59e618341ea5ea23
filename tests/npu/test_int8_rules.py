"""The rules that fuse a norm's bias and a static offset into the NPU's quantising kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.npu import test_rules as rules
from vllm_plugin.compiler.check_inputs import get_sample_specs
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.ops import fused, int8
from vllm_plugin.ops.kernel_set import Kernel, KernelSet

NORMS = [rules.apply_fused_norm, rules.apply_unfused_norm]


def fuse_quantization(source, offset, width, dtype, bias_shape):
    """Return the fused graph and its float32 result. An `offset` of None quantises per token."""
    torch.manual_seed(0)
    columns = width // 2 if source is rules.apply_activation else width
    shapes = [(rules.NUM_TOKENS, width)] * 2 + [(width,), bias_shape or ()]
    args = [rules.create_random(*shape, dtype=dtype) for shape in shapes]
    static_operands = (
        torch.full((columns,), 1 / 32, dtype=int8.get_static_scale_dtype(dtype)),
        torch.full((1,), 32.0),
        torch.full((columns,), offset or 0, dtype=int8.get_offset_dtype(dtype)),
        torch.full((1,), float(offset or 0)),
    )
    args += [operand.npu() for operand in static_operands]

    def quantize_output(x, residual, weight, bias, scale, inverse, shift, scalar, ops=rules.splice):
        values, residual_sum = source(x, residual, weight)
        values = values + bias if bias_shape else values
        if offset is None:
            return *ops.dynamic_quantize(values), residual_sum
        return ops.quantize(values, scale, inverse, shift, scalar), residual_sum

    expected = quantize_output(*(x.cpu().float() for x in args), ops=int8)
    return rules.fuse_on_npu(quantize_output, args, {0: 0, 1: 0}), expected


@settings(max_examples=16)
@given(
    st.sampled_from([*NORMS, rules.apply_activation]),
    st.none() | st.integers(-100, 100),
    st.integers(16, 200).map(lambda n: 2 * n),
    st.sampled_from(rules.DTYPES),
)
def test_a_bias_and_an_offset_are_fused(source, offset, width, dtype):
    is_norm = source in NORMS
    graph, expected = fuse_quantization(source, offset, width, dtype, (width,) if is_norm else None)
    suffix = "dynamic_quantize" if offset is None else "quantize"
    assert graph.matches == {f"{'add_rms_norm' if is_norm else 'silu_mul'}_{suffix}": 1}
    rules.assert_quantized_close(graph, expected)


@pytest.mark.parametrize(
    ("offset", "rule"), [(-20, "add_rms_norm_quantize"), (None, "add_rms_norm_dynamic_quantize")]
)
def test_an_addend_that_is_not_a_vector_is_declined(offset, rule):
    graph, expected = fuse_quantization(NORMS[0], offset, 64, torch.float16, (1,))
    assert rule not in graph.matches and "shape" in graph.declined[rule]
    rules.assert_quantized_close(graph, expected)


@pytest.mark.parametrize("dtype", rules.DTYPES)
@pytest.mark.parametrize(
    ("op", "ignored"),
    [
        (fused.QUANTIZE, "offset"),
        (fused.ADD_RMS_NORM_QUANTIZE, "offset"),
        (fused.ADD_RMS_NORM_QUANTIZE, "bias"),
        (fused.ADD_RMS_NORM_DYNAMIC_QUANTIZE, "bias"),
        (fused.SILU_MUL_QUANTIZE, "scalar_offset"),
        (fused.GROUPED_INT8_LINEAR, "correction"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_self_check_detects_an_ignored_operand(op, ignored, dtype):
    kernel, index = rules.KERNELS.kernels[op].run, op.parameters.index(ignored)

    def ignore_operand(*args):
        return kernel(*args[:index], torch.zeros_like(args[index]), *args[index + 1 :])

    def find_failures(run):
        self_check = SelfCheck(KernelSet("npu", {op: Kernel(run)}, frozenset()))
        call = op.name, get_sample_specs(op, dtype, torch.device("npu"))
        return self_check.run_cases(list(self_check.create_cases(call, 1, 17, {})))

    assert find_failures(kernel) == {}
    assert "differs" in find_failures(ignore_operand)[op.name]

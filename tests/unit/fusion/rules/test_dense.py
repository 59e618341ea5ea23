"""The norm, activation and matmul rules: each fuses and preserves the results, or declines."""

import functools
import re

import pytest
import torch
from torch.nn.functional import linear, silu

from tests.support.dense_operands import (
    DYNAMIC_DIMS,
    WIDTH,
    add_rms_norm,
    create_operands,
    rms_norm,
    silu_mul,
)
from tests.support.graphs import (
    LARGE,
    SMALL,
    assert_tensors_close,
    clone_tensors,
    fuse_function,
    fuse_trace,
    get_cpu_kernels,
    trace_function,
)
from vllm_plugin.devices.cpu import kernels
from vllm_plugin.devices.cpu.kernel_set import create_kernel_set
from vllm_plugin.ops import fused
from vllm_plugin.ranges import TokenRange


def run_native_layer(x, residual, norm_weight, weight, gate_up_weight):
    """Run the ops between two attention calls as vLLM's own models do."""
    x, residual = add_rms_norm.maybe_inplace(
        linear(x, weight), residual, norm_weight.data, 1e-2, None
    )
    x = linear(silu_mul(linear(x, gate_up_weight)), weight, norm_weight)
    x, residual = add_rms_norm.maybe_inplace(x, residual, norm_weight.data, 0.5, None)
    return linear(x, gate_up_weight), residual


def run_transformers_layer(x, residual, norm_weight, weight, gate_up_weight):
    """Run the ops between two attention calls as Transformers does, with a batch dimension."""

    def apply_linear(x, weight):
        return linear(x.view(-1, WIDTH), weight).view(1, x.shape[1], -1)

    residual = residual[None] + apply_linear(x[None], weight)
    x = apply_linear(
        silu_mul(apply_linear(rms_norm(residual, norm_weight, 1e-2, None), gate_up_weight)), weight
    )
    residual = residual + x
    return apply_linear(rms_norm(residual, norm_weight, 0.5, None), gate_up_weight), residual


@functools.cache
def trace_layer(run_layer, dtype):
    """Return the trace of `run_layer` and its inputs, cached because tracing is slow."""
    return trace_function(run_layer, create_operands(dtype), DYNAMIC_DIMS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("run_layer", [run_native_layer, run_transformers_layer])
@pytest.mark.parametrize(
    ("compile_range", "expected"),
    [
        (SMALL, {"linear_add": 2, "gated_linear": 1, "norm_linear": 1}),
        (TokenRange(5, 5), {"linear_add": 2, "gated_linear": 1, "norm_linear": 1}),
        (LARGE, {"add_rms_norm": 2, "silu_mul": 1}),
    ],
    ids=["small", "one size", "large"],
)
def test_the_compile_range_selects_the_rules(dtype, run_layer, compile_range, expected):
    args = create_operands(dtype)
    result = fuse_trace(*trace_layer(run_layer, dtype), compile_range=compile_range)
    assert result.matches == expected
    with torch.profiler.profile() as profile:
        outputs = result.run()
    assert_tensors_close(outputs, run_layer(*clone_tensors(args)))
    # Check the executed ops, since a GraphModule runs its old code until it is recompiled.
    executed = {event.key: event.count for event in profile.key_averages()}
    assert {rule: executed[f"splice::{rule}"] for rule in expected} == expected
    assert not [name for name in executed if name.startswith(("vllm_ir::", "aten::silu"))]
    if compile_range == LARGE:
        max_tokens = get_cpu_kernels().kernels[fused.NORM_LINEAR].max_tokens
        assert str(max_tokens) in result.declined["norm_linear"].split()


def test_matmul_kernels_that_are_never_faster_have_max_tokens_zero(monkeypatch):
    monkeypatch.setattr(kernels, "get_matmul_token_limit", lambda dtype: 0)
    table = create_kernel_set(torch.float16).kernels
    # A quantised layer has no other matmul, so its kernel serves every token count.
    dense_ops = table.keys() - {fused.INT4_LINEAR, fused.W8A8_LINEAR}
    assert {table[op].max_tokens for op in dense_ops if "linear" in op.name} == {0}


def return_norm_output(x, residual, norm_weight, weight, gate_up_weight):
    """Return the norm's output, which `norm_linear` would not produce."""
    normed = rms_norm(x, norm_weight, 1e-2, None)
    return linear(normed, weight), normed


def return_gate(x, residual, norm_weight, weight, gate_up_weight):
    """Return the activated gate, which `silu_mul` would not produce."""
    gate_up = linear(x, gate_up_weight)
    gate = silu(gate_up[..., :WIDTH])
    return gate * gate_up[..., WIDTH:], gate


def read_sum_before_norm(x, residual, norm_weight, weight, gate_up_weight):
    """Read the residual sum between the add and the norm."""
    residual_sum = x + residual
    doubled = residual_sum * 2
    return rms_norm(residual_sum, norm_weight, 1e-2, None), doubled


def write_input_through_view(x, residual, norm_weight, weight, gate_up_weight):
    """Mutate a view of the norm's input before the matmul."""
    normed = rms_norm(x, norm_weight, 1e-2, None)
    x[:1].mul_(3)
    return (linear(normed, weight),)


def assign_to_input(x, residual, norm_weight, weight, gate_up_weight):
    """Mutate the matmul's input with `__setitem__` before the add."""
    product = linear(x, weight)
    x[0] = 1
    return (product + residual,)


def write_input_as_out(x, residual, norm_weight, weight, gate_up_weight):
    """Mutate the matmul's input as an `out` argument before the add."""
    product = linear(x, weight)
    torch.neg(residual, out=x)
    return (product + residual,)


def reshape_in_place(x, residual, norm_weight, weight, gate_up_weight):
    """Change the shape of a view in place."""
    product = linear(x, weight)
    alias = product.view(-1, WIDTH)
    alias.unsqueeze_(0)
    return linear(product, weight) + residual, alias


def write_weight(x, residual, norm_weight, weight, gate_up_weight):
    """Mutate the weight before the matmul."""
    weight.mul_(2)
    return (linear(x, weight) + residual,)


def compute_norm_weight(x, residual, norm_weight, weight, gate_up_weight):
    """Compute the norm's weight in the graph."""
    return (linear(rms_norm(x, norm_weight + 1, 1e-2, None), weight),)


def transpose_weight(x, residual, norm_weight, weight, gate_up_weight):
    """Multiply by a weight that is not contiguous."""
    return (linear(x, weight.t()) + residual,)


def use_strided_columns(x, residual, norm_weight, weight, gate_up_weight):
    """Multiply an input whose last dimension has a stride of 2."""
    return (linear(linear(x, gate_up_weight)[:, ::2], weight) + residual,)


def broadcast_residual(x, residual, norm_weight, weight, gate_up_weight):
    """Add a residual of one row."""
    return (linear(x, weight) + norm_weight,)


def add_float64_residual(x, residual, norm_weight, weight, gate_up_weight):
    """Add a float64 residual to a float32 product."""
    return (linear(x, weight) + residual.double(),)


def activate_in_float64(x, residual, norm_weight, weight, gate_up_weight):
    """Apply the gated activation in float64, for which there is no kernel."""
    return (silu_mul(linear(x, gate_up_weight).double()),)


def normalize_per_head(x, residual, norm_weight, weight, gate_up_weight):
    """Normalise each half of a row separately."""
    return (rms_norm((x + residual).view(-1, 2, WIDTH // 2), None, 1e-2, None),)


@pytest.mark.parametrize(
    ("run_layer", "rule", "reason_pattern"),
    [
        (return_norm_output, "norm_linear", "outside user"),
        (return_gate, "silu_mul", "outside user"),
        (read_sum_before_norm, "add_rms_norm", "outside user"),
        (write_input_through_view, "norm_linear", "mutation"),
        (assign_to_input, "linear_add", "mutation"),
        (write_input_as_out, "linear_add", "mutation"),
        (reshape_in_place, "linear_add", "mutation"),
        (write_weight, "linear_add", "mutation"),
        (compute_norm_weight, "norm_linear", "a weight is computed in the graph"),
        (transpose_weight, "linear_add", "layout"),
        (use_strided_columns, "linear_add", "layout"),
        (broadcast_residual, "linear_add", ".*residual.*broadcast"),
        (add_float64_residual, "linear_add", "dtype"),
        (activate_in_float64, "silu_mul", "dtype"),
        (normalize_per_head, "add_rms_norm", ".*width"),
    ],
)
def test_an_unsafe_rewrite_is_declined(run_layer, rule, reason_pattern):
    args = create_operands()
    result = fuse_function(run_layer, args, DYNAMIC_DIMS, only=[rule])
    assert result.matches == {}
    assert re.match(reason_pattern, result.declined[rule])
    assert "splice" not in result.module.code
    assert_tensors_close(result.run(), run_layer(*clone_tensors(args)))


def test_a_rule_falls_back_to_a_smaller_match():
    def run_layer(x, residual, norm_weight, weight, gate_up_weight):
        normed = rms_norm(x, norm_weight, 1e-2, None)
        return silu_mul(linear(normed, gate_up_weight)), normed

    args = create_operands()
    result = fuse_function(run_layer, args, DYNAMIC_DIMS)
    assert result.matches == {"gated_linear": 1, "rms_norm": 1}
    assert_tensors_close(result.run(), run_layer(*args))


def test_a_mutation_without_users_is_not_erased():
    def run_layer(x, residual, norm_weight, weight, gate_up_weight):
        y = linear(x, weight) + residual
        y[:1].mul_(2)
        return (y,)

    args = create_operands()
    result = fuse_function(run_layer, args, DYNAMIC_DIMS)
    assert result.matches == {"linear_add": 1}
    assert_tensors_close(result.run(), run_layer(*args))


def test_a_splitting_op_is_not_fused():
    result = fuse_function(
        run_transformers_layer, create_operands(), DYNAMIC_DIMS, splitting_ops=["vllm_ir::rms_norm"]
    )
    assert "splitting_ops" in result.declined["norm_linear"]
    assert result.module.code.count("vllm_ir.rms_norm") == 2

"""The rules for layers with adapters, and the removal of the adapters from a trace."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.support.graphs import assert_tensors_close, fuse_trace, get_cpu_kernels, trace_function
from tests.support.lora_operands import LoraLayer, create_lora_operands
from tests.support.marks import cpu_only
from vllm_plugin.compiler.lora_variants import remove_lora_ops
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel

pytestmark = cpu_only
WIDTH, vllm_ir = 64, torch.ops.vllm_ir
SLICE_SIZES = (WIDTH,), (WIDTH, WIDTH), (WIDTH,), (WIDTH, 16, 16)


def run_layer(x, weight, adapters, slice_sizes, adapter_input=None):
    """Run a linear layer as vLLM's does, and add `adapters` unless they are None."""
    output = functional.linear(x.view(-1, WIDTH), weight).view(*x.shape[:-1], -1)
    if adapters is None:
        return output
    slots, lora_a, lora_b = adapters
    shrunk = fused.LORA_SHRINK.target(x if adapter_input is None else adapter_input, slots, lora_a)
    return fused.LORA_EXPAND.target(output, shrunk, slots, lora_b, slice_sizes)


def run_block(x, residual, norm_weight, layers):
    """Run the four matmuls from a decoder layer's attention to the next one's."""
    output, gate_up, down, qkv = (
        partial(run_layer, weight=weight, adapters=adapters, slice_sizes=sizes)
        for (weight, adapters), sizes in zip(layers, SLICE_SIZES, strict=True)
    )
    x, residual = vllm_ir.fused_add_rms_norm.default(output(x), residual, norm_weight, 0.05, None)
    gates = gate_up(x)
    x = down(functional.silu(gates[..., :WIDTH]) * gates[..., WIDTH:])
    x, residual = vllm_ir.fused_add_rms_norm.default(x, residual, norm_weight, 0.05, None)
    return qkv(x), residual


def create_arguments(batch_shape=(), has_adapters=True):
    """Return the seeded arguments of `run_block` for five tokens."""
    layers = []
    for seed, sizes in enumerate(SLICE_SIZES):
        adapters = create_lora_operands(LoraLayer(WIDTH, sizes), 5, torch.float32, seed=seed)[3:]
        layers.append((torch.randn(sum(sizes), WIDTH) / 8, adapters if has_adapters else None))
    return [*torch.randn(2, *batch_shape, 5, WIDTH).unbind(), torch.randn(WIDTH), layers]


def fuse_with_lora_kernel(trace, inputs):
    """Fuse for the CPU's kernels and the reference of `lora_linear`."""
    cpu = get_cpu_kernels()
    table = {**cpu.kernels, fused.LORA_LINEAR: Kernel(fused.LORA_LINEAR.reference)}
    return fuse_trace(trace, inputs, kernels=replace(cpu, kernels=table))


@pytest.mark.parametrize("batch_shape", [(), (1,)], ids=["native", "transformers backend"])
def test_each_layer_is_one_op_with_adapters_and_as_in_the_base_model_without(batch_shape):
    dynamic_dims = dict.fromkeys([0, 1], len(batch_shape))
    trace, inputs = trace_function(run_block, create_arguments(batch_shape), dynamic_dims)
    result = fuse_with_lora_kernel(trace, inputs)
    assert result.matches == {"lora_linear_add": 2, "lora_gated_linear": 1, "lora_linear": 1}
    assert_tensors_close(result.run(), result.run_unfused())

    removed = fuse_with_lora_kernel(
        replace(trace, load_graph=lambda: remove_lora_ops(trace)), inputs
    )
    base_arguments = create_arguments(batch_shape, has_adapters=False)
    base = fuse_with_lora_kernel(*trace_function(run_block, base_arguments, dynamic_dims))
    calls = (
        [node.target for node in each.module.graph.nodes if node.op != "placeholder"]
        for each in (removed, base)
    )
    assert next(calls) == next(calls)
    assert removed.matches == {"linear_add": 2, "gated_linear": 1, "norm_linear": 1}
    assert_tensors_close(removed.run(), base.run())


def test_adapters_of_another_input_are_not_fused():
    def run_two_inputs(x, other, norm_weight, layers):
        return (run_layer(x, *layers[0], SLICE_SIZES[0], adapter_input=other),)

    result = fuse_with_lora_kernel(
        *trace_function(run_two_inputs, create_arguments(), {0: 0, 1: 0})
    )
    assert result.matches == {"linear": 1}
    assert_tensors_close(result.run(), result.run_unfused())

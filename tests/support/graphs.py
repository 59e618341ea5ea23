"""Trace small functions with Dynamo, and fuse them with a device's kernels."""

import functools
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from vllm_plugin.compiler.trace import create_trace
from vllm_plugin.fusion.pass_manager import FusionPassManager
from vllm_plugin.fusion.rewrite import Target
from vllm_plugin.fusion.rules import RULES
from vllm_plugin.ranges import TokenRange

SMALL, LARGE = TokenRange(1, 2), TokenRange(300, 400)


@functools.cache
def get_cpu_kernels():
    """Install and return the CPU's float32 kernel set."""
    from vllm_plugin.devices.cpu.kernel_set import create_kernel_set

    kernels = create_kernel_set(torch.float32)
    kernels.install("CPU")
    return kernels


def trace_function(function, args, dynamic_dims):
    """Return the Trace of `function` and its inputs. `dynamic_dims` is by argument index."""
    captured = []

    def capture_trace(module, inputs):
        traced = create_trace(module, inputs)

        def run_graph(*real_inputs):
            captured.extend((traced, real_inputs))
            # Run on clones, so that a function which mutates its inputs leaves `args` unchanged.
            return module(*clone_tensors(real_inputs))

        return run_graph

    torch._dynamo.reset()
    for index, dims in dynamic_dims.items():
        torch._dynamo.mark_dynamic(args[index], dims)
    torch.compile(function, backend=capture_trace, fullgraph=True, dynamic=False)(*args)
    return captured


def clone_tensors(values):
    """Return `values` with each tensor cloned. The clones keep non-contiguous strides."""

    def clone_tensor(tensor):
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    return tree_map_only(torch.Tensor, clone_tensor, values)


def fuse_function(function, args, dynamic_dims, **options):
    """Trace `function`, and return the result of `fuse_trace` with `options`."""
    return fuse_trace(*trace_function(function, args, dynamic_dims), **options)


def fuse_trace(
    traced, inputs, only=None, compile_range=SMALL, layers=None, splitting_ops=(), kernels=None
):
    """Fuse a copy of `traced`, and return the match counts and callables that run both graphs.

    Args:
        traced: The trace, which is not modified.
        inputs: Its graph's inputs.
        only: The names of the rules to run. By default all run.
        compile_range: The compile range.
        layers: The attention layers by name.
        splitting_ops: The ops that no rule may fuse.
        kernels: The kernel set. By default it is the CPU's.
    """
    module = traced.copy_module(compile_range.single_size)
    rules = [rule for rule in RULES if only is None or rule.name in only]
    target = Target(kernels or get_cpu_kernels(), layers or {}, splitting_ops)
    result = FusionPassManager(target, {}, rules)(module, compile_range)
    return SimpleNamespace(
        matches={name: count for name, count in result.matches.items() if count},
        declined=result.declined,
        module=module,
        inputs=inputs,
        run=lambda: module(*clone_tensors(inputs)),
        run_unfused=lambda: traced.copy_module()(*clone_tensors(inputs)),
    )


def assert_tensors_close(actual, expected):
    """Assert that each tensor is within 4 ulps of the expected tensor's largest magnitude."""
    for output, reference in zip(actual, expected, strict=True):
        atol = max(torch.finfo(reference.dtype).eps * 4, 1e-5) * reference.abs().max().item()
        torch.testing.assert_close(output, reference, rtol=0, atol=atol)

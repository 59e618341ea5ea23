"""Random arguments for a fused op, at the shapes and strides of a model's call or of a sample."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import check_spec
from vllm_plugin.ops.check_spec import Arguments, CheckBatch, CheckContext, Sample
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.kernel_set import Kernel, KernelSet

# Keeps an input that is scaled up for a tiny weight finite in float16.
MAX_INPUT_SCALE = 8192


def get_sample_specs(
    op: FusedOp, dtype: torch.dtype, device: torch.device, kernel: Kernel | None = None
) -> tuple[Any, ...]:
    """Return the specs of a call of `op` that needs no model, so any `kernel` can be checked."""
    samples = (kernel and kernel.samples) or op.check.samples
    return create_specs(samples(dtype) if callable(samples) else samples, dtype, device)


def create_specs(
    samples: tuple[Any, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    """Return `samples` with a spec in place of each `Sample`, for a model in `dtype`."""

    def create_spec(sample: Sample) -> TensorSpec:
        shape = [NUM_TOKENS if size == check_spec.NUM_TOKENS else size for size in sample.shape]
        spec = TensorSpec.from_shape(tuple(shape), sample.dtype or dtype, device)
        return replace(spec, stride=sample.stride or spec.stride)

    return tuple(create_spec(x) if isinstance(x, Sample) else x for x in samples)


def name_specs(op: FusedOp, specs: tuple[Any, ...]) -> Arguments:
    """Return the `specs` of a call by parameter name. A call may omit trailing defaults."""
    return dict(zip(op.described_parameters, specs, strict=False))


def create_arguments(
    op: FusedOp, specs: tuple[Any, ...], kernels: KernelSet, batch: CheckBatch = ()
) -> Arguments:
    """Return random arguments for a call of `op` with `specs`. Attention runs on `batch`."""
    # A separate generator, so that seeded sampling does not depend on what was checked.
    generator = torch.Generator(specs[0].device).manual_seed(0)
    arguments = name_specs(op, specs)
    if get_max_outputs := kernels.kernels[op].check_outputs:
        max_outputs = get_max_outputs(math.prod(specs[0].shape[:-1]))
        for name, (dim, entries_per_output) in op.check.output_dims.items():
            if (spec := arguments.get(name)) is not None:
                shape = list(spec.shape)
                shape[dim] = min(shape[dim], max_outputs * entries_per_output)
                arguments[name] = replace(spec, shape=tuple(shape))
    for name, spec in arguments.items():
        if isinstance(spec, TensorSpec):
            arguments[name] = _create_tensor(spec, generator, op.scale_parameters.get(name))
    context = CheckContext(generator, batch, kernels.block_size, kernels.skips_negative_slots)
    op.check.complete_inputs(arguments, context)
    return {name: arguments[name] for name in op.parameters if name in arguments}


def _create_tensor(spec: TensorSpec, generator: torch.Generator, min_scale: float | None) -> Tensor:
    if spec.dtype in (torch.uint8, torch.int32, torch.int64):
        return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
    extent = 1 + sum((size - 1) * step for size, step in zip(spec.shape, spec.stride, strict=True))
    values = check_spec.create_random_values(extent, spec.dtype, generator, min_scale)
    return values.as_strided(spec.shape, spec.stride)


def create_input_for(weight: Tensor, num_tokens: int) -> Tensor:
    """Return a random input whose product with `weight` has a standard deviation of about 1.

    An unscaled input times a dummy weight can be subnormal, where any result is within tolerance.
    """
    sampled_rows = weight[:: cdiv(len(weight), 64)]
    row_norm = sampled_rows.float().square().sum(-1).mean().sqrt().item()
    scale = min(1 / row_norm, MAX_INPUT_SCALE) if row_norm > 0 else 1.0
    x = torch.randn(num_tokens, weight.shape[1], generator=torch.Generator().manual_seed(0))
    return (x * scale).to(weight)

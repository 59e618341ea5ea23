"""NZ, the tiled layout in which the NPU's matmuls read a weight fastest."""

import functools
import math
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_plugin.compiler.check_inputs import get_sample_specs
from vllm_plugin.compiler.self_check import Call, SelfCheck
from vllm_plugin.devices.npu import int8_kernels
from vllm_plugin.log import logger
from vllm_plugin.ops import fused
from vllm_plugin.ops.definition import OPS_BY_NAME
from vllm_plugin.ops.kernel_set import Kernel, KernelSet
from vllm_plugin.patches.modelslim import allow_internal_formats

ND_FORMAT, NZ_FORMAT = 2, 29
# The side of a tile of bytes. A weight that is not whole tiles keeps its layout.
TILE_SIZE = 32


def cast_to_format(weight: Tensor, npu_format: int) -> Tensor:
    """Return `weight` in `npu_format`. It must be a whole contiguous storage, or its transpose."""
    if not weight.is_contiguous():
        return cast_to_format(weight.mT, npu_format).mT
    return torch_npu.npu_format_cast(weight, npu_format)


def select_layout(weight: Tensor, call: Call) -> Tensor:
    """Return the int8 `weight` in NZ, if the matmul `call` passes its self-check in that layout."""
    if any(size % TILE_SIZE for size in weight.shape[-2:]) or _find_nz_failure(call):
        return weight
    return cast_to_format(weight, NZ_FORMAT)


@functools.cache
def _find_nz_failure(call: Call) -> str | None:
    """Return and log how the matmul `call` fails with its weight in NZ, or return None."""
    if failure := _run_nz_check(call):
        name, (_, _, weight, *_) = call
        message = "%s failed its self-check with an NZ weight of shape %s, which stays in ND: %s"
        logger.warning(message, name, list(weight.shape), failure)
    return failure


@torch.inference_mode()
def _run_nz_check(call: Call) -> str | None:
    op = OPS_BY_NAME[call[0]]
    run_kernel = int8_kernels.get_kernels()[op].run

    def run_with_nz(x: Tensor, token_scale: Tensor | None, weight: Tensor, *rest: Any) -> Tensor:
        # The check's weight is a view of a vector, which torch_npu would leave in ND.
        stored = weight if weight.is_contiguous() else weight.mT
        stored = cast_to_format(stored.new_empty(stored.shape).copy_(stored), NZ_FORMAT)
        if (actual := torch_npu.get_npu_format(stored)) != NZ_FORMAT:
            raise ValueError(f"npu_format_cast returned the format {actual}, not {NZ_FORMAT}")
        return run_kernel(x, token_scale, stored if weight.is_contiguous() else stored.mT, *rest)

    allow_internal_formats()
    self_check = SelfCheck(KernelSet("npu", {op: Kernel(run_with_nz)}, frozenset()))
    return self_check.run_cases(list(self_check.create_cases(call, 1, math.inf, {}))).get(op.name)


def check_nz_matmuls(dtype: torch.dtype, device: torch.device) -> None:
    """Raise ValueError if a quantised matmul mismatches its reference with an NZ weight."""
    for op in fused.INT8_LINEAR, fused.GROUPED_INT8_LINEAR:
        if failure := _run_nz_check((op.name, get_sample_specs(op, dtype, device))):
            raise ValueError(f"{op.name}: {failure}")

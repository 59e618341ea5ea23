"""The CPU's LoRA kernels. They read the slots when they run, so a graph can replay them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_plugin.devices.cpu import native
from vllm_plugin.devices.cpu.operands import create_layout_error, get_address, get_context, get_rows
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

# A whole tile of tokens and a partial one.
CHECK_TOKENS = (19,)


def _launch_product(
    x: Tensor, slots: Tensor, weight: Tensor, addend: Tensor | None, out: Tensor
) -> None:
    """Set `out` to `x @ weight[slot].T + addend`. Each has contiguous rows, at any stride."""
    dtype, (num_slots, n, k), num_tokens = x.dtype, weight.shape, math.prod(x.shape[:-1])
    if len(slots) < num_tokens:
        raise create_layout_error(slots, f"at least {num_tokens} slots")
    out_shape = *x.shape[:-1], n
    native.launch_kernel(
        native.load_library().splice_lora_product,
        *get_context(x),
        num_tokens,
        k,
        n,
        *get_rows(x, dtype, (*x.shape[:-1], k)),
        get_address(slots, torch.int32, len(slots)),
        num_slots,
        *get_rows(weight[0], dtype, (n, k)),
        weight.stride(0),
        *get_rows(addend, dtype, out_shape),
        *get_rows(out, dtype, out_shape),
    )


def shrink(x: Tensor, slots: Tensor, lora_a: Tensor) -> Tensor:
    """Run `fused.LORA_SHRINK`."""
    out = x.new_empty(*x.shape[:-1], lora_a.shape[1])
    _launch_product(x, slots, lora_a, None, out)
    return out


def expand(
    output: Tensor, shrunk: Tensor, slots: Tensor, lora_b: Tensor, slice_sizes: Sequence[int]
) -> Tensor:
    """Run `fused.LORA_EXPAND`, with one launch for each slice."""
    out, sizes = output.new_empty(output.shape), list(slice_sizes)
    for x, weight, addend, result in zip(
        shrunk.chunk(len(sizes), -1),
        lora_b.transpose(0, 1).split(sizes, 1),
        output.split(sizes, -1),
        out.split(sizes, -1),
        strict=True,
    ):
        _launch_product(x, slots, weight, addend, result)
    return out


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    return {
        fused.LORA_SHRINK: Kernel(shrink, check_tokens=CHECK_TOKENS),
        fused.LORA_EXPAND: Kernel(expand, check_tokens=CHECK_TOKENS),
    }

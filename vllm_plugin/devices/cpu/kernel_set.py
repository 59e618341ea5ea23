"""The CPU's `KernelSet`."""

from dataclasses import replace

import torch

from vllm_plugin.compiler.inductor import get_matmul_precision
from vllm_plugin.compiler.inductor_archive import get_host_factors
from vllm_plugin.devices.cpu import kernels, latent_attention, lora
from vllm_plugin.devices.cpu.attention import PagedAttention
from vllm_plugin.devices.cpu.quantization import kernels as quantized
from vllm_plugin.devices.cpu.sandwich_linear import sandwich_linear
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelSet


def create_kernel_set(dtype: torch.dtype) -> KernelSet:
    """Return the CPU's kernels for a model in `dtype`."""
    table = kernels.get_kernels(dtype) | latent_attention.get_kernels()
    table |= lora.get_kernels() | quantized.get_kernels()
    table[fused.SANDWICH_LINEAR] = replace(table[fused.LINEAR], run=sandwich_linear)
    attention = frozenset({PagedAttention.__name__, latent_attention.CpuLatentAttention.__name__})
    return KernelSet("cpu", table, attention, get_inductor_target=get_inductor_target)


def get_lm_head_kernel(linear: Kernel, dtype: torch.dtype) -> Kernel:
    """Return `linear` for all token counts at which it is faster than torch's matmul."""
    limit = kernels.get_matmul_token_limit(dtype)
    return replace(linear, range_endpoints=() if limit is None else (limit,))


def get_inductor_target() -> dict[str, object]:
    """Return the properties of this machine on which Inductor's CPU code depends."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return {"matmul_precision": get_matmul_precision(matmul), **get_host_factors()}

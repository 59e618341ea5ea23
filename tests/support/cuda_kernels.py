"""Call the CUDA kernels by op, with the op's flat arguments."""

from types import SimpleNamespace

import torch

from vllm_plugin.devices.cuda.kernels import (
    attention,
    matmul,
    mrope,
    pointwise,
    quantized_outputs,
    rotary,
    sandwich_matmul,
)

KERNEL_MODULES = attention, matmul, mrope, pointwise, quantized_outputs, rotary, sandwich_matmul
# A config selects only the token counts of an entry, and with float32 it needs no device.
_CONFIG = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.float32))
_KERNELS = {op: kernel for m in KERNEL_MODULES for op, kernel in m.get_kernels(_CONFIG).items()}


def get_kernel(op):
    """Return the CUDA `Kernel` entry of `op`."""
    return _KERNELS[op]


def run_kernel(op, *arguments, **options):
    """Return the result of the CUDA kernel of `op`."""
    return _KERNELS[op].run(*op.pack_arguments(arguments), **options)

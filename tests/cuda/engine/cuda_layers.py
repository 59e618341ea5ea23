"""Make the interpreter's engine build vLLM's CUDA layers for a quantised checkpoint."""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm._custom_ops import cutlass_scaled_mm
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils, mxfp4_utils
from vllm.platforms import current_platform

from tests.cuda.engine.interpreted_engine import InterpretedWorker
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.vendor_quantizers import define_vendor_quantizers
from vllm_plugin.devices.cpu.platform import SpliceCpuPlatform

KERNEL_TABLES = (
    linear._POSSIBLE_KERNELS,
    linear._POSSIBLE_INT8_KERNELS,
    linear._POSSIBLE_FP8_BLOCK_KERNELS,
    linear._POSSIBLE_NVFP4_KERNELS,
    linear._POSSIBLE_MXFP4_KERNELS,
)
# vLLM's emulation of MXFP4 imports AMD's Quark. This one leaves the inputs unquantised.
QUARK_KERNELS = SimpleNamespace(
    mx=SimpleNamespace(
        dq_mxfp4=mxfp4_utils.dequantize_mxfp4_e8m0, qdq_mxfp4=lambda x, _mode: x.clone()
    )
)


class CudaLikePlatform(SpliceCpuPlatform):
    """The platform for those of vLLM's modules that must take their CUDA branch."""

    def __init__(self):
        """Apply no patch: the real platform has."""

    def is_cuda_alike(self):
        return True


def _accept(*_, **__):
    return True, None


def _select_kernel(kernel):
    """Return the patches that make `kernel` the only one for its format."""
    (table,) = (each for each in KERNEL_TABLES if kernel in each[linear.PlatformEnum.CUDA])
    return [
        patch.dict(table, {current_platform._enum: [kernel]}),
        patch.multiple(kernel, is_supported=_accept, can_implement=_accept),
    ]


@contextmanager
def use_cuda_layers(*kernels):
    """In the interpreter, give layers vLLM's CUDA `kernels`. On a GPU, vLLM chooses them."""
    changes = [
        define_vendor_quantizers(),
        *(change for kernel in kernels for change in _select_kernel(kernel)),
        patch.object(InterpretedWorker, "_has_quantized_model", lambda _: False),
        patch.multiple(auto_awq, verify_marlin_supported=_accept, check_marlin_supported=_accept),
        patch.object(auto_gptq, "verify_marlin_supported", _accept),
        *(patch.object(x, "current_platform", CudaLikePlatform()) for x in (auto_awq, fp8_utils)),
        patch.object(fp8_utils, "get_w8a8_block_fp8_configs", lambda *_: None),
        patch.object(QuantFP8, "forward_oot", QuantFP8.forward_cuda),
        patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
        patch("vllm._custom_ops.cutlass_scaled_mm", cutlass_scaled_mm),
    ]
    with ExitStack() as stack:
        for change in changes if INTERPRETED else ():
            stack.enter_context(change)
        if INTERPRETED:
            sys.modules["quark.torch.kernel"] = QUARK_KERNELS
            stack.callback(sys.modules.pop, "quark.torch.kernel")
        yield

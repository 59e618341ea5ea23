"""FlashInfer's fused all-reduce on CPU ranks. vLLM's own op and pass run unchanged around it."""

import importlib
import inspect
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.config import PassConfig
from vllm.distributed import get_tp_group

from tests.cuda.engine.interpreted_engine import launch_function

# vLLM's pass looks these CUDA ops up when it is imported, for patterns that are never built.
IMPORTED_OPS = """
    dynamic_per_token_scaled_fp8_quant dynamic_scaled_fp8_quant fused_add_rms_norm
    fused_add_rms_norm_static_fp8_quant rms_norm_dynamic_per_token_quant rms_norm_static_fp8_quant
    rotary_embedding silu_and_mul static_scaled_fp8_quant
"""
with torch.library._scoped_library("_C", "FRAGMENT") as _library:
    for _name in IMPORTED_OPS.split():
        _library.define(f"{_name}() -> ()")
    allreduce_rms_fusion = importlib.import_module(
        "vllm.compilation.passes.fusion.allreduce_rms_fusion"
    )


def _reduce_and_normalize(call):
    """Compute FlashInfer's documented result for the arguments in `call`."""
    patterns = allreduce_rms_fusion.ar_fusion_patterns
    assert call.input.is_contiguous() and call.residual_in.is_contiguous()
    total = call.input.float().clone()
    torch.distributed.all_reduce(total, group=get_tp_group().device_group)
    total += call.residual_in
    normed = torch.rms_norm(total, total.shape[1:], eps=call.rms_eps)
    normed *= call.rms_gamma.float() + call.weight_bias
    call.residual_out.copy_(total)
    if call.pattern == patterns.kARResidualRMSNormFP8Quant:
        call.quant_out.copy_((normed / call.scale_factor).clamp(-448, 448))
    else:
        assert call.pattern == patterns.kARResidualRMSNorm
        call.norm_out.copy_(normed)


@contextmanager
def emulate_fused_all_reduce(max_bytes):
    """Make the CUDA worker fuse all-reduces of up to `max_bytes`, as it would on Hopper."""
    library = allreduce_rms_fusion.flashinfer_comm
    signature = inspect.signature(library.allreduce_fusion)

    def allreduce_fusion(**arguments):
        call = SimpleNamespace(**signature.bind(**arguments).arguments)
        launch_function(lambda: _reduce_and_normalize(call))

    def get_workspace(**sizes):
        return SimpleNamespace(backend="trtllm")

    with ExitStack() as stack:
        for change in (
            patch("vllm_plugin.devices.cuda.worker.enable_allreduce_rms_fusion", lambda _: True),
            patch.object(PassConfig, "flashinfer_max_size", lambda *_: max_bytes),
            patch.object(library, "allreduce_fusion", allreduce_fusion),
            patch.object(allreduce_rms_fusion, "get_fi_ar_workspace", get_workspace),
            patch.object(allreduce_rms_fusion, "get_fi_ar_quant_workspace", get_workspace),
        ):
            stack.enter_context(change)
        yield

"""vLLM's fused all-reduce and norm, which is FlashInfer's kernel, as the kernel of two ops.

Importing this module imports FlashInfer, which takes seconds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.passes.fusion import allreduce_rms_fusion as vllm_fusion
from vllm.distributed import get_tp_group

from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

# The kernel loads a row in vectors of this many bytes.
VECTOR_BYTES = 16
# NVFP4's scales are in tiles of this many columns.
NVFP4_TILE_WIDTH = 64
QUANTIZING_PATTERNS = {"fp8": "kARResidualRMSNormFP8Quant", "nvfp4": "kARResidualRMSNormFP4Quant"}


class AllReduceFusion(vllm_fusion.AllReduceFusionPass):
    """vLLM's pass without its patterns. It sets the token limit and owns the workspaces.

    All tensor-parallel ranks must construct it together, before their first all-reduce.
    """

    def register_patterns(self) -> None:
        """Register nothing. vLLM calls this only if the workspace exists."""
        self.disabled = False

    def destroy_workspaces(self) -> None:
        """Free the workspaces now. At a garbage collection, they might be a later engine's."""
        self.__del__()
        self.disabled = True

    def get_kernels(self) -> KernelTable:
        """Return the entries of the ops whose workspace exists."""
        if self.disabled or not self.max_token_num:
            return {}
        runs: dict[FusedOp, Callable[..., Any]] = {fused.ALL_REDUCE_NORM: self.all_reduce_norm}
        if self.supports_quant_fusion:
            runs[fused.QUANTIZED_ALL_REDUCE_NORM] = self.quantized_all_reduce_norm
        # The largest count takes the two-shot algorithm, if any does.
        check_tokens = 1, vllm_fusion.PDL_ADVANCE_LAUNCH_TOKENS + 1, self.max_token_num
        return {
            op: Kernel(
                run,
                range_endpoints=(self.max_token_num,),
                get_unsupported_reason=self._get_unsupported_reason,
                check_tokens=check_tokens,
            )
            for op, run in runs.items()
        }

    def all_reduce_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        kind: str,
        group_name: str,
        *,
        pattern: str = "kARResidualRMSNorm",
        **quantization: Tensor | None,
    ) -> Tensor:
        """Run `fused.ALL_REDUCE_NORM`, or with `quantization` another of FlashInfer's patterns."""
        # With `norm_out`, the op stores the sum in `x` and only reads `residual`.
        normed = torch.empty_like(x)
        vllm_fusion.flashinfer_trtllm_fused_allreduce_norm(
            x,
            residual,
            weight,
            eps,
            pattern_code=getattr(vllm_fusion.ar_fusion_patterns, pattern),
            norm_out=normed,
            weight_bias=float(kind == "offset_rms"),
            **self.allreduce_params.get_trtllm_fused_allreduce_kwargs(),
            **quantization,
        )
        return normed

    def quantized_all_reduce_norm(self, *arguments: Any) -> None:
        """Run `fused.QUANTIZED_ALL_REDUCE_NORM`."""
        *norm_arguments, values, scales, input_scale, scheme = arguments
        self.all_reduce_norm(
            *norm_arguments,
            pattern=QUANTIZING_PATTERNS[scheme],
            quant_out=values,
            scale_out=None if scales is None else scales.view(FP8_DTYPE),
            scale_factor=input_scale,
        )

    def _get_unsupported_reason(self, x: TensorSpec, *arguments: Any) -> str | None:
        _, _, _, _, group_name, *quantization = arguments
        width = x.shape[1]
        if group_name != get_tp_group().unique_name:
            return "the all-reduce is not over the tensor-parallel group"
        if x.dtype != self.model_dtype or width > self.workspace_hidden_dim:
            return "the rows are unlike those of FlashInfer's workspace"
        alignment = (
            NVFP4_TILE_WIDTH if "nvfp4" in quantization else VECTOR_BYTES // x.dtype.itemsize
        )
        return f"the width is not a multiple of {alignment}" if width % alignment else None

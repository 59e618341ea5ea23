"""CUDA's Gated DeltaNet layer: the plugin's kernel for decodes, and vLLM's for other batches."""

from collections.abc import Mapping

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.config import BACKEND
from vllm_plugin.devices.cuda.kernels.gated_delta import MAX_HEAD_SIZE, MAX_REQUESTS
from vllm_plugin.devices.gated_delta import GatedDeltaNet
from vllm_plugin.ops.gated_delta import GATED_DELTA_DECODE, GATED_NORM, split_projections


class CudaGatedDeltaNet(GatedDeltaNet):
    """A Gated DeltaNet layer on vLLM's own backend and metadata."""

    fused_op = GATED_DELTA_DECODE

    def get_unsupported_features(self) -> Mapping[str, object]:
        """Return each reason to run vLLM's own code, mapped to whether it applies."""
        return {
            **super().get_unsupported_features(),
            "vLLM's pipeline": self.vllm_config.compilation_config.backend != BACKEND,
            "large heads": max(self.head_k_dim, self.head_v_dim) > MAX_HEAD_SIZE,
        }

    def get_fused_calls(self) -> list[Call]:
        """Also return the call of `GATED_NORM`."""
        if not (calls := super().get_fused_calls()):
            return []
        specs = dict(zip(self.fused_op.described_parameters, calls[0][1], strict=True))
        norm_specs = specs["output"], specs["output"], specs["norm_weight"], specs["eps"]
        return [*calls, (GATED_NORM.name, norm_specs)]

    def run_batch(
        self, qkvz: Tensor, ba: Tensor, metadata: GDNAttentionMetadata, output: Tensor
    ) -> None:
        """Write the rows of `output` that belong to requests. The others are undefined."""
        indices = metadata.non_spec_state_indices_tensor[: metadata.num_actual_tokens]
        if not metadata.num_prefills and (count := len(indices)) <= MAX_REQUESTS:
            self.run_fused_op(qkvz[:count], ba[:count], indices, output[:count])
            return
        states = self.get_states(indices)
        channels, z, b, a = split_projections(qkvz, ba, states, self.gqa_interleaved_layout)
        self._forward_core(channels, b, a, output)
        GATED_NORM.target(output, z.view(output.shape), self.norm.weight, self.norm.eps)

    def run_without_cache(self, qkvz: Tensor, output: Tensor) -> None:
        """Also let vLLM tune its prefill kernels, while there is still free memory."""
        super().run_without_cache(qkvz, output)
        self._warmup_prefill_kernels(qkvz, self.value_dim // self.tp_size)

    def warm_up_checkpoint_export(self) -> None:
        """Launch each variant of vLLM's kernel that stores a prefill's state for the prefix cache.

        No dummy batch has such a checkpoint. One at offset 0 writes nothing.
        """
        if not self._exports_checkpoints:
            return
        conv_state, recurrent_state = self.kv_cache[:2]
        zeros = conv_state.new_zeros(2, dtype=torch.int32)
        width = self.conv_dim // self.tp_size
        qkvz_width = width + self.value_dim // self.tp_size
        # The channels are a tensor of their own, or columns of one or both input projections.
        for row_stride in width, qkvz_width, qkvz_width + 2 * self.num_v_heads // self.tp_size:
            self._checkpoint_exporter.export(
                MambaPrefillCheckpointMetadata(zeros[:1], zeros[:1]),
                raw_qkv=zeros.new_zeros(1, row_stride, dtype=self.model_config.dtype)[:, :width],
                conv_state=conv_state if is_conv_state_dim_first() else conv_state.mT,
                cu_seqlens=zeros,
                recurrent_checkpoint=recurrent_state.new_zeros(1, *recurrent_state.shape[1:]),
                recurrent_state=recurrent_state,
                recurrent_rows=zeros[:1].long()
                if self.gdn_prefill_backend == "flashinfer"
                else None,
            )

"""The Gated DeltaNet layer of Qwen3.5 and Qwen3-Next, on the ops of `ops.gated_delta`.

Import this module only for a model that has such layers: vLLM's own layer imports many kernels.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from vllm_plugin.compiler.check_inputs import create_specs
from vllm_plugin.compiler.self_check import Call
from vllm_plugin.devices.attention import MetadataBuilder
from vllm_plugin.devices.support import reject_layer_variants
from vllm_plugin.ops.check_spec import Sample
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.gated_delta import DeltaStates, DeltaWeights, create_samples


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    """vLLM's layer, traced as one input projection, one splitting op and the output projection.

    Attributes:
        fused_op: The op that `run_fused_op` calls, and that the self-check tests.
        is_fused: False if the layer runs vLLM's own code.
        in_proj_weight: The rows of both input projections, whose weights are views of it. None if
            one is quantised or replicated.
    """

    fused_op: FusedOp

    @classmethod
    @functools.cache
    def register_override(cls) -> None:
        """Register this class in place of vLLM's, once per process."""
        QwenGatedDeltaNetAttention.register_oot(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_fused = not any(self.get_unsupported_features().values())
        self.in_proj_weight: Tensor | None = None
        projections = self.in_proj_qkvz, self.in_proj_ba
        methods = {type(projection.quant_method) for projection in projections}
        if self.is_fused and methods == {UnquantizedLinearMethod} and not self.has_replicated_gates:
            self.in_proj_weight = torch.cat([x.weight.data for x in projections])
            self.refresh_derived_weights()

    @property
    def has_replicated_gates(self) -> bool:
        """Whether each rank computes the gates of all heads, as for AWQ and GPTQ on CUDA."""
        return self.disable_tp_for_ba_proj and self.tp_size > 1

    def get_unsupported_features(self) -> Mapping[str, object]:
        """Return each variant of the layer that the ops lack, mapped to whether it is used."""
        return {
            "linear_allow_neg_eigval": self.beta_scale != 1,
            f"hidden_act={self.activation}": self.activation not in ("silu", "swish"),
            f"output_gate_type={self.norm.activation}": self.norm.activation != "silu",
            "linear_conv_kernel_dim=1": self.conv_kernel_size == 1,
            "VLLM_SSM_CONV_STATE_LAYOUT=DS": is_conv_state_dim_first(),
            "--use-replayssm": self.use_replayssm,
            "speculative decoding": self.speculative_config,
        }

    def refresh_derived_weights(self) -> None:
        """Move into `in_proj_weight` each projection's weight that is not a view of it."""
        if self.in_proj_weight is not None:
            weights = self.in_proj_qkvz.weight, self.in_proj_ba.weight
            parts = self.in_proj_weight.split([len(weight) for weight in weights])
            for weight, rows in zip(weights, parts, strict=True):
                if weight.data_ptr() != rows.data_ptr():
                    weight.data = rows.copy_(weight.data)

    def get_weights(self) -> DeltaWeights:
        """Return the parameters as the ops take them."""
        tensors = self.conv1d.weight.data[:, 0], self.A_log, self.dt_bias, self.norm.weight
        return DeltaWeights(*tensors, float(self.norm.eps), self.gqa_interleaved_layout)

    def get_states(self, state_indices: Tensor) -> DeltaStates:
        """Return the layer's cache with `state_indices`, as the ops take them."""
        return DeltaStates(self.kv_cache[0], self.kv_cache[1], state_indices)

    def get_fused_calls(self) -> list[Call]:
        """Return the layer's call of `fused_op`, for `check_layer_kernels`."""
        if not self.is_fused:
            return []
        states = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        samples = create_samples(
            self.get_weights(), *(Sample((1, *x), dtype) for x, dtype in states)
        )
        specs = create_specs(samples, self.model_config.dtype, self.A_log.device)
        return [(self.fused_op.name, specs)]

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Return the layer's output for `[tokens, hidden_size]` states."""
        if not self.is_fused:
            return super().forward(hidden_states)
        num_heads = self.num_v_heads // self.tp_size
        if self.in_proj_weight is None:
            qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
            if self.has_replicated_gates:
                ba = torch.cat(self.split_ba(ba), -1)
        else:
            product = nn.functional.linear(hidden_states, self.in_proj_weight)
            qkvz, ba = product[:, : -2 * num_heads], product[:, -2 * num_heads :]
        shape = hidden_states.shape[0], num_heads, self.head_v_dim
        output = torch.empty(shape, dtype=hidden_states.dtype, device=hidden_states.device)
        # This splitting op of vLLM's calls `_forward_core_fused_norm_packed`.
        name = _encode_layer_name(self.prefix)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, output, name)
        return self.out_proj(output.flatten(1))[0]

    def run_fused_op(
        self, qkvz: Tensor, ba: Tensor, state_indices: Tensor, output: Tensor, *lengths: Tensor
    ) -> None:
        """Call `fused_op` on the layer's weights and cache. `lengths` are its last arguments."""
        arguments = *self.get_weights(), *self.get_states(state_indices), output, *lengths
        self.fused_op.target(qkvz, ba, *arguments)

    def run_batch(self, qkvz: Tensor, ba: Tensor, metadata: Any, output: Tensor) -> None:
        """Update the states of the batch that `metadata` describes, and write `output`."""
        raise NotImplementedError

    def run_without_cache(self, qkvz: Tensor, output: Tensor) -> None:
        """Write `output` in the profiling run, which has no metadata."""
        output.zero_()

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        if not self.is_fused:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
        elif metadata := (get_forward_context().attn_metadata or {}).get(self.prefix):
            self.run_batch(mixed_qkvz, ba, metadata, core_attn_out)
        else:
            self.run_without_cache(mixed_qkvz, core_attn_out)


@dataclass
class StateMetadata:
    """One step's metadata on a device without Triton.

    Attributes:
        state_indices: As in `DeltaStates`. It is a view of the builder's persistent buffer.
    """

    batch: CommonAttentionMetadata
    state_indices: Tensor


class StateMetadataBuilder(MetadataBuilder[StateMetadata]):
    """Builds `StateMetadata` on the device, without reading a tensor on the host."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        # A graph's batch may be padded beyond `max_num_seqs`.
        capture_size = config.compilation_config.max_cudagraph_capture_size or 0
        max_rows = max(config.scheduler_config.max_num_seqs, capture_size)
        self._state_indices = torch.zeros(max_rows, dtype=torch.int32, device=self.device)

    def build_metadata(self, batch: CommonAttentionMetadata) -> StateMetadata:
        """Return `batch` with the block of each request's last token, or 0 for a padding row."""
        num_rows = batch.num_reqs
        seq_lens, table = batch.seq_lens[:num_rows], batch.block_table_tensor[:num_rows]
        columns = ((seq_lens - 1) // self.kv_cache_spec.block_size).clamp(0, table.shape[1] - 1)
        blocks = table.gather(1, columns[:, None].long())[:, 0]
        return StateMetadata(batch, self._state_indices[:num_rows].copy_(blocks * (seq_lens > 0)))


class StateBackend(GDNAttentionBackend):
    """The backend of a `TorchGatedDeltaNet`. A subclass sets its device's `builder_class`."""

    builder_class: type[StateMetadataBuilder]

    @classmethod
    def get_builder_cls(cls) -> type[StateMetadataBuilder]:
        """Return `builder_class`."""
        return cls.builder_class


class TorchGatedDeltaNet(GatedDeltaNet):
    """The layer of a device without Triton, where vLLM's own code cannot run."""

    backend_class: type[StateBackend]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        prefix = (
            f"The {current_platform.device_name.upper()} device's Gated DeltaNet does not support"
        )
        reject_layer_variants(self.get_unsupported_features(), prefix)

    def get_attn_backend(self) -> type[StateBackend]:
        """Return `backend_class`."""
        return self.backend_class

"""The NPU's Gated DeltaNet layer: one call for the decodes, then one for each prefill."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from vllm_plugin.devices import gated_delta
from vllm_plugin.devices.npu.delta_rule import apply_chunked_rule
from vllm_plugin.ops.gated_delta import GATED_DELTA_DECODE, advance_states


@dataclass
class NpuStateMetadata(gated_delta.StateMetadata):
    """A batch, split into decodes and prefills on the host.

    Attributes:
        num_decodes: The leading rows that continue by one token, and a graph's padding rows.
        prefills: For each other request, its row, its tokens and whether it has context.
    """

    num_decodes: int
    prefills: list[tuple[int, slice, bool]]


class NpuStateBuilder(gated_delta.StateMetadataBuilder):
    """Builds `NpuStateMetadata` from the host's copies of the batch's lengths."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build_metadata(self, batch: CommonAttentionMetadata) -> NpuStateMetadata:
        """Return the metadata of one step's batch."""
        starts = batch.query_start_loc_cpu[: batch.num_reqs + 1].tolist()
        seq_lens = batch.seq_lens_cpu_upper_bound.tolist()
        is_prefilling = batch.is_prefilling.tolist()
        num_decodes, prefills = batch.num_reqs, []
        for row, (start, end) in enumerate(pairwise(starts)):
            # A captured batch has no context either, but it is not prefilling.
            has_context = seq_lens[row] > end - start or not is_prefilling[row]
            if end - start > 1 or not has_context:
                num_decodes = min(num_decodes, row)
            if row >= num_decodes and start < end:
                prefills.append((row, slice(start, end), has_context))
        state_indices = super().build_metadata(batch).state_indices
        return NpuStateMetadata(batch, state_indices, num_decodes, prefills)


class NpuStateBackend(gated_delta.StateBackend):
    """The backend of `NpuGatedDeltaNet`."""

    builder_class = NpuStateBuilder


class NpuGatedDeltaNet(gated_delta.TorchGatedDeltaNet):
    """A Gated DeltaNet layer on torch_npu's operators."""

    fused_op = GATED_DELTA_DECODE
    backend_class = NpuStateBackend

    def run_batch(
        self, qkvz: Tensor, ba: Tensor, metadata: NpuStateMetadata, output: Tensor
    ) -> None:
        """Run the decodes together and each prefill alone. Zero the rows of no request."""
        count, indices = metadata.num_decodes, metadata.state_indices
        if count < len(output):
            output[count:].zero_()
        if count:
            self.run_fused_op(qkvz[:count], ba[:count], indices[:count], output[:count])
        for row, tokens, has_context in metadata.prefills:
            inputs = qkvz[None, tokens], ba[None, tokens], self.get_weights()
            states = self.get_states(indices[row : row + 1])
            output[None, tokens] = advance_states(*inputs, states, has_context, apply_chunked_rule)

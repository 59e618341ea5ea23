"""The CPU's Gated DeltaNet layer: one kernel call for any batch."""

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport

from vllm_plugin.devices import gated_delta
from vllm_plugin.ops.fused import GATED_DELTA


class CpuStateBuilder(gated_delta.StateMetadataBuilder):
    """The kernel reads every length from a tensor, so graphs can capture any batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS


class CpuStateBackend(gated_delta.StateBackend):
    """The backend of `CpuGatedDeltaNet`."""

    builder_class = CpuStateBuilder


class CpuGatedDeltaNet(gated_delta.TorchGatedDeltaNet):
    """A Gated DeltaNet layer on the C++ kernel."""

    fused_op = GATED_DELTA
    backend_class = CpuStateBackend

    def run_batch(
        self, qkvz: Tensor, ba: Tensor, metadata: gated_delta.StateMetadata, output: Tensor
    ) -> None:
        """Run the kernel on the whole batch."""
        batch, indices = metadata.batch, metadata.state_indices
        lengths = batch.query_start_loc[: len(indices) + 1], batch.seq_lens[: len(indices)]
        self.run_fused_op(qkvz, ba, indices, output, *lengths)

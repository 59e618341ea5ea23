"""The CPU's collectives, over gloo."""

from torch import Tensor

from vllm_plugin.devices.communicator import TorchCommunicator
from vllm_plugin.devices.cpu.graphs import record_as_one_call


class GlooCommunicator(TorchCommunicator):
    """vLLM's device communicator for the CPU."""

    @record_as_one_call
    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        """Return this rank's part of the sum of `input_` over all ranks.

        Gloo copies the result out of a temporary tensor, which a replay of its ops would not fill.
        """
        return super().reduce_scatter(input_, dim)

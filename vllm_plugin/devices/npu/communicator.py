"""Collectives over HCCL, and the matmul that is fused with its all-reduce."""

import functools

import torch_npu
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_plugin.devices.communicator import TorchCommunicator


class HcclCommunicator(TorchCommunicator):
    """vLLM's device communicator for the NPU."""

    @functools.cached_property
    def hccl_name(self) -> str:
        """The name by which torch_npu's fused operators identify this HCCL communicator."""
        return self.device_group._get_backend(self.device).get_hccl_comm_name(self.global_rank)


def linear_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group_name: str) -> Tensor:
    """Run `fused.LINEAR_ALL_REDUCE`."""
    name = get_tp_group().device_communicator.hccl_name
    return torch_npu.npu_mm_all_reduce_base(x.contiguous(), weight.t(), name, bias=bias)


def get_group_reason(*arguments: object) -> str | None:
    """Return why a kernel cannot reduce over the group that its last argument names, or None."""
    if (group_name := arguments[-1]) != get_tp_group().unique_name:
        return f"only the tensor-parallel group's reduction can be fused, not {group_name}'s"
    return None

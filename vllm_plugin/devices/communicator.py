"""Collectives through `torch.distributed`, for devices that vLLM has no communicator for."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


def pad_rows(x: Tensor, row_count: int) -> Tensor:
    """Return `x` as a contiguous tensor, with rows of zeros appended up to `row_count`."""
    if len(x) == row_count:
        return x.contiguous()
    return torch.cat([x, x.new_zeros(row_count - len(x), *x.shape[1:])])


class TorchCommunicator(DeviceCommunicatorBase):
    """vLLM's base communicator, with an out-of-place all-reduce and the exchanges of MoE layers.

    Across data-parallel ranks, an MoE layer all-gathers the tokens and reduce-scatters its results.
    In a graph every rank has the same token count. Otherwise they are padded for the collective.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        """Return the sum of `input_` over all ranks in a new tensor."""
        # `torch.distributed` reduces in place, but vLLM's op must not mutate its input.
        return super().all_reduce(input_.clone(memory_format=torch.contiguous_format))

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        """Concatenate all ranks' `input_`, or each tensor of it. Rank `i` has `sizes[i]` rows."""
        if isinstance(input_, Tensor):
            return self._gather_rows(input_, dim, sizes)
        return [self._gather_rows(tensor, dim, sizes) for tensor in input_]

    def _gather_rows(self, input_: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        if sizes is None or len(set(sizes)) == 1:
            return self.all_gather(input_.contiguous(), dim)
        _check_row_dimension(dim)
        chunks = self.all_gather(pad_rows(input_, max(sizes)), 0).chunk(self.world_size)
        return torch.cat([chunk[:size] for chunk, size in zip(chunks, sizes, strict=True)])

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        """Return this rank's part of the sum of `input_`. Rank `i` gets `sizes[i]` rows."""
        if sizes is None or len(set(sizes)) == 1:
            return self.reduce_scatter(input_, dim)
        _check_row_dimension(dim)
        padded = torch.cat([pad_rows(chunk, max(sizes)) for chunk in input_.split(sizes)])
        return self.reduce_scatter(padded, 0)[: sizes[self.rank_in_group]]

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        """Return the hidden states and the router logits of all data-parallel ranks."""
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        """Return this rank's rows of the sum of all ranks' expert outputs `hidden_states`."""
        return self.all2all_manager.combine(hidden_states, is_sequence_parallel)


def _check_row_dimension(dim: int) -> None:
    if dim != 0:
        raise NotImplementedError(f"Unequal sizes are supported only for dim=0, not {dim=}.")

"""The reduce-scatters of sequence parallelism, which leave each rank a shard of the tokens.

The rows are padded with zeros to a multiple of `world_size`, and rank `i` of the tensor-parallel
group `group_name` gets the `i`-th part, as from vLLM's `sequence_parallel_chunk`.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_plugin.ops.check_spec import SAMPLE_ROWS, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, Output
from vllm_plugin.ops.linear import linear


def reduce_scatter_rows(x: Tensor, world_size: int, group_name: str) -> Tensor:
    """Return this rank's shard of the sum of all ranks' `x`."""
    total = torch.ops.vllm.all_reduce(x, group_name)
    padded = torch.nn.functional.pad(total, (0, 0, 0, -len(x) % world_size))
    return padded.chunk(world_size)[get_tp_group().rank_in_group].clone()


def linear_reduce_scatter(x: Tensor, weight: Tensor, world_size: int, group_name: str) -> Tensor:
    """Return this rank's shard of the sum of all ranks' `x @ weight.T`."""
    return reduce_scatter_rows(linear(x, weight, None), world_size, group_name)


def _describe_shard(x: Any, width: int, world_size: int) -> list[Output]:
    return [(((x.shape[0] + world_size - 1) // world_size, width), x.dtype)]


def _check_with_group(*samples: Sample) -> CheckSpec:
    return CheckSpec(lambda _: (*samples, get_tp_group().world_size, get_tp_group().unique_name))


REDUCE_SCATTER_ROWS = FusedOp(
    "reduce_scatter_rows",
    reduce_scatter_rows,
    lambda x, world_size, _: _describe_shard(x, x.shape[1], world_size),
    _check_with_group(SAMPLE_ROWS),
    is_collective=True,
)
LINEAR_REDUCE_SCATTER = FusedOp(
    "linear_reduce_scatter",
    linear_reduce_scatter,
    lambda x, weight, world_size, _: _describe_shard(x, weight.shape[0], world_size),
    _check_with_group(SAMPLE_ROWS, Sample((SAMPLE_WIDTH, SAMPLE_WIDTH))),
    is_collective=True,
)

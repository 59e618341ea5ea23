"""The kernels of sequence parallelism: a reduce-scatter, alone or fused with a matmul."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch_npu
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.utils.math_utils import round_up

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.communicator import pad_rows
from vllm_plugin.devices.npu.communicator import get_group_reason
from vllm_plugin.devices.npu.kernel_set import get_max_decode_batch_tokens
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops.fused import LINEAR_REDUCE_SCATTER, REDUCE_SCATTER_ROWS
from vllm_plugin.ops.kernel_set import Kernel, KernelSet

# The rank counts and the inner dimensions that `npu_mm_reduce_scatter_base` takes.
WORLD_SIZES = 2, 4, 8
INNER_SIZES = range(256, 65535)
type ModuleLister = Callable[[], Iterable[nn.Module]]


def reduce_scatter_rows(x: Tensor, world_size: int, group_name: str) -> Tensor:
    """Run `fused.REDUCE_SCATTER_ROWS`."""
    return get_tp_group().reduce_scatter(pad_rows(x, round_up(len(x), world_size)), 0)


def linear_reduce_scatter(x: Tensor, weight: Tensor, world_size: int, group_name: str) -> Tensor:
    """Run `fused.LINEAR_REDUCE_SCATTER`. The operator's other `comm_mode` is for training only."""
    name = get_tp_group().device_communicator.hccl_name
    x = pad_rows(x, round_up(len(x), world_size))
    return torch_npu.npu_mm_reduce_scatter_base(x, weight.t(), name, world_size, comm_mode="aiv")


def _get_matmul_reason(
    list_modules: ModuleLister, x: TensorSpec, weight: TensorSpec, world_size: int, group_name: str
) -> str | None:
    if x.shape[1] not in INNER_SIZES:
        return f"in_features={x.shape[1]} is outside {INNER_SIZES.start} to {INNER_SIZES[-1]}"
    # Only the first rank's graph adds the bias, but all ranks must run the same collective.
    for layer in list_modules():
        has_bias = isinstance(layer, RowParallelLinear) and layer.bias is not None
        if has_bias and (layer.output_size, layer.input_size_per_partition) == weight.shape:
            return "a row-parallel layer of this shape has a bias"
    return get_group_reason(group_name)


def add_kernels(
    kernels: KernelSet, config: VllmConfig, has_links: bool, list_modules: ModuleLister
) -> KernelSet:
    """Return `kernels` with those of sequence parallelism, if `config` enables it.

    They serve only batches that are too large for a graph.

    Args:
        has_links: Whether the links between the ranks' devices support the fused operator.
        list_modules: Returns the modules of the worker's models, once those have loaded.
    """
    world_size = config.parallel_config.tensor_parallel_size
    if world_size == 1 or not get_resolved_settings(config).sequence_parallel:
        return kernels
    create_kernel = partial(Kernel, min_tokens_exclusive=get_max_decode_batch_tokens(config))
    table = dict(kernels.kernels)
    table[REDUCE_SCATTER_ROWS] = create_kernel(
        reduce_scatter_rows, get_unsupported_reason=get_group_reason
    )
    if has_links and world_size in WORLD_SIZES:
        table[LINEAR_REDUCE_SCATTER] = create_kernel(
            linear_reduce_scatter, get_unsupported_reason=partial(_get_matmul_reason, list_modules)
        )
    return replace(kernels, kernels=table)

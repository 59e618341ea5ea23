"""The checks of `doctor --full` that need a worker's device, but no model.

This module imports vLLM, so only subprocesses may import it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, graph_capture
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_plugin.compiler.check_inputs import get_sample_specs
from vllm_plugin.compiler.self_check import SelfCheck, check_every_kernel
from vllm_plugin.ops.check_spec import Arguments
from vllm_plugin.ops.definition import OPS_BY_NAME, FusedOp
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ranks import gather_tp_ranks
from vllm_plugin.worker.worker import SpliceWorker

# A time is the least mean of this many rounds. Each has as many calls as fit `ROUND_SECONDS`.
ROUND_COUNT, ROUND_SECONDS, MAX_CALLS_PER_ROUND = 3, 0.01, 50
COLLECTIVE_ROWS_PER_RANK, COLLECTIVE_WIDTH = 8, 256


class Collective(NamedTuple):
    """One of vLLM's collectives.

    Attributes:
        run: Maps a group and this rank's input to this rank's output.
        reference: Maps the inputs of all ranks, stacked, and a rank to that rank's output.
        is_captured: Whether a model's graph can contain it.
    """

    run: Callable[[GroupCoordinator, Tensor], Tensor]
    reference: Callable[[Tensor, int], Tensor]
    is_captured: bool = False


def _list_uneven_sizes(rank_count: int) -> list[int]:
    """Return a row count for each rank. They differ, and add up to the rows of an input."""
    return [COLLECTIVE_ROWS_PER_RANK + extra for extra in (-3, *[0] * (rank_count - 2), 3)]


def _gather_uneven(group: GroupCoordinator, x: Tensor) -> Tensor:
    sizes = _list_uneven_sizes(group.world_size)
    return group.all_gatherv([x[: sizes[group.rank_in_group]]], 0, sizes)[0]


def _concatenate_uneven(inputs: Tensor, rank: int) -> Tensor:
    sizes = _list_uneven_sizes(len(inputs))
    return torch.cat([x[:size] for x, size in zip(inputs, sizes, strict=True)])


def _send_to_next_rank(group: GroupCoordinator, x: Tensor) -> Tensor:
    """Return the previous rank's `x`, as a pipeline stage does. The first rank returns its own."""
    received = x if group.is_first_rank else group.recv(x.shape, x.dtype)
    if not group.is_last_rank:
        group.send(x)
    return received


COLLECTIVES = {
    "all_reduce": Collective(GroupCoordinator.all_reduce, lambda xs, _: xs.sum(0), True),
    "all_gather": Collective(lambda g, x: g.all_gather(x, 0), lambda xs, _: xs.flatten(0, 1), True),
    "reduce_scatter": Collective(
        lambda group, x: group.reduce_scatter(x, 0),
        lambda xs, rank: xs.sum(0).chunk(len(xs))[rank],
        True,
    ),
    "all_gatherv": Collective(_gather_uneven, _concatenate_uneven),
    "reduce_scatterv": Collective(
        lambda group, x: group.reduce_scatterv(x, 0, _list_uneven_sizes(group.world_size)),
        lambda xs, rank: xs.sum(0).split(_list_uneven_sizes(len(xs)))[rank],
    ),
    "broadcast": Collective(GroupCoordinator.broadcast, lambda xs, _: xs[0]),
    "send and recv": Collective(_send_to_next_rank, lambda xs, rank: xs[max(rank - 1, 0)]),
}


def run_on_worker(
    task: Callable[[SpliceWorker], Any], config: VllmConfig, init_method: str, rank: int
) -> Any:
    """Open the device of `rank` as an engine does, and return the result of `task` on its worker.

    Args:
        init_method: The URL at which the ranks meet.
    """
    wrapper = WorkerWrapperBase(global_rank=rank)
    options = {"rank": rank, "local_rank": rank, "distributed_init_method": init_method}
    wrapper.init_worker([options | {"vllm_config": config, "is_driver_worker": rank == 0}])
    wrapper.init_device()
    with set_current_vllm_config(config), torch.inference_mode():
        result = task(wrapper.worker)
    if current_platform.device_type != "cpu":
        torch.accelerator.synchronize()  # It raises the error of an asynchronous launch.
    return result


def list_kernels(worker: SpliceWorker) -> tuple[dict[str, str | None], int | None]:
    """Return each kernel's `disabled_reason` by its op's name, and the accelerator count if any."""
    kernels = worker.create_kernel_set().kernels
    reasons = {op.name: kernel.disabled_reason for op, kernel in kernels.items()}
    return reasons, None if worker.device.type == "cpu" else torch.accelerator.device_count()


def check_operator(name: str, worker: SpliceWorker) -> None:
    """Run the platform's operator check `name`."""
    with current_platform.suspend_launch_queue():
        current_platform.get_operator_checks()[name](worker.model_config.dtype, worker.device)


def check_kernel(name: str, worker: SpliceWorker) -> list[dict[str, Any]]:
    """Raise ValueError if the op's kernel fails its self-check. Otherwise return its timings."""
    op, kernels, dtype = OPS_BY_NAME[name], worker.create_kernel_set(), worker.model_config.dtype
    kernel = kernels.kernels[op]
    kernels = replace(kernels, kernels={op: kernel})
    with current_platform.suspend_launch_queue():
        if error := check_every_kernel(kernels, dtype, worker.device)[name]:
            raise ValueError(error)
    call = name, get_sample_specs(op, dtype, worker.device, kernel)
    min_tokens = kernel.min_tokens_exclusive + 1
    cases = list(SelfCheck(kernels).create_cases(call, min_tokens, kernel.max_tokens, {}))
    extremes = dict.fromkeys([cases[0], cases[-1]])
    return [_time_both_forms(op, kernels, create(), worker) for _, create in extremes]


def _time_both_forms(
    op: FusedOp, kernels: KernelSet, arguments: Arguments, worker: SpliceWorker
) -> dict[str, Any]:
    """Return the shape of the first of `arguments`, and the times of the kernel and reference."""
    converted = dict(arguments)
    if (name := op.check.kv_cache_parameter) and arguments.get(name) is not None:
        converted[name] = kernels.convert_cache(arguments[name])
    fused = partial(kernels.kernels[op].run, *op.pack_arguments(converted.values()))
    unfused = partial(op.reference, *op.pack_arguments(arguments.values()))
    return {
        "shape": list(next(iter(arguments.values())).shape),
        "fused_us": _measure_microseconds(fused, worker),
        "unfused_us": _measure_microseconds(unfused, worker),
    }


def _measure_microseconds(function: Callable[[], Any], worker: SpliceWorker) -> float:
    """Return the time of one call of `function` among consecutive ones, with its launches."""

    def time_calls(call_count: int) -> float:
        timer = worker.graphs.start_timer()
        for _ in range(call_count):
            function()
        timer.stop()
        return timer.get_elapsed_seconds() / call_count

    seconds = max(gather_tp_ranks(time_calls(1)))  # All ranks must make equally many calls.
    call_count = int(ROUND_SECONDS / max(seconds, ROUND_SECONDS / MAX_CALLS_PER_ROUND)) or 1
    return round(1e6 * min(time_calls(call_count) for _ in range(ROUND_COUNT)), 1)


def check_collective(name: str, uses_graph: bool, worker: SpliceWorker) -> None:
    """Raise AssertionError if the collective `name` gives this rank a wrong result.

    Args:
        uses_graph: Whether to capture it too, and to replay it on other inputs.
    """
    group, (run, reference, _) = get_tp_group(), COLLECTIVES[name]
    rank, generator = group.rank_in_group, torch.Generator().manual_seed(0)
    shape = 2, group.world_size, group.world_size * COLLECTIVE_ROWS_PER_RANK, COLLECTIVE_WIDTH
    # Sums of these integers are exact in any dtype.
    first, second = torch.randint(-8, 9, shape, generator=generator).to(worker.model_config.dtype)
    x = first[rank].to(worker.device, copy=True)
    torch.testing.assert_close(run(group, x).cpu(), reference(first, rank), rtol=0, atol=0)
    if not uses_graph:
        return
    graphs = worker.graphs
    graph = graphs.create_graph()
    use_stream = getattr(graphs, "use_capture_stream", partial(graph_capture, worker.device))
    with use_stream(), graphs.capture(graph, None):
        output = run(group, x)
    x.copy_(second[rank])
    graph.replay()
    torch.testing.assert_close(output.cpu(), reference(second, rank), rtol=0, atol=0)

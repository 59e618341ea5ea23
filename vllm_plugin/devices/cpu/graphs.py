"""Graph capture on the CPU: record each kernel call, and replay it on the same buffers.

Replay skips the model's Python, which is a quarter of a small model's decode step. As on an
accelerator, a graph records only addresses, so an input that has moved gives a wrong result.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves
from vllm.forward_context import (
    get_forward_context,
    is_forward_context_available,
    override_forward_context,
)

from vllm_plugin.capture import host_reads
from vllm_plugin.devices.cpu import native

aten = torch.ops.aten
# Replay has nothing to compute for these, nor for a view, whose storage is an input's.
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided}
_ALLOCATIONS |= {aten.new_empty, aten.new_empty_strided}
# Ops written in Python. Some read the forward context, so the calls inside them are recorded.
_PYTHON_NAMESPACES = {"splice", "vllm", "vllm_ir"}
_CPU_DISPATCH_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ADVICE = "A graph cannot replay that. Set cudagraph_mode to NONE."


class RecordedGraph:
    """A recording of kernel calls.

    Attributes:
        steps: The calls that `replay` makes, in order.
        storages: The storages that the calls use, which must stay alive because native calls hold
            addresses. A tensor would not do: an assignment to its `data` frees the storage.
    """

    def __init__(self) -> None:
        self.steps: list[Callable[[], Any]] = []
        self.storages: set[torch.UntypedStorage] = set()

    def replay(self) -> None:
        """Run the recorded calls. If one raises, run the rest and then raise its error."""
        remaining_steps = iter(self.steps)
        try:
            for step in remaining_steps:
                step()
        except Exception:
            # A device would run the rest too, and other ranks wait for its collectives.
            for step in remaining_steps:
                with suppress(Exception):
                    step()
            raise

    def add_call(self, call: Callable[[], Any], results: Any) -> None:
        """Record `call`. Replay copies its outputs into `results`, the outputs at capture."""
        buffers = tree_leaves(results)

        def replay_call() -> None:
            for buffer, output in zip(buffers, tree_leaves(call()), strict=True):
                if isinstance(buffer, Tensor) and buffer.data_ptr() != output.data_ptr():
                    if buffer.shape != output.shape:  # `copy_` would broadcast.
                        shapes = f"{list(buffer.shape)} to {list(output.shape)}"
                        raise RuntimeError(f"An output's shape changed from {shapes}. {_ADVICE}")
                    buffer.copy_(output)

        self.steps.append(replay_call)


class _RecordingMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that records each op into `graph`, and rejects those that cannot replay."""

    def __init__(self, graph: RecordedGraph) -> None:
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.graph.storages |= (inputs := _get_storages((args, kwargs)))
        if op.namespace in _PYTHON_NAMESPACES:
            with self:
                return op.redispatch(_CPU_DISPATCH_KEYS, *args, **kwargs)
        if host_reads.reads_scalar(op):
            raise RuntimeError(f"{op} reads a value on the host. {_ADVICE}")
        if host_reads.has_dynamic_output_shape(op, args, kwargs):
            raise RuntimeError(f"The output shape of {op} depends on its input values. {_ADVICE}")
        results = op(*args, **kwargs)
        self.graph.storages |= (outputs := _get_storages(results))
        if op.namespace == "c10d":
            self.graph.steps.append(partial(_run_collective, op, *args, **kwargs))
        elif op._schema.is_mutable or not (outputs <= inputs or op.overloadpacket in _ALLOCATIONS):
            self.graph.add_call(partial(op, *args, **kwargs), results)
        return results


def _run_collective(collective: OpOverload, *args: Any, **kwargs: Any) -> None:
    """Start `collective`, and wait for the `Work` that it returns last."""
    torch.distributed.Work.unbox(tree_leaves(collective(*args, **kwargs))[-1]).wait()


def _get_capturing_graph() -> RecordedGraph | None:
    """Return the graph that this thread is recording into, if any."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return next((mode.graph for mode in modes if isinstance(mode, _RecordingMode)), None)


def _record_launch(*launch_args: Any) -> None:
    if (graph := _get_capturing_graph()) is not None:
        graph.steps.append(partial(native.launch_kernel, *launch_args))


def record_as_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a graph records it as one Python call, instead of its ops.

    Use it for code that reads tensor values or bypasses the dispatcher, as Inductor and NumPy do.
    """

    @wraps(function, updated=())
    def call_and_record(*inputs: Any, **options: Any) -> Any:
        if (graph := _get_capturing_graph()) is None:
            return function(*inputs, **options)
        forward_context = get_forward_context() if is_forward_context_available() else None

        def call_function() -> Any:
            with override_forward_context(forward_context):
                return function(*inputs, **options)

        with _python_dispatch._disable_current_modes():
            results = call_function()
        graph.add_call(call_function, results)
        return results

    return call_and_record


def _get_storages(values: Any) -> set[torch.UntypedStorage]:
    """Return the storages of the tensors in the pytree `values`. They compare by identity."""
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


class _HostTimer:
    """Measures wall-clock time from its construction: CPU kernels run synchronously."""

    def __init__(self) -> None:
        self._start = self._end = time.perf_counter()

    def stop(self) -> None:
        """End the measurement."""
        self._end = time.perf_counter()

    def get_elapsed_seconds(self) -> float:
        """Return the seconds from construction to `stop`."""
        return self._end - self._start


class CpuGraphs:
    """The `GraphDevice` of the CPU."""

    create_graph = RecordedGraph
    use_capture_stream = nullcontext  # The CPU has no streams.
    start_timer = _HostTimer
    make_capturable = staticmethod(record_as_one_call)

    @contextmanager
    def capture(self, graph: RecordedGraph, pool: object) -> Iterator[None]:
        """Run the block, and record its ops and native launches into `graph`. Ignore `pool`."""
        with native.observe_launches(_record_launch), _RecordingMode(graph):
            yield

    def weak_ref_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` itself: the CPU's graphs share no memory pool."""
        return tensor

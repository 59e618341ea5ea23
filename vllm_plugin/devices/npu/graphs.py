"""NPU graphs, and the graph tasks whose host arguments are updated on every replay."""

import re
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch_npu
from torch_npu import npu

from vllm_plugin.capture.timer import EventTimer
from vllm_plugin.devices.npu.task_queue import StepMonitor

capturing_graph: ContextVar["NpuGraph | None"] = ContextVar("capturing_graph", default=None)
# torch_npu's pinned allocator keeps a raw pointer to a graph whose `capture_begin` failed.
_failed_graphs: list[npu.NPUGraph] = []


def is_stream_limit_error(error: BaseException) -> bool:
    """Return whether `error` has a CANN code for exhausted streams, 207005 or 207008.

    torch_npu reports the code only in the message.
    """
    # Ending a capture that has failed can raise a second error.
    return re.search(r"(?<!PID:)\b20700[58]\b", f"{error} {error.__context__}") is not None


class CaptureError(RuntimeError):
    """The captured code has an operation that a graph cannot record. It can still run eagerly."""


@contextmanager
def _classify_capture_errors() -> Iterator[None]:
    """Raise CaptureError for each RuntimeError that running without graphs would avoid."""
    try:
        yield
    except RuntimeError as error:
        if is_stream_limit_error(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        raise CaptureError(str(error)) from error


class _Task(NamedTuple):
    """One captured op whose host arguments can be updated.

    Attributes:
        launch: Calls the op with its current arguments.
        handle: torch_npu's handle of the task group.
        update_event: What the replay waits on before it runs the op, if updates overlap it.
    """

    launch: Callable[[], Any]
    handle: Any
    update_event: Any


class NpuGraph:
    """A `torch_npu.npu.NPUGraph` with the tasks to update on each replay.

    torch_npu's automatic task update silently skips the ops inside a custom op.

    Args:
        update_stream: The stream on which updates overlap the replay, at the cost of an event for
            each task. If None, they precede the replay on its own stream.
        monitor: Stops a replay whose collectives would pass wrong values to other ranks.
    """

    def __init__(self, update_stream: npu.Stream | None, monitor: StepMonitor) -> None:
        self.npu_graph = npu.NPUGraph()
        self._update_stream, self._monitor = update_stream, monitor
        self._tasks: list[_Task] = []

    def add_task(self, launch: Callable[[], Any]) -> None:
        """Capture the op that `launch` calls. Each replay calls it again, for new arguments."""
        stream, update_event = npu.current_stream(), None
        if self._update_stream is not None:
            update_event = npu.ExternalEvent()
            update_event.wait(stream)
            update_event.reset(stream)
        npu.graph_task_group_begin(stream)
        launch()
        self._tasks.append(_Task(launch, npu.graph_task_group_end(stream), update_event))

    def replay(self) -> None:
        """Replay the graph, with the current arguments in each task."""
        if self._tasks:  # A replay bypasses the task queue, which may have dropped its inputs.
            self._monitor.check_queue()
        if (stream := self._update_stream) is None or not self._tasks:
            for task in self._tasks:
                self._update_task(task)
            self.npu_graph.replay()
            return
        # Updates wait for the previous replay. This replay waits at each task for its update.
        stream.wait_stream(npu.current_stream())
        self.npu_graph.replay()
        pending = deque(self._tasks)
        try:
            with npu.stream(stream):
                while pending:
                    self._update_task(pending[0])
                    pending.popleft().update_event.record(stream)
        except BaseException as error:
            self._monitor.exit_if_peers_wait(error)
            self.skip_updates(len(self._tasks) - len(pending))
            raise

    def skip_updates(self, start: int = 0) -> None:
        """Let a replay run its tasks from index `start` without updates, instead of hanging."""
        if self._update_stream is not None:
            for task in self._tasks[start:]:
                task.update_event.record(self._update_stream)

    def _update_task(self, task: _Task) -> None:
        stream = npu.current_stream()
        npu.graph_task_update_begin(stream, task.handle)
        try:
            task.launch()
        finally:
            npu.graph_task_update_end(stream)


class NpuGraphs:
    """The NPU's `NonCudaGraphDevice`. Its length is the number of live captured graphs.

    Args:
        overlaps_updates: Whether a replay starts before its task updates are issued. That saves
            time only if the device would otherwise be idle.

    Attributes:
        monitor: Detects a failure of the task queue, once the worker has started it.
    """

    start_timer = EventTimer
    weak_ref_tensor = staticmethod(torch_npu._C._weak_ref_tensor)

    def __init__(self, overlaps_updates: bool = True) -> None:
        self._capture_stream = npu.Stream()
        self._update_stream = npu.Stream() if overlaps_updates else None
        self.monitor = StepMonitor(self._skip_updates)
        self._captured: weakref.WeakSet[NpuGraph] = weakref.WeakSet()
        # Maps vLLM's pool handles to torch_npu's, whose pool is destroyed with its last graph.
        self._pools: defaultdict[Any, Any] = defaultdict(npu.graph_pool_handle)

    def __len__(self) -> int:
        return len(self._captured)

    def create_graph(self) -> NpuGraph:
        """Return an empty graph."""
        return NpuGraph(self._update_stream, self.monitor)

    @contextmanager
    def use_capture_stream(self) -> Iterator[npu.Stream]:
        """Make the capture stream current, ordered with the previous stream on entry and exit."""
        previous = npu.current_stream()
        self._capture_stream.wait_stream(previous)
        try:
            with npu.stream(self._capture_stream):
                yield self._capture_stream
        finally:
            previous.wait_stream(self._capture_stream)

    @contextmanager
    def capture(self, graph: NpuGraph, pool: Any) -> Iterator[None]:
        """Capture the block's ops into `graph`, allocating from `pool`.

        Raises:
            CaptureError: If the capture fails, and the block could still run eagerly.
        """
        # `torch.npu.graph` would also synchronise and empty two caches, for every piece and size.
        self._begin_capture(graph, self._pools[pool])
        token = capturing_graph.set(graph)
        with _classify_capture_errors():
            try:
                yield
            finally:
                capturing_graph.reset(token)
                self._end_capture(graph, self._pools[pool])

    def _begin_capture(self, graph: NpuGraph, pool: Any) -> None:
        try:
            graph.npu_graph.capture_begin(pool)
        except RuntimeError as error:
            # torch_npu does not clean up, so the pool's memory would leak.
            if is_stream_limit_error(error):
                _failed_graphs.append(graph.npu_graph)
                torch_npu._C._npu_endAllocateToPool(npu.current_device(), pool)
                torch_npu._C._npu_releasePool(npu.current_device(), pool)
            raise

    def _end_capture(self, graph: NpuGraph, pool: Any) -> None:
        try:
            graph.npu_graph.capture_end()
        except RuntimeError as error:
            if is_stream_limit_error(error):
                torch_npu._C._npu_releasePool(npu.current_device(), pool)
            raise
        self._captured.add(graph)

    def _skip_updates(self) -> None:
        """Unblock any replay that waits for an update. No graph may be replayed afterwards."""
        for graph in self._captured:
            graph.skip_updates()

    def release(self) -> None:
        """Return every graph's streams and memory to the driver."""
        npu.synchronize()
        for graph in self._captured:
            graph.npu_graph.reset()
        self._captured.clear()
        self._pools.clear()

    def make_capturable(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return `compiled`, whose launches a graph captures directly."""
        return compiled

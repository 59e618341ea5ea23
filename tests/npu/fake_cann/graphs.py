"""Graph capture, replay and task updates, and the streams and memory that live graphs hold."""

import ctypes
import itertools
import math
import threading
from dataclasses import dataclass

from tests.npu.fake_cann import native, streams
from tests.npu.fake_cann.native import DeviceError
from tests.npu.fake_cann.streams import Action, Task

GRAPH_BYTES = 256 * 1024
# What an Atlas A3 has before HDK 25.5.1, for graphs and for the streams that torch_npu creates.
DEVICE_STREAMS = 1984


@dataclass(eq=False)
class Budget:
    """A limit on the streams of live graphs. See `instruments` for the fields."""

    streams: float = math.inf
    code: int = 0
    at: str = "end"
    held_count: int = 0
    refusal_count: int = 0

    def require_streams(self, count, code=None):
        """Raise DeviceError if `count` more streams would exceed this limit or the device's."""
        for limit, others in (self, 0), (device_budget, native.stream_count.value):
            if (held := limit.held_count + others) + count > limit.streams:
                limit.refusal_count += 1
                raise DeviceError(f"{held} of {limit.streams} streams are held", code or limit.code)

    def hold_streams(self, count):
        """Add `count`, which may be negative, to the streams that graphs hold."""
        self.held_count += count
        device_budget.held_count += count


budget, device_budget = Budget(), Budget(DEVICE_STREAMS, native.NO_STREAM_RESOURCE)
live_by_handle = {}
_groups = {}
_handles = itertools.count(1)


class TaskGroup:
    """Captured tasks that a task update can replace."""

    def __init__(self, tasks):
        self.handle = next(_handles)
        self.tasks = tasks
        self.last_replay = None


class Graph:
    """The steps of one capture, with a vector clock per stream to detect unjoined forks."""

    def __init__(self, origin):
        self.handle = next(_handles)
        self.origin = origin
        self.thread = threading.get_ident()
        self.budget = budget
        # The order of issue is one valid order for work that forks to other streams.
        self.steps = []
        # For each stream in the capture, how much of each stream's work precedes its next step.
        self.clocks = {}
        self.stream_count = 1
        self.memory = ctypes.c_void_p()
        self.checked_free_count = None

    def add(self, stream, step):
        """Append `step`, which was issued on `stream`."""
        self.steps.append(step)
        self.clocks[stream] = self.clocks[stream] | {stream: len(self.steps)}

    def join(self, stream, clock):
        """Add `stream` to the capture, ordered after the vector clock `clock`."""
        if self.origin.capture is not self or stream.capture not in (None, self):
            message = "Waiting, outside a capture, for an event that was recorded in it"
            raise DeviceError(message, native.EVENT_CAPTURED)
        if self.clocks and stream not in self.clocks:  # The graph needs a stream for each fork.
            self.budget.require_streams(len(self.clocks) + 1, native.NO_EVENT_RESOURCE)
        stream.capture, stream.handle.capture = self, self.handle
        self.clocks[stream] = streams.merge_clocks(self.clocks.get(stream, {}), clock)

    def iter_tasks(self):
        """Yield every task, including those in task groups."""
        for step in self.steps:
            if isinstance(step, TaskGroup):
                yield from step.tasks
            elif isinstance(step, Task):
                yield step

    def check_addresses(self):
        """Raise DeviceError if a task uses memory that has been freed."""
        if self.checked_free_count == native.free_count.value:
            return
        for task in self.iter_tasks():
            for view in task.views:
                if view.numel() and not native.cann.fake_cann_is_allocated(view.data_ptr()):
                    raise DeviceError(
                        f"A replay of {task.name} uses a {view.dtype} tensor of shape "
                        f"{list(view.shape)} whose memory was returned to the driver"
                    )
        self.checked_free_count = native.free_count.value


class Replay:
    """One replay of a graph, as a step of a stream's queue."""

    def __init__(self, graph, stream):
        self.steps = graph.steps
        self.position = 0
        self.stream = stream
        self.number = stream.clock.get(stream, 0) + 1

    def advance(self):
        """Run steps until one blocks, and return whether the replay has finished."""
        while self.position < len(self.steps):
            step = self.steps[self.position]
            if isinstance(step, TaskGroup):
                step.last_replay = self
                for task in step.tasks:
                    task.advance()
            elif not step.advance():
                return False
            self.position += 1
        return True

    def precedes(self, stream):
        """Return whether this replay is ordered before the next work that is issued on `stream`."""
        return any(c.get(self.stream, 0) >= self.number for c in (stream.clock, streams.host_clock))


def begin_capture(stream):
    """Start capturing the work that is issued on `stream`."""
    if stream.capture:
        raise DeviceError("The stream is already being captured", native.STREAM_CAPTURED)
    if budget.at == "begin":
        budget.require_streams(1)
    graph = stream.capture = Graph(stream)
    graph.join(stream, {})


def end_capture(stream):
    """End the capture on `stream`, charge its streams and memory, and return its handle."""
    graph = stream.capture
    if not graph or graph.origin is not stream:
        raise DeviceError("No capture began on this stream", native.STREAM_NOT_CAPTURED)
    for member in graph.clocks:
        member.capture = member.handle.capture = member.collected = None
    joined = graph.clocks[stream]
    if any(clock.get(s, 0) > joined.get(s, 0) for s, clock in graph.clocks.items()):
        raise DeviceError("A stream forked in the capture was not joined", native.STREAM_UNJOINED)
    has_collective = any(task.collective for task in graph.iter_tasks())
    graph.stream_count = max(len(graph.clocks), 1 + has_collective)
    graph.budget.require_streams(graph.stream_count)
    if native.cann.aclrtMalloc(ctypes.byref(graph.memory), ctypes.c_size_t(GRAPH_BYTES)):
        raise DeviceError("EL0004: Failed to allocate memory.", native.NO_MEMORY)
    live_by_handle[graph.handle] = graph
    graph.budget.hold_streams(graph.stream_count)
    _groups.update({step.handle: step for step in graph.steps if isinstance(step, TaskGroup)})
    return graph.handle


def destroy_graph(handle):
    """Release the streams, memory and task groups of the graph `handle`."""
    graph = live_by_handle.pop(handle)
    graph.budget.hold_streams(-graph.stream_count)
    native.cann.aclrtFree(graph.memory)
    for step in graph.steps:
        if isinstance(step, TaskGroup):
            del _groups[step.handle]


def replay_graph(handle, stream):
    """Issue a replay of the graph `handle` on `stream`."""
    streams.record_activity("host_calls", "graph replay")
    if stream.capture:
        raise DeviceError("A graph cannot be replayed during a capture", native.STREAM_CAPTURED)
    live_by_handle[handle].check_addresses()
    step = Replay(live_by_handle[handle], stream)
    stream.clock = stream.clock | {stream: step.number}
    stream.issue(step)


def begin_group(stream):
    """Start collecting the tasks of a task group."""
    if not stream.capture:
        raise DeviceError("A task group needs a captured stream", native.STREAM_NOT_CAPTURED)
    _begin_collecting(stream)


def end_group(stream):
    """Add the open task group to the capture, and return its handle."""
    if not stream.capture or stream.collected is None:
        raise DeviceError("No task group is open on this stream", native.TASK_GROUP_STATUS)
    group = TaskGroup(stream.collected)
    stream.collected = None
    stream.issue(group)
    return group.handle


def begin_update(stream, handle):
    """Start collecting the tasks that replace those of the group `handle`."""
    streams.record_activity("host_calls", "task update")
    group = _groups.get(handle)
    if group is None:
        raise DeviceError("The task group belongs to no live graph")
    if group.last_replay and not group.last_replay.precedes(stream):
        raise DeviceError(
            "A task update is not ordered after the previous replay of its graph, "
            "and could overtake it"
        )
    _begin_collecting(stream)
    stream.updating, stream.issuer = group, threading.get_ident()


def end_update(stream):
    """Issue the update, or raise DeviceError if it changes an op, an address or a shape."""
    group, tasks = stream.updating, stream.collected
    if group is None:
        raise DeviceError("No task update is open on this stream", native.TASK_GROUP_STATUS)
    stream.updating = stream.collected = None
    captured, actual = list(map(_get_layout, group.tasks)), list(map(_get_layout, tasks))
    if actual != captured:
        raise DeviceError(
            "A task update must repeat the captured ops on the same addresses and shapes. "
            f"Captured: {captured}. Actual: {actual}"
        )
    stream.issue(Action(setattr, group, "tasks", tasks))


def _begin_collecting(stream):
    if stream.collected is not None:
        raise DeviceError("A task group or update is already open", native.TASK_GROUP_STATUS)
    stream.collected = []


def _get_layout(task):
    return task.name, [(v.data_ptr(), v.dtype, tuple(v.shape), v.stride()) for v in task.views]

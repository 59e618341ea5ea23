"""Streams as queues. Work runs when it is issued, unless it is queued behind an event wait.

A step is any object with `advance()`, which runs as far as it can and returns whether it finished.
"""

import functools
import threading
import time
from collections import deque

from tests.npu.fake_cann import native
from tests.npu.fake_cann.instruments import recorders
from tests.npu.fake_cann.native import DeviceError

TIMEOUT_SECONDS = 120

_lock = threading.RLock()
_streams = {}
_blocked = []
# Errors of work that ran after its launch had returned.
_failures = []
# The kernels that have crashed the device. Every later synchronisation fails.
crashed_kernels = []
# The replays that the host has synchronised with. See `Stream.clock`.
host_clock = {}


class Task:
    """A kernel or a copy, bound to addresses and to the host's values at its launch."""

    __slots__ = ("collective", "name", "run", "views")
    HOST_COPY = "async copy"

    def __init__(self, name, run, views, collective=False):
        self.name, self.run, self.views, self.collective = name, run, views, collective

    def execute(self):
        """Run the task, and record it as a launch."""
        if recorders and self.name != self.HOST_COPY:
            record_activity("launches", self.name)
        self.run()

    def advance(self):
        """Execute the task, and defer its error as a device would."""
        try:
            self.execute()
        except Exception as error:
            defer_failure(self.name, error)
        return True


class Action:
    """A step that calls a function."""

    def __init__(self, function, *arguments):
        self.call = functools.partial(function, *arguments)

    def advance(self):
        """Call the function."""
        self.call()
        return True


class Wait:
    """A step that finishes once `is_done()` is true."""

    def __init__(self, is_done):
        self.advance = is_done


class Record:
    """One `record` call of an event, with its stream's vector clock at that point."""

    def __init__(self, clock, capture=None):
        self.is_reached = False
        self.clock = clock
        self.capture = capture


class Event:
    """An event other than an external one. Waiting for it waits for its latest record."""

    def __init__(self, handle):
        self.handle = native.EventHandle.from_address(handle)
        self.latest = None

    def reach(self, record):
        """Mark `record` as completed."""
        record.is_reached = True
        if record is self.latest:
            self.handle.pending = False


class Stream:
    """A queue of steps, or during a capture, a source of steps for the graph."""

    def __init__(self, handle):
        self.handle = native.StreamHandle.from_address(handle)
        self.queue = deque()
        # The thread that has blocked the stream, or None if the task queue did.
        self.issuer = None
        # The call that makes torch_npu synchronise this stream next.
        self.sync_cause = None
        # For each stream, how many of its replays are known to precede what is issued here next.
        self.clock = {}
        # The graph being captured, and the tasks of an open task group or update.
        self.capture = None
        self.collected = None
        self.updating = None

    def launch(self, task):
        """Add `task` to the open task group, the capture or the queue, or else execute it."""
        if recorders and not self.updating:
            record_activity("host_calls", task.name)
        if self.collected is not None:
            self.collected.append(task)
            return
        if _failures:
            raise_failure()
        if self.capture or self.queue:
            self.issue(task)
        else:
            task.execute()

    def issue(self, step):
        """Append `step` to the capture, or to the queue and run all steps that are ready."""
        if self.capture:
            self.capture.add(self, step)
            return
        with _lock:
            if not self.queue:
                _blocked.append(self)
                self.handle.blocked = True
                self.issuer = None if native.is_queue_thread() else threading.get_ident()
            self.queue.append(step)
            _drain_queues()

    def record(self, event):
        """Record `event` after the work that has been issued on this stream."""
        record_activity("host_calls", "event record")
        if self.capture:
            event.latest = Record(self.capture.clocks[self], self.capture)
        else:
            event.latest = Record(self.clock)
            event.handle.pending = True
            self.issue(Action(event.reach, event.latest))

    def wait(self, event):
        """Order this stream's later work after the latest record of `event`."""
        record_activity("host_calls", "event wait")
        record = event.latest
        if record is None:
            return
        if record.capture:
            record.capture.join(self, record.clock)
        elif self.capture:
            message = "A captured stream waits for an event that was recorded outside the capture"
            raise DeviceError(message, native.CAPTURE_DEPENDENCY)
        else:
            self.clock = merge_clocks(self.clock, record.clock)
            self.issue(Wait(lambda: record.is_reached))

    def synchronize(self, cause):
        """Block the host until the queue is empty, and record `cause` as a sync."""
        # In a capture, torch_npu's random kernels set up their seed on a stream outside it.
        if native.thread.dry_run and not self.capture and _is_capturing():
            return
        _block_host(cause, lambda: not self.queue, self.clock)


def get_stream(handle):
    """Return the stream of a C `handle`, which is created on first use."""
    return _streams.get(handle) or _streams.setdefault(handle, Stream(handle))


get_event = functools.cache(Event)


def synchronize_event(event):
    """Block the host until the latest record of `event` has completed."""
    record = event.latest
    if record and record.capture:
        raise DeviceError("Synchronising a captured event", native.EVENT_CAPTURED)
    if record:
        _block_host("event synchronize", lambda: record.is_reached, record.clock)


def synchronize_device(device):
    """Block the host until every stream of `device` is idle."""
    streams = [stream for stream in list(_streams.values()) if stream.handle.device == device]
    clock = functools.reduce(merge_clocks, (stream.clock for stream in streams), {})
    _block_host("device synchronize", lambda: not any(stream.queue for stream in streams), clock)


def reject_in_capture(cause):
    """Raise DeviceError that names `cause` if this thread is capturing a graph."""
    if _is_capturing():
        message = f"A host synchronisation during graph capture: {cause}"
        raise DeviceError(message, native.STREAM_CAPTURED)


def merge_clocks(clock, other):
    """Return the element-wise maximum of two vector clocks."""
    return clock | {key: count for key, count in other.items() if count > clock.get(key, 0)}


def record_activity(kind, name):
    """Append `name` to the list `kind` of each active recorder."""
    for activity in recorders:
        getattr(activity, kind).append(name)


def defer_failure(name, error):
    """Keep the first asynchronous `error`, to raise it at the next launch or synchronisation."""
    if not _failures:
        _failures.append((name, error))


def raise_failure():
    """Raise the deferred error as a DeviceError."""
    name, error = _failures.pop()
    message = f"{name} failed on the device: {type(error).__name__}: {error}"
    raise DeviceError(message, native.EXECUTION_FAILED) from error


def _is_capturing():
    thread = threading.get_ident()
    return any(s.capture and s.capture.thread == thread for s in list(_streams.values()))


def _reject_open_updates():
    for stream in list(_streams.values()):
        if stream.updating and stream.issuer == threading.get_ident():
            # Closed here, or the stream would keep collecting its launches.
            stream.updating = stream.collected = None
            raise DeviceError("A task update was left open", native.TASK_GROUP_STATUS)


def _drain_queues():
    progressed = True
    while progressed:
        progressed = False
        for stream in _blocked[:]:
            while stream.queue and stream.queue[0].advance():
                stream.queue.popleft()
                progressed = True
            if not stream.queue:
                _blocked.remove(stream)
                stream.handle.blocked = False


def _block_host(cause, is_done, clock):
    """Wait until `is_done()`, or raise DeviceError on a deadlock or a timeout."""
    record_activity("syncs", cause)
    reject_in_capture(cause)
    _reject_open_updates()
    if crashed_kernels:
        raise DeviceError(f"An AI Core exception in {crashed_kernels[0]}", native.EXECUTION_FAILED)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_done():
        with _lock:
            # The thread that started a replay may be about to record the events that it needs.
            is_deadlock = all(s.issuer in (None, threading.get_ident()) for s in _blocked)
            if not is_done() and (is_deadlock or time.monotonic() > deadline):
                raise DeviceError(
                    f"This {cause} would hang: the device waits for an external event that "
                    "nothing is going to record"
                )
        time.sleep(0.001)
    host_clock.update(merge_clocks(host_clock, clock))
    if _failures:
        raise_failure()

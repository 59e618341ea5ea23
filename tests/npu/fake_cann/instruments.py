"""Observe and limit the fake CANN in tests. Importing this module does not load its libraries."""

import contextlib
from dataclasses import dataclass, field

from tests.npu.fake_cann import boot


@dataclass(eq=False)
class Activity:
    """What the host and the device did in a recorded block.

    Attributes:
        launches: The kernels that ran on the device, including replayed ones, such as
            "aten::add.Tensor", "npu::npu_rms_norm", "hccl::all_reduce" and "aten::copy_" (any copy
            or cast within the device).
        host_calls: What the host issued: those names, "async copy", "graph replay", "task update",
            "event record", "event wait" and "event reset".
        ai_cpu_launches: Those of `launches` that run on the AI CPU. See `ai_cpu.py`.
        syncs: The cause of each host synchronisation.
    """

    launches: list[str] = field(default_factory=list)
    host_calls: list[str] = field(default_factory=list)
    ai_cpu_launches: list[str] = field(default_factory=list)
    syncs: list[str] = field(default_factory=list)


recorders: list[Activity] = []


def is_active():
    """Return whether this process runs on the fake CANN."""
    return boot.installed


@contextlib.contextmanager
def capture_activity():
    """Yield a record that collects the launches, host calls and syncs of the block."""
    _require_fake_cann()
    from tests.npu.fake_cann.kernels import wait_for_task_queue

    activity = Activity()
    wait_for_task_queue()
    recorders.append(activity)
    try:
        yield activity
        wait_for_task_queue()
    finally:
        recorders.remove(activity)


@contextlib.contextmanager
def limit_resources(streams=None, code=207008, at="end", memory=None):
    """Limit the resources of this process's devices within the block.

    Args:
        streams: How many streams the graphs that are captured in the block may hold in total.
        code: The error code of a capture that needs more streams.
        at: Whether that capture fails at its "begin" or its "end". The extra stream of a collective
            is only checked at the end.
        memory: Each device's total memory, in bytes.
    """
    _require_fake_cann()
    if at not in ("begin", "end"):
        raise ValueError(f"at must be 'begin' or 'end', not {at!r}")
    from tests.npu.fake_cann import graphs, native

    before = graphs.budget, native.total_memory.value
    if streams is not None:
        graphs.budget = graphs.Budget(streams, code, at)
    if memory is not None:
        native.total_memory.value = memory
    try:
        yield
    finally:
        graphs.budget, native.total_memory.value = before


def count_live_graphs():
    """Return how many graphs this process has captured and not yet reset or destroyed."""
    _require_fake_cann()
    from tests.npu.fake_cann import graphs

    return len(graphs.live_by_handle)


def _require_fake_cann():
    if not is_active():
        raise RuntimeError("This instrument needs the fake CANN: python -m tests.npu.fake_cann ...")

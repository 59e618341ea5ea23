"""Inject failures into the fake CANN. Importing this module does not load its libraries.

A failure in torch_npu's task queue, or a crash, leaves the process unable to use the device.
"""

import contextlib
import math
from dataclasses import dataclass

ANY_KERNEL = "any kernel"
_faults_by_name = {}


@dataclass
class Fault:
    """How the calls of one kernel or CANN function fail.

    Attributes:
        skip_count: How many calls succeed first.
        max_count: How many calls fail after those.
        delay_seconds: How long the task queue's thread takes to fail, while the host continues.
        crashes_device: Whether the kernel launches, and every later synchronisation fails instead.
        failure_count: How many calls have failed.
    """

    skip_count: int = 0
    max_count: float = math.inf
    delay_seconds: float = 0
    crashes_device: bool = False
    failure_count: int = 0


@contextlib.contextmanager
def inject_failure(name, **options):
    """Yield the `Fault` with `options` that each call of `name` in the block has.

    Args:
        name: A kernel such as "npu::npu_rms_norm", `ANY_KERNEL`, or a function in cann/runtime.cpp
            that Python implements, such as "aclrtMemcpyAsync".
    """
    fault = _faults_by_name[name] = Fault(**options)
    try:
        yield fault
    finally:
        del _faults_by_name[name]


def match_fault(name):
    """Count a call of `name`, and return its `Fault` if it must fail."""
    fault = _faults_by_name.get(name)
    if fault is None or fault.failure_count >= fault.max_count:
        return None
    if fault.skip_count:
        fault.skip_count -= 1
        return None
    fault.failure_count += 1
    return fault

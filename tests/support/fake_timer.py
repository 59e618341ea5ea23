"""A `KernelTimer` that returns the times which a test gives it."""

from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

VENDOR_US = 10.0


class TimedCall(NamedTuple):
    """What the plugin's side launches. Attention has no `weight_shape`."""

    num_tokens: int
    weight_shape: tuple[int, ...] | None
    tiling: tuple[int, ...] | None


class FakeTimer(nullcontext):
    """The vendor's side takes VENDOR_US, and the plugin's `get_microseconds(TimedCall)`.

    Attributes:
        calls: The plugin's side of everything that was timed.
    """

    cache_bytes = 1

    def __init__(self, get_microseconds):
        super().__init__()
        self.get_microseconds = get_microseconds
        self.factors = {"timer": "fake"}
        self.calls = []

    def time_launches(self, sides):
        *plugin_sides, vendor_side = sides
        calls = [describe_launch(launches[0]) for launches in plugin_sides]
        self.calls += calls
        times = *map(self.get_microseconds, calls), VENDOR_US
        return [microseconds * 1e-6 * len(vendor_side) for microseconds in times]


def describe_launch(launch):
    """Return the TimedCall of `launch`, which is a partial of a kernel."""
    first, *rest = launch.args
    tiling = launch.keywords.get("tiling")
    if not isinstance(first, Tensor):
        return TimedCall(len(first.query), None, tiling)
    weight = next(x for x in rest if isinstance(x, Tensor) and x.dim() == 2)
    return TimedCall(len(first), tuple(weight.shape), tiling)

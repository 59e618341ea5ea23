"""The interface that a device implements for graph capture."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


class Graph(Protocol):
    """A captured device graph."""

    def replay(self) -> None:
        """Run the captured work again, on the same addresses."""


class Timer(Protocol):
    """Measures the device time of the work that is enqueued while it runs."""

    def stop(self) -> None:
        """End the interval, without waiting for the device."""

    def get_elapsed_seconds(self) -> float:
        """Wait for the work enqueued before `stop`, and return its duration in seconds."""


class GraphDevice(Protocol):
    """Creates, captures and times the graphs of one device type."""

    def create_graph(self) -> Graph:
        """Return an empty graph for `capture`."""

    def capture(self, graph: Any, pool: Any) -> AbstractContextManager[Any]:
        """Record the block's device work into `graph`, allocating from `pool`."""

    def weak_ref_tensor(self, tensor: Tensor) -> Tensor:
        """Return an alias that does not own its memory, so that later captures can reuse it."""

    def make_capturable(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return `compiled` in a form that `capture` records.

        `compiled` is Inductor's code, or a function that is faster if it may read values on the
        host.
        """

    def start_timer(self) -> Timer:
        """Return a running timer."""


class NonCudaGraphDevice(GraphDevice, Protocol):
    """A device other than CUDA, which vLLM's graph manager cannot capture on by itself."""

    def use_capture_stream(self) -> AbstractContextManager[Any]:
        """Make a stream current that graphs can be captured on, and yield it."""

"""Time the work of an asynchronous device."""

import torch


class EventTimer:
    """A timer made of two events on the current stream. It starts when it is constructed."""

    def __init__(self) -> None:
        self._start = torch.Event(enable_timing=True)
        self._end = torch.Event(enable_timing=True, blocking=True)
        self._start.record()

    def stop(self) -> None:
        """Record the end event."""
        self._end.record()

    def get_elapsed_seconds(self) -> float:
        """Wait for the end event, and return the seconds between the two events."""
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

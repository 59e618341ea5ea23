"""The number of decode steps in a multi-step batch."""

import math

MAX_STEPS = 16
# A factor on the measured host time, for the engine's loop and other threads, which are not timed.
HOST_MARGIN = 1.5


def choose_num_steps(
    step_seconds: float,
    host_seconds: float,
    budget_seconds: float,
    num_in_flight: int,
    max_batches: int,
) -> int:
    """Return the fewest steps that keep the device busy, since more make tokens arrive in bursts.

    Args:
        step_seconds: The device time of one step.
        host_seconds: The host time of one batch, in the scheduler and the worker.
        budget_seconds: The limit on the device time of all steps in flight. One step may exceed it.
        num_in_flight: The number of steps already in flight.
        max_batches: The number of concurrent batches, which share the budget equally.
    """
    step_seconds = max(step_seconds, 1e-6)
    budget = int(budget_seconds / step_seconds)
    needed = math.ceil(HOST_MARGIN * host_seconds / step_seconds)
    return max(min(needed, math.ceil(budget / max_batches), budget - num_in_flight, MAX_STEPS), 1)

"""The number of steps in a multi-step batch."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_plugin.steps.step_budget import MAX_STEPS, choose_num_steps

MS = 1e-3
durations = st.floats(0, 20 * MS)


@given(durations, st.lists(durations, min_size=1, max_size=20), durations, st.integers(2, 4))
def test_the_steps_in_flight_fit_the_budget(step_time, host_times, budget, max_batches):
    in_flight = deque(maxlen=max_batches - 1)
    for host_time in host_times:
        num_steps = choose_num_steps(step_time, host_time, budget, sum(in_flight), max_batches)
        assert 1 <= num_steps <= MAX_STEPS
        assert num_steps == 1 or (sum(in_flight) + num_steps) * step_time <= budget * (1 + 1e-9)
        in_flight.append(num_steps)


@pytest.mark.parametrize(
    ("step_ms", "host_ms", "expected"),
    [
        (0.7, 0.2, [1, 1, 1, 1]),  # The device is the bottleneck.
        (0.7, 0.6, [2, 2, 2, 2]),
        (0.5, 9.0, [5, 5, 5, 5]),
        (1.6, 2.0, [2, 1, 2, 1]),
        (6.0, 9.0, [1, 1, 1, 1]),  # One step is over the budget already.
    ],
)
def test_the_step_count_covers_the_host_time_within_the_budget(step_ms, host_ms, expected):
    step_counts = [1]
    for _ in expected:
        step_counts.append(choose_num_steps(step_ms * MS, host_ms * MS, 5 * MS, step_counts[-1], 2))
    assert step_counts[1:] == expected

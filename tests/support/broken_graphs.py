"""A defect for full-step graphs, and the assertion that the self-check has detected one."""

from contextlib import contextmanager
from unittest.mock import patch

from tests.support.cache_corruption import get_warnings
from tests.support.engines import assert_greedy_decoding, create_prompts, get_report
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.runner import StepRunner


@contextmanager
def capture_with_stale_slots(runner_class=StepRunner):
    """Capture graphs that do not compute `slot_mapping`, so each step writes the same slot."""
    with patch.object(runner_class, "map_slots", lambda *args: None):
        yield


def assert_serves_with_fallback_steps(llm, log, tolerance=5e-3):
    """Assert that `llm` serves correctly with fallback steps only, and has logged why."""
    assert_greedy_decoding(llm, create_prompts(5, 3, 9), 6, tolerance)
    report = get_report(llm)
    steps = report["steps"]
    assert (steps["whole"], steps["captured_sizes"]) == (0, [])
    assert steps["ordinary"] == {FallbackReason.SELF_CHECK_FAILED: 6}
    assert report["built_after_ready"] == {}
    assert steps["self_check_error"].startswith("graph size")
    assert sum(steps["self_check_error"] in message for message in get_warnings(log)) == 1

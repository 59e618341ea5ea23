"""The compile report's counters and timeline."""

import time

from vllm_plugin.report import RangeReport, Report


def record_four_steps(report):
    """Record one fallback step, and one multi-step batch of three steps."""
    report.record_step(8, "piecewise")
    report.record_fallback_steps("a prefill", 1)
    report.record_full_steps(2, 3)


def test_mark_ready_discards_only_the_steps_of_start_up():
    report = Report("cpu", "splice")
    report.steps.captured_sizes = [2]
    record_four_steps(report)
    report.mark_ready()
    record_four_steps(report)
    report.mark_ready()
    assert report.as_dict()["steps"] == {
        "captured_sizes": [2],
        "rounds": 1,
        "ordinary": {"a prefill": 1},
        "self_check_error": None,
        "sampler": "vllm",
        "sampler_fallback_reason": None,
        "whole": 3,
        "by_range": {"all": {"piecewise": 1, "whole": 3}},
    }


def test_a_step_is_counted_in_the_narrowest_range():
    report = Report("cpu", "splice")
    report.ranges["Model"] = [RangeReport(1, 16), RangeReport(8, 8)]
    record_four_steps(report)
    assert report.count_steps_by_range() == {"8": {"piecewise": 1}, "1-16": {"whole": 3}}


def test_a_nested_phase_is_excluded_from_the_outer_phase():
    report = Report("cpu", "splice")
    with report.time_phase("load"), report.time_phase("load"), report.time_phase("trace"):
        time.sleep(0.5)
    report.mark_ready()
    with report.time_phase("capture"):
        result = report.as_dict()
    phases = [phase for phase, _, _ in result["timeline"]]
    assert phases == ["other", "load", "trace", "load", "other"]
    assert result["seconds"]["load"] < 0.49 < result["seconds"]["trace"]

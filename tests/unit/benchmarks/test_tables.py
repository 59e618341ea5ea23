"""The GPU benchmark's tables and targets."""

from benchmarks import tables
from benchmarks.cases import GROUPS, LOGPROBS_THROUGHPUT, SAMPLED_THROUGHPUT
from vllm_plugin.cli.bench import metrics


def test_performance_page_shows_the_stored_results():
    expected = tables.BEGIN_MARKER + tables.format_cases() + tables.END_MARKER
    assert expected in tables.PAGE_PATH.read_text()


def test_table_and_targets_use_the_best_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS_PATH", tmp_path / "figures.json")
    monkeypatch.setattr(tables, "PAGE_PATH", tmp_path / "page.md")
    tables.PAGE_PATH.write_text(f"Above\n{tables.BEGIN_MARKER}Outdated\n{tables.END_MARKER}Below\n")
    throughput, sampled = metrics.THROUGHPUT.bind(1), SAMPLED_THROUGHPUT.bind(1)
    step_time, launch_count = metrics.DECODE_DEVICE_TIME.bind(1), metrics.LAUNCH_COUNT.bind(1)
    ttft = metrics.TTFT.bind(32)
    results = {
        "stock": {throughput: 500, step_time: 1200, sampled: 450, launch_count: 300, ttft: 9},
        "stock-full": {throughput: 400, step_time: 1000, ttft: 2},
        "stock-breakable": {},
        "splice": {throughput: 1500, step_time: 800, sampled: 900, launch_count: 99, ttft: 3},
    }
    results["splice"][LOGPROBS_THROUGHPUT.bind(1)] = 1350
    tables.record_case(GROUPS[0].cases[0], "A GPU", results)
    tables.update_page()
    page, verdicts = tables.PAGE_PATH.read_text(), tables.format_verdicts()
    assert page.startswith("Above") and page.endswith("Below\n") and "Outdated" not in page
    assert f"| {throughput.label} | 500 | 400 |  | 1500 | 3.00 |" in page
    assert f"| {step_time.label} | 1200 | 1000 |  | 800 | 1.25 |" in page
    assert launch_count.label not in page
    assert f"({throughput.label}) is 3.000, target 3: met" in verdicts
    assert f"({sampled.label}) is 2.000, target 3: missed" in verdicts
    assert f"({step_time.label}) is 1.250, target 1.9: missed" in verdicts
    assert f"({step_time.label}) is 1.250, target 0.98: met" in verdicts
    assert f"stock ({ttft.label}) is 3.000, target 2.5: met" in verdicts
    assert f"stock-full ({ttft.label}) is 0.667, target 1: missed" in verdicts
    assert "5 logprobs) is 0.900, target 0.95: missed" in verdicts


def test_a_case_without_the_plugins_device_times_keeps_its_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS_PATH", tmp_path / "figures.json")
    case = GROUPS[0].cases[0]
    throughput, step_time = metrics.THROUGHPUT.bind(1), metrics.DECODE_DEVICE_TIME.bind(1)
    results = {name: {throughput: 500, step_time: 1200} for name in case.workload.baselines}
    tables.record_case(case, "A GPU", results | {"splice": {throughput: 1500}})
    section = tables.format_cases()
    assert f"| {throughput.label} | 500 | 500 | 500 | 1500 | 3.00 |" in section
    assert step_time.label not in section + tables.format_verdicts()
    assert metrics.describe_empty_profile("splice") in section
    assert metrics.describe_empty_profile("stock") not in section

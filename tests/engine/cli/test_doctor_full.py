"""`vllm-splice doctor --full` isolates its checks, and writes a report without secrets."""

import json

import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.marks import cpu_only
from vllm_plugin.cli.full_check import ENGINE_CHECKS
from vllm_plugin.ops.definition import OPS_BY_NAME


@pytest.mark.slow
def test_every_check_passes_and_every_kernel_is_timed(splice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = splice("doctor", "--full")
    report = json.loads((tmp_path / "vllm-splice-doctor.json").read_text())
    assert {name: error for name, error in report["checks"].items() if error} == {}
    assert (result.status, "Unfused" in result.text) == (0, True)
    details = report["details"]
    assert details.keys() >= {"kernel add_norm", "kernel linear", *ENGINE_CHECKS}
    assert "collective all_reduce in a graph" in details or details["collectives"]["skipped"]
    for name, check in details.items():
        if name.removeprefix("kernel ") in OPS_BY_NAME and not check["skipped"]:
            assert min(check["timings"][0]["fused_us"], check["timings"][0]["unfused_us"]) > 0


@pytest.mark.slow
@cpu_only
def test_a_crash_or_a_hang_hides_no_other_check(splice, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    monkeypatch.setenv("EXAMPLE_TOKEN", "first-secret")
    monkeypatch.setenv("ASCEND_API_KEY", "second-secret")
    path, worker = tmp_path / "report.json", "tests.engine.cli.workers.FaultyKernelsWorker"
    options = "--only=_norm", "--only=kernel norm", "--timeout=15", "--output", path
    result = splice("doctor", "--full", *options, "--worker-cls", worker)
    report = json.loads(path.read_text())
    errors = {name: error for name, error in report["checks"].items() if error}
    expected = {
        "kernel rms_norm": "Aborted",
        "kernel add_rms_norm": "timeout of 15 s",
        "kernel norm": "$EXAMPLE_TOKEN",
        "kernel norm_add": "max_abs_error",
    }
    assert (result.status, errors.keys()) == (1, expected.keys())
    assert all(text in errors[name] for name, text in expected.items())
    assert "workers.py" in "".join(report["details"]["kernel add_rms_norm"]["log"])
    assert report["details"]["kernel add_norm"]["timings"]
    assert "-secret" not in path.read_text() + result.text + result.errors


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--only", "norm"], "--full"),
        (["--full", "--timeout", "0"], "--timeout"),
        (["--full", "--output", "/absent/report.json"], "/absent/report.json"),
    ],
)
def test_an_invalid_option_is_named_before_any_check(splice, arguments, expected):
    result = splice("doctor", *arguments)
    assert (result.status, expected in result.errors) == (2, True)

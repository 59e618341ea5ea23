"""`vllm-splice doctor` checks every kernel and graph on the NPU."""

import json
import re

import pytest
import torch

from tests.npu.fake_cann import instruments
from tests.npu.serving import needs_fake_cann
from tests.support import REPOSITORY_ROOT
from vllm_plugin.cli.full_check import ENGINE_CHECKS
from vllm_plugin.cli.worker_checks import COLLECTIVES
from vllm_plugin.compiler.self_check import check_every_kernel
from vllm_plugin.devices.npu.kernel_set import create_kernel_set
from vllm_plugin.devices.npu.operator_checks import CHECKS


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_kernel_and_graph_passes(splice, dtype):
    result = splice("doctor", "--dtype", dtype, "--json")
    checks = result.data["checks"]
    assert (result.status, set(checks.values())) == (0, {None})
    assert checks.keys() >= {f"kernel {op.name}" for op in create_kernel_set().kernels}
    assert "uses the NPU" in result.data["facts"]["platform"]


@pytest.mark.slow
def test_every_check_of_the_full_report_passes(splice, tmp_path):
    result = splice("doctor", "--full", "--output", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert {name: error for name, error in report["checks"].items() if error} == {}
    assert result.status == 0
    kernel_names = {f"kernel {op.name}" for op in create_kernel_set().kernels}
    expected = kernel_names | {f"operator {name}" for name in CHECKS} | ENGINE_CHECKS.keys()
    if torch.accelerator.device_count() > 1:
        expected |= {f"collective {name}" for name in COLLECTIVES}
    assert report["checks"].keys() >= expected
    assert all(report["details"][name]["timings"] for name in kernel_names)
    if instruments.is_active():
        for name in "linear_all_reduce", "linear_reduce_scatter":
            assert report["details"][f"kernel {name}"]["timings"]


@pytest.mark.slow
@needs_fake_cann
def test_each_operator_in_the_source_has_a_check():
    device = torch.device("npu", 0)
    with instruments.capture_activity() as activity, torch.inference_mode():
        assert not any(check_every_kernel(create_kernel_set(), torch.bfloat16, device).values())
        for check in CHECKS.values():
            check(torch.bfloat16, device)
        torch.accelerator.synchronize()
    paths = (REPOSITORY_ROOT / "vllm_plugin").rglob("*.py")
    source = "".join(path.read_text() for path in paths)
    launched = set(re.findall(r"::_?(npu_\w+)", " ".join(activity.launches)))
    assert set(re.findall(r"torch_npu\.(npu_\w+)", source)) - launched == {
        # These are collective kernels, which the test of the full report covers.
        "npu_mm_all_reduce_base",
        "npu_mm_reduce_scatter_base",
    }


@pytest.mark.slow
@needs_fake_cann
def test_an_operator_that_crashes_the_device_fails_only_its_own_check(splice, tmp_path):
    worker = "--worker-cls", "tests.npu.crashing_worker.CrashingNormWorker"
    path = tmp_path / "report.json"
    result = splice("doctor", "--full", "--only=rms_norm", "--output", path, *worker)
    checks = json.loads(path.read_text())["checks"]
    assert (result.status, [name for name in checks if checks[name]]) == (1, ["kernel rms_norm"])
    assert "kernel add_rms_norm" in checks

"""Each kind of distribution, installed with pip into a clean environment beside vLLM."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest
import torch

from tests.support import REPOSITORY_ROOT
from tests.support.engines import assert_greedy_tokens, create_prompts
from tests.support.servers import fetch_compile_report, run_small_server

pytestmark = pytest.mark.slow
PRINT_PLATFORM = "from vllm.platforms import current_platform as p; print(type(p).__module__)"


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """Return pip's argument for a wheel, an sdist and a Git URL of the tracked files."""
    checkout = tmp_path_factory.mktemp("checkout")
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=REPOSITORY_ROOT, text=True)
    for name in filter(None, tracked.split("\0")):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY_ROOT / name, checkout / name, follow_symlinks=False)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in ["init", "-q"], ["add", "."], ["commit", "-qm", "All"]:
        subprocess.check_call([*git, *step], cwd=checkout)
    # `build` makes the wheel from the sdist.
    subprocess.check_call([sys.executable, "-m", "build", checkout])
    (wheel,), (sdist,) = (checkout.glob(f"dist/*.{suffix}") for suffix in ("whl", "tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{checkout.as_uri()}"}


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Activate a new environment that links to every installed package except the plugin."""
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"])
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "vllm_splice" not in path.name and path.name != "__pycache__":
            (site / path.name).symlink_to(path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "env" / "bin" / "python"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    return site


def run_python(*arguments, **variables):
    """Return the output of the current Python, run with the environment `variables`."""
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def list_installed(site):
    """Return the top-level packages and the scripts of the environment that has `site`."""
    return {*site.iterdir(), *(site.parents[2] / "bin").iterdir()} - {site / "__pycache__"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_distribution_installs_serves_and_uninstalls(
    distributions, environment, model, tmp_path, kind
):
    before, directory, (prompt,) = list_installed(environment), model("qwen3"), create_prompts(9)
    run_python("-m", "pip", "install", "--no-cache-dir", distributions[kind])
    added = {path.name.partition("-0")[0] for path in list_installed(environment) - before}
    assert added == {"vllm_plugin", "vllm_splice", "vllm-splice"}
    assert len(list(environment.glob("vllm_plugin/cli/templates/*"))) == 2
    assert "0 entries" in run_python(
        tmp_path / "env/bin/vllm-splice", "cache", "list", "--cache-dir=."
    )
    with run_small_server(directory, log=tmp_path / "log") as server:
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)
        report = fetch_compile_report(server.url)
    assert_greedy_tokens(directory, prompt, response.json()["choices"][0]["token_ids"])
    assert report["pipeline"] == "splice" and report["ranges"][0]["matches"]["gated_linear"]
    assert "vllm-splice: Ready" in (tmp_path / "log").read_text()

    run_python("-m", "pip", "uninstall", "--yes", "vllm-splice")
    assert list_installed(environment) == before
    assert run_python("-c", PRINT_PLATFORM).split()[-1].startswith("vllm.platforms.")


def test_install_without_a_compiler_omits_only_the_cpu_kernels(distributions, environment):
    no_compiler = dict.fromkeys(("CC", "CXX"), "/absent/compiler")
    run_python("-m", "pip", "install", "--no-cache-dir", distributions["sdist"], **no_compiler)
    assert not list(environment.glob("vllm_plugin/**/*.so"))
    run_python("-c", "import vllm_plugin.devices.cuda.worker, vllm_plugin.worker.torch_worker")
    doctor = subprocess.run(
        [sys.executable, "-m", "vllm_plugin.cli", "doctor"], capture_output=True
    )
    assert (b"C++17" in doctor.stdout) != torch.cuda.is_available()

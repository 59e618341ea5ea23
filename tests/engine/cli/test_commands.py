"""The subcommands that start an engine."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tests.support import REPOSITORY_ROOT
from tests.support.architectures import SHAPES
from tests.support.engines import get_build_counts
from tests.support.html_pages import INJECTION_PAYLOAD, ParsedPage
from tests.support.servers import SMALL_ENGINE_FLAGS, fetch_compile_report, run_small_server

ENGINE_FLAGS = [*SMALL_ENGINE_FLAGS, "--skip-tokenizer-init", "--kv-cache-memory-bytes=32M"]


def copy_config(directory, target, **changes):
    """Copy only the model's config, with `changes`, to the new directory `target`."""
    target.mkdir()
    config = json.loads(Path(directory, "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


def load_in_browser(page, profile):
    """Return the DOM of `page` after Chromium has loaded it."""
    flags = "headless no-sandbox disable-gpu no-first-run disable-background-networking dump-dom"
    flags += " disable-component-update disable-sync disable-quic"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={profile}"]
    return subprocess.check_output([*command, page.as_uri()], text=True, timeout=120)


def test_explain_reports_matches_and_code_as_text_and_escaped_html(splice, model, tmp_path):
    names = {"architectures": ["Qwen3ForCausalLM", INJECTION_PAYLOAD]}
    directory, file = copy_config(model("qwen3"), tmp_path / "model", **names), tmp_path / "p.html"
    disable_flags = "--additional-config.splice.disabled_rules", "linear"
    result = splice(
        "explain", "--html", file, directory, *ENGINE_FLAGS, "-cc.compile_sizes=[8]", *disable_flags
    )
    assert result.status == 0
    assert re.search(r"Qwen3Model, 8 tokens\n.* 4 qk_norm_rope_kv_write", result.text)
    assert re.search(r"Declined, .*disabled.*: linear\n", result.text)
    assert "13 -> 6" in result.text
    assert "\x1b" not in result.text
    code = [Path(line.strip()) for line in result.text.splitlines() if line.endswith(".py")]
    assert code and all(path.is_file() for path in code)

    html = (
        load_in_browser(file, tmp_path / "profile")
        if shutil.which("chromium")
        else file.read_text()
    )
    page = ParsedPage(html)
    assert page.text.count(INJECTION_PAYLOAD) == 2
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    for expected in (
        "Before fusion: 13 launches",
        "splice::gated_linear",
        "capture",
        code[0].read_text(),
    ):
        assert expected in page.text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_server_compiles_nothing_after_precompile(splice, model, tmp_path, monkeypatch, family):
    directory = model(family, **SHAPES[family])
    config_directory = copy_config(directory, tmp_path / "model")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "built"))
    result = splice(
        "precompile",
        config_directory,
        *SMALL_ENGINE_FLAGS,
        "--skip-tokenizer-init",
        "--port=1",
        "--json",
    )
    assert (result.status, result.data["faults"]) == (0, [])
    assert result.data["reports"][0]["traces"] == 1
    monkeypatch.setenv("VLLM_CACHE_ROOT", str((tmp_path / "built").rename(tmp_path / "moved")))
    with run_small_server(directory, log=tmp_path / "log") as server:
        assert get_build_counts(fetch_compile_report(server.url)) == (0, 0)


@pytest.mark.slow
def test_precompile_fails_if_the_cache_is_disabled(splice, model, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    result = splice("precompile", model("qwen3"), *ENGINE_FLAGS, "--json")
    assert result.status == 1
    assert result.data["faults"]


def test_doctor_passes_every_check(splice):
    result = splice("doctor", "--json")
    facts, checks = result.data["facts"], result.data["checks"]
    assert (result.status, set(checks.values())) == (0, {None})
    assert checks.keys() >= {"kernel add_norm", "kernel linear", "replay of whole steps"}
    assert facts["vllm"].startswith("0.36") and "found" in facts["platform"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the broken worker is CPU-only")
def test_doctor_detects_a_broken_kernel_and_a_broken_graph(splice, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    result = splice(
        "doctor", "--worker-cls", "tests.engine.cli.workers.BrokenKernelWorker", "--json"
    )
    failed = {name for name, error in result.data["checks"].items() if error}
    assert result.status == 1
    assert failed == {"kernel activate", "replay of a model's graph", "replay of whole steps"}


@pytest.mark.slow
def test_doctor_names_a_conflicting_plugin(splice, tmp_path, monkeypatch):
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nother = other:claim\n")
    source = "claim = lambda: 'vllm.platforms.interface.UnspecifiedPlatform'"
    (tmp_path / "other.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = splice("doctor")
    assert result.status == 1
    assert "other (claims the device)" in result.text
    assert re.search(r"platform +FAILED: .*'other'", result.text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "label"),
    [
        ([], "Warm: Init engine, s"),
        (["--interface=serve", "--measure", "agreement", "arrivals"], "p99 first token, ms"),
        (["--peers=transformers", "--measure", "speed", "agreement"], "Output tokens/s, batch 2"),
        (["--peers=ordinary-steps", "--measure=host-time"], "Worker a step, batch 2, µs"),
    ],
    ids=["default", "serve", "transformers", "host time"],
)
def test_bench_reports_and_plots_the_speedup(splice, model, tmp_path, options, label):
    workload = "--batches=2", "--new-tokens=8", "--prompt-tokens=9", "--repeats=1", "--requests=5"
    plot = tmp_path / "speedups.svg"
    result = splice(
        "bench", model("qwen3"), *ENGINE_FLAGS, *workload, *options, "--plot", plot, "--json"
    )
    assert result.status == 0, result.errors
    assert result.data["gains"][label] > 0
    assert label in "".join(ElementTree.parse(plot).getroot().itertext())
    assert result.data["targets"] == [] and "flags" not in result.data["job"]
    equal_counts = [counts["same"] for counts in result.data["agreement"].values()]
    assert equal_counts == (
        [] if "--measure=host-time" in options else [8] * len(result.data["job"]["peers"])
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["explain"], "MODEL"),
        (["explain", "model", "--html", "/absent/page.html"], "/absent/page.html"),
        (["bench", "model", "--repeats", "0"], "--repeats"),
        (["bench", "model", "--measure", "arrivals"], "--interface serve"),
        pytest.param(["precompile", "./absent"], "directory ./absent", marks=pytest.mark.slow),
        pytest.param(
            ["doctor", "--dtype", "float99"], "invalid choice: 'float99'", marks=pytest.mark.slow
        ),
    ],
)
def test_error_names_the_invalid_argument(splice, arguments, expected):
    result = splice(*arguments)
    assert (result.status, expected in result.errors) == (2, True)


@pytest.mark.slow
def test_rejected_setting_gives_a_one_line_error(splice, model):
    result = splice("explain", model("qwen3"), *ENGINE_FLAGS, "-cc.compile_sizes=[999]", "--json")
    assert result.status == 2
    assert re.fullmatch(r"compile_sizes.*999.*max_num_batched_tokens=256.*", result.data["error"])


@pytest.mark.slow
def test_explain_rejects_data_parallel_moe(splice, model):
    result = splice("explain", model("qwen3_moe", **SHAPES["qwen3_moe"]), *ENGINE_FLAGS, "-dp=2")
    assert (result.status, "data_parallel_size" in result.errors) == (2, True)

"""Start-up: what it compiles, which files and hooks it leaves, and its phase timing."""

import gc
import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch._dynamo.callback import callback_handler
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from tests.support import REPOSITORY_ROOT
from tests.support.cache_corruption import get_warnings
from tests.support.engines import (
    DEFAULT_OPTIONS,
    assert_matches_transformers,
    create_prompts,
    get_build_counts,
    get_cache_invariants,
    get_report,
    open_engine,
)
from tests.support.models import compute_reference_logprobs
from vllm_plugin.compiler.compiled_model import CompiledModel
from vllm_plugin.patches import gc_freeze, jit_monitor, unused_imports
from vllm_plugin.report import Report

WITH_INDUCTOR = {"additional_config": {"splice": {"disabled_rules": ["gated_linear", "silu_mul"]}}}


def start_subprocess_engine(home, model_directory, environment=(), **options):
    """Start an engine in a subprocess, with each cache at its default path under `home`."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if "CACHE" not in name and name != "VLLM_ENABLE_V1_MULTIPROCESSING"
    }
    variables = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "VLLM_RPC_BASE_PATH": "/tmp"}
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.engine.start_once",
            model_directory,
            json.dumps(DEFAULT_OPTIONS | options),
        ],
        env=inherited | variables | dict(environment),
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    report = json.loads(process.stdout.splitlines()[-1])
    logprobs = compute_reference_logprobs(model_directory, [*range(2, 42), *report["tokens"][:-1]])
    assert report["tokens"] == logprobs[-8:].argmax(-1).tolist()
    return report


def list_files(home):
    """Return the files under `home`, except vLLM's model metadata, which is not compiled code."""
    return [p for p in home.rglob("*") if p.is_file() and "modelinfos" not in p.parts]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, WITH_INDUCTOR])
def test_a_moved_cache_hits_and_gives_the_same_kv_cache_size(model, tmp_path, options):
    # On the CPU, a fraction that leaves the KV cache about 1 GiB: tracing takes a tenth of that.
    fraction = 0.1 if torch.cuda.is_available() else (2 << 30) / psutil.virtual_memory().total
    options = options | {"kv_cache_memory_bytes": None, "gpu_memory_utilization": fraction}
    first = start_subprocess_engine(tmp_path / "a", model("llama"), **options)
    assert all(tmp_path / "a/.cache/vllm/splice" in p.parents for p in list_files(tmp_path / "a"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    second = start_subprocess_engine(
        tmp_path / "b", model("llama"), {"CXX": "false", "CC": "false"}, **options
    )
    assert (first["traces"], get_build_counts(second)) == (1, (0, 0))
    assert get_cache_invariants(second) == get_cache_invariants(first)
    assert second["num_blocks"] == pytest.approx(first["num_blocks"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [WITH_INDUCTOR, {"compilation_config": {"backend": "inductor"}}],
    ids=["splice", "vllm"],
)
def test_a_disabled_cache_leaves_no_file_anywhere(model, tmp_path, options):
    variables = {"VLLM_DISABLE_COMPILE_CACHE": "1", "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1"}
    assert start_subprocess_engine(tmp_path, model("qwen3"), variables, **options)["compiles"] > 0
    assert list_files(tmp_path) == []


def test_a_disabled_cache_is_not_read_written_or_checked(model, tmp_path, monkeypatch, log):
    def start_and_get_report():
        with open_engine(model("qwen3"), compilation_config={"cache_dir": str(tmp_path)}) as llm:
            assert_matches_transformers(llm, create_prompts(9))
            return get_report(llm)

    cold = start_and_get_report()
    for path in list_files(tmp_path):
        path.write_bytes(b"")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    report = start_and_get_report()
    assert get_build_counts(report) == get_build_counts(cold)
    assert get_warnings(log) == []
    assert {path.stat().st_size for path in list_files(tmp_path)} == {0}
    assert all(Path(path).read_text() for entry in report["ranges"] for path in entry["code"])
    assert not torch.compiler.config.force_disable_caches


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU warms each range at its largest")
def test_the_cpu_warms_every_range_without_a_full_batch(model, monkeypatch):
    sizes, run = [], CompiledModel.run

    def run_and_record_size(compiled_model, *inputs):
        (hidden,) = outputs = run(compiled_model, *inputs)
        if not compiled_model._session.is_compile_only:
            sizes.append(len(hidden))
        return outputs

    monkeypatch.setattr(CompiledModel, "run", run_and_record_size)
    with open_engine(model("qwen3")) as llm:
        ranges = get_report(llm)["ranges"]
    assert all(entry["warmed"] for entry in ranges)
    assert max(sizes) == ranges[-1]["start"] < ranges[-1]["end"]


def test_gc_unfreeze_is_disabled_inside_the_block():
    gc.freeze()
    with gc_freeze.keep_imports_frozen():
        gc.unfreeze()
        assert gc.get_freeze_count() > 0
    gc.unfreeze()
    assert gc.get_freeze_count() == 0
    gc.freeze()  # Restores the state that `tests.support.heap` set.


def test_an_unused_compiler_is_hidden_only_inside_the_block(monkeypatch):
    monkeypatch.delitem(sys.modules, "tilelang", raising=False)
    with unused_imports.hide_unused_compilers(), pytest.raises(ImportError, match="halted"):
        importlib.import_module("tilelang")
    assert "tilelang" not in sys.modules


@pytest.mark.parametrize("uses_triton", [False, True])
def test_late_builds_are_counted_only_inside_the_block(uses_triton, monkeypatch):
    knobs = pytest.importorskip("triton.knobs")
    monkeypatch.setattr(jit_monitor, "HAS_TRITON", True)
    torch._dynamo.reset()
    report, original_hook = Report("cpu", "splice"), knobs.runtime.jit_post_compile_hook
    with jit_monitor.count_builds(report, uses_triton):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        assert (knobs.runtime.jit_post_compile_hook is not original_hook) == uses_triton
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert report.builds == {"torch.compile": 1}
    assert knobs.runtime.jit_post_compile_hook is original_hook


def test_shutdown_removes_the_build_hooks(model):
    callbacks = callback_handler.start_callbacks
    with open_engine(model("qwen3"), enforce_eager=True) as llm:
        callback_count = len(callbacks)
        llm.llm_engine.engine_core.shutdown()
        assert len(callbacks) == callback_count - 1


def test_phase_durations_match_an_independent_clock(model, monkeypatch):
    worker_class = resolve_obj_by_qualname(current_platform.splice_worker)
    start_times, end_times = {}, {}

    def time_method(name, delay=0):
        method = getattr(worker_class, name)

        def run_timed(*args, **kwargs):
            start_times[name] = time.monotonic()
            time.sleep(delay)
            result = method(*args, **kwargs)
            end_times[name] = time.monotonic()
            return result

        monkeypatch.setattr(worker_class, name, run_timed)

    time_method("__init__")
    # The delay exceeds the tolerance, so the test fails if another phase gets that time.
    time_method("open_device", delay=1)
    time_method("compile_or_warm_up_model")
    with open_engine(model("qwen3")) as llm:
        report = get_report(llm)
    total_seconds = end_times["compile_or_warm_up_model"] - end_times["__init__"]
    device_seconds = end_times["open_device"] - start_times["open_device"]
    assert report["start_up_seconds"] == pytest.approx(total_seconds, abs=0.4)
    assert sum(report["seconds"].values()) == pytest.approx(total_seconds, abs=0.4)
    assert report["seconds"]["device"] == pytest.approx(device_seconds, abs=0.4)
    _, starts, ends = zip(*report["timeline"], strict=True)
    assert starts == (0, *ends[:-1])
    assert ends[-1] == pytest.approx(total_seconds, abs=0.4)


@pytest.mark.slow
def test_the_piece_count_does_not_depend_on_the_layer_count(model, tmp_path):
    counts = []
    for layers in (4, 40):
        settings = {"cache_dir": str(tmp_path / str(layers))}
        model_directory = model("qwen3", num_hidden_layers=layers)
        with open_engine(model_directory, compilation_config=settings, max_model_len=64) as llm:
            report = get_report(llm)
            assert_matches_transformers(llm, create_prompts(9))
        counts.append(report["compiles"])
        phases = {"load", "trace", "fuse", "self_check", "warmup", "capture"}
        assert phases <= report["seconds"].keys()
        assert min(report["seconds"].values()) >= 0
        assert "inductor" not in report["seconds"]
    assert counts[0] == counts[1] == 3 * len(report["ranges"])

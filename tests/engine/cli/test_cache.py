"""`vllm-splice cache`, on the entries that real engines stored."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import envs

from tests.support.engines import assert_serves_correctly, get_build_counts, get_report, open_engine
from vllm_plugin.cli.cache import get_cache_directory
from vllm_plugin.compiler.cache.inventory import Inventory
from vllm_plugin.compiler.cache.store import Store

SECONDS_PER_DAY = 86400


def start_engine(model, cache_dir, **options):
    """Return the context of an engine that uses `cache_dir`."""
    return open_engine(model("qwen3"), compilation_config={"cache_dir": str(cache_dir)}, **options)


def backdate_files(paths, days):
    """Set the modification time of `paths` to `days` ago."""
    for path in paths:
        os.utime(path, (time.time() - days * SECONDS_PER_DAY,) * 2)


@pytest.fixture(scope="module")
def populated_cache(model, tmp_path_factory):
    """Return a cache of two entries that differ in `max_model_len`. One is ten days old."""
    directory = tmp_path_factory.mktemp("populated_cache")
    with start_engine(model, directory, max_model_len=300):
        backdate_files(directory.rglob("*"), 10)
    with start_engine(model, directory):
        pass
    return directory


@pytest.fixture
def cache_dir(populated_cache, tmp_path, monkeypatch):
    """Return a copy of `populated_cache` at `VLLM_CACHE_ROOT`."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "root"))
    return shutil.copytree(populated_cache, tmp_path / "root")


def list_entry_names(splice):
    """Return the names of the cache's entries, least recently used first."""
    return [entry["name"] for entry in splice("cache", "list", "--json").data["entries"]]


def test_list_show_and_diff_report_the_stored_entries(splice, model, cache_dir):
    old, new = list_entry_names(splice)
    assert splice("cache", "list").text.count(f" {Path(model('qwen3')).name} ") == 2
    assert old in splice("cache", "list").text
    entry_data = splice("cache", "show", new[-12:], "--json").data
    assert entry_data["key"]["model.max_model_len"] == 384
    assert entry_data["matches"][0]["matches"]["gated_linear"] == 4
    assert all(Path(path).is_file() for path in entry_data["files"])
    assert "4 gated_linear" in splice("cache", "show", new).text
    assert re.search(r"model\.max_model_len.*300.*384", splice("cache", "diff", old, new).text)
    assert splice("cache", "diff", new, new, "--json").data == {"differences": []}
    for substring, count in ("Qwen3", 2), ("nothing", 0):
        result = splice("cache", "show", substring, "--json")
        assert (result.status, result.data["error"][:9]) == (2, f"{count} entries")


def test_diff_names_the_changed_guard(splice, model, cache_dir, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    forward = Qwen3MLP.forward
    monkeypatch.setattr(Qwen3MLP, "forward", lambda mlp, x: forward(mlp, x))
    with start_engine(model, cache_dir):
        pass
    assert "forward" in splice("cache", "diff", *list_entry_names(splice)[-2:]).text


def test_verify_finds_each_error_and_changes_nothing(splice, cache_dir):
    assert splice("cache", "verify").status == 0
    corrupt, deleted, world_writable, *_ = sorted(cache_dir.glob("splice/code/piece_*"))
    corrupt.write_bytes(corrupt.read_bytes()[:-1])
    deleted.unlink()
    world_writable.chmod(0o666)
    result = splice("cache", "verify")
    assert result.status == 1
    assert corrupt.name in result.text
    assert f"code/{deleted.name}" in result.text
    assert str(world_writable) in result.text
    assert corrupt.exists()


@pytest.mark.parametrize("pattern", ["code/piece_*", "code/call_*", "models/*/*", "traces/*"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_verify_finds_nothing_after_prune(splice, cache_dir, pattern, is_deleted):
    (path := min(cache_dir.glob(f"splice/{pattern}"))).write_bytes(b"corrupt")
    if is_deleted:
        path.unlink()
    assert splice("cache", "prune").status == 0
    assert not path.exists()
    assert splice("cache", "verify", "--json").data["faults"] == []


@pytest.mark.parametrize("limit", ["7d", "7 days", "1W", "168h", "0.5 weeks"])
def test_prune_by_age(splice, cache_dir, limit):
    old, new = list_entry_names(splice)
    dry_run_data = splice("cache", "prune", "--older-than", limit, "--dry-run", "--json").data
    assert (dry_run_data["entries"], list_entry_names(splice)) == ([old], [old, new])
    assert splice("cache", "prune", "--older-than", limit, "--json").data == dry_run_data
    assert list_entry_names(splice) == [new]
    assert splice("cache", "verify").status == 0


def test_retained_entries_hit_and_pruning_does_not_affect_a_running_engine(
    splice, model, cache_dir
):
    splice("cache", "prune", "--older-than", "1d")
    retained = list_entry_names(splice)
    backdate_files(cache_dir.rglob("*"), 40)
    with start_engine(model, cache_dir) as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        # The hit has updated the modification times.
        assert splice("cache", "prune", "--older-than", "30d", "--json").data["entries"] == []
        assert (list_entry_names(splice), splice("cache", "verify").status) == (retained, 0)
        assert splice("cache", "prune", "--max-size", "0").status == 0
        assert not [path for path in cache_dir.rglob("*") if path.is_file()]
        assert_serves_correctly(llm)


@given(fraction=st.floats(0, 1.1))
def test_size_limit_evicts_complete_entries_in_lru_order(populated_cache, fraction):
    inventory = Inventory(populated_cache / "splice")
    limit = fraction * inventory.get_size()
    evicted, files = inventory.plan_prune(float("inf"), limit)
    retained = inventory.entries[len(evicted) :]
    assert evicted == inventory.entries[: len(evicted)]
    assert not any(entry.files & files for entry in retained)
    assert inventory.get_size() - inventory.get_size(files) <= limit
    assert bool(evicted) == (limit < inventory.get_size())


def test_prune_preserves_foreign_files(splice, cache_dir, tmp_path):
    root, cache_like_name = cache_dir / "splice", f"piece_{'0' * 24}.py"
    (other_directory := tmp_path / "other_directory").mkdir()
    model_directory = next(root.glob("models/*"))
    (root / "triton" / "KEY").mkdir(parents=True)
    foreign_files = [root / "code" / "notes.py", root / "code" / "tmp12345678.tmp", root / "README"]
    foreign_files += [
        model_directory / "index-foreign.json",
        root / "triton" / "KEY" / "kernel.cubin",
    ]
    foreign_files += [cache_dir / cache_like_name, other_directory / cache_like_name]
    for path in foreign_files:
        path.write_text("foreign")
    (link := root / "code" / cache_like_name).symlink_to(other_directory / cache_like_name)
    (root / "models" / f"Linked-{'0' * 24}").symlink_to(other_directory)
    (other_directory / "graph.json").write_text("foreign")
    Store(cache_dir).write("triton/OURS/kernel.cubin", b"binary")
    backdate_files(foreign_files, 100)
    assert splice("cache", "prune", "--max-size", "0 MB").status == 0
    remaining_files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert remaining_files == {*foreign_files, link, other_directory / "graph.json"}


def test_prune_preserves_recent_unreferenced_files(splice, cache_dir):
    store = Store(cache_dir)
    unreferenced_names = f"code/piece_{'a' * 24}.py", "code/tmpabcdefgh.tmp"
    paths = [store.write(name, b"pass") for name in unreferenced_names]
    assert splice("cache", "prune", "--json").data["files"] == []
    backdate_files(paths, 1)
    assert splice("cache", "prune", "--json").data["files"] == list(unreferenced_names)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["prune", "--older-than", "30"], "30d, 12h or 2w"),
        (["prune", "--older-than", "1m"], "30d, 12h or 2w"),
        (["prune", "--max-size", "1,5GB"], "500MB or 2GiB"),
        (["prune", "--max-sise", "1GB"], "unrecognized arguments"),
    ],
)
def test_invalid_limits_remove_nothing(splice, cache_dir, arguments, expected):
    result = splice("cache", *arguments)
    assert (result.status, expected in result.errors, len(list_entry_names(splice))) == (2, True, 2)


def test_an_absent_cache_is_empty_and_does_not_verify(splice, tmp_path):
    for action in "list", "prune":
        assert splice("cache", action, "--cache-dir", tmp_path / "absent").status == 0
    result = splice("cache", "verify", "--cache-dir", tmp_path / "absent")
    assert (result.status, str(tmp_path / "absent") in result.errors) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variable", ["VLLM_CACHE_ROOT", "XDG_CACHE_HOME", "HOME"])
def test_cache_directory_matches_vllm_cache_root(monkeypatch, variable):
    for name in "VLLM_CACHE_ROOT", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "/somewhere")
    assert get_cache_directory(None) == Path(envs.VLLM_CACHE_ROOT, "splice")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["bench", "--help"], ["cache", "verify"]], ids=str
)
def test_help_and_cache_import_no_heavy_package(cache_dir, arguments):
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("vllm-splice")]
    imports = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, check=True
    ).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "vllm_plugin.cli.cache" in imported
    assert not imported & {"torch", "vllm", "numpy", "jinja2"}

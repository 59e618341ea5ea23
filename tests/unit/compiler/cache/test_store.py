"""The store under corruption, unsafe permissions, full disks, kills and concurrent writers."""

import errno
import json
import multiprocessing
import os
import signal
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.config import CompilationConfig

from tests.support.cache_corruption import (
    CORRUPTIONS,
    flip_bit,
    get_warnings,
    limit_file_size,
    make_read_only,
    take_snapshot,
)
from tests.support.marks import ignore_fork_warning
from vllm_plugin.compiler.cache import location
from vllm_plugin.compiler.cache.scratch import get_scratch_directory
from vllm_plugin.compiler.cache.store import Store

fork = multiprocessing.get_context("fork")
pytestmark = ignore_fork_warning


def open_and_close_store(cache_dir):
    """Open the store as a worker does, which removes the files of killed processes."""
    with location.open_store(CompilationConfig(cache_dir=str(cache_dir))):
        pass


@given(data=st.binary(), position=st.integers(0), truncate=st.booleans())
def test_a_truncated_or_modified_file_reads_as_missing(data, position, truncate):
    with tempfile.TemporaryDirectory() as directory:
        store = Store(Path(directory))
        path = store.write("code/a.py", data)
        assert store.read("code/a.py") == data
        stored = path.read_bytes()
        # Only an empty file can lose its last byte, a line break, and no content.
        truncated = stored[: position % (len(stored) - (not data))]
        path.write_bytes(truncated if truncate else flip_bit(stored, position))
        assert store.read("code/a.py") is None


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_files_are_deleted_with_one_warning(tmp_path, log, corruption):
    store = Store(tmp_path)
    for name in "ab":
        path = store.write(name, b"x = 1\n" * 40)
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
        assert store.read(name) is None
        assert not path.exists()
    (warning,) = get_warnings(log)
    assert f" {tmp_path}/splice/a " in warning


def test_the_checksum_covers_the_file_name(tmp_path):
    store = Store(tmp_path)
    store.write("a", b"x = 1").rename(store.get_path("b"))
    assert store.read("b") is None


def test_the_checksum_line_keeps_json_valid(tmp_path):
    store, record = Store(tmp_path), {"ranges": {"1-8": ["é", None]}}
    path = store.write_json("index.json", record, indent=1)
    assert json.loads(path.read_text())["ranges"] == record["ranges"]
    assert list(store.iter_records("*.json")) == [record]


def test_files_and_directories_are_private_under_any_umask(tmp_path):
    umask = os.umask(0)
    try:
        Store(tmp_path / "new" / "cache").write("code/a.py", b"")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize("writable_path", ["", "splice", "splice/code", "splice/code/a.py"])
def test_a_cache_that_any_user_can_write_is_neither_read_nor_written(tmp_path, log, writable_path):
    Store(tmp_path).write("code/a.py", b"x = 1")
    (tmp_path / writable_path).chmod(0o777)
    before, store = take_snapshot(tmp_path), Store(tmp_path)
    assert store.read("code/a.py") is None
    assert store.write("code/b.py", b"").is_relative_to(get_scratch_directory())
    assert take_snapshot(tmp_path) == before
    (warning,) = get_warnings(log)
    assert f"any user can write {tmp_path / writable_path}." in warning


def test_a_sticky_parent_directory_is_trusted_only_for_the_cache_owner(tmp_path):
    tmp_path.chmod(0o1777)
    Store(tmp_path).write("a", b"x = 1")
    assert Store(tmp_path).read("a") == b"x = 1"
    if os.geteuid() == 0:
        os.chown(tmp_path / "splice", 54321, 54321)
        assert Store(tmp_path).read("a") is None


def test_a_read_only_cache_is_readable_and_warns_once_on_write(tmp_path, log):
    Store(tmp_path).write("a", b"old")
    with make_read_only(tmp_path):
        store = Store(tmp_path)
        assert (store.read("a"), get_warnings(log)) == (b"old", [])
        assert all(store.write(name, b"new").read_bytes().endswith(b"new") for name in "bc")
    (warning,) = get_warnings(log)
    assert os.strerror(errno.EACCES) in warning
    assert os.listdir(tmp_path / "splice") == ["a"]


def test_a_full_disk_keeps_the_old_file_and_leaves_no_other(tmp_path, log):
    store = Store(tmp_path)
    store.write("a", b"old")
    with limit_file_size(1 << 20):
        store.write("a", bytes(2 << 20))
    assert (store.read("a"), os.listdir(tmp_path / "splice")) == (b"old", ["a"])
    assert len(get_warnings(log)) == 1


def test_a_parent_that_is_not_a_directory_warns_once(tmp_path, log):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file")
    assert (store.read("a"), list(store.iter_records("*"))) == (None, [])
    assert store.write("a", b"new").exists()
    assert len(get_warnings(log)) == 1


def test_a_save_that_is_killed_midway_leaves_the_old_file(tmp_path, log):
    def write_until_killed():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with limit_file_size(1 << 20):
            Store(tmp_path).write("a", bytes(2 << 20))

    Store(tmp_path).write("a", b"old")
    (process := fork.Process(target=write_until_killed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert (Store(tmp_path).read("a"), get_warnings(log)) == (b"old", [])
    assert len(os.listdir(tmp_path / "splice")) == 2
    open_and_close_store(tmp_path)
    assert os.listdir(tmp_path / "splice") == ["a"]


def test_concurrent_writes_are_atomic(tmp_path):
    def rewrite_file(index):
        store = Store(tmp_path)
        for _ in range(30):
            assert store.write("code/a", bytes([index]) * 100_000) == store.get_path("code/a")
            store.remove_partial_files()
            assert len(set(store.read("code/a"))) == 1

    processes = [fork.Process(target=rewrite_file, args=(index,)) for index in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert os.listdir(tmp_path / "splice/code") == ["a"]


def test_only_the_scratch_directory_of_a_dead_process_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (unrelated := tmp_path / "vllm-splice-other").mkdir()
    receiver, sender = fork.Pipe(duplex=False)

    def run_worker():
        get_scratch_directory.cache_clear()
        sender.send(Store(None).write("a", b""))
        signal.pause()

    (process := fork.Process(target=run_worker)).start()
    try:
        path = receiver.recv()
        open_and_close_store(tmp_path / "cache")
        assert path.exists()
    finally:
        process.kill()
        process.join()
    assert path.exists()
    open_and_close_store(tmp_path / "cache")
    assert list(tmp_path.iterdir()) == [unrelated]


def test_a_worker_process_removes_its_scratch_directory_on_exit(tmp_path):
    def run_worker():
        get_scratch_directory.cache_clear()
        (tmp_path / "used").write_text(str(Store(None).write("a", b"")))

    (process := fork.Process(target=run_worker)).start()
    process.join()
    assert not Path((tmp_path / "used").read_text()).parent.exists()

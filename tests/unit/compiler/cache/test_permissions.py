"""A cache is loaded only if no user but root and this one can write it."""

import os
import pwd
from pathlib import Path

import pytest

from tests.support.cache_corruption import get_warnings
from vllm_plugin.compiler.cache.inventory import Inventory
from vllm_plugin.compiler.cache.store import Store

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes the owner of files")
UNTRUSTED_ID = 54321
FILE_NAME = f"code/piece_{'0' * 24}.py"
DIRECTORIES = ["top", "top/cache", "top/cache/splice", "top/cache/splice/code"]


@pytest.fixture
def cache_directory(tmp_path):
    """Return the parent directory of a store that contains `FILE_NAME`."""
    Store(tmp_path / "top/cache").write(FILE_NAME, b"x = 1")
    return tmp_path / "top/cache"


def can_read_file(cache_directory):
    """Return whether a new store in `cache_directory` reads `FILE_NAME`."""
    return Store(cache_directory).read(FILE_NAME) == b"x = 1"


def assert_rejected(cache_directory, log, writer):
    """Assert that the store reads nothing, and that one warning names `writer` and its path."""
    assert not can_read_file(cache_directory)
    (warning,) = get_warnings(log)
    assert f"{writer}." in warning


@pytest.mark.parametrize("component", DIRECTORIES)
@pytest.mark.parametrize("link", [None, "cache", "cache/splice"])
def test_a_world_writable_ancestor_is_rejected(cache_directory, tmp_path, log, component, link):
    if link:
        (path := tmp_path / "linked" / link).parent.mkdir(0o700, parents=True)
        path.symlink_to(os.path.relpath(tmp_path / "top" / link, path.parent))
        cache_directory = tmp_path / "linked/cache"
    assert can_read_file(cache_directory)
    (tmp_path / component).chmod(0o777)
    assert not can_read_file(cache_directory)
    (warning,) = get_warnings(log)
    assert "any user can write" in warning


def test_a_replaceable_intermediate_symlink_is_rejected(cache_directory, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "second").symlink_to(cache_directory)
    (tmp_path / "first").symlink_to(shared / "second")
    assert can_read_file(tmp_path / "first")
    shared.chmod(0o777)
    assert not can_read_file(tmp_path / "first")


@pytest.mark.parametrize("component", ["splice", "splice/code", f"splice/{FILE_NAME}"])
def test_a_group_writable_cache_is_rejected(cache_directory, log, component):
    (path := cache_directory / component).chmod(0o770)
    writer = f"group {path.stat().st_gid} can write {path}"
    assert_rejected(cache_directory, log, writer)


@needs_root
@pytest.mark.parametrize("component", DIRECTORIES)
@pytest.mark.parametrize("kind", ["user", "group"])
def test_a_directory_of_another_user_or_group_is_rejected(
    cache_directory, tmp_path, log, component, kind
):
    os.chown(tmp_path / component, *((UNTRUSTED_ID, -1) if kind == "user" else (-1, UNTRUSTED_ID)))
    (tmp_path / component).chmod(0o755 if kind == "user" else 0o775)
    writer = f"{kind} {UNTRUSTED_ID} can write {tmp_path / component}"
    assert_rejected(cache_directory, log, writer)
    assert Inventory(cache_directory / "splice").find_errors() == [writer]


def test_the_default_location_works_under_umask_002(tmp_path, monkeypatch, log):
    monkeypatch.setenv("HOME", str(tmp_path))
    cache_directory = tmp_path / ".cache/vllm"
    umask = os.umask(0o002)
    try:
        cache_directory.mkdir(parents=True)  # As vLLM does, before the plugin runs.
        Store(cache_directory).write(FILE_NAME, b"x = 1")
    finally:
        os.umask(umask)
    assert (can_read_file(cache_directory), get_warnings(log)) == (True, [])


@needs_root
def test_outside_the_home_directory_the_primary_group_must_have_no_other_member(
    cache_directory, log
):
    gid = pwd.getpwnam("nobody").pw_gid
    os.chown(cache_directory, -1, gid)
    cache_directory.chmod(0o775)
    os.setegid(gid)
    try:
        assert_rejected(cache_directory, log, f"group {gid} can write {cache_directory}")
    finally:
        os.setegid(0)


@needs_root
def test_another_user_loads_a_cache_that_root_wrote(cache_directory, tmp_path, monkeypatch, log):
    for path in tmp_path, *tmp_path.rglob("*"):
        path.chmod(0o755)
    monkeypatch.chdir(tmp_path)  # Only root can pass through the directories above it.
    os.seteuid(UNTRUSTED_ID)
    try:
        assert can_read_file(Path("top/cache"))
    finally:
        os.seteuid(0)
    assert get_warnings(log) == []

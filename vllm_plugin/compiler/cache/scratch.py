"""Temporary files and directories that the next start removes if their process was killed.

A process holds a `flock` on each one while it uses it. The kernel releases the lock however the
process exits, and unlike a pid the lock is valid in every container that shares the directory.
"""

import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

_DIRECTORY_PREFIX = "vllm-splice-scratch-"


@functools.cache
def get_scratch_directory() -> Path:
    """Return this process's private directory. It exists until exit, since torch caches paths."""
    _, directory = create_locked(lambda: tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
    # vLLM's worker processes never run `atexit` handlers.
    Finalize(None, shutil.rmtree, (directory,), {"ignore_errors": True}, exitpriority=0)
    return directory


def remove_abandoned_scratch() -> None:
    """Remove the scratch directories that this user's killed processes left behind."""
    with suppress(OSError):
        remove_unlocked(Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"))


def create_locked(create: Callable[[], str]) -> tuple[int, Path]:
    """Create a file or directory with `create`, and return its locked descriptor and its path."""
    while True:  # Another process may remove it before it is locked.
        path = Path(create())
        try:
            descriptor = _open_lock_descriptor(path)
        except FileNotFoundError:
            continue
        with suppress(OSError):  # If flock is unsupported, `remove_unlocked` removes nothing.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():
            return descriptor, path
        os.close(descriptor)


def remove_unlocked(paths: Iterable[Path]) -> None:
    """Remove each of `paths` that this user owns and no process has locked. Skip links."""
    for path in paths:
        with suppress(OSError):
            if path.lstat().st_uid != os.geteuid():
                continue
            descriptor = _open_lock_descriptor(path)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            finally:
                os.close(descriptor)


def _open_lock_descriptor(path: Path) -> int:
    return os.open(path, os.O_NOFOLLOW | (os.O_RDONLY if path.is_dir() else os.O_RDWR))

"""Corrupt, restrict and inspect a cache directory."""

import ctypes
import resource
from contextlib import contextmanager


def flip_bit(data, position=None):
    """Return `data` with one bit inverted in the byte at `position`, by default the middle."""
    position = len(data) // 2 if position is None else position % len(data)
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


CORRUPTIONS = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "bit flip": flip_bit,
}


def take_snapshot(directory):
    """Return a value that changes if any file in `directory` is written, even with the same bytes.

    A write replaces a file and so changes its directory. A hit sets only a file's mtime.
    """
    statuses = {path: path.stat() for path in directory.rglob("*")}
    return {path: (s.st_ino, path.is_dir() and s.st_mtime_ns) for path, s in statuses.items()}


def get_warnings(log):
    """Return the plugin's warning messages in the `log` fixture."""
    records = (record for record in log.records if record.name == "vllm.splice")
    return [record.getMessage() for record in records if record.levelname == "WARNING"]


@contextmanager
def make_read_only(directory):
    """Remove write permission from `directory` and its contents inside the block."""
    modes = {path: path.stat().st_mode for path in (directory, *directory.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    # Root ignores file modes unless this thread drops CAP_DAC_OVERRIDE.
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~2
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)
        for path, mode in modes.items():
            path.chmod(mode)


@contextmanager
def limit_file_size(size):
    """Make a write past `size` bytes fail inside the block, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

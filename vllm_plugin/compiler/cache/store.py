"""The cache's files, which are private, written atomically and verified before use.

No method raises because of the state of the disk. An untrusted or corrupt file reads as missing.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from heapq import nlargest
from pathlib import Path
from typing import Any

from vllm_plugin.compiler.cache.permissions import find_untrusted_writer, is_trusted_user
from vllm_plugin.compiler.cache.scratch import create_locked, get_scratch_directory, remove_unlocked
from vllm_plugin.log import logger

DIRECTORY_NAME = "splice"
# This bounds the time of a search as the cache grows.
MAX_SEARCHED_RECORDS = 16
# The name prefix of a file that is still being written.
PARTIAL_PREFIX = "partial-"


class Store:
    """Checksummed files, addressed by relative name, in the directory `parent`/splice.

    Args:
        parent: The cache's parent directory, or None to disable the cache.

    Attributes:
        untrusted_writer: Who else can write the cache, if that is why it is disabled.
    """

    def __init__(self, parent: Path | None) -> None:
        self._logged_warnings: set[str] = set()
        self._root = (parent or Path()) / DIRECTORY_NAME
        self._is_enabled = parent is not None
        self._is_writable = True
        self.untrusted_writer: str | None = None

    @property
    def root(self) -> Path | None:
        """The cache directory, or None if the cache is disabled."""
        return self._root if self._is_enabled else None

    def get_path(self, name: str) -> Path:
        """Return the path of the file `name` in the cache."""
        return self._root / name

    def read(self, name: str, *, touch: bool = True) -> bytes | None:
        """Return the data of the file `name`, or None. A corrupt file is deleted.

        Args:
            name: The file's name in the store.
            touch: Whether to record the access time for `cache prune`.
        """
        path = self.get_path(name)
        try:
            if not (self._is_enabled and self._check_permissions(path)):
                return None
            with path.open("rb") as file:
                # A parent directory may have been replaced since the permission check.
                if not is_trusted_user(os.fstat(file.fileno()).st_uid):
                    return None
                data = verify_data(name, file.read())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._warn_once("The compile cache cannot be read: %s.", error)
            return None
        if data is None:
            self._warn_once("The compile cache file %s is corrupt and will be rebuilt.", path)
            with suppress(OSError):
                path.unlink()
        elif touch:
            self.touch_file(name)
        return data

    def touch_file(self, name: str) -> None:
        """Set the file's modification time to now, unless the cache is read-only."""
        with suppress(OSError):
            os.utime(self.get_path(name))

    def remove_partial_files(self) -> None:
        """Remove the incomplete files that killed processes left behind."""
        with suppress(OSError):
            if self._is_enabled and self._check_permissions(self._root):
                for directory in "", "*/":
                    remove_unlocked(self._root.glob(f"{directory}{PARTIAL_PREFIX}*.tmp"))

    def is_writable(self) -> bool:
        """Create the cache directory, and return whether `write` can store files in it."""
        with suppress(OSError):
            _create_private_directories(self._root)
            return self._check_permissions(self._root) and os.access(self._root, os.W_OK)
        return False

    def write(self, name: str, data: bytes) -> Path:
        """Write `data` to the file `name` and return its path.

        If the cache is disabled or not writable, the file goes to the scratch directory.
        """
        contents = _format_checksum(name, data) + b"\n" + data
        path = self.get_path(name)
        if self._is_enabled and self._is_writable:
            try:
                _create_private_directories(path.parent)
                if self._check_permissions(path.parent):
                    return _write_atomically(self._root, name, contents)
            except OSError as error:
                self._is_writable = False
                message = "The compile cache %s cannot be written, so the next start recompiles: %s"
                self._warn_once(message, self._root, error)
        path = Path(name)
        with suppress(OSError):  # The scratch copy is only for inspection.
            path = get_scratch_directory() / name
            _create_private_directories(path.parent)
            _write_atomically(get_scratch_directory(), name, contents)
        return path

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Return the record in the JSON file `name`, or None."""
        data = self.read(name)
        return None if data is None else parse_json(data)

    def write_json(self, name: str, record: dict[str, Any], indent: int | None = None) -> Path:
        """Write `record` to the JSON file `name` and return its path."""
        return self.write(name, json.dumps(record, indent=indent)[1:].lstrip("\n").encode() + b"\n")

    def iter_records(self, pattern: str) -> Iterator[dict[str, Any]]:
        """Yield up to MAX_SEARCHED_RECORDS JSON files that match the glob, latest used first."""
        candidates = []
        with suppress(OSError):
            for path in self._root.glob(pattern) if self._is_enabled else ():
                candidates.append((path.stat().st_mtime, str(path.relative_to(self._root))))
        for _, name in nlargest(MAX_SEARCHED_RECORDS, candidates):
            if data := self.read(name, touch=False):
                yield parse_json(data)

    def _check_permissions(self, path: Path) -> bool:
        """Return whether `path` is trusted. If another user can write it, disable the cache."""
        if (writer := find_untrusted_writer(path, self._root)) is None:
            return True
        self._warn_once(
            "The compile cache is off: it holds code, and %s. Delete %s and remove that permission "
            "with chmod or chown, or set another cache_dir.",
            writer,
            self._root,
        )
        self._is_enabled, self.untrusted_writer = False, writer
        return False

    def _warn_once(self, message: str, *args: object) -> None:
        """Log the format string `message` once, however many files have that error."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message, *args)


def verify_data(name: str, contents: bytes) -> bytes | None:
    """Return the data after the checksum line of `contents`, or None if the checksum is wrong."""
    first_line, _, data = contents.partition(b"\n")
    return data if first_line == _format_checksum(name, data) else None


def has_checksum(path: Path) -> bool:
    """Return whether the file starts with a checksum line, which need not be correct."""
    with path.open("rb") as file:
        return re.match(rb'(\{"sha256": "|# sha256: )[0-9a-f]{64}', file.read(80)) is not None


def parse_json(data: bytes) -> dict[str, Any]:
    """Parse the data of a JSON file, whose opening brace is on the checksum line."""
    return json.loads(b"{" + data)


def _format_checksum(name: str, data: bytes) -> bytes:
    """Return a first line that hashes `name` and `data`, and keeps Python or JSON valid."""
    checksum = hashlib.sha256(name.encode() + b"\0" + data).hexdigest()
    line = f'{{"sha256": "{checksum}",' if name.endswith(".json") else f"# sha256: {checksum}"
    return line.encode()


def _create_private_directories(directory: Path) -> None:
    """Create `directory` and its parents with mode 700. `parents=True` would use the umask."""
    for path in reversed([path for path in (directory, *directory.parents) if not path.exists()]):
        path.mkdir(mode=0o700, exist_ok=True)


def _write_atomically(root: Path, name: str, contents: bytes) -> Path:
    """Write a locked partial file, rename it to `root / name`, and return that path."""
    # Partial files are at most one level deep, so that start-up finds them without a tree walk.
    directory = root.joinpath(*Path(name).parent.parts[:1])

    def create_file() -> str:
        descriptor, path = tempfile.mkstemp(".tmp", PARTIAL_PREFIX, directory)
        os.close(descriptor)
        return path

    descriptor, partial = create_locked(create_file)
    try:
        with open(os.dup(descriptor), "wb") as file:
            file.write(contents)
        os.replace(partial, root / name)
    finally:
        os.close(descriptor)
        partial.unlink(missing_ok=True)
    return root / name

"""List, verify and prune the entries of a cache directory. This module does not import torch.

Only a regular file whose name the store could have produced belongs to the cache. Symbolic links
are never followed. Entries of earlier plugin versions are handled too.
"""

import os
import re
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from vllm_plugin.compiler.cache.permissions import find_untrusted_writer
from vllm_plugin.compiler.cache.store import PARTIAL_PREFIX, has_checksum, parse_json, verify_data

_HASH = "[0-9a-f]{24}"
_MODEL = rf"models/\w+-{_HASH}"
_STORE_NAME = re.compile(
    rf"traces/\w+-{_HASH}-[0-9a-f]{{8}}\.json|{_MODEL}/(graph|index-{_HASH})\.json"
    rf"|code/(piece|model|call)_{_HASH}(\.py|_{_HASH}\.inductor)"
    rf"|timings/\w+-{_HASH}\.json|(traces|code|models|timings|triton)/{PARTIAL_PREFIX}\w{{8}}\.tmp"
)
# Triton or an earlier version chose these names, so such a file must also start with a checksum.
_GENERIC_NAME = re.compile(rf"triton/[^/]+/[^/]+|(traces|code|{_MODEL})/tmp\w{{8}}\.tmp")
# An unreferenced file is kept this long, since a starting server writes code before its index.
GRACE_SECONDS = 3600


@dataclass
class Entry:
    """A trace with everything that was built from it, one Triton kernel, or one call's timings.

    Attributes:
        name: The name that `cache list` shows.
        files: The files that it references, which other entries may share.
        trace: The stored trace record, or an empty dict.
        indexes: The stored index records.
        used: The Unix time at which a server last read or wrote it.
        written: The Unix time at which it was last built.
        timings: The stored record of timings, or an empty dict.
    """

    name: str
    files: set[str]
    trace: dict[str, Any]
    indexes: list[dict[str, Any]]
    used: float
    written: float
    timings: dict[str, Any] = field(default_factory=dict)


class Inventory:
    """A snapshot of the cache directory `root`.

    Attributes:
        files: The `lstat` result of each cache file, by its name relative to `root`.
        entries: The entries, least recently used first.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = dict(self._scan_files())
        self._directories: dict[str, list[str]] = {}
        self._archives: dict[str, list[str]] = {}
        for name in self.files:
            self._directories.setdefault(str(PurePosixPath(name).parent), []).append(name)
            if name.endswith(".inductor"):
                self._archives.setdefault(name.rpartition("_")[0] + ".py", []).append(name)
        self.entries = sorted(self._iter_entries(), key=lambda entry: entry.used)

    def _scan_files(self) -> Iterator[tuple[str, os.stat_result]]:
        for directory, _, names in os.walk(self.root, onerror=_raise_unless_missing):
            for path in (Path(directory, name) for name in names):
                name = path.relative_to(self.root).as_posix()
                with suppress(FileNotFoundError):  # A server may be replacing it.
                    if stat.S_ISREG((status := path.lstat()).st_mode) and (
                        _STORE_NAME.fullmatch(name)
                        or (_GENERIC_NAME.fullmatch(name) and has_checksum(path))
                    ):
                        yield name, status

    def _read_file(self, name: str) -> bytes | None:
        """Return the file's verified data, or None. Unlike the store, keep a corrupt file."""
        with suppress(FileNotFoundError):
            return verify_data(name, (self.root / name).read_bytes())
        return None

    def _iter_records(self, directory: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name in self._directories.get(directory, []):
            is_record = name.startswith(f"{directory}/{prefix}") and name.endswith(".json")
            if is_record and (data := self._read_file(name)):
                yield name, parse_json(data)

    def _iter_entries(self) -> Iterator[Entry]:
        untraced = {path for path in self._directories if path.startswith("models/")}
        for name, trace in self._iter_records("traces"):
            untraced.discard(trace["folder"])
            yield self._build_entry(PurePosixPath(name).stem, trace["folder"], [name], trace)
        for path in untraced:  # A model whose trace cannot be stored still has cached pieces.
            yield self._build_entry(PurePosixPath(path).name, path, (), {})
        for name, timings in self._iter_records("timings"):
            used = self._get_latest_mtime([name])
            yield Entry(name.removesuffix(".json"), {name}, {}, [], used, used, timings)
        for path, names in self._directories.items():
            if path.startswith("triton/"):
                complete_files = [name for name in names if not name.endswith(".tmp")]
                yield self._build_entry(path, path, complete_files, {})

    def _build_entry(self, name: str, directory: str, roots: Sequence[str], trace: Any) -> Entry:
        """Return the entry that has the files `roots`, and the indexes in `directory`."""
        indexes = dict(self._iter_records(directory, "index-"))
        files = {*roots, *indexes}
        if trace:
            files |= {trace["call"], f"{directory}/graph.json"}
        for stored in (each for index in indexes.values() for each in index["ranges"].values()):
            files |= {stored["model"], *stored["pieces"].values()}
            files.update(*(self._archives.get(piece, ()) for piece in stored["compiled"]))
        # A hit touches the trace and its index. Traces may share an index, so prefer the trace.
        used = self._get_latest_mtime(roots or indexes)
        written = min(used, self._get_latest_mtime(files - {*roots, *indexes}) or used)
        return Entry(name, files, trace, list(indexes.values()), used, written)

    def _get_latest_mtime(self, names: Iterable[str]) -> float:
        return max((self.files[name].st_mtime for name in self.files.keys() & names), default=0)

    def get_size(self, names: Iterable[str] | None = None) -> int:
        """Return the total size in bytes of those of `names` that exist, or of all files."""
        existing = self.files.keys() if names is None else self.files.keys() & names
        return sum(self.files[name].st_size for name in existing)

    def _find_corrupt_files(self) -> list[str]:
        names = (name for name in self.files if not name.endswith(".tmp"))
        return [n for n in names if self._read_file(n) is None and (self.root / n).exists()]

    def find_errors(self) -> list[str]:
        """Return a message for each corrupt file, missing file and unsafe permission."""
        errors = [f"{name} is corrupt" for name in self._find_corrupt_files()]
        for entry in self.entries:
            missing = sorted(entry.files - self.files.keys())
            errors += [f"{entry.name} is missing {name}" for name in missing]
        permission_errors = set()
        for name in ".", *self.files:
            with suppress(FileNotFoundError):
                permission_errors.add(find_untrusted_writer(self.root / name, self.root))
        return errors + sorted(filter(None, permission_errors))

    def plan_prune(self, older_than: float, max_bytes: float) -> tuple[list[Entry], set[str]]:
        """Return the entries to evict, and the files that are corrupt or then unreferenced.

        Entries with a missing or corrupt file are evicted first, then the least recently used.

        Args:
            older_than: Evict every entry that has been unused for more seconds than this.
            max_bytes: Evict entries until the cache is no larger than this.
        """
        now, evicted = time.time(), []
        refcounts = Counter(name for entry in self.entries for name in entry.files)
        old = {name for name, file in self.files.items() if now - file.st_mtime > GRACE_SECONDS}
        corrupt = set(self._find_corrupt_files())
        intact = self.files.keys() - corrupt
        removable = (old - refcounts.keys()) | corrupt
        size = self.get_size() - self.get_size(removable)
        for entry in sorted(self.entries, key=lambda entry: entry.files <= intact):
            if entry.files <= intact and size <= max_bytes and now - entry.used <= older_than:
                break
            evicted.append(entry)
            refcounts.subtract(entry.files)
            freed = {n for n in entry.files & self.files.keys() if not refcounts[n]} - removable
            size -= self.get_size(freed)
            removable |= freed
        return evicted, removable

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete the files `names`, and the entry directories that become empty.

        This is safe while servers run: a running one has read all that it needs, and a starting one
        treats a missing file as a miss.
        """
        paths = [self.root / name for name in names]
        for path in paths:
            path.unlink(missing_ok=True)
        for directory in {path.parent for path in paths if path.parent.parent != self.root}:
            with suppress(OSError):  # It is not empty.
                directory.rmdir()


def _raise_unless_missing(error: OSError) -> None:
    """Re-raise an `os.walk` error, so that an unreadable directory is not reported as empty."""
    if not isinstance(error, FileNotFoundError):
        raise error

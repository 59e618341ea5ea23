"""Store and load generated code. A file's name hashes its source, the versions and the device."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vllm_plugin.compiler import inductor_archive
from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.log import logger

Function = Callable[..., Any]


class CodeFile(NamedTuple):
    """A generated Python file that has been loaded.

    Attributes:
        name: Its name in the store.
        path: Its location, in the cache or in the scratch directory.
        forward: The function that it defines.
        is_new: Whether the call that returned it had to generate it.
    """

    name: str
    path: Path
    forward: Function
    is_new: bool = False


class CodeFiles:
    """The content-addressed generated files of one device, and their Inductor archives.

    Args:
        store: The store that holds the files.
        device_name: The model of the accelerator or CPU.
        get_factors: Returns the JSON data on which Inductor's output depends. It is
            called at most once, and only if a piece uses Inductor.

    Attributes:
        key: The versions and the device name, which are part of every file's hash.
    """

    def __init__(self, store: Store, device_name: str, get_factors: Callable[[], object]) -> None:
        self.key: keys.Key = {**keys.get_versions(), "chip": device_name}
        self.store = store
        self._get_inductor_key = cache(lambda: keys.hash_json(get_factors()))
        # The files that this process has generated or verified, even if the store rejected them.
        self._files: dict[str, CodeFile] = {}

    def add(self, kind: str, source: str, namespace: Mapping[str, Any] | None = None) -> CodeFile:
        """Store `source` unless it is stored already, and return it loaded.

        Args:
            kind: The file name's prefix: "piece", "model" or "call".
            source: Python code that defines `forward`.
            namespace: The globals that `source` needs and cannot import.
        """
        source = f"# Generated for {json.dumps(self.key)}\n{source}"
        name = f"code/{kind}_{keys.hash_data(source)}.py"
        if (file := self.load(name)) and namespace:
            return file._replace(forward=_load_forward(source, file.path, namespace))
        if file:
            return file
        path = self.store.write(name, source.encode())
        self._files[name] = CodeFile(name, path, _load_forward(source, path, namespace or {}))
        return self._files[name]._replace(is_new=True)

    def load(self, name: str) -> CodeFile | None:
        """Return the file `name`, or None if it is missing or corrupt."""
        if name not in self._files and (source := self.store.read(name, touch=False)) is not None:
            path = self.store.get_path(name)
            self._files[name] = CodeFile(name, path, _load_forward(source.decode(), path, {}))
        return self._files.get(name)

    def add_compiled(self, file: CodeFile, archive: bytes) -> None:
        """Store `archive` as Inductor's build of the piece in `file`."""
        self.store.write(self._get_archive_name(file), archive)

    def load_compiled(self, file: CodeFile) -> Function | None:
        """Return Inductor's stored build of the piece in `file`, or None if it does not load."""
        if self.store.root is None:
            return None
        try:
            archive = self.store.read(self._get_archive_name(file), touch=False)
            return None if archive is None else inductor_archive.load_archive(archive)
        except Exception as error:
            logger.warning("Failed to load the cached Inductor build of %s: %r", file.path, error)
            return None

    def _get_archive_name(self, file: CodeFile) -> str:
        return f"{file.name.removesuffix('.py')}_{self._get_inductor_key()}.inductor"


def _load_forward(source: str, path: Path, namespace: Mapping[str, Any]) -> Function:
    """Execute the verified `source`, without reading `path` again, and return its `forward`."""
    namespace = dict(namespace)
    exec(compile("\n" + source, path, "exec"), namespace)  # Line 1 of the file is the checksum.
    return namespace["forward"]

"""Keep Triton's binaries in the compile cache's store.

Triton works in a scratch directory with its usual layout, which is filled from the store on demand.
"""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from triton import knobs
from triton.runtime.cache import FileCacheManager
from vllm.compilation import compiler_interface

from vllm_plugin.compiler.cache.scratch import get_scratch_directory
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.log import logger
from vllm_plugin.patches.compile_caches import replace_triton_cache

# Not "triton": a read-only store puts its checksummed copies there.
WORKING_DIRECTORY = "splice-triton"
# A launch needs none of the intermediate representations, which are large and contain paths.
STORED_SUFFIXES = (".cubin", ".json", ".so")


class StoreCacheManager(FileCacheManager):
    """A Triton cache manager that is backed by `store`, which a subclass sets.

    Triton creates one for each kernel, launcher and autotuning result, on any thread.
    """

    store: Store

    def get_file(self, filename: str) -> str | None:
        """Return the path of `filename`, restored from the store if needed, or None on a miss."""
        if path := super().get_file(filename):
            return path
        if (name := self._get_stored_name(filename)) is None:
            return None
        if name.endswith(".json"):
            record = self.store.read_json(name)
            data = None if record is None else json.dumps(record).encode()
        else:
            data = self.store.read(name)
        return None if data is None else super().put(data, filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Write `data` to the working directory and to the store, and return the former path."""
        path = super().put(data, filename, binary)
        if name := self._get_stored_name(filename):
            if name.endswith(".json"):
                record = json.loads(data)
                record.pop("extern_libs", None)  # The path of libdevice at link time.
                self.store.write_json(name, record)
            else:
                self.store.write(name, data)
        return path

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        """Return the paths of a kernel's metadata and binary, or None if either is missing."""
        members = filename, filename.removesuffix(".json") + ".cubin"
        paths = {member: self.get_file(member) for member in members}
        return paths if all(paths.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        """Write nothing: `get_group` derives the members from `filename`."""

    def _get_stored_name(self, filename: str) -> str | None:
        """Return the name of `filename` in the store, or None if it is not to be stored."""
        # Dumps, overrides and callers that disable caching temporarily use other directories.
        is_ours = Path(self.cache_dir).parent.name == WORKING_DIRECTORY
        is_stored = is_ours and filename.endswith(STORED_SUFFIXES)
        return f"triton/{self.key}/{filename}" if is_stored else None


def redirect_to_store(store: Store) -> ExitStack:
    """Make Triton cache its binaries in `store` until the returned stack is closed.

    Triton keeps its own cache if `store` is disabled, if the user has configured that cache, or if
    the scratch directory is mounted noexec.
    """
    if store.root is None or _has_user_configured_cache():
        return ExitStack()
    if os.statvfs(get_scratch_directory()).f_flag & os.ST_NOEXEC:
        logger.warning(
            "Triton keeps its own cache, because it could not load its launchers from %s, which "
            "is mounted noexec. Set TMPDIR to change that.",
            get_scratch_directory().parent,
        )
        return ExitStack()
    # Triton constructs a manager from a key alone, so the store is a class attribute.
    manager_class = type(StoreCacheManager.__name__, (StoreCacheManager,), {"store": store})
    return replace_triton_cache(manager_class, get_scratch_directory() / WORKING_DIRECTORY)


def _has_user_configured_cache() -> bool:
    """Return whether the user has set TRITON_CACHE_MANAGER or TRITON_CACHE_DIR."""
    if not issubclass(knobs.cache.manager_class or StoreCacheManager, StoreCacheManager):
        return True
    if (directory := os.environ.get("TRITON_CACHE_DIR")) is None:
        return False
    # An earlier compilation in this process, or in its parent, leaves the variable set.
    inductor_cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    return not (
        Path(directory).name == WORKING_DIRECTORY
        or Path(directory).parent == Path(inductor_cache, "triton")
        or directory == compiler_interface._last_inductor_triton_cache_dir
    )

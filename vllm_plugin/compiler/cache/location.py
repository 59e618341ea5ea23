"""Locate and open a worker's compile cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm import envs
from vllm.config import CompilationConfig

from vllm_plugin.compiler.cache.scratch import get_scratch_directory, remove_abandoned_scratch
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.patches.compile_caches import disable_caches


def get_cache_parent(compilation: CompilationConfig) -> Path:
    """Return the directory that contains the cache's own."""
    return Path(os.path.expanduser(compilation.cache_dir or envs.VLLM_CACHE_ROOT)).absolute()


@contextmanager
def open_store(compilation: CompilationConfig) -> Iterator[Store]:
    """Yield the worker's store, after removing the temporary files of killed processes.

    With VLLM_DISABLE_COMPILE_CACHE the store has no root, and the caches of vLLM, torch and Triton
    are disabled inside the block too.
    """
    remove_abandoned_scratch()
    if envs.VLLM_DISABLE_COMPILE_CACHE:
        with disable_caches(compilation, get_scratch_directory()):
            yield Store(None)
        return
    store = Store(get_cache_parent(compilation))
    store.remove_partial_files()
    yield store

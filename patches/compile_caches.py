"""Redirect or disable the compile caches of Inductor, Triton and vLLM.

Why: their files have no checksums and refer to each other by absolute path, and their locations
are settings of the whole process. Each function's docstring has the details.
Delete when: these caches are checksummed and relocatable, torch's serialised graphs include their
C++ libraries, and VLLM_DISABLE_COMPILE_CACHE applies to all of them.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm.config import CompilationConfig
from vllm.utils.system_utils import set_env_var

_INDUCTOR_SETTINGS = {
    # Compile worker processes would not see the patched functions.
    "compile_threads": 1,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_remote_cache": False,
    "bundled_autotune_remote_cache": False,
    # These apply only to the private directory. Disabling caches would disable serialisation.
    "force_disable_caches": False,
    "autotune_local_cache": True,
    "bundle_triton_into_fx_graph_cache": True,
    # Autotuning at the first call would compile Triton kernels after the bundle is closed.
    "triton.autotune_at_compile_time": True,
}
_AUTOGRAD_SETTINGS = {
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "bundled_autograd_cache": True,
    # Nothing is looked up by torch's cache key, and torch cannot compute one for our graphs.
    "bypass_autograd_cache_key": True,
}


@contextmanager
def isolate_inductor(
    directory: Path, get_cpp_kernel: Callable[[Sequence[str], str], Any]
) -> Iterator[None]:
    """Make Inductor use `directory` as its only cache in the block, with serialisable output.

    Otherwise Inductor runs the C++ compiler even to look up a kernel that it has already built.

    Args:
        directory: An empty directory.
        get_cpp_kernel: Returns the C++ kernel for the argument types and the source that generated
            code passes.
    """
    from torch._functorch import config as autograd_config
    from torch._inductor import async_compile, config
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
    from torch.compiler._cache import CacheArtifactManager

    with (
        temporary_cache_dir(str(directory)),
        # If it is unset, Inductor sets it for the rest of the process.
        set_env_var("TRITON_CACHE_DIR", os.getenv("TRITON_CACHE_DIR", f"{directory}/triton")),
        config.patch(_INDUCTOR_SETTINGS),
        autograd_config.patch(_AUTOGRAD_SETTINGS),
        CacheArtifactManager.with_fresh_cache(),
        patch.object(async_compile.AsyncCompile, "cpp_pybinding", staticmethod(get_cpp_kernel)),
    ):
        yield


def configure_cpp_builds() -> AbstractContextManager[Any]:
    """Return a context in which Inductor skips its ISA trial builds and embeds no source paths."""
    from torch._inductor import config

    # Saves a trial build of seconds for each instruction set. Extensions are still probed.
    settings = {"cpp.vec_isa_ok": config.cpp.vec_isa_ok is not False}
    # Line tables would put the path of every source file into the libraries. torch 2.11 has none.
    if hasattr(config.aot_inductor, "enable_line_tables"):
        settings["aot_inductor.enable_line_tables"] = False
    return config.patch(settings)


def redirect_precompiled_headers(scratch_directory: Path) -> AbstractContextManager[Any]:
    """Return a context in which Inductor keeps precompiled headers under `scratch_directory`.

    Its own directory for them ignores TORCHINDUCTOR_CACHE_DIR.
    """
    return patch.multiple(
        "torch._inductor.codecache",
        _HEADER_DIR=f"{scratch_directory}/precompiled_headers",
        _HEADER_LOCK_DIR=f"{scratch_directory}/precompiled_headers/locks",
        _precompile_header=_get_header_compiler(),
    )


@functools.cache
def _get_header_compiler() -> Callable[..., str]:
    """Return `_precompile_header` with a separate memo: torch's may name a shared header."""
    from torch._inductor.codecache import _precompile_header

    return functools.cache(_precompile_header.__wrapped__)


def replace_triton_cache(manager_class: type, cache_directory: Path) -> ExitStack:
    """Make Triton use `manager_class` in `cache_directory` until the returned stack is closed.

    This is not a generator, which would also undo the patch whenever it was garbage collected.
    """
    undo_stack = ExitStack()
    undo_stack.enter_context(patch("triton.knobs.cache.manager_class", manager_class))
    # In the environment, where Inductor looks for the binaries that it launches itself.
    os.environ["TRITON_CACHE_DIR"] = str(cache_directory)
    undo_stack.callback(os.environ.pop, "TRITON_CACHE_DIR", None)
    return undo_stack


@contextmanager
def disable_caches(compilation: CompilationConfig, scratch_directory: Path) -> Iterator[None]:
    """Disable torch's caches inside the block, and redirect all writes to `scratch_directory`.

    VLLM_DISABLE_COMPILE_CACHE does not reach torch or Triton, and vLLM's own pipeline writes to
    `compilation.cache_dir` in spite of it.
    """
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(scratch_directory / "inductor"),
        "TRITON_CACHE_DIR": str(scratch_directory / "triton"),
    }
    with (
        patch.dict(os.environ, environment),
        patch("torch.compiler.config.force_disable_caches", True),
        redirect_precompiled_headers(scratch_directory),
        patch.object(compilation, "cache_dir", str(scratch_directory / "vllm")),
    ):
        os.environ.pop("TRITON_CACHE_MANAGER", None)  # It may name a remote cache.
        yield

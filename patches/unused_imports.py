"""Keep vLLM from importing large libraries that the engine does not call.

Why: it imports each one that is installed, which takes seconds. Each function gives the details.
Delete when: vLLM imports them at their first use.
"""

import functools
import importlib
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported


@contextmanager
def _hide_modules(names: set[str]) -> Iterator[None]:
    """Make the import of each of `names` fail in the block, unless it is already imported."""
    hidden = names - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def hide_unused_compilers() -> AbstractContextManager[None]:
    """Return a context for the start of vLLM's JIT monitor, which imports each compiler."""
    return _hide_modules({"tilelang", "cutlass"})


def import_passes_without_flashinfer() -> None:
    """Import vLLM's Inductor passes, as any compiled model does, without their FlashInfer fusions.

    The plugin's pipeline runs none of those. They stay unavailable, so this does nothing in a
    program's main process, where another engine may follow.
    """
    if multiprocessing.parent_process() is not None:
        has_flashinfer()  # It caches its first result.
        with _hide_modules({"flashinfer"}):
            importlib.import_module("vllm.compilation.passes.pass_manager")


class _LazyFlashInferSupport:
    """Is true if FlashInfer can sample. It finds that out, by importing it, when first tested."""

    @functools.cached_property
    def _is_supported(self) -> bool:
        return flashinfer_sampler_supported()

    def __bool__(self) -> bool:
        return self._is_supported


def defer_flashinfer_sampler() -> AbstractContextManager[object]:
    """Return a context whose new samplers import FlashInfer only if vLLM's own sampling runs."""
    name = "vllm.v1.worker.gpu.sample.sampler.flashinfer_sampler_supported"
    return patch(name, _LazyFlashInferSupport)

"""Apply a patch as soon as its target module has been imported.

Why: vLLM creates the platform while it imports `vllm.config`, and calls no platform hook between
then and the construction of a user's `CompilationConfig`, or of an engine from a `VllmConfig` that
another process built.
Delete when: vLLM calls a platform hook in every process once `vllm.config` is imported.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


@dataclass(eq=False)
class _PatchingFinder:
    """An import finder that calls `apply_patch` after `module_name` runs, and uninstalls itself."""

    module_name: str
    apply_patch: Callable[[], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return Python's spec of `module_name` with a wrapped loader, or None for other names."""
        if name != self.module_name:
            return None
        spec: Any = PathFinder.find_spec(name, path, target)
        stock_exec_module = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            stock_exec_module(module)
            # A new list, because another thread may be iterating over the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self.apply_patch()

        spec.loader.exec_module = exec_module
        return spec


def register_patch(module_name: str, apply_patch: Callable[[], None]) -> None:
    """Call `apply_patch` after `module_name` is imported, or now if it already is."""
    if module_name in sys.modules:
        apply_patch()
    else:
        sys.meta_path.insert(0, _PatchingFinder(module_name, apply_patch))

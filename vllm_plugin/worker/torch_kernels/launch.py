"""Adapters between Triton's launch convention and plain functions."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

Grid = tuple[int, ...]

# Keyed by the `id` of a pointer tensor. An entry is removed when that tensor is freed.
_pointees: dict[int, list[Any]] = {}


class GridLauncher:
    """A kernel override that receives the launch grid, which vLLM drops for a plain function."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        """Return the function with `grid` bound as its first argument."""
        return partial(self._function, grid)


def register_pointees(pointers: Tensor, pointees: list[Any]) -> None:
    """Record what each raw address in `pointers` refers to, since torch cannot dereference it."""
    _pointees[id(pointers)] = pointees
    weakref.finalize(pointers, _pointees.pop, id(pointers), None).atexit = False


def get_pointees(pointers: Tensor) -> list[Any]:
    """Return the list that `register_pointees` recorded for `pointers`, or raise RuntimeError."""
    if (pointees := _pointees.get(id(pointers))) is None:
        raise RuntimeError(
            "A kernel received an unregistered pointer tensor: call attach_block_tables "
            "and attach_kv_caches after the KV cache is initialized."
        )
    return pointees


def reject_feature(feature: str, *, used: bool) -> None:
    """Raise NotImplementedError that names `feature` if `used` is true."""
    if used:
        raise NotImplementedError(f"{feature} is not supported without Triton.")

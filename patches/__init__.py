"""Every change that the plugin makes to the code or global state of vLLM, torch, Triton or Python.

Each module's docstring says what it changes, why ("Why:"), and what would make it unnecessary
("Delete when:"). Importing a module changes nothing. `tests/contract/patch_assumptions.py` lists
the source that each one relies on, and a test fails when that source changes.
"""

import functools
from collections.abc import Callable
from typing import Any


def wrap_function(owner: object, name: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that permanently installs its function as `name` of `owner`.

    That function calls the one that it replaces as its own `__wrapped__`.
    """

    def install_wrapper(wrapper: Callable[..., Any]) -> Any:
        setattr(owner, name, functools.update_wrapper(wrapper, getattr(owner, name)))
        return wrapper

    return install_wrapper

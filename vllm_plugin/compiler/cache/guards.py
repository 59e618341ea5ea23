"""Record the guards of a trace, and check them in another process.

A stored trace is valid while its guard expressions have the same values. No list of settings could
guarantee that, since a checkpoint, a hook or another plugin can change what a module does.

The stored record has these fields, which `vllm-splice cache` also reads from older entries:

- `answers`: for each expression, its template, its base and the fingerprint of its value, or None
  if it is not guarded. A guarded expression also has a label for messages.
- `aliases`: for each expression with a guarded identity, the first one with the same object.
- `modules`: the modules whose code the trace depends on.
- `surroundings`: the source and environment hashes of those modules.
"""

import builtins
import enum
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from vllm_plugin.compiler.cache.dependencies import Dependencies
from vllm_plugin.compiler.cache.differences import describe_change, diff_keys, format_expression
from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.expressions import Evaluator
from vllm_plugin.compiler.cache.fingerprints import Fingerprinter
from vllm_plugin.compiler.cache.keys import hash_data
from vllm_plugin.compiler.cache.redaction import get_env_label, get_label

_BUILTIN_NAMES = {name for name in vars(builtins) if not name.startswith("_")}


class ForwardFrame:
    """The frame of a module's `forward`, which Dynamo's sources refer to as `L` and `G`."""

    def __init__(self, module: nn.Module) -> None:
        self.function: Any = type(module).forward
        self._signature = inspect.signature(self.function, follow_wrapped=False)
        names, cells = self.function.__code__.co_freevars, self.function.__closure__ or ()
        self._cells = dict(zip(names, cells, strict=True))

    def bind_locals(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `L` for a call with `args` and `kwargs`: its parameters and free variables."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return {name: cell.cell_contents for name, cell in self._cells.items()} | bound.arguments


def record_guards(dependencies: Dependencies, traced_code: Iterable[CodeType]) -> dict[str, Any]:
    """Return the record of the current values of `dependencies` and the sources of `traced_code`.

    Raises:
        SerializationError: If a guarded value has no fingerprint.
    """
    fingerprinter = Fingerprinter()
    expressions = dependencies.table.expressions
    rows: list[list[Any]] = []
    for index, expression in enumerate(expressions):
        value = dependencies.get_value(index)
        if index not in dependencies.value_indices:
            rows.append([*expression, None])
            continue
        try:
            rows.append([*expression, fingerprinter(value), _get_label(expressions, index, value)])
        except SerializationError as error:
            raise SerializationError(
                f"forward reads {format_expression(expressions, index)}, and {error}"
            ) from error
    # Modules are stored by name, so that an installation can be moved.
    files = {code.co_filename for code in traced_code}
    traced = {name for name in list(sys.modules) if _get_globals(name).get("__file__") in files}
    modules = sorted(traced | fingerprinter.module_names | dependencies.module_names)
    objects = {i: dependencies.get_value(i) for i in sorted(dependencies.identity_indices)}
    return {
        "answers": rows,
        "aliases": list(_find_aliases(objects).items()),
        "modules": modules,
        "surroundings": hash_modules(modules),
    }


def find_failed_guard(record: dict[str, Any], scope: Mapping[str, Any]) -> str | None:
    """Describe the first guard in `record` that fails, with both values, or return None.

    Args:
        record: A result of `record_guards`.
        scope: The frame's locals `L` and globals `G`.
    """
    for module in record["modules"]:
        with suppress(ImportError):  # Some modules are otherwise imported only during a trace.
            importlib.import_module(module)
    if changes := diff_keys(record["surroundings"], hash_modules(record["modules"])):
        return changes[0]
    fingerprinter = Fingerprinter()
    rows = record["answers"]
    evaluator = Evaluator(rows, scope)
    for index, (_, _, fingerprint, *label) in enumerate(rows):
        try:
            value = evaluator.get_value(index)
            if fingerprint is None or fingerprinter(value) == fingerprint:
                continue
        except Exception:
            return format_expression(rows, index)
        return describe_change(
            format_expression(rows, index), label[0], _get_label(rows, index, value)
        )
    aliases = _find_aliases({index: evaluator.values[index] for index, _ in record["aliases"]})
    for index, expected in record["aliases"]:
        if aliases[index] != expected:
            other = min(aliases[index], expected)
            return f"whether {format_expression(rows, index)} is {format_expression(rows, other)}"
    return None


def _find_aliases(values: Mapping[int, Any]) -> dict[int, int]:
    """Map each index in `values` to the first index whose value is the same object."""
    first_indices: dict[int, int] = {}
    return {index: first_indices.setdefault(id(value), index) for index, value in values.items()}


def _get_label(expressions: list[Any], index: int, value: Any) -> str | None:
    """Return how a miss shows `value`, the value of expression `index`, or None to redact it."""
    match value:
        case bool() | None | torch.dtype():
            return str(value)
        case torch.Tensor():
            return f"{value.dtype}{list(value.shape)}"
        case type() | FunctionType():
            return value.__name__
        case enum.Enum():
            return value.name
        case bytes():
            variable = re.search(r"environ\['(\w+)'\]$", format_expression(expressions, index))
            return get_env_label(variable[1], os.fsdecode(value)) if variable else None
        case str() if value in os.environ.values():
            return None
        case str() | list() | tuple():
            return get_label(format_expression(expressions, index), value)
    return get_label(expressions[index][0], value)


def _get_globals(module_name: str) -> dict[str, Any]:
    """Return a loaded module's globals. Reading its attributes would trigger lazy imports."""
    return getattr(sys.modules.get(module_name), "__dict__", {})


def hash_modules(module_names: Iterable[str]) -> dict[str, str]:
    """Return each module's source hash, and the value of each `VLLM_*` variable that it names."""
    hashes = {}
    for module in module_names:
        # Dynamo guards a builtin's value, but not that no global shadows it.
        for name in sorted(_BUILTIN_NAMES & _get_globals(module).keys()):
            hashes[f"{module}.{name}"] = "defined"
        file = _get_globals(module).get("__file__")
        if file and file.endswith(".py") and os.path.isfile(file):
            source = Path(file).read_bytes()
            hashes[f"the source of {module}"] = "#" + hash_data(source)
            if module != "vllm.envs":  # It names every variable.
                for name in map(bytes.decode, re.findall(rb"VLLM_[A-Z0-9_]+", source)):
                    if (value := os.environ.get(name)) is not None:
                        hashes[name] = get_env_label(name, value) or "#" + hash_data(repr(value))
    return hashes

"""Fingerprint a callable together with all the state that is reachable from it.

This covers code that Dynamo does not guard: external rules, the fake implementations of custom ops,
and functions and classes for which Dynamo has no source.
"""

import builtins
import dis
import enum
import functools
import sys
from collections.abc import Iterator
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import sympy
import torch

from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.fingerprints import Fingerprinter, get_module_name, is_bound_builtin
from vllm_plugin.ops.definition import FusedOp

# Their functions depend only on their arguments and on the versions that are in every key.
_PURE_MODULES = (
    {"vllm_plugin.fusion", "vllm_plugin.fx", "vllm_plugin.ops"}
    | {"torch.fx", "torch.nn.functional", "torch._C._nn", "sympy", "einops"}
    | {"builtins", "math", "re", "operator", "itertools", "functools", "collections"}
    | {"dataclasses", "typing", "types", "abc", "enum", "copyreg"}
    | {"_operator", "_functools", "_collections", "_abc"}
)
_IMPURE_BUILTINS = ("open", "input", "eval", "exec", "globals", "__import__")


def is_library(module_name: str | None) -> bool:
    """Return whether the module belongs to torch or Python, whose versions are in every key."""
    package = (module_name or "").partition(".")[0]
    return package in sys.stdlib_module_names or package == "torch" or "namedtuple_" in package


class ClosureFingerprinter(Fingerprinter):
    """Fingerprint closures, defaults and attributes, and raise SerializationError at other state.

    Args:
        is_traced: Whether Dynamo inlines the functions and guards their globals. If not, globals
            are fingerprinted too, and any library function among them must be pure.

    Attributes:
        visited: By id, each object's visit index and the object, which keeps that id from reuse.
    """

    def __init__(self, *, is_traced: bool = False) -> None:
        super().__init__()
        self._is_traced = is_traced
        self.visited: dict[int, tuple[int, Any]] = {}

    def _describe_value(self, value: Any) -> str:
        match value:
            case torch.Tensor():
                raise SerializationError("a Tensor's values cannot be compared across processes")
            case FusedOp() if _is_pure_module(value.reference.__module__):
                return value.name
            case sympy.Basic():
                return sympy.srepr(value)
            case ModuleType():
                self._check_purity(value.__name__, value.__name__)
            case BuiltinFunctionType() if not is_bound_builtin(value):
                owner = value.__module__ or getattr(value.__self__, "__module__", "builtins")
                self._check_purity(owner, f"{owner}.{value.__name__}")
            case MethodType():
                return f"method {self._hash_items((value.__func__, value.__self__))}"
            case FunctionType() | type():
                return self._describe_object(value)
            case tuple() if type(value) is not tuple:  # A subclass may have methods.
                return f"{self._hash_items((type(value), *value))}"
        return super()._describe_value(value)

    def _describe_object(self, value: Any) -> str:
        """Describe a function, class or instance on its first visit, and refer back to it later."""
        if id(value) in self.visited:
            return f"object {self.visited[id(value)][0]}"
        self.visited[id(value)] = len(self.visited), value
        if isinstance(value, FunctionType):
            return self._describe_value(self._get_function_parts(value))
        if isinstance(value, type):
            return self._describe_value(self._get_class_parts(value))
        try:  # The pickle protocol returns all of an object's state, or raises.
            reduced = value.__reduce_ex__(4)
        except Exception as error:
            raise SerializationError(f"a {type(value).__name__} cannot be pickled") from error
        if isinstance(reduced, str):  # A global such as a `functools.cache`, pickled by name.
            raise SerializationError(f"the state of {reduced} cannot be compared across processes")
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return self._describe_value([type(value), object.__getstate__(value), parts])

    def _get_instance_parts(self, value: Any) -> Any:
        if isinstance(value, functools.cached_property):
            return value.func
        if self._is_traced and isinstance(value, functools._lru_cache_wrapper):
            return super()._get_instance_parts(value)
        return self._describe_object(value)

    def _get_function_parts(self, function: FunctionType) -> list[Any]:
        module_name = get_module_name(function)
        name = f"{module_name}.{function.__code__.co_qualname}"
        if is_library(module_name):
            self._check_purity(module_name, name)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        attributes = {key: item for key, item in vars(function).items() if key[:2] != "__"}
        parts = [name, function.__code__, cells, function.__defaults__, function.__kwdefaults__]
        if self._is_traced or _is_pure_module(module_name):
            return [*parts, attributes]
        self.module_names.add(module_name)
        return [*parts, attributes, list(_iter_globals(function.__code__, function))]

    def _get_class_parts(self, cls: type) -> list[Any]:
        name = f"{cls.__module__}.{cls.__qualname__}"
        if is_library(cls.__module__) or _is_pure_module(cls.__module__):
            self._check_purity(cls.__module__, name)
            return [name]
        self.module_names.add(cls.__module__)
        members = {key: item for key, item in vars(cls).items() if _is_user_member(key, item)}
        enum_members = cls.__members__ if issubclass(cls, enum.Enum) else None
        return [name, type(cls), cls.__bases__, members, enum_members]

    def _check_purity(self, module_name: str, qualified_name: str) -> None:
        """Raise SerializationError if an unguarded library object may read process state."""
        if self._is_traced:
            return
        name = qualified_name.rpartition(".")[2]
        if module_name == "torch":
            is_pure = name in ("Tensor", "Size") or hasattr(torch.ops.aten, name)
            is_pure = is_pure and not name.startswith(("get_", "rand", "is_"))
        else:
            is_pure = _is_pure_module(module_name) and name not in _IMPURE_BUILTINS
        if not is_pure:
            raise SerializationError(
                f"{qualified_name} may return a different result in another process"
            )


def _is_pure_module(module_name: str) -> bool:
    is_listed = any(f"{module_name}.".startswith(f"{pure}.") for pure in _PURE_MODULES)
    return is_listed or module_name.startswith("namedtuple_")


def _is_user_member(name: str, member: Any) -> bool:
    """Return False for the bookkeeping that Python, `abc`, `enum` and `dataclasses` add."""
    if name in ("__repr__", "__annotate_func__", "_abc_impl"):
        return False
    if name.startswith("_") and name.endswith("_"):
        return isinstance(member, FunctionType | staticmethod | classmethod | property)
    return type(member).__name__ != "_tuplegetter"


def _iter_globals(code: CodeType, function: FunctionType) -> Iterator[Any]:
    """Yield each global that `code` loads. For a module, yield only the attribute that it loads."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
            raise SerializationError(f"{code.co_qualname} imports or assigns {name}")
        if instruction.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
            continue
        value = function.__globals__.get(name, getattr(builtins, name, None))
        for load in takewhile(lambda each: each.opname == "LOAD_ATTR", instructions[index + 1 :]):
            if not isinstance(value, ModuleType):
                break
            value = getattr(value, load.argval, None)
        yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_globals(constant, function)

"""Fingerprint the properties of Python objects that a trace can depend on.

A fingerprint is the same in every process. Only the types listed here are supported, and any other
raises SerializationError.
"""

import dataclasses
import enum
import functools
import logging
import re
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, KeysView
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload, OpOverloadPacket
from vllm.utils.torch_utils import LayerName

from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.keys import hash_data

# Their classes are fingerprinted by name. Their versions are in every key, and Dynamo patches
# torch's classes while it runs.
_VERSIONED_PACKAGES = ("builtins", "torch")
# These are immutable, and their `repr` contains their whole value.
_CONSTANT_TYPES: set[type] = (
    {types.NoneType, types.EllipsisType, types.NotImplementedType}
    | {bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.finfo, np.iinfo}
    | {types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType}
    | {types.MethodDescriptorType, types.ClassMethodDescriptorType}
)
_PLAIN_MAPPINGS = (dict, OrderedDict, defaultdict, types.MappingProxyType)
_TYPE_EXPRESSIONS = (types.GenericAlias, types.UnionType)


class Fingerprinter:
    """Compute fingerprints, which are equal for the same objects in the same call order.

    Attributes:
        module_names: The modules that define the classes fingerprinted so far.
    """

    def __init__(self) -> None:
        self._storages: dict[int, int] = {}
        self._sentinels: dict[object, int] = {}
        self._definitions: dict[type | CodeType, str] = {}
        self._is_in_class = False
        self.module_names: set[str] = set()

    def __call__(self, value: Any) -> str:
        """Return the fingerprint of `value`, or raise SerializationError."""
        if type(value) in (bool, int, type(None)):
            return repr(value)
        return hash_data(self._describe_value(value))

    def _describe_value(self, value: Any) -> str:
        """Return the text whose hash is the fingerprint of `value`."""
        if type(value) in _CONSTANT_TYPES:
            return repr(value)
        match value:
            case torch.Tensor():
                # Only the metadata. `storage_index` is equal for tensors that alias.
                storage = value.untyped_storage()._cdata
                storage_index = self._storages.setdefault(storage, len(self._storages))
                layout = value.dtype, value.device.type, value.shape, value.stride(), storage_index
                return f"{self._describe_value(type(value))} {layout} {value.requires_grad}"
            case type() | CodeType():
                if value not in self._definitions:
                    self._definitions[value] = "recursive"  # An enum's members refer to it.
                    self._definitions[value] = hash_data(self._describe_definition(value))
                return self._definitions[value]
            case FunctionType():
                # Dynamo guards each global, default and closure variable that it reads.
                return f"{get_module_name(value)} {self._describe_value(value.__code__)}"
            case MethodType() | staticmethod() | classmethod():
                return self._describe_value(value.__func__)
            case property():
                return self._describe_value(value.fget)
            case ModuleType():
                return value.__name__
            case BuiltinFunctionType() | types.MethodWrapperType():
                owner = self._describe_value(value.__self__) if is_bound_builtin(value) else ""
                return f"{getattr(value, '__module__', None)} {value.__qualname__} {owner}"
            case enum.Enum():
                state = {name: item for name, item in vars(value).items() if name[0] != "_"}
                return self._describe_members([type(value), value._name_, value._value_, state])
            case tuple() | list() | KeysView():
                return f"{type(value).__name__} {self._hash_items(value)}"
            case dict() | types.MappingProxyType() if type(value) in _PLAIN_MAPPINGS:
                return f"{type(value).__name__} {self._hash_items(value.items())}"
            case set() | frozenset():
                return f"set {sorted(self._hash_items(value))}"
        return f"{type(value).__name__} {self._describe_value(self._get_parts(value))}"

    def _get_parts(self, value: Any) -> Any:
        """Return the state that determines `value`, as objects that `_describe_value` supports."""
        match value:
            case torch.device():
                return value.type
            case OpOverload():
                return str(value._schema)
            case OpOverloadPacket():
                return [getattr(value, name) for name in value.overloads()]
            case LayerName():
                return value.value
            case slice():
                return value.start, value.stop, value.step
            case re.Pattern():
                return value.pattern, value.flags
            case np.dtype():
                return str(value)
            case np.generic():
                return value.tobytes()
            case str() | int() | float():
                base = next(cls for cls in (str, int, float) if isinstance(value, cls))
                return type(value), base.__repr__(value)  # type: ignore[arg-type]
            case ModuleSpec():
                return value.name
            case logging.Logger():
                return value.name, value.getEffectiveLevel()
            case torch.distributed.ProcessGroup():
                return value.group_name, value.rank(), value.size()
        if type(value) is object:
            return self._sentinels.setdefault(value, len(self._sentinels))
        if type(value).__module__ == "dataclasses" and not isinstance(value, dataclasses.Field):
            return vars(value)  # A sentinel such as MISSING.
        if type(value).__module__ == "typing" or isinstance(value, _TYPE_EXPRESSIONS):
            return repr(value)
        return self._get_instance_parts(value)

    def _get_instance_parts(self, value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]
        if isinstance(value, functools._lru_cache_wrapper):  # Dynamo bypasses the cache.
            return value.__wrapped__
        if self._is_in_class:  # A class member that the trace uses has its own guard.
            return type(value).__qualname__
        raise SerializationError(f"a {type(value).__name__} cannot be compared across processes")

    def _hash_items(self, values: Iterable[Any]) -> list[str]:
        """Return a hash per item, since the `repr` of nested text doubles backslashes per level."""
        return [hash_data(self._describe_value(value)) for value in values]

    def _describe_definition(self, value: type | CodeType) -> str:
        """Describe a class or code object by bytecode, which covers generated and patched code."""
        if isinstance(value, CodeType):
            parts = value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_freevars
            return f"{value.co_name} {parts} {signature} {self._hash_items(value.co_consts)}"
        name = f"{value.__module__}.{value.__qualname__}"
        if value.__module__.partition(".")[0] in _VERSIONED_PACKAGES:
            return name
        self.module_names.add(value.__module__)
        # Dynamo guards an object's class, but not the methods of that class.
        methods = sorted(
            (attribute, self._describe_members(member))
            for attribute, member in vars(value).items()
            if isinstance(member, FunctionType | property | staticmethod | classmethod)
            or (attribute.startswith("__") and callable(member))
        )
        # The members of an enum, and the defaults of a named tuple.
        members = [vars(value).get(table) for table in ("_member_map_", "_field_defaults")]
        bases = self._hash_items(value.__bases__)
        return f"{name} {bases} {methods} {self._describe_members(members)}"

    def _describe_members(self, members: Any) -> str:
        """Describe class members. An instance of an unsupported type is described by its type."""
        was_in_class, self._is_in_class = self._is_in_class, True
        try:
            return self._describe_value(members)
        finally:
            self._is_in_class = was_in_class


def get_module_name(function: FunctionType) -> str:
    """Return the module whose globals `function` uses. `functools.wraps` changes `__module__`."""
    return function.__globals__.get("__name__") or ""


def is_bound_builtin(builtin: Any) -> bool:
    """Return whether `builtin` is bound to an instance with state, as `{}.get` is."""
    owner = builtin.__self__
    is_pybind_record = type(owner).__name__.startswith(("pybind11", "PyCapsule"))
    return not (owner is None or isinstance(owner, ModuleType | type) or is_pybind_record)

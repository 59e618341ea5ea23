"""Collect a guard expression for everything that a running trace depends on.

This is an allowlist. Each kind of guard, variable and call is accepted only if it is listed here
with the expressions that cover it. Any other, such as one that a later torch adds, raises
SerializationError, so that the trace is not stored.
"""

import enum
import pkgutil
from abc import ABCMeta
from contextlib import suppress
from dataclasses import Field
from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, ConstantSource, ConstDictKeySource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._guards import ChainedSource, Guard, Source
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph

from vllm_plugin.compiler.cache.closures import ClosureFingerprinter, is_library
from vllm_plugin.compiler.cache.differences import format_expression
from vllm_plugin.compiler.cache.encoding import SerializationError, get_import_name
from vllm_plugin.compiler.cache.evaluated_calls import format_constant_call, format_library_call
from vllm_plugin.compiler.cache.expressions import (
    Evaluator,
    ExpressionTable,
    escape_braces,
    get_fake_impl,
    is_model_registry,
)
from vllm_plugin.compiler.cache.fingerprints import Fingerprinter, get_module_name, is_bound_builtin
from vllm_plugin.patches.unguarded_reads import TraceObservations

# The trace key covers torch's global state, and each tensor's fingerprint has its exact shape.
_MODE_GUARDS = {"GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"}
_KEYED_GUARDS = _MODE_GUARDS | {"DEFAULT_DEVICE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "SHAPE_ENV"}
# These guards become a comparison of the object's fingerprint.
_VALUE_GUARDS = {
    f"{kind}_MATCH"
    for kind in {"TENSOR", "CONSTANT", "CONSTANT_SUBCLASS", "EQUALS", "BOOL", "NONE"}
    | {"ID", "FUNCTION", "CLOSURE", "BUILTIN", "CLASS", "MODULE"}
}
# These guards become a comparison of the object's type and of one expression.
_GUARD_TEMPLATES = {
    "TYPE_MATCH": "type({0})",
    "NOT_NONE_MATCH": "type({0})",
    "WEAKREF_ALIVE": "type({0})",
    "SEQUENCE_LENGTH": "len({0})",
    "EMPTY_NN_MODULE_HOOKS_DICT": "len({0})",
    "DICT_KEYS_MATCH": "list({0})",
    "MAPPING_KEYS_CHECK": "list({0})",
    "HASATTR": "hasattr({0}, {attr!r})",
    "NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in {0}.__dict__",
    "DICT_CONTAINS": "{key!r} in {0}",
    "DICT_NOT_CONTAINS": "{key!r} in {0}",
    "SET_CONTAINS": "{key!r} in {0}",
    "SET_NOT_CONTAINS": "{key!r} in {0}",
    "DUPLICATE_INPUT": "{0} is {source_b.name}",
}
# Dynamo guards each part that it reads of these variables. Any other is fingerprinted as a whole.
_GUARDED_VARIABLES = {
    f"{kind}Variable"
    for kind in {"UserDefinedObject", "Tensor", "Cell", "WeakRef", "ContextVar", "NullContext"}
    | {"BaseList", "ConstDict", "Set", "MappingProxy", "DictView"}
    | {"FunctoolsPartial", "WrapperUserFunction", "GetAttr", "CallMethod"}
}
# Two of these can be equal and not identical, which `is` observes.
_MUTABLE_VARIABLES = {"ListVariable", "ConstDictVariable", "SetVariable", "UserFunctionVariable"}
# Dynamo gives a TempLocalSource to a new object that outlives the trace, such as a result.
_TRACE_LOCAL_SOURCES = ("SyntheticLocalSource", "LocalCellSource", "TempLocalSource")
_VERSIONED_PACKAGES = ("vllm", "vllm_plugin", "torch_npu")


class Dependencies:
    """The guard expressions whose values determine whether a trace is valid.

    Args:
        dynamo: The output graph of the running trace.
        graph: The traced graph.
        observed: What Dynamo read without installing a guard.
        scope: The frame's locals `L` and globals `G`.

    Attributes:
        table: All expressions, including those that are only the base of another.
        value_indices: The expressions whose fingerprints must not change.
        identity_indices: The expressions among whose values `is` must keep its results.
        module_names: Modules whose source files must not change, besides the traced ones.

    Raises:
        SerializationError: If the trace depends on something that no expression can check.
    """

    def __init__(
        self, dynamo: OutputGraph, graph: Graph, observed: TraceObservations, scope: dict[str, Any]
    ) -> None:
        self.table = ExpressionTable(dynamo, observed.variables)
        self.value_indices: set[int] = set()
        self.identity_indices: set[int] = set()
        self.module_names: set[str] = set()
        self._evaluator = Evaluator(self.table.expressions, scope)
        self._tensors: set[Source] = set()
        self._definition_ids: set[int] = set()
        variables = [v for v in observed.variables if not _has_type(v, "LazyVariableTracker")]
        self._instances = {v.source for v in variables if _is_instance_variable(v)}

        for call in observed.constant_calls:
            template, result = format_constant_call(call)
            self._check_traced_value(self._guard_expression(template), result)
        for guard in dynamo.guards:
            self._add_dynamo_guard(guard)
        for source in dynamo.guard_on_key_order:
            if not is_model_registry(source):
                self._guard_source("list({0})", source)
        for variable in variables:
            if variable.source is not None and not self._is_derived(variable.source):
                self._add_variable(variable)
        for variable in variables:
            if variable.source is None:
                self._add_sourceless_variable(variable)
        self._add_attribute_reads(observed)
        indices = self.table.source_indices
        mutable_sources = (v.source for v in variables if _has_type(v, *_MUTABLE_VARIABLES))
        self.identity_indices |= {indices[each] for each in mutable_sources if each in indices}
        for container, key in observed.key_tests:
            self._add_key_test(container, key.unwrap())
        self._add_generated_globals(dynamo)
        for template in filter(None, map(format_library_call, observed.library_calls)):
            self._guard_expression(template)
        for target in dict.fromkeys(n.target for n in graph.nodes if n.op == "call_function"):
            self._add_graph_function(target)

    def get_value(self, index: int) -> Any:
        """Return the current value of expression `index`, or raise SerializationError."""
        try:
            return self._evaluator.get_value(index)
        except Exception as error:
            name = format_expression(self.table.expressions, len(self._evaluator.values))
            reason = f": {error}" if isinstance(error, SerializationError) else ""
            raise SerializationError(f"{name} cannot be evaluated{reason}") from error

    def _guard_expression(self, template: str, base: int | None = None) -> int:
        """Guard the value of `template` applied to expression `base`, and return its index."""
        self.value_indices.add(index := self.table.add_expression(template, base))
        return index

    def _guard_source(self, template: str, source: Source) -> int:
        """Guard the value of `template` applied to `source`, and return its index."""
        return self._guard_expression(template, self.table.add_source(source))

    def _guard_object(self, source: Source) -> int:
        """Guard the object at `source`, or only its type if Dynamo guards its state separately."""
        value = self.get_value(self.table.add_source(source))
        if isinstance(value, BuiltinFunctionType) and isinstance(source, AttrSource):
            owner = self.table.add_source(source.base)
            if is_bound_builtin(value) and value.__self__ is self.get_value(owner):
                return self._guard_expression("type({0})", owner)
        is_instance = source in self._instances and not _has_fingerprint(value)
        return self._guard_source("type({0})" if is_instance else "{0}", source)

    def _add_dynamo_guard(self, guard: Guard) -> None:
        source: Any = guard.originating_source
        kind = guard.create_fn_name()
        if kind in _KEYED_GUARDS or not _is_external(source):
            return
        if kind not in _VALUE_GUARDS and kind not in _GUARD_TEMPLATES:
            raise SerializationError(
                f"Dynamo's {kind} guard on {guard.name or 'forward'} is unsupported"
            )
        if _is_registry_key(source) or (kind == "SEQUENCE_LENGTH" and is_model_registry(source)):
            return
        if kind == "TENSOR_MATCH":
            self._tensors.add(source)
        if kind in _VALUE_GUARDS:
            self._guard_object(source)
            return
        keywords = getattr(guard.create_fn, "keywords", {})
        if kind == "HASATTR" and not keywords:  # In torch 2.11 the source names the attribute.
            while not isinstance(source, AttrSource):
                source = source.base
            source, keywords = source.base, {"attr": source.member}
        # No repr contains NUL, so NUL can hold the position of `{0}` while braces are escaped.
        template = escape_braces(_GUARD_TEMPLATES[kind].format("\0", **keywords))
        self._guard_source("type({0})", source)
        self._guard_source(template.replace("\0", "{0}"), source)

    def _is_derived(self, source: Source) -> bool:
        """Return whether `source` is local to the trace, or an attribute of a guarded tensor."""
        base: Source = source
        while isinstance(base, ChainedSource):
            if (base := base.base) in self._tensors:
                return True
        return not _is_external(source)

    def _add_variable(self, variable: Any) -> None:
        source = variable.source
        if _is_instance_variable(variable):
            self.identity_indices.add(self.table.add_source(source))
            self._guard_source("type({0})", source)
        elif _is_registry_key(source):
            return
        elif _has_type(variable, "DunderDictVariable"):  # Dynamo never guards its keys.
            self._guard_source("list({0})", source)
        # Another variable with an instance's source is the `__call__` of that instance.
        elif source not in self._instances and not _has_type(variable, *_GUARDED_VARIABLES):
            index = self._guard_object(source)
            is_constant = _has_type(variable, "ConstantVariable")
            if is_constant and type(variable.value) in (int, float, str):
                self._check_traced_value(index, variable.value)

    def _check_traced_value(self, index: int, traced_value: Any) -> None:
        """Raise SerializationError unless expression `index` still evaluates to `traced_value`."""
        value = self.get_value(index)
        if value != traced_value and repr(value) != repr(traced_value):  # NaN != NaN.
            raise SerializationError(
                f"{format_expression(self.table.expressions, index)} is not deterministic"
            )

    def _add_sourceless_variable(self, variable: Any) -> None:
        """Guard a variable whose attributes, defaults and closure Dynamo reads without guards."""
        if isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew):
            return
        value = vars(variable).get("fn", vars(variable).get("value"))
        if vars(variable).get("exc_type") in (ImportError, ModuleNotFoundError):
            raise SerializationError("forward depends on an import that failed")
        if _has_type(variable, "UserFunctionVariable") and not vars(variable).get("source_fn"):
            if not is_library(get_module_name(value)):
                self._add_definition(value)
        elif _has_type(variable, "UserDefinedClassVariable"):
            if not is_library(value.__module__):
                self._add_definition(value)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in ("torch", "math", "operator"):
                raise SerializationError(f"Dynamo reads the module {value.__name__} without guards")
        elif _is_instance_variable(variable) and not _is_constant(value):
            raise SerializationError(f"Dynamo reads a {type(value).__name__} without guards")

    def _add_definition(self, definition: Any) -> None:
        """Guard all the state of a function or class, through its name or through a guarded class.

        The name may resolve to a wrapper, which is sufficient if `definition` is reachable from it.
        """
        if id(definition) in self._definition_ids:
            return
        self._definition_ids.add(id(definition))
        name = f"{definition.__module__}:{definition.__qualname__}"
        with suppress(AttributeError, ImportError, ValueError):
            fingerprinter = ClosureFingerprinter(is_traced=True)
            fingerprinter(pkgutil.resolve_name(name))
            if id(definition) in fingerprinter.visited:
                self._guard_expression(f"hash_traced_closure(resolve_name({name!r}))")
                return
        for index in sorted(self.value_indices):
            mro = cls.__mro__ if isinstance(cls := self.get_value(index), type) else ()
            for depth, base in enumerate(mro):
                members = (getattr(each, "__func__", each) for each in vars(base).values())
                if base is definition or any(each is definition for each in members):
                    self._guard_expression(f"hash_traced_closure({{0}}.__mro__[{depth}])", index)
                    return
        raise SerializationError(f"Dynamo reads {definition.__qualname__} without guards")

    def _add_attribute_reads(self, observed: TraceObservations) -> None:
        """Guard the class attributes that were read, and the presence of each optional one."""
        presence_tests = list(observed.missing_attributes)
        for callee, args in observed.call_sites:
            if not type(callee := callee.unwrap()).__name__.endswith("BuiltinVariable"):
                continue
            if (builtin := callee.as_python_constant()) in (hasattr, getattr):
                presence_tests.append((args[0].unwrap(), args[1].as_python_constant()))
            elif builtin is vars and args:
                presence_tests.append((args[0].unwrap(), "__dict__"))
            elif builtin in (isinstance, issubclass):
                self._add_abc_test(builtin.__name__, args[0], args[1].unwrap())
            elif builtin is dir:
                raise SerializationError("Dynamo constant-folds the result of dir")
        for owner, name in presence_tests:
            # An instance that the trace created has the attributes of its class.
            source = owner.source
            if not _is_external(source):
                source = vars(owner.unwrap()).get("cls_source")
            if _is_external(source):
                self._guard_source(f"hasattr({{0}}, {escape_braces(repr(name))})", source)
        for owner, name in (*presence_tests, *observed.loaded_attributes):
            if _is_external(owner.source):
                self._add_attribute_value(owner.unwrap(), name)

    def _add_abc_test(self, function_name: str, subject: Any, cls: Any) -> None:
        """Guard an `isinstance` or `issubclass` result, which `ABCMeta.register` can change."""
        if _has_type(cls, "TupleVariable"):
            for item in cls.items:
                self._add_abc_test(function_name, subject, item.unwrap())
        elif isinstance(vars(cls).get("value"), ABCMeta):
            indices = self.table.source_indices
            if subject.source in indices and cls.source in indices:
                template = f"{function_name}({{0}}, {escape_braces(cls.source.name)})"
                self._guard_source(template, subject.source)

    def _add_attribute_value(self, owner: Any, name: str) -> None:
        """Guard what torch 2.11 does not: a class's or function's constant, and `__dict__` keys."""
        is_class = _has_type(owner, "UserDefinedClassVariable")
        if name == "__dict__" and (is_class or _is_instance_variable(owner)):
            template = "hash_traced_closure({0})" if is_class else "list({0}.__dict__)"
            self._guard_source(template, owner.source)
        elif is_class or _has_type(owner, "UserFunctionVariable"):
            member = getattr(owner.value if is_class else owner.fn, name, NotImplemented)
            is_constant = ConstantVariable.is_literal(member) and member is not NotImplemented
            if is_constant or isinstance(member, enum.Enum):
                self._guard_source(f"getattr({{0}}, {escape_braces(repr(name))})", owner.source)

    def _add_key_test(self, container: Any, key: Any) -> None:
        """Guard `key in container`, or all the container's keys if `key` has no expression."""
        if not _is_external(container.source):
            return
        if key.is_python_constant() and _is_literal(key.as_python_constant()):
            template = f"{escape_braces(repr(key.as_python_constant()))} in {{0}}"
        elif _is_external(key.source):
            self.table.add_source(key.source)  # Raises if the source is unsupported.
            template = f"{escape_braces(key.source.name)} in {{0}}"
        else:
            template = "list({0})"
        self._guard_source(template, container.source)

    def _add_generated_globals(self, dynamo: OutputGraph) -> None:
        """Guard that generated functions still share the globals that guards read through one."""
        for name in dynamo.installed_globals:
            for source in self.table.functions_by_globals.get(id(dynamo.global_scope[name]), ()):
                function = self.table.add_source(source)
                self.identity_indices.add(self.table.add_expression("{0}.__globals__", function))

    def _add_graph_function(self, target: Any) -> None:
        """Guard the code that computes a node's output shapes, which are constants of the trace."""
        if isinstance(target, OpOverloadPacket):
            for overload in target.overloads():
                self._add_graph_function(getattr(target, overload))
            return
        if isinstance(target, OpOverload):
            function, expression = get_fake_impl(target._name), f"get_fake_impl({target._name!r})"
        else:
            function, expression = target, f"resolve_name({get_import_name(target)!r})"
        module_name = getattr(function, "__module__", None) or ""
        if isinstance(function, FunctionType):
            module_name = get_module_name(function)
        if module_name.startswith("torch._dynamo.graph_bytecode_inputs"):
            raise SerializationError(
                "the graph contains a stream, event or other process-local object"
            )
        if module_name.partition(".")[0] in _VERSIONED_PACKAGES:
            self.module_names.add(module_name)
        elif function is not None and not is_library(module_name):
            self._guard_expression(f"hash_closure({expression})")


@cache
def _get_class_names(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__)


def _has_type(variable: Any, *class_names: str) -> bool:
    """Return `isinstance` by class name, since torch versions differ in which classes they have.

    Unlike `isinstance`, this does not realize a lazy variable.
    """
    cls: Any = type(variable)
    return not _get_class_names(cls).isdisjoint(class_names)


def _is_instance_variable(variable: Any) -> bool:
    return _has_type(variable, "UserDefinedObjectVariable")


def _is_external(source: Source | None) -> bool:
    """Return whether `source` exists and is not a cell, object or call result of the trace."""
    root = source.get_base() if isinstance(source, ChainedSource) else source
    is_local = type(root).__name__ in _TRACE_LOCAL_SOURCES or isinstance(root, ConstantSource)
    return root is not None and not is_local


def _is_registry_key(source: Source) -> bool:
    return isinstance(source, ConstDictKeySource) and is_model_registry(source.base)


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, str, bytes)


def _is_constant(value: Any) -> bool:
    """Return whether the fingerprint of the class, closure or call that gave `value` covers it."""
    if type(value) is FakeScriptObject:  # torch 2.11 wraps a LayerName in one.
        value = value.real_obj
    return isinstance(value, Field) or _has_fingerprint(value)


def _has_fingerprint(value: Any) -> bool:
    with suppress(SerializationError):
        return bool(Fingerprinter()(value))
    return False

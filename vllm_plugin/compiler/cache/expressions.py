"""Convert Dynamo's sources to Python expressions that a process can evaluate without tracing."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import ConstDictKeySource
from torch._dynamo.variables import UserFunctionVariable
from torch._guards import ChainedSource, Source
from torch._library.custom_ops import OPDEFS
from torch._library.simple_registry import singleton as op_registry

from vllm_plugin.compiler.cache.closures import ClosureFingerprinter
from vllm_plugin.compiler.cache.encoding import SerializationError

# A format template, and the index of the earlier expression whose value replaces its `{0}`.
Expression = tuple[str, int | None]

# These sources are pure lookups: they return the same object for as long as no state changes.
_SUPPORTED_SOURCES = frozenset(
    f"{kind}Source"
    for kind in {"Local", "Global", "Import", "Attr", "GenericAttr", "WeakRefCall", "ContextVarGet"}
    | {"Type", "TypeDict", "TypeMRO", "NamedTupleFields", "DataclassFields"}
    | {"Code", "Closure", "CellContents", "Defaults"}
    | {"GetItem", "ListGetItem", "NonSerializableSetGetItem"}
    | {"DictGetItem", "DictSubclassGetItem", "ConstDictKey"}
    | {"TensorProperty", "ParamBuffer", "UnspecializedParamBuffer"}
    | {"NNModule", "UnspecializedNNModule", "UnspecializedBuiltinNNModule"}
)


class ExpressionTable:
    """Deduplicated expressions, split at each lookup so that a shared prefix is evaluated once.

    Args:
        dynamo: The output graph of the running trace.
        variables: Every VariableTracker that the trace created.

    Attributes:
        expressions: The expressions, each after its base.
        source_indices: The index of the expression for each source that has been added.
    """

    def __init__(self, dynamo: OutputGraph, variables: list[Any]) -> None:
        self.expressions: list[Expression] = []
        self.source_indices: dict[Source, int] = {}
        self._indices: dict[Expression, int] = {}
        self._dynamo = dynamo
        self._variables = variables
        self._make_portable = functools.cache(
            functools.partial(re.compile(r"\bG\['(\w+)'\]").sub, self._format_global)
        )

    def add_expression(self, template: str, base: int | None) -> int:
        """Return the index of the expression that applies `template` to expression `base`."""
        if template == "{0}" and base is not None:
            return base
        expression = self._make_portable(template), base
        if expression not in self._indices:
            self._indices[expression] = len(self.expressions)
            self.expressions.append(expression)
        return self._indices[expression]

    def add_source(self, source: Source) -> int:
        """Return the index of the expression for `source`, or raise SerializationError."""
        if source not in self.source_indices:
            if type(source).__name__ not in _SUPPORTED_SOURCES:
                raise SerializationError(
                    f"forward reads a value through Dynamo's {type(source).__name__}"
                )
            if isinstance(source, ChainedSource):
                index = self.add_expression(_get_template(source), self.add_source(source.base))
            else:
                index = self.add_expression(escape_braces(source.name), None)
            self.source_indices[source] = index
        return self.source_indices[source]

    @functools.cached_property
    def functions_by_globals(self) -> dict[int, list[Source]]:
        """The sources of the traced functions, grouped by the id of their `__globals__`."""
        sources: dict[int, list[Source]] = {}
        for variable in self._variables:
            is_function = issubclass(type(variable), UserFunctionVariable)
            if is_function and isinstance(variable.fn, FunctionType):
                # A bound method's source works too, since it forwards the function's attributes.
                source = vars(variable).get("source_fn") or variable.source
                sources.setdefault(id(variable.fn.__globals__), []).extend(filter(None, [source]))
        return sources

    def _format_global(self, match: re.Match[str]) -> str:
        """Rewrite `G[name]` if Dynamo installed that global, which a warm start does not have."""
        name = match[1]
        if module := self._dynamo.import_sources.get(name):
            return f"import_module({module!r})"
        if name == self._dynamo.name_of_builtins_dict_key_in_fglobals:
            return "vars(import_module('builtins'))"
        if name not in self._dynamo.installed_globals:
            return match[0]
        if isinstance(value := self._dynamo.global_scope[name], ModuleType):
            return f"import_module({value.__name__!r})"
        # The globals of a generated function are reachable only through that function.
        if sources := self.functions_by_globals.get(id(value)):
            return self._make_portable(escape_braces(sources[0].name)) + ".__globals__"
        raise SerializationError("forward calls a function whose globals belong to no module")


class Evaluator:
    """Evaluate expressions in order, each once.

    Args:
        expressions: Rows that start with a template and a base. The list may grow.
        scope: The frame's locals `L` and globals `G`.

    Attributes:
        values: The values of the expressions that have been evaluated.
    """

    def __init__(self, expressions: list[Any], scope: Mapping[str, Any]) -> None:
        self.values: list[Any] = []
        self._expressions = expressions
        self._functions: dict[str, Callable[[Any], Any]] = {}
        # Stored expressions call these helpers by name.
        self._namespace = {
            **_get_closure_vars(),
            "import_module": importlib.import_module,
            "resolve_name": pkgutil.resolve_name,
            "get_fake_impl": get_fake_impl,
            "hash_traced_closure": lambda value: ClosureFingerprinter(is_traced=True)(value),
            "hash_closure": lambda value: ClosureFingerprinter()(value),
            **scope,
        }

    def get_value(self, index: int) -> Any:
        """Return the value of expression `index`, after evaluating all those before it."""
        for template, base, *_ in self._expressions[len(self.values) : index + 1]:
            if template not in self._functions:
                code = f"lambda x: {template.format('x')}"
                self._functions[template] = eval(code, self._namespace)
            argument = None if base is None else self.values[base]
            if isinstance(argument, defaultdict) and template.startswith("{0}["):
                argument = dict(argument)  # A lookup must not insert its key.
            self.values.append(self._functions[template](argument))
        return self.values[index]


def get_fake_impl(qualified_name: str) -> Any:
    """Return the Python function that computes a custom op's output shapes, or None."""
    if definition := OPDEFS.get(qualified_name):
        return definition._abstract_fn
    kernel = op_registry.find(qualified_name).fake_impl.kernel
    return kernel and inspect.unwrap(kernel.func)


def escape_braces(text: str) -> str:
    """Return a format template that expands to `text` literally."""
    return text.replace("{", "{{").replace("}", "}}")


def is_model_registry(source: Source) -> bool:
    """Return whether `source` is Transformers' registry of the models that the process has loaded.

    A model looks itself up there. Dynamo guards the registry's length and key order, which differ
    between processes and do not affect the trace.
    """
    return source.name.endswith("._CAN_RECORD_REGISTRY")


def _get_template(source: ChainedSource) -> str:
    """Return the template that derives `source` from its base, by key for the model registry."""
    position = getattr(source, "index", None)
    if not (isinstance(position, ConstDictKeySource) and is_model_registry(source.base)):
        return source._name_template
    from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

    key = list(_CAN_RECORD_REGISTRY)[position.index]
    return f"dict.__getitem__({{0}}, {escape_braces(repr(key))})"

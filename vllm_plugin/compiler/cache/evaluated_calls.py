"""Build the guard expressions that repeat the calls which Dynamo constant-folded."""

import inspect
import pkgutil
import re
from contextlib import suppress
from typing import Any

from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.torch import constant_fold_functions, tracing_state_functions

from vllm_plugin.compiler.cache.encoding import SerializationError, get_import_name
from vllm_plugin.compiler.cache.expressions import escape_braces
from vllm_plugin.patches.unguarded_reads import Call

# A library function with such a name has no side effects, so a warm start can call it again.
_QUERY_NAME = re.compile(
    r"_?(is|has|get|are|current|sym)_\w+|\w+_(enabled|count)|get\w+|find_spec|version"
)
_PURE_MODULES = ("math", "re", "torch.fx.experimental.symbolic_shapes")


def format_constant_call(call: Call) -> tuple[str, Any]:
    """Return the expression and the traced result of a call under `assume_constant_result`."""
    name = f"{call.function.__module__}:{call.function.__qualname__}"
    with suppress(AttributeError, ImportError, ValueError, NotImplementedError):
        function, expression = pkgutil.resolve_name(name), f"resolve_name({name!r})"
        if inspect.unwrap(function, stop=lambda each: each is call.function) is call.function:
            while function is not call.function:  # Like Dynamo, bypass any `functools.cache`.
                function, expression = function.__wrapped__, f"{expression}.__wrapped__"
            return f"{expression}({_format_arguments(call)})", call.result.as_python_constant()
    raise SerializationError(
        f"Dynamo constant-folds {call.function.__qualname__}, which is not importable or has "
        "non-constant arguments or a non-constant result"
    )


def format_library_call(call: Call) -> str | None:
    """Return the expression of a library call that Dynamo evaluated, or None if it read no state.

    A call that involves a tensor is in the graph, or reads metadata that the tensor's guard covers.

    Raises:
        SerializationError: If the call may have read state and is not known to be repeatable.
    """
    function, result = call.function, call.result.unwrap()
    name = getattr(function, "__name__", type(function).__name__)
    if (
        isinstance(function, type)
        or function in tracing_state_functions()
        or getattr(function, "__module__", None) in _PURE_MODULES
        or any(map(_is_in_graph, [result, *call.args, *call.kwargs.values()]))
    ):
        return None
    if function in constant_fold_functions or _QUERY_NAME.fullmatch(name):
        with suppress(NotImplementedError, SerializationError):
            return f"resolve_name({get_import_name(function)!r})({_format_arguments(call)})"
    elif result.is_python_constant() and result.as_python_constant() is None:
        return None
    raise SerializationError(f"Dynamo constant-folds the result of {name}")


def _is_in_graph(variable: Any) -> bool:
    variable = variable.unwrap()
    if issubclass(type(variable), BaseListVariable):
        return any(map(_is_in_graph, variable.items))
    return vars(variable).get("proxy") is not None


def _format_arguments(call: Call) -> str:
    """Return the arguments as source code. Raise NotImplementedError if one is not a constant."""
    positional = [repr(each.as_python_constant()) for each in call.args]
    keywords = [f"{name}={each.as_python_constant()!r}" for name, each in call.kwargs.items()]
    return escape_braces(", ".join([*positional, *keywords]))

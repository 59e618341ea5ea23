"""Observe what Dynamo reads during a trace without installing a guard.

Why: Dynamo's guards need to hold only within one process, so it omits those on the standard
library's globals (`os.environ`), on the results of the calls that it evaluates while it traces, on
absent keys and attributes, and on objects for which it has no source. A stored trace is used by
other processes, in which all of these may differ.
Delete when: Dynamo can list everything that a trace depends on.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

from torch._dynamo import config, symbolic_convert
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstDictVariable, SetVariable, functions, nn_module
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable


class Call(NamedTuple):
    """A call that Dynamo did not inline. Its arguments and result are Dynamo's variables."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class TraceObservations:
    """The variables, calls and lookups of one trace.

    Variables may be lazy, and `isinstance` would realize them.

    Attributes:
        variables: Every `VariableTracker` that Dynamo created.
        library_calls: Calls of torch's functions and of functions that Dynamo skips.
        constant_calls: Calls of functions under `torch.compiler.assume_constant_result`.
        call_sites: The callee and the arguments of each call in the traced bytecode.
        loaded_attributes: The owner and the name of each attribute that the bytecode loaded, or
            failed to load.
        missing_attributes: Those of `loaded_attributes` that failed to load.
        key_tests: The dict or set, and the key, of each membership test and each failed lookup.
    """

    variables: list[Any] = field(default_factory=list)
    library_calls: list[Call] = field(default_factory=list)
    constant_calls: list[Call] = field(default_factory=list)
    call_sites: list[tuple[Any, list[Any]]] = field(default_factory=list)
    loaded_attributes: list[tuple[Any, str]] = field(default_factory=list)
    missing_attributes: list[tuple[Any, str]] = field(default_factory=list)
    key_tests: list[tuple[Any, Any]] = field(default_factory=list)


@contextmanager
def observe_trace() -> Iterator[TraceObservations]:
    """Yield the observations of the trace that runs in this block."""
    observed = TraceObservations()

    def init_translator(original: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(symbolic_convert.tls, "current_tx", None) is None:  # Dynamo may restart.
            for records in vars(observed).values():
                records.clear()
        original(*args, **kwargs)

    def init_variable(original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> None:
        observed.variables.append(variable)
        original(variable, *args, **kwargs)

    def call_library(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = original(variable, tx, args, kwargs)
        observed.library_calls.append(Call(variable.value, args, kwargs, result))
        return result

    def call_polyfill(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = original(variable, tx, args, kwargs)
        if getattr(variable.fn, "__module__", None) == "sys" and not args:  # The others are pure.
            observed.library_calls.append(Call(variable.fn, args, kwargs, result))
        return result

    def call_constant(original: Any, tx: Any, fn: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = original(tx, fn, name, args, kwargs)
        observed.constant_calls.append(Call(fn, args, kwargs, result))
        return result

    def call_function(original: Any, tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        observed.call_sites.append((fn, args))
        return original(tx, fn, args, kwargs)

    def load_attribute(original: Any, tx: Any, attr: Any) -> Any:
        observed.loaded_attributes.append((owner := tx.stack[-1], attr))
        try:
            return original(tx, attr)
        except Exception:
            observed.missing_attributes.append((owner, attr))
            raise

    def check_membership(original: Any, container: Any, key: Any) -> Any:
        observed.key_tests.append((container, key))
        return original(container, key)

    def get_item(original: Any, container: Any, tx: Any, key: Any) -> Any:
        try:
            return original(container, tx, key)
        except Exception:
            observed.key_tests.append((container, key))
            raise

    def get_optional_item(original: Any, container: Any, key: Any) -> Any:
        if (item := original(container, key)) is None:
            observed.key_tests.append((container, key))
        return item

    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (ConstDictVariable, "__contains__", check_membership),
        (SetVariable, "__contains__", check_membership),
        (ConstDictVariable, "getitem_const_raise_exception_if_absent", get_item),
        (ConstDictVariable, "maybe_getitem_const", get_optional_item),
        (InstructionTranslator, "__init__", init_translator),
        (VariableTracker, "__init__", init_variable),
        (TorchInGraphFunctionVariable, "call_function", call_library),
        (functions.SkipFunctionVariable, "call_function", call_library),
        (functions.PolyfilledFunctionVariable, "call_function", call_polyfill),
        (functions, "invoke_and_store_as_constant", call_constant),
        (nn_module, "invoke_and_store_as_constant", call_constant),
        (InstructionTranslatorBase, "call_function", call_function),
        (InstructionTranslatorBase, "_load_attr", load_attribute),
    ]
    with ExitStack() as stack:
        stack.enter_context(patch.object(symbolic_convert, "is_stdlib", lambda module: False))
        stack.enter_context(config.patch(skip_guards_on_constant_func_defaults=False))
        for owner, name, hook in hooks:
            stack.enter_context(patch.object(owner, name, _bind_hook(hook, getattr(owner, name))))
        yield observed


def _bind_hook(hook: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Return `hook` with `original` as its first argument. A partial would not bind as a method."""
    return lambda *args, **kwargs: hook(original, *args, **kwargs)

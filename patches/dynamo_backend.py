"""Give Dynamo's whole graph to the plugin's backend, and skip Dynamo if the trace is cached.

Why: vLLM's hooks see a graph only after it has been split and decomposed, which is too late for
the most profitable fusions. Its AOT path must also stay off: it needs a serialisable result, and
creates cache directories before any backend runs. And Dynamo rebuilds its set of guards at each
attention layer, in time quadratic in a model's depth, although vLLM drops them all.
Delete when: a platform can supply the backend for compilation mode 3, and Dynamo removes a guard
in constant time.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

from torch import nn
from torch._guards import GuardsSet, TracingContext
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper as CompileWrapper
from vllm.config import CompilationConfig


class Backend(Protocol):
    """A Dynamo backend for one module, which also controls that module's first call."""

    def load_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a function that replaces Dynamo for all calls, or None to let Dynamo trace."""

    def trace_call(self, call_module: Callable[[], Any]) -> Any:
        """Run `call_module`, in which Dynamo traces the module, and return its result."""


@contextmanager
def use_backend(create_backend: Callable[[nn.Module], Backend]) -> Iterator[None]:
    """Give each compiled module that is constructed in the block a backend of its own."""
    original_init = CompileWrapper.__init__

    def init_module(module: CompileWrapper, *args: Any, **kwargs: Any) -> None:
        backend = create_backend(module)
        module._allow_aot_compile = False
        # vLLM calls this, if it is set, instead of Dynamo.
        module.aot_compiled_fn = partial(_run_first_call, backend)
        with patch.object(CompilationConfig, "init_backend", lambda *args, **kwargs: backend):
            original_init(module, *args, **kwargs)

    with patch.object(CompileWrapper, "__init__", init_module):
        yield


def _run_first_call(backend: Backend, module: CompileWrapper, /, *args: Any, **kwargs: Any) -> Any:
    module.aot_compiled_fn = backend.load_trace((module, *args), kwargs)
    if module.aot_compiled_fn is not None:
        return module.aot_compiled_fn(module, *args, **kwargs)
    # The class with vLLM's `__call__`. A subclass's `__call__` around it has already run.
    decorated_class = next(cls for cls in type(module).__mro__ if CompileWrapper in cls.__bases__)
    return backend.trace_call(partial(decorated_class.__call__, module, *args, **kwargs))


def skip_guard_removal() -> AbstractContextManager[Any]:
    """Keep Dynamo from removing guards. Some cannot be built, so `drop_guards` must follow."""
    return patch.object(GuardsSet, "remove_guards_with_source", lambda guards, source: None)


def drop_guards() -> None:
    """Discard the trace's guards, from the backend. Dynamo would build each before filtering it."""
    TracingContext.get().guards_context.dynamo_guards = GuardsSet()

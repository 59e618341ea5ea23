"""Obtain the trace of each compiled module: from the cache if it is valid, or else from Dynamo."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.fx import GraphModule
from vllm.config import get_current_vllm_config

from vllm_plugin.compiler.cache.code import Function
from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.traces import CacheMissError, TraceCache
from vllm_plugin.compiler.compiled_model import CompiledModel
from vllm_plugin.compiler.lora_variants import LoraVariants
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.trace import create_trace
from vllm_plugin.log import logger
from vllm_plugin.lora.layers import has_lora_layers
from vllm_plugin.patches import dynamo_backend
from vllm_plugin.patches.unguarded_reads import TraceObservations, observe_trace


def register_compiled_modules(session: CompileSession) -> AbstractContextManager[None]:
    """Add to `session` each module that vLLM constructs for compilation inside the block."""
    from vllm.compilation import backends  # See `unused_imports.import_passes_without_flashinfer`.

    def create_tracer(module: nn.Module) -> Tracer:
        # vLLM sets a tag while it constructs any model but the target.
        prefix = "" if backends.model_tag == "backbone" else f"{backends.model_tag}."
        model = CompiledModel(session, get_current_vllm_config(), prefix + type(module).__name__)
        session.models.append(model)
        return Tracer(session, model)

    return dynamo_backend.use_backend(create_tracer)


class Tracer:
    """Gives one `CompiledModel` its trace. No cache error fails a start: Dynamo can still trace."""

    def __init__(self, session: CompileSession, model: CompiledModel) -> None:
        self._session = session
        self._model: CompiledModel | LoraVariants = model
        self._report = session.report
        # These three are set during the first call only. A cache error clears `_cache` early.
        self._cache: TraceCache | None = None
        self._first_run: list[Any] | None = None
        self._observations = TraceObservations()
        self._tracing_patches = ExitStack()
        self._miss_index = 0

    def load_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
        """Return a `forward` that runs the cached trace, or None on a cache miss.

        Args:
            args: The module, then the positional arguments of its first call.
        """
        session, store = self._session, self._session.store
        # vLLM adds the LoRA layers after it has constructed the module.
        if (
            session.lora_batch
            and isinstance(self._model, CompiledModel)
            and has_lora_layers(args[0])
        ):
            self._model = LoraVariants(session, self._model)
        reason = "debug_dump_path is set"
        if store.root is not None and not session.config.compile_debug_dump_path():
            cache = TraceCache(session.files, self._model.config, args, kwargs)
            try:
                with self._report.time_phase("cache"):
                    trace, forward = cache.find_trace(self._model.run)
            except Exception as error:
                self._cache, reason = cache, _describe_error(error)
            else:
                logger.info("Loaded the model's trace from the cache in %s.", store.root)
                self._model.set_trace(trace)
                return forward
        if store.root is None:  # The lookup itself may have disabled the store.
            cause = f", since {store.untrusted_writer}" if store.untrusted_writer else ""
            reason = f"the compile cache is off{cause}"
        logger.info("Tracing the model: %s.", reason)
        self._miss_index = len(self._report.cache.misses)
        self._report.cache.misses.append(reason)
        return None

    def trace_call(self, call_module: Callable[[], Any]) -> Any:
        """Return the result of `call_module`, in which Dynamo traces, and cache the trace."""
        first_run = self._first_run = []
        with self._report.time_phase("trace"), self._tracing_patches:
            self._tracing_patches.enter_context(dynamo_backend.skip_guard_removal())
            if self._cache is not None:
                self._observations = self._tracing_patches.enter_context(observe_trace())
            result = call_module()
        if self._cache is not None:
            with self._handle_cache_errors():
                inputs, outputs = first_run
                self._cache.save_trace(inputs, outputs, result)
        self._cache = self._first_run = None
        return result

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
        """Receive Dynamo's graph as its backend, and return the function that runs it."""
        self._tracing_patches.close()  # The model may run functions that are compiled with guards.
        self._report.record_build("trace")
        trace = create_trace(module, example_inputs)
        if self._cache is not None:
            with self._handle_cache_errors():
                self._cache.record_trace(trace, module.graph, self._observations)
        self._observations = TraceObservations()
        dynamo_backend.drop_guards()
        self._model.set_trace(trace)
        return self._run_graph

    def _run_graph(self, *inputs: Any) -> Any:
        if self._first_run is None:
            return self._model.run(*inputs)
        with self._report.time_phase("profile"):
            outputs = self._model.run(*inputs)
        self._first_run[:] = inputs, outputs
        return outputs

    @contextmanager
    def _handle_cache_errors(self) -> Iterator[None]:
        """Time a cache write. If it raises, stop caching and report that as the miss's reason."""
        try:
            with self._report.time_phase("cache"):
                yield
        except Exception as error:
            self._cache = None
            reason = self._report.cache.misses[self._miss_index] = _describe_error(error)
            logger.info("This model is traced at every start: %s.", reason)


def _describe_error(error: Exception) -> str:
    if isinstance(error, CacheMissError | SerializationError):
        return str(error)
    logger.debug("The compile cache raised:", exc_info=error)
    return f"the cache raised {error!r}"

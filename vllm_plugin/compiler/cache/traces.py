"""Find a stored trace whose guards pass, or store a new one."""

import pkgutil
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import Graph
from vllm.config import VllmConfig

from vllm_plugin.compiler.cache import encoding, guards, keys
from vllm_plugin.compiler.cache.code import CodeFiles, Function
from vllm_plugin.compiler.cache.dependencies import Dependencies
from vllm_plugin.compiler.cache.differences import explain_miss
from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.forward_codegen import ForwardCodegen
from vllm_plugin.compiler.cache.redaction import get_model_name
from vllm_plugin.compiler.cache.store import parse_json
from vllm_plugin.compiler.trace import Shapes, Trace
from vllm_plugin.patches.unguarded_reads import TraceObservations


class CacheMissError(Exception):
    """The cache has no valid trace. The message says what changed."""


class TraceCache:
    """The trace cache, for the first call of one compiled module.

    Call `find_trace` first. After a miss, call `record_trace` during the trace, and `save_trace`
    once the module has returned.

    Args:
        code: Stores and loads the generated `forward`. Its store also holds the traces.
        config: The engine's config, which is part of the key.
        args: The call's positional arguments, starting with the module.
        kwargs: The call's keyword arguments.
    """

    def __init__(
        self, code: CodeFiles, config: VllmConfig, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._store = code.store
        self._code = code
        self._config = config
        self._module: nn.Module = args[0]
        self._class_name = re.sub(r"\W", "_", type(self._module).__name__, flags=re.ASCII)[:64]
        self._arguments = args, kwargs
        self._checkpoint_name = get_model_name(config.model_config.model)

    @cached_property
    def _frame(self) -> guards.ForwardFrame:
        return guards.ForwardFrame(self._module)

    @cached_property
    def _key(self) -> keys.Key:
        cls = type(self._module)
        # Dynamo passes a layer's name to the graph without guarding it.
        layers = [
            (path, getattr(layer, "layer_name", None), getattr(layer, "prefix", None))
            for path, layer in self._module.named_modules()
        ]
        return {
            **keys.get_versions(),
            "model class": f"{cls.__module__}.{cls.__qualname__}",
            "layer names": "#" + keys.hash_data(repr(layers)),
            **keys.get_torch_state(),
            **keys.get_config_factors(self._config),
        }

    def _get_file_name(self, variant: str) -> str:
        """Return a trace's file name. One key has a `variant` for each set of guard values."""
        return f"traces/{self._class_name}-{keys.hash_json(self._key)}-{variant}.json"

    def _build_scope(self) -> dict[str, Any]:
        frame = self._frame
        return {"L": frame.bind_locals(*self._arguments), "G": frame.function.__globals__}

    def find_trace(self, run: Function) -> tuple[Trace, Function]:
        """Return a valid stored trace, and a `forward` that calls `run` with its graph's inputs.

        Raises:
            CacheMissError: If there is no such trace.
        """
        failed_guards = []
        for record in self._store.iter_records(self._get_file_name("*")):
            if not (failed := guards.find_failed_guard(record["reads"], self._build_scope())):
                restored = self._restore_trace(record, run)
                self._store.touch_file(self._get_file_name(record["variant"]))
                return restored
            failed_guards.append(failed)
        if failed_guards:
            raise CacheMissError(f"{failed_guards[0]} changed")
        records = self._store.iter_records(f"traces/{self._class_name}-*-*.json")
        raise CacheMissError(explain_miss(records, self._key))

    def _restore_trace(self, record: dict[str, Any], run: Function) -> tuple[Trace, Function]:
        graph_json = self._store.read(f"{record['folder']}/graph.json", touch=False)
        file = self._code.load(record["call"])
        if graph_json is None or file is None:
            raise CacheMissError("a file of the cache entry is missing")
        for name in record["imports"]:
            pkgutil.resolve_name(name)  # Fail here, where tracing is still possible.
        trace = Trace(
            self._module,
            # Decode lazily: only a compile range that is not in the index needs the graph.
            lambda: encoding.decode_graph(parse_json(graph_json)["nodes"]),
            Shapes(*encoding.decode_value(record["shapes"])),
            record["folder"],
            self._checkpoint_name,
        )
        forward, bind_locals = file.forward, self._frame.bind_locals
        frame_globals = self._frame.function.__globals__
        return trace, lambda *args, **kwargs: forward(bind_locals(args, kwargs), frame_globals, run)

    def record_trace(self, trace: Trace, graph: Graph, observed: TraceObservations) -> None:
        """Record the guards of `trace`, and give it its directory in the store.

        Call this from the Dynamo backend. Later, Dynamo's state is gone and the model has run.

        Args:
            trace: The plugin's trace of `graph`.
            graph: Dynamo's graph, whose placeholders have their sources.
            observed: What Dynamo read without installing a guard.

        Raises:
            SerializationError: If the trace cannot be stored.
        """
        encoder = encoding.Encoder()
        self._nodes = encoder.encode_graph(trace.graph)
        # Set these first, so that the compile ranges are cached even if the trace is not.
        trace.directory = f"models/{self._class_name}-{keys.hash_json(self._nodes)}"
        trace.model_name = self._checkpoint_name
        self._record = {
            "model": self._checkpoint_name,
            "key": self._key,
            "folder": trace.directory,
            "shapes": encoder(tuple(trace.shapes)),
            "imports": list(encoder.import_names),
        }
        if reference := encoding.find_local_reference(trace.graph):
            raise SerializationError(f"the graph contains {reference}")
        dynamo = InstructionTranslator.current_tx().output
        if dynamo.root_tx.f_code is not self._frame.function.__code__:
            raise SerializationError(f"Dynamo's root frame is not {self._class_name}.forward")
        self._codegen = ForwardCodegen(dynamo, graph, observed.variables)
        traced_code = torch._guards.TracingContext.get_traced_code() or []
        dependencies = Dependencies(dynamo, trace.graph, observed, self._build_scope())
        self._guards = guards.record_guards(dependencies, traced_code)

    def save_trace(self, inputs: Sequence[Any], outputs: Any, result: Any) -> None:
        """Verify the generated `forward` against the module's first call, and store the trace.

        Args:
            inputs: The inputs that Dynamo's bytecode passed to the graph.
            outputs: What the graph returned.
            result: What the module returned.

        Raises:
            SerializationError: If the generated `forward` cannot reproduce that call.
        """
        file = self._code.add("call", self._codegen.generate_source(outputs, result))

        def check_inputs(*fetched: Any) -> Any:
            for actual, expected in zip(fetched, inputs, strict=True):
                if actual is not expected and (isinstance(expected, Tensor) or actual != expected):
                    raise SerializationError("a graph input is computed outside the graph")
            return outputs

        file.forward(*self._build_scope().values(), check_inputs)
        self._store.write_json(f"{self._record['folder']}/graph.json", {"nodes": self._nodes})
        variant = keys.hash_json(self._guards)[:8]
        record = self._record | {"variant": variant, "call": file.name, "reads": self._guards}
        self._store.write_json(self._get_file_name(variant), record)

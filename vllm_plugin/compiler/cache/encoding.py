"""Serialise graphs and their values as plain JSON data that has no memory address or path."""

import functools
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node
from torch.fx.node import _get_qualified_name
from vllm.utils.torch_utils import LayerName

from vllm_plugin.fx.values import TensorSpec, get_value, set_value


class SerializationError(Exception):
    """Another process could not rebuild or validate a value. The message is logged and reported."""


def get_import_name(value: Any) -> str:
    """Return the `module:attribute` name that resolves to a function, op or class in any process.

    Raises:
        SerializationError: If `value` has no such name.
    """
    for get_name in (
        lambda: f"{value.__module__}:{value.__qualname__}",
        lambda: _get_qualified_name(value).replace(".", ":", 1),
    ):
        with suppress(AttributeError, ImportError, RuntimeError, ValueError):
            if pkgutil.resolve_name(name := get_name()) is value:
                return name
    raise SerializationError(
        f"{getattr(value, '__name__', type(value).__name__)} is not importable"
    )


class Encoder:
    """Encode values as JSON data. Anything but a scalar becomes a list that starts with a type tag.

    Storages are numbered per encoder, so aliasing is preserved across its calls.

    Attributes:
        import_names: The names of all encoded functions, ops and classes, as an ordered set.
    """

    def __init__(self) -> None:
        self._storages: dict[object, int] = {}
        self._get_import_name = functools.cache(get_import_name)
        self.import_names: dict[str, None] = {}

    def __call__(self, value: Any) -> Any:
        """Return `value` as JSON data, or raise SerializationError."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        tag, *parts = self._decompose_value(value)
        return [tag, *map(self, parts)]

    def encode_graph(self, graph: Graph) -> list[Any]:
        """Return one row of JSON data for each node of `graph`."""
        return [
            [node.op, node.name, *map(self, (node.target, node.args, node.kwargs, get_value(node)))]
            for node in graph.nodes
        ]

    def _decompose_value(self, value: Any) -> tuple[Any, ...]:
        """Return the tag of a decoder, followed by the arguments with which it rebuilds `value`."""
        match value:
            case Node():
                return "node", value.name
            case tuple() if not hasattr(value, "_fields"):
                return "tuple", *value
            case list():
                return "list", *value
            case dict():
                return "dict", *value.items()
            case slice():
                return "slice", value.start, value.stop, value.step
            case TensorSpec():
                storage = self._storages.setdefault(value.storage, len(self._storages))
                return "tensor", value.shape, value.stride, value.dtype, value.device, storage
            case torch.dtype() | torch.layout() | torch.memory_format():
                return "import", str(value).replace(".", ":")
            case torch.device():
                return "device", str(value)
            case LayerName():
                return "layer", value.value
            case sympy.Symbol():
                return "symbol", value.name, dict(sorted(value._assumptions_orig.items()))
            case sympy.Rational():
                return "call", sympy.Rational, value.p, value.q
            case sympy.Expr() if value.args:
                return "call", value.func, *value.args
            case _ if value is Ellipsis:
                return "import", "builtins:Ellipsis"
        if not callable(value):
            raise SerializationError(f"the graph contains a {type(value).__name__}")
        self.import_names[name := self._get_import_name(value)] = None
        return "import", name


_DECODERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *items: dict(items),
    "slice": slice,
    "tensor": TensorSpec,
    "import": pkgutil.resolve_name,
    "device": torch.device,
    "layer": LayerName,
    "symbol": lambda name, assumptions: sympy.Symbol(name, **assumptions),
    "call": lambda function, *args: function(*args),
}


def decode_value(data: Any, decoders: dict[str, Callable[..., Any]] = _DECODERS) -> Any:
    """Return the value that an Encoder encoded as `data`. `decoders` has a function per tag."""
    if not isinstance(data, list):
        return data
    return decoders[data[0]](*(decode_value(part, decoders) for part in data[1:]))


def decode_graph(rows: list[Any]) -> Graph:
    """Return the graph that `Encoder.encode_graph` encoded as `rows`."""
    graph = Graph()
    nodes: dict[str, Node] = {}
    decoders = _DECODERS | {"node": nodes.__getitem__}
    for op, name, *parts in rows:
        target, args, kwargs, value = (decode_value(part, decoders) for part in parts)
        nodes[name] = set_value(graph.create_node(op, target, args, kwargs, name), value)
    return graph


def find_local_reference(graph: Graph) -> str | None:
    """Describe an object in `graph` that exists only in the tracing process, or return None."""
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            return f"the constant {node.target}"
        if isinstance(node.target, HigherOrderOperator):
            return f"a call of {node.target.name()}"
    return None

"""Convert Dynamo's graph into one canonical trace, of which each compile range gets a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch
from torch import nn
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.functions import FloorDiv, PythonMod
from vllm.utils.torch_utils import LayerName

from vllm_plugin.compiler.sizes import fold_sizes
from vllm_plugin.fx.nodes import get_arguments, get_op_name
from vllm_plugin.fx.values import (
    NUM_TOKENS,
    TensorSpec,
    get_free_symbols,
    get_value,
    set_value,
    substitute_symbols,
)

# Each symbol's value in the traced call.
Hints = dict[sympy.Symbol, int]


class Shapes(NamedTuple):
    """A trace's shape information. It is cached, so a warm start infers none from real inputs.

    Attributes:
        dynamic_inputs: The dynamic dimensions of each input that has any, by its name.
        token_source: The indices of the input and the dimension that give the token count, or
            None if the graph is static.
        outputs: The description of each output.
    """

    hints: Hints
    dynamic_inputs: dict[str, list[int]]
    token_source: tuple[int, int] | None
    outputs: tuple[Any, ...]


@dataclass
class Trace:
    """The canonical graph of one compiled module.

    Attributes:
        root: The module that holds the graph's constants.
        load_graph: Returns the graph. A warm start needs it only for a range that is not cached.
        directory: The cache's subdirectory for code built from this graph, or None if the cache
            cannot identify the graph.
        model_name: The checkpoint, as `cache list` names it.
        variant: What distinguishes this graph from the one that `directory` stores, if anything.
    """

    root: nn.Module
    load_graph: Callable[[], Graph]
    shapes: Shapes
    directory: str | None = None
    model_name: str = ""
    variant: str = ""

    @cached_property
    def graph(self) -> Graph:
        """The shared graph, which must not be modified."""
        return self.load_graph()

    def copy_module(self, size: int | None = None) -> GraphModule:
        """Return a private copy of the graph, with the token count folded to `size` if given."""
        graph = _copy_graph(self.graph)
        if size is not None:
            _substitute_in_graph(graph, {NUM_TOKENS: size})
            fold_sizes(graph)
        # Only its pieces are run, so code for the whole graph is generated lazily.
        return _LazyGraphModule(self.root, graph)

    def create_zero_outputs(self, num_tokens: int) -> tuple[Any, ...]:
        """Return zeros in the shapes of the outputs, for a call that only traces and compiles."""
        return tree_map_only(
            TensorSpec,
            lambda spec: torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device),
            substitute_symbols(self.shapes.outputs, {**self.shapes.hints, NUM_TOKENS: num_tokens}),
        )


def create_trace(module: GraphModule, example_inputs: Sequence[Any]) -> Trace:
    """Return the trace of Dynamo's `module`, with a description of each node's value."""
    graph = _copy_graph(module.graph)
    inputs = graph.find_nodes(op="placeholder")
    hints: Hints = {}
    for node in graph.nodes:
        example, node.meta = node.meta.get("example_value"), {}
        set_value(node, _describe_value(example, hints))
    for node, example in zip(inputs, example_inputs, strict=True):
        if isinstance(example, LayerName):
            set_value(node, example)
    dynamic = {index: dims for index, dims in enumerate(map(_get_dynamic_dims, inputs)) if dims}
    first_dynamic_sizes = [get_value(inputs[i]).shape[dims[0]] for i, dims in dynamic.items()]
    _unify_token_symbols(graph, first_dynamic_sizes, hints)
    _unify_shard_sizes(graph)
    _canonicalize_graph(graph)
    fold_sizes(graph)
    shapes = Shapes(
        hints,
        {_demangle_name(inputs[index].name): dims for index, dims in dynamic.items()},
        next(((index, dims[0]) for index, dims in dynamic.items()), None),
        tuple(map_arg(graph.output_node().args[0], get_value)),  # type: ignore[arg-type]
    )
    return Trace(module, lambda: graph, shapes)


def _describe_value(example: Any, hints: Hints) -> Any:
    if isinstance(example, torch.Tensor):
        shape, stride = _describe_value((example.shape, example.stride()), hints)
        storage = example.untyped_storage()._cdata
        return TensorSpec(shape, stride, example.dtype, _strip_index(example.device), storage)
    if isinstance(example, torch.SymInt):
        size = example.node.expr
        if size.is_Symbol and example.node.hint is not None:
            hints[size] = int(example.node.hint)
        return int(size) if size.is_Integer else size
    if isinstance(example, list | tuple):
        return tuple(_describe_value(item, hints) for item in example)
    return example if isinstance(example, int) else None


def _strip_index(value: Any) -> Any:
    """Remove the index from the current device, so that the code runs on any device index."""
    if not isinstance(value, torch.device) or value.index is None:
        return value
    is_current = value.index == torch.get_device_module(value).current_device()
    return torch.device(value.type) if is_current else value


def _unify_token_symbols(graph: Graph, first_dynamic_sizes: list[Any], hints: Hints) -> None:
    """Replace the symbol that Dynamo gives each input's token dimension with NUM_TOKENS."""
    symbols = [size for size in first_dynamic_sizes if size in hints]
    if not symbols:
        return
    count = hints[NUM_TOKENS] = hints[symbols[0]]
    _substitute_in_graph(graph, {s: NUM_TOKENS for s in symbols if hints[s] == count})


def _unify_shard_sizes(graph: Graph) -> None:
    """Give the rows of a padded reduce-scatter the size expression of `sequence_parallel_chunk`.

    vLLM's MoE models add the two shards, and a rule fuses only operands with equal sizes.
    """
    scatters = (node for node in graph.nodes if get_op_name(node) == "vllm::reduce_scatter")
    for world_size in {arguments[2] for arguments in map(get_arguments, scatters) if arguments}:
        padded = FloorDiv(NUM_TOKENS + PythonMod(-NUM_TOKENS, world_size), world_size)
        _substitute_in_graph(graph, {padded: -FloorDiv(NUM_TOKENS, -world_size)})


def _substitute_in_graph(graph: Graph, substitutions: dict[sympy.Symbol, Any]) -> None:
    for node in graph.nodes:
        set_value(node, substitute_symbols(get_value(node), substitutions))


def _copy_graph(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _get_dynamic_dims(node: Node) -> list[int]:
    spec = get_value(node)
    shape = spec.shape if isinstance(spec, TensorSpec) else ()
    return [dim for dim, size in enumerate(shape) if get_free_symbols(size)]


def _demangle_name(dynamo_name: str) -> str:
    name = dynamo_name.removeprefix("l_").removeprefix("kwargs_").removeprefix("self_modules_")
    for container in ("_modules_", "_parameters_", "_buffers_"):
        name = name.replace(container, ".")
    return name.rstrip("_")


def _canonicalize_graph(graph: Graph) -> None:
    """Remove the differences between graphs that compute the same, in place."""
    for node in list(graph.nodes):
        target = node.target
        node.type = None
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _strip_index)
        training = node.kwargs.get("training", next(iter(node.args[2:]), True))
        is_identity = target is nn.functional.dropout and training is False
        if is_identity or target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif target is torch._C._log_api_usage_once:
            graph.erase_node(node)
        elif target is getattr and node.args[1] == "T":  # As torch 2.11 traces `x.T`.
            node.target, node.args = torch.ops.aten.numpy_T, node.args[:1]
        elif isinstance(target, OpOverload) and target._overloadname == "maybe_inplace":
            # It only allows an implementation to reuse its inputs' memory.
            node.target = target.overloadpacket.default

"""Split a graph at its splitting ops, into pieces and a stitching graph that calls them."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node
from torch.fx.node import map_arg
from vllm.compilation.partition_rules import should_split
from vllm.utils.torch_utils import LayerName

from vllm_plugin.fx.nodes import get_op_name, get_storages
from vllm_plugin.fx.values import (
    NUM_TOKENS,
    TensorSpec,
    get_free_symbols,
    get_value,
    is_size,
    set_value,
)


@dataclass
class Piece:
    """A subgraph between two splitting ops.

    Attributes:
        input_names: The name of each input in the whole graph, for error messages.
    """

    graph: Graph
    input_names: list[str]


@dataclass
class Split:
    """A split graph.

    Attributes:
        stitching_graph: Runs the splitting ops, and calls each piece and each buffer by name, as
            an attribute of `self`.
        buffers: One name for each new tensor that a splitting op returns to a piece, because
            replay needs that tensor at a static address.
    """

    stitching_graph: Graph = field(default_factory=Graph)
    pieces: dict[str, Piece] = field(default_factory=dict)
    buffers: list[str] = field(default_factory=list)


def split_graph(graph: Graph, splitting_ops: Sequence[str]) -> Split:
    """Split `graph` at each call of one of `splitting_ops`. `graph` is not modified."""
    splitter, segments = _Splitter(graph), _find_segments(graph, splitting_ops)
    in_pieces = {node for in_piece, nodes in segments if in_piece for node in nodes}
    for in_piece, nodes in segments:
        if in_piece:
            splitter.add_piece(nodes)
        else:
            splitter.stitch_nodes(nodes, in_pieces)
    splitter.stitching.node_copy(graph.output_node(), splitter.get_stitched_node)
    return splitter.split


def _find_segments(graph: Graph, splitting_ops: Sequence[str]) -> list[tuple[bool, list[Node]]]:
    """Return the runs of nodes in order, with True for a piece and False for stitching code."""
    prologue = list(graph.find_nodes(op="placeholder"))
    known = set(prologue)
    segments = [(False, prologue)]
    tuple_segments: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "output", "get_attr"):
            continue
        source = node.args[0] if get_op_name(node) == "getitem" else None
        if _is_host_arithmetic(node, known):
            known.add(node)
            nodes = prologue
        elif isinstance(source, Node) and source in tuple_segments:
            nodes = tuple_segments[source]  # A tuple is unpacked beside its producer.
        else:
            in_piece = not should_split(node, splitting_ops)
            if segments[-1][0] != in_piece or not in_piece:
                segments.append((in_piece, []))
            nodes = segments[-1][1]
        nodes.append(node)
        if isinstance(get_value(node), tuple):
            tuple_segments[node] = nodes
    return segments


def _is_host_arithmetic(node: Node, known: set[Node]) -> bool:
    """Return whether `node` computes a number from numbers `known` before any piece runs."""
    inputs = node.all_input_nodes
    has_known_inputs = bool(inputs) and known.issuperset(inputs)
    return node.op == "call_function" and has_known_inputs and not get_storages(node, *inputs)


class _Splitter:
    """Builds a Split from the segments of `graph`, which must be added in order."""

    def __init__(self, graph: Graph) -> None:
        self.split = Split()
        self.stitching = self.split.stitching_graph
        self.stitched: dict[Node, Node] = {}
        inputs = graph.find_nodes(op="placeholder")
        self.symbol_inputs = {get_value(n): n for n in reversed(inputs) if is_size(get_value(n))}

    def get_stitched_node(self, node: Node) -> Node:
        """Return the node of the stitching graph that has the value of `node`."""
        if node not in self.stitched:  # A constant, fetched wherever it is needed.
            self.stitched[node] = self.stitching.node_copy(node)
        return self.stitched[node]

    def stitch_nodes(self, nodes: list[Node], in_pieces: set[Node]) -> None:
        """Copy `nodes` to the stitching graph, buffering each new tensor that `in_pieces` use."""
        input_storages = get_storages(*nodes[0].all_input_nodes)
        for node in nodes:
            copy = self.stitched[node] = self.stitching.node_copy(node, self.get_stitched_node)
            spec = get_value(node)
            if node.op == "placeholder":
                copy.target = copy.name
                continue
            is_new = isinstance(spec, TensorSpec) and spec.storage not in input_storages
            if is_new and not in_pieces.isdisjoint(node.users):
                name = f"buffer_{len(self.split.buffers)}"
                self.split.buffers.append(name)
                self.stitched[node] = self.stitching.call_module(name, (copy,))

    def add_piece(self, nodes: list[Node]) -> None:
        """Copy `nodes` to a new piece, and call it from the stitching graph."""
        members = set(nodes)
        used = {n: None for node in nodes for n in node.all_input_nodes if n not in members}
        # Inductor needs each symbol in the inputs' shapes as an input too.
        symbols = sorted(get_free_symbols(tuple(map(get_value, used))), key=str)
        used |= {self.symbol_inputs[s]: None for s in symbols if s in self.symbol_inputs}
        inputs = [node for node in used if node.op != "get_attr"]
        outputs = [node for node in nodes if not members.issuperset(node.users)]

        # Names come from ops and roles alone, so that equal pieces have equal source.
        graph = Graph()
        local = {}
        for node in inputs:
            placeholder = local[node] = graph.placeholder(_get_input_name(node))
            placeholder.target = placeholder.name
            set_value(placeholder, get_value(node))
        local |= {node: graph.node_copy(node) for node in used if node.op == "get_attr"}
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), local.__getitem__)
            result_name = (get_op_name(node) or "").rpartition("::")[2] or None
            copy = graph.create_node(node.op, node.target, args, kwargs, result_name)
            local[node] = set_value(copy, get_value(node))
        graph.output(tuple(local[node] for node in outputs))

        name = f"piece_{len(self.split.pieces)}"
        self.split.pieces[name] = Piece(graph, [node.name for node in inputs])
        results = self.stitching.call_module(name, tuple(map(self.get_stitched_node, inputs)))
        for index, node in enumerate(outputs):
            self.stitched[node] = self.stitching.create_node(
                "call_function", operator.getitem, (results, index), name=node.name
            )


def _get_input_name(node: Node) -> str:
    """Return the name of the placeholder for `node` in a piece: the same in every layer."""
    value = get_value(node)
    if isinstance(value, LayerName):
        return "layer"
    if is_size(value):
        return NUM_TOKENS.name if value == NUM_TOKENS else "size"
    owner = node.name.rpartition("_modules_")[2]
    parameter = re.fullmatch(r"([a-z]\w*)_(?:parameters|buffers)_(\w+?)_", owner)
    return "_".join(parameter.groups()) if parameter and node.op == "placeholder" else "x"

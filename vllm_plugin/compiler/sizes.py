"""Compute every size from the graph's scalar inputs, or fold it to a constant.

No size is then read from a tensor, so none keeps an intermediate alive or is a piece's output.
"""

from typing import Any

from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from vllm_plugin.fx.nodes import get_op_name
from vllm_plugin.fx.values import get_free_symbols, get_value, is_size, set_value

_SHAPE_READ_OPS = {"size", "numel", "aten::sym_size", "aten::sym_numel"}


def fold_sizes(graph: Graph) -> None:
    """Replace each size in `graph` by arithmetic on its scalar inputs, in place.

    Strides, and symbols that no input holds, are still read from tensors.
    """
    sizes = _find_size_nodes(graph)
    tracer = GraphAppendingTracer(graph)
    inputs = {
        get_value(node): Proxy(node, tracer)
        for node in reversed(sizes)
        if node.op == "placeholder" and not isinstance(get_value(node), int)
    }
    built = dict(inputs)

    def build_size(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(build_size, value))
        if isinstance(value, int):
            return value
        if value not in built:
            built[value] = sympy_interp(PythonReferenceAnalysis, inputs, value)
        return set_value(built[value].node, value)

    folded = [node for node in sizes if get_free_symbols(get_value(node)) <= inputs.keys()]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        replacements = {node: build_size(get_value(node)) for node in folded}
    for user in {user for node in folded for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: replacements.get(n, n))
    for node in reversed(folded):
        if node.op != "placeholder":
            graph.erase_node(node)


def _find_size_nodes(graph: Graph) -> list[Node]:
    """Return the scalar inputs, the reads of a shape, and the arithmetic on those."""
    size_nodes: dict[Node, None] = {}
    for node in graph.nodes:
        value = get_value(node)
        if not all(map(is_size, value if isinstance(value, tuple) else (value,))):
            continue
        reads_shape = get_op_name(node) in _SHAPE_READ_OPS or (
            node.target is getattr and node.args[1] == "shape"
        )
        if reads_shape or all(source in size_nodes for source in node.all_input_nodes):
            size_nodes[node] = None
    return list(size_nodes)

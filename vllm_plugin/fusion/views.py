"""Remove redundant views. Each costs host time, and Transformers creates dozens per layer."""

import torch
from torch.fx import Graph, Node

from vllm_plugin.fx.nodes import get_op_name, is_reshape, is_view
from vllm_plugin.fx.values import get_value


def shorten_view_chains(graph: Graph) -> None:
    """Collapse each chain of order-preserving views to at most one, and erase unused views."""
    views = [node for node in graph.nodes if is_view(node)]
    for node in views:
        if (source := _get_reshape_source(node)) is None:
            continue
        while (earlier := _get_reshape_source(source)) is not None:
            source = earlier
        spec = get_value(node)
        if get_value(source) == spec:
            node.replace_all_uses_with(source)
        elif source is not node.args[0] and spec.literal_shape:
            node.op, node.target = "call_function", torch.reshape
            node.args, node.kwargs = (source, spec.literal_shape), {}
    for node in reversed(views):
        if not node.users:
            graph.erase_node(node)


def _get_reshape_source(node: Node) -> Node | None:
    """Return the tensor that `node` views with its elements in the same order, or None."""
    if not is_view(node):
        return None
    parent = node.all_input_nodes[0]
    if is_reshape(node):
        return parent
    is_inverse = get_op_name(node) == get_op_name(parent) == "transpose" and not (
        node.kwargs or parent.kwargs or node.args[1:] != parent.args[1:]
    )
    return parent.all_input_nodes[0] if is_inverse else None

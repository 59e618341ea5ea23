"""Common subexpression elimination for values that every layer recomputes, as M-RoPE's cos_sin."""

from torch.fx import Graph, Node

from vllm_plugin.fx.nodes import get_graph_writes, get_op_name, get_storages, iter_users

# These are deterministic and read only their arguments.
_DATA_MOVEMENT_OPS = {"getitem", "chunk", "split", "cat", "unsqueeze", "to"}
_PURE_OPS = _DATA_MOVEMENT_OPS | {"arange", "where", "mod", "eq", "lt", "and"}
_PURE_OPS |= {"splice::mrope_cos_sin"}


def eliminate_common_subexpressions(graph: Graph) -> None:
    """Merge identical pure nodes that depend only on inputs which `graph` never writes."""
    written = get_graph_writes(graph)
    inputs = graph.find_nodes(op="placeholder")
    invariant = {node for node in inputs if not get_storages(node) & written}
    # A view of an input is free to recompute, and a shared one would be passed between pieces.
    excluded = written | get_storages(*inputs)
    first_nodes: dict[str, Node] = {}
    for node in list(graph.nodes):
        if get_op_name(node) not in _PURE_OPS or not invariant.issuperset(node.all_input_nodes):
            continue
        # The caller may write to a graph output.
        if get_storages(node) & excluded or any(user.op == "output" for user in iter_users(node)):
            continue
        first = first_nodes.setdefault(repr((node.op, node.target, node.args, node.kwargs)), node)
        invariant.add(first)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)

"""Find the calls of kernels that have a competitor, and identify a call by its arguments."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from vllm_plugin.compiler.check_inputs import name_specs
from vllm_plugin.compiler.self_check import Call
from vllm_plugin.fx.nodes import iter_users
from vllm_plugin.fx.values import TensorSpec, get_value, substitute_symbols
from vllm_plugin.ops.definition import OPS, OPS_BY_NAME
from vllm_plugin.ops.kernel_set import KernelSet


class CompetingCalls(NamedTuple):
    """The distinct calls of a fully fused graph whose kernels have a competitor.

    Attributes:
        dependencies: Pairs of indices in `calls`. The second can fuse its norm only because the
            first has fused the residual addition before it.
        counts: How many nodes make each of `calls`.
    """

    calls: list[Call]
    dependencies: list[tuple[int, int]]
    counts: list[int]


def find_competing_calls(graphs: Sequence[Graph], kernels: KernelSet) -> CompetingCalls:
    """Return the competing calls of `graphs`, in the order of their first occurrence."""
    competitors = {op: kernel.competitor for op, kernel in kernels.kernels.items()}
    indices: dict[Call, int] = {}
    node_indices: dict[Node, int] = {}
    producers = []
    for node in (node for graph in graphs for node in graph.nodes):
        if (op := OPS.get(node.target)) and (competitor := competitors.get(op)):
            specs = map_arg(node.args, get_value)[: len(op.described_parameters)]
            node_indices[node] = indices.setdefault((op.name, specs), len(indices))
            if name_specs(op, specs).get(competitor.residual_parameter or "") is not None:
                producers.append(node)

    dependencies = {
        (node_indices[producer], node_indices[user])
        for producer in producers
        for user in iter_users(producer)
        if user in node_indices and _is_first_operand(producer, user)
    }
    counts = Counter(node_indices.values())
    return CompetingCalls(list(indices), sorted(dependencies), list(counts.values()))


def _is_first_operand(node: Node, user: Node) -> bool:
    return get_value(user.all_input_nodes[0]).storage == get_value(node).storage


def describe_call(call: Call, sizes: Mapping[sympy.Symbol, int]) -> str:
    """Return the op, shapes, dtypes and scalars of `call`, with `sizes` substituted."""
    name, specs = call
    arguments = name_specs(OPS_BY_NAME[name], substitute_symbols(specs, dict(sizes)))
    return f"{name}({', '.join(f'{key}={_describe_value(x)}' for key, x in arguments.items())})"


def _describe_value(value: Any) -> str:
    if isinstance(value, TensorSpec):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)

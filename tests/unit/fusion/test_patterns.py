"""The pattern language, on graphs that no rule rewrites."""

import torch
from torch.fx import symbolic_trace

from vllm_plugin.fusion.patterns import Bindings, Call, Var


def find_matches(pattern):
    """Return the names of the nodes that `pattern` matches in a small graph."""
    graph = symbolic_trace(lambda x: (torch.square(x), torch.sin(x), x.cos())).graph
    return [node.name for node in graph.nodes if list(pattern.match(node, Bindings()))]


def test_call_matches_a_function_that_has_no_op_name():
    assert find_matches(Call(torch.square, Var("x"))) == ["square"]


def test_call_matches_a_method_by_name_but_not_a_placeholder():
    assert find_matches(Call("cos", Var("x"))) == ["cos"]
    assert find_matches(Call("x")) == []

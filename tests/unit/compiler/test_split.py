"""Constant folding of the token count, and splitting a graph into pieces."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.fx import GraphModule

from tests.support.graphs import trace_function
from vllm_plugin.compiler.codegen import GraphSource
from vllm_plugin.compiler.split import split_graph
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec, get_free_symbols, get_value, is_size

SPLITTING_OP = "splice_tests::compute_halves"


@torch.library.custom_op(SPLITTING_OP, mutates_args=())
def compute_halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `x / 2` and `-x / 2`. This splitting op has two results."""
    return x * 0.5, x * -0.5


compute_halves.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


def use_sizes(x, positions, other):
    """Read the token count from two inputs and an intermediate, and read other sizes too."""
    y = torch.cat([x, x]) * positions.size(1)
    shape, stride = y.size(), positions.stride(0)
    first, second = compute_halves(y)
    z = (first - second).view(shape) + torch.ops.aten.sym_size.int(x, 0) + stride
    return z * other.shape[0] + other.size(1), torch.ones(y.shape[0] + 1), positions + 1, other + 1


def create_arguments(num_tokens, row_stride=11, other_width=7):
    """Return the arguments of `use_sizes`. `row_stride` is that of `positions`."""
    positions = torch.zeros(3, row_stride)[:, :num_tokens]
    return (
        torch.arange(num_tokens * 6.0).view(num_tokens, 6),
        positions,
        torch.zeros(num_tokens, other_width),
    )


@pytest.fixture(scope="module")
def traced():
    """Return the trace of `use_sizes` and its inputs. The token count equals the width of `x`."""
    return trace_function(use_sizes, create_arguments(6), {0: 0, 1: 1, 2: (0, 1)})


def call_with_symbols(function, traced, args):
    """Call `function` with the tensors `args` and each symbol's value, as Dynamo does."""
    x, positions, other = args
    by_shape = {(6, 6): x, (3, 6): positions, (6, 7): other}
    by_value = {6: len(x), 11: positions.stride(0), 7: other.size(1)}
    return function(*(by_value[i] if isinstance(i, int) else by_shape[i.shape] for i in traced[1]))


def test_only_marked_dimensions_are_dynamic(traced):
    assert traced[0].shapes.dynamic_inputs == {"x": [0], "positions": [1], "other": [0, 1]}


@pytest.mark.parametrize("order", list(itertools.permutations([4, 8, None])))
def test_folding_one_size_does_not_affect_other_copies(traced, order):
    modules = {size: traced[0].copy_module(size) for size in order}
    for size, module in modules.items():
        for num_tokens in [size] if size else [1, 4, 9]:
            # Strides and other symbols differ from the traced call's, so they were not folded.
            args = create_arguments(num_tokens, row_stride=20, other_width=3)
            torch.testing.assert_close(call_with_symbols(module, traced, args), use_sizes(*args))


def test_a_single_size_has_no_symbolic_token_count(traced):
    def list_symbolic_nodes(module):
        used_nodes = (node for node in module.graph.nodes if node.users)
        return [node for node in used_nodes if NUM_TOKENS in get_free_symbols(get_value(node))]

    module = traced[0].copy_module(4)
    assert list_symbolic_nodes(module) == []
    tensors = [v for v in map(get_value, module.graph.nodes) if isinstance(v, TensorSpec)]
    assert all(isinstance(tensor.shape[0], int) for tensor in tensors)
    assert any(is_size(get_value(node)) for node in list_symbolic_nodes(traced[0].copy_module()))


@pytest.mark.parametrize("size", [None, 4])
def test_pieces_match_the_graph_and_output_no_token_count(traced, size):
    module = traced[0].copy_module(size)
    split = split_graph(module.graph, [SPLITTING_OP])
    assert (len(split.pieces), len(split.buffers)) == (2, 2)
    for piece in split.pieces.values():
        values = map(get_value, piece.graph.output_node().args[0])
        assert NUM_TOKENS not in get_free_symbols(tuple(filter(is_size, values)))
    members = {name: GraphModule(module, piece.graph) for name, piece in split.pieces.items()}
    members |= dict.fromkeys(split.buffers, torch.clone)
    exec(GraphSource(split.stitching_graph, "model").text, namespace := {})
    forward = namespace["forward"]
    args = create_arguments(4)
    actual = call_with_symbols(
        lambda *inputs: forward(SimpleNamespace(**members), *inputs), traced, args
    )
    torch.testing.assert_close(actual, use_sizes(*args))

"""The CPU's graphs replay on the captured buffers, and run none of the captured Python."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vllm_plugin.devices.cpu import kernels
from vllm_plugin.devices.cpu.graphs import CpuGraphs
from vllm_plugin.ops import fused


def capture_graph(function):
    """Capture `function` on the CPU, and return the graph and the result."""
    graphs = CpuGraphs()
    graph = graphs.create_graph()
    with torch.inference_mode(), graphs.capture(graph, pool=None):
        return graph, function()


@torch.inference_mode()
def test_replay_recomputes_from_the_captured_input():
    calls = []

    def run_step(x, silu_mul, double_tensor):
        calls.append(x)
        y = double_tensor(x.to(torch.float32).contiguous())
        y[:1].add_(1)
        return silu_mul(y).t().reshape(-1) - y.sum()

    torch.manual_seed(0)
    x = torch.randn(3, 8)
    compiled = torch.compile(lambda t: t * 2)
    compiled(x)
    graph, result = capture_graph(lambda: run_step(x, kernels.silu_mul, compiled))
    x.normal_()
    graph.replay()
    assert len(calls) == 1
    torch.testing.assert_close(result, run_step(x, fused.SILU_MUL.reference, lambda t: t * 2))


@pytest.mark.parametrize("read_on_host", [torch.Tensor.item, bool, int, lambda x: x.equal(x)])
def test_a_host_read_cannot_be_captured(read_on_host):
    with pytest.raises(RuntimeError, match=r"aten\..*cudagraph_mode"):
        capture_graph(lambda: read_on_host(torch.ones(2).sum()))


@pytest.mark.parametrize(
    "function",
    [
        torch.nonzero,
        torch.unique,
        torch.where,
        lambda x: x[x > 0],
        lambda x: x.repeat_interleave(x),
    ],
    ids=["nonzero", "unique", "where", "mask", "repeat_interleave"],
)
def test_a_dynamic_output_shape_cannot_be_captured(function):
    with pytest.raises(RuntimeError, match=r"shape of aten\..*cudagraph_mode"):
        capture_graph(lambda: function(torch.tensor([1, 0, 2])))


@torch.inference_mode()
def test_a_result_with_a_new_shape_is_not_broadcast():
    x, graph = torch.tensor([1, 2]), CpuGraphs().create_graph()
    graph.add_call(lambda: x[x > 0], x[x > 0])
    x[0] = 0
    with pytest.raises(RuntimeError, match=r"\[2\].*\[1\]"):
        graph.replay()


@torch.inference_mode()
def test_indexing_with_a_static_output_shape_is_replayed():
    x, indices = torch.tensor([10, 20, 30]), torch.tensor([2, 0, 1])
    graph, results = capture_graph(
        lambda: (x[indices], x.repeat_interleave(indices, output_size=3))
    )
    indices.copy_(torch.tensor([0, 1, 2]))
    graph.replay()
    assert [result.tolist() for result in results] == [[10, 20, 30], [20, 30, 30]]


def test_a_graph_keeps_a_replaced_storage_alive():
    weight = torch.ones(4, 8)
    storage = weakref.ref(weight.untyped_storage())
    graph, _ = capture_graph(lambda: weight + 1)
    weight.data = torch.zeros(4, 8)
    assert storage() is not None
    del graph
    assert storage() is None


def test_only_the_capturing_threads_launches_inside_the_block_are_recorded():
    x = torch.ones(2, 8)

    def launch_on_two_threads():
        with ThreadPoolExecutor(1) as executor:
            executor.submit(kernels.silu_mul, x).result()
        kernels.silu_mul(x)

    graph, _ = capture_graph(launch_on_two_threads)
    kernels.silu_mul(x)
    graph.replay()
    assert len(graph.steps) == 1

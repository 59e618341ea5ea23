"""Models that cannot be captured are served without graphs, with a warning that names the cause."""

import sys

import pytest
import torch
from torch.nn import functional

from tests.npu.fake_cann import instruments
from tests.npu.serving import (
    TOLERANCE,
    count_warnings,
    get_captured_sizes,
    needs_fake_cann,
    open_npu_engine,
)
from tests.support.engines import (
    assert_greedy_decoding,
    compute_logprob_errors,
    create_prompts,
)
from vllm_plugin.devices.npu import graphs
from vllm_plugin.devices.npu.host_sync import HostSyncDetector

# Below `max_model_len`, so that vLLM keeps the frequency update and does not compile the model.
DYNAMIC_ROPE = {
    "max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0},
}
EXPRESSIONS = [
    "x.sum().item()",
    "bool(x[0] > 0)",
    "int(indices[0])",
    "x.cpu()",
    "x[0].cpu()",
    "x.tolist()",
    "torch.ones(4).to(x.device)",
    "x.copy_(torch.ones(4))",
    "torch.tensor([1, 2], device=x.device)",
    "x.nonzero()",
    "x.nonzero(as_tuple=True)",
    "torch.where(x > 0)",
    "x[x > 0]",
    "torch.equal(x, x)",
    "functional.one_hot(indices)",
    "read_first(x)",
    # These do not synchronise.
    "x[indices]",
    "x.index_put_((indices,), x[:2].clone())",
    "x * torch.tensor(2.0)",
    "torch.ones(3).sum().item()",
    "torch.arange(3, device=x.device)",
    "functional.one_hot(indices, 4)",
    "x.repeat_interleave(2)",
    "torch.where(x > 0, x, 0)",
]


@torch.library.custom_op("splice_tests::read_first", mutates_args=())
def read_first(x: torch.Tensor) -> torch.Tensor:
    """Synchronise by reading the first element of `x`, and return a copy of `x`."""
    x.flatten()[0].item()
    return x.clone()


@torch.library.custom_op("splice_tests::wait_for_stream", mutates_args=())
def wait_for_stream(x: torch.Tensor) -> torch.Tensor:
    """Synchronise without calling an op, which only a capture detects."""
    torch.npu.current_stream().synchronize()
    return x.clone()


read_first.register_fake(torch.empty_like)
wait_for_stream.register_fake(torch.empty_like)


@pytest.fixture
def capture_outcomes(monkeypatch):
    """Return a list with an entry for each capture: True if it raised no error."""
    outcomes, end_capture = [], graphs.NpuGraphs._end_capture

    def record_outcome(*args):
        outcomes.append(sys.exception() is None)
        end_capture(*args)

    monkeypatch.setattr(graphs.NpuGraphs, "_end_capture", record_outcome)
    return outcomes


def insert_before_mlp(monkeypatch, op):
    """Make Qwen3 apply `op` to the input of each MLP."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    forward = Qwen3MLP.forward
    monkeypatch.setattr(Qwen3MLP, "forward", lambda mlp, x: forward(mlp, op(x)))


@needs_fake_cann
@pytest.mark.parametrize("expression", EXPRESSIONS)
@torch.inference_mode()
def test_the_detector_reports_exactly_the_ops_that_synchronize(expression):
    namespace = {"torch": torch, "functional": functional, "read_first": read_first}
    namespace |= {"x": torch.ones(4, device="npu"), "indices": torch.arange(2, device="npu")}
    with instruments.capture_activity() as activity, HostSyncDetector(()) as detector:
        eval(expression, namespace)
    assert (detector.first_op is not None) == bool(activity.syncs)


def test_dynamic_rope_is_detected_before_any_capture_fails(model, log, capture_outcomes):
    # Without a size for the KV cache, memory profiling captures first.
    options = {"kv_cache_memory_bytes": None}
    with open_npu_engine(model("llama", **DYNAMIC_ROPE), **options) as llm:
        assert count_warnings(log, "aten.is_nonzero") == 1
        assert all(capture_outcomes)
        assert compute_logprob_errors(llm, create_prompts(9, 4)).max() < TOLERANCE
        assert compute_logprob_errors(llm, create_prompts(200), new_tokens=1).max() < TOLERANCE
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 6, TOLERANCE)


@pytest.mark.parametrize(
    ("splitting_ops", "mode", "sizes"),
    [
        (["splice_tests::read_first"], "PIECEWISE", [4, 16, 80]),
        pytest.param(None, "NONE", [], marks=pytest.mark.slow),
    ],
    ids=["between pieces", "in a piece"],
)
def test_a_custom_op_that_synchronises_falls_back(
    model, monkeypatch, log, capture_outcomes, splitting_ops, mode, sizes
):
    insert_before_mlp(monkeypatch, read_first)
    with open_npu_engine(
        model("qwen3"), compilation_config={"splitting_ops": splitting_ops}
    ) as llm:
        assert count_warnings(log, f"cudagraph_mode {mode}", "FULL_AND_PIECEWISE") == 1
        assert all(capture_outcomes)
        assert get_captured_sizes(llm) == sizes
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 6, TOLERANCE)


@needs_fake_cann
def test_a_failed_capture_falls_back(model, monkeypatch, log, capture_outcomes):
    insert_before_mlp(monkeypatch, wait_for_stream)
    live_graph_count = instruments.count_live_graphs()
    with open_npu_engine(model("qwen3")) as llm:
        assert count_warnings(log, "cudagraph_mode NONE", " PIECEWISE", "capture") == 1
        assert not all(capture_outcomes)
        assert instruments.count_live_graphs() == live_graph_count
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 6, TOLERANCE)

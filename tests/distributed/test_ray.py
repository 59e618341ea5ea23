"""A Ray cluster of two nodes on loopback, through vLLM's Ray executor."""

import pytest

from tests.distributed.ranks import assert_fails_for_a_dead_rank
from tests.support.engines import assert_serves_correctly, open_engine
from tests.support.ray_cluster import get_node_id, open_cluster

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Yield a local Ray cluster of two nodes, with this process connected to it."""
    with open_cluster(tmp_path, monkeypatch, num_gpus=1) as nodes:
        yield nodes


@pytest.mark.parametrize("size_option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks_on_two_nodes_serve_until_a_node_is_removed(model, cluster, size_option, log):
    with open_engine(model("qwen3"), distributed_executor_backend="ray", **{size_option: 2}) as llm:
        assert len(set(llm.collective_rpc(get_node_id))) == 2
        assert_serves_correctly(llm)
        first, second = (report["ranges"] for report in llm.collective_rpc("compile_report"))
        assert [(e["end"], e["captured_sizes"], e["matches"]["gated_linear"]) for e in first] == [
            (e["end"], e["captured_sizes"], e["matches"]["gated_linear"]) for e in second
        ]
        assert first[0]["matches"]["gated_linear"] > 0

        cluster.remove_node(*cluster.worker_nodes)
        assert_fails_for_a_dead_rank(llm, log)

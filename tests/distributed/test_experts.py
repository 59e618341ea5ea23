"""Expert parallelism, and data parallelism with an MoE model, over gloo."""

import random

import pytest
import torch
from vllm.distributed import get_tp_group

from tests.distributed.forked_ranks import run_ranks
from tests.support.deepseek import save_deepseek
from tests.support.engines import (
    assert_serves_correctly,
    compute_logprob_errors,
    create_prompts,
    open_engine,
)
from tests.support.gpt_oss import ALL_EXPERTS, save_gpt_oss
from tests.support.parallelism import (
    MOE_SHAPE,
    assert_data_parallel_mtp_matches,
    assert_engines_use_paths,
    assert_server_matches,
    generate_on_one_rank,
    run_data_parallel_server,
)
from vllm_plugin.devices.cpu.graphs import CpuGraphs

# The ranks add their float32 partial sums in another order.
TOLERANCE = 1e-3
EXPERT_PARALLEL = "--enable-expert-parallel"


def test_unequal_batches_are_gathered_and_scattered(tmp_path):
    def run_rank(rank):
        group, generator = get_tp_group(), random.Random(0)
        for _ in range(30):
            sizes = [generator.randint(1, 4) for _ in range(group.world_size)]
            rows = torch.arange(sum(sizes) * 3.0).view(-1, 3)
            local_rows = rows.split(sizes)[rank]
            gathered, columns = group.all_gatherv([local_rows, local_rows[:, 1:]], 0, sizes)
            assert gathered.equal(rows) and columns.equal(rows[:, 1:])
            assert group.reduce_scatterv(rows * (rank + 1), 0, sizes).equal(6 * local_rows)

    assert run_ranks(run_rank, tmp_path, tp_size=3) == ["None"] * 3


def test_a_graph_replays_its_all_gather_and_reduce_scatter(tmp_path):
    def run_rank(rank):
        group, graphs, x = get_tp_group(), CpuGraphs(), torch.zeros(2)
        with graphs.capture(graph := graphs.create_graph(), None):
            result = group.reduce_scatterv(group.all_gatherv(x, 0, [2, 2]), 0, [2, 2])
        x += torch.arange(2) + 10 * rank
        graph.replay()
        return result.tolist()

    assert run_ranks(run_rank, tmp_path, tp_size=2) == ["[0.0, 2.0]", "[20.0, 22.0]"]


def get_expert_count(worker):
    """Return the number of experts whose weights `worker` has, in its model's first layer."""
    return next(len(x) for name, x in worker.get_model().named_parameters() if "w2_weight" in name)


def test_two_expert_parallel_ranks_match_transformers(model):
    model_directory = model("qwen3_moe", **MOE_SHAPE)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with open_engine(model_directory, **options) as llm:
        assert llm.collective_rpc(get_expert_count) == [3, 2]
        assert_serves_correctly(llm)
        assert all(report["steps"]["whole"] for report in llm.collective_rpc("compile_report"))


@pytest.mark.slow
def test_engines_divide_mxfp4_experts_with_biases_among_ranks(tmp_path):
    quantized, reference = save_gpt_oss(tmp_path, num_hidden_layers=2, **ALL_EXPERTS)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "dtype": "bfloat16"}
    with open_engine(quantized, **options) as llm:
        assert compute_logprob_errors(llm, create_prompts(70, 3), 3, reference).max() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[EXPERT_PARALLEL], []], ids=["expert parallel", "sharded"])
def test_two_data_parallel_engines_match_one_rank(model, tmp_path, flags):
    model_directory = model("qwen3_moe", **MOE_SHAPE)
    expected = generate_on_one_rank(model_directory)
    with run_data_parallel_server(model_directory, *flags, log=tmp_path / "log") as server:
        assert_server_matches(server, expected, TOLERANCE)
        assert_engines_use_paths(server, "full", "piecewise", "none")


@pytest.mark.slow
def test_data_tensor_and_expert_parallelism_match_one_rank(tmp_path):
    # With all three, this model shards its tokens among the tensor-parallel ranks.
    model_directory = save_deepseek(tmp_path / "model", num_hidden_layers=3)
    expected = generate_on_one_rank(model_directory)
    flags = EXPERT_PARALLEL, "--tensor-parallel-size=2"
    with run_data_parallel_server(model_directory, *flags, log=tmp_path / "log") as server:
        assert_server_matches(server, expected, TOLERANCE)
        assert_engines_use_paths(server, "full", "piecewise", "none")


@pytest.mark.slow
def test_data_parallel_engines_draft_together(tmp_path):
    assert_data_parallel_mtp_matches(tmp_path, "glm4_moe", TOLERANCE)

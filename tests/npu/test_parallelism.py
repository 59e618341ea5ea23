"""Expert, data, pipeline and sequence parallelism over HCCL, against one rank."""

import json

import pytest

from tests.npu.serving import (
    MODES,
    TOLERANCE,
    get_captured_sizes,
    needs_fake_cann,
    needs_two_npus,
    open_npu_engine,
)
from tests.support.deepseek import save_deepseek
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    get_common_ranges,
    get_report,
)
from tests.support.parallelism import (
    MOE_SHAPE,
    assert_data_parallel_mtp_matches,
    assert_engine_matches,
    assert_engines_use_paths,
    assert_server_matches,
    generate_on_one_rank,
    run_data_parallel_server,
)
from tests.support.ray_cluster import get_node_id, open_cluster
from tests.support.servers import fetch_compile_report

pytestmark = [needs_two_npus, pytest.mark.slow]
SEQUENCE_PARALLEL = {"splice": {"sequence_parallel": True}}
SEQUENCE_PARALLEL_RULES = "sequence_parallel", "linear_reduce_scatter", "linear_all_reduce"
# Each of two ranks has the 256 inputs that the fused operator needs, in both row-parallel layers.
WIDE_SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 640}
# An idle engine would pad its dummy batch to 160 tokens, which exceeds the null block.
SERVER_GRAPHS = MODES["both"] | {"prefill_cudagraph_capture_token_sizes": [16, 160]}
SERVER_FLAGS = "--dtype=float16", f"--compilation-config={json.dumps(SERVER_GRAPHS)}"


def get_sequence_parallel_matches(ranges):
    """Return the match counts of `SEQUENCE_PARALLEL_RULES` in each of the report's `ranges`."""
    return [[entry["matches"][rule] for rule in SEQUENCE_PARALLEL_RULES] for entry in ranges]


def test_two_expert_parallel_ranks_match_one_rank(model):
    model_directory = model("qwen3_moe", **MOE_SHAPE)
    expected = generate_on_one_rank(model_directory, dtype="float16")
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with open_npu_engine(model_directory, **options) as llm:
        assert_engine_matches(llm, expected, TOLERANCE)
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 6, TOLERANCE)
        assert all(report["steps"]["whole"] for report in llm.collective_rpc("compile_report"))
        assert get_captured_sizes(llm) == [2, 4, 8, 16, 80]


def test_two_pipeline_stages_match_one_rank(model):
    # The first stage has no layer of one KV cache group, and the second none of the other.
    layer_types = ["sliding_attention", "full_attention"]
    shape = {"num_hidden_layers": 2, "sliding_window": 16, "layer_types": layer_types}
    model_directory = model("qwen3", use_sliding_window=True, **shape)
    expected = generate_on_one_rank(model_directory, dtype="float16")
    with open_npu_engine(model_directory, pipeline_parallel_size=2) as llm:
        assert_engine_matches(llm, expected, TOLERANCE)
        for report in llm.collective_rpc("compile_report"):
            assert report["ranges"][0]["captured_sizes"] == [2, 4, 8, 16, 80]
            assert report["built_after_ready"] == {}


@needs_fake_cann
def test_stages_on_two_ray_nodes_match_one_rank(model, tmp_path, monkeypatch):
    model_directory = model("qwen3", num_hidden_layers=2)
    expected = generate_on_one_rank(model_directory, dtype="float16")
    options = {"distributed_executor_backend": "ray", "pipeline_parallel_size": 2}
    with (
        open_cluster(tmp_path, monkeypatch, resources={"NPU": 1}),
        open_npu_engine(model_directory, **options) as llm,
    ):
        assert len(set(llm.collective_rpc(get_node_id))) == 2
        assert_engine_matches(llm, expected, TOLERANCE)
        assert get_captured_sizes(llm) == [2, 4, 8, 16, 80]


@pytest.mark.parametrize(
    ("family", "flags", "decode_path"),
    [("qwen3", [], "whole"), ("qwen3_moe", ["--enable-expert-parallel"], "full")],
    ids=["dense", "expert parallel"],
)
def test_two_data_parallel_engines_match_one_rank(model, tmp_path, family, flags, decode_path):
    model_directory = model(family, **MOE_SHAPE if flags else {"num_hidden_layers": 2})
    expected = generate_on_one_rank(model_directory, dtype="float16")
    flags = *SERVER_FLAGS, *flags
    with run_data_parallel_server(model_directory, *flags, log=tmp_path / "log") as server:
        assert_server_matches(server, expected, TOLERANCE)
        assert_engines_use_paths(server, decode_path, "piecewise")


def test_data_parallel_engines_draft_together(tmp_path):
    options = {"dtype": "float16"}
    assert_data_parallel_mtp_matches(tmp_path, "deepseek_v3", TOLERANCE, *SERVER_FLAGS, **options)


@needs_fake_cann
def test_data_tensor_and_expert_parallelism_fuse_the_reduce_scatter(tmp_path, monkeypatch):
    # In float16, DeepSeek scales the matmul's result before it is scattered. In bfloat16, rounding
    # would select other experts, so every token has all of them.
    shape = {"num_hidden_layers": 3, "v_head_dim": 128, "n_group": 1, "topk_group": 1}
    shape |= {"n_routed_experts": 4, "num_experts_per_tok": 4}
    model_directory = save_deepseek(tmp_path / "model", **shape)
    expected = generate_on_one_rank(model_directory, dtype="bfloat16")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3")
    flags = (
        *SERVER_FLAGS,
        "--dtype=bfloat16",
        "--enable-expert-parallel",
        "--tensor-parallel-size=2",
    )
    flags += (f"--additional-config={json.dumps(SEQUENCE_PARALLEL)}",)
    with run_data_parallel_server(model_directory, *flags, log=tmp_path / "log") as server:
        assert_server_matches(server, expected, 8 * TOLERANCE)
        assert_engines_use_paths(server, "full", "piecewise")
        ranges = fetch_compile_report(server.url)["ranges"]
    assert [entry["matches"]["linear_reduce_scatter"] for entry in ranges] == [0, 3]
    assert [entry["matches"]["add_rms_norm"] for entry in ranges] == [6, 6]


@needs_fake_cann
@pytest.mark.parametrize(("family", "num_fused"), [("qwen3", 4), ("llama", 2)])
def test_sequence_parallelism_matches_one_rank(model, tmp_path, family, num_fused):
    # Llama runs on the Transformers backend. Only its MLP's matmul, without a bias, is fused.
    model_directory = model(family, attention_bias=family == "llama", **WIDE_SHAPE)
    expected = generate_on_one_rank(model_directory, dtype="float16")
    options = {"tensor_parallel_size": 2, "additional_config": SEQUENCE_PARALLEL}
    options["compilation_config"] = {"cache_dir": str(tmp_path)}
    for trace_count in (1, 0) if family == "qwen3" else (1,):  # The second start is warm.
        with open_npu_engine(model_directory, **options) as llm:
            assert_engine_matches(llm, expected, TOLERANCE)
            assert get_report(llm)["traces"] == trace_count
            ranges = get_common_ranges(llm)
        assert [entry["end"] for entry in ranges] == [80, 256]
        assert get_sequence_parallel_matches(ranges) == [[0, 0, 0], [4, num_fused, 0]]
        assert [entry["matches"]["add_rms_norm"] for entry in ranges] == [4, 4]

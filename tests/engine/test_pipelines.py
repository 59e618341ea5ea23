"""Each setting that changes how a model is run, through a real engine."""

import re
from pathlib import Path

import pytest
import torch
from vllm.compilation.decorators import IGNORE_COMPILE_KEY
from vllm.model_executor.models.qwen3 import Qwen3Model

from tests.support.engines import (
    assert_greedy_decoding,
    assert_matches_transformers,
    assert_serves_correctly,
    create_prompts,
    get_report,
    open_engine,
)
from tests.support.models import LAYERS
from tests.support.traffic import count_steps

user_pass_calls = []


def record_graph(graph):
    """Append `graph` to `user_pass_calls`, as a custom Inductor pass."""
    user_pass_calls.append(graph)


def get_summaries(log):
    """Return the start-up summary of each engine in the `log` fixture."""
    return [line for line in log.messages if line.startswith("vllm-splice: ")]


@pytest.mark.parametrize(
    ("options", "pipeline", "captures"),
    [
        ({"optimization_level": 0}, "vllm", False),
        ({"optimization_level": 1}, "splice", True),
        ({"optimization_level": 3}, "splice", True),
        ({"compilation_config": {"splitting_ops": []}}, "splice", True),
        ({"compilation_config": {"mode": 2, "backend": "eager"}}, "vllm", False),
        ({"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}, "vllm", False),
    ],
    ids=str,
)
def test_optimization_level_and_mode_select_the_pipeline(model, options, pipeline, captures):
    with open_engine(model("qwen3"), **options) as llm:
        assert_serves_correctly(llm)
        report = get_report(llm)
    assert report["pipeline"] == pipeline
    assert any(entry["captured_sizes"] for entry in report["ranges"]) == captures


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "qwen3"])
def test_the_inductor_backend_falls_back_to_the_vllm_pipeline(model, family):
    with open_engine(model(family), compilation_config={"backend": "inductor"}) as llm:
        assert_matches_transformers(llm, create_prompts(70, 3))
        report = get_report(llm)
    assert (report["pipeline"], report["ranges"]) == ("vllm", [])
    assert report["compiles"] > 0
    assert "'inductor'" in report["handed_over"]


def test_a_custom_inductor_pass_runs(model):
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    # A new `uuid` in each test session, since a cache hit would skip the pass.
    custom_pass = CallableInductorPass(record_graph, uuid=model("qwen3"))
    settings = {"inductor_compile_config": {"post_grad_custom_post_pass": custom_pass}}
    with open_engine(model("qwen3"), compilation_config=settings) as llm:
        assert_matches_transformers(llm, create_prompts(9))
        assert "inductor_compile_config" in get_report(llm)["handed_over"]
    assert user_pass_calls


@pytest.mark.parametrize(
    ("norm", "rotary"),
    [
        ("+", "+"),
        ("-", "-"),
        pytest.param("+", "-", marks=pytest.mark.slow),
        pytest.param("-", "+", marks=pytest.mark.slow),
    ],
)
def test_custom_ops_do_not_change_the_match_counts(model, norm, rotary):
    settings = {"custom_ops": [f"{norm}rms_norm", f"{rotary}rotary_embedding"]}
    with open_engine(
        model("qwen3"), compilation_config=settings | {"cudagraph_mode": "NONE"}
    ) as llm:
        assert_matches_transformers(llm, create_prompts(40))
        ranges = get_report(llm)["ranges"]
    assert {entry["matches"]["qk_norm_rope_kv_write"] for entry in ranges} == {LAYERS}
    assert ranges[0]["matches"]["norm_linear"] == LAYERS
    assert ranges[-1]["matches"]["add_rms_norm"] == 2 * LAYERS


def test_a_pass_flag_set_to_true_keeps_its_rule(model):
    flags = {"fuse_rope_kvcache": True, "enable_qk_norm_rope_fusion": True}
    with open_engine(model("qwen3"), compilation_config={"pass_config": flags}) as llm:
        assert_matches_transformers(llm, create_prompts(9))
        ranges = get_report(llm)["ranges"]
    assert {entry["matches"]["qk_norm_rope_kv_write"] for entry in ranges} == {LAYERS}


def test_a_float32_checkpoint_is_downcast_with_one_log_line(model, log):
    with open_engine(model("gpt2"), dtype="auto", enforce_eager=True) as llm:
        assert llm.model_config.dtype == torch.bfloat16
    (line,) = [line for line in log.messages if "torch.float32" in line]
    assert "torch.bfloat16" in line and "--dtype float32" in line


def test_debug_dump_path_and_cache_dir_are_honoured(model, tmp_path):
    settings = {"debug_dump_path": tmp_path / "dump", "cache_dir": str(tmp_path / "cache")}
    with open_engine(model("qwen3"), compilation_config=settings) as llm:
        assert_matches_transformers(llm, create_prompts(9))
        ranges = get_report(llm)["ranges"]
    dumps = list(tmp_path.glob("dump/*/splice_range_*/fused_graph.py"))
    assert len(dumps) == len(ranges)
    assert all("splice.rope_kv_write" in dump.read_text() for dump in dumps)
    assert all(tmp_path / "cache" in Path(p).parents for entry in ranges for p in entry["code"])


def test_an_uncompiled_model_is_served_without_ranges(model, monkeypatch, log):
    monkeypatch.setattr(Qwen3Model, IGNORE_COMPILE_KEY, True)
    with open_engine(model("qwen3")) as llm:
        assert_matches_transformers(llm, create_prompts(9, 2))
        with count_steps(llm) as counts:
            assert_greedy_decoding(llm, create_prompts(14, 1, 5), 6)
        report = get_report(llm)
    assert (report["traces"], report["ranges"], counts["whole"]) == (0, [], 5)
    (summary,) = get_summaries(log)
    assert "does not compile" in summary


def test_each_start_logs_a_summary(model, tmp_path, log):
    miss_reasons = []
    for _ in range(2):
        with open_engine(model("qwen3"), compilation_config={"cache_dir": str(tmp_path)}) as llm:
            miss_reasons += get_report(llm)["cache"]["misses"]
    cold, warm = get_summaries(log)
    assert miss_reasons
    assert all(reason in cold and reason not in warm for reason in miss_reasons)
    # The count of built pieces, and the launches per layer before and after fusion.
    assert re.search(r"built: 0\b.*Qwen3Model\D+13\D+6\D+1\b", warm)


def test_late_builds_are_counted(model):
    with open_engine(model("qwen3")) as llm:
        assert get_report(llm)["compiles_after_ready"] == 0
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        assert get_report(llm)["built_after_ready"] == {"torch.compile": 1}

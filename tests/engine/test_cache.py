"""Cold and warm starts of real engines. Every start is checked against Transformers."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from transformers import PreTrainedConfig, PreTrainedModel
from vllm import SamplingParams

from tests.support import REPOSITORY_ROOT
from tests.support.cache_corruption import CORRUPTIONS, get_warnings, make_read_only, take_snapshot
from tests.support.engines import (
    assert_matches_transformers,
    assert_serves_correctly,
    create_prompts,
    generate_logprobs,
    get_build_counts,
    get_cache_invariants,
    get_report,
    open_engine,
)
from tests.support.models import LAYERS, SHAPE


def open_cached_engine(directory, cache, compilation_config=(), **options):
    """Return the context of an engine whose compile cache is in the directory `cache`."""
    settings = {"cache_dir": str(cache), **dict(compilation_config)}
    return open_engine(directory, compilation_config=settings, **options)


def start_and_get_report(directory, cache, **options):
    """Start an engine, compare it with Transformers, and return its compile report."""
    with open_cached_engine(directory, cache, **options) as llm:
        assert_matches_transformers(llm, create_prompts(40, 3))
        return get_report(llm)


@pytest.fixture(scope="module")
def populated_cache(model, tmp_path_factory):
    """Return the cache directory and the compile report of a cold start of Qwen3."""
    directory = tmp_path_factory.mktemp("populated_cache")
    return directory, start_and_get_report(model("qwen3"), directory)


@pytest.fixture
def cache(populated_cache, tmp_path):
    """Return a copy of `populated_cache` in another directory."""
    return Path(shutil.copytree(populated_cache[0], tmp_path / "copy"))


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", pytest.param("qwen2", marks=pytest.mark.slow)]
)
def test_a_warm_start_builds_nothing_and_keeps_its_dynamic_dimensions(model, tmp_path, family):
    # The trace and the first call of the warm start then have `num_tokens == hidden_size`.
    options = {"max_num_batched_tokens": SHAPE["hidden_size"]}
    cold = start_and_get_report(model(family), tmp_path, **options)
    # Another model class, created between the two starts, must not cause a miss.
    type(f"After{family}", (PreTrainedModel,), {})(PreTrainedConfig()).post_init()
    with open_cached_engine(model(family), tmp_path, **options) as llm:
        for batch_size in (1, 16, 17):
            params = SamplingParams(top_p=0.9, presence_penalty=1, logprobs=3, max_tokens=3)
            llm.generate(
                [{"prompt_token_ids": p} for p in create_prompts(*[6] * batch_size)], params
            )
        for size in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"):
            assert_matches_transformers(llm, create_prompts(SHAPE[size]))
        assert_serves_correctly(llm)
        warm = get_report(llm)
    assert cold["traces"] == 1 < cold["compiles"]
    assert get_build_counts(warm) == (0, 0)
    assert (warm["dynamic_inputs"], warm["ranges"]) == (cold["dynamic_inputs"], cold["ranges"])
    assert cold["seconds"].keys() - warm["seconds"].keys() >= {"trace", "fuse", "generate"}
    assert warm["cache"] == cold["cache"] | {"misses": []}


MOE_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 256}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        # vLLM generates the `forward` of their MoE blocks.
        ("olmoe", MOE_CONFIG),
        pytest.param(
            "qwen2_moe", MOE_CONFIG | {"moe_intermediate_size": 96}, marks=pytest.mark.slow
        ),
        pytest.param(
            "qwen3_moe", MOE_CONFIG | {"moe_intermediate_size": 96}, marks=pytest.mark.slow
        ),
        pytest.param("gemma3_text", {}, marks=pytest.mark.slow),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
    ],
)
def test_a_warm_start_hits_for_other_architectures(model, tmp_path, family, overrides):
    cold, warm = (start_and_get_report(model(family, **overrides), tmp_path) for _ in range(2))
    assert (cold["traces"], warm["cache"]["misses"], get_build_counts(warm)) == (1, [], (0, 0))


def test_the_index_lists_readable_code_and_no_file_contains_a_local_path(populated_cache, model):
    directory, report = populated_cache
    (index,) = report["cache"]["indexes"]
    for entry in report["ranges"]:
        index_entry = json.loads(Path(index).read_text())["ranges"][
            f"{entry['start']}-{entry['end']}"
        ]
        assert len(index_entry["pieces"]) == LAYERS + 1
        files = dict.fromkeys([*index_entry["pieces"].values(), index_entry["model"]])
        assert [str(directory / "splice" / name) for name in files] == entry["code"]
        assert "splice.rope_kv_write" in Path(entry["code"][0]).read_text()
    local_paths = (
        directory.parent,
        model("qwen3"),
        Path(torch.__file__).parents[1],
        REPOSITORY_ROOT,
    )
    # Triton's binaries contain the paths of their sources.
    stored = [path for path in directory.glob("splice/*/**/*.*") if "triton" not in path.parts]
    assert {"code", "traces"} < {path.parent.name for path in stored}
    for path in stored:
        assert not any(str(local_path) in path.read_text() for local_path in local_paths), path


def test_a_copied_read_only_cache_hits_when_settings_outside_the_key_differ(
    populated_cache, cache, model, log, monkeypatch
):
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "601")
    monkeypatch.setenv("VLLM_PORT", "29173")
    unkeyed_options = {"served_model_name": "x", "kv_cache_memory_bytes": 9 << 20, "seed": 5}
    before = take_snapshot(cache)
    with make_read_only(cache):
        report = start_and_get_report(
            model("qwen3"), cache, gpu_memory_utilization=0.07, **unkeyed_options
        )
    assert (get_build_counts(report), get_warnings(log)) == ((0, 0), [])
    assert get_cache_invariants(report) == get_cache_invariants(populated_cache[1])
    assert take_snapshot(cache) == before


def test_a_miss_on_a_read_only_cache_warns_and_serves(cache, model, log):
    with make_read_only(cache):
        report = start_and_get_report(model("llama"), cache)
    (warning,) = get_warnings(log)
    assert str(cache / "splice") in warning and os.strerror(errno.EACCES) in warning
    assert all(Path(path).exists() for entry in report["ranges"] for path in entry["code"])


def test_a_world_writable_cache_is_not_loaded(populated_cache, cache, model, log):
    (cache / "splice").chmod(0o777)
    report = start_and_get_report(model("qwen3"), cache)
    assert get_build_counts(report) == get_build_counts(populated_cache[1])
    (warning,) = get_warnings(log)
    assert str(cache / "splice") in warning and "any user" in warning


def test_a_fine_tune_at_another_path_is_a_hit(cache, model):
    assert get_build_counts(start_and_get_report(model("qwen3", seed=1), cache)) == (0, 0)


def test_a_changed_max_model_len_is_the_miss_reason_and_compiles_nothing(cache, model, log):
    report = start_and_get_report(model("qwen3"), cache, max_model_len=300)
    assert get_build_counts(report) == (1, 0)
    (reason,) = report["cache"]["misses"]
    assert re.fullmatch(r"model\.max_model_len\W+384\D+300[^,]*", reason)
    assert reason in log.text
    assert "generate" not in report["seconds"]


def test_only_an_added_size_is_built(cache, model, log, tmp_path):
    added = {"compilation_config": {"compile_sizes": [40]}}
    report = start_and_get_report(model("qwen3"), cache, **added)
    (entry,) = [entry for entry in report["ranges"] if entry["start"] == entry["end"] == 40]
    assert get_build_counts(report) == (0, len(entry["code"]) - 1)
    assert log.text.count("Built range") == log.text.count("Built range 40 ") == 1
    # The new range was built from the stored graph, and must equal one from a new trace.
    fresh = start_and_get_report(model("qwen3"), tmp_path / "empty", **added)
    assert get_cache_invariants(report) == get_cache_invariants(fresh)


REBUILD_COUNTS = {
    "traces/*": (1, 0),
    "models/*/graph.json": (1, 0),
    "code/call_*": (1, 0),
    "models/*/index-*": (0, 0),
    "code/model_*": (0, 0),
    "code/piece_*": (0, 1),
}


@pytest.mark.parametrize(
    ("pattern", "corruption"),
    [
        pytest.param(
            pattern, corruption, marks=() if (row, column) in ((0, 1), (5, 2)) else pytest.mark.slow
        )
        for row, pattern in enumerate(REBUILD_COUNTS)
        for column, corruption in enumerate(CORRUPTIONS)
    ],
)
def test_a_corrupt_file_causes_one_warning_and_one_rebuild(cache, model, log, pattern, corruption):
    path = min(cache.glob(f"splice/{pattern}"))
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert get_build_counts(start_and_get_report(model("qwen3"), cache)) == REBUILD_COUNTS[pattern]
    before = take_snapshot(cache)
    assert get_build_counts(start_and_get_report(model("qwen3"), cache)) == (0, 0)
    assert take_snapshot(cache) == before
    (warning,) = get_warnings(log)
    assert str(path) in warning


@pytest.mark.slow
def test_pieces_with_unfused_ops_are_compiled_by_inductor_once(model, tmp_path, log):
    rules = ["gated_linear", "silu_mul"]
    options = {
        "additional_config": {"splice": {"disabled_rules": rules}},
        "compilation_config": {"compile_sizes": [4]},
    }

    def serve_and_get_report():
        with open_cached_engine(model("llama"), tmp_path, **options) as llm:
            assert_serves_correctly(llm)
            return get_report(llm)

    cold, warm = serve_and_get_report(), serve_and_get_report()
    assert cold["seconds"]["inductor"] > 0
    assert (get_build_counts(warm), warm["ranges"]) == ((0, 0), cold["ranges"])
    for entry in cold["ranges"]:
        assert entry["matches"]["rope_kv_write"] == LAYERS
        assert all("disabled" in entry["declined"][rule] for rule in rules)
    archive = min(tmp_path.glob("splice/code/*.inductor"))
    archive.write_bytes(archive.read_bytes()[:4096])
    assert get_build_counts(serve_and_get_report()) == (0, 1)
    assert len(get_warnings(log)) == 1


SETTING_CHANGES = [
    {"hf_overrides": {"rms_norm_eps": 0.1}},
    {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}},
    {"hf_overrides": {"is_causal": True, "initializer_range": 1.0}},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"model_impl": "transformers"},
    {"max_model_len": 64},
    {"max_num_seqs": 2},
    {"max_num_batched_tokens": 30},
    {"block_size": 32},
    {"enable_prefix_caching": False},
    {"optimization_level": 1},
    {"additional_config": {"splice": {"disabled_rules": ["linear_add"]}}},
    {"compilation_config": {"compile_sizes": [2]}},
    {"compilation_config": {"compile_ranges_endpoints": [8]}},
    {"compilation_config": {"custom_ops": ["+rms_norm"]}},
    {"compilation_config": {"splitting_ops": []}},
    {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
    {"compilation_config": {"cudagraph_capture_sizes": [3]}},
]


@pytest.mark.parametrize(
    "example_count", [3, pytest.param(len(SETTING_CHANGES), marks=pytest.mark.slow)]
)
def test_a_changed_setting_gives_the_same_result_as_an_empty_cache(
    cache, model, tmp_path_factory, example_count
):
    def run_engine(directory, change):
        with open_cached_engine(model("qwen3"), directory, **json.loads(json.dumps(change))) as llm:
            results = generate_logprobs(llm, create_prompts(40, 3))
            return get_cache_invariants(get_report(llm)), [r[1].tolist() for r in results]

    # The cache keeps every earlier example's entries, any of which could be a false hit.
    @settings(
        max_examples=example_count, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(st.sampled_from(SETTING_CHANGES))
    def check_change(change):
        assert run_engine(cache, change) == run_engine(tmp_path_factory.mktemp("empty"), change)

    check_change()

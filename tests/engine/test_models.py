"""Complete models in a vLLM engine match Transformers, and every layer is fused."""

import json
from pathlib import Path

import pytest
import torch
from vllm import SamplingParams

from tests.support.architectures import SHAPES
from tests.support.engines import (
    assert_matches_transformers,
    assert_serves_correctly,
    compute_logprob_errors,
    create_prompts,
    get_report,
    open_engine,
)
from tests.support.models import LAYERS
from vllm_plugin.devices.cpu.kernels import get_matmul_token_limit
from vllm_plugin.report import NO_MATCH_REASON

ROTARY_RULES = {"llama": "rope_kv_write", "qwen3": "qk_norm_rope_kv_write"}


def assert_every_layer_matched(report, rotary_rule, dtype="float32"):
    """Assert the match counts of the smallest and the largest compile range in `report`."""
    small, large = report["ranges"][0]["matches"], report["ranges"][-1]["matches"]
    assert (small["norm_linear"], small["gated_linear"]) == (LAYERS, LAYERS)
    assert small["linear_add"] == 2 * LAYERS
    if report["device"] == "cpu" and get_matmul_token_limit(getattr(torch, dtype)) is None:
        assert len(report["ranges"]) == 1
    else:
        assert (large["add_rms_norm"], large["silu_mul"]) == (2 * LAYERS, LAYERS)
        assert large["norm_linear"] == large["gated_linear"] == large["linear_add"] == 0
    for entry in report["ranges"]:
        assert entry["matches"][rotary_rule] == LAYERS
    assert "inductor" not in report["seconds"]


@pytest.fixture(scope="class", params=list(ROTARY_RULES))
def family(request):
    """Return a family that vLLM runs through Transformers (llama), or natively (qwen3)."""
    return request.param


class TestFloat32:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model, family, tmp_path_factory):
        """Yield an engine with several compile ranges and compile sizes, from an empty cache."""
        settings = {"compile_ranges_endpoints": [8, 64], "compile_sizes": [8, 4, 192]}
        settings["cache_dir"] = str(tmp_path_factory.mktemp("empty"))
        with open_engine(model(family), compilation_config=settings) as llm:
            yield llm

    def test_prefills_at_each_range_boundary_match_transformers(self, llm):
        # 192 is also the hidden size, and 4 the number of heads.
        for size in {e[key] for e in get_report(llm)["ranges"] for key in ("start", "end")}:
            assert_matches_transformers(llm, create_prompts(size))

    @pytest.mark.parametrize("batch_size", [1, 2, 7, 8, 9, 16, 17])
    def test_decode_batches_match_transformers(self, llm, batch_size):
        assert_matches_transformers(llm, create_prompts(*range(3, 3 + batch_size)), new_tokens=5)

    def test_chunked_prefills_mixed_with_decodes_match_transformers(self, llm):
        assert_matches_transformers(llm, create_prompts(5, 300, 2, 370))

    def test_prefix_cache_hits_match_transformers(self, llm):
        shared, first, second = create_prompts(100, 7, 1, seed=1)
        assert_matches_transformers(llm, [shared + first])
        assert_matches_transformers(llm, [shared + second])
        (output,) = llm.generate({"prompt_token_ids": shared}, SamplingParams(max_tokens=1))
        assert output.num_cached_tokens >= 64

    def test_the_report_has_one_trace_shared_pieces_and_no_late_builds(self, llm, family):
        for batch_size in (1, 16, 17):
            params = SamplingParams(top_p=0.9, presence_penalty=1, logprobs=3, max_tokens=3)
            llm.generate(
                [{"prompt_token_ids": p} for p in create_prompts(*[6] * batch_size)], params
            )
        report = json.loads(json.dumps(get_report(llm)))
        assert report["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
        assert report["built_after_ready"] == {}
        assert (report["traces"], report["compiles_after_ready"]) == (1, 0)
        assert list(report["dynamic_inputs"].values()) == [[1 if family == "llama" else 0]] * 2
        assert {"trace", "fuse", "self_check", "capture"} <= report["seconds"].keys()
        ranges = report["ranges"]
        assert all(entry["warmed"] for entry in ranges)
        assert 1 in ranges[0]["captured_sizes"]
        # The first piece, the last, one for the layers between, and the stitching graph.
        # Through Transformers the second differs too: its residual has a batch dimension.
        assert {len(entry["code"]) for entry in ranges} == {5 if family == "llama" else 4}
        assert report["compiles"] == len({path for e in ranges for path in e["code"][:-1]})
        assert_every_layer_matched(report, ROTARY_RULES[family])
        for entry in ranges:
            code = "".join(Path(path).read_text() for path in entry["code"])
            assert "splice.rope_kv_write" in code
            assert "unified_kv_cache_update" not in code


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_fusion_keeps_the_half_precision_error_near_that_of_eager_mode(model, family, dtype):
    batches = [create_prompts(n) for n in (1, 2, 16, 17, 32, 33, 300)] + [create_prompts(*[9] * 12)]
    mean_errors = []
    # The baseline is eager mode: with all rules disabled, Inductor would still fuse ops.
    for options in ({}, {"enforce_eager": True}):
        with open_engine(model(family), dtype=dtype, **options) as llm:
            mean_errors.append(
                torch.cat([compute_logprob_errors(llm, batch, 6) for batch in batches]).mean()
            )
            if not options:
                assert_every_layer_matched(get_report(llm), ROTARY_RULES[family], dtype)
    fused, unfused = mean_errors
    print(f"{family} {dtype}: mean error {fused:.5f} fused, {unfused:.5f} unfused")
    assert fused <= 1.5 * unfused
    assert unfused < 0.05


def test_the_transformers_backend_is_fused_for_a_native_architecture(model):
    with open_engine(model("qwen3"), model_impl="transformers") as llm:
        assert_serves_correctly(llm)
        assert_every_layer_matched(get_report(llm), "qk_norm_rope_kv_write")


@pytest.mark.slow
def test_the_transformers_backend_is_fused_for_partial_interleaved_rope(model):
    with open_engine(model("glm")) as llm:
        assert_serves_correctly(llm)
        assert_every_layer_matched(get_report(llm), "rope_kv_write")


@pytest.mark.slow
def test_a_model_that_no_rule_matches_gets_reasons_and_no_extra_range(model):
    # Each rule that would match Cohere is disabled.
    rules = ["linear_add", "gated_linear", "linear", "silu_mul", "rope_kv_write"]
    rules += ["add_norm", "norm", "norm_linear"]
    settings = {"splice": {"disabled_rules": rules}}
    with open_engine(model("cohere", **SHAPES["cohere"]), additional_config=settings) as llm:
        assert_serves_correctly(llm)
        (entry,) = get_report(llm)["ranges"]
    assert (entry["start"], entry["end"]) == (1, 256)
    assert not any(entry["matches"].values())
    assert entry["declined"].keys() == entry["matches"].keys()
    for rule in ("add_rms_norm", "gelu_linear"):
        assert entry["declined"][rule] == NO_MATCH_REASON

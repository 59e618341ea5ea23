"""Range dispatch, warmup and the self-check, in a real engine."""

import dataclasses

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from tests.support.engines import (
    assert_matches_transformers,
    assert_serves_correctly,
    create_prompts,
    get_disabled_ops,
    get_executables,
    get_report,
    open_engine,
)
from tests.support.models import LAYERS
from vllm_plugin.compiler.compiled_model import CompiledModel
from vllm_plugin.ops import fused

SIZE_LIMITED_RULES = ["norm_linear", "gated_linear", "linear_add", "linear"]


def get_range_bounds(llm):
    """Return the start and end of each compile range."""
    return [(entry["start"], entry["end"]) for entry in get_report(llm)["ranges"]]


def create_options(**compilation):
    """Return engine options under which no kernel adds a range endpoint."""
    return {
        "compilation_config": {"cudagraph_mode": "NONE", **compilation},
        "additional_config": {"splice": {"disabled_rules": SIZE_LIMITED_RULES}},
    }


def test_each_batch_runs_in_its_range(model, log):
    options = create_options(compile_ranges_endpoints=[8, 64, 999])
    with open_engine(model("llama"), **options) as llm:
        assert get_range_bounds(llm) == [(1, 8), (9, 64), (65, 256)]
        used_endpoints = []
        for (_, end), executable in get_executables(llm).items():
            executable.direct = lambda *x, n=end, run=executable.direct: (
                used_endpoints.append(n) or run(*x)
            )
        for size in (1, 2, 8, 9, 64, 65, 256):
            assert_matches_transformers(llm, create_prompts(size), new_tokens=1)
        assert used_endpoints == [8, 8, 8, 64, 64, 256, 256]
    assert any("[999]" in line and "max_num_batched_tokens=256" in line for line in log.messages)
    assert any("LlamaModel" in line and "1-8, 9-64, 65-256" in line for line in log.messages)


def test_a_range_whose_end_is_a_compile_size_is_warmed(model, monkeypatch):
    options = create_options(compile_ranges_endpoints=[8, 40], compile_sizes=[8, 40])
    # vLLM's sampler warmup sends a few small batches, which would warm the range as well.
    options |= {"kernel_config": {"enable_jit_warmup": False}, "max_num_seqs": 40}

    def list_cold_ranges():
        with open_engine(model("qwen3"), **options) as llm:
            return [(e["start"], e["end"]) for e in get_report(llm)["ranges"] if not e["warmed"]]

    assert list_cold_ranges() == []
    monkeypatch.setattr(CompiledModel, "get_cold_token_counts", lambda model: [])
    assert (9, 40) in list_cold_ranges()


def test_unreachable_ranges_are_not_built(model):
    options = create_options(compile_ranges_endpoints=[32, 128])
    with open_engine(model("qwen3"), max_num_seqs=2, max_model_len=48, **options) as llm:
        assert get_range_bounds(llm) == [(1, 32), (33, 96)]
        assert all(entry["warmed"] for entry in get_report(llm)["ranges"])
        assert_matches_transformers(llm, create_prompts(45, 45))


def test_a_failed_self_check_disables_a_kernel_for_that_start_only(model, monkeypatch, log):
    worker_class = resolve_obj_by_qualname(current_platform.splice_worker)
    create_kernel_set = worker_class.create_kernel_set

    def raise_error(*args):
        raise RuntimeError("no such instruction")

    def create_broken_kernel_set(worker):
        kernel_set = create_kernel_set(worker)
        kernels = dict(kernel_set.kernels)
        gated, norm = kernels[fused.GATED_LINEAR], kernels[fused.NORM_LINEAR]
        kernels[fused.GATED_LINEAR] = dataclasses.replace(
            gated, run=lambda *x: gated.run(*x) * 1.01
        )
        kernels[fused.LINEAR_ADD] = dataclasses.replace(norm, run=raise_error)
        return dataclasses.replace(kernel_set, kernels=kernels)

    monkeypatch.setattr(worker_class, "create_kernel_set", create_broken_kernel_set)
    with open_engine(model("qwen3"), compilation_config={"compile_sizes": [4]}) as llm:
        assert_serves_correctly(llm)
        small = get_report(llm)["ranges"][0]
    assert small["matches"]["gated_linear"] == small["matches"]["linear_add"] == 0
    assert (small["matches"]["silu_mul"], small["matches"]["add_rms_norm"]) == (LAYERS, 2 * LAYERS)
    assert small["declined"]["gated_linear"].startswith("self-check: ValueError")
    assert "no such instruction" in small["declined"]["linear_add"]
    assert get_disabled_ops(log) == sorted([fused.GATED_LINEAR.name, fused.LINEAR_ADD.name])
    monkeypatch.undo()
    with open_engine(model("qwen3"), compilation_config={"compile_sizes": [4]}) as llm:
        assert get_report(llm)["ranges"][0]["matches"]["gated_linear"] == LAYERS

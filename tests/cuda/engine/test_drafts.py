"""A target and its draft in one process, with the CUDA worker and vLLM's speculative decoding."""

from contextlib import ExitStack

import pytest

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    get_build_counts,
    get_cache_invariants,
    get_report,
    open_engine,
)
from tests.support.models import VOCAB_SIZE
from tests.support.triton_interpreter import ACTIVE as INTERPRETED

pytestmark = pytest.mark.slow

TARGET = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 112}
TARGET |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DRAFT = TARGET | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 80}
OPTIONS = {"dtype": "float16", "max_num_batched_tokens": 24, "max_num_seqs": 2, "max_model_len": 48}
# Without that warmup, a GPU would build vLLM's input and sampling kernels at the first request.
OPTIONS |= {"block_size": 16, "kernel_config": {"enable_jit_warmup": not INTERPRETED}}
# test_speculation.py covers full steps.
OPTIONS |= {"additional_config": {"splice": {"whole_steps": False}}}


@pytest.fixture(autouse=True)
def cuda_worker(interpreted):
    """Without a GPU, run the CUDA worker in the interpreter, with graphs as on Hopper."""
    with ExitStack() as stack:
        if interpreted:
            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
        yield


def start_engine(target, draft, method="draft_model", **speculative_config):
    """Return the context of an engine with `draft` as its speculative model."""
    speculative_config |= {"model": draft, "method": method, "num_speculative_tokens": 2}
    graphs = {"cudagraph_capture_sizes": [2, 6]}
    options = {"speculative_config": speculative_config, "compilation_config": graphs}
    return open_engine(target, disable_log_stats=False, **OPTIONS | options)


def serve_and_get_report(llm):
    """Check greedy generation, and return the compile report."""
    assert_greedy_decoding(llm, create_prompts(17, 3), 7, tolerance=0.02)
    report = get_report(llm)
    assert report["built_after_ready"] == {}
    assert all(entry["warmed"] for entry in report["ranges"])
    return report


def get_smallest_ranges(report):
    """Return the report entry of each model's first compile range."""
    return {entry["model"]: entry for entry in report["ranges"] if entry["start"] == 1}


def test_a_draft_with_the_targets_weights_is_always_accepted(model):
    directory = model("qwen3", **TARGET)
    with start_engine(directory, directory) as llm:
        assert len(get_smallest_ranges(serve_and_get_report(llm))) == 2
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    num_draft_tokens = counts["vllm:spec_decode_num_draft_tokens"]
    assert counts["vllm:spec_decode_num_accepted_tokens"] == num_draft_tokens > 0


@pytest.mark.parametrize(
    ("family", "rotary_rule"), [("qwen3", "qk_norm_rope_kv_write"), ("llama", "rope_kv_write")]
)
def test_each_model_has_its_own_rules_and_cache_entries(model, family, rotary_rule):
    directories = model("qwen3", **TARGET), model(family, **DRAFT)
    with start_engine(*directories) as llm:
        cold = serve_and_get_report(llm)
    target, draft = get_smallest_ranges(cold).values()
    assert draft["model"].startswith("draft_model.")
    assert (target["matches"]["qk_norm_rope_kv_write"], draft["matches"][rotary_rule]) == (2, 1)
    assert len(set(cold["cache"]["indexes"])) == 2
    with start_engine(*directories) as llm:
        warm = serve_and_get_report(llm)
    assert get_build_counts(warm) == (0, 0)
    assert get_cache_invariants(warm) == get_cache_invariants(cold)


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_an_eagle_head_is_fused(model, method):
    # EAGLE-3 reads three distinct layers.
    shape = TARGET | {"num_hidden_layers": 7 if method == "eagle3" else 2, "head_dim": 48}
    head = model("llama", **shape | {"num_hidden_layers": 1, "draft_vocab_size": VOCAB_SIZE})
    with start_engine(
        model("qwen3", **shape), head, method, draft_load_config={"load_format": "dummy"}
    ) as llm:
        _, draft = get_smallest_ranges(serve_and_get_report(llm)).values()
    assert draft["model"].startswith("eagle_head.")
    assert draft["matches"]["rope_kv_write"] == 1

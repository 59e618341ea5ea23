"""The CUDA worker on two ranks: on two GPUs, or in the interpreter with gloo's collectives."""

from contextlib import ExitStack

import pytest
import torch

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.cuda.engine.test_models import LAYERS, MAX_ERROR, OPTIONS, SCALE
from tests.support.engines import (
    assert_greedy_decoding,
    compute_logprob_errors,
    create_prompts,
    get_build_counts,
    get_common_ranges,
    open_engine,
)
from tests.support.triton_interpreter import ACTIVE as INTERPRETED
from tests.support.w8a8 import save_w8a8
from vllm_plugin.config import BACKEND
from vllm_plugin.ops.fp8 import FP8_DTYPE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not INTERPRETED and torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 64 * SCALE, "intermediate_size": 96 * SCALE}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": 2 * SCALE, "head_dim": 32}
MAX_TOKENS, FUSED_TOKENS = 16, 8
PROMPTS = create_prompts(12, 3)


@pytest.fixture
def start_engine(interpreted, tmp_path):
    """Yield a function that starts an engine. Forked ranks inherit the interpreter's patches."""

    def start(directory, settings=(), **options):
        compilation = {"cudagraph_capture_sizes": [3], "cache_dir": str(tmp_path / "cache")}
        settings = {"kernel_selection": "plugin", **dict(settings)}
        options |= {"additional_config": {"splice": settings}, "max_num_batched_tokens": MAX_TOKENS}
        options |= {"kernel_config": {"enable_jit_warmup": not INTERPRETED}}
        return open_engine(directory, compilation_config=compilation, **OPTIONS | options)

    with ExitStack() as stack:
        if interpreted:
            from tests.support.fake_flashinfer import emulate_fused_all_reduce

            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
            stack.enter_context(emulate_fused_all_reduce(FUSED_TOKENS * SHAPE["hidden_size"] * 2))
        yield start


def get_checked_reports(llm):
    """Return each rank's report, after asserting that it is in the plugin's pipeline."""
    reports = llm.collective_rpc("compile_report")
    for report in reports:
        assert (report["pipeline"], report["built_after_ready"]) == (BACKEND, {})
        assert report["steps"]["self_check_error"] is None
    return reports


def test_tensor_parallel_ranks_fuse_the_all_reduce_and_take_full_steps(start_engine, model):
    layer_count = 1 if INTERPRETED else LAYERS
    directory = model("qwen3", **SHAPE | {"num_hidden_layers": layer_count})
    with start_engine(directory, tensor_parallel_size=2) as llm:
        assert compute_logprob_errors(llm, PROMPTS, 2).max() < MAX_ERROR
        assert_greedy_decoding(llm, PROMPTS, 3, MAX_ERROR)
        first, *_, last = ranges = get_common_ranges(llm)
        steps, other_steps = (report["steps"] for report in get_checked_reports(llm))
    expected = {"all_reduce_norm": 2 * layer_count, "rope_attention": layer_count}
    assert first["matches"].items() >= expected.items()
    if INTERPRETED:
        assert ranges[-2]["end"] == FUSED_TOKENS
        assert last["matches"].items() >= {"all_reduce_norm": 0, "add_rms_norm": 2}.items()
    assert steps == other_steps and steps["whole"] > 0 and steps["sampler"] == "splice"


def test_static_fp8_quantisation_is_fused_with_the_all_reduce(start_engine, model, tmp_path):
    directories = save_w8a8(model("llama", **SHAPE), tmp_path, True, False, FP8_DTYPE)
    # The interpreter would take most of the time for these.
    settings = {"disabled_rules": ["rope_attention", "linear"], "fused_sampler": False}
    for trace_count in 1, 0:
        with start_engine(directories[0], settings, tensor_parallel_size=2) as llm:
            assert compute_logprob_errors(llm, PROMPTS, 2, directories[1]).mean() < 0.1
            matches = get_common_ranges(llm)[0]["matches"]
            assert get_build_counts(get_checked_reports(llm)[1])[0] == trace_count
        # The final norm has no quantisation after it.
        counts = matches["quantized_all_reduce_norm"], matches["all_reduce_norm"]
        assert counts == (2 * LAYERS - 1, 1)


def test_pipeline_parallel_stages_are_fused(start_engine, model):
    with start_engine(model("qwen3", **SHAPE), pipeline_parallel_size=2) as llm:
        assert compute_logprob_errors(llm, PROMPTS, 3).max() < MAX_ERROR
        for report in get_checked_reports(llm):
            expected = {"rope_attention": LAYERS // 2, "gated_linear": LAYERS // 2}
            assert report["ranges"][0]["matches"].items() >= expected.items()

"""The recurrent state in full steps with the CUDA worker, its sampler and vLLM's state kernels."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.cuda.engine.test_gated_delta import HEADS, LAYERS, MAX_ERROR
from tests.cuda.engine.test_models import SHAPE
from tests.kernels.cuda.operands import INTERPRETED
from tests.support import recurrent_state as checks
from tests.support.engines import (
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.gated_delta import HYBRID_SHAPES

pytestmark = [pytest.mark.slow] if INTERPRETED else []
SMALL_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
MODEL_SHAPE = SHAPE | HYBRID_SHAPES["qwen3_5_text"] | LAYERS
MODEL_SHAPE |= (SMALL_HEADS if INTERPRETED else HEADS) | {"max_position_embeddings": 2048}
# With one state group, this cache holds two requests of two blocks beside a short one.
OPTIONS = checks.OPTIONS | {"dtype": "float16", "block_size": 16, "num_gpu_blocks_override": 11}
OPTIONS |= dict.fromkeys(["max_model_len", "max_num_batched_tokens"], 48 if INTERPRETED else 1024)
OPTIONS |= {"kernel_config": {"enable_jit_warmup": not INTERPRETED}}


@pytest.fixture(scope="module")
def llm(model, interpreted):
    """Yield an engine for a small Qwen3.5, on a GPU or else in Triton's interpreter."""
    sizes = {"cudagraph_capture_sizes": [4] if interpreted else [1, 4, 16]}
    with ExitStack() as stack:
        if interpreted:
            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
            torch_state = "vllm_plugin.worker.runner.TorchHybridModelState"
            stack.enter_context(patch(torch_state, MambaHybridModelState))
        directory = model("qwen3_5_text", **MODEL_SHAPE)
        yield stack.enter_context(open_engine(directory, compilation_config=sizes, **OPTIONS))


def test_the_model_is_compiled_and_its_graphs_passed_their_self_check(llm):
    report = get_report(llm)
    assert (report["pipeline"], report["steps"]["sampler"]) == ("splice", "splice")
    assert report["ranges"] and report["steps"]["self_check_error"] is None
    assert type(get_worker(llm).model_runner.model_state) is MambaHybridModelState


def test_every_decode_step_is_full_across_block_boundaries(llm):
    checks.assert_decodes_across_blocks(llm, MAX_ERROR)


def test_full_steps_sample_the_tokens_of_fallback_steps(llm):
    checks.assert_matches_fallback_steps(llm)


def test_a_request_resumes_from_a_cached_state(llm):
    checks.assert_resumes_from_cached_states(llm, MAX_ERROR)


@pytest.mark.skipif(INTERPRETED, reason="vLLM's prefill stores checkpoints only on a GPU")
def test_no_prefill_builds_the_kernel_that_stores_a_checkpoint(llm):
    for length in range(70, 1000, 130):
        generate_tokens(llm, create_prompts(length, seed=length), 1)
    assert "store_cache_checkpoints_kernel" not in get_report(llm)["built_after_ready"]


def test_a_preempted_request_recomputes_its_state(llm):
    checks.assert_survives_preemption(llm, MAX_ERROR)


def test_a_recapture_keeps_the_states_of_running_requests(llm):
    checks.assert_recapture_keeps_states(llm, MAX_ERROR)

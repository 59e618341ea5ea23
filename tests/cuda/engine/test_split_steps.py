"""Structured output, bad words and thinking budgets in full steps with the CUDA worker."""

import random
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.cuda.engine.test_steps import OPTIONS, SHAPE
from tests.support import constraints
from tests.support.engines import get_report, get_worker, open_engine
from vllm_plugin.devices.cuda import runner as cuda_runner

pytestmark = pytest.mark.slow
HAS_GPU = torch.cuda.is_available()
# Qwen3-0.6B's width.
GPU_SHAPE = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 3072}
GPU_SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
GPU_OPTIONS = {"dtype": "float16", "max_num_seqs": 16}
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def llm(model, interpreted):
    """Yield an engine whose split steps are graphs for small batches only."""
    directory = model("qwen3", seed=19, **GPU_SHAPE if HAS_GPU else SHAPE)
    constraints.save_byte_tokenizer(directory)
    options = GPU_OPTIONS if HAS_GPU else OPTIONS | {"max_num_batched_tokens": 40}
    sizes = {"decode_cudagraph_capture_request_sizes": [1, 4, 16] if HAS_GPU else [2, 4]}
    sizes["prefill_cudagraph_capture_token_sizes"] = [40]
    options = options | constraints.REASONING_OPTIONS | {"compilation_config": sizes}
    options["additional_config"] = {"splice": {"in_flight_ms": 1e6, "kernel_selection": "plugin"}}
    with ExitStack() as stack:
        if interpreted:
            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
            stack.enter_context(patch.object(cuda_runner, "MIN_EAGER_SPLIT_SIZE", 3))
        yield stack.enter_context(open_engine(directory, **options))


def test_small_split_steps_are_captured(llm):
    steps, runner = get_report(llm)["steps"], get_worker(llm).model_runner
    assert (steps["self_check_error"], steps["sampler"]) == (None, "splice")
    captured = {graph.num_reqs: step.is_captured for graph, step in runner.split_steps.items()}
    assert captured == ({1: True, 4: True, 16: False} if HAS_GPU else {2: True, 4: False})


def test_grammars_take_full_steps(llm):
    constraints.check_grammars(llm, tolerance=TOLERANCE, has_schema=HAS_GPU)


def test_bad_words_take_full_steps(llm):
    constraints.check_bad_words(llm, TOLERANCE)


def test_thinking_budgets_take_full_steps(llm):
    constraints.check_thinking_budgets(llm, TOLERANCE)


@pytest.mark.skipif(not HAS_GPU, reason="takes minutes in Triton's interpreter")
@pytest.mark.parametrize("request_count", [1, 3, 11])
def test_random_constraints_equal_fallback_steps(llm, request_count):
    rng = random.Random(request_count)
    requests = [constraints.draw_request(rng) for _ in range(request_count)]
    constraints.compare_with_fallback_steps(llm, requests, 24, TOLERANCE)


def test_nothing_is_compiled_after_start_up(llm):
    assert get_report(llm)["built_after_ready"] == {}

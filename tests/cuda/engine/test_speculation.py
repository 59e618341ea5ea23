"""Speculative full steps with the CUDA worker, against Transformers and vLLM's own steps."""

from collections import Counter
from contextlib import ExitStack
from itertools import product

import pytest
import torch

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.support.drafts import METHODS, save_speculative_models
from tests.support.engines import (
    GREEDY,
    assert_greedy_decoding,
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.speculative_steps import (
    SAMPLED_REQUESTS,
    assert_equals_fallback_steps,
    count_drafts,
)
from tests.support.traffic import count_steps
from tests.support.triton_interpreter import ACTIVE as INTERPRETED
from vllm_plugin.config import BACKEND
from vllm_plugin.devices.cuda import jit_warmup, speculation_warmup
from vllm_plugin.steps.fallback import FallbackReason

pytestmark = pytest.mark.slow

# The interpreter is slow, and a GPU has to be kept busy for launches to overlap.
SCALE = 1 if INTERPRETED else 16
SHAPE = {
    "hidden_size": 64 * SCALE,
    "intermediate_size": 48 * SCALE,
    "head_dim": 32 if INTERPRETED else 64,
}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": SCALE}
NUM_DRAFTS = 2 if INTERPRETED else 3
NEW_TOKENS = 7 if INTERPRETED else 40
OPTIONS = {"dtype": "float16", "max_num_batched_tokens": 24, "max_num_seqs": 4, "block_size": 16}
OPTIONS |= {"max_model_len": 96, "disable_log_stats": False}
OPTIONS |= {"kernel_config": {"enable_jit_warmup": not INTERPRETED}}
REQUEST_SIZES = [4] if INTERPRETED else [1, 4]
CAPTURE_SIZES = {"decode_cudagraph_capture_request_sizes": REQUEST_SIZES}
CAPTURE_SIZES |= {"prefill_cudagraph_capture_token_sizes": [8, 24]}
# The interpreter needs minutes to check and run these kernels for two models.
SLOW_RULES = ["norm_linear", "gated_linear", "linear_add", "linear", "rope_attention"]
# The first request enters a new KV block, and its prompt has n-grams to look up.
PROMPTS = [create_prompts(4)[0] * 3, *create_prompts(3, 5)]


@pytest.fixture(scope="module", params=sorted(METHODS))
def llm(request, interpreted, tmp_path_factory):
    """An engine for each speculative method. Without a GPU, its graphs are as on Hopper."""
    directory, speculative_config = save_speculative_models(
        tmp_path_factory.mktemp("models"), request.param, num_speculative_tokens=NUM_DRAFTS, **SHAPE
    )
    options = {"speculative_config": speculative_config, "compilation_config": dict(CAPTURE_SIZES)}
    with ExitStack() as stack:
        if interpreted and request.param != "ngram":
            options["additional_config"] = {"splice": {"disabled_rules": SLOW_RULES}}
        if interpreted:
            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
        yield stack.enter_context(open_engine(directory, **OPTIONS | options))


def test_greedy_steps_are_one_replay_and_match_transformers(llm):
    report = get_report(llm)
    assert report["steps"]["self_check_error"] is None
    assert (report["pipeline"], report["steps"]["captured_sizes"]) == (BACKEND, REQUEST_SIZES)
    with count_steps(llm) as steps, count_drafts(llm) as drafts:
        assert_greedy_decoding(llm, PROMPTS, NEW_TOKENS, tolerance=0.02)
    assert steps.keys() == {"whole", FallbackReason.PREFILL}
    assert drafts["num_draft_tokens"] == NUM_DRAFTS * drafts["num_drafts"]
    if llm.llm_engine.vllm_config.speculative_config.method == "ngram":
        matches = report["ranges"][0]["matches"]
        assert matches["rope_attention"] == matches["gated_linear"] == 2
    else:
        assert 0 < drafts["num_accepted_tokens"] < drafts["num_draft_tokens"]


def test_seeded_requests_match_vllms_speculative_steps(llm):
    assert_equals_fallback_steps(llm, PROMPTS, NEW_TOKENS, SAMPLED_REQUESTS)


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter lists launches")
def test_warmup_launches_the_variants_that_vllm_omits(llm, interpreted):
    runner = get_worker(llm).model_runner
    hidden_states = torch.zeros(1, SHAPE["hidden_size"], dtype=runner.dtype)
    with torch.inference_mode():
        jit_warmup.launch_sampling_variants(runner, runner.model.compute_logits(hidden_states))
        interpreted.launches.clear()
        speculation_warmup.launch_speculation_variants(runner, hidden_states)
    launches = Counter(interpreted.launches)
    assert launches["_temperature_kernel"] == 1
    has_draft_model = runner.speculative_config.method == "draft_model"
    num_lengths = len(speculation_warmup.QUERY_LENGTHS)
    assert launches["_prepare_prefill_inputs_kernel"] == has_draft_model * num_lengths


@pytest.mark.skipif(INTERPRETED, reason="the CPU's tests cover it in a fraction of the time")
def test_several_steps_per_batch_match_single_steps(llm):
    assert_equals_fallback_steps(llm, PROMPTS[:1], NEW_TOKENS, [GREEDY], num_steps=3)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter builds nothing")
@pytest.mark.parametrize("prompt_length", [1, 5, 13, 50])
def test_no_request_builds_a_kernel(llm, prompt_length):
    requests = GREEDY, {"temperature": 0.5}, *SAMPLED_REQUESTS
    for options, extra in product(requests, [{}, {"logprobs": 3}]):
        for batch_size in 1, 3:
            prompts = create_prompts(*[prompt_length] * batch_size)
            generate_tokens(llm, prompts, 6, *[options | extra] * batch_size)
    assert get_report(llm)["built_after_ready"] == {}

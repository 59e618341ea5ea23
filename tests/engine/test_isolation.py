"""A request that overflows float16 changes no other request's output, on any device."""

import math
import shutil

import pytest
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.platforms import current_platform

from tests.support.engines import (
    FORCE_FALLBACK,
    GREEDY,
    assert_greedy_tokens,
    create_prompts,
    generate_tokens,
    get_report,
    get_scheduler,
    open_engine,
)

# `create_prompts` never draws it. Its embedding is finite in float32, and infinite in float16.
OVERFLOW_TOKEN_ID = 0
# A multiple of every device's block size.
BLOCK_SIZE = 128
BLOCK_COUNT = 12
# The largest distance of a greedy token's log-probability from the highest one, in float16.
TOLERANCE = 0.05
SLIDING_WINDOW = {
    "use_sliding_window": True,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
MODELS = [
    pytest.param(("qwen2", SLIDING_WINDOW), id="sliding window and full attention"),
    pytest.param(("qwen3_moe", MOE), id="MoE", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=MODELS)
def llm(request, model, tmp_path_factory):
    """Yield an engine with a small KV cache, which pads decode batches to 4 requests."""
    family, overrides = request.param
    directory = tmp_path_factory.mktemp("overflow")
    shutil.copytree(model(family, **overrides), directory, dirs_exist_ok=True)
    weights = load_file(directory / "model.safetensors")
    weights["model.embed_tokens.weight"][OVERFLOW_TOKEN_ID, 0] = 1e5
    # With a logit of 0 it is never the greedy token of a finite request.
    weights["lm_head.weight"][OVERFLOW_TOKEN_ID] = 0
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    sizes = {
        "prefill_cudagraph_capture_token_sizes": [32],
        "decode_cudagraph_capture_request_sizes": [4],
    }
    with open_engine(
        str(directory),
        dtype="float16",
        block_size=BLOCK_SIZE,
        num_gpu_blocks_override=1 + BLOCK_COUNT,
        enable_prefix_caching=True,
        compilation_config=sizes,
    ) as llm:
        yield llm


def run_overflowing_requests(llm, batch):
    """Run the prompts of `batch`, and assert that each gives non-finite log-probabilities."""
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
    inputs = [{"prompt_token_ids": prompt} for prompt in batch]
    for output in llm.generate(inputs, params, use_tqdm=False):
        assert not math.isfinite(output.outputs[0].cumulative_logprob)


def fill_cache_with_nan(llm):
    """Leave NaN in every free block, and the overflowing token in the runner's input buffer."""
    llm.reset_prefix_cache()
    for seed in range(BLOCK_COUNT // 2):
        # With its generated tokens, the request fills two blocks.
        (suffix,) = create_prompts(2 * BLOCK_SIZE - 42, seed=seed)
        run_overflowing_requests(llm, [[OVERFLOW_TOKEN_ID] * 40 + suffix])


def assert_unaffected(llm, batch, new_tokens, **options):
    """Assert that the greedy tokens for `batch` match Transformers' within `TOLERANCE`."""
    completions = generate_tokens(llm, batch, new_tokens, *[GREEDY | options] * len(batch))
    for prompt, token_ids in zip(batch, completions, strict=True):
        assert_greedy_tokens(llm.model_config.model, prompt, token_ids, TOLERANCE)


@pytest.mark.parametrize("lengths", [[9], [5, 1, 9], [300]], ids=str)
def test_nan_in_reused_blocks_does_not_affect_prefills(llm, lengths):
    fill_cache_with_nan(llm)
    assert_unaffected(llm, create_prompts(*lengths), 4)


@pytest.mark.parametrize("options", [{}, FORCE_FALLBACK], ids=["full steps", "fallback steps"])
def test_nan_in_reused_blocks_does_not_affect_padded_decodes(llm, options):
    """The window also leaves the first block, whose entry in the block table is then replaced."""
    fill_cache_with_nan(llm)
    before = get_report(llm)["steps"]["whole"]
    assert_unaffected(llm, create_prompts(120, 112), 40, **options)
    assert (get_report(llm)["steps"]["whole"] > before) == (not options)


def test_nan_does_not_affect_requests_that_resume_after_preemption(llm, monkeypatch):
    fill_cache_with_nan(llm)
    scheduler, preemptions = get_scheduler(llm), []
    preempt = scheduler._preempt_request

    def record_preemption(*args, **kwargs):
        preemptions.append(args)
        return preempt(*args, **kwargs)

    monkeypatch.setattr(scheduler, "_preempt_request", record_preemption)
    batch = create_prompts(*range(118, 126))
    for prompt in batch[::2]:
        prompt[0] = OVERFLOW_TOKEN_ID
    completions = generate_tokens(llm, batch, 14, *[GREEDY] * len(batch))
    assert preemptions
    for prompt, token_ids in zip(batch[1::2], completions[1::2], strict=True):
        assert_greedy_tokens(llm.model_config.model, prompt, token_ids, TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [GREEDY, {"top_k": 20, "top_p": 0.9}, {"min_p": 0.1, "repetition_penalty": 1.2}],
    ids=["greedy", "top-k and top-p", "min-p and a penalty"],
)
def test_an_overflow_does_not_affect_other_requests_in_the_batch(llm, options):
    """The other outputs are the same whether or not the first request overflows."""
    first, *others = create_prompts(7, 5, 11)
    params = [options | {"seed": seed} for seed in range(3)]
    _, *expected = generate_tokens(llm, [first, *others], 12, *params)
    _, *actual = generate_tokens(llm, [[OVERFLOW_TOKEN_ID, *first[1:]], *others], 12, *params)
    assert actual == expected


@pytest.mark.xfail(
    current_platform.is_cuda(),
    reason="vLLM's prefill kernels multiply the masked values of a tile by 0, which keeps a NaN",
    strict=False,
)
@pytest.mark.parametrize("first_chunk_length", [3, 125], ids=["long chunk", "short chunk"])
def test_an_overflow_after_a_prefix_does_not_affect_the_cached_prefix(llm, first_chunk_length):
    """An earlier prompt takes all of the token budget but `first_chunk_length` tokens."""
    llm.reset_prefix_cache()
    budget = llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens
    earlier_prompt, prefix = create_prompts(budget - first_chunk_length, BLOCK_SIZE)
    generate_tokens(llm, [earlier_prompt, [*prefix, OVERFLOW_TOKEN_ID, 5]], 1)
    prompt = [*prefix, 6, 7]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    assert output.num_cached_tokens == BLOCK_SIZE
    token_ids = list(output.outputs[0].token_ids)
    assert_greedy_tokens(llm.model_config.model, prompt, token_ids, TOLERANCE)

"""Checks of full steps, prefix caching and preemption, for any model on any device."""

from vllm import SamplingParams

from tests.support.engines import (
    FORCE_FALLBACK,
    GREEDY,
    assert_greedy_tokens,
    create_prompts,
    generate_tokens,
    get_report,
)


def assert_decodes_in_full_steps(llm, prompts, new_tokens):
    """Assert that greedy decoding takes only full steps, and gives the fallback steps' tokens."""
    llm.reset_prefix_cache()
    expected = generate_tokens(llm, prompts, new_tokens, *[GREEDY | FORCE_FALLBACK] * len(prompts))
    llm.reset_prefix_cache()
    before = get_report(llm)["steps"]
    assert generate_tokens(llm, prompts, new_tokens, *[GREEDY] * len(prompts)) == expected
    after = get_report(llm)["steps"]
    assert after["whole"] - before["whole"] >= new_tokens - 1
    reasons = {key for key, n in after["ordinary"].items() if n > before["ordinary"].get(key, 0)}
    assert reasons == {"a prefill"}


def assert_serves_cached_prefix(llm, length, tolerance):
    """Assert that a request reuses the blocks of a prompt of `length`, and decodes correctly."""
    (prefix,) = create_prompts(length, seed=7)
    generate_tokens(llm, [prefix], 1)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": [*prefix, 5, 6]}, params, use_tqdm=False)
    assert output.num_cached_tokens > length / 2
    tokens = list(output.outputs[0].token_ids)
    assert_greedy_tokens(llm.model_config.model, [*prefix, 5, 6], tokens, tolerance)


def assert_resumes_after_preemption(llm, prompts, new_tokens, tolerance):
    """Assert that `prompts` outgrow the KV cache, and that all still decode correctly."""
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    requests = list(llm.llm_engine.engine_core.engine_core.scheduler.requests.values())
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    assert any(request.num_preemptions for request in requests)
    for prompt, request in zip(prompts, requests, strict=True):
        tokens = list(request.output_token_ids)
        assert len(tokens) == new_tokens
        assert_greedy_tokens(llm.model_config.model, prompt, tokens, tolerance)

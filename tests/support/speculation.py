"""Checks of an engine with speculative decoding, for any device. It needs vLLM's log stats."""

from unittest.mock import patch

import torch

from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
)
from tests.support.models import compute_reference_logprobs
from tests.support.speculative_steps import count_drafts
from tests.support.traffic import drain_engine


def assert_greedy_speculation(llm, lengths, new_tokens, tolerance=5e-3):
    """Assert that greedy tokens are the target's, with drafts both accepted and rejected.

    One prompt of each of `lengths` runs in a batch. Then the first runs alone, after a copy of
    itself and its completion, in which n-grams find matches. Returns all prompts and completions.
    """
    prompts = create_prompts(*lengths)
    with count_drafts(llm) as counts:
        completions = generate_tokens(llm, prompts, new_tokens, *[GREEDY] * len(prompts))
        prompts.append(prompts[0] + completions[0] + prompts[0])
        completions += generate_tokens(llm, prompts[-1:], new_tokens, GREEDY)
    for prompt, tokens in zip(prompts, completions, strict=True):
        assert len(tokens) == new_tokens
        assert_greedy_tokens(llm.model_config.model, prompt, tokens, tolerance)
    assert 0 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]
    assert get_report(llm)["built_after_ready"] == {}
    return prompts, completions


def record_proposals(llm, prompts, new_tokens):
    """Generate greedily, and return the sequence, draft tokens and draft logits of each proposal.

    The engine needs `draft_sample_method="probabilistic"`, with which vLLM keeps the logits.
    """
    runner, proposals = get_worker(llm).model_runner, []
    states = runner.req_states

    def sample_and_record(grammar_output, sample_tokens=runner.sample_tokens):
        output = sample_tokens(grammar_output)
        for index in states.req_id_to_index.values():
            length, drafts = int(states.total_len.gpu[index]), states.draft_tokens[index].tolist()
            if length > states.prompt_len.np[index] and min(drafts) >= 0:
                logits = runner.speculator.draft_logits.values[index].cpu().float().clone()
                proposals.append(
                    (states.all_token_ids.gpu[index, :length].tolist(), drafts, logits)
                )
        return output

    with patch.object(runner, "sample_tokens", sample_and_record):
        generate_tokens(llm, prompts, new_tokens, *[GREEDY] * len(prompts))
        drain_engine(llm)
    return proposals


def assert_drafts_ignore_rejections(llm, tolerance):
    """Assert that a draft's logits after a verification equal those after a prefill of its tokens.

    Those of a standalone draft model must also equal Transformers'.
    """
    speculative = llm.llm_engine.vllm_config.speculative_config
    proposals = record_proposals(llm, create_prompts(1, 4, 2), 9)
    prefilled = {}
    for start in range(0, len(proposals), 4):
        prompts = [tokens[:-1] for tokens, _, _ in proposals[start : start + 4]]
        for tokens, drafts, logits in record_proposals(llm, prompts, 3):
            prefilled.setdefault((*tokens, *drafts), logits)
    # A near tie can select another token in the two runs.
    pairs = [(logits, prefilled.get((*tokens, *drafts))) for tokens, drafts, logits in proposals]
    pairs = [pair for pair in pairs if pair[1] is not None]
    assert len(pairs) > 0.7 * len(proposals) > 5
    for logits, expected in pairs:
        torch.testing.assert_close(logits, expected, rtol=0, atol=tolerance)
    for tokens, drafts, logits in proposals if speculative.method == "draft_model" else ():
        expected = compute_reference_logprobs(speculative.model, tokens + drafts[:-1])
        assert (logits.log_softmax(1) - expected[-len(drafts) :]).abs().max() < tolerance


def assert_target_distribution(llm, num_samples, top_k=3):
    """Assert by a chi-square test that the first three tokens have the target's distribution."""
    # Each token but the last occurs twice in the prompt, so that n-grams propose likely tokens.
    prompt = create_prompts(2)[0]
    prompt += generate_tokens(llm, [prompt], 4, GREEDY)[0] + prompt
    probabilities = {(): 1.0}
    for _ in range(3):
        prefixes, probabilities = probabilities, {}
        for prefix, probability in prefixes.items():
            top = compute_reference_logprobs(llm.model_config.model, [*prompt, *prefix])[-1].topk(
                top_k
            )
            for token, share in zip(top.indices.tolist(), top.values.softmax(0), strict=True):
                probabilities[*prefix, token] = probability * float(share)
    options = [{"temperature": 1, "top_k": top_k, "seed": seed} for seed in range(num_samples)]
    with count_drafts(llm) as counts:
        completions = generate_tokens(llm, [prompt] * num_samples, 4, *options)
    assert 0 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]
    outcomes = list(probabilities)
    indices = [outcomes.index(tuple(tokens[:3])) for tokens in completions]
    assert_distribution(indices, torch.tensor(list(probabilities.values())))


def assert_distribution(tokens, probabilities):
    """Assert that a chi-square test does not reject `probabilities` as the source of `tokens`.

    The significance level is 0.001. Tokens that are expected fewer than five times share one bin.
    """
    observed = torch.as_tensor(tokens).bincount(minlength=len(probabilities))
    expected = probabilities.double() * len(tokens)
    assert observed[expected == 0].sum() == 0
    is_frequent = expected >= 5
    bins = torch.stack((observed, expected))
    bins = torch.cat((bins[:, is_frequent], bins[:, ~is_frequent].sum(1, keepdim=True)), dim=1)
    observed, expected = bins[:, bins[1] > 0]
    assert len(expected) > 1
    statistic = ((observed - expected).square() / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2)
    assert p_value > 0.001, (observed, expected)

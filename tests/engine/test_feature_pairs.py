"""Features that are used together, on seeded random batches.

Each engine combines features of the deployment, and its requests add adapters, grammars, bad words,
thinking budgets and logprobs. The outputs must equal those of fallback steps, and agree with
Transformers on the dequantised model, with PEFT and without speculation.
"""

import itertools
import random
import re
from collections import Counter
from typing import NamedTuple

import pytest
import torch

from tests.support import constraints
from tests.support.drafts import save_speculative_models
from tests.support.engines import GREEDY, get_report, open_engine
from tests.support.lora import LORA_OPTIONS, compute_peft_logprobs, save_adapters
from tests.support.marks import cpu_only
from tests.support.quantized_checkpoints import CompressedTensors, save_quantized
from tests.support.traffic import count_steps, use_fallback_steps
from vllm_plugin.steps.fallback import FallbackReason

pytestmark = pytest.mark.slow
W4A16, W8A8 = CompressedTensors("W4A16", {"group_size": 32}), CompressedTensors("W8A8")
NEW_TOKENS = 16
REQUEST_FEATURES = "grammar", "bad_words", "thinking_token_budget", "logprobs"
# What one request of each batch has. With none of them, no request of the batch has any.
REQUEST_PAIRS = [(), *itertools.combinations(REQUEST_FEATURES, 2), ()]


class Deployment(NamedTuple):
    """The features of one engine.

    Attributes:
        tolerance: The largest error of a logprob. W8A8 rounds inputs, and the reference does not.
    """

    speculation: str | None = None
    has_lora: bool = False
    quantization: CompressedTensors | None = None
    rank_count: int = 1
    tolerance: float = 0.02


DEPLOYMENTS = [
    pytest.param(Deployment(None, True, W8A8, tolerance=0.5), id="lora-w8a8", marks=cpu_only),
    pytest.param(Deployment("ngram", True), id="ngram-lora"),
    pytest.param(Deployment("eagle3", True, W4A16), id="eagle3-lora-w4a16", marks=cpu_only),
    pytest.param(Deployment(None, True, W4A16, 2), id="lora-w4a16-tp2", marks=cpu_only),
    pytest.param(Deployment("draft_model", False, W4A16, 2), id="draft-w4a16-tp2", marks=cpu_only),
]


def draw_batch(rng, pair, adapters):
    """Return a plain greedy request, one with the features in `pair`, and up to two others."""
    requests = [constraints.create_request(rng, **GREEDY)]
    for index in range(rng.randint(1, 3)):
        if pair:
            requests.append(constraints.draw_request(rng, () if index else pair))
        else:
            requests.append(constraints.create_request(rng, **constraints.FILTERS))
    return [(prompt, options | {"adapter": rng.choice(adapters)}) for prompt, options in requests]


def assert_constraints_hold(options, completion):
    """Assert that `completion` obeys the pattern, the bad words and the budget in `options`."""
    tokens, text = list(completion.token_ids), completion.text
    if "bad_words" in options:
        assert constraints.Y not in tokens
        assert (constraints.X, constraints.X) not in itertools.pairwise(tokens)
    if (budget := options.get("thinking_token_budget")) is not None:
        # A start marker in the output begins a new budget.
        if constraints.THINK_START in tokens or completion.finish_reason == "stop":
            return
        assert constraints.THINK_END in tokens[: budget + 2]
    elif "regex" in options.get("grammar", ()):
        # `min_tokens` may keep a request running after its grammar has ended.
        assert (re.match if "min_tokens" in options else re.fullmatch)(constraints.PATTERN, text)


def assert_matches_reference(reference, prompt, options, completion, tolerance):
    """Assert that the logprobs, and the tokens of a plain greedy request, are Transformers'."""
    tokens = list(completion.token_ids)
    expected = compute_peft_logprobs(reference, options["adapter"], prompt + tokens[:-1])
    expected = expected[-len(tokens) :]
    if options.keys() == {"seed", "temperature", "adapter"}:
        assert (expected.amax(1) - expected[range(len(tokens)), tokens]).max() < tolerance
    for row, entries in zip(expected, completion.logprobs or (), strict=False):
        errors = torch.tensor([each.logprob for each in entries.values()]) - row[list(entries)]
        if "grammar" in options:  # Its bitmask shifts all logprobs that it keeps by one amount.
            errors = errors[errors.isfinite()]
            errors = errors - errors.mean()
        assert (errors.abs() < tolerance).all()


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_combined_features_equal_fallback_steps_and_transformers(deployment, tmp_path):
    directory, speculation = save_speculative_models(tmp_path, deployment.speculation or "ngram")
    reference = directory
    if deployment.quantization:
        directory, reference = save_quantized(directory, tmp_path, deployment.quantization)
    constraints.save_byte_tokenizer(directory)
    engine_options = constraints.REASONING_OPTIONS | {
        "speculative_config": deployment.speculation and speculation,
        "tensor_parallel_size": deployment.rank_count,
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": [2, 4],
            "prefill_cudagraph_capture_token_sizes": [16],
        },
        "max_num_seqs": 4,
    }
    adapters, step_counts = [None], Counter()
    if deployment.has_lora:
        adapters += save_adapters(reference, tmp_path / "adapters").values()
        engine_options |= LORA_OPTIONS
    with open_engine(directory, **engine_options) as llm:
        for seed, pair in enumerate(REQUEST_PAIRS):
            requests = draw_batch(random.Random(seed), pair, adapters)
            with count_steps(llm) as counts:
                actual = constraints.generate_constrained(llm, requests, NEW_TOKENS)
            step_counts += counts
            with use_fallback_steps(llm):
                expected = constraints.generate_constrained(llm, requests, NEW_TOKENS)
            constraints.assert_completions_match(actual, expected)
            for (prompt, options), completion in zip(requests, actual, strict=True):
                assert_constraints_hold(options, completion)
                assert_matches_reference(
                    reference, prompt, options, completion, deployment.tolerance
                )
        report = get_report(llm)
    print(dict(step_counts))
    assert (report["pipeline"], report["built_after_ready"]) == ("splice", {})
    assert report["steps"]["self_check_error"] is None
    if not deployment.speculation:
        assert step_counts.keys() == {"whole", FallbackReason.PREFILL}
    else:
        assert step_counts["whole"] and step_counts[FallbackReason.SPECULATIVE_SAMPLING]

"""Compare an engine's speculative full steps with vLLM's own speculative steps."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from tests.support.engines import GREEDY, generate_tokens
from tests.support.traffic import count_steps, drain_engine, use_fallback_steps
from vllm_plugin.steps.fallback import FallbackReason

# Seeded requests that together use every stage of a captured sampler.
SAMPLED_REQUESTS = (
    {"seed": 1, "temperature": 0.4, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
    GREEDY | {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"seed": 2, "temperature": 0.3, "logit_bias": {9: 3}, "min_tokens": 3, "stop_token_ids": [9]},
)


@contextmanager
def count_drafts(llm):
    """Yield a counter that on exit has the block's increase of each speculation metric."""

    def get_totals():
        totals = Counter()
        for metric in llm.get_metrics():
            name = metric.name.removeprefix("vllm:spec_decode_")
            if name != metric.name and hasattr(metric, "values"):
                totals.update({f"{name} {index}": n for index, n in enumerate(metric.values)})
            elif name != metric.name:
                totals[name] = metric.value
        return totals

    before, counts = get_totals(), Counter()
    yield counts
    drain_engine(llm)
    counts.update(get_totals() - before)


def assert_equals_fallback_steps(llm, prompts, new_tokens, options, num_steps=1):
    """Assert that full steps give the tokens and metrics of fallback steps, and return the metrics.

    Args:
        options: The sampling options of each prompt.
        num_steps: The steps per batch that the timings are to suggest.
    """
    with use_fallback_steps(llm), count_drafts(llm) as expected_counts:
        expected = generate_tokens(llm, prompts, new_tokens, *options)
    llm.reset_prefix_cache()
    with (
        patch("vllm_plugin.steps.scheduler.choose_num_steps", lambda **_: num_steps),
        count_steps(llm) as steps,
        count_drafts(llm) as counts,
    ):
        assert generate_tokens(llm, prompts, new_tokens, *options) == expected
    assert steps.keys() == {"whole", FallbackReason.PREFILL}
    assert counts == expected_counts
    return counts

"""The compile ranges cover every token count that a target or a draft model can get."""

from types import SimpleNamespace

import pytest
from vllm.config import replace

from vllm_plugin.compiler.range_planning import RangePlanner

BATCH_LIMIT, MAX_NUM_SEQS = 62, 4
# Planning reads only whether the trace has a token count.
TRACE = SimpleNamespace(shapes=SimpleNamespace(token_source=(0, 0)))


@pytest.fixture
def configs(configure, model):
    """Return the config of a target, and the one with which vLLM constructs its draft model."""
    speculation = {"method": "draft_model", "model": model("qwen3"), "num_speculative_tokens": 2}
    limits = {"max_num_batched_tokens": BATCH_LIMIT, "max_num_seqs": MAX_NUM_SEQS}
    target = configure(speculative_config=speculation, **limits)
    return target, replace(target, model_config=target.speculative_config.draft_model_config)


def plan_endpoints(planner, kernel_endpoints):
    """Return the last token count of each range."""
    return [each.end for each in planner.plan_ranges(TRACE, kernel_endpoints)[0].ranges]


def test_a_draft_models_last_range_has_one_more_token_for_each_request(configs):
    target, draft = map(RangePlanner, configs)
    assert plan_endpoints(target, [16]) == [16, BATCH_LIMIT]
    assert plan_endpoints(draft, [16]) == [16, BATCH_LIMIT + MAX_NUM_SEQS]


def test_a_drafts_endpoint_above_the_batch_limit_stays_out_of_the_shared_settings(configs):
    assert plan_endpoints(RangePlanner(configs[1]), [64]) == [64, BATCH_LIMIT + MAX_NUM_SEQS]
    assert configs[0].compilation_config.compile_ranges_endpoints == [BATCH_LIMIT]

"""Structured output, bad words and thinking budgets in full steps on the NPU."""

import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.npu.costs import record_decode_steps
from tests.npu.serving import needs_fake_cann, open_npu_engine
from tests.support import constraints

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def llm(model):
    """Yield an engine with a reasoning parser."""
    constraints.save_byte_tokenizer(directory := model("qwen3", num_hidden_layers=2, seed=19))
    with open_npu_engine(directory, "full decode", **constraints.REASONING_OPTIONS) as llm:
        yield llm


def test_grammars_take_full_steps(llm):
    constraints.check_grammars(llm, has_schema=False)


def test_bad_words_take_full_steps(llm):
    constraints.check_bad_words(llm)


def test_thinking_budgets_take_full_steps(llm):
    constraints.check_thinking_budgets(llm)


@needs_fake_cann
def test_a_split_step_is_one_replay_and_never_synchronizes(llm):
    prompts, options = [[9, constraints.THINK_END]], {"bad_words": ["XX"]}
    steps = record_decode_steps(llm, prompts, options | {"thinking_token_budget": 2}, step_count=3)
    assert [(step.host_calls.count("graph replay"), step.syncs) for step in steps] == [(1, [])] * 3
    assert [step.ai_cpu_launches for step in steps] == [[]] * 3
    options = {"structured_outputs": StructuredOutputsParams(regex="[0-9]{99}")}
    for step in record_decode_steps(llm, prompts, options, step_count=3):
        # Between the replay and the sampler, the engine waits for the previous step's token.
        assert (step.host_calls.count("graph replay"), set(step.syncs)) == (
            1,
            {"event synchronize"},
        )
        assert step.ai_cpu_launches == []

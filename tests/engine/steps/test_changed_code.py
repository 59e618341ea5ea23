"""Changes to the model's Python or the sampler after start-up are honoured, as in stock vLLM."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.worker.gpu.sample import sampler as sampler_module

from tests.engine.steps.updates import generate_with_update, mask_logits
from tests.support.engines import (
    FORCE_FALLBACK,
    GREEDY,
    create_prompts,
    generate_completions,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.traffic import BLOCK_SIZE, CAPTURE_SIZES, drain_engine, summarize_logprobs
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.step_budget import MAX_STEPS

FORCED_TOKEN = 7


def force_token(logits):
    """Make `FORCED_TOKEN` the most likely token, in place."""
    logits[..., FORCED_TOKEN] = 1e4
    return logits


def patch_result(owner, name):
    """Replace the function `name` of `owner` with one whose result forces the token."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kw: force_token(original(*args, **kw)))


def force_in_hook(module, args, output):
    """Force the token, as a forward hook of the logits processor or of every module."""
    return force_token(output) if isinstance(module, LogitsProcessor) else output


@contextmanager
def replace_sampler_class(runner):
    """Change the sampler's class to one that forces the token."""

    class ForcingSampler(type(runner.sampler)):
        """Samples `FORCED_TOKEN`."""

        def __call__(self, logits, batch):
            return super().__call__(force_token(logits), batch)

    sampler, original = runner.sampler, type(runner.sampler)
    sampler.__class__ = ForcingSampler
    yield
    sampler.__class__ = original


class SamplerWrapper:
    """Wraps a sampler and forces the token."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __call__(self, logits, batch):
        return self.sampler(force_token(logits), batch)

    def __getattr__(self, name):
        return getattr(self.sampler, name)


def mask_other_tokens(runner):
    """Force the token through `masked_token_ids`."""
    others = [token for token in range(runner.vocab_size) if token != FORCED_TOKEN]
    return patch.object(runner, "masked_token_ids", torch.tensor(others, device=runner.device))


CHANGES = {
    "instance method": lambda r: patch_result(r.model, "compute_logits"),
    "class method": lambda r: patch_result(type(r.model), "compute_logits"),
    "model state": lambda r: patch_result(r.model_state, "compute_sample_logits"),
    "base class of a submodule": lambda r: patch_result(LogitsProcessor, "_get_logits"),
    "LM head's method": lambda r: patch_result(r.model.lm_head.quant_method, "apply"),
    "module hook": lambda r: r.model.logits_processor.register_forward_hook(force_in_hook),
    "global hook": lambda r: torch.nn.modules.module.register_module_forward_hook(force_in_hook),
    "sampler method": lambda r: patch_result(r.sampler, "apply_sampling_params"),
    "sampler class": replace_sampler_class,
    "sampler object": lambda r: patch.object(r, "sampler", SamplerWrapper(r.sampler)),
    "masked_token_ids": mask_other_tokens,
}


@pytest.fixture(scope="module")
def directory(model):
    """Return the directory of a two-layer model."""
    return model("qwen3", num_hidden_layers=2)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, directory):
        """Yield an engine whose multi-step batches are not limited by `in_flight_ms`."""
        options = {
            "block_size": BLOCK_SIZE,
            "additional_config": {"splice": {"in_flight_ms": 10_000}},
        }
        with open_engine(directory, compilation_config=dict(CAPTURE_SIZES), **options) as llm:
            yield llm

    @pytest.fixture
    def runner(self, llm):
        """Return the engine's model runner."""
        return get_worker(llm).model_runner

    def generate_and_count(self, llm, options=GREEDY):
        """Return six tokens of one request, and how many full steps produced them."""
        before = get_report(llm)["steps"]["whole"]
        (tokens,) = generate_tokens(llm, create_prompts(5), 6, options)
        drain_engine(llm)
        return tokens, get_report(llm)["steps"]["whole"] - before

    @pytest.mark.parametrize("name", CHANGES)
    def test_a_change_applies_until_it_is_undone(self, llm, runner, name):
        expected = self.generate_and_count(llm)
        assert expected[1] == 5
        with CHANGES[name](runner):
            assert self.generate_and_count(llm) == ([FORCED_TOKEN] * 6, 0)
        assert self.generate_and_count(llm) == expected

    def test_a_changed_logits_scale_applies(self, llm, runner, log):
        with patch.object(runner.model.logits_processor, "scale", -1.0):
            tokens, num_full_steps = self.generate_and_count(llm)
            expected, _ = self.generate_and_count(llm, GREEDY | FORCE_FALLBACK)
        assert (tokens, num_full_steps) == (expected, 0)
        assert "LogitsProcessor.scale" in log.text
        assert get_report(llm)["steps"]["ordinary"][FallbackReason.CHANGED_CODE] >= 12

    def test_a_patched_function_that_the_sampler_calls_applies(self, llm):
        def sample_constant(logits, *args, **kwargs):
            return torch.full((len(logits),), FORCED_TOKEN, device=logits.device)

        with patch.object(sampler_module, "gumbel_sample", sample_constant):
            assert self.generate_and_count(llm, {"seed": 1}) == ([FORCED_TOKEN] * 6, 0)

    def test_a_patched_base_class_method_of_the_sampler_applies(self, llm):
        def sample_constant(sampler, logits, *args):
            return torch.full((len(logits),), FORCED_TOKEN, device=logits.device), logits

        with patch.object(sampler_module.Sampler, "_sample_random", sample_constant):
            assert self.generate_and_count(llm, {"seed": 1}) == ([FORCED_TOKEN] * 6, 0)

    def test_a_hook_on_the_model_sees_a_prefill_that_has_a_graph(self, llm, runner):
        token_counts = []
        with runner.model.register_forward_hook(lambda *args: token_counts.append(len(args[2]))):
            self.generate_and_count(llm)
        assert token_counts == [5, 1, 1, 1, 1, 1]
        assert self.generate_and_count(llm)[1] == 5

    def test_an_unrelated_attribute_keeps_full_steps(self, llm, runner):
        with patch.object(runner.model, "weight_version", 3, create=True):
            assert self.generate_and_count(llm)[1] == 5

    def test_a_change_reaches_a_multi_step_batch_of_running_requests(self, llm, runner):
        """No worker call is made, and the scheduler has seen only full steps of the batch."""
        batch, original = create_prompts(5, 14), runner.model.logits_processor.scale
        options = [{"seed": 1, "frequency_penalty": 1, "logprobs": 2}, GREEDY]

        def generate_with_change(change, *, from_step):
            execute_model, steps, step_counts = runner.execute_model, [], []

            def execute_and_count(scheduled, *args, **kwargs):
                count = max(scheduled.num_scheduled_tokens.values(), default=0)
                if count and sum(steps) >= from_step:
                    change()
                    step_counts.append(count)
                steps.append(1 if scheduled.scheduled_new_reqs else count)
                return execute_model(scheduled, *args, **kwargs)

            with (
                patch.object(runner, "execute_model", execute_and_count),
                patch("vllm_plugin.steps.step_budget.HOST_MARGIN", 1e6),
            ):
                completions = generate_completions(llm, batch, 60, *options)
                drain_engine(llm)
            runner.model.logits_processor.scale = original
            logprobs = list(map(summarize_logprobs, completions[0].logprobs))
            return [list(each.token_ids) for each in completions], logprobs, step_counts

        def negate_scale():
            runner.model.logits_processor.scale = -1.0

        *actual, step_counts = generate_with_change(negate_scale, from_step=3 + MAX_STEPS)
        assert step_counts[0] == MAX_STEPS and step_counts[-1] == 1
        options[1] = GREEDY | FORCE_FALLBACK
        *expected, step_counts = generate_with_change(negate_scale, from_step=3 + MAX_STEPS)
        assert set(step_counts) == {1}
        assert actual == expected
        assert expected[0] != generate_tokens(llm, batch, 60, *options)

    def test_a_worker_call_reaches_running_requests(self, llm, runner):
        params = SamplingParams(max_tokens=80, ignore_eos=True, seed=0)
        (tokens,) = generate_with_update(
            llm, create_prompts(5), params, lambda: llm.apply_model(mask_logits)
        )
        del runner.model.compute_logits
        assert max(tokens[:4]) >= 16 > max(tokens[-30:])


def test_a_hook_from_before_capture_runs_at_every_step(directory, monkeypatch):
    calls, initialize = [], LogitsProcessor.__init__

    def initialize_with_hook(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        self.register_forward_hook(lambda *args: calls.append(1))

    monkeypatch.setattr(LogitsProcessor, "__init__", initialize_with_hook)
    with open_engine(directory) as llm:
        calls.clear()
        generate_tokens(llm, create_prompts(5), 4)
        assert get_report(llm)["steps"]["ordinary"] == {FallbackReason.LOGITS_HOOKS: 4}
    assert len(calls) == 4

"""Full steps and fallback steps with the CUDA worker, against vLLM's own sampler."""

import copy
import functools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor as LogitsLayer
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample import sampler as vllm_sampler
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.support.broken_graphs import assert_serves_with_fallback_steps, capture_with_stale_slots
from tests.support.cache_corruption import get_warnings
from tests.support.engines import (
    GREEDY,
    assert_greedy_decoding,
    create_prompts,
    generate_completions,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.models import VOCAB_SIZE
from tests.support.traffic import count_steps, save_tokenizer
from vllm_plugin.devices.cuda import runner as cuda_runner
from vllm_plugin.devices.cuda import sampler as fused_sampler
from vllm_plugin.devices.cuda.kernels.sampler import sample
from vllm_plugin.devices.cuda.runner import CudaModelRunner
from vllm_plugin.devices.cuda.sampler import FusedSampler
from vllm_plugin.devices.cuda.sampler_check import check_fused_sampler
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.graph_manager import StepDescriptor
from vllm_plugin.steps.static_sampler import SamplerFeatures

SHAPE = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 112}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
OPTIONS = {"dtype": "float16", "max_num_batched_tokens": 20, "max_num_seqs": 4, "max_model_len": 48}
OPTIONS |= {"block_size": 16, "kernel_config": {"enable_jit_warmup": False}}
OPTIONS |= {"skip_tokenizer_init": False, "enable_prefix_caching": False}
CAPTURE_SIZES = {"decode_cudagraph_capture_request_sizes": [4]}
CAPTURE_SIZES |= {"prefill_cudagraph_capture_token_sizes": [20]}
NEW_TOKENS = 4
FILTERS = {"seed": 2, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1}
BATCHES = {
    "filters": [FILTERS | {"logprobs": 5}, {"seed": 1}, GREEDY | {"logprobs": 0}],
    "penalties": [
        GREEDY | {"allowed_token_ids": [5, 6, 7], "frequency_penalty": 2, "logprobs": 20},
        {"seed": 3, "logit_bias": {9: 50}, "min_tokens": 3, "stop_token_ids": [9]},
    ],
}
SAMPLER_KERNELS = ["scan_logits_kernel", "select_tokens_kernel", "finish_sampling_kernel"]
NEUTRAL_VALUES = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL_VALUES |= dict.fromkeys(["presence_penalty", "frequency_penalty", "num_logit_bias"], 0)
NEUTRAL_VALUES |= dict.fromkeys(["num_allowed_token_ids", "num_stop_token_ids"], 0)
FALLBACK_REQUEST = FILTERS | {"logprobs": 21, "logit_bias": {8: 3}}
SPLIT_BATCHES = {
    "bad words": [
        FILTERS | {"bad_words": ["<9>"], "logit_bias": {9: 50, 8: 3}, "presence_penalty": 1},
        GREEDY | {"logprobs": 2},
    ],
    "structured output": [
        GREEDY,
        FILTERS | {"structured_outputs": StructuredOutputsParams(regex="(<[2-9]>){9}")},
        GREEDY | {"structured_outputs": StructuredOutputsParams(regex="(<1.>){9}"), "logprobs": 2},
    ],
}


@contextmanager
def start_engine(model, interpreted, settings=(), architecture="qwen3", shape=(), **options):
    """Yield an engine with the CUDA worker, on a GPU or else in Triton's interpreter."""
    save_tokenizer(directory := model(architecture, **SHAPE | dict(shape)))
    settings = {"in_flight_ms": 1e6, "kernel_selection": "plugin"} | dict(settings)
    options |= {
        "compilation_config": dict(CAPTURE_SIZES),
        "additional_config": {"splice": settings},
    }
    with ExitStack() as stack:
        if interpreted:
            stack.enter_context(use_cuda_worker_on_cpu())
            stack.enter_context(emulate_hopper_graphs())
        yield stack.enter_context(open_engine(directory, **OPTIONS | options))


def generate_results(llm, batch, prompts=None):
    """Return each request's tokens, and at each position the token's rank and the logprobs."""

    def summarize(entries):
        (sampled, entry), *_ = entries.items()
        values = sorted(each.logprob for each in entries.values())
        # Tokens with equal logprobs may be listed in any order.
        rank = entry.rank if values.count(entry.logprob) == 1 else 0
        return sampled, rank, entry.logprob, *values

    prompts = prompts or create_prompts(*[2] * len(batch))
    completions = generate_completions(llm, prompts, NEW_TOKENS, *batch)
    return [
        (list(each.token_ids), [summarize(entries) for entries in each.logprobs or ()])
        for each in completions
    ]


def assert_results_match(actual, expected):
    """Assert that two results of `generate_results` have equal tokens and close logprobs."""
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(
        actual, expected, strict=True
    ):
        assert tokens == expected_tokens
        assert logprobs == [pytest.approx(each, abs=1e-4) for each in expected_logprobs]


def spy_on_fused_sampler():
    """Return a context with a mock that counts the fused sampler's launches outside graphs."""
    return patch.object(sample, "finish_sampling_kernel", wraps=sample.finish_sampling_kernel)


@contextmanager
def assert_fused_calls(count):
    """Assert that the block launches the fused sampler `count` times outside graphs."""
    with spy_on_fused_sampler() as spy:
        yield
    assert spy.call_count == count


@contextmanager
def use_vllm_sampler():
    """Patch vLLM's sampler, so that it serves. Its torch filter needs no build."""
    with (
        patch.object(vllm_sampler, "apply_top_k_top_p", apply_top_k_top_p_pytorch),
        assert_fused_calls(0),
    ):
        yield


def ignore_parameter(name, neutral_value):
    """Give the fused sampler the defect of reading `neutral_value` for the parameter `name`."""
    launch_kernels = FusedSampler.launch_kernels

    def launch_without(sampler, logits, req_indices, positions, parameters, *args, **options):
        neutral = torch.full((16,), neutral_value, device=logits.device)
        dtype = torch.int32 if name == "top_k" or name.startswith("num_") else torch.float32
        parameters = parameters | {name: neutral.to(dtype)}
        return launch_kernels(sampler, logits, req_indices, positions, parameters, *args, **options)

    return patch.object(FusedSampler, "launch_kernels", launch_without)


def count_step_graphs(llm):
    """Return the number of captured full-step graphs that contain a sampler."""
    graphs = get_worker(llm).model_runner.cudagraph_manager.graphs
    steps = [graph for graph in graphs if isinstance(graph, StepDescriptor)]
    return sum(SamplerFeatures.SPLIT not in step.sampler_features for step in steps)


@pytest.mark.slow
def test_a_broken_graph_is_caught_at_start_up(model, interpreted, log):
    with capture_with_stale_slots(CudaModelRunner), start_engine(model, interpreted) as llm:
        assert_serves_with_fallback_steps(llm, log, tolerance=0.02)


class EvenTokenProcessor(LogitsProcessor):
    """A custom logits processor that allows only even token IDs."""

    def __init__(self, config, requests):
        pass

    def add_request(self, index, params):
        """Return True: the processor applies to every request."""
        return True

    def apply(self, logits, context):
        """Mask the odd columns."""
        logits[:, 1::2] = -torch.inf
        return logits


@pytest.mark.slow
def test_custom_processors_and_thinking_budgets_precede_the_fused_filter(model, interpreted):
    markers = {"reasoning_start_str": "<4>", "reasoning_end_str": "<7>"}
    options = {"logits_processors": [EvenTokenProcessor], "reasoning_config": markers}
    batch = [FILTERS | {"logprobs": 2}, FILTERS | {"thinking_token_budget": 1}]
    with start_engine(model, interpreted, **options) as llm:
        with assert_fused_calls(NEW_TOKENS):
            actual = generate_results(llm, batch, prompts=[[5, 6], [5, 4]])
        with use_vllm_sampler():
            assert_results_match(actual, generate_results(llm, batch, prompts=[[5, 6], [5, 4]]))
    (first, _), (second, _) = actual
    assert [token for token in first + second if token % 2] == [7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "shape", "min_eager_step_size"),
    [
        ("qwen3", {"vocab_size": VOCAB_SIZE + 5}, 5),
        ("granite", {"logits_scaling": 0.5}, 5),
        ("qwen3", {}, 4),
    ],
    ids=["padded vocabulary", "scaled logits", "stages outside the graph"],
)
def test_full_steps_with_fused_attention(
    model, interpreted, architecture, shape, min_eager_step_size
):
    with (
        patch.object(cuda_runner, "MIN_EAGER_STEP_SIZE", min_eager_step_size),
        start_engine(model, interpreted, (), architecture, shape) as llm,
    ):
        with count_steps(llm) as counts:
            assert_greedy_decoding(llm, create_prompts(14, 1, 5), 4, tolerance=0.02)
            actual = generate_results(llm, BATCHES["filters"])
        assert counts == {FallbackReason.PREFILL: 2, "whole": 3 + NEW_TOKENS - 1}
        assert count_step_graphs(llm) == (min_eager_step_size > 4)
        with use_vllm_sampler():
            assert_results_match(actual, generate_results(llm, BATCHES["filters"]))


@pytest.mark.slow
def test_a_broken_sampler_is_caught_at_start_up(model, interpreted, log):
    with ignore_parameter("top_p", 1), start_engine(model, interpreted) as llm:
        with count_steps(llm) as counts:
            actual = generate_results(llm, [FILTERS])
        with use_vllm_sampler():
            assert_results_match(actual, generate_results(llm, [FILTERS]))
        steps = get_report(llm)["steps"]
        assert (steps["sampler"], counts["whole"], count_step_graphs(llm)) == ("vllm", 3, 2)
    assert steps["sampler_fallback_reason"].startswith("a failed self-check")
    assert sum("fused sampler" in message for message in get_warnings(log)) == 1


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model, interpreted):
        """Yield an engine with vLLM's attention, which needs its metadata in every step."""
        with start_engine(model, interpreted, {"disabled_rules": "rope_attention"}) as llm:
            yield llm

    def test_one_graph_a_size_passed_its_self_check(self, llm):
        steps = get_report(llm)["steps"]
        assert (steps["self_check_error"], steps["captured_sizes"]) == (None, [4])
        assert (steps["sampler"], steps["sampler_fallback_reason"]) == ("splice", None)
        assert count_step_graphs(llm) == 1

    @pytest.mark.parametrize(
        ("name", "neutral_value"),
        [
            ("top_k", VOCAB_SIZE),
            *[pytest.param(*each, marks=pytest.mark.slow) for each in NEUTRAL_VALUES.items()],
        ],
    )
    def test_the_self_check_finds_an_ignored_parameter(self, llm, name, neutral_value):
        runner = get_worker(llm).model_runner
        with ignore_parameter(name, neutral_value):
            assert check_fused_sampler(runner.vllm_config, runner.device).startswith("ValueError")

    def test_a_sampler_that_is_already_patched_is_not_converted(self, llm):
        sampler = copy.copy(get_worker(llm).model_runner.sampler)
        assert "of its own" in fused_sampler.get_sampler_fallback_reason(sampler)
        sampler.__class__ = vllm_sampler.Sampler
        assert fused_sampler.get_sampler_fallback_reason(sampler) is None
        wrapper = functools.wraps(vllm_sampler.gumbel_sample)(lambda *args: None)
        with patch.object(vllm_sampler, "gumbel_sample", wrapper):
            assert "gumbel_sample" in fused_sampler.get_sampler_fallback_reason(sampler)

    def test_the_lm_head_reduces_only_logits_that_nothing_changes(self, llm):
        runner = get_worker(llm).model_runner
        model, processor = runner.model, runner.model.logits_processor
        hidden_states = model.lm_head.weight[:4]
        assert runner._can_fuse_maxima(hidden_states)
        for owner, name, value in [
            (processor, "scale", 2.0),
            (processor, "soft_cap", 30.0),
            (processor, "kernel", None),
            (LogitsLayer, "_get_logits", lambda *args: None),
            (runner, "masked_token_ids", torch.tensor([3])),
            (model, "compute_logits", lambda x: 2 * processor(model.lm_head, x)),
        ]:
            with patch.object(owner, name, value):
                assert not runner._can_fuse_maxima(hidden_states), name

    def test_a_padded_batch_crosses_into_a_new_block(self, llm, interpreted):
        with count_steps(llm) as counts:
            assert_greedy_decoding(llm, create_prompts(12, 1, 5), 8, tolerance=0.02)
        assert counts["whole"] == 7
        if interpreted:
            assert interpreted.launches[-4:] == ["_lm_head_kernel", *SAMPLER_KERNELS]

    @pytest.mark.parametrize("name", BATCHES)
    def test_tokens_and_logprobs_are_those_of_vllm(self, llm, name):
        with count_steps(llm) as counts:
            actual = generate_results(llm, BATCHES[name])
        assert counts == {FallbackReason.PREFILL: 1, "whole": NEW_TOKENS - 1}
        runner = get_worker(llm).model_runner
        with runner.enter_self_check(False, barrier=None), assert_fused_calls(NEW_TOKENS):
            assert_results_match(generate_results(llm, BATCHES[name]), actual)
        with use_vllm_sampler():
            assert_results_match(actual, generate_results(llm, BATCHES[name]))

    def test_a_fallback_step_ends_in_the_fused_filter(self, llm):
        with count_steps(llm) as counts, assert_fused_calls(NEW_TOKENS):
            actual = generate_results(llm, [FALLBACK_REQUEST])
        assert counts[FallbackReason.LOGPROBS] == NEW_TOKENS - 1
        with use_vllm_sampler():
            assert_results_match(actual, generate_results(llm, [FALLBACK_REQUEST]))

    @pytest.mark.parametrize("name", SPLIT_BATCHES)
    def test_a_split_step_ends_in_the_fused_sampler(self, llm, name):
        with count_steps(llm) as counts, spy_on_fused_sampler() as spy:
            actual = generate_results(llm, SPLIT_BATCHES[name])
        assert spy.call_count == counts.total()  # A request may wait for its grammar's compilation.
        assert counts.keys() == {FallbackReason.PREFILL, "whole"}
        with use_vllm_sampler():
            assert_results_match(actual, generate_results(llm, SPLIT_BATCHES[name]))

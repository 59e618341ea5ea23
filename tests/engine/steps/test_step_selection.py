"""Which batches take full steps, how many steps a batch gets, and the host's work per step."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from vllm import SamplingParams
from vllm.logger import _print_warning_once
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tests.support.engines import (
    FORCE_FALLBACK,
    assert_greedy_decoding,
    create_prompts,
    generate_completions,
    generate_tokens,
    get_report,
    get_scheduler,
    open_engine,
)
from tests.support.models import compute_reference_logprobs
from tests.support.traffic import (
    BLOCK_SIZE,
    CAPTURE_SIZES,
    count_steps,
    drain_engine,
    save_tokenizer,
)
from vllm_plugin.devices.cpu.attention import PagedAttentionBackend, PagedMetadataBuilder
from vllm_plugin.devices.cpu.graphs import RecordedGraph
from vllm_plugin.steps import SCHEDULER_CLASS_NAME
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.multi_step import get_num_steps
from vllm_plugin.steps.step_budget import MAX_STEPS

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="inspects the CPU's graphs")


@pytest.fixture(scope="module")
def directory(model):
    """Return the directory of a two-layer model with a tokenizer."""
    directory = model("qwen3", num_hidden_layers=2)
    save_tokenizer(directory)
    return directory


@contextmanager
def record_batches(llm):
    """Yield a list of `(num_steps, num_waiting)`, with an entry for each scheduled batch."""
    scheduler, batches = get_scheduler(llm), []
    schedule = scheduler.schedule

    def schedule_and_record(*args):
        _, waiting = scheduler.get_request_counts()
        scheduled = schedule(*args)
        if scheduled.total_num_scheduled_tokens:
            batches.append((get_num_steps(scheduled), waiting))
        return scheduled

    # Make the host the bottleneck, which on a GPU it need not be.
    with (
        patch.object(scheduler, "schedule", schedule_and_record),
        patch("vllm_plugin.steps.step_budget.HOST_MARGIN", 1e6),
    ):
        yield batches


class HostCallRecorder(TorchDispatchMode):
    """Records each op that does more than create a view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        # An op that may return a view can also copy.
        if not op.is_view or _get_addresses(result) != _get_addresses(args[0]):
            self.calls.append(op.overloadpacket.__name__)
        return result


def _get_addresses(tensors):
    """Return the storage addresses of `tensors`."""
    return {tensor.untyped_storage().data_ptr() for tensor in tree_leaves(tensors)}


def test_fallback_reasons_keep_their_public_report_keys():
    assert {reason.name: reason.value for reason in FallbackReason}.items() >= {
        "PREFILL": "a prefill",
        "BATCH_SIZE": "a batch size without a graph",
        "LOGPROBS": "log-probabilities",
        "LOGITS_PROCESSORS": "custom logits processors",
        "ATTENTION_METADATA": "attention that the host plans for each step",
        "LOGITS_HOOKS": "hooks on the logits",
        "LOGITS_USE_HOST": "logits that the host helps to compute",
        "SELF_CHECK_FAILED": "a failed self-check",
        "CHANGED_CODE": "a model or sampler that was changed",
    }.items()


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, directory):
        """Yield an engine whose multi-step batches are not limited by `in_flight_ms`."""
        options = {"skip_tokenizer_init": False, "block_size": BLOCK_SIZE, "max_num_seqs": 10}
        options["additional_config"] = {"splice": {"in_flight_ms": 10_000}}
        with open_engine(directory, compilation_config=dict(CAPTURE_SIZES), **options) as llm:
            yield llm

    def test_the_report_lists_the_captured_sizes(self, llm):
        assert get_report(llm)["steps"]["captured_sizes"] == [1, 3, 8]

    def test_greedy_tokens_match_transformers(self, llm):
        with count_steps(llm) as counts:
            assert_greedy_decoding(llm, create_prompts(5, 14, 31, 9), 40)
        assert counts == {FallbackReason.PREFILL: 1, "whole": 39}

    @pytest.mark.parametrize(
        ("options", "path"),
        [
            ({}, "whole"),
            ({"temperature": 0.7, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "seed": 3}, "whole"),
            ({"repetition_penalty": 1.2, "min_tokens": 4, "logit_bias": {5: 1}}, "whole"),
            ({"prompt_logprobs": 1}, "whole"),
            ({"logprobs": 20}, "whole"),
            ({"logprobs": 21}, FallbackReason.LOGPROBS),
            ({"logprob_token_ids": [5, 6]}, FallbackReason.LOGPROBS),
            ({"bad_words": ["<9>"]}, "whole"),
        ],
    )
    def test_one_request_can_make_the_batch_fall_back(self, llm, options, path):
        with count_steps(llm) as counts:
            generate_tokens(llm, create_prompts(4, 6), 6, {"temperature": 0}, options)
        assert counts == {FallbackReason.PREFILL: 1, path: 5}

    def test_structured_output_takes_full_steps(self, llm):
        grammar = StructuredOutputsParams(regex="(<5><6>){9}")
        with count_steps(llm) as counts:
            (tokens,) = generate_tokens(llm, create_prompts(4), 6, {"structured_outputs": grammar})
        assert tokens == [5, 6] * 3
        assert counts == {FallbackReason.PREFILL: 1, "whole": 5}

    def test_the_graph_is_selected_again_when_the_batch_changes(self, llm):
        batch = create_prompts(*[3] * 9)
        options = [{"max_tokens": 4}, {"max_tokens": 9} | FORCE_FALLBACK, *[{}] * 7]
        with count_steps(llm) as counts:
            generate_tokens(llm, batch, 20, *options)
        assert counts == {FallbackReason.PREFILL: 1, FallbackReason.LOGPROBS: 8, "whole": 11}
        with count_steps(llm) as counts:
            generate_tokens(llm, batch, 3)
        assert counts == {FallbackReason.PREFILL: 1, FallbackReason.BATCH_SIZE: 2}

    def test_the_step_count_grows_and_stops_at_max_tokens(self, llm):
        with record_batches(llm) as batches:
            generate_tokens(llm, create_prompts(9), 3 + 2 * MAX_STEPS + 5)
        # The third is scheduled before the second, the first full step, has returned.
        assert [steps for steps, _ in batches] == [1, 1, 1, MAX_STEPS, MAX_STEPS, 5]

    def test_batches_have_one_step_while_a_request_waits(self, llm):
        with (
            patch.object(get_scheduler(llm), "max_num_active_reqs", 3),
            record_batches(llm) as batches,
        ):
            generate_tokens(llm, create_prompts(4, 4, 4, 4), 30)
        assert {steps for steps, waiting in batches if waiting} == {1}
        assert max(batches) == (MAX_STEPS, 0)

    def test_a_stop_string_limits_batches_to_one_step(self, llm):
        with record_batches(llm) as batches, count_steps(llm) as counts:
            generate_tokens(llm, create_prompts(4, 4), 12, {}, {"stop": "never"})
        assert batches[1:] == [(1, 0)] * 11
        assert counts["whole"] == 11

    def test_blocks_are_allocated_and_cached_only_at_a_block_boundary(self, llm):
        coordinator = get_scheduler(llm).kv_cache_manager.coordinator

        def count_cache_calls(new_tokens):
            with patch.object(coordinator, "cache_blocks", wraps=coordinator.cache_blocks) as spy:
                # Allocation and caching both make this call. A stop string forces single steps.
                generate_tokens(llm, create_prompts(2), new_tokens, {"stop": "never"})
                drain_engine(llm)
            return spy.call_count

        assert (
            count_cache_calls(5)
            == count_cache_calls(BLOCK_SIZE - 3)
            < count_cache_calls(BLOCK_SIZE + 5)
        )

    def test_the_prefix_cache_ends_at_a_stop_token(self, llm):
        (prompt,) = create_prompts(BLOCK_SIZE + 4)
        (all_tokens,) = generate_tokens(llm, [prompt], 60, {"seed": 1})
        # Late in a multi-step batch that reaches a third block, with another batch in flight.
        stop_index = next(
            n for n in range(BLOCK_SIZE - 2, BLOCK_SIZE + 2) if all_tokens.index(all_tokens[n]) == n
        )
        drain_engine(llm)
        assert llm.reset_prefix_cache()
        with record_batches(llm) as batches:
            stop = {"seed": 1, "stop_token_ids": [all_tokens[stop_index]]}
            assert generate_tokens(llm, [prompt], 60, stop) == [all_tokens[: stop_index + 1]]
        assert len(prompt) + sum(steps for steps, _ in batches) > 3 * BLOCK_SIZE
        longer = {"prompt_token_ids": prompt + all_tokens}
        (output,) = llm.generate(longer, SamplingParams(max_tokens=1), use_tqdm=False)
        assert output.num_cached_tokens == 2 * BLOCK_SIZE
        assert_greedy_decoding(llm, [prompt + all_tokens[:30]], 5)

    def test_logprobs_of_a_multi_step_batch_end_at_a_stop_token(self, llm, directory):
        prompts, options = create_prompts(5, 9), {"seed": 1, "logprobs": 3}
        all_tokens, _ = generate_tokens(llm, prompts, 30, options, options)
        stop_index = next(n for n in range(8, 14) if all_tokens.index(all_tokens[n]) == n)
        stop = options | {"stop_token_ids": [all_tokens[stop_index]]}
        with record_batches(llm) as batches:
            stopped, other = generate_completions(llm, prompts, 30, stop, {"seed": 2})
        assert max(batches) == (MAX_STEPS, 0)
        assert (list(stopped.token_ids), other.logprobs) == (all_tokens[: stop_index + 1], None)
        reference = compute_reference_logprobs(directory, prompts[0] + all_tokens[:stop_index])
        positions = zip(stopped.token_ids, stopped.logprobs, reference[4:], strict=True)
        for token, entries, expected in positions:
            assert entries.keys() == {token, *expected.topk(3).indices.tolist()}
            for token_id, entry in entries.items():
                assert entry.logprob == pytest.approx(expected[token_id].item(), abs=5e-3)
                assert abs(entry.rank - (expected >= expected[token_id]).sum()) <= 1

    @cpu_only
    @pytest.mark.parametrize("num_reqs", [1, 7])
    def test_the_host_makes_two_calls_a_step(self, llm, num_reqs):
        host, replay = HostCallRecorder(), RecordedGraph.replay

        def record_replay(graph):
            host.calls.append("replay")
            with _disable_current_modes():
                replay(graph)

        def count_calls(new_tokens, options):
            host.calls.clear()
            with host, patch.object(RecordedGraph, "replay", record_replay):
                generate_tokens(
                    llm, create_prompts(*[2] * num_reqs), new_tokens, *[options] * num_reqs
                )
            return Counter(host.calls)

        # Ten more steps, within one block.
        full, fallback = (
            count_calls(14, options) - count_calls(4, options)
            for options in ({"top_p": 0.9}, FORCE_FALLBACK)
        )
        assert full == {"replay": 10, "to": 10}
        assert fallback.total() > 10 * 100

    @cpu_only
    def test_a_mixed_batch_is_one_graph(self, llm):
        spy = {"autospec": True, "side_effect": RecordedGraph.replay}
        with patch.object(RecordedGraph, "replay", **spy) as replay:
            assert_greedy_decoding(llm, create_prompts(20, 1, 7), 1)
        assert replay.call_count == 1

    def test_nothing_is_compiled_after_start_up(self, llm):
        assert get_report(llm)["built_after_ready"] == {}


class IdentityProcessor(LogitsProcessor):
    """A custom logits processor that returns its input."""

    def __init__(self, config, requests):
        pass

    def add_request(self, index, params):
        """Return True: the processor applies to every request."""
        return True

    def apply_staged_writes(self):
        """Do nothing: the processor has no state."""

    def apply(self, logits, context):
        """Return `logits` unchanged."""
        return logits


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}, "whole"),
        ({"compilation_config": {"cudagraph_mode": "FULL"}, "async_scheduling": False}, "whole"),
        ({"enforce_eager": True}, "cudagraph_mode NONE"),
        ({"logits_processors": [IdentityProcessor]}, FallbackReason.LOGITS_PROCESSORS),
    ],
    ids=["not compiled", "FULL mode, synchronous", "eager", "logits processor"],
)
def test_the_engine_configuration_selects_the_path(directory, options, path):
    with open_engine(directory, **options) as llm, count_steps(llm) as counts:
        assert_greedy_decoding(llm, create_prompts(5, 3, 9), 6)
        assert (get_report(llm)["steps"]["captured_sizes"] != []) == (path == "whole")
    assert counts[path] == (5 if path == "whole" else 6)


@cpu_only
def test_attention_that_wraps_a_builder_is_not_captured(directory, monkeypatch):
    class WrappingBuilder(PagedMetadataBuilder):
        """Overrides `build`, and inherits the on-device metadata update."""

        def build(self, *args, **kwargs):
            return super().build(*args, **kwargs)

    monkeypatch.setattr(
        PagedAttentionBackend, "get_builder_cls", staticmethod(lambda: WrappingBuilder)
    )
    with open_engine(directory) as llm, count_steps(llm) as counts:
        generate_tokens(llm, create_prompts(5), 3)
    assert counts == {FallbackReason.ATTENTION_METADATA: 3}


def test_logits_that_need_the_host_are_not_captured(directory, monkeypatch, log):
    compute_logits = Qwen3ForCausalLM.compute_logits

    def compute_with_list_index(model, hidden_states):
        logits = compute_logits(model, hidden_states)
        logits[:, [0, 1]] = -1e4
        return logits

    monkeypatch.setattr(Qwen3ForCausalLM, "compute_logits", compute_with_list_index)
    with open_engine(directory) as llm, count_steps(llm) as counts:
        generate_tokens(llm, create_prompts(5), 3)
    assert counts == {FallbackReason.LOGITS_USE_HOST: 3}
    assert FallbackReason.LOGITS_USE_HOST in log.text


def test_only_a_user_defined_scheduler_causes_the_custom_scheduler_warning(configure, log):
    scheduler_config = configure().scheduler_config
    assert scheduler_config.scheduler_cls == SCHEDULER_CLASS_NAME
    # vLLM logs the warning once per process, so an earlier engine would hide it.
    _print_warning_once.cache_clear()
    log.clear()
    scheduler_config.get_scheduler_cls()
    assert log.messages == []
    scheduler_config.scheduler_cls = object
    scheduler_config.get_scheduler_cls()
    assert [record.args for record in log.records] == [(object,)]

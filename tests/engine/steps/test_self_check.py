"""The start-up check detects broken full-step graphs, and passes correct ones."""

import random
import re
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.broken_graphs import assert_serves_with_fallback_steps, capture_with_stale_slots
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.traffic import BLOCK_SIZE, CAPTURE_SIZES
from vllm_plugin.steps.code_monitor import CodeMonitor
from vllm_plugin.steps.self_check import KV_RTOL, assert_kv_close, check_full_steps, plan_cases


@pytest.fixture(scope="module")
def directory(model):
    """Return the directory of a two-layer model."""
    return model("qwen3", num_hidden_layers=2)


@contextmanager
def run_after_each_replay(runner, action, size=None):
    """Call `action(runner)` after each replay of a full-step graph, or of those of `size`."""
    manager = runner.cudagraph_manager
    replay_full_step = manager.replay_full_step

    def replay_and_act(graph):
        replay_full_step(graph)
        if size in (None, graph.num_tokens):
            action(runner)

    with patch.object(manager, "replay_full_step", replay_and_act):
        yield


@contextmanager
def modify_weight(runner, name, modify):
    """Apply `modify` to the parameter `name` in place, and restore it on exit."""
    weight = runner.model.get_parameter(name).data
    original = weight.clone()
    modify(weight)
    try:
        yield
    finally:
        weight.copy_(original)


def raise_error(runner):
    """Raise as a failed kernel launch does."""
    raise RuntimeError("the launch failed")


def corrupt_written_slot(runner, row):
    """Negate what the last layer wrote for `row`."""
    block, offset = divmod(int(runner.block_tables.slot_mappings[0, row]), BLOCK_SIZE)
    runner.kv_caches[-1][block, :, offset].neg_()


def corrupt_new_block(runner):
    """Negate the written KV slot, once the first request has reached its second block."""
    if runner.input_buffers.positions[0] > BLOCK_SIZE:
        corrupt_written_slot(runner, 0)


def decrement_total_len(runner):
    """Subtract 1 from the only request's `total_len` on the device."""
    (req_index,) = runner.req_states.index_to_req_id
    runner.req_states.total_len.gpu[req_index] -= 1


DEFECTS = {
    "positions": (lambda runner: runner.input_buffers.positions.sub_(1), "positions of step 2"),
    "seq_lens": (lambda runner: runner.input_buffers.seq_lens[:1].sub_(1), "seq_lens of step 2"),
    "request state": (decrement_total_len, "all_token_ids"),
    "next input": (lambda runner: runner.input_buffers.input_ids.fill_(7), "_token_ids"),
    "new block": (corrupt_new_block, "KV cache of model.layers.1"),
    "exception": (raise_error, "RuntimeError: the launch failed"),
}


def test_a_large_graph_is_checked_when_there_is_no_other(directory):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [48]}
    with open_engine(
        directory, compilation_config=graphs, max_num_seqs=48, block_size=BLOCK_SIZE
    ) as llm:
        assert {case.graph.num_tokens for case in plan_cases(get_worker(llm).model_runner)} == {48}
        assert get_report(llm)["steps"]["self_check_error"] is None


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, directory):
        """Yield an engine with full-step graphs of 1, 3 and 8 requests."""
        with open_engine(
            directory, compilation_config=dict(CAPTURE_SIZES), block_size=BLOCK_SIZE
        ) as llm:
            yield llm

    @pytest.fixture
    def runner(self, llm):
        """Yield the model runner in its state at start-up, when no code is monitored yet."""
        runner = get_worker(llm).model_runner
        with patch.object(runner, "code_monitor", CodeMonitor()):
            yield runner

    def test_the_check_passed_and_was_not_counted(self, llm):
        steps = get_report(llm)["steps"]
        assert (steps["self_check_error"], steps["captured_sizes"]) == (None, [1, 3, 8])
        assert (steps["whole"], steps["rounds"], steps["ordinary"]) == (0, 0, {})
        phases = [phase for phase, _, _ in get_report(llm)["timeline"]]
        assert "self_check" in phases[phases.index("capture") :]

    def test_each_sampler_has_one_request_and_a_padded_batch(self, runner):
        cases = [
            (c.graph.sampler_features, c.graph.num_tokens, len(c.prompt_lengths))
            for c in plan_cases(runner)
        ]
        for features in runner.get_sampler_variants():
            assert {(features, 1, 1), (features, 3, 2)} <= set(cases)

    def test_the_check_leaves_no_state(self, runner):
        def get_state():
            states = runner.req_states
            generators = random.getstate(), np.random.get_state()[1].tolist()
            return *generators, torch.get_rng_state().tolist(), states.free_indices.copy()

        with torch.inference_mode():
            for cache in runner.kv_caches:
                cache.zero_()
        before = get_state()
        assert check_full_steps(runner) is None
        assert get_state() == before
        assert not runner.req_states.req_id_to_index
        assert not any(cache.any() for cache in runner.kv_caches)

    @pytest.mark.parametrize("name", DEFECTS)
    def test_a_defect_is_named(self, runner, name):
        action, expected = DEFECTS[name]
        with run_after_each_replay(runner, action):
            assert expected in check_full_steps(runner)
        assert not runner.req_states.req_id_to_index

    def test_a_defect_of_the_padded_batch_is_found(self, runner):
        with run_after_each_replay(runner, lambda runner: corrupt_written_slot(runner, 1), size=3):
            assert check_full_steps(runner).startswith("graph size 3")

    @pytest.mark.parametrize("name", ["seeds", "temperature", "num_allowed_token_ids"])
    def test_a_lost_sampling_parameter_is_found(self, runner, name):
        buffers = runner.batch_buffers
        load = buffers.load_batch

        def load_without_parameter(req_indices):
            load(req_indices)
            buffers.tensors[name].zero_()

        with patch.object(buffers, "load_batch", load_without_parameter):
            assert "ValueError: tokens" in check_full_steps(runner)

    @pytest.mark.parametrize("value", [0, float("nan"), float("inf")])
    def test_ties_and_overflows_pass(self, runner, value):
        if value != 0 and torch.cuda.is_available():
            pytest.skip("with NaN logits, Triton's argmax is not bounded by this small vocabulary")
        with modify_weight(runner, "model.norm.weight", lambda weight: weight.fill_(value)):
            assert check_full_steps(runner) is None

    def test_near_ties_that_round_differently_pass(self, runner):
        """The logits of a row are equal but for noise, which differs on each fallback run."""
        sample, calls = runner.sample, []

        def sample_with_noise(hidden_states, *args):
            calls.append(1)
            return sample(hidden_states * (1 + 1e-3 * torch.randn_like(hidden_states)), *args)

        def equalize_rows(weight):
            weight.copy_(weight[:1] + 1e-7 * torch.randn_like(weight))

        torch.manual_seed(0)
        with (
            modify_weight(runner, "lm_head.weight", equalize_rows),
            patch.object(runner, "sample", sample_with_noise),
        ):
            assert check_full_steps(runner) is None
        assert len(calls) > 3 * len(plan_cases(runner))

    def test_the_engine_still_serves_full_steps(self, llm):
        before = get_report(llm)["steps"]["whole"]
        assert_greedy_decoding(llm, create_prompts(5, 14), 8)
        assert get_report(llm)["steps"]["whole"] - before == 7


def test_a_broken_graph_is_caught_at_start_up(directory, log):
    with (
        capture_with_stale_slots(),
        open_engine(directory, compilation_config=dict(CAPTURE_SIZES)) as llm,
    ):
        assert_serves_with_fallback_steps(llm, log)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 1, "load_format": "dummy", "dtype": "float16"},
        pytest.param({"max_num_seqs": 8}, marks=pytest.mark.slow),
    ],
    ids=["one request, dummy weights", "fewer blocks than requests"],
)
def test_the_check_fits_tiny_limits(directory, options, log):
    limits = {"max_model_len": BLOCK_SIZE, "block_size": BLOCK_SIZE, "num_gpu_blocks_override": 2}
    with open_engine(directory, **limits | options) as llm:
        assert plan_cases(get_worker(llm).model_runner)
        assert get_report(llm)["steps"]["self_check_error"] is None
    assert re.search("passed.* self-check", log.text)


@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    scale=st.sampled_from([1e-2, 1, 1e3]),
    slot=st.integers(0, 2),
    seed=st.integers(0, 2**16),
)
def test_kv_comparison_separates_rounding_from_a_wrong_write(dtype, scale, slot, seed):
    generator = torch.Generator().manual_seed(seed)
    expected = torch.zeros(2, BLOCK_SIZE, 64, dtype=dtype)
    expected[:, :3] = scale * torch.randn(2, 3, 64, generator=generator)
    actual = expected * (1 + 2 * torch.finfo(dtype).eps)
    expected[0, slot, 0] = float("nan")
    assert_kv_close(actual, expected, KV_RTOL, "layer")
    for value in (0, float("nan")):
        actual[:, slot] = value
        with pytest.raises(ValueError, match="KV cache of layer"):
            assert_kv_close(actual, expected, KV_RTOL, "layer")

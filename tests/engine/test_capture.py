"""Graph capture and replay through real vLLM, on CUDA graphs or on the CPU's recorded ones."""

import logging

import pytest
import torch
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from tests.support.cache_corruption import get_warnings
from tests.support.engines import (
    assert_greedy_decoding,
    assert_matches_transformers,
    assert_serves_correctly,
    compute_logprob_errors,
    count_direct_calls,
    create_prompts,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.moving_output_op import copy_to_new_address
from vllm_plugin.capture.piecewise import StaticBuffer

CAPTURE_SIZES = [4, 12, 16, 24, 76]
PIECEWISE = {"cudagraph_mode": "PIECEWISE", "prefill_cudagraph_capture_token_sizes": CAPTURE_SIZES}


@pytest.mark.parametrize(
    ("mode", "expected_sizes"),
    [
        ("NONE", []),
        ("PIECEWISE", CAPTURE_SIZES),
        ("FULL", CAPTURE_SIZES),
        ("FULL_DECODE_ONLY", [2, 8]),
        ("FULL_AND_PIECEWISE", sorted([2, 8, *CAPTURE_SIZES])),
    ],
)
def test_each_mode_replays_with_padding(model, mode, expected_sizes):
    sizes = {"decode_cudagraph_capture_request_sizes": [2, 8], "cudagraph_mode": mode}
    with open_engine(model("qwen3"), compilation_config=PIECEWISE | sizes) as llm:
        ranges = get_report(llm)["ranges"]
        assert (
            sorted(size for entry in ranges for size in entry["captured_sizes"]) == expected_sizes
        )
        assert all(entry["warmed"] for entry in ranges)
        direct_calls = count_direct_calls(llm)
        assert_matches_transformers(llm, create_prompts(70))
        assert len(direct_calls) == {"NONE": 3, "FULL_DECODE_ONLY": 1}.get(mode, 0)
        assert_serves_correctly(llm)


@pytest.mark.skipif(torch.cuda.is_available(), reason="padding is nearly free on a GPU")
def test_the_cpu_runs_a_batch_unpadded_if_its_graph_is_much_larger(model):
    sizes = {"prefill_cudagraph_capture_token_sizes": [16, 200]}
    sizes |= {"decode_cudagraph_capture_request_sizes": [12]}
    with open_engine(model("qwen3"), compilation_config=sizes) as llm:
        step_counts = get_worker(llm).report.step_counts

        def run_batch(lengths, new_tokens):
            """Return whether a graph was replayed, by the padded token count of each step."""
            step_counts.clear()
            assert_greedy_decoding(llm, create_prompts(*lengths), new_tokens)
            return {num_tokens: path != "none" for num_tokens, path in step_counts}

        assert run_batch([8], 1) == {8: False}
        assert run_batch([9], 1) == {16: True}
        assert run_batch([17], 3) == {17: False, 1: False}
        assert run_batch([39] * 5, 3) == {200: True, 12: True}


def test_padding_writes_nothing_to_the_kv_cache(model):
    with open_engine(model("qwen3"), compilation_config=PIECEWISE) as llm:
        caches = get_worker(llm).model_runner.kv_caches
        with torch.inference_mode():
            for cache in caches:
                cache.zero_()
        # The prefill is padded to 24 tokens, and the decode step to 4.
        assert_matches_transformers(llm, create_prompts(17), new_tokens=2)
        assert [cache.any(-1).any(1).sum().item() for cache in caches] == [18] * len(caches)


def test_a_new_tensor_from_a_splitting_op_is_copied_to_a_static_buffer(model, moving_mlp, log):
    with open_engine(model("qwen3"), compilation_config=PIECEWISE | moving_mlp) as llm:
        direct_calls = count_direct_calls(llm)
        assert_serves_correctly(llm)
        assert not direct_calls
    assert any("attention" in text and "splitting_ops" in text for text in get_warnings(log))


def test_a_stale_address_gives_incorrect_logprobs(model, moving_mlp, monkeypatch):
    """A control, which shows that the other tests of this module can detect a stale address."""
    with open_engine(model("qwen3"), compilation_config=PIECEWISE | moving_mlp) as llm:
        monkeypatch.setattr(StaticBuffer, "__call__", lambda buffer, tensor: tensor)
        assert compute_logprob_errors(llm, create_prompts(9)).max() > 0.1


def test_debug_logging_checks_addresses_on_every_replay(model, moving_mlp, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "vllm.splice")
    with open_engine(model("qwen3"), compilation_config=PIECEWISE | moving_mlp) as llm:
        monkeypatch.setattr(StaticBuffer, "__call__", lambda buffer, tensor: tensor)
        with pytest.raises(RuntimeError, match=r"data_ptr=0x.* data_ptr=0x"):
            compute_logprob_errors(llm, create_prompts(9))


def test_a_changed_piece_input_address_fails_start_up(model, monkeypatch):
    def forward(self, input_ids, positions, **rest):
        return self.model(input_ids, copy_to_new_address(positions), **rest)

    monkeypatch.setattr(Qwen3ForCausalLM, "forward", forward)
    with (
        pytest.raises(RuntimeError, match=r"positions.* data_ptr=0x"),
        open_engine(model("qwen3"), compilation_config=PIECEWISE),
    ):
        pass


def test_a_changed_model_input_address_fails_start_up(model, monkeypatch):
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    def prepare_inputs(state, batch, requests):
        return {"positions": copy_to_new_address(batch.positions)}

    monkeypatch.setattr(DefaultModelState, "prepare_inputs", prepare_inputs)
    with (
        pytest.raises(RuntimeError, match=r"'positions' .* data_ptr=0x"),
        open_engine(model("qwen3"), compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"}),
    ):
        pass

"""Tensor parallelism over HCCL, through vLLM's own executor."""

import subprocess
import sys

import pytest
import torch

from tests.npu.fake_cann import instruments
from tests.npu.serving import (
    MOE_SHAPE,
    TOLERANCE,
    compute_workload_error,
    needs_two_npus,
    open_npu_engine,
)
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    generate_logprobs,
    get_common_ranges,
)
from tests.support.models import LAYERS
from tests.support.w8a8 import save_w8a8
from vllm_plugin.devices.npu.generations import ATLAS_A2
from vllm_plugin.devices.npu.kernel_set import get_fused_all_reduce_threshold
from vllm_plugin.steps import SCHEDULER_CLASS_NAME

pytestmark = needs_two_npus
IS_ATLAS_A2 = bool(ATLAS_A2.match(torch.npu.get_device_name(0)))
needs_a2 = pytest.mark.skipif(not IS_ATLAS_A2, reason="only an A2 fuses the all-reduce")


def open_two_rank_engine(model_directory, mode="both", **options):
    """Return the context of an NPU engine with a tensor-parallel size of 2."""
    return open_npu_engine(model_directory, mode, tensor_parallel_size=2, **options)


def test_two_ranks_match_one_rank(model):
    # Only the first rank adds the output projection's bias.
    model_directory = model("llama", attention_bias=True)
    batches = create_prompts(70), create_prompts(5, 1, 9), create_prompts(2, 300, 140)
    with open_npu_engine(model_directory) as llm:
        one_rank_results = [generate_logprobs(llm, batch) for batch in batches]
    is_stream_limited = instruments.is_active()
    options = {"worker_cls": "tests.npu.ranks.StreamLimitedWorker"} if is_stream_limited else {}
    # With a `worker_cls`, the platform would otherwise keep vLLM's scheduler.
    with open_two_rank_engine(
        model_directory, scheduler_cls=SCHEDULER_CLASS_NAME, **options
    ) as llm:
        for batch, expected in zip(batches, one_rank_results, strict=True):
            for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(
                generate_logprobs(llm, batch), expected, strict=True
            ):
                assert tokens == expected_tokens
                assert (logprobs - expected_logprobs).abs().max() < TOLERANCE
        assert compute_workload_error(llm) < TOLERANCE
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 20, TOLERANCE)
        first, second = (report["steps"] for report in llm.collective_rpc("compile_report"))
        assert first == second
        assert first["whole"] == 19
        assert first["rounds"] < 19 or not is_stream_limited
        ranges = get_common_ranges(llm)
    # The stream limit of rank 1 removes sizes 4 and 16 on both ranks.
    assert ranges[0]["captured_sizes"] == ([2, 8, 80] if is_stream_limited else [2, 4, 8, 16, 80])
    if IS_ATLAS_A2:
        assert [(entry["start"], entry["end"]) for entry in ranges] == [(1, 80), (81, 256)]
        assert [entry["matches"]["linear_all_reduce"] for entry in ranges] == [0, 2 * LAYERS]
        assert "80" in ranges[0]["declined"]["linear_all_reduce"]


def test_sends_arrive_and_the_reduce_scatters_pass_their_self_check(tmp_path):
    command = sys.executable, "-m", "tests.npu.collective_ranks", tmp_path / "store"
    subprocess.run(command, check=True, timeout=280)


@pytest.mark.slow
@needs_a2
def test_a_self_check_failure_on_one_rank_disables_the_kernel_on_both(model):
    worker = "tests.npu.ranks.IncorrectAllReduceWorker"
    with open_two_rank_engine(model("qwen3"), "piecewise", worker_cls=worker) as llm:
        assert "self-check" in get_common_ranges(llm)[-1]["declined"]["linear_all_reduce"]
        assert compute_workload_error(llm) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "both"])
def test_moe_on_two_ranks_matches_transformers(model, mode):
    with open_two_rank_engine(model("qwen3_moe", norm_topk_prob=True, **MOE_SHAPE), mode) as llm:
        assert compute_workload_error(llm) < TOLERANCE


@pytest.mark.slow
def test_w8a8_on_two_ranks_matches_its_dequantized_weights(model, tmp_path):
    source = model("llama", attention_bias=True)
    quantized, dequantized = save_w8a8(source, tmp_path, static=True)
    with open_two_rank_engine(quantized, dtype="bfloat16") as llm:
        assert compute_workload_error(llm, dequantized) < 0.35


@pytest.mark.parametrize(
    ("device_name", "tp_size", "threshold"),
    [("Ascend910B3", 2, 40), ("Ascend910B3", 1, None), ("Ascend910_9391", 2, None)],
)
def test_the_all_reduce_is_fused_only_above_the_largest_decode_batch(
    configure, device_name, tp_size, threshold
):
    config = configure({"cudagraph_mode": "NONE"}, tensor_parallel_size=tp_size, max_num_seqs=40)
    assert get_fused_all_reduce_threshold(config, device_name) == threshold

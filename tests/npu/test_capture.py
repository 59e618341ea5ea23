"""NPU graphs through real vLLM: task updates, stream exhaustion, memory and stale addresses."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.npu.failures import count_graphs_and_failures
from tests.npu.fake_cann import instruments
from tests.npu.serving import (
    TOLERANCE,
    compute_workload_error,
    count_warnings,
    get_captured_sizes,
    needs_fake_cann,
    open_npu_engine,
)
from tests.support.engines import (
    assert_greedy_decoding,
    compute_logprob_errors,
    count_direct_calls,
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.models import LAYERS
from vllm_plugin.devices.npu import install
from vllm_plugin.devices.npu.capture_sizes import (
    get_max_graph_count,
    subsample_capture_sizes,
    subsample_evenly,
)
from vllm_plugin.devices.npu.graphs import NpuGraph
from vllm_plugin.steps import self_check

NUM_PIECES = LAYERS + 1
# The forward graph, and a full-step graph with each of five samplers.
NUM_VARIANTS = 6
MANY_SIZES = {
    "prefill_cudagraph_capture_token_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 256],
    "decode_cudagraph_capture_request_sizes": [1, 2, 4, 6, 8, 12, 16, 20],
    "compile_ranges_endpoints": [3, 20, 100],
}


def generate_greedy(llm, batch, new_tokens=12):
    """Return `new_tokens` greedy tokens for each prompt."""
    return generate_tokens(llm, batch, new_tokens, *[{"temperature": 0}] * len(batch))


def test_a_replay_without_its_task_update_gives_wrong_tokens(model, monkeypatch):
    batch = create_prompts(30, 7)
    with open_npu_engine(model("qwen3"), "full decode") as llm:
        assert compute_logprob_errors(llm, batch, 12).max() < TOLERANCE
        expected = generate_greedy(llm, batch)
        # The events are still recorded, or the replay would deadlock.
        monkeypatch.setattr(NpuGraph, "_update_task", lambda graph, task: None)
        longer = create_prompts(60, 41)
        stale = generate_greedy(llm, longer)
        monkeypatch.undo()
        updated = generate_greedy(llm, longer)
        assert generate_greedy(llm, batch) == expected
    for wrong, correct in zip(stale, updated, strict=True):
        assert wrong[0] == correct[0]  # The prefill samples this token.
        assert wrong[1:] != correct[1:]


def reject_update(graph, task):
    """Replace `NpuGraph._update_task` with a driver error."""
    raise RuntimeError("injected task update failure")


@pytest.mark.parametrize(
    ("update_task", "reason"),
    [(lambda graph, task: None, "max_abs_error"), (reject_update, "injected task update failure")],
    ids=["ignored", "rejected"],
)
def test_failing_task_updates_disable_decode_graphs(model, monkeypatch, log, update_task, reason):
    monkeypatch.setattr(NpuGraph, "_update_task", update_task)
    with open_npu_engine(model("qwen3")) as llm:
        assert count_warnings(log, reason) == 1
        assert get_captured_sizes(llm) == [4, 16, 80]
        assert compute_workload_error(llm) < TOLERANCE


@needs_fake_cann
@pytest.mark.parametrize(
    ("streams", "code", "at", "piecewise", "decode"),
    [
        (36, 207008, "end", [1, 256], [1, 6, 20]),
        (75, 207005, "begin", [1, 2, 8, 16, 64, 256], [1, 2, 4, 8, 12, 20]),
        (7, 207008, "begin", [], [20]),
        (0, 207005, "end", [], []),
    ],
    ids=["in piecewise graphs", "in decode graphs", "in the second size", "in the first graph"],
)
def test_stream_exhaustion_captures_a_subset_of_the_sizes(
    model, log, streams, code, at, piecewise, decode
):
    initial_graph_count = instruments.count_live_graphs()
    with (
        instruments.limit_resources(streams, code, at),
        open_npu_engine(model("qwen3"), compilation_config=MANY_SIZES) as llm,
    ):
        assert count_warnings(log, "streams") == count_warnings(log, piecewise, decode) == 1
        assert get_captured_sizes(llm) == sorted({*piecewise, *decode})
        graph_count = len(piecewise) * NUM_PIECES + len(decode) * NUM_VARIANTS
        assert instruments.count_live_graphs() == initial_graph_count + graph_count
        assert [entry["warmed"] for entry in get_report(llm)["ranges"]] == [True] * 4
        assert compute_workload_error(llm) < TOLERANCE
        assert get_report(llm)["built_after_ready"] == {}


@pytest.mark.slow
@needs_fake_cann
@pytest.mark.parametrize(
    ("layer_count", "tp_size"),
    [(64, 1), (12, 2), (36, 1)],
    ids=["64 layers", "two ranks", "36 layers"],
)
def test_default_graphs_of_a_deep_model_fit_in_the_streams(
    model, log, monkeypatch, layer_count, tp_size
):
    # These change no graph, and save minutes of simulated attention.
    monkeypatch.setenv("VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME", "1")
    plan_cases = self_check.plan_cases
    monkeypatch.setattr(self_check, "plan_cases", lambda runner: plan_cases(runner)[:1])
    shape = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    shape |= {"num_attention_heads": tp_size, "num_key_value_heads": tp_size}
    model_directory = model("qwen3", num_hidden_layers=layer_count, **shape)
    options = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "max_model_len": 128}
    with open_engine(
        model_directory, dtype="float16", tensor_parallel_size=tp_size, **options
    ) as llm:
        max_count = get_max_graph_count(llm.llm_engine.vllm_config.parallel_config)
        for graph_count, failure_count in llm.collective_rpc(count_graphs_and_failures):
            assert failure_count == 0
            assert 0.8 * max_count < graph_count <= max_count
        assert count_warnings(log, "HDK 25.5.1") == 1 or tp_size > 1  # Ranks have their own logs.
        assert {1, 512} < set(get_captured_sizes(llm))
        assert_greedy_decoding(llm, create_prompts(5, 40), 3, TOLERANCE)
        assert get_report(llm)["steps"]["whole"] == 2


@pytest.mark.parametrize(
    ("tp_size", "dp_size", "pp_size", "expected"),
    [(1, 1, 1, 1800), (8, 1, 1, 586), (1, 2, 1, 586), (2, 2, 1, 344), (1, 1, 2, 1720)],
)
def test_parallelism_leaves_streams_for_fewer_graphs(tp_size, dp_size, pp_size, expected):
    parallel = SimpleNamespace(
        tensor_parallel_size=tp_size, data_parallel_size=dp_size, pipeline_parallel_size=pp_size
    )
    assert get_max_graph_count(parallel) == expected


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        *((version, True) for version in ("", "24.1.rc2", "25.5.rc1", "25.5.0.b060")),
        *((version, False) for version in ("25.5.1", "25.10.0", "26.0.rc1")),
    ],
)
def test_only_a_driver_known_to_be_new_has_no_stream_limit(monkeypatch, version, expected):
    monkeypatch.setattr(install, "get_driver_version", lambda: version)
    assert install.has_stream_limit() == expected


def test_a_batch_far_below_its_captured_size_runs_without_a_graph(model):
    sizes = {"prefill_cudagraph_capture_token_sizes": [256]}
    with open_npu_engine(model("qwen3"), "piecewise", compilation_config=sizes) as llm:
        direct_calls = count_direct_calls(llm)
        assert compute_logprob_errors(llm, create_prompts(128), new_tokens=1).max() < TOLERANCE
        assert not direct_calls
        assert compute_logprob_errors(llm, create_prompts(127), new_tokens=1).max() < TOLERANCE
        assert len(direct_calls) == 1
        # The padding went to block 0, and each request's tokens to a separate block.
        for cache in get_worker(llm).model_runner.kv_caches:
            written = cache.cpu().any(-1).all(1).sum(-1).tolist()
            assert (written[0], sorted(filter(None, written[1:]))) == (128, [127, 128])


@pytest.mark.slow
@needs_fake_cann
def test_graph_memory_is_inside_the_budget(model):
    memory_bytes = 768 << 20
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.95, "max_num_seqs": 256}
    options |= {"max_num_batched_tokens": 512, "max_model_len": 512}
    sizes = {"prefill_cudagraph_capture_token_sizes": None}
    sizes |= {"decode_cudagraph_capture_request_sizes": None}
    torch.accelerator.empty_cache()
    free, capacity = torch.accelerator.get_memory_info()
    used_before = capacity - free
    with (
        instruments.limit_resources(streams=120, memory=memory_bytes + used_before),
        open_npu_engine(model("qwen3"), compilation_config=sizes, **options) as llm,
    ):
        assert max(get_captured_sizes(llm)) == 512
        assert compute_logprob_errors(llm, create_prompts(500)).max() < TOLERANCE
        torch.accelerator.empty_cache()
        free, capacity = torch.accelerator.get_memory_info()
        worker = get_worker(llm)
        # It exceeds the 5% outside the budget, so omitting it would fail the last assertion.
        assert worker.cudagraph_memory_estimate > 0.05 * capacity
        # vLLM's own profile and the graphs do not account for attention's workspace.
        profiled = worker.total_consumed + worker.peak_activation_memory
        reserved = worker.requested_memory - worker.available_kv_cache_memory_bytes - profiled
        assert reserved - worker.cudagraph_memory_estimate >= 1 << 20
        assert 0.85 * capacity < capacity - free - used_before <= 0.95 * capacity


def test_piecewise_graphs_follow_a_splitting_op_whose_output_address_changes(model, moving_mlp):
    with open_npu_engine(model("qwen3"), "piecewise", compilation_config=moving_mlp) as llm:
        direct_calls = count_direct_calls(llm)
        assert compute_logprob_errors(llm, create_prompts(5, 1, 9)).max() < TOLERANCE
        assert not direct_calls


size_lists = st.lists(st.integers(1, 512), max_size=60, unique=True).map(sorted)


@given(size_lists, st.integers(0, 70))
def test_sizes_are_subsampled_evenly_and_keep_both_ends(sizes, count):
    kept = subsample_evenly(sizes, count)
    assert len(set(kept)) == len(kept) == min(count, len(sizes))
    indices = [sizes.index(size) for size in kept]
    strides = {after - before for before, after in itertools.pairwise(indices)}
    if strides:
        assert (kept[0], kept[-1]) == (sizes[0], sizes[-1])
        assert min(strides) >= max(1, max(strides) - 1)


@given(size_lists, size_lists, st.integers(1, 90), st.integers(1, 4), st.integers(0, 3000))
def test_subsampled_sizes_are_maximal_within_the_graph_budget(
    piecewise, decode, num_pieces, num_variants, max_graphs
):
    kept_piecewise, kept_decode = subsample_capture_sizes(
        piecewise, decode, num_pieces, num_variants, max_graphs
    )
    unused_count = max_graphs - len(kept_piecewise) * num_pieces - len(kept_decode) * num_variants
    assert unused_count >= 0
    assert kept_decode == decode or unused_count < num_variants
    assert kept_piecewise == piecewise or unused_count < num_pieces

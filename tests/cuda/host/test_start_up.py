"""A CUDA start: what it imports, on which thread it compiles, and which graphs it captures."""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from vllm.v1.worker.gpu.sample import sampler

from tests.support import REPOSITORY_ROOT
from vllm_plugin.patches import unused_imports
from vllm_plugin.patches.model_inspection import call_in_fork
from vllm_plugin.patches.triton_launch import zero_new_tensors

SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}
LAYER_KERNELS = {"_one_token_kernel", "_tensor_core_kernel", "_rows_kernel"}
LAYER_KERNELS |= {"decode_kernel", "_rope_kv_write_kernel"}
MAX_REQUESTS = 64
OPTIONS = {"dtype": "float16", "max_model_len": 128, "max_num_batched_tokens": 512}
OPTIONS |= {"max_num_seqs": MAX_REQUESTS, "kv_cache_memory_bytes": 8 << 20, "block_size": 16}


def run_module(name, cache_root, *arguments, **variables):
    """Return the JSON on the last line that the module `name` of this directory prints."""
    command = sys.executable, "-m", f"tests.cuda.host.{name}", *arguments
    environment = os.environ | variables | {"VLLM_CACHE_ROOT": str(cache_root)}
    output = subprocess.check_output(command, env=environment, cwd=REPOSITORY_ROOT)
    return json.loads(output.splitlines()[-1])


def start_engine(model_directory, cache_root, **options):
    """Return the result of `start_engine.py` with two compiler threads."""
    variables = {"CUDA_VISIBLE_DEVICES": "", "VLLM_TRITON_JIT_WARMUP_NUM_THREADS": "2"}
    options = json.dumps(OPTIONS | options)
    return run_module("start_engine", cache_root, model_directory, options, **variables)


def assert_layer_kernels_are_predicted(start):
    """Assert that each variant of `LAYER_KERNELS` was compiled before tracing, and then used."""
    early, total = (
        Counter(name for name, _ in start[key] if name in LAYER_KERNELS)
        for key in ("builds_before_tracing", "builds")
    )
    assert (early, set(total)) == (total, LAYER_KERNELS)
    assert not LAYER_KERNELS.intersection(start["unused_builds"])


class TestColdStart:
    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, model, tmp_path_factory):
        """Return what a start with the default settings and an empty cache did."""
        return start_engine(model("qwen3", **SHAPE), tmp_path_factory.mktemp("cache"))

    def test_every_kernel_compiles_on_the_pool(self, start):
        names = {name for name, _ in start["builds"]}
        assert {"_post_update_kernel", "_bad_words_kernel", "_one_token_kernel"} <= names
        assert [name for name, on_main_thread in start["builds"] if on_main_thread] == []

    def test_the_layers_kernels_compile_before_tracing(self, start):
        assert_layer_kernels_are_predicted(start)

    def test_no_request_needs_vllms_top_k_top_p_kernel_or_a_late_build(self, start):
        names = {name for name, _ in start["builds"]}
        assert "select_tokens_kernel" in names
        assert not names & {"_filter_kernel", "_levels_kernel", "_gumbel_sample_kernel"}
        assert start["late_builds"] == []

    def test_a_full_step_has_five_launches_a_layer_and_seven_others(self, start):
        launches = start["step_launches"]
        # The first two are not dependent launches, as the forward pass requires.
        assert launches[:2] == ["_compute_slot_mappings_kernel", "embedding"]
        assert launches[-3:] == [
            "scan_logits_kernel",
            "select_tokens_kernel",
            "finish_sampling_kernel",
        ]
        assert len(launches) == 5 * SHAPE["num_hidden_layers"] + 7

    def test_each_decode_size_has_one_full_step_graph_and_four_have_a_split_one(self, start):
        sizes = [1, 2, 4, *range(8, MAX_REQUESTS + 1, 8)]
        assert start["graphs"]["StepDescriptor 1"] == len(sizes) + 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_other_families_get_early_builds_and_the_fused_lm_head(model, tmp_path, family):
    start = start_engine(model(family, **SHAPE), tmp_path)
    assert_layer_kernels_are_predicted(start)
    assert "_lm_head_kernel" in {name for name, _ in start["builds"]}


@pytest.mark.slow
def test_a_model_is_constructed_without_flashinfer_and_with_vllms_backend(model, tmp_path):
    results = run_module("construct_model", tmp_path, model("qwen3", **SHAPE), tmp_path)
    assert not results["has_flashinfer"]
    actual, expected = zip(*results["backend_pairs"], strict=True)
    assert actual == expected
    assert len(set(actual)) > 1


def test_flashinfer_sampling_is_checked_once_at_its_first_use(monkeypatch):
    results = [True]
    monkeypatch.setattr(unused_imports, "flashinfer_sampler_supported", results.pop)
    with unused_imports.defer_flashinfer_sampler():
        is_supported = sampler.flashinfer_sampler_supported()
    assert results == [True]
    assert (bool(is_supported), bool(is_supported), results) == (True, True, [])


def test_new_tensors_are_zeroed_only_inside_the_block():
    def allocate_tensors():
        source = torch.ones(8, dtype=torch.int64)
        tensors = torch.empty(8, dtype=torch.int64), torch.empty_like(source), source.new_empty(8)
        return [bool(tensor.any()) for tensor in tensors]

    torch.use_deterministic_algorithms(True)  # It fills new tensors with the largest integer.
    try:
        with zero_new_tensors():
            assert allocate_tensors() == [False] * 3
        assert allocate_tensors() == [True] * 3
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
class TestCallInFork:
    def test_it_returns_the_result_of_another_process(self):
        assert call_in_fork(os.getppid, 30) == os.getpid()

    @pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: os._exit(1), lambda: lambda: None])
    def test_a_failure_raises_at_once(self, function):
        with pytest.raises(EOFError):
            call_in_fork(function, 30)

    def test_a_blocked_child_is_ended(self):
        with pytest.raises(TimeoutError, match="timeout_seconds"):
            call_in_fork(lambda: time.sleep(600), 0.1)

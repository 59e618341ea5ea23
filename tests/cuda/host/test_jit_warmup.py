"""The CUDA worker compiles vLLM's real kernels before it is ready, and caches them."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.fake_gpu import Build
from tests.support.gated_delta import HYBRID_SHAPES


@pytest.mark.slow
def test_kernels_compile_once_on_the_pool_and_a_copied_cache_hits(model, tmp_path, request):
    def start_worker(cache_root):
        environment = {name: value for name, value in os.environ.items() if "TRITON" not in name}
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",
            "TRITON_HOME": str(cache_root / "home"),
            "VLLM_CACHE_ROOT": str(cache_root),
            "VLLM_TRITON_JIT_WARMUP_NUM_THREADS": "2",
        }
        command = sys.executable, "-m", "tests.cuda.host.start_worker", model("qwen3")
        output = subprocess.check_output(command, env=environment, cwd=request.config.rootpath)
        return json.loads(output.splitlines()[-1])

    cold = start_worker(tmp_path / "first")
    assert cold["started_first"]
    assert not any(cold["started_unnecessarily"])
    assert "_filter_kernel" not in dict(cold["compiled_while_loading"])
    assert Counter(Build(*build) for build in cold["builds"]) == {
        Build("_levels_kernel", False): 1,
        Build("_filter_kernel", False): 1,
        Build("_rows_kernel", False): 1,
        # Six block sizes, and one more for a count of 16, on which Triton specialises.
        Build("_topk_log_softmax_kernel", False): 7,
    }
    assert cold["launches"].count("_topk_log_softmax_kernel") == 21

    shutil.copytree(tmp_path / "first" / "splice", tmp_path / "second" / "splice")
    shutil.rmtree(tmp_path / "first")
    warm = start_worker(tmp_path / "second")
    assert (warm["builds"], warm["launches"]) == ([], cold["launches"])
    assert warm["kernels"] < cold["kernels"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_no_prefill_builds_the_kernel_that_stores_a_checkpoint(model, tmp_path, request, backend):
    # With four value heads, the merged projection's row stride is not a multiple of 16.
    shape = HYBRID_SHAPES["qwen3_5_text"] | {"layer_types": ["linear_attention", "full_attention"]}
    shape |= {"num_hidden_layers": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    command = sys.executable, "-m", "tests.cuda.host.export_checkpoints"
    command += model("qwen3_5_text", **shape), tmp_path, backend
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(command, env=environment, cwd=request.config.rootpath)
    kernel = "store_cache_checkpoints_kernel"
    assert json.loads(output.splitlines()[-1]) == {
        "backend": backend,
        "warmup_builds": [kernel] * 2,
        "launches": [kernel] * 6,
        "builds": [],
    }

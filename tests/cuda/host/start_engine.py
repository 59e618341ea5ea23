"""Start an engine with the CUDA worker on a fake GPU, and print what it built and ran as JSON.

No kernel runs, so the self-checks accept any result. It needs a process of its own, with an empty
CUDA_VISIBLE_DEVICES: only then does vLLM use Triton without a GPU.

Usage: start_engine.py MODEL_DIRECTORY LLM_OPTIONS_AS_JSON
"""

import json
import sys
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import triton
from vllm import LLM
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends import flash_attn

from tests.cuda.engine import interpreted_engine
from tests.cuda.host.inspect_sampling import enable_top_k_top_p_kernels, inspect_sampling
from tests.support.engines import get_worker
from tests.support.fake_gpu import Build, FakeGpuDriver
from vllm_plugin.compiler import self_check
from vllm_plugin.devices.cpu.graphs import CpuGraphs
from vllm_plugin.devices.cpu.platform import SpliceCpuPlatform
from vllm_plugin.devices.cpu.worker import CpuWorker
from vllm_plugin.devices.cuda import runner as cuda_runner
from vllm_plugin.devices.cuda.worker import CudaWorker
from vllm_plugin.patches.triton_launch import zero_new_tensors
from vllm_plugin.steps import self_check as step_self_check
from vllm_plugin.worker.worker import SpliceWorker


def run_profile(worker):
    """Run vLLM's profiling pass, which the CPU worker omits, and return a KV cache size."""
    worker.early_builds = list(triton.runtime.driver.active.builds)
    worker.model_runner.profile_run()
    return worker.cache_config.kv_cache_memory_bytes


def create_kernel_set(
    worker, create_for_cpu=interpreted_engine.InterpretedWorker.create_kernel_set
):
    """Return the CUDA kernels for tensors on the CPU, with their parallel compilation."""
    compile_only = CudaWorker.create_kernel_set(worker).compile_only
    return replace(create_for_cpu(worker), compile_only=compile_only)


def install_fake_gpu(monkeypatch):
    """Return a fake GPU, after giving `InterpretedWorker` the CUDA worker's whole start-up."""
    worker = interpreted_engine.InterpretedWorker
    capture_defaults = Platform.get_cudagraph_capture_defaults
    for owner, name, value in [
        (worker, "create_kernel_set", create_kernel_set),
        (worker, "warm_up_device_kernels", CudaWorker.warm_up_device_kernels),
        (CpuWorker, "measure_kv_cache_memory", run_profile),
        (CpuWorker, "warm_up_model", zero_new_tensors()(SpliceWorker.warm_up_model)),
        (CpuGraphs, "capture", lambda *_: nullcontext()),
        (SpliceCpuPlatform, "max_padding_tokens", float("inf")),
        (SpliceCpuPlatform, capture_defaults.__name__, capture_defaults),
        (flash_attn, "_FA4_DENSE_ATTENTION_KERNEL", lambda **_: None),
        (flash_attn, "reshape_and_cache_flash", lambda *_: None),
        (self_check, "assert_matches_reference", lambda *_: None),
        (cuda_runner, "check_fused_sampler", lambda *_: None),
        (step_self_check, "check_full_steps", lambda runner: None),
    ]:
        monkeypatch.setattr(owner, name, value)
    enable_top_k_top_p_kernels(monkeypatch)
    return FakeGpuDriver().install(monkeypatch)


def skip_compiler(gpu, monkeypatch):
    """Record each compilation in `gpu` and return an empty kernel. The real ones take minutes.

    Returns:
        A dict that holds the name of each compiled kernel until its first launch.
    """
    unused = {}

    def compile_kernel(source, **options):
        gpu.builds.append(Build(source.name, threading.current_thread() is threading.main_thread()))
        handles = dict.fromkeys(["metadata", "function", "packed_metadata"])
        unused[source] = source.name

        def run(*arguments):
            unused.pop(source, None)
            gpu.launches.append(source.name)

        return SimpleNamespace(src=source, run=run, launch_metadata=lambda *_: None, **handles)

    monkeypatch.setattr(triton.compiler, "compile", compile_kernel)
    return unused


def start_engine(model_directory, options):
    """Return the builds, the graphs and the phases of a start."""
    monkeypatch = pytest.MonkeyPatch()
    with interpreted_engine.use_cuda_worker_on_cpu(), interpreted_engine.emulate_hopper_graphs():
        gpu = install_fake_gpu(monkeypatch)
        unused = skip_compiler(gpu, monkeypatch)
        llm = LLM(model_directory, skip_tokenizer_init=True, **options)
        worker = get_worker(llm)
        sampling = inspect_sampling(worker.model_runner, gpu)
    graphs = worker.model_runner.cudagraph_manager.graphs
    return {
        "builds": gpu.builds,
        "builds_before_tracing": worker.early_builds,
        "unused_builds": list(unused.values()),
        "graphs": Counter(f"{type(g).__name__} {g.uniform_token_count}" for g in graphs),
        "seconds": worker.compile_report()["seconds"],
    } | sampling


if __name__ == "__main__":
    print(json.dumps(start_engine(sys.argv[1], json.loads(sys.argv[2]))))

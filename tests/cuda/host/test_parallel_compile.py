"""Parallel compilation of Triton kernels: compile-only mode and background compilation."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.compiler.errors import CompilationError

from tests.support.cuda_kernels import run_kernel
from tests.support.fake_gpu import Build, fill
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.devices.cuda.kernels import pointwise
from vllm_plugin.devices.cuda.parallel_compile import (
    compile_in_background,
    compile_launches_in_background,
    compile_only,
    get_compile_thread_count,
)
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelSet
from vllm_plugin.ops.rotary import RotaryOptions
from vllm_plugin.ranges import TokenRange
from vllm_plugin.report import Report

OUTPUT = torch.zeros(8)
REPORT = Report("cuda", "splice")
TIMEOUT_SECONDS = 30


def add_compile_hook(kernel, action):
    """Call `action` before each compilation of `kernel`, on the thread that compiles."""
    kernel.device_caches[triton.runtime.driver.active.get_current_device()]
    compile_kernel = kernel.compile

    def compile_after_action(*args, **options):
        action()
        return compile_kernel(*args, **options)

    kernel.compile = compile_after_action


def start_compilation(kernel, size, report=REPORT):
    """Start compiling `kernel` for `size` in the background."""
    compile_in_background([kernel], lambda: kernel.warmup(OUTPUT, size, grid=(1,)), report)


def test_compile_only_compiles_each_kernel_once_and_launches_none(gpu):
    x = torch.zeros(2, 64)

    def call_kernels():
        pointwise.act_mul(x)
        pointwise.act_mul(x[:1])
        pointwise.add_norm(x, x, x[0], 1e-6)

    with compile_only(REPORT):
        call_kernels()
    expected = [Build("_rows_kernel", False)] * 2
    assert (sorted(gpu.builds), gpu.launches) == (expected, [])
    call_kernels()
    assert (sorted(gpu.builds), len(gpu.launches)) == (expected, 3)
    assert gpu.calling_threads == {threading.main_thread()}


def test_the_self_check_and_the_real_kv_cache_share_one_specialization(gpu):
    heads, cos_sin, indices = torch.zeros(4, 2, 64), torch.zeros(9, 32), torch.arange(4)
    rotary_arguments = heads, heads, heads, cos_sin, cos_sin, indices, None, None
    rotary_arguments += RotaryOptions(1e-6, False, 64, False)
    run_kernel(fused.ROPE_KV_WRITE, *rotary_arguments, torch.zeros(1, 2, 16, 128), indices)
    run_kernel(
        fused.ROPE_KV_WRITE, *rotary_arguments, torch.zeros(7, 32, 2, 128).transpose(1, 2), indices
    )
    assert len(gpu.builds) == 1


def test_compilations_run_concurrently(gpu, monkeypatch):
    monkeypatch.setenv("VLLM_TRITON_JIT_WARMUP_NUM_THREADS", "3")
    kernel = triton.jit(fill)
    add_compile_hook(kernel, threading.Barrier(3, timeout=TIMEOUT_SECONDS).wait)
    with compile_only(REPORT):
        for size in (2, 4, 8):
            kernel[(1,)](OUTPUT, size)
    assert len(gpu.builds) == get_compile_thread_count() == 3


def test_compile_only_does_not_affect_other_threads(gpu):
    kernel = triton.jit(fill)
    with compile_only(REPORT), ThreadPoolExecutor(1) as executor:
        executor.submit(kernel[(1,)], OUTPUT, 4).result()
    assert gpu.launches == ["fill"]


def test_an_interrupt_does_not_wait_for_compilations(gpu, monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setenv("VLLM_TRITON_JIT_WARMUP_NUM_THREADS", "1")
    kernel, release, finished = triton.jit(fill), threading.Event(), []

    def block_compilation():
        finished.append(release.wait(TIMEOUT_SECONDS))
        raise RuntimeError("The result of this compilation is never read.")

    add_compile_hook(kernel, block_compilation)
    interrupt = threading.main_thread().ident, signal.SIGINT
    with pytest.raises(KeyboardInterrupt), compile_only(REPORT):
        for size in (2, 4, 8):
            kernel[(1,)](OUTPUT, size)
        threading.Timer(0.5, signal.pthread_kill, interrupt).start()
    assert not finished
    release.set()


def test_a_compilation_error_is_deferred_to_the_launch(gpu):
    kernel = triton.jit(fill)
    with compile_only(REPORT):
        kernel[(1,)](OUTPUT, 3)
        kernel[(1,)](OUTPUT, 4, no_such_option=True)
        kernel[(1,)](OUTPUT, 4)
    assert gpu.builds == [Build("fill", False)]
    with pytest.raises(CompilationError, match="power of 2"):
        kernel[(1,)](OUTPUT, 3)


def test_a_background_compilation_blocks_only_its_own_kernel(gpu):
    slow, other = triton.jit(fill), triton.jit(fill)
    release, report = threading.Event(), Report("cuda", "splice")
    add_compile_hook(slow, lambda: release.wait(TIMEOUT_SECONDS))
    start_compilation(slow, 8, report)
    with compile_only(REPORT):
        other[(1,)](OUTPUT, 2)
    other[(1,)](OUTPUT, 4)
    assert gpu.builds == [Build("fill", False), Build("fill", True)]
    threading.Timer(0.3, release.set).start()
    slow[(1,)](OUTPUT, 8)
    assert gpu.builds[2:] == [Build("fill", False)]
    assert report.as_dict()["seconds"]["kernels"] > 0.1
    assert not slow.pre_run_hooks
    assert gpu.calling_threads == {threading.main_thread()}


def test_a_background_error_is_raised_even_by_a_warmup(gpu):
    kernel = triton.jit(fill)
    start_compilation(kernel, 3)
    with pytest.raises(CompilationError, match="power of 2"):
        kernel.warmup(OUTPUT, 4, grid=(1,))
    with compile_only(REPORT):
        kernel[(1,)](OUTPUT, 4)
    assert len(gpu.builds) == 1


def test_the_self_check_compiles_no_kernel_on_the_main_thread(gpu):
    x, weight = (
        TensorSpec.from_shape(s, torch.float16, OUTPUT.device) for s in ((NUM_TOKENS, 96), (96,))
    )
    table = {fused.SILU_MUL: pointwise.act_mul, fused.ADD_RMS_NORM: pointwise.add_norm}
    kernel_set = KernelSet(
        "cuda",
        {op: Kernel(run) for op, run in table.items()},
        frozenset(),
        compile_only=lambda: compile_only(REPORT),
    )
    calls = {
        TokenRange(1, 1): [("silu_mul", (x,))],
        TokenRange(2, 9): [("add_rms_norm", (x, x, weight, 1e-6))],
    }
    SelfCheck(kernel_set).check_calls(calls, {})
    expected = [Build("_rows_kernel", False)] * 2
    assert (sorted(gpu.builds), len(gpu.launches)) == (expected, 3)


def test_the_launcher_is_built_on_the_pool(gpu, monkeypatch):
    threads, create_launcher = [], gpu.launcher_cls

    def record_thread(*arguments):
        threads.append(threading.current_thread())
        return create_launcher(*arguments)

    monkeypatch.setattr(gpu, "launcher_cls", record_thread)
    with compile_only(REPORT):
        triton.jit(fill)[(1,)](OUTPUT, 4)
    assert len(threads) == 1
    assert threading.main_thread() not in threads


def test_a_background_launch_blocks_no_other_compilation_and_compiles_once(gpu):
    kernel, started, release = triton.jit(fill), threading.Event(), threading.Event()

    def block_first_compilation():
        if not started.is_set():
            started.set()
            release.wait(TIMEOUT_SECONDS)

    add_compile_hook(kernel, block_first_compilation)
    compile_launches_in_background(lambda: kernel[(1,)](OUTPUT, 8), REPORT)
    started.wait(TIMEOUT_SECONDS)
    compile_launches_in_background(lambda: kernel[(1,)](OUTPUT, 8), REPORT)
    with compile_only(REPORT):
        kernel[(1,)](OUTPUT, 4)
    assert (len(gpu.builds), gpu.launches) == (1, [])
    release.set()
    kernel[(1,)](OUTPUT, 8)
    assert (gpu.builds, gpu.launches) == ([Build("fill", False)] * 2, ["fill"])

"""The GPU's timer, and the vendor's kernels that it times."""

from functools import partial

import pytest
import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.kernels.cuda.operands import DEVICE, INTERPRETED
from vllm_plugin.compiler.check_inputs import create_arguments, get_sample_specs, name_specs
from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.compiler.tuning.benchmark import Benchmark
from vllm_plugin.devices.cuda.kernel_set import create_kernel_set
from vllm_plugin.devices.cuda.kernel_timer import CudaKernelTimer
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.fx.values import NUM_TOKENS, substitute_symbols
from vllm_plugin.ops import fused
from vllm_plugin.ops.cache_format import CacheFormat
from vllm_plugin.ops.check_spec import CheckRequest
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ranges import TokenRange

needs_gpu = pytest.mark.skipif(INTERPRETED, reason="it needs a GPU")
MATMULS = fused.LINEAR, fused.NORM_LINEAR, fused.GATED_LINEAR


@pytest.fixture
def create_benchmark(configure):
    """Return a function from an op to the benchmark of its sample call at 2 to 16 tokens."""
    kernels = create_kernel_set(configure(dtype="float16", max_model_len=384))

    def create(op):
        if op not in kernels.kernels:
            pytest.skip(f"this GPU has no kernel for {op.name}")
        specs = get_sample_specs(op, torch.float16, torch.device(DEVICE))
        if op is fused.ROPE_ATTENTION:  # FlashAttention 3 takes sinks only in bfloat16.
            specs = tuple((name_specs(op, specs) | {"has_sinks": False}).values())
        return Benchmark((op.name, specs), TokenRange(2, 16), {}, kernels, {})

    return create


@pytest.fixture
def timer():
    """Yield a timer, on a stream that can be captured like the one that vLLM's worker creates."""
    from vllm.utils.torch_utils import current_stream

    current_stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield CudaKernelTimer()


@pytest.mark.parametrize(
    "op", [*MATMULS, pytest.param(fused.ROPE_ATTENTION, marks=needs_gpu)], ids=lambda op: op.name
)
def test_the_competitor_computes_what_the_op_does(create_benchmark, op):
    benchmark = create_benchmark(op)
    for _, specs, batch in benchmark.cases:
        actual, expected = (create_arguments(op, specs, benchmark.kernels, batch) for _ in range(2))
        result = benchmark.competitor.bind(*op.pack_arguments(actual.values()))()
        reference = op.reference(*op.pack_arguments(expected.values()))
        outputs = actual.get("output", result), expected.get("output", reference)
        assert_matches_reference(*outputs, rtol=1e-2)


@pytest.mark.slow if INTERPRETED else lambda test: test
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("query_len", [1, 3])
@pytest.mark.parametrize("backend", ["TRITON_ATTN", pytest.param("FLASH_ATTN", marks=needs_gpu)])
def test_vllms_attention_computes_what_the_op_does(configure, backend, query_len, is_fp8):
    if is_fp8 and query_device().capability != 90:
        pytest.skip("FlashAttention takes an FP8 cache only on Hopper")
    op, config = fused.ROPE_ATTENTION, configure(dtype="bfloat16", max_model_len=384)
    config.attention_config.backend = AttentionBackendEnum[backend]
    kernels = create_kernel_set(config)
    named = name_specs(op, get_sample_specs(op, torch.bfloat16, torch.device(DEVICE)))
    named["has_sinks"] = backend == "TRITON_ATTN"
    if is_fp8:
        named |= CacheFormat(FP8_DTYPE, backend == "FLASH_ATTN", quantizes_query=True)._asdict()
    specs = substitute_symbols(tuple(named.values()), {NUM_TOKENS: 1 + query_len})
    batch = [CheckRequest(70, query_len), CheckRequest(3)]
    actual, expected = (create_arguments(op, specs, kernels, batch) for _ in range(2))
    kernels.kernels[op].competitor.bind(*op.pack_arguments(actual.values()))()
    op.reference(*op.pack_arguments(expected.values()))
    # vLLM's kernels also round the softmax's weights to FP8.
    assert_matches_reference(actual["output"], expected["output"], rtol=0.1 if is_fp8 else 1e-2)


def test_a_speculative_layer_is_timed_on_decode_and_verification_steps(create_benchmark):
    cases = create_benchmark(fused.ROPE_ATTENTION).cases
    assert len(set(map(str, cases))) == len(cases)
    assert all(sum(each.query_len for each in batch) == count for count, _, batch in cases)
    shapes = {(len(batch), batch[0].query_len, batch[0].seq_len) for _, _, batch in cases}
    assert shapes >= {(16, 1, 128), (16, 1, 384), (4, 4, 128), (4, 4, 384), (1, 2, 384)}


@needs_gpu
@pytest.mark.parametrize(
    "op",
    [*MATMULS, fused.LINEAR_ADD, fused.FP8_LINEAR, fused.ROPE_ATTENTION],
    ids=lambda op: op.name,
)
def test_both_sides_are_timed_and_no_memory_is_kept(create_benchmark, timer, op):
    benchmark = create_benchmark(op)

    def time_case():
        sides = benchmark.create_sides(benchmark.cases[-1], [None], timer.cache_bytes)
        for launches in sides:
            launches[0]()
        return timer.time_launches(sides)

    reserved_bytes = []
    for _ in range(2):  # The first time allocates the workspaces.
        with timer:
            seconds = time_case()
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert len(seconds) == 2 and min(seconds) > 0
    assert reserved_bytes[1] <= reserved_bytes[0]


@needs_gpu
def test_each_side_gets_its_own_time(timer):
    counter = torch.zeros(1, device=DEVICE)
    short, long = (partial(torch.cuda._sleep, cycles) for cycles in (1_000, 1_000_000))
    with timer:
        first, second, _ = timer.time_launches([[long], [short], [partial(counter.add_, 1)]])
    assert first > second
    assert counter.item() >= 4


@needs_gpu
def test_an_error_during_capture_leaves_the_gpu_usable(timer):
    x = torch.ones(4, device=DEVICE)
    with timer:
        with pytest.raises(torch.OutOfMemoryError):
            timer.time_launches([[x.sum, partial(x.new_empty, 1 << 42)]])
        assert timer.time_launches([[x.sum]])[0] > 0
    assert torch.rand(4, device=DEVICE).isfinite().all()

"""The CUDA kernels of the all-reduce ops, through vLLM's op and pass, on two CPU ranks."""

from dataclasses import replace

import pytest
import torch

from tests.distributed.forked_ranks import run_ranks
from tests.support.marks import cpu_only
from vllm_plugin.compiler.check_inputs import get_sample_specs, name_specs
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import SAMPLE_WIDTH
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ranges import TokenRange

pytestmark = [cpu_only, pytest.mark.slow]
MAX_TOKENS, DEVICE = 40, torch.device("cpu")


@pytest.fixture
def run_with_kernels(configure, model, tmp_path):
    """Return a function that returns each rank's `run_rank(kernels)` as text."""
    from tests.support.fake_flashinfer import emulate_fused_all_reduce
    from vllm_plugin.devices.cuda.all_reduce import AllReduceFusion

    config = configure(model_directory=model("qwen3", hidden_size=SAMPLE_WIDTH), dtype="bfloat16")

    def run(run_rank):
        with emulate_fused_all_reduce(MAX_TOKENS * SAMPLE_WIDTH * 2):
            return run_ranks(lambda _: run_rank(AllReduceFusion(config).get_kernels()), tmp_path, 2)

    return run


def get_specs(op, **changes):
    return tuple((name_specs(op, get_sample_specs(op, torch.bfloat16, DEVICE)) | changes).values())


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (fused.ALL_REDUCE_NORM, "rms"),
        (fused.ALL_REDUCE_NORM, "offset_rms"),
        (fused.QUANTIZED_ALL_REDUCE_NORM, "rms"),
    ],
    ids=["rms", "gemma", "fp8"],
)
def test_a_kernel_passes_its_self_check_up_to_vllms_limit(run_with_kernels, op, kind):
    def check_kernel(kernels):
        calls = {TokenRange(1, MAX_TOKENS): [(op.name, get_specs(op, kind=kind))]}
        failures = SelfCheck(KernelSet("cpu", kernels, frozenset())).check_calls(calls, {})
        return failures, kernels[op].range_endpoints

    assert run_with_kernels(check_kernel) == [repr(({}, (MAX_TOKENS,)))] * 2


def test_rows_that_the_workspace_cannot_hold_are_unsupported(run_with_kernels):
    op = fused.ALL_REDUCE_NORM
    rows = TensorSpec.from_shape((3, SAMPLE_WIDTH), torch.bfloat16, DEVICE)
    others = [replace(rows, shape=(3, width)) for width in (2 * SAMPLE_WIDTH, 100)]
    changes = [{}, {"group_name": "dp:0"}, *({"x": x} for x in others)]

    def list_supported(kernels):
        return [not kernels[op].get_unsupported_reason(*get_specs(op, **x)) for x in changes]

    assert run_with_kernels(list_supported) == [repr([True, False, False, False])] * 2

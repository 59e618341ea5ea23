"""The sampler is three launches that compile for every architecture and are safe to overlap."""

import pytest
import torch

from tests.cuda.host.ptx import find_early_accesses
from tests.cuda.host.test_compiles import assert_fits_device, record_compilations
from tests.support.fake_gpu import GPU_PROPERTIES
from tests.support.sampling import Request, create_advance, create_inputs
from vllm_plugin.devices.cuda.kernels.sampler import lm_head
from vllm_plugin.devices.cuda.kernels.sampler.records import LogitBias, Parameters, Penalties
from vllm_plugin.devices.cuda.kernels.sampler.sample import sample_tokens

KERNEL_NAMES = ["scan_logits_kernel", "select_tokens_kernel", "finish_sampling_kernel"]
# The request indices and per-request scalars, which no kernel of a step writes.
READ_ONLY_ARGUMENTS = {
    "req_indices",
    *Parameters._fields,
    *Penalties._fields[:3],
    *(field for field in LogitBias._fields if field.startswith("num_")),
}


def launch_sampler(logits, maxima=None):
    inputs = create_inputs([Request()] * len(logits), logits.shape[1], "cpu")
    sample_tokens(logits, *inputs, create_advance(len(logits), "cpu"), maxima)


def assert_safe_kernel(kernel, capability, read_only_arguments):
    assert_fits_device(kernel, capability)
    if capability >= 90:
        early_accesses = find_early_accesses(kernel)
        assert early_accesses.keys() <= {"ld", "prefetch"}, "a store precedes gdc_wait"
        assert set().union(*early_accesses.values()) <= read_only_arguments


@pytest.mark.parametrize(
    ("capability", "vocab_size", "dtype"),
    [
        (90, 151936, torch.bfloat16),
        *(
            pytest.param(capability, vocab_size, dtype, marks=pytest.mark.slow)
            for capability in GPU_PROPERTIES
            for vocab_size, dtype in [
                (128256, torch.bfloat16),
                (50257, torch.float16),
                (262208, torch.float32),
            ]
        ),
    ],
    ids=str,
)
def test_three_kernels_serve_every_batch_size_and_fit_the_device(capability, vocab_size, dtype):
    with record_compilations(capability) as kernels:
        for row_count in 1, 16, 37:
            launch_sampler(torch.empty(row_count, vocab_size, dtype=dtype))
    assert [kernel.name for kernel in kernels] == KERNEL_NAMES * 3
    assert len({kernel.hash for kernel in kernels}) == 3
    for kernel in kernels[:3]:
        assert_safe_kernel(kernel, capability, READ_ONLY_ARGUMENTS)


@pytest.mark.parametrize(
    "capability",
    [c if c == 90 else pytest.param(c, marks=pytest.mark.slow) for c in GPU_PROPERTIES],
)
def test_the_lm_head_and_the_scan_after_it_fit_the_device(capability):
    weight = torch.empty(151936, 1024, dtype=torch.bfloat16)
    with record_compilations(capability) as kernels:
        launch_sampler(*lm_head.compute_logits(weight[:5], weight, None, len(weight)))
    assert [kernel.name for kernel in kernels] == ["_lm_head_kernel", *KERNEL_NAMES]
    assert_safe_kernel(kernels[0], capability, {"operands[1]"})
    assert_safe_kernel(kernels[1], capability, READ_ONLY_ARGUMENTS)

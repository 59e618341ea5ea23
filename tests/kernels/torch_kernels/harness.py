"""Run a scenario on vLLM's kernels in Triton's interpreter and on their torch replacements.

Import this module before vLLM, so that a run without the interpreter skips without importing it.
"""

import os

import pytest

if os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip(
        "needs TRITON_INTERPRET=1 and an empty CUDA_VISIBLE_DEVICES to run vLLM's own kernels",
        allow_module_level=True,
    )

import inspect
import pkgutil
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.triton_utils.dispatcher import KernelOverride

from vllm_plugin.worker.torch_kernels import OVERRIDES, indexing

CPU = torch.device("cpu")
MAX_REQUESTS = 8
# Longer than one Triton block of the sampler, and not a whole number of bitmask words.
VOCAB_SIZE = 1100


class _DeviceTensorMode(TorchFunctionMode):
    """Makes `Tensor.is_cpu` false, and asserts that no tensor's values are copied to the host."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.is_cpu.__get__:
            return False
        assert func not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), func
        return func(*args, **(kwargs or {}))


class _NoHostSyncMode(TorchDispatchMode):
    """Asserts that no op would synchronise: no scalar reads and no data-dependent shapes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), func
        else:
            assert torch.Tag.data_dependent_output not in func.tags, func
            assert torch.Tag.dynamic_output_shape not in func.tags, func
        return func(*args, **(kwargs or {}))


@contextmanager
def simulate_device():
    """Make CPU tensors take the code paths of device tensors, and fail on any host read."""
    with _DeviceTensorMode(), _NoHostSyncMode():
        yield


class _ObservedKernel:
    """A kernel override that adds its name to `launched` on each launch."""

    def __init__(self, name, launched, on_device):
        self.override = KernelOverride(pkgutil.resolve_name(name), OVERRIDES[name])
        self.name, self.launched, self.on_device = name, launched, on_device

    def __getitem__(self, grid):
        return partial(self._launch, self.override[grid])

    def __call__(self, *args, **kwargs):
        return self._launch(self.override, *args, **kwargs)

    def _launch(self, function, *args, **kwargs):
        self.launched.add(self.name.rpartition(".")[2])
        with simulate_device() if self.on_device else nullcontext():
            return function(*args, **kwargs)


@contextmanager
def use_torch_kernels(on_device=False):
    """Install the torch replacements, and yield the set of kernel names that get launched."""
    launched = set()
    with pytest.MonkeyPatch.context() as patch:
        # Small enough that a device needs several passes over a test's logits.
        patch.setattr(indexing, "MAX_ELEMENTS_PER_PASS", 3 * VOCAB_SIZE)
        for name in OVERRIDES:
            patch.setattr(name, _ObservedKernel(name, launched, on_device))
        yield launched


def compare_with_triton(*kernels, num_seeds=3, tolerance=0.0):
    """Turn a scenario, which returns the tensors that it has written, into a test of `kernels`.

    For each seed the scenario runs on Triton, on torch with the fast paths for host memory, and on
    torch under `simulate_device`.
    """

    def create_test(scenario):
        def run_scenario(seed, **parameters):
            torch.manual_seed(seed)
            expected = scenario(**parameters)
            assert len(expected) > 0
            for on_device in (False, True):
                torch.manual_seed(seed)
                with use_torch_kernels(on_device) as launched:
                    actual = scenario(**parameters)
                assert launched >= set(kernels)
                torch.testing.assert_close(
                    actual,
                    expected,
                    rtol=tolerance,
                    atol=tolerance,
                    equal_nan=True,
                    msg=lambda text, on_device=on_device: f"{on_device=}: {text}",
                )

        names = ["seed", *inspect.signature(scenario).parameters]
        run_scenario.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        run_scenario.checked_kernels = kernels
        return pytest.mark.parametrize("seed", range(num_seeds))(run_scenario)

    return create_test


def make_ints(low, high, *shape, dtype=torch.int32):
    """Return random integers in `[low, high)`."""
    return torch.randint(low, high, shape, dtype=dtype)


def make_choices(values, count=MAX_REQUESTS, dtype=None):
    """Return `values` repeated to `count` entries and shuffled, so that each of them occurs."""
    return torch.tensor(values, dtype=dtype).repeat(count)[:count][torch.randperm(count)]


def make_req_indices(num_requests):
    """Return `num_requests` distinct request indices in random order."""
    return torch.randperm(MAX_REQUESTS)[:num_requests]


def make_offsets(lengths, padding=0):
    """Return the cumulative `lengths` from zero, with the last repeated for `padding` requests."""
    padded = torch.nn.functional.pad(lengths, (1, padding))
    return padded.cumsum(0, dtype=torch.int32)


def make_seeds():
    """Return a random 64-bit seed for every request."""
    return make_ints(-(2**63), 2**63 - 1, MAX_REQUESTS, dtype=torch.int64)


def make_logits_rows(row_counts, req_indices=None):
    """Return the index tensors of a batch whose requests have `row_counts` rows of logits."""
    req_indices = make_req_indices(len(row_counts)) if req_indices is None else req_indices
    return SimpleNamespace(
        req_indices=req_indices,
        cu_num_logits=make_offsets(row_counts),
        row_req_indices=req_indices.repeat_interleave(row_counts),
        draft_indices=torch.cat([torch.arange(n, dtype=torch.int32) for n in row_counts]),
    )


def make_logits(num_rows, dtype=torch.float32):
    """Return random logits whose rows are not contiguous, like a slice of a padded vocabulary."""
    return (3 * torch.randn(num_rows, VOCAB_SIZE + 20)).to(dtype)[:, :VOCAB_SIZE]

"""Run the plugin's kernels in Triton's interpreter as on a small Hopper, and check their accesses.

A launch fails if it accesses memory outside its tensors, writes before its `gdc_wait`, reads before
that wait what it writes itself, or has no program that waits.
"""

import importlib
import os
import pkgutil
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.support.interpreter_speed import skip_redundant_work
from vllm_plugin.devices.cuda import kernels

ACTIVE = os.environ.get("TRITON_INTERPRET") == "1"
# NumPy lacks these, and the interpreter's own conversions round wrongly.
EMULATED_DTYPES = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e5: (torch.float8_e5m2, torch.uint8),
}


class FakeHopperDriver:
    """A fake Triton driver that reports a Hopper with `num_sms` SMs."""

    def __init__(self, num_sms):
        self.utils = self
        self._properties = {"multiprocessor_count": num_sms, "max_shared_mem": 227 * 1024}

    def get_current_device(self):
        return 0

    def get_current_target(self):
        return SimpleNamespace(arch=90, backend="cuda")

    def get_device_properties(self, device):
        return self._properties


class AccessChecker:
    """Checks the memory accesses of each launch, and lists the kernels' names in `launches`."""

    def __init__(self):
        self.launches = []

    def launch(self, executor, *args, **kwargs):
        """Replace `GridExecutor.__call__`: run one kernel, and check its accesses."""
        self.launches.append(executor.fn.__name__)
        tensors = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor)]
        takes_addresses = any(tensor.dtype == torch.uint64 for tensor in tensors)
        takes_addresses |= executor.fn.__module__.endswith(".mamba_utils")  # As int64.
        self._address_ranges = (
            [(0, 2**63 - 1)] if takes_addresses else list(map(_get_address_range, tensors))
        )
        self._waited, self._early_reads, self._written = set(), [], []
        # vLLM's own kernels have no such argument.
        is_plugin_kernel = executor.fn.__module__.startswith("vllm_plugin.")
        self._uses_pdl = is_plugin_kernel and args[executor.arg_names.index("USE_PDL")]
        _launch(executor, *args, **kwargs)
        if not self._uses_pdl:
            return
        assert self._waited, "no program called gdc_wait"
        # The first items are sentinels: -1 is never written, and 2**63 - 1 bounds each search.
        early = np.concatenate([[-1], *self._early_reads])
        written = np.sort(np.concatenate([[2**63 - 1], *self._written]))
        assert (written[written.searchsorted(early)] != early).all(), (
            "the kernel read before gdc_wait an address that it wrote"
        )

    def wait(self):
        """Replace `gdc_wait`: record that the current program has waited."""
        self._waited.add(interpreter.interpreter_builder.grid_idx)

    def prefetch(self, pointers):
        """Replace `prefetch`: check only that `pointers` are in bounds."""
        self._check_bounds(pointers.handle.data)

    def load(self, builder, pointers, mask, *rest):
        """Replace `create_masked_load`, and record the addresses read before `gdc_wait`."""
        addresses = self._check_bounds(pointers.data[mask.data != 0])
        if builder.grid_idx not in self._waited:
            self._early_reads.append(addresses)
        return _load(builder, pointers, mask, *rest)

    def store(self, builder, pointers, value, mask, *rest):
        """Replace `create_masked_store`, and record the addresses written."""
        assert builder.grid_idx in self._waited or not self._uses_pdl, "a store precedes gdc_wait"
        self._written.append(self._check_bounds(pointers.data[mask.data != 0]))
        return _store(builder, pointers, value, mask, *rest)

    def _check_bounds(self, addresses):
        addresses = addresses.ravel().astype(np.int64)
        if not addresses.size:
            return addresses
        lowest, highest = int(addresses.min()), int(addresses.max())
        if any(start <= lowest and highest < end for start, end in self._address_ranges):
            return addresses
        in_bounds = np.zeros(addresses.shape, bool)
        for start, end in self._address_ranges:
            in_bounds |= (addresses >= start) & (addresses < end)
        assert in_bounds.all(), "an address is outside the kernel's tensors"
        return addresses


def _get_address_range(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _convert_to_float32(handle):
    if handle.dtype not in EMULATED_DTYPES:
        return handle
    values = torch.from_numpy(handle.data.copy()).view(EMULATED_DTYPES[handle.dtype][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _convert_dtype(builder, source, target, rounding=None):
    source = _convert_to_float32(source)
    if target.scalar not in EMULATED_DTYPES:
        return _cast(builder, source, target)
    dtype, bits = EMULATED_DTYPES[target.scalar]
    values = torch.from_numpy(source.data.astype(np.float32))
    if dtype.itemsize == 1:  # As the GPU's conversion does.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(bits).numpy(), target.scalar)


def _set_reversed_grid_index(builder, *index):
    """Run programs from last to first, to expose one that depends on an earlier program."""
    builder.grid_idx = tuple(size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True))


def _convert_nibbles(halves, dtype):
    """Replace `convert_nibbles`, which is inline assembly."""
    return [((halves >> shift & 15) - 8).to(tl.float32).to(dtype) for shift in range(0, 16, 4)]


def _create_dot(builder, a, b, *rest):
    return _dot(builder, _convert_to_float32(a), _convert_to_float32(b), *rest)


_launch, _cast, _dot = (
    GridExecutor.__call__,
    InterpreterBuilder.cast_impl,
    InterpreterBuilder.create_dot,
)
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


@contextmanager
def patch_interpreter(num_sms=4):
    """Patch the interpreter within the block, and yield the `AccessChecker`."""
    checker = AccessChecker()
    changes = [
        (triton.runtime.driver, "_active", FakeHopperDriver(num_sms)),
        (GridExecutor, "__call__", lambda *args, **kwargs: checker.launch(*args, **kwargs)),
        (InterpreterBuilder, "create_masked_load", lambda *args: checker.load(*args)),
        (InterpreterBuilder, "create_masked_store", lambda *args: checker.store(*args)),
        (InterpreterBuilder, "set_grid_idx", _set_reversed_grid_index),
        (InterpreterBuilder, "cast_impl", _convert_dtype),
        (InterpreterBuilder, "create_fp_to_fp", _convert_dtype),
        (InterpreterBuilder, "create_dot", _create_dot),
    ]
    instructions = {
        "gdc_wait": checker.wait,
        "gdc_launch_dependents": lambda: None,
        "prefetch": checker.prefetch,
        "convert_nibbles": _convert_nibbles,
    }
    for info in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        module = importlib.import_module(info.name)
        changes += [(module, *item) for item in instructions.items() if hasattr(module, item[0])]
    with skip_redundant_work(), ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield checker

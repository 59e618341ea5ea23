"""Launch Triton kernels with little host time, each while the previous one is still running.

That overlap, programmatic dependent launch (PDL), is safe because every kernel follows three rules.

1. Before `gdc_wait` it writes nothing, so it cannot overwrite what an earlier kernel still reads.
2. Before `gdc_wait` it reads only what the model's forward pass does not write: weights, the
   batch's lengths, slot mapping and block table, and cache entries of earlier steps. Those are
   complete, because a forward pass begins with a non-PDL launch, which waits for all before it.
3. Some program always reaches `gdc_wait`. A wait ends when the previous kernel has finished, and
   so has passed its own wait: by induction, when all earlier kernels have finished.

`tests/cuda/host/test_compiles.py` checks the first two on the compiled code.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_plugin.devices.cuda.parallel_compile import is_compile_only

NUM_COUNTERS = 65536


class DeviceProperties(NamedTuple):
    """A GPU's compute capability (90 for Hopper), SM count and shared memory per program."""

    capability: int
    num_sms: int
    shared_bytes: int


def query_device() -> DeviceProperties:
    """Return the properties of the current device."""
    driver = triton.runtime.driver.active
    return _query_properties(driver, driver.get_current_device())


@functools.cache
def _query_properties(driver: triton.backends.DriverBase, device: int) -> DeviceProperties:
    values, target = driver.utils.get_device_properties(device), driver.get_current_target()
    return DeviceProperties(target.arch, values["multiprocessor_count"], values["max_shared_mem"])


class Launcher:
    """A Triton kernel whose parameters are a count, records of tensors, scalars and `USE_PDL`.

    Triton looks up its compiled code on every launch, which takes longer than a small model's
    prefill kernels run. This caches the result for each combination of the values that Triton
    specialises on. The count varies with the batch and is not among them, so that serving compiles
    nothing.

    Args:
        do_not_specialize: Other integer parameters that must not select a variant. Triton ignores
            this for the fields of a record.
    """

    # The setting `splice.dependent_launch`. See `use_dependent_launch`.
    dependent_launch = True

    def __init__(self, function: Callable[..., None], do_not_specialize: Sequence[str] = ()):
        self._kernel = triton.jit(function, do_not_specialize=[0, *do_not_specialize])
        self._compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(
        self,
        grid: tuple[int, int],
        count: int,
        records: tuple[tuple[Any, ...], ...],
        scalars: tuple[Any, ...],
        num_warps: int = 4,
        num_stages: int = 1,
        max_registers: int | None = None,
    ) -> None:
        """Launch the kernel on the current stream.

        Args:
            records: Tuples of optional tensors. The first tensor, and which of the others are
                None, must determine all their dtypes.
            scalars: Numbers, constexprs and tuples of them.
            max_registers: The limit per thread, so that more programs fit an SM.
        """
        first = records[0][0]
        device = first.get_device()
        pointers = [tuple([None if x is None else x.data_ptr() for x in xs]) for xs in records]
        offsets = [address and address % 16 for record in pointers for address in record]
        resources = num_warps, num_stages, max_registers
        key = first.dtype, device, scalars, resources, self.dependent_launch, *offsets
        if (cached := self._compiled.get(key)) and not is_compile_only.get():
            _, run, handles, use_pdl = cached
            stream = torch._C._cuda_getCurrentRawStream(device)
            run(*grid, 1, stream, *handles, count, *pointers, *scalars, use_pdl)
            return
        use_pdl = self.dependent_launch and query_device().capability >= 90
        options = {"num_warps": num_warps, "num_stages": num_stages, "maxnreg": max_registers}
        arguments = count, *records, *scalars, use_pdl
        kernel = self._kernel[grid](*arguments, launch_pdl=use_pdl, **options)
        if kernel is not None and first.is_cuda:
            # The three Nones are the launch metadata and the hooks for entry and exit.
            handles = kernel.function, kernel.packed_metadata, None, None, None
            # The entry retains `kernel`, because Triton unloads the code when that is freed.
            self._compiled[key] = kernel, kernel.run, handles, use_pdl


@contextmanager
def use_dependent_launch(enabled: bool) -> Iterator[None]:
    """Enable or disable programmatic dependent launch for all of the plugin's kernels."""
    previous, Launcher.dependent_launch = Launcher.dependent_launch, enabled
    try:
        yield
    finally:
        Launcher.dependent_launch = previous


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start loading these addresses into the L2 cache, without waiting for them."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [pointers.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@functools.cache
def get_counters(device: torch.device) -> Tensor:
    """Return the counters for `is_last_to_finish`, which all launches on one stream share."""
    return torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def is_last_to_finish(counter: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Return True in the last of `num_programs` programs to call this, and reset `counter` there.

    That program can then read what the others have stored, with `cache_modifier=".cg"`.
    """
    # One thread increments the counter, so all must have stored first.
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == num_programs - 1
    tl.store(counter, 0, is_last)
    return is_last


def allocate_like(x: Tensor) -> Tensor:
    """Return an uninitialised contiguous tensor with the shape and dtype of `x`."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def get_row_stride(x: Tensor | None) -> int:
    """Return the row stride of an optional `[..., width]` tensor. It must be constant."""
    return 0 if x is None else (x if x.dim() == 2 else x.view(-1, x.shape[-1])).stride(0)

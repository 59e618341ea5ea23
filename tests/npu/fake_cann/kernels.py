"""The base class of the kernels that replace torch_npu's.

torch_npu's own kernel runs first, on a CANN whose kernels do nothing. That dry run checks the
arguments and allocates the results. A task then computes on CPU aliases of the same memory.

Copies, casts, events and collectives pass through torch_npu's task queue. To save two thread
switches, a kernel instead waits until that queue is empty and runs in the calling thread, unless it
is to fail or the queue has failed.
"""

import ctypes
import functools
import threading
import warnings

import torch
import torch_npu

from tests.npu.fake_cann import faults, native, streams
from tests.npu.fake_cann.native import make_cpu_alias, thread
from tests.npu.fake_cann.streams import Task, get_stream

KEY = torch._C.DispatchKey.PrivateUse1
_KEYS = torch._C.DispatchKeySet(KEY)
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}
_set_dry_run = ctypes.PyDLL("libascendcl.so").fake_cann_dry_run
_get_queue_mode = torch_npu._C._npu_get_task_queue_enable
_set_queue_mode = torch_npu._C._npu_set_task_queue_enable
_queue_mode_lock = threading.RLock()


@functools.cache
def get_library(namespace):
    """Return the `torch.library.Library` that holds the replacements in `namespace`."""
    return torch.library.Library(namespace, "IMPL")


def ignore_override_warning():
    """Return a context that suppresses torch's warning about replacing a kernel."""
    return warnings.catch_warnings(action="ignore")


def wait_for_task_queue():
    """Wait until torch_npu's task queue has passed all of its tasks to the fake CANN."""
    with _queue_mode_lock:
        _set_queue_mode(_get_queue_mode())


class Kernel:
    """Replaces the device kernel of the op `name`. A subclass implements `bind`."""

    collective = False

    def __init__(self, name):
        self.name = name
        self.original = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
            name, KEY
        ).call_boxed
        namespace, overload = name.split("::")
        get_library(namespace).impl(overload, self.dispatch, KEY.name, allow_override=True)

    @functools.cached_property
    def op(self):
        """The `OpOverload` that `name` identifies."""
        namespace, _, overload = self.name.partition("::")
        packet, _, overload = overload.partition(".")
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")

    @functools.cached_property
    def tensor_positions(self):
        """The indices of the schema's tensor arguments."""
        arguments = enumerate(self.op._schema.arguments)
        return [i for i, a in arguments if str(a.type) in ("Tensor", "Optional[Tensor]")]

    @native.skip_tracing
    def dispatch(self, *args, **kwargs):
        """Handle a call from torch's dispatcher."""
        # The dispatcher unwraps a scalar that was passed as a tensor, and rejects it on redispatch.
        for i in self.tensor_positions:
            if i < len(args) and type(args[i]) in _NUMBER_DTYPES:
                args = (*args[:i], _wrap_number(args[i]), *args[i + 1 :])
        if thread.dry_run:
            return self.original(_KEYS, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self.call(args, kwargs)

    def call(self, args, kwargs):
        """Allocate the result in a dry run, launch the task that computes it, and return it."""
        if fault := faults.match_fault(self.name) or faults.match_fault(faults.ANY_KERNEL):
            self.inject_fault(fault)
        result = self.dry_run(args, kwargs)
        if native.queue_failed.value and _get_queue_mode():
            return result
        # After the dry run, because the real kernel may have resized an `out` argument.
        operands = Operands(self.name)
        host_args, host_kwargs = operands.to_host(args), operands.kwargs_to_host(kwargs)
        run = self.bind(host_args, host_kwargs, operands.to_host(result), operands)
        operands.get_stream().launch(Task(self.name, run, operands.views, self.collective))
        return result

    def inject_fault(self, fault):
        """Make the next launch crash the device or fail, as `fault` says."""
        if fault.crashes_device:
            streams.crashed_kernels.append(self.name)
        elif not _get_queue_mode():
            native.rejects_next_kernel.value = True
        elif not native.queue_failed.value:
            native.failure_delay.value = int(fault.delay_seconds * 1e6)
            native.queue_failed.value = True

    def dry_run(self, args, kwargs):
        """Run torch_npu's own kernel for its checks and allocations only."""
        with _queue_mode_lock:
            bypassed_mode = 0 if native.queue_failed.value else _get_queue_mode()
            if bypassed_mode:
                if "device" in kwargs:  # A device gets a queue only if that is on at its first use.
                    torch.empty(1, device=kwargs["device"])
                _set_queue_mode(0)  # This waits until the queue is empty.
            thread.dry_run = True
            _set_dry_run(True)
            try:
                return self.original(_KEYS, *args, **kwargs)
            finally:
                thread.dry_run = False
                _set_dry_run(False)
                if bypassed_mode:
                    _set_queue_mode(bypassed_mode)

    def bind(self, args, kwargs, result, operands):
        """Return a function that computes into `result`. All tensors here are CPU aliases."""
        raise NotImplementedError


class Operands:
    """Converts one call's arguments for a task: device tensors to aliases, scalars to copies."""

    __slots__ = ("device", "name", "views")

    def __init__(self, name):
        self.name = name
        self.device = None
        self.views = []

    def to_host(self, value):
        """Return `value` with each tensor in it converted."""
        if isinstance(value, torch.Tensor):
            return self._tensor_to_host(value)
        if type(value) in (list, tuple):
            return [self.to_host(item) for item in value]
        return value

    def kwargs_to_host(self, kwargs):
        """Return `kwargs` with each value converted."""
        return {name: self.to_host(value) for name, value in kwargs.items()} if kwargs else kwargs

    def get_stream(self):
        """Return the current stream of the operands' device, once the task queue is empty."""
        return get_stream(torch_npu._C._npu_getCurrentRawStream(self.device))

    def _tensor_to_host(self, tensor):
        device = tensor.get_device()
        if device < 0 and tensor.dim() == 0:
            return tensor if hasattr(tensor, "is_number") else tensor.clone()
        if device < 0 or self.device not in (None, device):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} got one on "
                f"{tensor.device}"
            )
        if tensor.dtype is torch.float64:
            raise RuntimeError(f"{self.name} got float64, which the device does not compute in")
        self.device = device
        self.views.append(make_cpu_alias(tensor))
        return self.views[-1]


def _wrap_number(number):
    tensor = torch.scalar_tensor(number, dtype=_NUMBER_DTYPES[type(number)], device="cpu")
    native.shim.mark_as_number(tensor._cdata)
    tensor.is_number = True
    return tensor

"""Python bindings of the fake CANN's C side: structs, error codes, and memory by address."""

import ctypes
import functools
import threading
import time
from ctypes import c_int32, c_int64, c_size_t, c_uint32, c_void_p

import torch
from torch._C._dynamo import eval_frame

from tests.npu.fake_cann import faults

cann = ctypes.CDLL("libascendcl.so")
cann.fake_cann_is_allocated.argtypes = [c_void_p]
cann.fake_cann_is_allocated.restype = ctypes.c_bool
total_memory = c_size_t.in_dll(cann, "fake_cann_total_memory")
free_count = c_size_t.in_dll(cann, "fake_cann_free_count")
stream_count = c_int32.in_dll(cann, "fake_cann_stream_count")
failure_delay = c_int32.in_dll(cann, "fake_cann_failure_delay")
rejects_next_kernel = ctypes.c_bool.in_dll(cann, "fake_cann_rejects_next_kernel")
queue_failed = ctypes.c_bool.in_dll(cann, "fake_cann_queue_failed")
# Whether the caller is the thread of torch_npu's task queue. PyDLL keeps the GIL.
is_queue_thread = ctypes.PyDLL("libascendcl.so").fake_cann_is_queue_thread
is_queue_thread.restype = ctypes.c_bool

shim = ctypes.PyDLL("libtorch_shim.so")
shim.mark_as_number.argtypes = [c_void_p]

# CANN's error codes.
INVALID = 107000
CAPTURE_DEPENDENCY = 107024
STREAM_UNJOINED = 107025
STREAM_CAPTURED = 107027
EVENT_CAPTURED = 107028
STREAM_NOT_CAPTURED = 107029
TASK_GROUP_STATUS = 107033
NO_MEMORY = 207001
NO_EVENT_RESOURCE = 207005
NO_STREAM_RESOURCE = 207008
EXECUTION_FAILED = 507011


class DeviceError(RuntimeError):
    """An error that becomes the return code `code` and CANN's last error message."""

    def __init__(self, message, code=INVALID):
        super().__init__(message)
        self.code = code


class StreamHandle(ctypes.Structure):
    """Mirrors the stream struct of cann/runtime.cpp."""

    _fields_ = (("device", c_int32), ("blocked", c_int32), ("capture", c_void_p))


class EventHandle(ctypes.Structure):
    """Mirrors the event struct of cann/runtime.cpp."""

    _fields_ = (("flags", c_uint32), ("pending", c_uint32), ("follows", c_void_p))


class TensorHandle(ctypes.Structure):
    """Mirrors the tensor struct of cann/runtime.cpp."""

    _fields_ = (
        ("data", c_size_t),
        ("offset", c_int64),
        ("dtype", c_int64),
        ("rank", c_int64),
        ("shape", c_int64 * 16),
        ("strides", c_int64 * 16),
    )


class _ThreadState(threading.local):
    # Whether one of torch_npu's kernels is running only for its checks and allocations.
    dry_run = False
    # driver.py's state between the two calls that torch_npu makes for a blocking copy.
    sync_error = None


thread = _ThreadState()
_callbacks = []


def implement(name, *argument_types):
    """Return a decorator that makes a function the implementation of the C entry point `name`.

    The function's exceptions become an error code and CANN's last error message.
    """

    def register(function):
        @skip_tracing
        def callback(*arguments):
            try:
                if fault := faults.match_fault(name):
                    time.sleep(fault.delay_seconds if is_queue_thread() else 0)
                    raise DeviceError(f"An injected failure of {name}")
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    function(*arguments)
            except DeviceError as error:
                return cann.fake_cann_fail(error.code, str(error).encode())
            except BaseException as error:
                return cann.fake_cann_fail(EXECUTION_FAILED, repr(error).encode())
            return 0

        _callbacks.append(ctypes.CFUNCTYPE(c_int32, *argument_types)(callback))
        c_void_p.in_dll(cann, f"hook_{name}").value = ctypes.cast(_callbacks[-1], c_void_p).value
        return function

    return register


def skip_tracing(function):
    """Exclude `function` and its callees from Dynamo, which does not trace real kernels either."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


_FIRST_ADDRESS = 4096


@functools.cache
def _get_address_space(dtype):
    storage = torch._C._construct_storage_from_data_pointer(
        _FIRST_ADDRESS, torch.device("cpu"), 1 << 56
    )
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


@functools.lru_cache(1 << 14)
def view_memory(address, dtype, shape, strides=(1,)):
    """Return a CPU tensor on the memory at `address`, which it does not keep allocated."""
    offset = (address - _FIRST_ADDRESS) // dtype.itemsize if address else 0
    return _get_address_space(dtype).as_strided(shape, strides, offset)


def make_cpu_alias(tensor):
    """Return a CPU tensor on the memory of the device tensor `tensor`."""
    return view_memory(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def poison_tensor(view):
    """Fill `view` with NaN or 127, so that a read of an undefined result is detected."""
    view.fill_(torch.nan if view.is_floating_point() else 127)

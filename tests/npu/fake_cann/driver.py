"""The CANN calls that cann/runtime.cpp forwards to Python: copies, events, syncs and graphs."""

import atexit
import ctypes
from ctypes import POINTER, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

import torch

from tests.npu.fake_cann import graphs, native, streams
from tests.npu.fake_cann.instruments import recorders
from tests.npu.fake_cann.native import DeviceError, implement, view_memory
from tests.npu.fake_cann.streams import Action, Task, Wait, get_event, get_stream

ACL_DTYPES = {
    0: torch.float32,
    1: torch.float16,
    2: torch.int8,
    3: torch.int32,
    4: torch.uint8,
    6: torch.int16,
    7: torch.uint16,
    8: torch.uint32,
    9: torch.int64,
    10: torch.uint64,
    11: torch.float64,
    12: torch.bool,
    16: torch.complex64,
    27: torch.bfloat16,
    35: torch.float8_e5m2,
    36: torch.float8_e4m3fn,
}
DEVICE_TO_HOST, DEVICE_TO_DEVICE = 2, 3
STREAM_SYNCHRONIZE = "stream synchronize"


def connect_hooks():
    """Enable the forwarding. Call it after torch's libraries load and before torch_npu's."""
    native.shim.forget_cuda_allocator_settings()
    connected = ctypes.c_bool.in_dll(native.cann, "fake_cann_connected")
    connected.value = True
    # This runs after torch_npu's own exit handler. Its static destructors outlive Python.
    atexit.register(setattr, connected, "value", False)


def release_gil_for_task_queue(package_directory):
    """Make torch_npu release the GIL whenever it waits for its task queue."""
    library = ctypes.CDLL(f"{package_directory}/lib/libtorch_npu.so")
    # The constructor, `Run` and the destructor of `at_npu::native::OpCommand`.
    methods = (library[f"_ZN6at_npu6native9OpCommand{name}Ev"] for name in ("C1", "3Run", "D1"))
    native.cann.fake_cann_try_legacy_operator(*methods)


def _view_bytes(address, count):
    return view_memory(address, torch.uint8, (count,))


@implement("aclrtMemcpy", c_size_t, c_size_t, c_size_t, c_size_t, c_int32)
def _copy(target, _, source, count, kind):
    # torch_npu synchronises the stream first. Count the two as one sync.
    for activity in recorders:
        if activity.syncs[-1:] == [STREAM_SYNCHRONIZE]:
            activity.syncs.pop()
    streams.record_activity("syncs", "blocking copy")
    streams.reject_in_capture("blocking copy")
    # It would only print why that synchronisation failed.
    if native.thread.sync_error:
        raise DeviceError(*native.thread.sync_error)
    # A kernel that falls back to the CPU in its dry run must not write its result twice.
    if kind == DEVICE_TO_HOST or not native.thread.dry_run:
        ctypes.memmove(target, source, count)


@implement("aclrtMemcpyAsync", c_size_t, c_size_t, c_size_t, c_size_t, c_int32, c_void_p)
def _copy_async(target, _, source, count, kind, stream):
    if not count:
        return
    if not all(map(native.cann.fake_cann_is_allocated, (target, source))):
        # torch_npu follows this call with a synchronisation.
        get_stream(stream).sync_cause = "async copy with unpinned host memory"
        if not get_stream(stream).capture:
            get_stream(stream).issue(Action(ctypes.memmove, target, source, count))
    elif not native.thread.dry_run:
        name = "aten::copy_" if kind == DEVICE_TO_DEVICE else Task.HOST_COPY
        views = [_view_bytes(target, count), _view_bytes(source, count)]
        get_stream(stream).launch(Task(name, lambda: ctypes.memmove(target, source, count), views))


@implement("aclrtMemset", c_size_t, c_size_t, c_int32, c_size_t)
def _fill(target, _, value, count):
    ctypes.memset(target, value, count)


@implement("aclrtMemsetAsync", c_size_t, c_size_t, c_int32, c_size_t, c_void_p)
def _fill_async(target, _, value, count, stream):
    if not native.thread.dry_run:
        view = _view_bytes(target, count)
        get_stream(stream).launch(Task("memset", lambda: view.fill_(value), [view]))


@implement("copy_on_device", POINTER(native.TensorHandle), POINTER(native.TensorHandle), c_void_p)
def _copy_on_device(target, source, stream):
    def make_view(tensor):
        dtype, rank = ACL_DTYPES[tensor.dtype], tensor.rank
        address = tensor.data + tensor.offset * dtype.itemsize
        return view_memory(address, dtype, tuple(tensor.shape[:rank]), tuple(tensor.strides[:rank]))

    target, source = make_view(target.contents), make_view(source.contents)
    get_stream(stream).launch(Task("aten::copy_", lambda: target.copy_(source), [target, source]))


@implement("aclrtSynchronizeStream", c_void_p)
def _synchronize_stream(handle):
    native.thread.sync_error, stream = None, get_stream(handle)
    cause, stream.sync_cause = stream.sync_cause or STREAM_SYNCHRONIZE, None
    try:
        stream.synchronize(cause)
    except DeviceError as error:
        native.thread.sync_error = str(error), error.code
        raise


@implement("aclrtSynchronizeDevice")
def _synchronize_device():
    device = c_int32()
    native.cann.aclrtGetDevice(ctypes.byref(device))
    streams.synchronize_device(device.value)


@implement("aclrtSynchronizeEvent", c_void_p)
def _synchronize_event(event):
    streams.synchronize_event(get_event(event))


@implement("aclrtRecordEvent", c_void_p, c_void_p)
def _record_event(event, stream):
    get_stream(stream).record(get_event(event))


@implement("aclrtStreamWaitEvent", c_void_p, c_void_p)
def _wait_for_event(stream, event):
    get_stream(stream).wait(get_event(event))


# An ExternalEvent is a word of device memory: 1 once it is recorded, 0 once it is waited for.
@implement("aclrtValueWrite", c_size_t, c_uint64, c_uint32, c_void_p)
def _write_word(address, value, _, stream):
    streams.record_activity("host_calls", "event record" if value else "event reset")
    get_stream(stream).issue(Action(setattr, c_uint64.from_address(address), "value", value))


@implement("aclrtValueWait", c_size_t, c_uint64, c_uint32, c_void_p)
def _wait_for_word(address, value, _, stream):
    streams.record_activity("host_calls", "event wait")
    word = c_uint64.from_address(address)
    get_stream(stream).issue(Wait(lambda: word.value == value))


@implement("aclmdlRICaptureBegin", c_void_p)
def _begin_capture(stream):
    graphs.begin_capture(get_stream(stream))


@implement("aclmdlRICaptureEnd", c_void_p, POINTER(c_void_p))
def _end_capture(stream, graph):
    graph[0] = graphs.end_capture(get_stream(stream))


@implement("aclmdlRIExecuteAsync", c_void_p, c_void_p)
def _replay(graph, stream):
    graphs.replay_graph(graph, get_stream(stream))


@implement("aclmdlRIDestroy", c_void_p)
def _destroy_graph(graph):
    graphs.destroy_graph(graph)


@implement("aclmdlRICaptureTaskGrpBegin", c_void_p)
def _begin_group(stream):
    graphs.begin_group(get_stream(stream))


@implement("aclmdlRICaptureTaskGrpEnd", c_void_p, POINTER(c_void_p))
def _end_group(stream, group):
    group[0] = graphs.end_group(get_stream(stream))


@implement("aclmdlRICaptureTaskUpdateBegin", c_void_p, c_void_p)
def _begin_update(stream, group):
    graphs.begin_update(get_stream(stream), group)


@implement("aclmdlRICaptureTaskUpdateEnd", c_void_p)
def _end_update(stream):
    graphs.end_update(get_stream(stream))

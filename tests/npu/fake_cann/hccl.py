"""A fake HCCL between local processes, over Unix sockets.

A send, and a broadcast on its root, return at once: on a device they block only their own stream.
"""

import ctypes
import functools
import itertools
import pickle
import queue
import socket
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_void_p

import torch

from tests.npu.fake_cann import streams
from tests.npu.fake_cann.native import DeviceError, implement, view_memory
from tests.npu.fake_cann.streams import Task, get_stream

DTYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    7: torch.uint8,
    10: torch.float64,
    11: torch.bfloat16,
}
SUM = 0
REDUCTIONS = {SUM: torch.add, 1: torch.mul, 2: torch.maximum, 3: torch.minimum}
# HCCL's error codes.
BAD_PARAMETER, TIMEOUT = 1, 9
# Where HcclCommConfig holds the name that torch_npu chose.
NAME_OFFSET = 32

_communicators = {}
_handles = itertools.count(1)


class Connection:
    """A socket to another rank. A thread drains it, so that a sender never waits for a receiver."""

    def __init__(self, peer):
        self._socket, self._messages = peer, queue.SimpleQueue()
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, message):
        """Send the picklable `message`."""
        self._socket.sendall(pickle.dumps(message))

    def receive(self):
        """Return the next message, or raise EOFError or queue.Empty if none arrives."""
        if (message := self._messages.get(timeout=streams.TIMEOUT_SECONDS)) is None:
            self._messages.put(None)
            raise EOFError("the peer closed the connection")
        return message

    def close(self):
        """Close the socket, which ends the thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read_messages(self):
        with self._socket, self._socket.makefile("rb") as stream:
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                while True:
                    self._messages.put(pickle.load(stream))
            self._messages.put(None)


class Communicator:
    """One rank's connection to each other rank."""

    def __init__(self, root, size, rank, name):
        self.size, self.rank, self.name = size, rank, name
        self.peers = {}
        with self._report_timeout("joining"), socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{root}-{rank}")  # An abstract socket leaves no file behind.
            listener.listen()
            listener.settimeout(streams.TIMEOUT_SECONDS)
            for other in range(rank):
                self.peers[other] = Connection(_connect(f"\0{root}-{other}"))
                self.peers[other].send(rank)
            for _ in range(rank + 1, size):
                connection = Connection(listener.accept()[0])
                self.peers[connection.receive()] = connection

    def send(self, kind, tensor, ranks):
        """Send `tensor` to each of `ranks`."""
        data = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        with self._report_timeout(kind):
            for rank in ranks:
                self.peers[rank].send((_describe_call(kind, tensor), data))

    def receive(self, kind, like, rank):
        """Return the next tensor from `rank`. Raise DeviceError unless its call equals this one."""
        call = _describe_call(kind, like)
        with self._report_timeout(call):
            other_call, data = self.peers[rank].receive()
        if other_call != call:
            calls = sorted([(self.rank, call), (rank, other_call)])
            raise DeviceError(f"Mismatched collectives: {calls}", BAD_PARAMETER)
        return torch.frombuffer(data, dtype=like.dtype)

    def exchange(self, kind, tensor):
        """Return every rank's flattened `tensor`."""
        self.send(kind, tensor, self.peers)
        return [
            self.receive(kind, tensor, rank) if rank in self.peers else tensor.flatten()
            for rank in range(self.size)
        ]

    def reduce(self, kind, tensor, reduction=SUM):
        """Return the element-wise `reduction` of every rank's `tensor`."""
        parts = self.exchange(f"{kind} (reduction {reduction})", tensor)
        return functools.reduce(REDUCTIONS[reduction], parts).view(tensor.shape)

    @contextmanager
    def _report_timeout(self, operation):
        try:
            yield
        except (OSError, EOFError, queue.Empty) as error:
            message = f"A peer of rank {self.rank} did not arrive for {operation}: {error!r}"
            raise DeviceError(message, TIMEOUT) from error


def find_communicator(name):
    """Return the communicator that torch_npu gave `name`."""
    for communicator in _communicators.values():
        if communicator.name == name:
            return communicator
    raise DeviceError(f"No HCCL communicator is named {name!r}")


def _describe_call(kind, tensor):
    return f"{kind} of {tensor.numel()} {tensor.dtype}"


def _connect(address):
    """Return a socket that is connected to `address`, once another rank listens there."""
    peer, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + streams.TIMEOUT_SECONDS
    while peer.connect_ex(address):
        if time.monotonic() > deadline:
            peer.close()
            raise TimeoutError(address)
        time.sleep(0.01)
    return peer


def _write_string(address, text):
    ctypes.memmove(address, text.encode() + b"\0", len(text.encode()) + 1)


def _launch(kind, stream, source, target, compute):
    def run():
        if source.numel() and (result := compute()) is not None:
            target.copy_(result)

    get_stream(stream).launch(Task(f"hccl::{kind}", run, [source, target], collective=True))


@implement("HcclGetRootInfo", c_void_p)
def _make_root(info):
    _write_string(info, f"fake-cann-hccl-{uuid.uuid4().hex}")


@implement("HcclCommInitRootInfoConfig", c_uint32, c_char_p, c_uint32, c_void_p, POINTER(c_void_p))
def _join_with_config(size, root, rank, config, result):
    name = (config and ctypes.string_at(config + NAME_OFFSET)) or root
    result[0] = handle = next(_handles)
    _communicators[handle] = Communicator(root.decode(), size, rank, name.decode())


@implement("HcclCommInitRootInfo", c_uint32, c_char_p, c_uint32, POINTER(c_void_p))
def _join(size, root, rank, result):
    _join_with_config(size, root, rank, None, result)


@implement("HcclGetCommName", c_void_p, c_void_p)
def _get_name(handle, result):
    _write_string(result, _communicators[handle].name)


@implement("HcclCommDestroy", c_void_p)
def _destroy(handle):
    for peer in _communicators.pop(handle).peers.values():
        peer.close()


@implement("HcclAllReduce", c_size_t, c_size_t, c_size_t, c_int32, c_int32, c_void_p, c_void_p)
def _all_reduce(source, target, count, dtype, reduction, handle, stream):
    group = _communicators[handle]
    source, target = (view_memory(address, DTYPES[dtype], (count,)) for address in (source, target))
    kind = "all_reduce"
    _launch(kind, stream, source, target, lambda: group.reduce(kind, source, reduction))


@implement("HcclReduceScatter", *[c_size_t] * 3, c_int32, c_int32, c_void_p, c_void_p)
def _reduce_scatter(source, target, count, dtype, reduction, handle, stream):
    group = _communicators[handle]
    source = view_memory(source, DTYPES[dtype], (group.size, count), (count, 1))
    target = view_memory(target, DTYPES[dtype], (count,))
    kind = "reduce_scatter"
    _launch(kind, stream, source, target, lambda: group.reduce(kind, source, reduction)[group.rank])


@implement("HcclAllGather", c_size_t, c_size_t, c_size_t, c_int32, c_void_p, c_void_p)
def _all_gather(source, target, count, dtype, handle, stream):
    group = _communicators[handle]
    source = view_memory(source, DTYPES[dtype], (count,))
    target = view_memory(target, DTYPES[dtype], (count * group.size,))
    kind = "all_gather"
    _launch(kind, stream, source, target, lambda: torch.cat(group.exchange(kind, source)))


@implement("HcclBroadcast", c_size_t, c_size_t, c_int32, c_uint32, c_void_p, c_void_p)
def _broadcast(address, count, dtype, root, handle, stream):
    group = _communicators[handle]
    view = view_memory(address, DTYPES[dtype], (count,))
    call = f"broadcast from rank {root}"
    if group.rank == root:
        _launch("broadcast", stream, view, view, lambda: group.send(call, view, group.peers))
    else:
        _launch("broadcast", stream, view, view, lambda: group.receive(call, view, root))


@implement("HcclSend", c_size_t, c_size_t, c_int32, c_uint32, c_void_p, c_void_p)
def _send(address, count, dtype, rank, handle, stream):
    group, view = _communicators[handle], view_memory(address, DTYPES[dtype], (count,))
    _launch("send", stream, view, view, lambda: group.send("send", view, [rank]))


@implement("HcclRecv", c_size_t, c_size_t, c_int32, c_uint32, c_void_p, c_void_p)
def _receive(address, count, dtype, rank, handle, stream):
    group, view = _communicators[handle], view_memory(address, DTYPES[dtype], (count,))
    _launch("receive", stream, view, view, lambda: group.receive("send", view, rank))

"""Let Triton compile for a GPU that is absent. Under the interpreter, importing this skips."""

import os
import threading
from typing import NamedTuple

import pytest

if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

# By capability, the SMs and KiB of shared memory of an A100, L40S, H100, B200 and RTX 5090.
GPU_PROPERTIES = {80: (108, 163), 89: (142, 99), 90: (132, 227), 100: (148, 227), 120: (170, 99)}


class Build(NamedTuple):
    """One compilation that missed Triton's cache."""

    name: str
    on_main_thread: bool


class FakeGpuDriver:
    """A fake Triton driver: it names the target, and records launches instead of running them.

    Its public methods other than `install` implement Triton's driver interface.
    """

    def __init__(self, capability=90):
        self.capability = capability
        # Triton keeps kernels in memory by device, so each of these starts with none.
        self.device = object()
        self.utils = self
        self.builds = []
        self.launches = []
        self.calling_threads = set()

    def install(self, monkeypatch):
        """Make this Triton's active driver, and return it."""
        monkeypatch.setattr(triton.runtime.driver, "_active", self)
        monkeypatch.setattr(triton.knobs.compilation, "listener", self._record_build)
        return self

    def _record_build(self, src, cache_hit, **details):
        if not cache_hit:
            on_main_thread = threading.current_thread() is threading.main_thread()
            self.builds.append(Build(src.name, on_main_thread))

    def get_current_device(self):
        self.calling_threads.add(threading.current_thread())
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        self.calling_threads.add(threading.current_thread())
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        num_sms, shared_kib = GPU_PROPERTIES[self.capability]
        return {"multiprocessor_count": num_sms, "max_shared_mem": shared_kib * 1024}

    def load_binary(self, name, binary, shared, device):
        assert binary.startswith(b"\x7fELF")
        # No module, so that Triton has nothing to unload through a later driver.
        return None, name, 32, 0, 1024

    def launcher_cls(self, src, metadata):
        return lambda *arguments: self.launches.append(src.name)


def fill(out, SIZE: tl.constexpr):
    """Fill `out` with ones. With `triton.jit`, `SIZE` must be a power of two."""
    tl.store(out + tl.arange(0, SIZE), 1.0)

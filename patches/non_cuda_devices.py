"""Run vLLM's GPU worker and model runner on the CPU and the NPU.

Why: they assume CUDA. Each function gives the details.
Delete when: each function's own condition holds.
"""

import atexit
import functools
import importlib
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

from vllm.config import VllmConfig
from vllm.distributed.parallel_state import GraphCaptureContext
from vllm.triton_utils.importing import TritonPlaceholder
from vllm.utils.math_utils import next_power_of_2
from vllm.utils.system_utils import set_env_var
from vllm.v1.sample.ops import topk_topp_sampler

from vllm_plugin.capture.device import NonCudaGraphDevice
from vllm_plugin.patches.after_import import register_patch
from vllm_plugin.patches.vllm_warmup import limit_warmup_requests

QWEN3_VL = "vllm.model_executor.models.qwen3_vl"
NGRAM_SPECULATOR = "vllm.v1.worker.gpu.spec_decode.ngram.speculator"


def disable_triton() -> None:
    """Remove the uses of Triton that `register_triton_kernel_overrides` cannot replace.

    Why: the runner computes grid sizes with `triton.next_power_of_2` even for overridden kernels,
    and `TritonPlaceholder` lacks that function. Top-k and top-p, and Qwen3-VL's vision encoder,
    select a Triton kernel whenever any Triton is installed, such as triton-ascend. The n-gram
    speculator refuses to start without Triton, although its kernels can be overridden.
    Delete when: `TritonPlaceholder` has that function, and a platform can declare no Triton.
    """
    TritonPlaceholder.next_power_of_2 = staticmethod(next_power_of_2)
    topk_topp_sampler.HAS_TRITON = False
    importlib.import_module(NGRAM_SPECULATOR).HAS_TRITON = True  # type: ignore[attr-defined]
    register_patch(QWEN3_VL, lambda: setattr(sys.modules[QWEN3_VL], "HAS_TRITON", False))


def disable_uva() -> None:
    """Make the runner copy its pinned buffers, for a device that cannot address host memory.

    Why: vLLM assumes that kernels can read pinned memory in place. Its copying fallback is
    otherwise selected only by disabling pinned memory, which makes every copy blocking.
    Delete when: a platform can declare that it lacks unified virtual addressing.
    """
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: False


@contextmanager
def redirect_graph_capture(graphs: NonCudaGraphDevice) -> Iterator[None]:
    """Make vLLM's graph manager capture with `graphs` inside the block.

    Why: the manager calls `torch.cuda.CUDAGraph` and `torch.cuda.graph` by name, on a CUDA stream,
    and asserts that the device communicator is CUDA's or XPU's.
    Delete when: a platform can supply its graph type and its capture stream.
    """
    from vllm.v1.worker.gpu import cudagraph_utils

    @contextmanager
    def graph_capture(device: object, stream: object) -> Iterator[GraphCaptureContext]:
        with graphs.use_capture_stream() as capture_stream:
            yield GraphCaptureContext(capture_stream)

    with (
        patch("torch.cuda.CUDAGraph", graphs.create_graph),
        patch("torch.cuda.graph", lambda graph, pool, stream: graphs.capture(graph, pool)),
        patch.object(cudagraph_utils, "graph_capture", graph_capture),
    ):
        yield


def replace_streams_and_events() -> None:
    """Replace torch's streams and events with vLLM's CPU placeholders, for the whole process.

    Why: vLLM's runner uses them on any device, and only this import installs the placeholders.
    Delete when: the runner creates them through the platform.
    """
    importlib.import_module("vllm.v1.worker.cpu.shm")


def disable_nvml_check() -> AbstractContextManager[None]:
    """Make `torch.cuda.is_available` ask the CUDA runtime instead of NVML, inside the block.

    Why: Dynamo calls it at every op, and each NVML check searches for a driver again.
    Delete when: torch caches a failed NVML check.
    """
    return set_env_var("PYTORCH_NVML_BASED_CUDA_CHECK", "0")


@contextmanager
def skip_large_batches(config: VllmConfig, max_requests: int) -> Iterator[None]:
    """Make vLLM's warmup use at most `max_requests` requests, and skip the compile ranges.

    Why: it runs a full batch and the end of each range, which takes seconds on a CPU.
    Delete when: a platform can choose the warmup sizes.
    """
    with (
        limit_warmup_requests(config, max_requests),
        patch.object(config.compilation_config, "get_compile_ranges", list),
    ):
        yield


@functools.cache
def run_finalizers_first() -> None:
    """Run `weakref.finalize` callbacks at exit before the exit handlers registered so far.

    Why: vLLM shuts an in-process engine down in such a callback. Python registers one exit handler
    for all of them, before torch_npu is imported, and runs handlers in reverse order. torch_npu's
    would therefore destroy the process groups and close the device while the engine uses them.
    Delete when: vLLM registers that shutdown with `atexit` when it creates the engine.
    """
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]

"""Time kernels on a GPU as graph replays, each of which starts with a cold L2 cache."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import triton

from vllm_plugin.devices.cuda.kernels.launch import Launcher
from vllm_plugin.ops.kernel_set import Launches

# Each round replays every side this many times, in turn, so that a drift affects all of them.
REPLAYS_PER_ROUND = 4
# Another round follows while a side's two fastest replays differ by more than this factor, as they
# do if another process uses the GPU.
MAX_SPREAD = 1.03
MAX_ROUNDS = 3
# Reading this many L2 sizes evicts everything else.
FLUSH_CACHE_SIZES = 2
# About 100 us, which is longer than the host takes to enqueue a replay and its events.
HOST_LEAD_CYCLES = 200_000


class CudaKernelTimer:
    """The `KernelTimer` of CUDA.

    It captures on the current stream, which vLLM's worker has created for that. Torch would keep
    another cuBLAS workspace for another stream.
    """

    def __init__(self) -> None:
        self._flush_buffer: torch.Tensor | None = None
        # The latest graphs keep their memory pool alive, so that the next capture reuses it.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._is_warm = False

    @cached_property
    def cache_bytes(self) -> int:
        """The size of the L2 cache."""
        return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size

    @cached_property
    def factors(self) -> dict[str, Any]:
        """The SM count, which tells MIG instances apart, the toolchain and the launch mode."""
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return {
            "SMs": gpu.multi_processor_count,
            "cuda": str(torch.version.cuda),
            "triton": triton.__version__,
            "dependent_launch": Launcher.dependent_launch,
        }

    def __enter__(self) -> None:
        # A workspace that a kernel keeps must not be cut from a large cached block: it would pin
        # that whole block, at the KV cache's expense.
        torch.cuda.empty_cache()
        if not self._is_warm:  # Loading the timer's own kernels must not count as timing.
            self.time_launches([[partial(torch.cuda._sleep, 1)]])
            self._is_warm = True

    def __exit__(self, *exception: Any) -> None:
        try:
            torch.cuda.synchronize()
        finally:
            self._flush_buffer = None
            self._graphs.clear()
        torch.cuda.empty_cache()

    def time_launches(self, sides: Sequence[Launches]) -> list[float]:
        """Return the seconds of the fastest replay of each of `sides`. Noise only adds time."""
        for launches in sides:
            self._graphs.append(self._capture_graph(launches))
        graphs = self._graphs[-len(sides) :]
        samples: list[list[float]] = [[] for _ in sides]
        for _ in range(MAX_ROUNDS):
            events = [list(map(self._replay_graph, graphs)) for _ in range(REPLAYS_PER_ROUND)]
            events[-1][-1][1].synchronize()
            for side_samples, side_events in zip(samples, zip(*events, strict=True), strict=True):
                side_samples += [start.elapsed_time(end) / 1000 for start, end in side_events]
                side_samples.sort()
            if all(second <= first * MAX_SPREAD for first, second, *_ in samples):
                break
        # Only now: destroying a graph frees its stream's cuBLAS workspace, which `graphs` use.
        self._graphs = graphs
        return [side_samples[0] for side_samples in samples]

    def _capture_graph(self, launches: Launches) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[-1].pool() if self._graphs else None
        # Other threads may call CUDA meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
        return graph

    def _replay_graph(self, graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, ...]:
        """Enqueue a flush of L2 and a replay, and return the events around the replay."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if self._flush_buffer is None:
            element_count = FLUSH_CACHE_SIZES * self.cache_bytes // 4
            self._flush_buffer = torch.zeros(element_count, dtype=torch.float32, device="cuda")
        # Writing would leave dirty lines, whose write-back the replay would pay for.
        self._flush_buffer.sum()
        # The host must have enqueued the replay by the time that the GPU reaches `start`.
        torch.cuda._sleep(HOST_LEAD_CYCLES)
        start.record()
        graph.replay()
        end.record()
        return start, end

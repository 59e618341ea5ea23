"""Graph capture on CUDA."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.utils.torch_utils import weak_ref_tensor

from vllm_plugin.capture.timer import EventTimer


class CudaGraphs:
    """The `GraphDevice` of CUDA."""

    create_graph = torch.cuda.CUDAGraph
    start_timer = EventTimer
    weak_ref_tensor = staticmethod(weak_ref_tensor)

    @contextmanager
    def capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
        """Capture the block into `graph` on the stream that vLLM has made current.

        `torch.cuda.graph` would also synchronise and empty the allocator's cache, once for every
        piece and size.
        """
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()

    def make_capturable(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return `compiled` unchanged: a CUDA graph records every kernel launch."""
        return compiled

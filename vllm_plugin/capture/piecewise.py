"""Capture and replay of the pieces between attention calls, on any device."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.compilation.counter import compilation_counter
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, get_forward_context

from vllm_plugin.capture.addresses import InputAddresses
from vllm_plugin.capture.device import Graph, GraphDevice
from vllm_plugin.log import logger


class WarmupState(Protocol):
    """Tells whether warmup has ended."""

    is_ready: bool


class _GraphEntry(NamedTuple):
    graph: Graph
    addresses: InputAddresses
    outputs: Any


class CapturedPiece(CUDAGraphWrapper):
    """Captures its piece on the first call for each batch size, and replays it after that.

    It derives from vLLM's wrapper because memory profiling captures against a throwaway KV cache
    and pool, and then clears only instances of that class. Each replay checks the addresses of its
    inputs until `state.is_ready`, and at the DEBUG log level always.
    """

    def __init__(
        self,
        piece: Callable[..., Any],
        input_names: Sequence[str],
        device: GraphDevice,
        config: VllmConfig,
        state: WarmupState,
    ) -> None:
        super().__init__(piece, config, CUDAGraphMode.PIECEWISE)
        self._input_names = input_names
        self._device = device
        self._state = state
        self._always_check = logger.isEnabledFor(logging.DEBUG)

    def __call__(self, *inputs: Any) -> Any:
        """Replay the graph of the current batch size, or capture it if there is none."""
        batch = get_forward_context().batch_descriptor
        captured = self.concrete_cudagraph_entries.get(batch)
        if captured is None:
            return self._capture_graph(batch, inputs)
        if self._always_check or not self._state.is_ready:
            captured.addresses.check_unchanged(inputs)
        captured.graph.replay()
        return captured.outputs

    def _capture_graph(self, batch: BatchDescriptor, inputs: Sequence[Any]) -> Any:
        graph = self._device.create_graph()
        with (
            capture_pool(self.graph_pool, self.vllm_config) as pool,
            self._device.capture(graph, pool),
        ):
            outputs = self.runnable(*inputs)
        self.concrete_cudagraph_entries[batch] = _GraphEntry(
            graph,
            InputAddresses(self._input_names, inputs),
            tree_map_only(Tensor, self._device.weak_ref_tensor, outputs),
        )
        compilation_counter.num_cudagraph_captured += 1
        # The caller owns these, so the pool keeps them for as long as later pieces read them.
        return outputs


class StaticBuffer:
    """Gives a new tensor from a splitting op the same address on every step."""

    def __init__(self) -> None:
        self._storage: torch.UntypedStorage | None = None
        self._buffers: dict[BatchDescriptor, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` into the buffer of the current batch size, and return that buffer."""
        batch = get_forward_context().batch_descriptor
        if batch not in self._buffers:
            buffer = torch.empty_like(tensor)
            # Sizes are captured largest first, so one allocation usually serves them all.
            if self._storage is None or self._storage.nbytes() < buffer.nbytes:
                self._storage = buffer.untyped_storage()
            self._buffers[batch] = buffer.set_(self._storage, 0, buffer.shape, buffer.stride())
        return self._buffers[batch].copy_(tensor)

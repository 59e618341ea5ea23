"""The graph managers of a draft model, on the devices without Triton."""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from vllm_plugin.steps.graph_manager import (
    BoundedPadding,
    BoundedPaddingGraphManager,
    ForwardFunction,
)


class DraftGraphManager(BoundedPadding, SpeculatorCudaGraphManager):
    """Pads and warms up as the target's manager does.

    The prefill of EAGLE and MTP reads the target's attention metadata, so both managers must select
    graphs of the same shape.
    """

    def plan_graphs(
        self, target: BoundedPaddingGraphManager, wrap_forward: Callable[[Any], Any]
    ) -> None:
        """Plan graphs for the request counts of `target`. vLLM would plan all up to the maximum.

        Args:
            wrap_forward: Returns what the device captures in place of the draft's forward function.
        """
        self._target, self._wrap_forward = target, wrap_forward
        self.max_padding_tokens, self.decode_request_sizes = target.max_padding_tokens, None
        for table in self._decode_descs, self._candidates, self._capture_descs:
            table.clear()
        self._init_candidates()

    def capture(self, forward_fn: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Capture the planned graphs of `forward_fn`."""
        super().capture(self._wrap_forward(forward_fn), *args, **kwargs)

    def _warmup_for_capture(self, forward_fn: ForwardFunction) -> None:
        self._target._warmup_for_capture(forward_fn)

"""Adapt vLLM's pipeline and data parallelism to the CPU and the NPU.

Why: they assume CUDA's streams, graphs and KV write. Each function gives the details.
Delete when: each function's own condition holds.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from vllm import forward_context
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import dp_utils, pp_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_plugin.patches import wrap_function


def redirect_pipeline_streams() -> None:
    """Make the broadcast of sampled tokens between pipeline stages use the NPU's streams.

    Why: `PPHandler` calls `torch.cuda.Stream`, `stream` and `current_stream` by name.
    Delete when: it uses `torch.accelerator`.
    """
    pp_utils.torch = SimpleNamespace(**vars(torch) | {"cuda": torch.get_device_module("npu")})


@functools.cache
def exclude_token_counts_from_graphs() -> None:
    """Keep the CPU's graphs from recording vLLM's arithmetic on the ranks' token counts.

    Why: the counts are constant in a graph, but are host tensors, which on the CPU cannot be told
    from the model's. A recording rejects any read of a tensor's value.
    Delete when: `DPMetadata` holds the counts as integers.
    """
    for owner, name in (
        (forward_context.DPMetadata, "make"),
        (forward_context, "_compute_sp_num_tokens"),
    ):
        setattr(owner, name, _disable_current_modes()(getattr(owner, name)))


@functools.cache
def bound_data_parallel_padding() -> None:
    """Make data-parallel ranks run without a graph if it exceeds one's `max_padding_tokens`.

    Why: vLLM pads every rank to the graph of the largest batch, and does not tell the graph manager
    the smallest. On the NPU, padding beyond that limit would overwrite a request's KV cache.
    Delete when: the manager's `dispatch` receives each rank's token count.
    """

    @wrap_function(dp_utils, "sync_cudagraph_and_dp_padding")
    def agree_on_graph(
        manager: Any, desired: Any, num_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        agree = functools.partial(agree_on_graph.__wrapped__, manager)
        graph, state = agree(desired, num_tokens, *args, **kwargs)
        # All ranks have the same answer, so only a large graph costs a second exchange.
        if graph.cg_mode == CUDAGraphMode.NONE or graph.num_tokens <= manager.max_padding_tokens:
            return graph, state
        # The batch of an idle rank has this many tokens, which are padding too.
        real_tokens = num_tokens if num_tokens > manager.decode_query_len else 0
        if graph.num_tokens - real_tokens > manager.max_padding_tokens:
            desired = BatchExecutionDescriptor(
                CUDAGraphMode.NONE, num_tokens, None, num_active_loras=desired.num_active_loras
            )
        return agree(desired, num_tokens, *args, **kwargs)

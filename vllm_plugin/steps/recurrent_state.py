"""The recurrent state of a hybrid model's Gated DeltaNet layers.

A request's state is one block in each state group. That block changes only when the scheduler
allocates a new one, and the runner then loads the batch again. So a full-step graph needs no stage
for the state: its indices are constant between two loads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import is_mamba_group, is_mamba_prefix_caching_group
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.utils import AttentionGroup


def list_attention_groups(runner: GPUModelRunner) -> list[AttentionGroup]:
    """Return the runner's attention groups, without those of recurrent layers."""
    return [
        group
        for groups in runner.attn_groups
        for group in groups
        if not isinstance(group.kv_cache_spec, MambaSpec)
    ]


def has_moving_states(config: KVCacheConfig) -> bool:
    """Return whether a request's state moves to a new block at each block boundary."""
    return any(map(is_mamba_prefix_caching_group, config.kv_cache_groups))


class TorchHybridModelState(MambaHybridModelState):
    """Copies states between blocks with torch ops, for a device without Triton.

    vLLM's kernels keep each request's block column on the device, because speculative decoding
    hides it from the host. Without that, it follows from the host's token counts.
    """

    def initialize_kv_cache(self, config: KVCacheConfig, block_tables: BlockTables) -> None:
        """Turn off the base class's state copies, which this flag enables."""
        self.prefix_caching = False

    def preprocess_state(
        self,
        batch: InputBatch,
        block_tables: Sequence[Tensor],
        config: KVCacheConfig,
        num_computed_tokens: Tensor,
    ) -> None:
        """Copy the state of each request whose last token in `batch` lies in a new block."""
        if not self.cache_config.enable_prefix_caching:
            return
        ends = batch.seq_lens_cpu_upper_bound[: batch.num_reqs].numpy()
        lengths = np.stack([ends - batch.num_scheduled_tokens, ends])
        source, target = (lengths - 1) // self.cache_config.mamba_block_size
        # A request without computed tokens has the source column -1, and no state yet.
        (rows,) = np.nonzero((source >= 0) & (source != target))
        if not len(rows):
            return
        layers = self.vllm_config.compilation_config.static_forward_context
        for group, table in zip(config.kv_cache_groups, block_tables, strict=True):
            if is_mamba_group(group):
                offsets = rows * table.shape[1] + np.stack([source[rows], target[rows]])
                entries = async_tensor_h2d(offsets.ravel(), device=self.device)
                sources, targets = table.view(-1).index_select(0, entries).long().chunk(2)
                for name in group.layer_names:
                    for state in layers[name].kv_cache:
                        state.index_copy_(0, targets, state.index_select(0, sources))

    def postprocess_state(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the base class only accounts for accepted draft tokens."""

"""Append KV blocks to the block tables of a batch that is already loaded."""

from collections.abc import Sequence

import numpy as np
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import AttentionGroup

# A request's row in the batch, its request index, and its new block IDs for each KV cache group.
type NewBlocks = tuple[int, int, tuple[list[int], ...]]


def append_blocks(tables: BlockTables, new_blocks: list[NewBlocks]) -> None:
    """Write `new_blocks` to the requests' tables and to the batch's, which attention reads.

    vLLM stages the writes in five buffers, and then gathers every row of the batch again.
    """
    counts = tables.num_blocks.np
    for group, batch_table in enumerate(tables.input_block_tables):
        request_table, entries = tables.block_tables[group].gpu, []
        width = batch_table.shape[1]
        for row, req_index, block_ids in new_blocks:
            start = counts.item(group, req_index)
            end = counts[group, req_index] = start + len(block_ids[group])
            if end > width:
                raise RuntimeError(f"A request has {end} KV blocks, but its table holds {width}.")
            for column, block_id in enumerate(block_ids[group], start):
                entries.append((req_index * width + column, row * width + column, block_id))
        if batch_table.is_cpu:  # Its steps are synchronous, and NumPy's calls cost far less.
            request_entries, batch_entries = request_table.numpy().flat, batch_table.numpy().flat
            for request_offset, batch_offset, block_id in entries:
                request_entries[request_offset] = batch_entries[batch_offset] = block_id
        elif entries:
            array = np.array(list(zip(*entries, strict=True)), np.int64)
            columns = async_tensor_h2d(array, device=batch_table.device)
            request_offsets, batch_offsets, values = columns.unbind()
            values = values.int()
            request_table.view(-1).index_copy_(0, request_offsets, values)
            batch_table.view(-1).index_copy_(0, batch_offsets, values)


def map_kernel_blocks(groups: Sequence[AttentionGroup], tables: BlockTables, num_rows: int) -> None:
    """Recompute from the batch's block tables those that `groups` read, in kernel blocks."""
    for group in groups:
        table = tables.input_block_tables[group.kv_cache_group_id]
        group.map_to_kernel_block_table(table[:num_rows])

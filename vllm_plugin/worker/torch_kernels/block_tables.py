"""Kernels for block tables, slot mappings, and the staged writes that fill per-request state."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.v1.worker.gpu.block_table import BlockTables

from .indexing import Segments, assign_where, build_length_mask, get_query_bounds
from .launch import Grid, get_pointees, register_pointees, reject_feature


class _KVCacheGroup(NamedTuple):
    """One KV cache group, with host copies of the settings that vLLM's kernels load.

    Attributes:
        table: The block ids, one row per request index.
        block_size: Tokens per block.
        window_reach: How many earlier tokens its sliding window covers, or 0 without one.
        has_slot_mapping: Whether slot mappings are computed for it.
    """

    table: Tensor
    block_size: int
    window_reach: int
    has_slot_mapping: bool


def attach_block_tables(block_tables: BlockTables) -> None:
    """Register the tables behind the pointer tensors that `block_tables` passes to its kernels."""
    settings = zip(
        (staged.gpu for staged in block_tables.block_tables),
        block_tables.block_sizes,
        block_tables.sliding_window_reach.tolist(),
        block_tables.slot_mapping_enabled.tolist(),
        strict=True,
    )
    register_pointees(block_tables.block_table_ptrs, [_KVCacheGroup(*group) for group in settings])
    register_pointees(block_tables.input_block_table_ptrs, block_tables.input_block_tables)


def apply_staged_writes(
    target: Tensor,
    target_stride: int | Tensor,
    rows: Tensor,
    first_columns: Tensor,
    contents: Tensor,
    ends: Tensor,
    group_ids: Tensor,
    *,
    MULTI_GROUP: bool,
    **_tiling: int,
) -> None:
    """Copy consecutive segments of `contents`, which end at `ends`, into `rows` of `target`.

    With `MULTI_GROUP`, `target` holds pointers to block tables, and `group_ids` selects the table
    of each segment.
    """
    elements = Segments(torch.nn.functional.pad(ends[:-1], (1, 0)), ends, contents.shape[0])
    row_strides = target_stride[group_ids] if isinstance(target_stride, Tensor) else target_stride
    offsets = elements.arange_from(rows.long() * row_strides + first_columns)
    if not MULTI_GROUP:
        target.view(-1).index_copy_(0, offsets, contents)
        return
    element_groups = elements.repeat_values(group_ids)
    for group_id, group in enumerate(get_pointees(target)):
        in_group = element_groups == group_id
        assign_where(group.table.view(-1), offsets * in_group, contents, in_group)


def gather_block_tables(
    grid: Grid,
    req_indices: Tensor,
    source_pointers: Tensor,
    batch_pointers: Tensor,
    _table_strides: Tensor,
    num_blocks: Tensor,
    _num_blocks_stride: int,
    num_requests: int,
    num_computed_tokens: Tensor,
    _window_reaches: Tensor,
    _block_sizes: Tensor,
    *,
    MASK_SLIDING_WINDOW: bool,
    **_tiling: int,
) -> None:
    """Copy the batch's rows into the block tables that attention reads, and zero the padding rows.

    Entries behind a sliding window repeat the window's first block. vLLM's kernel writes block 0
    there, but on the NPU padding tokens write to that block, and attention's mask does not cancel a
    NaN among them.
    """
    _, num_rows = grid
    groups = zip(get_pointees(source_pointers), get_pointees(batch_pointers), strict=True)
    for group_id, (group, batch_table) in enumerate(groups):
        if num_rows > num_requests:
            batch_table[num_requests:num_rows].zero_()
        counts = num_blocks[group_id].index_select(0, req_indices)
        width = max(counts.tolist(), default=0) if counts.is_cpu else batch_table.shape[1]
        blocks = group.table[:, :width].index_select(0, req_indices)
        if MASK_SLIDING_WINDOW and group.window_reach > 0:
            # Blocks behind the window may have been reallocated to another request.
            window_starts = num_computed_tokens.index_select(0, req_indices) - group.window_reach
            first_columns = (window_starts // group.block_size).unsqueeze(1)
            columns = torch.arange(width, device=blocks.device).maximum(first_columns)
            blocks = blocks.gather(1, columns)
        target = batch_table[:num_requests, :width]
        target.copy_(blocks.where(build_length_mask(counts, width), target))


def compute_slot_mappings(
    _max_num_tokens: int,
    req_indices: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    table_pointers: Tensor,
    _table_strides: Tensor,
    _block_sizes: Tensor,
    _mapping_enabled: Tensor,
    _dcp_sharded: Tensor,
    slot_mappings: Tensor,
    _slot_mappings_stride: int,
    _cp_rank: int,
    *,
    CP_SIZE: int,
    PAD_ID: int,
    **_tiling: int,
) -> None:
    """Write each token's KV cache slot. Padding and negative request indices get `PAD_ID`."""
    reject_feature("Context parallelism", used=CP_SIZE != 1)
    starts, ends = get_query_bounds(query_start_loc, req_indices)
    tokens = Segments(starts, ends, min(positions.shape[0], slot_mappings.shape[1]))
    token_reqs = tokens.repeat_values(req_indices)
    unmapped = token_reqs < 0
    if tokens.valid_mask is not None:
        unmapped |= ~tokens.valid_mask
    positions = positions[: tokens.size].masked_fill(unmapped, 0)
    if not positions.is_cpu:
        positions = positions.int()  # An NPU divides int64 on its AI CPU.

    slot_mappings.fill_(PAD_ID)
    for group_id, group in enumerate(get_pointees(table_pointers)):
        if group.has_slot_mapping:
            blocks = group.table[token_reqs, positions // group.block_size]
            mapping = slot_mappings[group_id, : tokens.size]
            torch.add(positions % group.block_size, blocks, alpha=group.block_size, out=mapping)
            mapping.masked_fill_(unmapped, PAD_ID)

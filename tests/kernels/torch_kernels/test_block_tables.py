"""Staged writes, block tables and slot mappings against vLLM's Triton kernels."""

from tests.kernels.torch_kernels.harness import (
    CPU,
    MAX_REQUESTS,
    compare_with_triton,
    make_ints,
    make_offsets,
    make_req_indices,
    use_torch_kernels,
)

# isort: split
import weakref

import pytest
import torch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from vllm_plugin.worker.torch_kernels import attach_block_tables

MAX_MODEL_LEN = 48
MAX_TOKENS = 50

LAYOUTS = {
    "one group": {"block_sizes": [4]},
    "sliding window": {"block_sizes": [4, 2], "sliding_window_reach": [0, 7]},
    "unmapped group": {"block_sizes": [8, 3, 4], "slot_mapping_enabled": [True, True, False]},
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def make_empty_tables(block_sizes, **options):
    """Return vLLM's `BlockTables`, with one KV cache group for each of `block_sizes`."""
    return BlockTables(
        block_sizes,
        MAX_REQUESTS,
        MAX_TOKENS,
        [MAX_MODEL_LEN // size for size in block_sizes],
        CPU,
        **options,
    )


def append_blocks(tables, req_index, num_tokens, overwrite):
    """Stage random block ids for `num_tokens` tokens of one request, in every group."""
    blocks = tuple(
        make_ints(1, 999, -(-num_tokens // size)).tolist() for size in tables.block_sizes
    )
    tables.append_block_ids(req_index, blocks, overwrite)


def make_filled_tables(layout):
    """Return tables and the `lengths` that their rows cover. Later entries are stale."""
    tables = make_empty_tables(**layout)
    attach_block_tables(tables)
    lengths = make_ints(8, MAX_MODEL_LEN + 1, MAX_REQUESTS)
    for staged in tables.block_tables:
        staged.gpu.random_(1, 999)
    for req_index, length in enumerate(lengths.tolist()):
        append_blocks(tables, req_index, length, overwrite=True)
    tables.apply_staged_writes()
    return tables, lengths


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@compare_with_triton("_apply_write_kernel", num_seeds=1)
def test_staged_writes_match_triton(dtype):
    matrix = StagedWriteTensor((MAX_REQUESTS, 1500), dtype, CPU)
    vector = StagedWriteTensor(MAX_REQUESTS, dtype, CPU)
    for req_index, length in zip(make_req_indices(3).tolist(), [1, 1300, 9], strict=True):
        values = (100 * torch.randn(length)).to(dtype).tolist()
        matrix.stage_write(req_index, 11 * req_index, values)
        vector.stage_write_elem(req_index, values[0])
    matrix.apply_write()
    vector.apply_write()
    return matrix.gpu, vector.gpu


@layouts
@compare_with_triton("_apply_write_kernel", num_seeds=1)
def test_appended_blocks_match_triton(layout):
    tables = make_empty_tables(**layout)
    attach_block_tables(tables)
    for req_indices in ([0, 7], [7, 2, 0]):
        for req_index in req_indices:
            append_blocks(tables, req_index, int(make_ints(1, 17, 1)), overwrite=False)
        tables.apply_staged_writes()
    return [staged.gpu for staged in tables.block_tables]


@layouts
@compare_with_triton("_gather_block_tables_kernel", num_seeds=2)
def test_gathered_tables_match_triton_as_the_batch_shrinks(layout):
    tables, lengths = make_filled_tables(layout)
    num_computed_tokens = lengths - make_ints(1, 9, MAX_REQUESTS)
    snapshots = []
    for num_requests, num_padded_requests in [(6, 8), (5, 5), (1, 2)]:
        tables.gather_block_tables(
            make_req_indices(num_requests),
            num_padded_requests,
            num_computed_tokens=num_computed_tokens,
        )
        for table in tables.input_block_tables:
            snapshots.append(fill_leading_null_blocks(table))
            table.copy_(snapshots[-1])
    return snapshots


def fill_leading_null_blocks(table):
    """Return `table` with each row's leading zeros replaced by its first other block id."""
    is_leading = (table != 0).cumsum(1) == 0
    first_columns = is_leading.sum(1, keepdim=True).clamp(max=table.shape[1] - 1)
    return table.gather(1, first_columns).where(is_leading, table)


@pytest.mark.parametrize("on_device", [False, True])
def test_entries_behind_a_window_repeat_its_first_block(on_device):
    tables = make_empty_tables([4], sliding_window_reach=[5])
    attach_block_tables(tables)
    num_computed_tokens = torch.zeros(MAX_REQUESTS, dtype=torch.int32)
    num_computed_tokens[:2] = torch.tensor([17, 3])
    with use_torch_kernels(on_device):
        # The scheduler gives block 0 for the entries behind the window after a prefix cache hit.
        tables.append_block_ids(0, ([0, 11, 12, 13, 14],), overwrite=True)
        tables.append_block_ids(1, ([21, 22, 23, 24, 25],), overwrite=True)
        tables.apply_staged_writes()
        (table,) = tables.gather_block_tables(
            torch.arange(2), 2, num_computed_tokens=num_computed_tokens
        )
    assert table[:, :5].tolist() == [[13, 13, 13, 13, 14], [21, 22, 23, 24, 25]]


@layouts
@compare_with_triton("_compute_slot_mappings_kernel", num_seeds=2)
def test_slot_mappings_match_triton_with_padding_and_absent_requests(layout):
    tables, lengths = make_filled_tables(layout)
    snapshots = []
    for req_indices, padding in [([4, -1, 0, 7, 2], 5), ([3], 0), ([1, -1], 3)]:
        query_lens = make_ints(1, 9, len(req_indices))
        ranges = zip(lengths[req_indices].tolist(), query_lens.tolist(), strict=True)
        stale = torch.full((padding,), 10 * MAX_MODEL_LEN)
        positions = torch.cat([*(torch.arange(end - size, end) for end, size in ranges), stale])
        tables.compute_slot_mappings(
            torch.tensor(req_indices),
            make_offsets(query_lens, padding=2),
            positions,
            len(positions),
        )
        snapshots.append(tables.slot_mappings.clone())
    return snapshots


def test_unattached_tables_raise_runtime_error():
    with use_torch_kernels(), pytest.raises(RuntimeError, match="attach_block_tables"):
        make_empty_tables([4]).gather_block_tables(torch.tensor([0]), 1)


def test_context_parallelism_is_rejected():
    tables = make_empty_tables([4], cp_size=2)
    attach_block_tables(tables)
    one = torch.tensor([1])
    with use_torch_kernels(), pytest.raises(NotImplementedError, match="Context parallelism"):
        tables.compute_slot_mappings(one, make_offsets(one), one, 1)


def test_attaching_does_not_keep_the_tables_alive():
    tables = make_empty_tables([4])
    attach_block_tables(tables)
    table = weakref.ref(tables.block_tables[0].gpu)
    del tables
    assert table() is None

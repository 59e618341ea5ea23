"""The kernel that zeroes KV cache blocks before a new request uses them."""

from collections.abc import Iterable

import torch
from torch import Tensor
from vllm.v1.worker.utils import KVBlockZeroer

from .launch import get_pointees, register_pointees

# vLLM measures the regions to zero in int32 words, for any cache dtype.
_WORD_DTYPE = torch.int32


def attach_kv_caches(zeroer: KVBlockZeroer | None, kv_caches: Iterable[Tensor]) -> None:
    """Register the views of `kv_caches` behind the pointers that `zeroer` passes to its kernel."""
    if zeroer is None or zeroer._meta is None:
        return
    pointers, block_strides, page_sizes, *_ = zeroer._meta
    caches = list(kv_caches)
    regions = zip(pointers.tolist(), block_strides.tolist(), page_sizes.tolist(), strict=True)
    register_pointees(pointers, [_view_pages(caches, *region) for region in regions])


def _view_pages(caches: list[Tensor], address: int, block_stride: int, page_size: int) -> Tensor:
    """Return the cache memory from `address` on as one row of `page_size` words per block."""
    for cache in caches:
        storage = cache.untyped_storage()
        byte_offset = address - storage.data_ptr()
        if 0 <= byte_offset < storage.nbytes():
            word_offset = byte_offset // _WORD_DTYPE.itemsize
            words = cache.new_empty(0, dtype=_WORD_DTYPE)
            num_words = (storage.nbytes() - byte_offset) // _WORD_DTYPE.itemsize
            num_blocks = (num_words - page_size) // block_stride + 1
            return words.set_(storage, word_offset, (num_blocks, page_size), (block_stride, 1))
    raise ValueError(f"None of the given KV caches contains the address {address:#x}.")


def zero_kv_blocks(
    pointers: Tensor,
    _block_strides: Tensor,
    _page_sizes: Tensor,
    block_ids: Tensor,
    **_tiling: int,
) -> None:
    """Zero the blocks `block_ids` in every region of `pointers`."""
    for pages in get_pointees(pointers):
        pages.index_fill_(0, block_ids, 0)

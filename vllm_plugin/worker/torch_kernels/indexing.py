"""Ragged and masked indexing whose shapes do not depend on the values of device tensors.

On a device, these functions also avoid the ops and dtypes that an NPU runs on its scalar AI CPU.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

BITS_PER_WORD = 32

# Caps each temporary of a pass over the vocabulary at 64 MiB of float32.
MAX_ELEMENTS_PER_PASS = 1 << 24


def find_segments(ends: Tensor, index: Tensor) -> Tensor:
    """Return how many of the ascending `ends` are at most each of `index`, row by row."""
    if ends.is_cpu or index.numel() * ends.shape[-1] > MAX_ELEMENTS_PER_PASS:
        return torch.searchsorted(ends, index, right=True)
    return (index.unsqueeze(-1) >= ends.unsqueeze(-2)).sum(-1, dtype=torch.int32)


def split_words(values: Tensor) -> Tensor:
    """Return a view of int64 `values` with a new last dimension: the low and high int32 words."""
    return values.unsqueeze(-1).view(torch.int32)


def gather_entries(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `matrix[rows, columns]`, where the two indices may be broadcast."""
    return matrix[(rows, columns) if matrix.is_cpu else torch.broadcast_tensors(rows, columns)]


class Segments:
    """A partition of a flat buffer into consecutive segments, such as tokens by request.

    Args:
        starts, ends: The first element and the exclusive end of each segment.
        capacity: The length of the buffer. If `ends` is on a device, all `capacity` elements are
            enumerated, and those past the last end are assigned to the last segment.

    Attributes:
        size: The number of enumerated elements.
        index: `arange(size)`.
        segment_ids: The segment of each element.
        valid_mask: Whether each element precedes the last end. None on the host, where all do.
    """

    def __init__(self, starts: Tensor, ends: Tensor, capacity: int) -> None:
        self.starts = starts
        self.size = int(ends[-1]) if ends.is_cpu else capacity
        self.index = torch.arange(self.size, dtype=ends.dtype, device=ends.device)
        self.segment_ids = find_segments(ends, self.index)
        self.valid_mask: Tensor | None = None
        if not ends.is_cpu:
            self.valid_mask = self.segment_ids < ends.shape[0]
            self.segment_ids.clamp_(max=ends.shape[0] - 1)

    def repeat_values(self, per_segment: Tensor) -> Tensor:
        """Return each segment's entry of `per_segment`, repeated for all its elements."""
        return per_segment.index_select(0, self.segment_ids)

    def arange_from(self, first_values: Tensor) -> Tensor:
        """Return values that count up from `first_values` within each segment."""
        return self.repeat_values(first_values - self.starts).add_(self.index)

    def store_values(self, buffer: Tensor, values: Tensor) -> None:
        """Write one of `values` per valid element, and leave the rest of `buffer` unchanged."""
        target = buffer[: self.size]
        target.copy_(values if self.valid_mask is None else values.where(self.valid_mask, target))


def get_query_bounds(query_start_loc: Tensor, req_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each request's start and exclusive end token, without the graph's padding requests."""
    num_requests = req_indices.shape[0]
    return query_start_loc[:num_requests], query_start_loc[1 : num_requests + 1]


def gather_tokens(all_token_ids: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
    """Return `all_token_ids[req_indices, positions]`, with `positions` clamped to the row."""
    columns = positions.clamp(0, all_token_ids.shape[1] - 1)
    return gather_entries(all_token_ids, req_indices, columns)


def assign_where(target: Tensor, index: Tensor, values: Tensor, mask: Tensor) -> None:
    """Set `target[index] = values` where `mask` is true, in an integer tensor.

    It adds the difference, so a masked-out entry adds zero and may share its index with another
    entry. Writing its old value back would race with that entry's write.
    """
    if target.dtype == torch.int64 and not target.is_cpu:
        target, values, mask = split_words(target), split_words(values.long()), mask.unsqueeze(-1)
    delta = (values - target.index_select(0, index)).mul_(mask)
    target.index_add_(0, index, delta.to(target.dtype))


def iter_row_chunks(matrix: Tensor, mask: Tensor | None = None) -> Iterator[slice]:
    """Return row slices of `matrix` that cover at least the rows where `mask` is non-zero.

    On the host each slice is one row, which fits in the CPU cache, and masked-out rows are skipped.
    On a device no row can be skipped, so the caller's computation must leave those rows unchanged.
    """
    num_rows, width = matrix.shape
    if matrix.is_cpu:
        flags = [True] * num_rows if mask is None else mask.tolist()
        return (slice(row, row + 1) for row, flag in enumerate(flags) if flag)
    step = max(1, MAX_ELEMENTS_PER_PASS // width)
    return (slice(row, row + step) for row in range(0, num_rows, step))


def build_length_mask(counts: Tensor, width: int) -> Tensor:
    """Return a mask of `width` columns that is true in the first `counts[row]` of each row."""
    return torch.arange(width, device=counts.device) < counts.unsqueeze(1)


def is_in_vocabulary(token_ids: Tensor, vocab_size: int) -> Tensor:
    """Return whether each of `token_ids` is in `[0, vocab_size)`."""
    return (token_ids >= 0) & (token_ids < vocab_size)


def build_token_mask(token_ids: Tensor, mask: Tensor, vocab_size: int) -> Tensor:
    """Return, for each row of `token_ids`, a mask over the vocabulary of the ids that it lists.

    Ids where `mask` is false and ids outside the vocabulary are ignored.
    """
    # Masked ids go to an extra column, which is sliced off.
    columns = torch.where(mask & is_in_vocabulary(token_ids, vocab_size), token_ids, vocab_size)
    token_mask = mask.new_zeros(token_ids.shape[0], vocab_size + 1, dtype=torch.uint8)
    return token_mask.scatter_(1, columns.long(), 1).view(torch.bool)[:, :vocab_size]


@cache
def _get_bit_values(device: torch.device) -> Tensor:
    return (1 << torch.arange(BITS_PER_WORD)).to(device, torch.int32)


def unpack_bits(words: Tensor, width: int) -> Tensor:
    """Expand each row of int32 `words`, least significant bit first, into `width` booleans."""
    return (words.unsqueeze(2) & _get_bit_values(words.device)).bool().flatten(1)[:, :width]


def pack_bits(bits: Tensor) -> Tensor:
    """Pack rows of booleans, whose width is a multiple of 32, into int32. Inverts `unpack_bits`."""
    weighted = bits.unflatten(1, (-1, BITS_PER_WORD)) * _get_bit_values(bits.device)
    return weighted.sum(2, dtype=torch.int32)

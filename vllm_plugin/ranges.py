"""Compile ranges, and the dispatch of a token count to one of them."""

from collections.abc import Iterable
from typing import NamedTuple


class TokenRange(NamedTuple):
    """A compile range: the token counts from `start` to `end`, both included."""

    start: int
    end: int

    @property
    def single_size(self) -> int | None:
        """The range's only token count, or None if it has several."""
        return self.start if self.start == self.end else None

    def __str__(self) -> str:
        return str(self.start) if self.single_size else f"{self.start}-{self.end}"


class RangePlan:
    """The compile ranges for 1 to `max_tokens` tokens.

    Args:
        endpoints: The token counts at which a range ends.
        sizes: Single sizes, each of which takes precedence over the range that contains it.

    Attributes:
        ranges: In ascending order, without those to which no token count dispatches.
    """

    def __init__(self, max_tokens: int, endpoints: Iterable[int], sizes: Iterable[int] = ()):
        self.max_tokens = max_tokens
        self._dispatch_table: list[TokenRange] = []
        for end in sorted({max_tokens, *(end for end in endpoints if end < max_tokens)}):
            start = len(self._dispatch_table) + 1
            self._dispatch_table += [TokenRange(start, end)] * (end - start + 1)
        for size in sizes:
            if size <= max_tokens:
                self._dispatch_table[size - 1] = TokenRange(size, size)
        self.ranges = sorted(set(self._dispatch_table))

    def get_range(self, num_tokens: int) -> TokenRange:
        """Return the range to which `num_tokens` dispatches, or raise ValueError."""
        if not 1 <= num_tokens <= self.max_tokens:
            raise ValueError(f"{num_tokens=} is outside the compile ranges 1-{self.max_tokens}.")
        return self._dispatch_table[num_tokens - 1]

    def get_token_counts(self, compile_range: TokenRange) -> list[int]:
        """Return the token counts that dispatch to `compile_range`, which may lack its bounds."""
        return [n for n, entry in enumerate(self._dispatch_table, 1) if entry == compile_range]

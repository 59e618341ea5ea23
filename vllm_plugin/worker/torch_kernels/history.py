"""The tokens that precede each row of logits, including the unverified draft tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from .indexing import gather_tokens


class DraftRows(NamedTuple):
    """The rows of a batch of logits. Those of one request are consecutive.

    Attributes:
        input_ids: Each row's input: its request's last token for the first, then the draft tokens.
        draft_indices: The index of each row among those of its request, which is also the number of
            draft tokens that precede the token that it predicts.
    """

    input_ids: Tensor
    draft_indices: Tensor

    def build_draft_mask(self, rows: slice) -> Tensor:
        """Return, for each of `rows`, a mask of the rows whose inputs are its draft tokens."""
        index = torch.arange(len(self.draft_indices), device=self.draft_indices.device)
        distances = index[rows].unsqueeze(1) - index
        return (distances >= 0) & (distances < self.draft_indices[rows].unsqueeze(1))

    def gather_recent_tokens(
        self, rows: slice, all_token_ids: Tensor, req_indices: Tensor, lengths: Tensor, ages: Tensor
    ) -> Tensor:
        """Return, for each of `rows`, the tokens that lie `ages` before the end of its sequence.

        Args:
            req_indices, lengths: Columns with each row's request, and its length with the drafts.
            ages: Broadcasts to one row for each of `rows`. The last token has age 1.
        """
        num_rows = len(self.draft_indices)
        index = torch.arange(num_rows, device=ages.device)[rows].unsqueeze(1)
        drafts = self.input_ids[(index + 1 - ages).clamp_(0, num_rows - 1)]
        committed = gather_tokens(all_token_ids, req_indices, lengths - ages)
        return drafts.where(ages <= self.draft_indices[rows].unsqueeze(1), committed)

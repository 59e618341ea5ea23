"""The adapter slots of the current batch, in static buffers that graphs read."""

import numpy as np
import torch
from vllm.utils import torch_utils

from vllm_plugin.ops.lora import NO_SLOT


class SlotBuffer:
    """A slot for each row of a batch.

    Attributes:
        tensor: The slots on the device. Every entry after the batch's rows is `NO_SLOT`.
    """

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.tensor = torch.full((max_rows,), NO_SLOT, dtype=torch.int32, device=device)
        self._loaded = np.empty(0, np.int32)

    def load_slots(self, slots: np.ndarray) -> None:
        """Copy `slots` to the device, unless it already has them."""
        if np.array_equal(slots, self._loaded):
            return
        padded = np.full(max(len(slots), len(self._loaded)), NO_SLOT, np.int32)
        padded[: len(slots)] = self._loaded = slots
        # Looked up in its module, because vLLM replaces it there on the CPU.
        torch_utils.async_tensor_h2d(padded, out=self.tensor[: len(padded)])


class LoraBatch:
    """What every layer with adapters reads about the batch.

    Attributes:
        is_active: Whether the layers run their LoRA ops. A graph is captured for each value.
        token_slots: The slot of each token.
        logit_slots: The slot of each row of the logits.
    """

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.is_active = False
        self.token_slots = SlotBuffer(max_tokens, device)
        self.logit_slots = SlotBuffer(max_tokens, device)

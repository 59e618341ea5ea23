"""Speculative decoding with an attention operator that takes its KV lengths from the host.

Draft tokens are rejected on the device, so vLLM's host has only upper bounds on the lengths.

- Before a step, the host waits for a copy of the token counts that the previous step has left.
- Within a step it cannot wait, because the step may be one graph. A draft decode therefore repeats
  its query once for each possible number of rejected tokens. The causal mask gives each repetition
  another KV length, and the device selects the result of the right one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_npu import npu
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

from vllm_plugin.devices.npu.attention import BLOCK_SIZE, SeqLengths
from vllm_plugin.patches.instance_overrides import replace_class


class HostSeqLens:
    """Derives the exact sequence lengths of each step from a copy of the device's token counts.

    Attributes:
        values: For each request of the current batch, its length with this step's draft tokens.
    """

    def __init__(self, num_computed_tokens: Tensor) -> None:
        self.values: list[int] = []
        self._device_counts, self._copy_event = num_computed_tokens, npu.Event()
        self._counts = np.zeros(len(num_computed_tokens), np.int32)

    def start_copy(self) -> None:
        """Copy the token counts, once the work that is already queued has updated them."""
        self._counts = async_copy_to_np(self._device_counts)
        self._copy_event.record()

    def update_values(self, batch: InputBatch) -> None:
        """Set `values` for the next step of `batch`, and make its upper bound equal to them."""
        lengths = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        if not batch.is_prefilling_np.all():
            self._copy_event.synchronize()
            np.add(self._counts[batch.idx_mapping_np], batch.num_scheduled_tokens, out=lengths)
        self.values = lengths.tolist()


class DraftLengths(SeqLengths):
    """The lengths of a draft pass with `query_len` queries in each row, computed at each call.

    Args:
        get_kv_lengths: Returns those of the current batch's requests. The other rows are padding.
    """

    def __init__(self, num_rows: int, query_len: int, get_kv_lengths: Callable[[], list[int]]):
        super().__init__([query_len * (row + 1) for row in range(num_rows)])
        self._query_len, self._get_kv_lengths = query_len, get_kv_lengths

    def to_kwargs(self, layout: str) -> dict[str, list[int] | None]:
        """Return the current lengths as the operator's keyword arguments for `layout`."""
        num_rows = len(self.query_ends)
        lengths = (self._get_kv_lengths() + [0] * num_rows)[:num_rows]
        self.kv_lengths = [max(length, self._query_len) for length in lengths]
        return super().to_kwargs(layout)


def map_padding_slots(slots: Tensor, num_blocks: int) -> None:
    """Replace each -1 in the rows of `slots` with consecutive slots from the null block on."""
    is_padding = slots < 0
    padding_slots = (is_padding.cumsum(-1, dtype=torch.int32) - 1) % (num_blocks * BLOCK_SIZE)
    slots.copy_(padding_slots.where(is_padding, slots))


class NpuSpeculator(AutoRegressiveSpeculator):
    """A mixin for vLLM's speculators that run a draft model.

    Attributes:
        vllm_class: The speculator's class without this mixin.
        _decode_step: The number of the next draft decode, or 0 outside the decodes.
    """

    vllm_class: type[AutoRegressiveSpeculator]
    _decode_step = 0

    @classmethod
    def mix_into(cls, speculator: AutoRegressiveSpeculator, seq_lens: HostSeqLens) -> None:
        """Add this mixin to the class of `speculator`."""
        base = type(speculator)
        replace_class(speculator, type(f"Npu{base.__name__}", (cls, base), {"vllm_class": base}))
        speculator._host_seq_lens = seq_lens
        speculator._num_rejected = torch.zeros_like(speculator.input_buffers.seq_lens)
        # vLLM writes them with `scatter_`, which in int64 runs on the AI CPU.
        speculator.draft_tokens = speculator.draft_tokens.int()

    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return one draft token for each request, in the dtype of `draft_tokens`."""
        return super().sample_draft(*args, **kwargs).int()

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the draft tokens of each request in int64, as vLLM's runner stores them."""
        return super().propose(*args, **kwargs).long()

    def capture(self) -> None:
        """Do nothing: `NpuGraphManager` has called `capture_graphs`, within its retries."""

    def capture_graphs(self) -> None:
        """Capture the draft's graphs."""
        super().capture()

    def _prepare_decode_inputs(
        self,
        input_batch: InputBatch,
        num_rejected: Tensor,
        num_reqs: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super()._prepare_decode_inputs(input_batch, num_rejected, num_reqs, *args, **kwargs)
        self._num_rejected[:num_reqs] = num_rejected[:num_reqs]

    def _fused_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        self._decode_step = 1
        try:
            super()._fused_multi_step_decode(*args, **kwargs)
        finally:
            self._decode_step = 0

    def _update_draft_decode_metadata(self, attn_metadata: dict[str, Any], num_reqs: int) -> None:
        """Give the next pass lengths that follow those of the target's batch, also in a replay."""
        # A standalone draft model's prefill has one more token than the target's batch.
        num_extra_tokens = self.speculative_config.max_num_new_slots_for_drafting
        get_kv_lengths = partial(self._get_kv_lengths, num_extra_tokens + self._decode_step)
        query_len, selected_rows = 1 + self.num_speculative_steps, None
        if self._decode_step:
            # A sequence that is shorter than its repeated query starts at the first repetition.
            last_positions = (self.input_buffers.seq_lens[:num_reqs] - 1).clamp_(min=0)
            repetitions = last_positions.minimum(query_len - 1 - self._num_rejected[:num_reqs])
            first_rows = torch.arange(0, num_reqs * query_len, query_len, device=self.device)
            selected_rows = first_rows.add_(repetitions)
            self._decode_step += 1
        else:
            query_len += num_extra_tokens
        for name in self.draft_attn_layer_names:
            metadata = getattr(attn_metadata[name], "paged", attn_metadata[name])
            metadata.lengths = DraftLengths(num_reqs, query_len, get_kv_lengths)
            metadata.selected_rows = selected_rows

    def _get_kv_lengths(self, num_new_tokens: int) -> list[int]:
        return [min(n + num_new_tokens, self.max_model_len) for n in self._host_seq_lens.values]

    def _prefill(
        self, num_reqs: int, num_tokens: int, metadata: Any, slots: Any, *args: Any, **options: Any
    ) -> None:
        if self._prefill_capture_slot_mappings() is not None:  # Otherwise they are the target's.
            self._map_padding_slots(slots)
        super()._prefill(num_reqs, num_tokens, metadata, slots, *args, **options)

    def _decode(
        self, num_reqs: int, num_tokens: int, metadata: Any, slots: Any, *args: Any, **options: Any
    ) -> None:
        self._map_padding_slots(slots)
        super()._decode(num_reqs, num_tokens, metadata, slots, *args, **options)

    def _map_padding_slots(self, slots_by_layer: dict[str, Tensor] | None) -> None:
        names = self.draft_attn_layer_names
        for slots in {slots_by_layer[name] for name in names} if slots_by_layer else ():
            map_padding_slots(slots, self.kv_cache_config.num_blocks)

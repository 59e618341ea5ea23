"""The multi-step scheduler for a model with recurrent state.

With prefix caching, a request's state moves to a new block at every block boundary. The worker
copies it before the first step of a batch, so no later step of that batch may start a block.
"""

from typing import Any

from vllm.v1.core.sched.output import CachedRequestData
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from vllm_plugin.steps.scheduler import MultiStepScheduler


class RecurrentStateScheduler(MultiStepScheduler):
    """Ends multi-step batches at state block boundaries, and frees states as early as vLLM does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = self._coordinator.single_type_managers
        sizes = (g.block_size for g in groups if isinstance(g, MambaManager) and g.prefix_caching)
        # vLLM requires one size for all state groups. Without prefix caching, no state moves.
        self._state_block_size = next(sizes, None)
        self._num_retired_steps = 0

    def _choose_num_steps(self) -> int:
        num_steps, step = super()._choose_num_steps(), self.decodes.num_steps
        if block_size := self._state_block_size:
            for decode in self.decodes.list_at_boundary(step + 1, num_steps - 1):
                position = decode.position_offset + step
                num_steps = min(num_steps, block_size - position % block_size)
        return num_steps

    def _schedule_decodes(self, num_steps: int) -> CachedRequestData:
        if self._state_block_size:
            self._free_previous_states()
        return super()._schedule_decodes(num_steps)

    def _free_previous_states(self) -> None:
        """Free the state blocks that the steps returned since the last call no longer need.

        A block is still being read when its successor is allocated, so it cannot be freed then.
        """
        decodes, first_step = self.decodes, self._num_retired_steps
        self._num_retired_steps = decodes.num_returned_steps
        num_steps = decodes.num_returned_steps - first_step + 1
        candidates = decodes.list_at_boundary(first_step, num_steps)
        for decode in reversed(decodes.members.values()):
            if decode.first_step < first_step:
                break
            candidates.append(decode)  # The last chunk of its prefill may have moved its state.
        for decode in candidates:
            self._coordinator.remove_skipped_blocks(
                decode.request_id,
                decodes.get_num_processed_tokens(decode),
                decode.request.num_prompt_tokens,
            )

"""The scheduler for speculation, which gives an unchanged batch several steps at a time.

vLLM schedules such a batch as one step with a longer draft. So its own code reserves the KV blocks
for the case that every token is accepted, and afterwards subtracts those that were not.
"""

from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.steps.multi_step import MultiStepBatch
from vllm_plugin.steps.scheduler import TimedScheduler


class SpeculativeScheduler(TimedScheduler):
    """Schedules as many speculative steps per batch as keep the device busy.

    Attributes:
        _token_counts: While a multi-step output is processed, each request's tokens by step.
        _stats: The statistics of that output.
    """

    running: list[Request]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._query_length = 1 + self.num_spec_tokens
        self._token_counts: dict[str, list[int]] = {}
        self._stats: SpecDecodingStats | None = None

    def schedule(self, throttle_prefills: bool = False) -> MultiStepBatch:
        """Return the next batch."""
        if (num_steps := self._choose_num_steps()) > 1:
            placeholders = [-1] * (num_steps * self._query_length - 1)
            for request in self.running:
                request.spec_token_ids = placeholders
        scheduled = super().schedule(throttle_prefills)
        replace_class(scheduled, MultiStepBatch)
        scheduled.num_steps = num_steps
        return scheduled

    def update_from_output(self, scheduled: MultiStepBatch, output: ModelRunnerOutput) -> Any:
        """Process the output of a batch. The statistics count each of its steps as one draft."""
        self._token_counts, self._stats = {}, None
        if scheduled.num_steps > 1 and self.collect_stats:
            self._token_counts = dict(zip(output.req_ids, output.token_counts, strict=True))
            self._stats = SpecDecodingStats.new(self.num_spec_tokens)
        return super().update_from_output(scheduled, output)

    def make_spec_decoding_stats(self, *args: Any, **kwargs: Any) -> SpecDecodingStats | None:
        """Count a request's draft. Those of several steps are counted after the stop check."""
        return self._stats or super().make_spec_decoding_stats(*args, **kwargs)

    def _update_request_with_output(
        self, request: Request, *args: Any, **kwargs: Any
    ) -> tuple[list[int], bool]:
        token_ids, is_stopped = super()._update_request_with_output(request, *args, **kwargs)
        if self._stats:
            num_remaining, num_drafts = len(token_ids), self.num_spec_tokens
            for count in self._token_counts[request.request_id]:
                if num_remaining > 0:  # Otherwise the request has stopped in an earlier step.
                    self._stats.observe_draft_stats_per_req(num_drafts, count - 1, num_drafts)
                num_remaining -= count
        return token_ids, is_stopped

    def _choose_num_steps(self) -> int:
        """Return a number of steps for which vLLM will schedule every running request in full."""
        running, query_length = self.running, self._query_length
        if not running or self._needs_single_steps():
            return 1
        num_in_flight = cdiv(running[0].num_in_flight_tokens, query_length)
        if (num_steps := self._choose_step_count(running, num_in_flight)) == 1:
            return 1
        # An ordinary step cuts the draft of a request whose tokens in flight reach its limit. The
        # steps that overlap this batch must not, or a seed would give other tokens.
        num_tokens = min(map(self._count_remaining_tokens, running))
        num_steps = min(num_steps, num_tokens // query_length - (self._max_batches - 1))
        config = self.vllm_config.speculative_config
        budget = min(self.max_num_scheduled_tokens, self.scheduler_config.max_num_batched_tokens)
        request_budget = budget // len(running) - config.max_num_new_slots_for_drafting
        num_steps = min(num_steps, request_budget // query_length)
        return num_steps if num_steps > 1 and self._has_free_blocks(num_steps) else 1

    def _needs_single_steps(self) -> bool:
        """Return whether vLLM might change the batch or cut a draft, or keeps per-step metrics."""
        return bool(
            self.get_request_counts()[1]
            or self._pause_state is not PauseState.UNPAUSED
            or self.scheduler_config.long_prefill_token_threshold
            or self.spec_decode_metrics_level != "none"
        )

    def _count_remaining_tokens(self, request: Request) -> int:
        """Return how many more tokens `request` may compute if all in flight are accepted."""
        if len(request.spec_token_ids) != self.num_spec_tokens:
            return 0
        max_length = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
        return max_length - 1 - request.num_computed_tokens

    def _has_free_blocks(self, num_steps: int) -> bool:
        """Return whether the running requests can take `num_steps` steps without a preemption."""
        manager = self.kv_cache_manager
        num_tokens = num_steps * self._query_length + self.num_lookahead_tokens
        groups = manager.coordinator.single_type_managers
        num_blocks = len(self.running) * sum(cdiv(num_tokens, g.block_size) for g in groups)
        return num_blocks <= manager.block_pool.get_num_free_blocks()

"""The plugin's scheduler, which gives an unchanged decode batch several steps at a time.

For speculative decoding, vLLM already accounts for several tokens per request, both in flight and
when it trims them at a stop. So its code also finishes a request within a multi-step batch.
"""

import time
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.steps.decode_scheduler import DecodeScheduler
from vllm_plugin.steps.multi_step import MultiStepBatch, MultiStepOutput
from vllm_plugin.steps.step_budget import choose_num_steps


class TimedScheduler(AsyncScheduler):
    """Times each batch, to find how many steps keep the device busy within `in_flight_ms`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._budget_seconds = get_resolved_settings(self.vllm_config).in_flight_ms / 1000
        self._max_batches = self.vllm_config.max_concurrent_batches
        self._last_output: MultiStepOutput | None = None
        self._schedule_seconds = self._update_seconds = 0.0

    def schedule(self, throttle_prefills: bool = False) -> MultiStepBatch:
        """Return the next batch."""
        start_time = time.perf_counter()
        scheduled = super().schedule(throttle_prefills)
        self._schedule_seconds = time.perf_counter() - start_time
        return scheduled

    def update_from_output(self, scheduled: MultiStepBatch, output: ModelRunnerOutput) -> Any:
        """Process the output of a batch, and keep its timings if it ran as full steps."""
        start_time = time.perf_counter()
        self._last_output = output if isinstance(output, MultiStepOutput) else None
        outputs = super().update_from_output(scheduled, output)
        self._update_seconds = time.perf_counter() - start_time
        return outputs

    def _choose_step_count(self, requests: Sequence[Request], num_in_flight: int) -> int:
        """Return the steps that the timings give a batch of `requests` after `num_in_flight`."""
        if (last_output := self._last_output) is None:
            return 1
        num_steps = choose_num_steps(
            step_seconds=last_output.step_seconds,
            host_seconds=self._schedule_seconds + last_output.launch_seconds + self._update_seconds,
            budget_seconds=self._budget_seconds,
            num_in_flight=num_in_flight,
            max_batches=self._max_batches,
        )
        # Only an identical batch is known to have a full-step graph.
        if num_steps == 1 or list(map(attrgetter("request_id"), requests)) != last_output.req_ids:
            return 1
        # Another process finds stop strings, after later tokens were counted and cached.
        return 1 if any(request.sampling_params.stop for request in requests) else num_steps


class MultiStepScheduler(TimedScheduler, DecodeScheduler):
    """Schedules as many decode steps per batch as keep the device busy."""

    def _choose_num_steps(self) -> int:
        decodes = self.decodes
        num_in_flight = decodes.num_steps - decodes.num_returned_steps
        if (num_steps := self._choose_step_count(decodes.columns.request, num_in_flight)) == 1:
            return 1
        num_steps = int(min(num_steps, decodes.get_first_end_step() - decodes.num_steps))
        return num_steps if self._has_free_blocks(num_steps) else 1

"""What the scheduler and the worker exchange for a multi-step batch of decode steps."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from vllm_plugin.capture.device import Timer


class MultiStepBatch(SchedulerOutput):
    """A batch of `num_steps` steps. With more than one, they are uniform: see `has_uniform_steps`.

    Attributes:
        scheduled_totals: The steps and the batches that the scheduler has issued, with this one.
    """

    num_steps: int
    scheduled_totals: tuple[int, int]


def get_num_steps(scheduled: SchedulerOutput) -> int:
    """Return the number of model steps in `scheduled`."""
    return scheduled.num_steps if isinstance(scheduled, MultiStepBatch) else 1


def has_uniform_steps(scheduled: SchedulerOutput, num_drafts: int) -> bool:
    """Return whether each step gives each request one token and `num_drafts` draft tokens."""
    num_reqs = len(scheduled.num_scheduled_tokens)
    num_tokens = get_num_steps(scheduled) * (1 + num_drafts) * num_reqs
    return scheduled.total_num_scheduled_tokens == num_tokens > 0 and (
        not num_drafts or len(scheduled.scheduled_spec_decode_tokens) == num_reqs
    )


def _set_token_counts(
    scheduled: SchedulerOutput, request_ids: Collection[str], num_steps: int, num_drafts: int
) -> None:
    num_tokens = num_steps * (1 + num_drafts)
    scheduled.num_scheduled_tokens = dict.fromkeys(request_ids, num_tokens)
    scheduled.total_num_scheduled_tokens = num_tokens * len(request_ids)
    if num_drafts:  # The worker has the draft tokens, and reads only their number from here.
        scheduled.scheduled_spec_decode_tokens = dict.fromkeys(request_ids, [-1] * (num_tokens - 1))
        scheduled.num_spec_tokens_to_schedule = num_drafts


def build_decode_batch(
    request_ids: Sequence[str],
    num_computed_tokens: Sequence[int],
    num_steps: int,
    num_drafts: int = 0,
) -> MultiStepBatch:
    """Return a batch of `num_steps` uniform steps for running requests, with no new KV blocks."""
    scheduled: MultiStepBatch = MultiStepBatch.make_empty()
    scheduled.num_steps = num_steps
    _set_token_counts(scheduled, request_ids, num_steps, num_drafts)
    requests = scheduled.scheduled_cached_reqs
    requests.req_ids = list(request_ids)
    requests.num_computed_tokens = list(num_computed_tokens)
    requests.num_output_tokens = [1] * len(request_ids)
    requests.new_block_ids = [None] * len(request_ids)
    return scheduled


def split_steps(scheduled: SchedulerOutput) -> Iterator[SchedulerOutput]:
    """Yield each of a batch's uniform steps. The first has its new blocks and finished requests.

    As in vLLM's asynchronous scheduling, the computed tokens count every draft token as accepted.
    """
    first, num_steps = copy.copy(scheduled), get_num_steps(scheduled)
    query_length = next(iter(scheduled.num_scheduled_tokens.values())) // num_steps
    _set_token_counts(first, scheduled.num_scheduled_tokens, 1, query_length - 1)
    yield first
    requests = scheduled.scheduled_cached_reqs
    for step in range(1, num_steps):
        num_computed = [count + step * query_length for count in requests.num_computed_tokens]
        yield build_decode_batch(requests.req_ids, num_computed, 1, query_length - 1)


@dataclass(slots=True)
class MergedOutput(ModelRunnerOutput):
    """The result of consecutive steps of one batch.

    Attributes:
        token_counts: For each request, the number of tokens from each step. Full steps set it only
            if there are several and they are speculative.
    """

    token_counts: Sequence[list[int]] = ()


def merge_outputs(
    outputs: Sequence[ModelRunnerOutput], logprobs: LogprobsLists | None
) -> MergedOutput:
    """Return the output of consecutive fallback steps, given their merged `logprobs`."""
    by_request = list(zip(*(output.sampled_token_ids for output in outputs), strict=True))
    return MergedOutput(
        outputs[0].req_ids,
        sampled_token_ids=[list(chain.from_iterable(steps)) for steps in by_request],
        logprobs=logprobs,
        cudagraph_stats=outputs[0].cudagraph_stats,
        token_counts=[list(map(len, steps)) for steps in by_request],
    )


@dataclass(slots=True)
class MultiStepOutput(MergedOutput):
    """The result of full steps. Its type tells the scheduler that the batch has a full-step graph.

    Attributes:
        step_seconds: The device time of one step.
        launch_seconds: The worker's host time to launch all steps.
    """

    step_seconds: float = 0
    launch_seconds: float = 0


class HostOutput(NamedTuple):
    """A result of a stage that is copied to the host after each replay.

    Attributes:
        buffer: The static buffer that the stage writes, indexed by batch row.
        store: Adds the copies, as one array indexed by step and then by row, to the output.
    """

    buffer: Tensor
    store: Callable[[MultiStepOutput, np.ndarray], None]


@dataclass
class AsyncMultiStepOutput(AsyncModelRunnerOutput):
    """Full steps that have been launched, and that the device may still be running.

    Attributes:
        copies: The destinations of the asynchronous copies, by step and then by host output.
    """

    output: MultiStepOutput
    host_outputs: Sequence[HostOutput]
    copies: list[np.ndarray]
    timer: Timer

    def get_output(self) -> MultiStepOutput:
        """Wait for the device, and return the completed output."""
        num_outputs = len(self.host_outputs)
        self.output.step_seconds = self.timer.get_elapsed_seconds() * num_outputs / len(self.copies)
        for index, host_output in enumerate(self.host_outputs):
            host_output.store(self.output, np.array(self.copies[index::num_outputs]))
        return self.output

    def get_kv_connector_output(self) -> None:
        """Return None, because an engine with a KV connector has no full-step graphs."""

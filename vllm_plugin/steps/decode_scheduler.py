"""vLLM's asynchronous scheduler, with a fast path for the requests that are decoding.

vLLM's loops over a batch test each request for every feature. Here the leading requests of
`running` that only decode form a `DecodeBatch`, and are visited only to append a token and at a
block boundary. vLLM's code gets the other requests, such as prefills and those that finish, and
makes every decision about admission and preemption.
"""

import copy
import math
from collections import defaultdict
from itertools import takewhile
from typing import Any

from vllm import envs
from vllm.utils.math_utils import cdiv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.steps.decode_batch import DecodeBatch
from vllm_plugin.steps.multi_step import MultiStepBatch

# During decoding, these allocate and cache only at a block boundary.
_SUPPORTED_MANAGERS = (
    managers.FullAttentionManager,
    managers.SlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
    managers.MambaManager,  # `RecurrentStateScheduler` adds what it needs between boundaries.
)


class SharedStepKVCacheManager(KVCacheManager):
    """A KV cache manager whose step starts with the fast path, before vLLM's `schedule`."""

    def new_step_starts(self) -> None:
        """Do nothing, to keep the record of the blocks that the fast path has just cached."""


class DecodeScheduler(AsyncScheduler):
    """Returns the batches and outputs of `AsyncScheduler`, with less work for each decode."""

    running: list[Request]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        replace_class(self.kv_cache_manager, SharedStepKVCacheManager)
        self._coordinator, config = self.kv_cache_manager.coordinator, self.scheduler_config
        groups = self._coordinator.single_type_managers
        self._block_sizes = [group.block_size for group in groups]
        self.decodes = DecodeBatch(math.gcd(self.hash_block_size, *self._block_sizes))
        self._cached_step = 0  # The blocks that end before this step's token are cached.
        has_other_work_per_step = (
            self.connector
            or self.ec_connector
            or self.aux_output_connector
            or self.prefill_hold
            or self.return_sampling_mask
            or self.num_hash_lookahead_tokens
            or self.parallel_config.enable_fault_tolerance
            or envs.VLLM_COMPUTE_NANS_IN_LOGITS
        )
        self._has_fast_path = (
            not has_other_work_per_step
            and all(type(group) in _SUPPORTED_MANAGERS for group in groups)
            and config.max_num_seqs <= self.max_num_scheduled_tokens
            and self.max_num_scheduled_tokens <= config.max_num_batched_tokens
        )
        # With these, a prefill or a preemption depends on the running requests before it.
        self._has_global_policy = bool(
            self.policy is SchedulingPolicy.PRIORITY
            or config.long_prefill_token_threshold
            or config.watermark
        )

    def schedule(self, throttle_prefills: bool = False) -> MultiStepBatch:
        """Schedule the decodes, then the other requests with the remaining budget."""
        self._coordinator.new_step_starts()
        decodes, num_steps = self.decodes, 1
        num_running, num_waiting = self.get_request_counts()
        is_exclusive = self._has_global_policy or throttle_prefills
        if self.lora_config and num_waiting:  # vLLM counts the running adapters against max_loras.
            is_exclusive = is_exclusive or any(request.lora_request for request in self.running)
        is_blocked = self._pause_state is PauseState.PAUSED_ALL or (is_exclusive and num_waiting)
        num_leading = 0 if is_blocked else self._add_decodes(is_exclusive)
        if not num_leading or not self._has_free_blocks(1):
            decodes.remove_all_requests()
            num_leading = 0
        has_others = num_waiting or num_leading < num_running
        if has_others or not decodes.members or self.finished_req_ids:
            scheduled = self._schedule_with_others(num_leading, throttle_prefills)
        else:
            # A grammar's next bitmask depends on the previous token.
            num_steps = 1 if decodes.members_with_grammar else self._choose_num_steps()
            scheduled = self._schedule_only_decodes(num_steps)
        if with_grammar := decodes.members_with_grammar:
            scheduled.has_structured_output_requests = True
            is_pending = any(map(decodes.has_token_in_flight, with_grammar))
            scheduled.pending_structured_output_tokens |= is_pending
        decodes.advance_steps(num_steps)
        scheduled.num_steps = num_steps
        scheduled.scheduled_totals = decodes.num_steps, decodes.num_batches
        return scheduled

    def update_from_output(
        self, scheduled: MultiStepBatch, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        """Process the output of a batch, and return each client's outputs."""
        if not self._has_fast_path:
            return super().update_from_output(scheduled, output)
        logprob_rows = self._find_logprob_rows(output)  # Before vLLM removes a finished request.
        appended = self._append_tokens(scheduled, output)
        num_appended, others = sum(map(len, appended.values())), {}
        if num_appended < len(scheduled.num_scheduled_tokens):
            others = dict(scheduled.num_scheduled_tokens)
            for request_id in self.decodes.columns.request_id[:num_appended]:
                del others[request_id]
        if others or not appended or self._has_notifications():
            scheduled = copy.copy(scheduled)
            scheduled.num_scheduled_tokens = others
            results = super().update_from_output(scheduled, output)
        else:
            if stats := self.make_stats(cudagraph_stats=output.cudagraph_stats):
                stats.iteration_records = output.iteration_records
            results = {next(iter(appended)): EngineCoreOutputs(scheduler_stats=stats)}
        for client_index, outputs in appended.items():
            if (result := results.get(client_index)) is None:
                result = results[client_index] = EngineCoreOutputs()
            result.outputs += outputs
            if logprob_rows and (rows := _list_logprob_rows(result.outputs, logprob_rows)):
                result.packed_logprobs = output.logprobs.gather_requests(rows, len(result.outputs))
        return results

    def _choose_num_steps(self) -> int:
        """Return the number of steps for a batch that has only members of `decodes`."""
        return 1

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self.decodes.remove_request(request.request_id)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.decodes.remove_request(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _min_in_flight_output_tokens(self, request: Request) -> int:
        """Return all tokens in flight: none is a draft that could be rejected."""
        return request.num_output_placeholders

    def _add_decodes(self, is_exclusive: bool) -> int:
        """Add running requests to `decodes`, and return the index of the first that cannot join.

        Args:
            is_exclusive: Whether to add none and return 0 unless all can join.
        """
        members, index = self.decodes.members, 0
        if len(members) == len(self.running) or not self._has_fast_path:
            return len(members)
        if members:
            index = self.running.index(next(reversed(members.values())).request) + 1
        joining = list(takewhile(self._is_plain_decode, self.running[index:]))
        if is_exclusive and index + len(joining) < len(self.running):
            return 0
        for request in joining:
            max_length = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
            # Otherwise its last token is in flight, and vLLM would skip it.
            if (num_remaining := max_length - 1 - request.num_computed_tokens) > 0:
                self.decodes.add_request(request, num_remaining)
        return index + len(joining)

    def _is_plain_decode(self, request: Request) -> bool:
        """Return whether each step only appends a token to `request`, until a stop or its limit."""
        params = request.sampling_params
        return not (
            params is None
            or params.repetition_detection
            or request.is_prefill_chunk
            or request.num_computed_tokens + 1
            != request.num_tokens + request.num_output_placeholders
            or request.resumable
            or self._pending_encoder_input_ids.get(request.request_id)
            or self.encoder_cache_manager.get_cached_input_ids(request)
        )

    def _has_free_blocks(self, num_steps: int) -> bool:
        """Return whether `decodes` can take `num_steps` steps without a preemption."""
        num_free_blocks = self.kv_cache_manager.block_pool.get_num_free_blocks()
        if num_free_blocks >= len(self.decodes.members) * len(self._block_sizes) * num_steps:
            return True
        num_requests = len(self.decodes.list_at_boundary(self.decodes.num_steps, num_steps))
        return num_free_blocks >= num_requests * sum(cdiv(num_steps, n) for n in self._block_sizes)

    def _schedule_decodes(self, num_steps: int) -> CachedRequestData:
        """Allocate the blocks for `num_steps` steps of `decodes`, and return the worker's data."""
        decodes, coordinator, step = self.decodes, self._coordinator, self.decodes.num_steps
        request_ids = list(decodes.columns.request_id)
        new_block_ids: dict[str, Any] = {}
        for decode in decodes.list_at_boundary(step, num_steps):
            request_id, num_computed = decode.request_id, decode.position_offset + step
            num_processed = decodes.get_num_processed_tokens(decode)
            num_prompt_tokens = decode.request.num_prompt_tokens
            coordinator.remove_skipped_blocks(request_id, num_processed, num_prompt_tokens)
            blocks = coordinator.allocate_new_blocks(
                request_id, num_computed + num_steps, num_computed + 1
            )
            if any(blocks):
                block_ids = tuple([[block.block_id for block in group] for group in blocks])
                new_block_ids[request_id] = block_ids
        # Like vLLM, cache a block in the first batch after its last token was sampled.
        self._cached_step = decodes.num_returned_steps + 1
        for decode in decodes.list_with_full_block():
            self.kv_cache_manager.cache_blocks(decode.request, len(decode.all_token_ids))
        return CachedRequestData(
            req_ids=request_ids,
            new_token_ids=[],
            new_block_ids=list(map(new_block_ids.get, request_ids)),
            num_computed_tokens=[offset + step for offset in decodes.columns.position_offset],
            num_output_tokens=[offset + step for offset in decodes.columns.output_offset],
        )

    def _schedule_only_decodes(self, num_steps: int) -> MultiStepBatch:
        """Return a batch of `decodes`, when vLLM's `schedule` would have nothing to add."""
        self.current_step += 1
        self.prefill_capacity_bound = self.prefill_kv_stopped = False
        requests = self._schedule_decodes(num_steps)
        return MultiStepBatch(
            scheduled_new_reqs=[],
            scheduled_cached_reqs=requests,
            num_scheduled_tokens=dict.fromkeys(requests.req_ids, num_steps),
            total_num_scheduled_tokens=num_steps * len(requests.req_ids),
            scheduled_spec_decode_tokens={},
            scheduled_encoder_inputs={},
            preempted_req_ids=set(),
            finished_req_ids=set(),
            free_encoder_mm_hashes=self.encoder_cache_manager.get_freed_mm_hashes(),
            encoder_cache_events=self.encoder_cache_manager.take_events() or None,
            encoder_cache_epoch=self._encoder_cache_epoch,
            new_block_ids_to_zero=self._get_new_block_ids_to_zero(),
        )

    def _schedule_with_others(self, num_leading: int, throttle_prefills: bool) -> MultiStepBatch:
        """Return a step of `decodes`, and of what vLLM adds from `running[num_leading:]` on."""
        requests = self._schedule_decodes(1)
        num_tokens = len(requests.req_ids)
        # FCFS preempts from the end of `running`, so vLLM needs none of the leading requests.
        leading, self.running = self.running[:num_leading], self.running[num_leading:]
        self.max_num_active_reqs -= num_leading
        self.max_num_scheduled_tokens -= num_tokens
        try:
            scheduled = super().schedule(throttle_prefills)
        finally:
            self.running = leading + self.running
            self.max_num_active_reqs += num_leading
            self.max_num_scheduled_tokens += num_tokens
        token_counts = dict.fromkeys(requests.req_ids, 1)
        scheduled.num_scheduled_tokens = token_counts | scheduled.num_scheduled_tokens
        scheduled.total_num_scheduled_tokens += num_tokens
        others, scheduled.scheduled_cached_reqs = scheduled.scheduled_cached_reqs, requests
        requests.req_ids += others.req_ids
        requests.new_block_ids += others.new_block_ids
        requests.num_computed_tokens += others.num_computed_tokens
        requests.num_output_tokens += others.num_output_tokens
        replace_class(scheduled, MultiStepBatch)
        return scheduled

    def _append_tokens(
        self, scheduled: MultiStepBatch, output: ModelRunnerOutput
    ) -> dict[int, list[EngineCoreOutput]]:
        """Append the tokens of `decodes`, remove those that stop, and return outputs by client."""
        decodes, num_steps = self.decodes, scheduled.num_steps
        end_step, num_batches = scheduled.scheduled_totals
        rows = decodes.append_tokens(output, end_step, num_steps)
        if decodes.members_with_grammar:
            rows = self._advance_grammars(rows)
        decodes.num_returned_steps, decodes.num_returned_batches = end_step, num_batches
        # A block is hashed once its last token is sampled, and cached once that is computed.
        for decode in decodes.list_at_boundary(end_step - num_steps + 2, num_steps):
            decode.request.update_block_hashes()
        num_uncached = min(num_steps, end_step - self._cached_step)
        for decode in decodes.list_at_boundary(end_step - num_uncached + 1, num_uncached):
            num_tokens = decodes.get_num_processed_tokens(decode)
            self.kv_cache_manager.cache_blocks(decode.request, num_tokens)
        columns = decodes.columns
        outputs = list(map(EngineCoreOutput, columns.request_id, rows))
        if outputs and not (any(columns.client_index) or any(columns.trace_headers)):
            return {0: outputs}
        by_client = defaultdict(list)
        for decode, each in zip(decodes.members.values(), outputs, strict=False):
            each.trace_headers = decode.trace_headers
            by_client[decode.client_index].append(each)
        return by_client

    def _advance_grammars(self, rows: list[list[int]]) -> list[list[int]]:
        """Pass the appended `rows` to the members' grammars, and return those that were accepted.

        A rejected row is taken back and its member removed, so that vLLM fails the request.
        """
        accept_tokens, accepted_rows = self.structured_output_manager.accept_tokens, []
        for decode, token_ids in zip(list(self.decodes.members.values()), rows, strict=False):
            if accept_tokens(decode.request, token_ids):
                accepted_rows.append(token_ids)
                continue
            del decode.output_token_ids[-len(token_ids) :], decode.all_token_ids[-len(token_ids) :]
            self.decodes.remove_request(decode.request_id)
        return accepted_rows

    def _has_notifications(self) -> bool:
        """Return whether vLLM's `update_from_output` has more to send than tokens and stats."""
        return bool(
            self.finished_req_ids_dict
            or self.grammar_compile_error_reqs
            or self.encoder_cache_mismatch_reqs
            or self.dropped_streaming_updates
            or self.enable_kv_cache_events
            or self.ec_events_config
        )

    def _find_logprob_rows(self, output: ModelRunnerOutput) -> dict[str, int]:
        """Return the index in `output` of each request that gets logprobs from it."""
        if not output.logprobs:
            return {}
        return {
            request_id: index
            for index, request_id in enumerate(output.req_ids)
            if (request := self.requests.get(request_id))
            and request.sampling_params.num_logprobs is not None
        }


def _list_logprob_rows(
    outputs: list[EngineCoreOutput], indices: dict[str, int]
) -> list[tuple[int, int, int]]:
    """Return the argument of `LogprobsLists.gather_requests` for the requests in `indices`."""
    return [
        (position, indices[output.request_id], len(output.new_token_ids))
        for position, output in enumerate(outputs)
        if output.request_id in indices
    ]

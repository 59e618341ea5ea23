"""The running requests that only decode, whose counters are advanced together."""

import array
import bisect
import math
from collections import deque
from functools import cached_property
from typing import Any, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request


class Decode(NamedTuple):
    """A request in a `DecodeBatch`. It repeats the fields of `request` that every step reads.

    Attributes:
        first_step, first_batch: The batch's `num_steps` and `num_batches` when the request joined.
        end_step: The `num_steps` at which the request's last token is scheduled.
        position_offset: The request's computed tokens, less `num_steps`.
        output_offset: Its output tokens with those in flight, less `num_steps`.
        stop_token_ids: Its stop tokens and its EOS token.
    """

    request: Request
    request_id: str
    client_index: int
    trace_headers: object
    output_token_ids: list[int]
    all_token_ids: list[int]
    stop_token_ids: frozenset[int | None]
    first_step: int
    first_batch: int
    end_step: int
    position_offset: int
    output_offset: int


class DecodeBatch:
    """Requests that take part in every batch, with one token for each step.

    A member's tokens and KV blocks are always current. Its counters, such as `num_computed_tokens`,
    lack the steps since it joined, which `remove_request` adds. vLLM may meanwhile process the
    output of an earlier batch, because that only adds to them and subtracts from them.

    Attributes:
        members: By request ID, in the order of the scheduler's `running`.
        num_steps, num_batches: The totals that were scheduled.
        num_returned_steps, num_returned_batches: The totals whose outputs were processed.
    """

    def __init__(self, block_alignment: int) -> None:
        self.members: dict[str, Decode] = {}
        self.num_steps = self.num_batches = 0
        self.num_returned_steps = self.num_returned_batches = 0
        self._alignment = block_alignment
        # The members that start a block in the same steps, by that step modulo `block_alignment`.
        self._by_boundary: dict[int, list[Decode]] = {}
        self._end_step_lower_bound = math.inf

    @cached_property
    def columns(self) -> Any:
        """A `Decode` whose fields are tuples with a value for each member, for loops in C."""
        columns = list(zip(*self.members.values(), strict=True))
        return Decode._make(columns or [()] * len(Decode._fields))

    def add_request(self, request: Request, num_remaining_steps: int) -> None:
        """Make `request` a member for at most `num_remaining_steps`."""
        params, offset = request.sampling_params, request.num_computed_tokens - self.num_steps
        decode = self.members[request.request_id] = Decode(
            request=request,
            request_id=request.request_id,
            client_index=request.client_index,
            trace_headers=request.trace_headers,
            output_token_ids=request._output_token_ids,
            all_token_ids=request._all_token_ids,
            stop_token_ids=params.stop_token_ids_set | {params.eos_token_id},
            first_step=self.num_steps,
            first_batch=self.num_batches,
            end_step=self.num_steps + num_remaining_steps,
            position_offset=offset,
            output_offset=offset + 1 - request.num_prompt_tokens,
        )
        self._clear_cached_properties()
        self._by_boundary.setdefault(-offset % self._alignment, []).append(decode)
        self._end_step_lower_bound = min(self._end_step_lower_bound, decode.end_step)

    def remove_request(self, request_id: str) -> None:
        """Bring the counters of a request up to date and remove it, if it is a member."""
        if (decode := self.members.pop(request_id, None)) is None:
            return
        self._clear_cached_properties()
        self._by_boundary[-decode.position_offset % self._alignment].remove(decode)
        request = decode.request
        num_in_flight = self.num_steps - max(self.num_returned_steps, decode.first_step)
        request.num_computed_tokens += self.num_steps - decode.first_step
        request.num_in_flight_tokens += num_in_flight
        request.num_output_placeholders += num_in_flight
        first_in_flight = max(self.num_returned_batches, decode.first_batch)
        request.num_output_placeholder_steps += self.num_batches - first_in_flight

    def remove_all_requests(self) -> None:
        """Remove every member."""
        for request_id in list(self.members):
            self.remove_request(request_id)

    def advance_steps(self, num_steps: int) -> None:
        """Count a scheduled batch, and remove the members whose last token it computes."""
        self.num_steps += num_steps
        self.num_batches += 1
        if self.num_steps < self._end_step_lower_bound:
            return
        for decode in list(self.members.values()):
            if decode.end_step <= self.num_steps:
                self.remove_request(decode.request_id)
        self._end_step_lower_bound = self.get_first_end_step()

    def append_tokens(self, output: ModelRunnerOutput, end_step: int, num_steps: int) -> list[Any]:
        """Append the tokens of a batch's `output`, except to members that stop, which are removed.

        Args:
            end_step: The attribute `num_steps` after that batch, of `num_steps`, was scheduled.

        Returns:
            The new tokens of each leading member. The later ones joined after that batch.
        """
        columns, rows = self.columns, output.sampled_token_ids or []
        request_ids = columns.request_id[: bisect.bisect_left(columns.first_step, end_step)]
        if tuple(output.req_ids[: len(request_ids)]) == request_ids:
            rows = rows[: len(request_ids)]
        else:
            rows = list(map(dict(zip(output.req_ids, rows, strict=True)).__getitem__, request_ids))
        if sum(map(len, rows)) != num_steps * len(rows):
            self.remove_all_requests()
            return []
        if not all(map(frozenset.isdisjoint, columns.stop_token_ids, rows)):
            for decode, token_ids in zip(list(self.members.values()), rows, strict=False):
                if not decode.stop_token_ids.isdisjoint(token_ids):
                    self.remove_request(decode.request_id)
            return self.append_tokens(output, end_step, num_steps)
        deque(map(list.extend, columns.output_token_ids, rows), maxlen=0)
        deque(map(array.array.fromlist, columns.all_token_ids, rows), maxlen=0)
        return rows

    @cached_property
    def members_with_grammar(self) -> list[Decode]:
        """The members that use structured output."""
        return [each for each in self.members.values() if each.request.use_structured_output]

    def has_token_in_flight(self, decode: Decode) -> bool:
        """Return whether a member has a scheduled token whose output was not yet processed."""
        num_returned = max(self.num_returned_steps, decode.first_step)
        return decode.request.num_output_placeholders + self.num_steps - num_returned > 0

    def get_first_end_step(self) -> float:
        """Return the smallest `end_step` of a member, or infinity without members."""
        return min(self.columns.end_step, default=math.inf)

    def get_num_processed_tokens(self, decode: Decode) -> int:
        """Return the computed tokens of a member, without those in flight."""
        request, num_returned = decode.request, max(self.num_returned_steps - decode.first_step, 0)
        return request.num_computed_tokens - request.num_in_flight_tokens + num_returned

    def list_at_boundary(self, first_step: int, num_steps: int) -> list[Decode]:
        """Return the members that start a block in one of `num_steps` steps from `first_step`."""
        found: list[Decode] = []
        for step in range(first_step, first_step + min(num_steps, self._alignment)):
            found += self._by_boundary.get(step % self._alignment, ())
        return found

    def list_with_full_block(self) -> list[Decode]:
        """Return the members whose latest token is the last of a block."""
        candidates = self.list_at_boundary(self.num_returned_steps + 1, 1)
        for decode in reversed(self.members.values()):
            if decode.first_step <= self.num_returned_steps:
                break
            candidates.append(decode)  # It may be absent from a batch that is still in flight.
        return [decode for decode in candidates if not len(decode.all_token_ids) % self._alignment]

    def _clear_cached_properties(self) -> None:
        vars(self).pop("columns", None)
        vars(self).pop("members_with_grammar", None)

"""Fail only the requests of an adapter that cannot load, and never reuse a replaced one's KV.

Why: a worker loads an adapter during the step that first needs it, and its output has no field for
a request's error, so an exception there stops the engine. And the prefix cache identifies an
adapter by its name and path, under which other weights can be loaded later.
Delete when: vLLM reports a failed load for each request, and hashes an adapter's contents.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from vllm_plugin.patches import wrap_function

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore


@dataclass
class AdapterErrorOutput(ModelRunnerOutput):
    """The `output` of a step that ran the requests in `errors` without their adapters.

    Attributes:
        errors: Why each adapter could not be loaded, by request id.
    """

    output: ModelRunnerOutput | None = None
    errors: dict[str, str] = field(default_factory=dict)

    @classmethod
    def wrap_output(cls, output: ModelRunnerOutput, errors: dict[str, str]) -> AdapterErrorOutput:
        """Return `output` with `errors`. vLLM reads its fields before the scheduler runs."""
        names = ModelRunnerOutput.__dataclass_fields__
        return cls(**{name: getattr(output, name) for name in names}, output=output, errors=errors)


class AdapterVersions:
    """Tells apart the adapters that have had one name and path."""

    def __init__(self) -> None:
        self._first_ids: dict[tuple[str, str], int] = {}
        self._reload_counts: Counter[int] = Counter()

    def record_reload(self, lora_id: int) -> None:
        """Record that the next weights of `lora_id` may differ from its earlier ones."""
        self._reload_counts[lora_id] += 1

    def get_salt(self, adapter: LoRARequest) -> str:
        """Return what to add to a request's cache salt. It is empty for the first version."""
        lora_id, count = adapter.lora_int_id, self._reload_counts[adapter.lora_int_id]
        first_id = self._first_ids.setdefault((adapter.lora_name, adapter.lora_path), lora_id)
        return f"\0lora {lora_id} version {count}" if count or lora_id != first_id else ""


def _fail_requests(
    scheduler: Scheduler, scheduled: SchedulerOutput, errors: dict[str, str]
) -> list[tuple[int, EngineCoreOutput]]:
    """Finish the requests in `errors`, and return the client's index and the output of each."""
    cache = scheduler.kv_cache_manager
    # Their blocks have the adapter's hash and the base model's values. A request that has been
    # preempted since no longer lists them.
    groups = [
        ids for new in scheduled.scheduled_new_reqs if new.req_id in errors for ids in new.block_ids
    ]
    groups += [
        ids for key in errors if key in scheduler.requests for ids in cache.get_block_ids(key)
    ]
    cache.evict_blocks(set(chain.from_iterable(groups)))
    outputs = []
    for request in scheduler.finish_requests(list(errors), RequestStatus.FINISHED_ERROR):
        message = errors[request.request_id]
        output = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=request.get_finished_reason(),
            stop_reason=message,  # `LLM` returns this, and drops `error`.
            events=request.take_events(),
            trace_headers=request.trace_headers,
            error=RequestError("validation_error", message),
        )
        outputs.append((request.client_index, output))
    return outputs


def _extend_engine(engine: EngineCore) -> None:
    """Wrap the methods of `engine` and of its scheduler that see adapters or their errors."""
    scheduler, versions = engine.scheduler, AdapterVersions()

    @wrap_function(scheduler, "update_from_output")
    def update_from_output(scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        if not isinstance(output, AdapterErrorOutput):
            return update_from_output.__wrapped__(scheduled, output)
        failures = _fail_requests(scheduler, scheduled, output.errors)
        results = update_from_output.__wrapped__(scheduled, output.output)
        for client_index, failure in failures:
            result = results.setdefault(client_index, EngineCoreOutputs())
            result.outputs.append(failure)
            if (
                packed := result.packed_logprobs
            ) is not None:  # It has a first row for each output.
                packed.cu_num_generated_tokens.append(len(packed.logprobs))
        return results

    @wrap_function(engine, "preprocess_add_request")
    def preprocess_add_request(request: EngineCoreRequest) -> Any:
        if adapter := request.lora_request:
            if adapter.load_inplace:
                versions.record_reload(adapter.lora_int_id)
            if salt := versions.get_salt(adapter):
                request.cache_salt, request.block_hashes = (request.cache_salt or "") + salt, None
        return preprocess_add_request.__wrapped__(request)

    @wrap_function(engine, "add_lora")
    def add_lora(adapter: LoRARequest) -> bool:
        is_added = add_lora.__wrapped__(adapter)
        if adapter.load_inplace:
            versions.record_reload(adapter.lora_int_id)
        return is_added

    @wrap_function(engine, "remove_lora")
    def remove_lora(lora_id: int) -> bool:
        versions.record_reload(lora_id)
        return remove_lora.__wrapped__(lora_id)


@functools.cache
def apply_patch() -> None:
    """Extend each engine core that is constructed with a `lora_config`."""
    from vllm.v1.engine.core import EngineCore

    @wrap_function(EngineCore, "__init__")
    def initialize_engine(engine: EngineCore, *args: Any, **kwargs: Any) -> None:
        initialize_engine.__wrapped__(engine, *args, **kwargs)
        if engine.vllm_config.lora_config is not None:
            _extend_engine(engine)

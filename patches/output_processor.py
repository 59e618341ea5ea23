"""Give both frontends an output processor with a fast path for tokens in the middle of a request.

Why: at a large batch, vLLM's work for each token, and then an API server's for each streamed chunk,
take several times as long as a small model's step. The frontends construct their output processor
by class name. One with speculative decoding or diffusion keeps vLLM's.
Delete when: vLLM processes a decode batch's outputs in bulk, and adapts `stream_interval` to load.
"""

import asyncio
import time
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput, RequestState
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import LogprobsLists

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.patches import compilation_settings, wrap_function
from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.patches.sample_logprobs import LogprobsBuilder, release_sent_logprobs
from vllm_plugin.patches.token_texts import ByteLevelDetokenizer, TokenTexts

# An attribute of `IterationStats`: the token count of each output that had more than one.
CHUNK_SIZES = "splice_chunk_sizes"
# Fewer streams cost too little to be paced, and an event loop's timers count milliseconds.
MIN_PACED_STREAMS, MIN_PAUSE_SECONDS = 16, 1e-3


class StreamPacer:
    """Sends the new tokens of asynchronous requests, with a pause after sending to many.

    The pause is as long as their consumers took, up to `max_pause_seconds`. It leaves the event
    loop time for new requests, and the tokens of its steps share one chunk for each request.

    Attributes:
        unsent: The tokens that were detokenized, but are not yet in a `RequestOutput`.
    """

    def __init__(self, max_pause_seconds: float) -> None:
        self.unsent: dict[RequestState, list[int]] = {}
        self._max_pause_seconds = max_pause_seconds
        self._is_paused = False

    def send_request_tokens(self, state: RequestState) -> None:
        """Put the unsent tokens of `state`, if it has any, into its queue."""
        token_ids = self.unsent.pop(state, None)
        if token_ids and (output := state.make_request_output(token_ids, None, None, None)):
            state.queue.put(output)
            release_sent_logprobs(state)

    def send_all_tokens(self) -> None:
        """Send every request's tokens, even during a pause."""
        for state in list(self.unsent):
            self.send_request_tokens(state)

    def send_unless_paused(self) -> None:
        """Send every request's tokens, or leave that to the end of the current pause."""
        if self._is_paused:
            return
        start_time, num_streams = time.perf_counter(), len(self.unsent)
        self.send_all_tokens()
        if num_streams >= MIN_PACED_STREAMS and self._max_pause_seconds:
            # This callback follows the consumers that were just woken.
            asyncio.get_running_loop().call_soon(self._time_pause, start_time)
            self._is_paused = True

    def _time_pause(self, start_time: float) -> None:
        seconds = min(time.perf_counter() - start_time, self._max_pause_seconds)
        if seconds < MIN_PAUSE_SECONDS:
            self._end_pause()
        else:
            asyncio.get_running_loop().call_later(seconds, self._end_pause)

    def _end_pause(self) -> None:
        self._is_paused = False
        self.send_unless_paused()


class DecodeOutputProcessor(OutputProcessor):
    """Handles each output that has only tokens and logprobs, and passes the others to vLLM.

    An output of N tokens gives every stat logger N equal inter-token latencies.
    """

    pacer: StreamPacer
    token_texts: TokenTexts
    logprobs_builder: LogprobsBuilder

    def add_request(self, request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        """Add `request`, with a detokenizer that uses cached texts if it can."""
        super().add_request(request, *args, **kwargs)
        if not request.resumable and (state := self.request_states.get(request.request_id)):
            self.token_texts.adapt_detokenizer(state.detokenizer)

    def abort_requests(self, *args: Any, **kwargs: Any) -> list[str]:
        """Abort requests. Their final outputs follow the tokens that they have generated."""
        self.pacer.send_all_tokens()
        return super().abort_requests(*args, **kwargs)

    def process_outputs(
        self,
        engine_core_outputs: list[EngineCoreOutput],
        engine_core_timestamp: float | None = None,
        iteration_stats: IterationStats | None = None,
        weight_version: str | None = None,
        packed_logprobs: LogprobsLists | None = None,
        first_output_idx: int = 0,
    ) -> OutputProcessorOutput:
        """Update the requests and `iteration_stats`, and return or enqueue the `RequestOutput`s."""
        result, unsent = OutputProcessorOutput([], []), self.pacer.unsent
        timestamp, stats = engine_core_timestamp, iteration_stats
        builder, positions = self.logprobs_builder, {}
        if packed_logprobs is not None:
            positions = builder.create_positions(
                self.request_states, engine_core_outputs, packed_logprobs, first_output_idx
            )
        for index, output in enumerate(engine_core_outputs, first_output_idx):
            request_id, token_ids = output.request_id, output.new_token_ids
            if (state := self.request_states.get(request_id)) is None:
                continue
            if not (
                output.routed_experts is None  # `==` raises a ValueError for a NumPy array.
                and output
                == EngineCoreOutput(request_id, token_ids, trace_headers=output.trace_headers)
                and _append_tokens(state, token_ids, weight_version)
            ):
                self.pacer.send_request_tokens(state)
                other = super().process_outputs(
                    [output], timestamp, stats, weight_version, packed_logprobs, index
                )
                result.request_outputs += other.request_outputs
                result.reqs_to_abort += other.reqs_to_abort
                continue
            if stats is not None:
                _record_tokens(state, len(token_ids), timestamp, stats)
            if packed_logprobs is not None:
                row = packed_logprobs.cu_num_generated_tokens[index]
                # An output without logprobs has the first row of the next output.
                if row in positions and state.logprobs_processor.logprobs is not None:
                    for offset in range(len(token_ids)):
                        builder.append_position(state, positions[row + offset])
                else:
                    state.logprobs_processor.update_from_output(output, packed_logprobs, index)
            if state.output_kind is RequestOutputKind.FINAL_ONLY:
                continue
            if state.queue is not None:
                unsent.setdefault(state, []).extend(token_ids)
            elif request_output := state.make_request_output(token_ids, None, None, None):
                result.request_outputs.append(request_output)
        if unsent:
            self.pacer.send_unless_paused()
        return result

    def _update_stats_from_output(
        self,
        req_state: RequestState,
        engine_core_output: EngineCoreOutput,
        engine_core_timestamp: float | None,
        iteration_stats: IterationStats | None,
    ) -> None:
        output, stats = engine_core_output, iteration_stats
        super()._update_stats_from_output(req_state, output, engine_core_timestamp, stats)
        if len(output.new_token_ids) > 1 and stats is not None and not req_state.is_prefilling:
            _split_last_latency(stats, len(output.new_token_ids))


def _append_tokens(state: RequestState, token_ids: list[int], weight_version: str | None) -> bool:
    """Detokenize `token_ids` and return True, or change nothing if they need vLLM's code."""
    if state.is_prefilling or state.streaming_input or not token_ids:
        return False
    versions, detokenizer = state.weight_version_starts, state.detokenizer
    if weight_version is not None and not (versions and versions[-1][0] == weight_version):
        return False
    if type(detokenizer) is ByteLevelDetokenizer and detokenizer.append_cached_text(token_ids):
        return True
    if getattr(detokenizer, "stop", None):
        return False
    detokenizer.update(token_ids, False)
    return True


def _record_tokens(
    state: RequestState, num_tokens: int, timestamp: float | None, stats: IterationStats
) -> None:
    """Do what `IterationStats.update_from_output` does for an output that has only tokens."""
    request_stats = state.stats
    stats.num_generation_tokens += num_tokens
    request_stats.num_generation_tokens += num_tokens
    stats.inter_token_latencies_iter.append(timestamp - request_stats.last_token_ts)
    request_stats.last_token_ts = timestamp
    if num_tokens > 1:
        _split_last_latency(stats, num_tokens)


def _split_last_latency(stats: IterationStats, num_tokens: int) -> None:
    latencies = stats.inter_token_latencies_iter
    latencies += [latencies.pop() / num_tokens] * num_tokens
    vars(stats).setdefault(CHUNK_SIZES, []).append(num_tokens)


def adapt_processor(processor: OutputProcessor, max_pause_seconds: float) -> None:
    """Make a new `processor` a `DecodeOutputProcessor`, unless it is of a user's subclass."""
    if type(processor) is not OutputProcessor:
        return
    replace_class(processor, DecodeOutputProcessor)
    processor.pacer = StreamPacer(max_pause_seconds)
    processor.token_texts = TokenTexts()
    processor.logprobs_builder = LogprobsBuilder(processor.tokenizer)


def patch_frontend(frontend_class: type[AsyncLLM | LLMEngine]) -> None:
    """Adapt the output processor of each new `frontend_class` whose steps produce one token."""

    @wrap_function(frontend_class, "__init__")
    def initialize_frontend(frontend: AsyncLLM | LLMEngine, *args: Any, **kwargs: Any) -> None:
        initialize_frontend.__wrapped__(frontend, *args, **kwargs)
        config = frontend.vllm_config
        if config.speculative_config is None and config.diffusion_config is None:
            is_resolved = compilation_settings.has_resolved_settings(config)
            in_flight_ms = get_resolved_settings(config).in_flight_ms if is_resolved else 0
            adapt_processor(frontend.output_processor, in_flight_ms / 1000)

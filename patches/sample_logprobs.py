"""Create the `Logprob` objects of a batch in bulk, from cached texts.

Why: vLLM calls the tokenizer for every logprob, which at a large batch takes several times as long
as a small model's step. The objects also trigger garbage collections of the whole heap, each of
which takes as long as hundreds of steps.
Delete when: vLLM caches the text of tokens, and its default container has no object per logprob.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from vllm.logprobs import Logprob, LogprobsOnePosition
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.utils.gc_utils import _PyObject_GC_UnTrack
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.outputs import LogprobsLists

from vllm_plugin.patches.token_texts import REPLACEMENT_CHARACTER, ByteLevelDetokenizer, TextCache

# The previous positions that vLLM reads to decode a token that ends within a character.
_CONTEXT_LENGTH = 4
# A position's entries, and its sampled token's term of the cumulative logprob.
type SampledPosition = tuple[LogprobsOnePosition, float]


class LogprobsBuilder:
    """Builds the sample logprobs of all requests that use one tokenizer."""

    def __init__(self, tokenizer: TokenizerLike) -> None:
        self._tokenizer = tokenizer
        self._texts = TextCache(self._decode_token)
        self._no_texts: Mapping[int, None] = defaultdict(type(None))
        self._incomplete_token_ids: set[int] = set()

    def create_positions(
        self,
        states: Mapping[str, RequestState],
        outputs: Sequence[EngineCoreOutput],
        packed: LogprobsLists,
        first_index: int,
    ) -> dict[int, SampledPosition]:
        """Return the positions of unfinished `outputs` that use a `list`, by row of `packed`.

        Args:
            first_index: The index of `outputs[0]` in `packed`.
        """
        groups: dict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        for output, row in zip(outputs, packed.cu_num_generated_tokens[first_index:], strict=False):
            state = states.get(output.request_id)
            if state is None or output.finish_reason is not None:
                continue
            processor = state.logprobs_processor
            if processor and type(processor.logprobs) is list and processor.num_logprobs >= 0:
                has_texts = processor.tokenizer is not None and processor.detokenize_sample_logprobs
                key = processor.num_logprobs + 1, has_texts, _is_streamed(state)
                groups[key] += range(row, row + len(output.new_token_ids))
        by_row: dict[int, SampledPosition] = {}
        for (width, has_texts, is_streamed), rows in groups.items():
            texts = self._texts if has_texts else self._no_texts
            token_ids, values = (array[:, :width].take(rows, 0).T.tolist() for array in packed[:2])
            ranks = packed.sampled_token_ranks.take(rows).tolist()
            positions = _create_positions(token_ids, values, ranks, texts)
            if not is_streamed:  # They hold only numbers and strings, so they form no cycle.
                objects = chain(positions, chain.from_iterable(map(dict.values, positions)))
                deque(map(_PyObject_GC_UnTrack, objects), maxlen=0)
            by_row.update(zip(rows, zip(positions, values[0], strict=True), strict=True))
        return by_row

    def append_position(self, state: RequestState, sampled: SampledPosition) -> None:
        """Append a result of `create_positions` to the logprobs of `state`, as vLLM would."""
        processor, (position, value) = state.logprobs_processor, sampled
        processor.cumulative_logprob += value
        if not self._incomplete_token_ids.isdisjoint(position):
            self._correct_texts(state, position)
        processor.logprobs.append(position)

    def _decode_token(self, token_id: int) -> str:
        (text,) = convert_ids_list_to_tokens(self._tokenizer, [token_id])
        if text.endswith(REPLACEMENT_CHARACTER):
            self._incomplete_token_ids.add(token_id)
        return text

    def _correct_texts(self, state: RequestState, position: LogprobsOnePosition) -> None:
        """Decode each token that ends within a character after the request's previous tokens."""
        processor, detokenizer = state.logprobs_processor, state.detokenizer
        context = processor._get_sampled_context_ids(processor.logprobs)
        # After a complete character, no earlier byte can complete the token.
        is_between_characters = (
            context and type(detokenizer) is ByteLevelDetokenizer and detokenizer.texts[context[-1]]
        )
        for token_id in self._incomplete_token_ids.intersection(position):
            if (entry := position[token_id]).decoded_token is None:
                return
            entry.decoded_token = (
                "" if is_between_characters else processor._correct_decoded_token(token_id, context)
            )


def _is_streamed(state: RequestState) -> bool:
    return state.queue is not None and state.output_kind is RequestOutputKind.DELTA


def release_sent_logprobs(state: RequestState) -> None:
    """Drop the positions that a stream no longer needs. It must have no unsent tokens."""
    if type(positions := state.logprobs_processor.logprobs) is list and _is_streamed(state):
        del positions[:-_CONTEXT_LENGTH]


def _create_positions(
    token_ids: list[list[int]],
    values: list[list[float]],
    ranks: list[int],
    texts: Mapping[int, Any],
) -> list[LogprobsOnePosition]:
    """Return each row's entries, with the sampled token's first.

    Args:
        token_ids, values: By column and row. Column 0 has the sampled tokens, of rank `ranks`.
    """
    positions: list[Any] = [{token_id: None} for token_id in token_ids[0]]
    for rank in range(1, len(token_ids)):
        for position, token_id, value in zip(positions, token_ids[rank], values[rank], strict=True):
            position[token_id] = Logprob(value, rank, texts[token_id])
    sampled = token_ids[0], values[0], ranks
    for position, token_id, value, rank in zip(positions, *sampled, strict=True):
        if position[token_id] is None:  # It is not among the most likely tokens.
            position[token_id] = Logprob(value, rank, texts[token_id])
    return positions

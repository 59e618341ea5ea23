"""A scratch decode batch, which drives the runner without the scheduler or a prefill."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.steps.multi_step import build_decode_batch
from vllm_plugin.steps.static_sampler import SamplerFeatures


def get_step_counts(runner: GPUModelRunner, num_requests: int) -> tuple[int, int]:
    """Return the number of steps in each of two `execute_model` calls. The second adds a KV block.

    Only the cheapest batch has two replays in one call, to keep start-up short. The drafts of
    speculative steps are read after each.
    """
    return (2, 1) if num_requests == 1 and not runner.speculator else (1, 1)


def count_reserved_tokens(runner: GPUModelRunner, num_steps: int) -> int:
    """Return the KV slots that a request needs after its prompt, to take `num_steps` steps."""
    lookahead = runner.vllm_config.num_lookahead_tokens if num_steps else 0
    return num_steps * runner.decode_query_len + lookahead


def choose_prompt_lengths(runner: GPUModelRunner, num_requests: int) -> list[int] | None:
    """Return prompt lengths for `num_requests` requests, or None if the KV cache is too small.

    The first request enters a new block in the second call, if the cache has room. The
    others are short, so that one wrong key or value changes their attention's output visibly.
    """
    block_sizes = [group.block_size for group in runner.kv_cache_config.kv_cache_groups]
    step_counts = get_step_counts(runner, num_requests)
    num_tokens = count_reserved_tokens(runner, sum(step_counts))
    short = [1 + row % 3 for row in range(num_requests)]
    # Without prefix caching, a recurrent state has one block for the whole sequence.
    boundary = max((size for size in block_sizes if size < runner.max_model_len), default=0)
    crossing = [max(boundary - count_reserved_tokens(runner, step_counts[0]), 1), *short[1:]]
    for lengths in (crossing, short, [1] * num_requests):
        num_blocks = sum(cdiv(n + num_tokens, size) for n in lengths for size in block_sizes)
        has_blocks = num_blocks < num_committable_kv_blocks(runner)  # Block 0 is the null block.
        if has_blocks and max(lengths) + num_tokens <= runner.max_model_len:
            return lengths
    return None


def _build_sampling_params(
    features: SamplerFeatures, row: int, token_ids: list[int], seed: int
) -> SamplingParams:
    """Return parameters that use all of `features` in rows 0 and 2, and are greedy in the rest."""
    options: dict[str, Any] = {"temperature": 0}
    if row in (0, 2):
        if SamplerFeatures.GUMBEL_NOISE in features:
            options["temperature"] = 2 if SamplerFeatures.TEMPERATURE in features else 1
        if SamplerFeatures.FILTERS in features:
            options |= {"top_k": 40, "top_p": 0.9, "min_p": 0.01}
        if SamplerFeatures.PENALTIES in features:
            options |= {"repetition_penalty": 1.2, "logit_bias": {token_ids[0]: 2.0}}
        if SamplerFeatures.LOGPROBS in features:
            options["logprobs"] = 1
        if SamplerFeatures.SPLIT in features:
            options["_bad_words_token_ids"] = [token_ids[:1]]
    elif row == 1 and SamplerFeatures.PENALTIES in features:
        options |= {"allowed_token_ids": token_ids, "frequency_penalty": 2}
    return SamplingParams(**options, seed=seed)


class ScratchBatch:
    """Requests whose prompts count as computed, with zeros for their keys, values and states.

    Attributes:
        step_counts: The number of steps for each call of `run_steps`.
        draft_token_ids: The drafts that each request's first step verifies.
        _block_ids: Indexed by KV cache group, then by row. Each group's blocks are consecutive.
    """

    def __init__(
        self,
        runner: GPUModelRunner,
        prompt_lengths: Sequence[int],
        features: SamplerFeatures,
        seed: int,
    ) -> None:
        self._runner, self._prompt_lengths = runner, prompt_lengths
        self._groups = runner.kv_cache_config.kv_cache_groups
        self.request_ids = [f"_self_check_{row}" for row in range(len(prompt_lengths))]
        self.step_counts = get_step_counts(runner, len(prompt_lengths))
        num_tokens = count_reserved_tokens(runner, sum(self.step_counts))
        block_counts = [
            cdiv(length + num_tokens, group.block_size)
            for group in self._groups
            for length in prompt_lengths
        ]
        ranges = (range(*ends) for ends in pairwise(accumulate(block_counts, initial=1)))
        self._block_ids = [[next(ranges) for _ in prompt_lengths] for _ in self._groups]
        generator, vocabulary = random.Random(seed), range(runner.vocab_size)
        self._prompts = [generator.choices(vocabulary, k=length) for length in prompt_lengths]
        self._first_tokens = generator.choices(vocabulary, k=len(prompt_lengths))
        self._sampling_params = [
            _build_sampling_params(
                features, row, generator.sample(vocabulary, 2), generator.getrandbits(62)
            )
            for row in range(len(prompt_lengths))
        ]
        num_drafts = runner.num_speculative_steps
        self.draft_token_ids = [generator.choices(vocabulary, k=num_drafts) for _ in prompt_lengths]

    @contextmanager
    def add_to_runner(self) -> Iterator[None]:
        """Add the requests to the runner. On exit, remove them and zero their KV blocks."""
        runner, states = self._runner, self._runner.req_states
        free_indices = states.free_indices.copy()
        # An extensible KV cache has no memory behind its blocks until they are committed.
        ensure_kv_cache_blocks(runner, self._block_ids[-1][-1].stop)
        try:
            self._zero_blocks()
            self._add_requests()
            yield
        finally:
            finished = SchedulerOutput.make_empty()
            finished.finished_req_ids = set(self.request_ids)
            runner.execute_model(finished)
            states.free_indices[:] = free_indices
            self._zero_blocks()
            # Padding rows of later steps read these, and a broken graph may have written them.
            runner.input_buffers.input_ids.zero_()
            runner.input_buffers.positions.zero_()
            # The next write to vLLM's UVA buffers must wait for the kernels that read them.
            torch.accelerator.synchronize()

    def _add_requests(self) -> None:
        scheduled = SchedulerOutput.make_empty()
        for row, prompt in enumerate(self._prompts):
            request = NewRequestData(
                req_id=self.request_ids[row],
                prompt_token_ids=prompt,
                mm_features=[],
                sampling_params=self._sampling_params[row],
                pooling_params=None,
                block_ids=self._get_block_ids(row, 0, len(prompt)),
                num_computed_tokens=len(prompt),
                lora_request=None,
                prefill_token_ids=prompt,
            )
            scheduled.scheduled_new_reqs.append(request)
        # No token is scheduled, so the model does not run.
        self._runner.execute_model(scheduled)
        states = self._runner.req_states
        self._req_indices = [states.req_id_to_index[name] for name in self.request_ids]
        self._write_rows(states.last_sampled_tokens, [[token] for token in self._first_tokens])
        if self._runner.speculator:
            self._write_rows(states.draft_tokens, self.draft_token_ids)
        torch.accelerator.synchronize()

    def _write_rows(self, buffer: Tensor, rows: list[list[int]]) -> None:
        values = buffer.cpu()
        values[self._req_indices] = torch.tensor(rows)
        buffer.copy_(values)

    def _get_block_ids(self, row: int, start: int, end: int) -> tuple[list[int], ...]:
        """Return for each group the blocks that `row` adds to grow from `start` to `end` tokens."""
        return tuple(
            list(block_ids[row][cdiv(start, group.block_size) : cdiv(end, group.block_size)])
            for group, block_ids in zip(self._groups, self._block_ids, strict=True)
        )

    def run_steps(self, first_step: int, num_steps: int) -> ModelRunnerOutput:
        """Run `num_steps` decode steps as one multi-step batch, and wait for its output."""
        runner, lengths = self._runner, self._prompt_lengths
        starts = [length + first_step * runner.decode_query_len for length in lengths]
        num_drafts = runner.num_speculative_steps
        scheduled = build_decode_batch(self.request_ids, starts, num_steps, num_drafts)
        start, end = (count_reserved_tokens(runner, first_step + n) for n in (0, num_steps))
        new_blocks = (self._get_block_ids(row, n + start, n + end) for row, n in enumerate(lengths))
        scheduled.scheduled_cached_reqs.new_block_ids = [b if any(b) else None for b in new_blocks]
        runner.execute_model(scheduled)
        output = runner.sample_tokens(None)
        torch.accelerator.synchronize()
        return output.get_output() if isinstance(output, AsyncModelRunnerOutput) else output

    def read_request_state(self, name: str) -> Tensor:
        """Return the batch's rows of the `RequestState` buffer `name`, on the host."""
        buffer = getattr(self._runner.req_states, name)
        return getattr(buffer, "gpu", buffer).cpu()[self._req_indices]

    def read_output_token_ids(self) -> list[list[int]]:
        """Return the tokens that the steps appended to each request's `all_token_ids`."""
        token_ids = self._runner.req_states.all_token_ids.gpu
        ends = self.read_request_state("total_len").tolist()
        spans = zip(self._req_indices, self._prompt_lengths, ends, strict=True)
        return [token_ids[index, start:end].tolist() for index, start, end in spans]

    def read_kv_blocks(self) -> dict[str, Sequence[Tensor]]:
        """Return for each layer a host copy of each request's KV blocks, or of its states."""
        return {
            name: blocks.to("cpu", copy=True).split(sizes)
            for name, blocks, sizes in self._get_block_views(state_rows=slice(-1, None))
        }

    def _zero_blocks(self) -> None:
        for _, blocks, _ in self._get_block_views(state_rows=slice(None)):
            blocks.zero_()

    def _list_caches(self, group: KVCacheGroup, state_rows: slice) -> list[tuple[str, Tensor]]:
        """Return a name and a tensor for each KV cache or recurrent state of `group`."""
        if not is_mamba_group(group):
            return [(name, self._runner.kv_caches_by_layer[name]) for name in group.layer_names]
        layers = self._runner.compilation_config.static_forward_context
        return [
            (f"{name}, state {index}", state[:, state_rows])
            for name in group.layer_names
            for index, state in enumerate(layers[name].kv_cache)
        ]

    def _get_block_views(self, state_rows: slice) -> Iterator[tuple[str, Tensor, list[int]]]:
        """Yield each cache's name, a view of the batch's blocks, and each request's row count.

        Args:
            state_rows: The part of each recurrent state, which has megabytes. Its last row is one
                head, or the convolution's latest input.
        """
        for group, block_ids in zip(self._groups, self._block_ids, strict=True):
            for name, cache in self._list_caches(group, state_rows):
                # A backend may split a block into several kernel blocks.
                ratio = len(cache) // self._runner.kv_cache_config.num_blocks
                blocks = cache[block_ids[0].start * ratio : block_ids[-1].stop * ratio]
                yield name, blocks, [len(ids) * ratio for ids in block_ids]

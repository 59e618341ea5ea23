"""The stages of a full step that verifies draft tokens and proposes the next ones.

Each request has `1 + num_speculative_tokens` rows: its latest token and its drafts. A replay reads
them from vLLM's request state and writes its results back, so the number of accepted tokens stays
on the device, and a fallback step can precede or follow any replay.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.patches.instance_overrides import copy_rejection_sampler
from vllm_plugin.steps import decode_stages, drafting, fallback
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.full_step import Phase, Stage, StepContext
from vllm_plugin.steps.graph_manager import StepGraphManager
from vllm_plugin.steps.multi_step import HostOutput, MultiStepOutput
from vllm_plugin.steps.static_sampler import SamplerFeatures

# A graph holds the memory of its logits permanently. This is 128 requests with 5 draft tokens.
MAX_VERIFIED_TOKENS = 768


def get_speculation_fallback_reason(runner: GPUModelRunner) -> FallbackReason | None:
    """Return why the speculative steps of `runner` need the host, or None."""
    config, speculator = runner.speculative_config, runner.speculator
    if config is None:
        return None
    if (
        not drafting.has_known_speculator(runner)
        or type(runner.model_state) is not DefaultModelState
        or runner.model_config.uses_mrope
        or runner.use_pp
        or runner.adaptive_verification
        or config.uses_dynamic_speculative_decoding()
        or config.prefill_context_kv_only
        or runner.vllm_config.num_scheduled_spec_tokens != config.num_speculative_tokens
        or runner.sampler.sampling_states.draft_temperature_scale != 1
    ):
        return FallbackReason.SPECULATION
    has_own_metadata = drafting.list_draft_query_lengths(speculator)
    groups = [g for groups in speculator.attn_groups for g in groups] if has_own_metadata else []
    if not all(map(fallback.can_update_on_device, groups)):
        return FallbackReason.ATTENTION_METADATA
    return None


def limit_graphs(runner: GPUModelRunner, manager: StepGraphManager) -> None:
    """Restrict the samplers and batch sizes of `manager` to those of speculative steps.

    A split step would launch the draft from Python, so vLLM's own draft graphs are faster.
    """
    manager.sampler_variants = [
        features & SamplerFeatures.PARAMETERS
        for features in manager.sampler_variants
        if SamplerFeatures.SPLIT not in features
    ]
    query_length = runner.decode_query_len
    draft_query_length = query_length + runner.speculative_config.max_num_new_slots_for_drafting
    manager.max_step_requests = min(
        MAX_VERIFIED_TOKENS // query_length, runner.max_num_tokens // draft_query_length
    )


class SpeculativeStages:
    """The stages of a speculative step, and the static buffers that they share.

    Attributes:
        _offsets: Each row's index within its request.
        _query_starts: Each request's first row. Unlike in attention, padding requests have rows.
        _results: For each request its sampled tokens, which are padded, and then their number.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        query_length, num_reqs = 1 + runner.num_speculative_steps, runner.max_num_reqs
        options = {"dtype": torch.int32, "device": runner.device}
        self._offsets = torch.arange(query_length, **options).repeat(num_reqs)
        self._query_starts = torch.arange(num_reqs + 1, **options) * query_length
        self._num_rejected = torch.zeros(num_reqs, **options)
        self._results = torch.zeros(num_reqs, query_length + 1, **options)

    def list_stages(self) -> list[Stage]:
        """Return the stages, which replace those of `decode_stages.list_decode_stages`."""
        return [
            Stage(Phase.INPUTS, self._prepare_inputs),
            Stage(Phase.INPUTS, decode_stages.compute_slot_mappings),
            Stage(Phase.ATTENTION_METADATA, decode_stages.update_attention_metadata),
            Stage(Phase.LOGITS, decode_stages.replace_padding_rows),
            Stage(Phase.LOGITS, decode_stages.compute_logits),
            Stage(Phase.SAMPLING, self._verify_drafts, HostOutput(self._results, _store_results)),
            Stage(Phase.DRAFT, self._propose_drafts),
        ]

    def _prepare_inputs(self, step: StepContext) -> None:
        """Write the tokens, positions and lengths. Padding has token 0 and length 0."""
        states, indices, is_request = step.runner.req_states, step.sampler_indices, step.num_sampled
        shape = step.num_reqs, step.query_length
        starts = states.num_computed_tokens.gpu.index_select(0, indices).mul_(is_request)
        torch.add(starts, is_request, alpha=step.query_length, out=step.seq_lens)
        offsets = self._offsets[: step.query_length]
        torch.add(starts[:, None], offsets, out=step.positions.view(shape))
        token_ids = torch.cat([states.last_sampled_tokens, states.draft_tokens], dim=1)
        token_ids = token_ids.index_select(0, indices)
        torch.mul(token_ids, is_request[:, None], out=step.input_ids.view(shape))

    def _verify_drafts(self, step: StepContext) -> None:
        """Run vLLM's rejection sampler, and append the tokens that it returns to the requests."""
        runner, num_reqs, indices = step.runner, step.num_reqs, step.sampler_indices
        sampler = copy_rejection_sampler(runner.rejection_sampler, step.sampler)
        _, token_ids, num_sampled = sampler._verify(
            step.outputs.logits,
            runner.speculator.draft_logits,
            step.input_ids,
            step.positions,
            self._query_starts[: num_reqs + 1],
            indices,
            decode_stages.EXAMPLE_INDICES,
            _repeat_rows(indices, step.query_length),
            self._offsets[: step.num_tokens],
            decode_stages.EXAMPLE_INDICES,
        )
        self._results[:num_reqs, :-1].copy_(token_ids)
        self._results[:num_reqs, -1].copy_(num_sampled)
        # The second of `_query_starts` is the query length.
        num_rejected = self._num_rejected[:num_reqs]
        torch.sub(self._query_starts[1:2], num_sampled, out=num_rejected)
        runner.postprocess_sampled(
            step.req_indices, token_ids, num_sampled, num_rejected, step.query_start_loc
        )

    def _propose_drafts(self, step: StepContext) -> None:
        num_reqs = step.num_reqs
        query_starts = self._query_starts[: num_reqs + 1]
        drafts = drafting.propose_drafts(step, query_starts, self._num_rejected[:num_reqs])
        # With no sampled token this only stores the drafts, and unlike indexing it skips padding.
        step.runner.postprocess_sampled(
            step.req_indices, drafts, step.zeros, step.zeros, draft_tokens=drafts
        )


def _repeat_rows(values: Tensor, count: int) -> Tensor:
    """Return `repeat_interleave(values, count)` in one launch, as a contiguous tensor."""
    return values[:, None].expand(-1, count).contiguous().view(-1)


def _store_results(output: MultiStepOutput, results: np.ndarray) -> None:
    by_request = results.swapaxes(0, 1).tolist()
    output.sampled_token_ids = [
        [token_id for step in steps for token_id in step[: step[-1]]] for steps in by_request
    ]
    if len(results) > 1:
        output.token_counts = results[..., -1].T.tolist()

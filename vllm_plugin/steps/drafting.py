"""Launch vLLM's speculators inside a full-step graph.

`propose` of a speculator with a model dispatches to graphs of its own and builds attention metadata
on the host. These functions call the same device work, with the metadata of the enclosing graph.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import (
    AttentionState,
    BatchExecutionDescriptor,
    prepare_inputs_to_capture,
)
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as target_dependent
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

if TYPE_CHECKING:
    from vllm_plugin.steps.full_step import StepContext


class DraftBatch(NamedTuple):
    """The fields of vLLM's `InputBatch` that a speculator reads, after verification.

    The speculators' kernels cannot skip a row. So each padding request has a full query, an unused
    request index for reading, and the null block as its context.
    """

    num_reqs: int
    num_tokens: int
    idx_mapping: Tensor
    input_ids: Tensor
    positions: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    query_start_loc_np: np.ndarray


def _get_vllm_class(speculator: Any) -> type:
    """Return the class without a device's mixin. Any other subclass may do more in `propose`."""
    return getattr(speculator, "vllm_class", type(speculator))


def is_standalone(speculator: Any) -> bool:
    """Return whether `speculator`, which may be None, is vLLM's for a separate draft model."""
    if speculator is None:
        return False
    # Its module imports vLLM's compiler and FlashInfer, which takes seconds.
    from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator as standalone

    return _get_vllm_class(speculator) is standalone.StandaloneARSpeculator


def _has_known_model(speculator: Any) -> bool:
    is_head = _get_vllm_class(speculator) in (EagleSpeculator, MTPSpeculator)
    return is_head or is_standalone(speculator)


def has_known_speculator(runner: GPUModelRunner) -> bool:
    """Return whether `propose_drafts` can launch the speculator of `runner`."""
    speculator = runner.speculator
    return isinstance(speculator, NgramGPUSpeculator) or _has_known_model(speculator)


def list_draft_query_lengths(speculator: Any) -> list[int]:
    """Return the query length of each kind of draft pass that has attention metadata of its own."""
    if not _has_known_model(speculator):
        return []
    num_drafts = speculator.num_speculative_steps
    lengths = [1] if num_drafts > 1 else []
    if is_standalone(speculator):
        lengths.append(num_drafts + 2)  # The verified tokens and the sampled one.
    return lengths


def build_draft_attention(runner: GPUModelRunner, num_reqs: int) -> dict[int, AttentionState]:
    """Return the metadata to capture for `num_reqs` requests, by `list_draft_query_lengths`."""
    speculator = runner.speculator
    return {
        length: prepare_inputs_to_capture(
            num_reqs=num_reqs,
            num_tokens=num_reqs * length,
            model_state=runner.model_state,
            input_buffers=speculator.input_buffers,
            block_tables=runner.block_tables,
            attn_groups=speculator.attn_groups,
            kv_cache_config=runner.kv_cache_config,
            full_cudagraph=True,
            max_query_len=length,
            slot_mappings_buffer=speculator.expanded_slot_mappings if length > 1 else None,
        )
        for length in list_draft_query_lengths(speculator)
    }


def propose_drafts(step: "StepContext", query_starts: Tensor, num_rejected: Tensor) -> Tensor:
    """Return the next draft tokens of each request, whose sampled tokens are already appended.

    Args:
        query_starts: The multiples of the query length, for each request and the end of the batch.
        num_rejected: The number of each request's draft tokens that verification has rejected.
    """
    runner, num_reqs = step.runner, step.num_reqs
    speculator, states = runner.speculator, runner.req_states
    batch = DraftBatch(
        num_reqs=num_reqs,
        num_tokens=step.num_tokens,
        idx_mapping=step.sampler_indices,
        input_ids=step.input_ids,
        positions=step.positions,
        seq_lens=step.seq_lens,
        query_start_loc=query_starts,
        query_start_loc_np=np.arange(num_reqs + 1) * step.query_length,
    )
    parameters = runner.batch_buffers.tensors
    if isinstance(speculator, NgramGPUSpeculator):
        return speculator.propose(
            input_batch=batch,
            attn_metadata=step.attn_metadata,
            slot_mappings=step.slot_mappings,
            last_hidden_states=step.outputs.hidden_states,
            aux_hidden_states=None,
            num_sampled=step.num_sampled,  # It only tests for 0.
            num_rejected=num_rejected,
            last_sampled=states.last_sampled_tokens,
            next_prefill_tokens=states.next_prefill_tokens,
            temperature=parameters["temperature"],
            seeds=parameters["seeds"],
        )
    batch = batch._replace(seq_lens=step.seq_lens.clamp(min=step.query_length))
    with runner.draft_context():
        speculator._copy_request_inputs(
            num_reqs, step.req_indices, parameters["temperature"], parameters["seeds"]
        )
        speculator._map_kernel_block_tables()
        speculator.on_prefill_begin(num_reqs)
        if is_standalone(speculator):
            _run_standalone_prefill(step, batch, num_rejected)
        else:
            _run_target_dependent_prefill(step, batch, num_rejected)
        speculator.on_prefill_end(num_reqs)
        if speculator.num_speculative_steps > 1:
            _run_decode_passes(step, batch, num_rejected)
    return speculator.draft_tokens[:num_reqs]


def _get_runtime_mode() -> CUDAGraphMode:
    return get_forward_context().cudagraph_runtime_mode


def _run_target_dependent_prefill(
    step: "StepContext", batch: DraftBatch, num_rejected: Tensor
) -> None:
    """Propose the first token with an EAGLE or MTP head, which reuses the target's metadata."""
    runner, outputs = step.runner, step.outputs
    speculator, states = runner.speculator, runner.req_states
    if outputs.aux_hidden_states:
        hidden = speculator.model.combine_hidden_states(torch.cat(outputs.aux_hidden_states, -1))
    else:
        hidden = get_drafter_hidden_states(runner.model, outputs.hidden_states)
    speculator.hidden_states[: batch.num_tokens].copy_(hidden)
    target_dependent.prepare_prefill_inputs(
        speculator.last_token_indices,
        speculator.current_draft_step,
        speculator.input_buffers,
        batch,
        step.num_sampled,
        num_rejected,
        states.last_sampled_tokens,
        states.next_prefill_tokens,
        speculator.max_num_reqs,
    )
    attention = step.attn_metadata, step.slot_mappings
    speculator._prefill(batch.num_reqs, batch.num_tokens, *attention, None, _get_runtime_mode())


def expand_draft_inputs(
    runner: GPUModelRunner, batch: DraftBatch | InputBatch, num_rejected: Tensor
) -> int:
    """Write the inputs of a draft model's first pass, and return their token count."""
    from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator as standalone

    speculator = runner.speculator
    return standalone.prepare_prefill_inputs(
        input_buffers=speculator.input_buffers,
        input_batch=batch,
        last_sampled=runner.req_states.last_sampled_tokens,
        num_rejected=num_rejected,
        expanded_input_ids=speculator.expanded_input_ids,
        expanded_positions=speculator.expanded_positions,
        last_token_indices=speculator.last_token_indices,
        max_num_reqs=speculator.max_num_reqs,
        max_model_len=speculator.max_model_len,
    )


def _run_standalone_prefill(step: "StepContext", batch: DraftBatch, num_rejected: Tensor) -> None:
    """Propose the first token with a draft model, whose queries are one token longer."""
    runner, num_reqs = step.runner, batch.num_reqs
    speculator, attention = runner.speculator, step.draft_attention[step.query_length + 1]
    speculator.current_draft_step.zero_()
    num_tokens = expand_draft_inputs(runner, batch, num_rejected)
    runner.block_tables.compute_slot_mappings(
        step.req_indices,
        speculator.input_buffers.query_start_loc[: num_reqs + 1],
        speculator.expanded_positions[:num_tokens],
        num_tokens,
        out=speculator.expanded_slot_mappings,
    )
    speculator._update_draft_decode_metadata(attention.attn_metadata, num_reqs)
    speculator._prefill(num_reqs, num_tokens, *attention, None, _get_runtime_mode())


def _run_decode_passes(step: "StepContext", batch: DraftBatch, num_rejected: Tensor) -> None:
    """Propose the other tokens, with one forward pass of the draft for each."""
    speculator, num_reqs, mode = step.runner.speculator, batch.num_reqs, _get_runtime_mode()
    descriptor = BatchExecutionDescriptor(mode, num_reqs, num_reqs)
    speculator._prepare_decode_inputs(batch, num_rejected, num_reqs, False, descriptor)
    if step.runner.model_config.original_max_model_len == -1:
        # That call clamps to a constant, but vLLM may fit the limit to the KV cache after capture.
        inputs, limit = speculator.input_buffers, speculator.max_model_len_gpu
        inputs.positions[:num_reqs].clamp_(max=limit - 1)
        inputs.seq_lens[:num_reqs].clamp_(max=limit)
    speculator.on_multi_step_decode_begin(num_reqs)
    speculator._fused_multi_step_decode(
        num_reqs, num_reqs, *step.draft_attention[1], None, mode, speculator.num_speculative_steps
    )
    speculator.on_multi_step_decode_end(num_reqs)

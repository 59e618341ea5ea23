"""The stages that every full-step graph has."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor
from torch.nn import functional
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS

from vllm_plugin.steps.full_step import Phase, Stage, StageFunction, StepContext
from vllm_plugin.steps.logprobs import MAX_LOGPROBS
from vllm_plugin.steps.multi_step import HostOutput, MultiStepOutput
from vllm_plugin.steps.recurrent_state import list_attention_groups

# The host arrays of a static sampler describe one request, at index 0.
EXAMPLE_INDICES = np.zeros(1, np.intp)


def compute_slot_mappings(step: StepContext) -> None:
    """Compute the KV cache slot of each row."""
    step.runner.map_slots(step.req_indices, step.query_start_loc, step.positions)


def update_attention_metadata(step: StepContext) -> None:
    """Use vLLM's hook for draft models, which also run several steps without the host."""
    for group in list_attention_groups(step.runner):
        group.update_draft_decode_metadata(step.attn_metadata)


def replace_padding_rows(step: StepContext) -> None:
    """Give each padding request the hidden states of the first request."""
    if step.num_reqs > 1:
        by_request = step.outputs.hidden_states.unflatten(0, (step.num_reqs, -1))
        step.outputs.hidden_states = by_request.index_select(0, step.logits_indices).flatten(0, 1)


def compute_logits(step: StepContext) -> None:
    """Set the logits as vLLM's runner computes them."""
    runner, outputs = step.runner, step.outputs
    outputs.logits = runner.model_state.compute_sample_logits(outputs.hidden_states)
    if runner.masked_token_ids is not None:
        outputs.logits.index_fill_(-1, runner.masked_token_ids, float("-inf"))


def _sample_tokens(step: StepContext) -> None:
    if step.is_split:
        step.outputs.sampled_token_ids = _call_runner_sampler(step)
        return
    step.outputs.sampled_token_ids, _ = step.sampler.sample(
        step.outputs.logits,
        expanded_idx_mapping=step.sampler_indices,
        idx_mapping=step.sampler_indices,
        idx_mapping_np=EXAMPLE_INDICES,
        pos=step.positions,
        input_ids=step.input_ids,
        expanded_local_pos=step.zeros,
        seq_lens_upper_bound_np=EXAMPLE_INDICES,
    )


def _call_runner_sampler(step: StepContext) -> Tensor:
    """Return each row's token, 0 for padding, from the launches that the loaded batch needs."""
    batch = step.runner.input_batch
    rows = slice(batch.num_reqs)
    token_ids, _ = step.runner.sampler.sample(
        step.outputs.logits[rows],
        expanded_idx_mapping=batch.idx_mapping,
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=batch.idx_mapping_np,
        pos=step.positions[rows],
        input_ids=step.input_ids[rows],
        expanded_local_pos=batch.expanded_local_pos,
        # Only custom logits processors read it, and they exclude full steps.
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )
    num_padding = step.num_reqs - batch.num_reqs
    return functional.pad(token_ids, (0, num_padding)) if num_padding else token_ids


def _compute_logprobs(step: StepContext) -> None:
    """Fill the logprobs buffer, as far as any batch that can take `step` may need it."""
    batch, outputs = step.runner.batch_buffers, step.outputs
    count = batch.max_num_logprobs
    if step.always_computes_logprobs:
        count = min(MAX_LOGPROBS, outputs.logits.shape[1])
    if count != NO_LOGPROBS:
        results = compute_topk_scores(outputs.logits, count, outputs.sampled_token_ids)
        buffers = batch.logprobs.get_tensors(step.num_reqs, count)
        for buffer, result in zip(buffers[:3], results[:3], strict=True):
            buffer.copy_(result)


def _advance_requests(step: StepContext) -> None:
    """Append the sampled tokens to the requests, and make them the inputs of the next step."""
    token_ids = step.outputs.sampled_token_ids
    step.runner.postprocess_sampled(
        step.req_indices, token_ids.view(-1, 1), step.num_sampled, step.zeros, step.query_start_loc
    )
    step.input_ids.copy_(token_ids)
    step.positions.add_(step.num_sampled)
    step.seq_lens.add_(step.num_sampled)


def _store_token_ids(output: MultiStepOutput, token_ids: np.ndarray) -> None:
    output.sampled_token_ids = token_ids.T.tolist()


def list_decode_stages(input_ids: Tensor) -> list[Stage]:
    """Return the stages. They leave the sampled tokens in `input_ids`, the runner's buffer."""
    return [
        Stage(Phase.INPUTS, compute_slot_mappings),
        Stage(Phase.ATTENTION_METADATA, update_attention_metadata),
        Stage(Phase.LOGITS, replace_padding_rows),
        Stage(Phase.LOGITS, compute_logits),
        Stage(Phase.SAMPLING, _sample_tokens, HostOutput(input_ids, _store_token_ids)),
        Stage(Phase.SAMPLING, _compute_logprobs),
        Stage(Phase.OUTPUTS, _advance_requests),
    ]


def run_unfused_sampling(step: StepContext) -> None:
    """Run the stages that `fuse_sampling_stages` replaces with `sample_and_advance`."""
    _sample_tokens(step)
    _compute_logprobs(step)
    _advance_requests(step)


def fuse_sampling_stages(
    stages: Iterable[Stage], run_lm_head: StageFunction, sample_and_advance: StageFunction
) -> list[Stage]:
    """Return `stages` for a sampler that also advances the requests, and ignores padding rows."""
    replacements: dict[StageFunction, StageFunction]
    replacements = {compute_logits: run_lm_head, _sample_tokens: sample_and_advance}
    return [
        stage._replace(run=replacements.get(stage.run, stage.run))
        for stage in stages
        if stage.run not in (replace_padding_rows, _compute_logprobs, _advance_requests)
    ]

"""Launch the variants of vLLM's speculation kernels that its own warmup omits."""

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.steps.drafting import expand_draft_inputs, is_standalone

# The block size of a draft model's input kernel is a power of two that follows the longest query.
QUERY_LENGTHS = [2**exponent - 2 for exponent in range(2, 10)]


def launch_speculation_variants(runner: GPUModelRunner, hidden_states: Tensor) -> None:
    """Launch them, given one row of `hidden_states`. This overwrites the request at index 0."""
    if runner.rejection_sampler is not None and runner.speculator is not None:
        _launch_rejection_variants(runner, hidden_states)
    if is_standalone(runner.speculator):
        batch = InputBatch.make_dummy(1, 1, runner.input_buffers)
        for length in QUERY_LENGTHS:
            batch.query_start_loc_np = np.array([0, length])  # The kernel reads the device's.
            expand_draft_inputs(runner, batch, batch.expanded_local_pos)


def _launch_rejection_variants(runner: GPUModelRunner, hidden_states: Tensor) -> None:
    """Verify drafts with a temperature alone: the logits are then in float32, but not masked."""
    length = runner.decode_query_len
    runner.sampler.add_request(0, SamplingParams(temperature=0.5, seed=0))
    runner.sampler.apply_staged_writes()
    batch = InputBatch.make_dummy(1, length, runner.input_buffers)
    batch.logits_indices = torch.arange(length, device=runner.device)
    batch.expanded_local_pos = batch.logits_indices.int()
    batch.expanded_idx_mapping = torch.zeros_like(batch.logits_indices)
    batch.cu_num_logits, batch.cu_num_logits_np = batch.query_start_loc, batch.query_start_loc_np
    logits = runner.model.compute_logits(hidden_states.repeat(length, 1))
    runner.rejection_sampler(logits, batch, runner.speculator.draft_logits)

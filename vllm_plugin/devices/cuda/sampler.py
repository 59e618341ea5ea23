"""vLLM's sampler on the plugin's Triton kernels, and the engines that keep vLLM's own."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.utils.math_utils import round_up
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.kernels.sampler.records import (
    Advance,
    LogitBias,
    Logprobs,
    Parameters,
    Penalties,
)
from vllm_plugin.devices.cuda.kernels.sampler.sample import MAX_VOCAB_SIZE, sample_tokens
from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.steps import fallback, guards
from vllm_plugin.steps.full_step import ALIGNMENT_BYTES
from vllm_plugin.steps.logprobs import MAX_LOGPROBS, LogprobsBuffer, fits_logprobs_buffer
from vllm_plugin.steps.static_sampler import (
    SamplerFeatures,
    has_uncaptured_processors,
    list_sampler_stages,
)


def get_config_fallback_reason(config: VllmConfig) -> str | None:
    """Return why an engine with `config` keeps vLLM's sampler, or None if the fused one serves."""
    model = config.model_config
    reasons = {
        "a pooling model": model.runner_type == "pooling",
        "fused_sampler set to false": not get_resolved_settings(config).fused_sampler,
        # These three read the filtered logits, which the kernels never store.
        "speculative decoding": config.speculative_config,
        "sampling masks": model.return_sampling_mask,
        f"logprobs_mode {model.logprobs_mode}": model.logprobs_mode in PROCESSED_LOGPROBS_MODES,
        "watermarking": config.watermark_config,
        "use_fp64_gumbel": model.use_fp64_gumbel,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
        "batch-sharded sampling": config.parallel_config.enable_batch_sharded_sampling,
        "the vocabulary size": not MAX_LOGPROBS <= model.get_vocab_size() <= MAX_VOCAB_SIZE,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def get_sampler_fallback_reason(sampler: object) -> str | None:
    """Return why `sampler` computes something other than vLLM's own class does, or None."""
    if type(sampler) is not Sampler:
        return "a model with a sampler of its own"
    label = guards.find_external_function(guards.list_sampler_guards(sampler))
    return label and f"a patch to {label}"


def supports_head_maxima(activations: Tensor) -> bool:
    """Return whether the LM head that writes maxima suits this GPU and these `activations`."""
    return activations.itemsize == 2 and query_device().capability < 100


class FusedSampler(Sampler):
    """Samples in the plugin's kernels, after vLLM's logits processors if a request needs those.

    Create it with `convert`. While the code of vLLM's sampler is patched, it runs that code.
    """

    @classmethod
    def convert(cls, sampler: Sampler) -> "FusedSampler":
        """Make `sampler`, which has vLLM's class, an instance of this one, and return it."""
        replace_class(sampler, cls)
        sampler._allocate_constants()
        sampler._guards = guards.GuardSet(guards.list_sampler_guards(sampler))
        return sampler

    def _allocate_constants(self) -> None:
        size, device = (
            round_up(self.req_states.max_num_reqs, ALIGNMENT_BYTES),
            self.req_states.device,
        )
        counts = range(NO_LOGPROBS, MAX_LOGPROBS + 1)
        table = torch.tensor(counts, dtype=torch.int32)[:, None].repeat(1, size).to(device)
        # As in vLLM, each row of a fallback step gets the largest `logprobs` of its batch.
        self._num_logprobs = dict(zip(counts, table, strict=True))
        self._unused_logprobs = LogprobsBuffer(size, device)
        self._neutral_penalties = {
            name: torch.full((size,), value, dtype=getattr(stage.state, name).dtype, device=device)
            for stage in list_sampler_stages(self)
            if stage.feature is SamplerFeatures.PENALTIES
            for name, value in stage.buffers.items()
        }

    def launch_kernels(
        self,
        logits: Tensor,
        req_indices: Tensor,
        positions: Tensor,
        parameters: Mapping[str, Tensor],
        logprobs: LogprobsBuffer,
        next_inputs: InputBuffers | None = None,
        maxima: Tensor | None = None,
    ) -> Tensor:
        """Return the int64 token of each row of `logits`, and write its `logprobs`.

        Args:
            req_indices: Each row's index in vLLM's request state, or -1 for padding.
            parameters: `num_logprobs`, and tensors that replace vLLM's of the same name.
            next_inputs: If given, append each token to its request, and write the inputs of the
                next step to these buffers and to `positions`.
            maxima: The group maxima of `logits`, if the LM head has computed them.
        """

        def list_tensors(state: object, names: Iterable[str]) -> list[Tensor]:
            values = (parameters[n] if n in parameters else getattr(state, n) for n in names)
            return [value if isinstance(value, Tensor) else value.gpu for value in values]

        inputs = (
            Parameters(*list_tensors(self.sampling_states, Parameters._fields)),
            LogitBias(*list_tensors(self.logits_processors[0], LogitBias._fields)),
            Penalties(*list_tensors(self.penalties_state, Penalties._fields)),
        )
        outputs = Logprobs(*logprobs.get_tensors(len(logits), MAX_LOGPROBS)[:3])
        requests, size = self.req_states, len(logits)
        advance = next_inputs and Advance(
            requests.num_computed_tokens.gpu,
            requests.total_len.gpu,
            requests.last_sampled_tokens,
            requests.all_token_ids.gpu,
            next_inputs.input_ids[:size],
            next_inputs.seq_lens[:size],
        )
        return sample_tokens(logits, req_indices, positions, *inputs, outputs, advance, maxima)

    def __call__(self, logits: Tensor, input_batch: InputBatch) -> SamplerOutput:
        """Sample a fallback step. vLLM's method computes the outputs that the kernels lack."""
        host_indices = input_batch.idx_mapping_np
        if (
            self.compute_nans
            or self.trace_replay_state is not None
            or not fits_logprobs_buffer(self, host_indices)
            or self.needs_processors(host_indices)
            or not self._guards.is_unchanged()
        ):
            return super().__call__(logits, input_batch)
        req_indices, seq_lens = input_batch.idx_mapping, input_batch.seq_lens
        positions = input_batch.positions[input_batch.logits_indices]
        count, buffer = self.sampling_states.max_num_logprobs(host_indices), self._unused_logprobs
        logprobs = None
        if count != NO_LOGPROBS:
            # A new buffer, because vLLM copies it to the host while the next step runs.
            buffer = LogprobsBuffer(len(logits), logits.device)
            logprobs = buffer.get_tensors(len(logits), count)
        parameters = {"num_logprobs": self._num_logprobs[count]}
        token_ids = self.launch_kernels(logits, req_indices, positions, parameters, buffer)
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            seq_lens.new_empty(input_batch.num_reqs),
            seq_lens,
            input_batch.cu_num_logits,
            req_indices,
            self.req_states.prefill_len.gpu,
            single_token=True,
        )
        return SamplerOutput(token_ids.view(-1, 1), logprobs, None, num_sampled, num_rejected)

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the sampled tokens and `logits`. No mode that needs processed logits gets here."""
        context = LogitsContext(
            expanded_idx_mapping=expanded_idx_mapping,
            idx_mapping=idx_mapping,
            idx_mapping_np=idx_mapping_np,
            expanded_local_pos=expanded_local_pos,
            input_ids=input_ids,
            pos=pos,
            seq_lens_upper_bound_np=seq_lens_upper_bound_np,
        )
        if not self._guards.is_unchanged():
            return super().sample(logits, **vars(context), return_logprobs=return_logprobs)
        if self.needs_processors(idx_mapping_np):
            return self.sample_scores(
                self.apply_processors(logits, context), idx_mapping, pos
            ), logits
        parameters, buffer = (
            {"num_logprobs": self._num_logprobs[NO_LOGPROBS]},
            self._unused_logprobs,
        )
        return self.launch_kernels(logits, idx_mapping, pos, parameters, buffer), logits

    def sample_scores(self, scores: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
        """Return the tokens for `scores`, the result of `apply_processors`."""
        parameters = self._neutral_penalties | {"num_logprobs": self._num_logprobs[NO_LOGPROBS]}
        return self.launch_kernels(
            scores, req_indices, positions, parameters, self._unused_logprobs
        )

    def apply_processors(self, logits: Tensor, context: LogitsContext) -> Tensor:
        """Return a float32 copy of `logits` after all of vLLM's stages before the temperature."""
        scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for processor in self.logits_processors:
            scores = processor.apply(scores, context)
        self.thinking_budget_state.apply(scores, context)
        return scores.contiguous()

    def needs_processors(self, req_indices: np.ndarray) -> bool:
        """Return whether a request at `req_indices` uses a stage that the kernels lack."""
        if not self.needs_logits_processing[req_indices].any():
            return False
        return bool(
            len(self.logits_processors) > fallback.NUM_BUILT_IN_PROCESSORS
            or has_uncaptured_processors(self, req_indices)
            # `min_tokens` with structured output.
            or self.logits_processors[0].restore_when_all_masked.np[req_indices].any()
        )

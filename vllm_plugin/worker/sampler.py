"""vLLM's sampler and rejection sampler, for devices that have no Triton."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_plugin.worker.torch_kernels.rejection import verify_greedily
from vllm_plugin.worker.torch_kernels.sampling import compute_argmax


class TorchSampler(Sampler):
    """Skips the Gumbel noise if every request in the batch is greedy.

    Attributes:
        filter_logits: A device's own top-k and top-p, as a static method, in place of vLLM's.
    """

    filter_logits: Callable[[Tensor, Tensor | None, Tensor | None], Tensor] | None = None

    def is_greedy(self, req_indices: np.ndarray) -> bool:
        """Return whether the temperature is 0 for all of `req_indices`."""
        return not self.sampling_states.temperature.np[req_indices].any()

    def apply_sampling_params(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
        skip_top_k_top_p: bool = False,
    ) -> Tensor:
        """Return the processed `logits`, with `filter_logits` as top-k and top-p if it is set."""
        arguments: tuple[Any, ...] = logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos
        arguments += input_ids, expanded_local_pos, seq_lens_upper_bound_np
        if skip_top_k_top_p or not self.filter_logits:
            return super().apply_sampling_params(*arguments, skip_top_k_top_p=skip_top_k_top_p)
        logits = super().apply_sampling_params(*arguments, skip_top_k_top_p=True)
        top_k, top_p = self.sampling_states.get_top_k_top_p(expanded_idx_mapping, idx_mapping_np)
        return self.filter_logits(logits, top_k, top_p)

    def _sample_random(
        self,
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        if self.filter_logits:
            processed_logits = self.filter_logits(processed_logits, top_k, top_p)
            top_k = top_p = None
        # The noise takes dozens of passes over the logits, and only the host knows it is unused.
        if self.is_greedy(idx_mapping_np) and top_k is None and top_p is None:
            return compute_argmax(processed_logits), processed_logits
        return super()._sample_random(
            processed_logits,
            expanded_idx_mapping,
            idx_mapping_np,
            pos,
            top_k,
            top_p,
            use_fused_sampler,
        )


class TorchRejectionSampler(RejectionSampler):
    """Only compares draft tokens with the target's argmax if every request is greedy."""

    def _verify(
        self,
        logits: Tensor,
        draft_logits: Any,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        requests, rest = (
            (idx_mapping, idx_mapping_np),
            (expanded_local_pos, seq_lens_upper_bound_np),
        )
        if not self.sampler.is_greedy(idx_mapping_np):
            inputs = logits, draft_logits, draft_sampled, pos, cu_num_logits
            return super()._verify(*inputs, *requests, expanded_idx_mapping, *rest)
        process_logits = self.sampler.apply_sampling_params
        logits = process_logits(logits, expanded_idx_mapping, *requests, pos, draft_sampled, *rest)
        rows = draft_sampled, cu_num_logits, expanded_local_pos
        return logits, *verify_greedily(logits, *rows, self.num_speculative_steps)

"""Torch replacements for the Triton kernels of vLLM's V2 model runner.

Each function takes the launch arguments of the kernel that it replaces, in the same order, and
writes its outputs in place. Unused parameters, mostly strides and tile sizes, start with an
underscore. `req_indices` is vLLM's `idx_mapping`: for each request of the batch, its row in the
runner's per-request state.

No function reads the values of a device tensor on the host, which would synchronise.
"""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels

from . import (
    batch,
    block_tables,
    draft_inputs,
    logprobs,
    ngram,
    penalties,
    rejection,
    sampling,
    thinking_budget,
    token_filters,
)
from .block_tables import attach_block_tables
from .kv_zeroing import attach_kv_caches, zero_kv_blocks
from .launch import GridLauncher

__all__ = ["OVERRIDES", "attach_block_tables", "attach_kv_caches", "register_overrides"]

_RUNNER_KERNELS: dict[str, dict[str, Callable[..., Any] | GridLauncher]] = {
    "block_table": {
        "_compute_slot_mappings_kernel": block_tables.compute_slot_mappings,
        "_gather_block_tables_kernel": GridLauncher(block_tables.gather_block_tables),
    },
    "buffer_utils": {"_apply_write_kernel": block_tables.apply_staged_writes},
    "input_batch": {
        "_combine_sampled_and_draft_tokens_kernel": batch.insert_sampled_tokens,
        "_expand_idx_mapping_kernel": batch.expand_req_indices,
        "_get_num_sampled_and_rejected_kernel": batch.count_sampled_and_rejected,
        "_post_update_kernel": batch.record_sampled_tokens,
        "_post_update_num_computed_tokens_kernel": batch.advance_computed_tokens,
        "_prepare_pos_seq_lens_kernel": batch.fill_positions_and_seq_lens,
        "_prepare_prefill_inputs_kernel": batch.fill_prefill_tokens,
    },
    "metrics.logits": {"_num_nans_kernel": logprobs.count_nans},
    "mm.rope": {"_prepare_rope_positions_kernel": batch.fill_rope_positions},
    "sample.bad_words": {"_bad_words_kernel": token_filters.ban_bad_words},
    "sample.gumbel": {
        "_gumbel_combine_kernel": sampling.collect_sampled_tokens,
        "_gumbel_sample_kernel": sampling.sample_tokens,
        "_temperature_kernel": sampling.apply_temperature,
    },
    "sample.logit_bias": {"_bias_kernel": token_filters.apply_logit_bias},
    "sample.logprob": {
        "_fill_logprob_token_ids_kernel": logprobs.fill_logprob_token_ids,
        "_ranks_kernel": logprobs.rank_tokens,
        "_topk_log_softmax_kernel": logprobs.gather_logprobs,
    },
    "sample.min_p": {"_min_p_kernel": sampling.apply_min_p},
    "sample.penalties": {
        "_bincount_kernel": GridLauncher(penalties.count_seen_tokens),
        "_penalties_kernel": penalties.apply_penalties,
    },
    "sample.prompt_logprob": {"_prompt_logprobs_token_ids_kernel": logprobs.fill_prompt_targets},
    "sample.thinking_budget": {
        "_thinking_budget_kernel": thinking_budget.force_reasoning_end,
        "_update_committed_marker_cache_kernel": thinking_budget.update_reasoning_markers,
    },
    "spec_decode.ngram.speculator": {
        "_ngram_finalize_kernel": ngram.copy_ngram_drafts,
        "_ngram_scan_kernel": ngram.find_ngram_matches,
    },
    "spec_decode.rejection_sampler": {
        "_flatten_sampled_kernel": rejection.flatten_sampled_tokens,
        "_gather_draft_sampled_kernel": rejection.gather_verified_inputs,
    },
    "spec_decode.rejection_sampler_utils": {"rejection_sample": rejection.sample_with_rejection},
    "spec_decode.standalone_ar.speculator": {
        "_prepare_prefill_inputs_kernel": draft_inputs.expand_prefill_inputs,
    },
    "spec_decode.target_dependent_ar.speculator": {
        "_prepare_decode_inputs_kernel": draft_inputs.fill_decode_inputs,
        "_prepare_prefill_inputs_kernel": draft_inputs.shift_prefill_inputs,
        "_update_draft_inputs_kernel": GridLauncher(draft_inputs.advance_decode_inputs),
    },
    "structured_outputs": {"_apply_grammar_bitmask_kernel": token_filters.apply_grammar_bitmask},
}

OVERRIDES = {
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": zero_kv_blocks,
    **{
        f"vllm.v1.worker.gpu.{module}.{kernel}": replacement
        for module, kernels in _RUNNER_KERNELS.items()
        for kernel, replacement in kernels.items()
    },
}


def _get_registered(name: str) -> object:
    """Return the function that vLLM's kernel `name` runs, without any wrapper."""
    kernel = pkgutil.resolve_name(name)
    return inspect.unwrap(getattr(kernel, "func", kernel))


def register_overrides(make_capturable: Callable[[Any], Any] = lambda function: function) -> None:
    """Register the `OVERRIDES` that are not yet registered with vLLM's kernel dispatcher.

    Args:
        make_capturable: Wraps a function so that the device's graphs can contain it.
    """
    pending = {
        name: make_capturable(replacement) if callable(replacement) else replacement
        for name, replacement in OVERRIDES.items()
        if _get_registered(name) is not replacement
    }
    if pending:
        register_kernels(pending)

"""Checks of a hybrid model's recurrent state in full steps, for an engine on any device."""

from unittest.mock import patch

import torch
from vllm import SamplingParams

from tests.engine.steps import updates
from tests.support.engines import (
    GREEDY,
    assert_greedy_decoding,
    assert_greedy_tokens,
    create_prompts,
    generate_tokens,
    get_report,
    get_scheduler,
    get_worker,
)
from tests.support.traffic import count_steps
from vllm_plugin.steps.fallback import FallbackReason

# With prefix caching, a request of two blocks takes 2 of attention and 2 of each of 3 state groups.
# So this cache holds two such requests beside a short one, but not three.
NUM_BLOCKS = 21
OPTIONS = {"num_gpu_blocks_override": NUM_BLOCKS, "max_num_seqs": 4}
OPTIONS |= {"additional_config": {"splice": {"in_flight_ms": 1e6, "kernel_selection": "plugin"}}}


def get_block_size(llm):
    """Return the block size that vLLM has derived from the size of a state."""
    return get_scheduler(llm).cache_config.block_size


def assert_decodes_across_blocks(llm, tolerance=5e-3):
    """Check a padded batch whose requests enter new blocks in different steps, all of them full."""
    block_size, num_rounds = get_block_size(llm), get_report(llm)["steps"]["rounds"]
    batch = create_prompts(block_size - 2, 1, block_size - 6)
    with count_steps(llm) as counts, patch_num_steps(3):
        assert_greedy_decoding(llm, batch, 10, tolerance)
    assert counts == {FallbackReason.PREFILL: 1, "whole": 9}, counts
    assert get_report(llm)["steps"]["rounds"] - num_rounds < 9


def assert_matches_fallback_steps(llm):
    """Check that seeded requests get the same tokens with full steps on and off."""
    batch = create_prompts(get_block_size(llm) - 3, 4, seed=1)
    options = {"seed": 1, "top_k": 20}, GREEDY
    with count_steps(llm) as counts:
        actual = generate_tokens(llm, batch, 6, *options)
        with get_worker(llm).model_runner.enter_self_check(False, barrier=None):
            assert generate_tokens(llm, batch, 6, *options) == actual
    assert counts["whole"] == 5, counts


def assert_resumes_from_cached_states(llm, tolerance=5e-3):
    """Check hits on a state that a chunked prefill has left, and on one that full steps have."""
    block_size, params = (
        get_block_size(llm),
        SamplingParams(**GREEDY, max_tokens=6, ignore_eos=True),
    )

    def generate_checked(prompt):
        (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        tokens = list(output.outputs[0].token_ids)
        assert_greedy_tokens(llm.model_config.model, prompt, tokens, tolerance)
        return tokens, output.num_cached_tokens

    long, short, suffix = create_prompts(2 * block_size + 2, block_size - 2, 3, seed=2)
    assert generate_checked(long)[1] == 0
    assert generate_checked(long[:-1] + suffix)[1] == 2 * block_size
    with patch_num_steps(3):
        tokens, _ = generate_checked(short)
    assert generate_checked(short + tokens + suffix)[1] == block_size


def assert_survives_preemption(llm, tolerance=5e-3):
    """Check requests that outgrow the cache of `OPTIONS` when they enter their second block."""
    scheduler, block_size = get_scheduler(llm), get_block_size(llm)
    batch = create_prompts(block_size - 1, block_size - 2, block_size - 3, seed=3)
    with patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as spy:
        assert_greedy_decoding(llm, batch, 7, tolerance)
    assert spy.called


def assert_recapture_keeps_states(llm, tolerance=5e-3):
    """Check requests that are decoding while moved weights make the worker capture again."""
    batch = create_prompts(get_block_size(llm) - 6, 4, seed=4)
    params = SamplingParams(**GREEDY, max_tokens=9, ignore_eos=True)

    def move_weights():
        torch.accelerator.synchronize()
        llm.apply_model(updates.move_every_tensor)

    with patch_num_steps(1):
        completions = updates.generate_with_update(llm, batch, params, move_weights, after_steps=3)
    assert get_report(llm)["recaptures"] == 1
    for prompt, tokens in zip(batch, completions, strict=True):
        assert_greedy_tokens(llm.model_config.model, prompt, tokens, tolerance)


def patch_num_steps(num_steps):
    """Return a context in which the scheduler asks for `num_steps`, whatever the timings."""
    return patch("vllm_plugin.steps.scheduler.choose_num_steps", lambda **_: num_steps)


def skip_reload_at_new_blocks():
    """Return a context with the defect that replays keep the state indices of an earlier block."""
    return patch("vllm_plugin.steps.runner.has_moving_states", lambda config: False)

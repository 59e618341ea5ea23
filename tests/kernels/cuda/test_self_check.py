"""The self-check's batches reach each path of decode attention, and give no false failure."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from vllm.config import SpeculativeConfig

from tests.kernels.cuda.operands import DEVICE
from vllm_plugin.compiler.check_inputs import get_sample_specs, name_specs
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.devices.cuda.kernel_set import create_kernel_set
from vllm_plugin.devices.cuda.kernels.attention import rope_attention
from vllm_plugin.devices.cuda.kernels.attention_tilings import MAX_SPLITS, MAX_TILE
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS, MAX_TOKENS
from vllm_plugin.ops.cache_format import CacheFormat
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.fused import ROPE_ATTENTION, DecodeBatch
from vllm_plugin.ranges import TokenRange

LONG_WINDOW = 8192


def run_self_check(kernel_set, run, dtype=torch.bfloat16, tokens=(1, FEW_TOKENS), **changes):
    """Return the failure of `run` as the fused attention, on its samples with `changes`."""
    samples = get_sample_specs(ROPE_ATTENTION, dtype, torch.device(DEVICE))
    specs = tuple((name_specs(ROPE_ATTENTION, samples) | changes).values())
    table = {ROPE_ATTENTION: replace(kernel_set.kernels[ROPE_ATTENTION], run=run)}
    calls = {TokenRange(*tokens): [(ROPE_ATTENTION.name, specs)]}
    return (
        SelfCheck(replace(kernel_set, kernels=table))
        .check_calls(calls, {})
        .get(ROPE_ATTENTION.name)
    )


@pytest.fixture
def get_failure(configure, model):
    """Return a function that self-checks `run` as decode attention, and returns its failure."""
    model_directory = model("qwen3", max_position_embeddings=2 * LONG_WINDOW)
    kernel_set = create_kernel_set(
        configure(model_directory=model_directory, dtype="bfloat16", block_size=16)
    )

    return partial(run_self_check, kernel_set)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "changes",
    [{}, {"window": 100, "soft_cap": 50.0, "weight_offset": True, "scale": 1.0}],
    ids=["plain", "window"],
)
def test_the_kernel_passes(get_failure, dtype, changes):
    assert get_failure(rope_attention, dtype, **changes) is None


@pytest.mark.slow
def test_the_kernel_passes_with_the_most_requests(get_failure):
    assert get_failure(rope_attention, tokens=(MAX_TOKENS, MAX_TOKENS)) is None


def test_padding_rows_may_be_undefined(get_failure):
    padding_rows = []

    def run_attention(*args):
        ROPE_ATTENTION.reference(*args)
        output, seq_lens = args[-2], args[-1].seq_lens
        output[len(seq_lens) :] = output[: len(seq_lens)][seq_lens == 0] = torch.nan
        padding_rows.append(output.isnan().all(2).all(1).sum())

    assert get_failure(run_attention) is None
    assert max(padding_rows) >= 2


@pytest.mark.parametrize(
    ("min_seq_len", "max_seq_len", "min_requests"),
    [
        pytest.param(2, MAX_TILE, 1, id="one split"),
        pytest.param(9 * MAX_TILE, MAX_SPLITS * MAX_TILE, 2, id="several splits, in a batch"),
        pytest.param(3 * MAX_SPLITS * MAX_TILE, 2**30, 1, id="all splits, three tiles each"),
    ],
)
def test_a_small_error_at_some_context_lengths_fails(
    get_failure, min_seq_len, max_seq_len, min_requests
):
    def run_attention(*args):
        ROPE_ATTENTION.reference(*args)
        output, seq_lens = args[-2], args[-1].seq_lens
        if len(seq_lens) >= min_requests:
            output[: len(seq_lens)][(seq_lens >= min_seq_len) & (seq_lens <= max_seq_len)] *= 1.05

    assert "max_abs_error" in get_failure(run_attention)


def test_a_small_error_in_the_splits_of_a_late_request_fails(get_failure):
    def run_attention(*args):
        ROPE_ATTENTION.reference(*args)
        output, seq_lens = args[-2], args[-1].seq_lens
        output[200 : len(seq_lens)][seq_lens[200:] > 9 * MAX_TILE] *= 1.05

    assert "max_abs_error" in get_failure(run_attention, tokens=(129, MAX_TOKENS))


@pytest.mark.parametrize("window_error", [-1, 1])
@pytest.mark.parametrize("window", [1024, LONG_WINDOW])
def test_a_window_that_is_off_by_one_fails(get_failure, window, window_error):
    def run_attention(inputs, options, softmax, *rest):
        ROPE_ATTENTION.reference(
            inputs, options, softmax._replace(window=window + window_error), *rest
        )

    assert "max_abs_error" in get_failure(run_attention, window=window)


def test_reading_a_shared_block_before_its_owner_fills_it_fails(get_failure):
    def run_attention(*args):
        """Attend each request to the cache as it was before the step, plus its own new token."""
        *rest, output, (cache, slot_mapping, block_table, seq_lens, sinks, *_) = args
        before = cache.clone()
        ROPE_ATTENTION.reference(*args)
        for row in range(len(seq_lens)):
            single_slot_mapping = torch.where(
                torch.arange(len(slot_mapping), device=DEVICE) == row, slot_mapping, -1
            )
            single_output = torch.empty_like(output)
            batch = DecodeBatch(before.clone(), single_slot_mapping, block_table, seq_lens, sinks)
            ROPE_ATTENTION.reference(*rest, single_output, batch)
            output[row] = single_output[row]

    assert "max_abs_error" in get_failure(run_attention)


@pytest.fixture
def get_speculative_failure(configure):
    """Return a function like `get_failure`, for an engine that verifies 4 tokens per request."""
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    config = configure(dtype="bfloat16", block_size=16)
    config.speculative_config = SpeculativeConfig(**speculation)
    return partial(run_self_check, create_kernel_set(config), tokens=(FEW_TOKENS, FEW_TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"window": 100}, CacheFormat(FP8_DTYPE, True, True)._asdict()],
    ids=["window", "fp8"],
)
def test_the_kernels_pass_with_verification_steps(get_speculative_failure, changes):
    assert get_speculative_failure(rope_attention, **changes) is None


def test_an_error_in_verification_fails_only_a_layer_that_verifies(get_speculative_failure):
    def run_attention(*args):
        ROPE_ATTENTION.reference(*args)
        if args[-1].query_start_loc is not None:
            args[-2][1] *= 1.05

    assert "max_abs_error" in get_speculative_failure(run_attention)
    assert get_speculative_failure(run_attention, max_query_len=1) is None


@pytest.mark.parametrize("name", ["key_scale", "value_scale"])
def test_the_scale_of_another_head_fails(get_speculative_failure, name):
    def run_attention(*args):
        *rest, batch = args
        ROPE_ATTENTION.reference(*rest, batch._replace(**{name: getattr(batch, name).flip(0)}))

    changes = CacheFormat(FP8_DTYPE, True, True)._asdict()
    assert "max_abs_error" in get_speculative_failure(run_attention, **changes)

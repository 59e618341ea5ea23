"""Gated DeltaNet on the NPU: its two forms of the delta rule, and whole models."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.npu.fake_cann import instruments
from tests.npu.serving import compute_workload_error, needs_fake_cann, open_npu_engine
from tests.support import vision
from tests.support.delta_operands import (
    DeltaLayer,
    assert_same_results,
    create_delta_operands,
    delta_layers,
)
from tests.support.engines import assert_greedy_decoding, create_prompts, get_report
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.image_hybrid import save_image_hybrid
from vllm_plugin.devices.npu import delta_rule
from vllm_plugin.ops.gated_delta import GATED_DELTA_DECODE, advance_states

# The largest log-probability error, against float32. A stale state gives more than 1.
TOLERANCES = {"float16": 0.06, "bfloat16": 0.4}


def run_prefill(operands, has_context, **options):
    """Run one request over all rows of `operands`, and return them."""
    qkvz, ba, weights, states, output = operands
    output[None] = advance_states(qkvz[None], ba[None], weights, states, has_context, **options)
    return operands


@settings(max_examples=5)
@given(layer=delta_layers, num_tokens=st.integers(1, 70), has_context=st.booleans())
@example(DeltaLayer(2, 2, 16, 8, dtype=torch.float32), 131, True)
def test_a_chunked_prefill_matches_the_recurrence(layer, num_tokens, has_context):
    arguments = layer, num_tokens, [2], [] if has_context else [2]
    operands = create_delta_operands(*arguments, device="npu")
    actual = run_prefill(operands, has_context, rule=delta_rule.apply_chunked_rule)
    assert_same_results(actual, run_prefill(create_delta_operands(*arguments), has_context))


def test_a_chunk_of_one_repeated_token_stays_accurate():
    results = []
    for device, options in ("npu", {"rule": delta_rule.apply_chunked_rule}), ("cpu", {}):
        layer = DeltaLayer(1, 1, 16, 8, dtype=torch.float32)
        qkvz, ba, weights, *_ = operands = create_delta_operands(layer, 64, [1], device=device)
        qkvz[1:], ba[:], weights.a_log[:] = qkvz[0], 8, -20  # Full updates, without decay.
        results.append(run_prefill(operands, True, **options))
    assert_same_results(*results)


@needs_fake_cann
@pytest.mark.parametrize(
    ("state_dtype", "is_contiguous", "operator_calls"),
    [(torch.bfloat16, True, 1), (torch.bfloat16, False, 0), (torch.float32, True, 0)],
)
def test_decode_uses_the_operator_where_it_takes_the_state(
    state_dtype, is_contiguous, operator_calls
):
    layer, blocks = DeltaLayer(2, 2, 32, 16, state_dtype=state_dtype), [3, 0, 1, 0]
    expected = create_delta_operands(layer, len(blocks), blocks)
    actual = list(create_delta_operands(layer, len(blocks), blocks, device="npu"))
    if is_contiguous:
        actual[3] = actual[3]._replace(recurrent_state=actual[3].recurrent_state.contiguous())
    for operands in actual, expected:  # NaN would hide a write to the null block.
        operands[3].recurrent_state[0] = 1
    GATED_DELTA_DECODE.reference(*expected)
    with instruments.capture_activity() as activity:
        delta_rule.gated_delta_decode(*actual)
        torch.accelerator.synchronize()
    assert activity.launches.count("npu::npu_recurrent_gated_delta_rule") == operator_calls
    assert_same_results(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "mode"),
    [("qwen3_5_text", "float16", "both"), ("qwen3_next", "bfloat16", "full decode")],
)
def test_a_hybrid_matches_transformers(model, family, dtype, mode):
    # States of this size are contiguous in bfloat16, as the released models' are.
    shape = HYBRID_SHAPES[family] | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    with open_npu_engine(model(family, **shape), mode, dtype=dtype) as llm:
        assert compute_workload_error(llm) < TOLERANCES[dtype]
        assert_greedy_decoding(llm, create_prompts(5, 1, 9), 4, 2 * TOLERANCES[dtype])
        assert get_report(llm)["steps"]["whole"]


@pytest.mark.slow
def test_images_and_text_match_transformers(tmp_path):
    directory = save_image_hybrid(tmp_path, max_position_embeddings=1024)
    with open_npu_engine(directory, max_model_len=1024, **vision.OPTIONS) as llm:
        vision.assert_serves_images(llm, TOLERANCES["float16"])

"""Each quantisation format on vLLM's own matmul, inside the plugin's graphs.

The reference is the dequantised model in Transformers. In the interpreter the matmul is vLLM's
Triton kernel or its emulation, and on a GPU whichever vLLM chooses.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import pytest
from vllm.model_executor.kernels import linear

from tests.cuda.engine import test_gated_delta, test_latent_attention, test_models
from tests.cuda.engine.cuda_layers import use_cuda_layers
from tests.cuda.engine.test_models import (  # noqa: F401 (`cuda_worker` is a fixture)
    SCALE,
    cuda_worker,
    get_matches,
)
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.deepseek_shapes import MLA_SHAPES
from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    compute_logprob_errors,
    create_prompts,
    generate_tokens,
    get_disabled_ops,
    get_report,
)
from tests.support.features import EMPTY
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.quantized_checkpoints import (
    Awq,
    BlockFp8,
    CompressedTensors,
    Gptq,
    save_quantized,
)

# The interpreter's time is proportional to these. A GPU's prompt is not a small batch.
LAYERS, MAX_TOKENS, MAX_REQUESTS = (1, 4, 2) if INTERPRETED else (2, 40, 4)
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 128 * SCALE, "intermediate_size": 128 * SCALE}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": SCALE, "head_dim": 128}
# Rules that do not depend on the format, in the range of the largest batches.
COMMON_MATCHES = {"qk_norm_rope_kv_write": LAYERS, "add_rms_norm": 2 * LAYERS, "silu_mul": LAYERS}
SLOW_MARKS = [pytest.mark.slow] if INTERPRETED else []
start_engine = partial(
    test_models.start_engine,
    compilation={"cudagraph_capture_sizes": [MAX_REQUESTS]},
    max_num_batched_tokens=MAX_TOKENS,
    max_num_seqs=MAX_REQUESTS,
)


class Case(NamedTuple):
    """A format, its kernel in the interpreter, and the bounds of a logprob's mean error.

    Attributes:
        min_error: A smaller one means that the inputs were not quantised.
        matches: The rules that fuse the quantisation of the inputs, if the matmul leaves it to one.
    """

    checkpoint_format: object
    kernel: type
    max_error: float = 0.005
    min_error: float = 0.0
    matches: Mapping[str, int] = EMPTY
    dtype: str = "float16"


INT8_MATCHES = {"quantized_norm": 2 * LAYERS, "quantized_act_mul": LAYERS}
GROUP_MATCHES = {"add_rms_norm_group_fp8": 2 * LAYERS - 1, "rms_norm_group_fp8": 1}
GROUP_MATCHES |= {"quantized_act_mul": LAYERS}
NVFP4_MATCHES = {"quantized_norm": 2 * LAYERS, "silu_mul_nvfp4": LAYERS}
STATIC_INPUTS = {"strategy": "tensor", "dynamic": False}
TRITON_W4A16, TRITON_INT8 = linear.TritonW4A16LinearKernel, linear.TritonInt8LinearKernel
CASES = {
    "int8": Case(CompressedTensors("W8A8"), TRITON_INT8, 0.05, 0.005, INT8_MATCHES),
    "static int8": Case(
        CompressedTensors("W8A8", inputs=STATIC_INPUTS), TRITON_INT8, 0.2, 0.005, INT8_MATCHES
    ),
    "asymmetric int8": Case(
        CompressedTensors("W8A8", inputs={"symmetric": False}), TRITON_INT8, 0.05, 0.005
    ),
    "awq": Case(Awq(), TRITON_W4A16),
    "gptq": Case(Gptq(), TRITON_W4A16),
    "w4a16": Case(CompressedTensors("W4A16_ASYM"), TRITON_W4A16),
    "w8a16": Case(CompressedTensors("W8A16"), TRITON_W4A16),
    "block fp8": Case(BlockFp8(), linear.TritonFp8BlockLinearKernel, 0.15, 0.01, GROUP_MATCHES),
    "nvfp4": Case(
        CompressedTensors("NVFP4"), linear.CutlassNvFp4LinearKernel, 0.45, 0.05, NVFP4_MATCHES
    ),
    "mxfp4": Case(
        CompressedTensors("MXFP4A16"), linear.EmulationMxfp4LinearKernel, 0.04, dtype="bfloat16"
    ),
}


def has_quantize_op(llm):
    """Return whether the matmul that vLLM has chosen leaves its input's quantisation to an op."""
    launches = get_report(llm)["ranges"][-1]["layer"]["before"]
    return INTERPRETED or any(launch["op"].endswith("_quant") for launch in launches)


def assert_serves_checkpoint(llm, reference, case):
    """Check the logprobs of a prefill and a padded decode, then full steps, against `reference`."""
    error = compute_logprob_errors(llm, create_prompts(MAX_TOKENS), 2, reference).mean().item()
    print(f"The mean error of a logprob is {error:.4f}.")
    assert case.min_error * has_quantize_op(llm) <= error < case.max_error
    prompts = create_prompts(3, 1)
    completions = generate_tokens(llm, prompts, 3, GREEDY, GREEDY)
    for prompt, tokens in zip(prompts, completions, strict=True):
        assert_greedy_tokens(reference, prompt, tokens, 8 * case.max_error)
    report = get_report(llm)
    assert report["pipeline"] == "splice" and report["steps"]["whole"]
    assert report["built_after_ready"] == {}


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW_MARKS) for name in CASES])
def test_a_format_matches_its_dequantised_model(model, tmp_path, log, name):
    case = CASES[name]
    directory, reference = save_quantized(model("qwen3", **SHAPE), tmp_path, case.checkpoint_format)
    with use_cuda_layers(case.kernel), start_engine(directory, dtype=case.dtype) as llm:
        matches = get_matches(llm)
        assert matches[0]["rope_attention"] == LAYERS
        expected = COMMON_MATCHES | (case.matches if has_quantize_op(llm) else {})
        assert matches[-1].items() >= expected.items()
        assert_serves_checkpoint(llm, reference, case)
    assert get_disabled_ops(log) == []


@pytest.mark.slow
def test_a_quantised_hybrid_matches_its_dequantised_model(model, tmp_path):
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 32}
    heads = heads if INTERPRETED else test_gated_delta.HEADS
    shape = SHAPE | HYBRID_SHAPES["qwen3_5_text"] | test_gated_delta.LAYERS | heads
    shape |= {"num_hidden_layers": 2}
    case = CASES["block fp8"]
    directory, reference = save_quantized(
        model("qwen3_5_text", **shape), tmp_path, case.checkpoint_format
    )
    with use_cuda_layers(case.kernel), start_engine(directory, max_model_len=64) as llm:
        matches = get_matches(llm)[-1]
        assert matches["qk_norm_rope_kv_write"] == 1
        if has_quantize_op(llm):
            assert (matches["add_rms_norm_group_fp8"], matches["quantized_sigmoid_mul"]) == (3, 1)
        assert_serves_checkpoint(llm, reference, case._replace(max_error=0.25))


@pytest.mark.slow
def test_quantised_mla_matches_its_dequantised_model(model, tmp_path):
    shape = MLA_SHAPES["deepseek_v3"] | test_latent_attention.SHAPE
    shape |= {"num_hidden_layers": LAYERS, "first_k_dense_replace": LAYERS}
    shape |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
    if INTERPRETED:
        shape |= {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 128}
    case = CASES["block fp8"]
    directory, reference = save_quantized(
        model("deepseek_v3", **shape), tmp_path, case.checkpoint_format
    )
    with use_cuda_layers(case.kernel), test_latent_attention.start_engine(directory) as llm:
        matches = get_matches(llm)[-1]
        assert matches["latent_rope_kv_write"] == LAYERS
        if has_quantize_op(llm):  # The query's latent has a norm too.
            assert matches["rms_norm_group_fp8"] == 1 + LAYERS
        assert_serves_checkpoint(llm, reference, case._replace(max_error=0.25))


@pytest.mark.skipif(INTERPRETED, reason="vLLM's quantised experts need its CUDA ops")
@pytest.mark.parametrize("name", ["int8", "gptq", "w4a16"])
def test_quantised_experts_match_their_dequantised_model(model, tmp_path, name):
    # With every expert selected, quantisation errors cannot change the routing.
    shape = SHAPE | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    case = CASES[name]
    directory, reference = save_quantized(
        model("qwen3_moe", **shape), tmp_path, case.checkpoint_format
    )
    with start_engine(directory) as llm:
        assert get_matches(llm)[0]["rope_attention"] == LAYERS
        assert "vLLM's MoE kernels are kept" in get_report(llm)["ranges"][0]["declined"]["moe"]
        assert_serves_checkpoint(llm, reference, case)

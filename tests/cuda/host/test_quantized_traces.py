"""Each of vLLM's quantised matmuls survives the plugin's pipeline, on each GPU that selects it.

`trace_quantized` runs the models on fake tensors. A second process starts from the first's cache.
"""

import json
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

from tests.support.deepseek_shapes import MLA_SHAPES
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.quantized_checkpoints import (
    Awq,
    BlockFp8,
    CompressedTensors,
    Gptq,
    save_quantized,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/cuda/engine runs the kernels"),
]
LAYERS = 2
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 256, "intermediate_size": 384}
HYBRID = {"linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 32}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}
MLA = {"q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 128}
# Each family's shape, and its matches in any format. Llama runs on the Transformers backend.
FAMILIES = {
    "qwen3": ({}, {"qk_norm_rope_kv_write": LAYERS}),
    "llama": ({}, {"rope_kv_write": LAYERS}),
    "qwen3_moe": (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
        {"qk_norm_rope_kv_write": LAYERS},
    ),
    "qwen3_5_text": (HYBRID_SHAPES["qwen3_5_text"] | HYBRID, {"qk_norm_rope_kv_write": 1}),
    "deepseek_v3": (MLA_SHAPES["deepseek_v3"] | MLA, {"latent_rope_kv_write": LAYERS}),
}
FORMATS = {
    "awq": Awq(),
    "gptq": Gptq(),
    "block fp8": BlockFp8(),
    "groups of 32": CompressedTensors("W4A16", {"group_size": 32}),
    "asymmetric int8": CompressedTensors("W8A8", inputs={"symmetric": False}),
}
FLASHINFER_BLOCK = "FlashInferFp8DeepGemmDynamicBlock"
NO_JIT = FLASHINFER_BLOCK, "DeepGemmFp8Block"  # What a machine without nvcc lacks.
GROUPS = {"add_rms_norm_group_fp8": 2 * LAYERS - 1, "rms_norm_group_fp8": 1}
GROUPS |= {"quantized_act_mul": LAYERS}
BLOCK_MATMULS = {"block_fp8_linear": LAYERS, "block_fp8_gated_linear": LAYERS}
BLOCK_MATMULS |= {"block_fp8_linear_add": 2 * LAYERS}
ROWS = {"quantized_norm": 2 * LAYERS, "quantized_act_mul": LAYERS}
NVFP4 = {"quantized_norm": 2 * LAYERS, "silu_mul_nvfp4": LAYERS}
FP8 = {"add_rms_norm_fp8": 2 * LAYERS - 1, "quantized_norm": 1, "act_mul_fp8": LAYERS}
UNFUSED = {"add_rms_norm": 2 * LAYERS, "silu_mul": LAYERS}


class Case(NamedTuple):
    """A checkpoint, and the kernel that vLLM chooses for it.

    Attributes:
        checkpoint_format: A key of `FORMATS`, or a preset of compressed-tensors.
        kernel, disabled_kernels: Class names, without "LinearKernel".
        matches: The rules that the format adds, in the range of the largest batches.
        one_token_matches: Rules that match in the first range.
    """

    checkpoint_format: str
    kernel: str
    matches: dict[str, int] = UNFUSED
    family: str = "qwen3"
    disabled_kernels: tuple[str, ...] = ()
    one_token_matches: dict[str, int] | None = None


CASES = {
    80: [
        Case("awq", "Marlin"),
        Case("gptq", "Marlin", family="llama"),
        Case("gptq", "Marlin", {}, "qwen3_moe"),
        Case("W8A16", "Marlin"),
        Case("FP8", "HummingFp8"),
        Case("block fp8", "MarlinFp8"),
        Case("block fp8", "MarlinFp8", {}, "qwen3_moe"),
        Case("NVFP4", "MarlinNvFp4"),
        Case("NVFP4", "MarlinNvFp4", {}, "qwen3_moe"),
        Case("MXFP4A16", "MarlinMxFp4", {}, "qwen3_moe"),
        Case("MXFP4", "MarlinMxFp4"),
        Case("W8A8", "CutlassInt8", ROWS, "llama"),
        Case("asymmetric int8", "CutlassInt8"),
    ],
    89: [
        Case("block fp8", "TritonFp8Block", GROUPS, disabled_kernels=("MarlinFp8", "HummingFp8")),
        Case("W4A16", "TritonW4A16", disabled_kernels=("Marlin", "Humming")),
        Case("W8A8", "TritonInt8", ROWS, disabled_kernels=("CutlassInt8",)),
    ],
    90: [
        Case("groups of 32", "Humming"),
        Case("NVFP4", "HummingNvFp4"),
        Case("MXFP4", "HummingMxFp4"),
        Case("awq", "Machete"),
        Case("W4A16", "Machete", {}, "qwen3_moe"),
        Case("W8A8", "CutlassInt8", {"quantized_norm": LAYERS}, "qwen3_moe"),
        Case("block fp8", FLASHINFER_BLOCK),
        Case("block fp8", "DeepGemmFp8Block", GROUPS, disabled_kernels=(FLASHINFER_BLOCK,)),
        # With vLLM's own kernel class, Llama's MLP would quantise its activation itself.
        Case("block fp8", "CutlassFp8Block", GROUPS, "llama", NO_JIT, BLOCK_MATMULS),
        # MLA multiplies by a weight while it loads, which only vLLM's own ops can fake.
        Case("block fp8", "CutlassFp8Block", {"rms_norm_group_fp8": 3}, "deepseek_v3", NO_JIT),
        Case("W8A8", "CutlassInt8", ROWS | {"quantized_sigmoid_mul": 1}, "qwen3_5_text"),
    ],
    100: [
        Case("FP8", "FlashInferFp8", FP8),
        Case("NVFP4", "FlashInferCuteDslNvFp4", NVFP4),
        Case(
            "NVFP4",
            "FlashInferCuteDslNvFp4",
            {"quantized_norm": 4, "quantized_sigmoid_mul": 1},
            "qwen3_5_text",
        ),
        Case("NVFP4A16", "FlashInferCuteDslNvFp4W4A16"),
        Case("MXFP4", "FlashInferMxFp4"),
        Case("block fp8", "DeepGemmFp8Block"),
        Case(
            "block fp8",
            "FlashInferTrtllmFp8Block",
            GROUPS,
            "llama",
            ("DeepGemmFp8Block",),
            BLOCK_MATMULS,
        ),
    ],
    120: [
        Case("NVFP4", "FlashInferCutlassNvFp4", NVFP4),
        Case(
            "NVFP4",
            "CutlassNvFp4",
            NVFP4,
            "qwen3",
            ("FlashInferCutlassNvFp4", "FlashInferB12xNvFp4"),
        ),
        Case("FP8_DYNAMIC", "CutlassFp8", FP8),
    ],
}


@pytest.fixture(scope="module")
def starts(request, model, tmp_path_factory):
    """Return the cold and the warm start of each case of one capability, by the case's index."""
    scratch_directory, arguments = tmp_path_factory.mktemp(f"sm_{request.param}"), []
    for index, case in enumerate(CASES[request.param]):
        name, shape = case.checkpoint_format, SHAPE | FAMILIES[case.family][0]
        directory, _ = save_quantized(
            model(case.family, **shape),
            scratch_directory / str(index),
            FORMATS.get(name) or CompressedTensors(name),
        )
        arguments.append([directory, [f"{x}LinearKernel" for x in case.disabled_kernels]])
    command = [sys.executable, "-m", "tests.cuda.host.trace_quantized", str(request.param)]
    command += [scratch_directory, json.dumps(arguments)]
    outputs = [subprocess.check_output(command).splitlines()[-1] for _ in range(2)]
    return list(zip(*map(json.loads, outputs), strict=True))


def list_matmuls(calls):
    """Return the calls of vLLM's ops that read a projection's weight, or run an MoE layer."""
    return [
        [name, arguments]
        for name, arguments in calls
        if name == "splice::fp8_matmul" or not name.startswith("splice::")
        if "moe_forward" in name or re.search(r"proj\w*\.q?weight", arguments)
    ]


@pytest.mark.parametrize(
    ("starts", "index", "case"),
    [
        pytest.param(capability, index, case, id=f"sm_{capability}-{case.family}-{case.kernel}")
        for capability, cases in CASES.items()
        for index, case in enumerate(cases)
    ],
    indirect=["starts"],
    scope="module",
)
def test_the_matmul_gets_the_same_arguments_after_a_cold_and_a_warm_start(starts, index, case):
    cold, warm = starts[index]
    for start in cold, warm:
        if "error" in start:
            pytest.fail(start["error"][-3000:], pytrace=False)
    assert f"{case.kernel}LinearKernel" in cold["kernels"]
    matches = cold["report"]["ranges"][-1]["matches"]
    assert matches.items() >= (FAMILIES[case.family][1] | case.matches).items()
    first = cold["report"]["ranges"][0]
    assert first["matches"].items() >= (case.one_token_matches or {}).items(), first["declined"]
    # The first batch is too large for the plugin's own matmuls.
    expected = list_matmuls(cold["calls"]["dynamo"][0])
    assert list_matmuls(cold["calls"]["compiled"][0]) == expected
    assert len(expected) >= 3 * LAYERS
    if case.kernel == "HummingMxFp4" and warm["report"]["traces"]:
        pytest.xfail("the trace cache cannot compare Humming's DeviceInfo across processes")
    assert (warm["report"]["traces"], warm["report"]["compiles"]) == (0, 0), warm["report"]["cache"]
    assert warm["calls"] == {"compiled": cold["calls"]["compiled"]}

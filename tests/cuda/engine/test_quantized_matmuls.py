"""Models with 4-bit or block FP8 weights on the plugin's matmul, against their dequantised form."""

import pytest
import torch

from tests.cuda.engine.cuda_layers import use_cuda_layers
from tests.cuda.engine.test_models import (  # noqa: F401
    BATCHES,
    LAYERS,
    SCALE,
    count_launches,
    cuda_worker,
    get_matches,
    start_engine,
)
from tests.support.engines import (
    compute_logprob_errors,
    create_prompts,
    get_disabled_ops,
    get_report,
)
from tests.support.quantized_checkpoints import (
    Awq,
    BlockFp8,
    CompressedTensors,
    Gptq,
    save_quantized,
)
from tests.support.quantized_layers import BLOCK_FP8_KERNELS, INT4_KERNELS
from vllm_plugin.devices.cuda.kernels import quantized_tilings
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.ops.block_fp8 import CUTLASS_OP

SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 128 * SCALE, "intermediate_size": 256 * SCALE}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": SCALE, "head_dim": 128}


@pytest.fixture(autouse=True)
def wide_tiles(interpreted, monkeypatch):
    """Use few programs in the interpreter, whose time is proportional to their number."""
    if interpreted:
        tiling = quantized_tilings.QuantizedTiling(
            256, num_slices=4, num_warps=4, num_stages=3, prefetch_kib=0
        )
        monkeypatch.setattr(quantized_tilings, "get_default_tiling", lambda *_: tiling)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "checkpoint_format", "layout"),
    [
        ("qwen3", CompressedTensors("W4A16"), "machete"),
        ("qwen2", Awq(64), "machete"),  # Biases.
        ("qwen2", Gptq(), "marlin"),
        ("llama", BlockFp8(), "machete"),
    ],
    ids=["w4a16", "awq", "gptq", "block_fp8"],
)
def test_small_batches_run_on_the_plugins_matmul(
    model, tmp_path, log, interpreted, family, checkpoint_format, layout
):
    is_fp8 = isinstance(checkpoint_format, BlockFp8)
    if is_fp8 and query_device().capability < 89:
        pytest.skip("the GPU has no FP8")
    directory, reference = save_quantized(model(family, **SHAPE), tmp_path, checkpoint_format)
    with (
        use_cuda_layers(INT4_KERNELS[layout], BLOCK_FP8_KERNELS[CUTLASS_OP]),
        start_engine(directory) as llm,
    ):
        one, few, large = get_matches(llm)
        declined = get_report(llm)["ranges"][0]["declined"]
        errors = [
            compute_logprob_errors(llm, create_prompts(*lengths), 2, reference=reference)
            for lengths in BATCHES
        ]
        assert not get_disabled_ops(log) and get_report(llm)["built_after_ready"] == {}
        if interpreted:
            single, batched = (count_launches(llm, interpreted, [1] * n, 2) for n in (1, 3))
            assert single["quantized"] == batched["quantized"] == 4 * LAYERS
            # Besides the layers: the final norm, the LM head and perhaps RoPE's angles.
            other_count = 2 + single["cos_sin"]
            assert single.total() == 5 * LAYERS + other_count
            assert batched.total() == (9 if is_fp8 else 7) * LAYERS + other_count
    prefix = "block_fp8" if is_fp8 else "int4"
    expected = {"linear": LAYERS, "gated_linear": LAYERS, "linear_add": 2 * LAYERS}
    expected = {f"{prefix}_{rule}": count for rule, count in expected.items()}
    assert one.items() >= expected.items(), f"{one=}, {declined=}"
    assert one == few
    assert not any(rule.startswith(prefix) for rule in large)
    if is_fp8:  # The error of FP8 inputs. A lower one means that they were not quantised.
        assert all(0.01 < each.mean() < 0.15 for each in errors)
    else:
        assert torch.cat(errors).max() < 0.02

"""The NPU's experts on each rank of expert parallelism, in each format, and their self-check."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_plugin.devices.npu import moe
from vllm_plugin.devices.npu.kernel_set import create_kernel_set
from vllm_plugin.devices.npu.modelslim.experts import ModelSlimMoEMethod
from vllm_plugin.devices.npu.moe_check import check_moe_layer, check_quantized_experts
from vllm_plugin.ops.grouped_int8 import create_grouped_weights

create_kernel_set().install("PrivateUse1")
NUM_EXPERTS, HIDDEN_SIZE, INTERMEDIATE_SIZE, TOP_K = 6, 64, 32, 3
SHAPES = {"w13": (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE), "w2": (HIDDEN_SIZE, INTERMEDIATE_SIZE)}
parametrize_formats = pytest.mark.parametrize("bits", [16, 8, 4])


def create_layer(bits, rank=0, rank_count=1, dtype=torch.float16, magnitude=0.2):
    """Return one rank's loaded layer, and all experts' float32 weights by the keys of `SHAPES`."""
    generator, count = torch.Generator().manual_seed(0), NUM_EXPERTS // rank_count
    method_class = moe.NpuMoEMethod if bits == 16 else ModelSlimMoEMethod
    layer = SimpleNamespace(
        quant_method=object.__new__(method_class),
        moe_config=SimpleNamespace(has_bias=False, ep_size=rank_count, ep_rank=rank),
        global_num_experts=NUM_EXPERTS,
        local_num_experts=count,
        activation=MoEActivation.SILU,
        params_dtype=dtype,
        top_k=TOP_K,
    )
    weights, local, limit = {}, slice(rank * count, (rank + 1) * count), 8 if bits == 4 else 128
    for matrix, shape in SHAPES.items():
        values = torch.randint(-limit, limit, (NUM_EXPERTS, *shape), generator=generator).char()
        scale = (torch.rand(NUM_EXPERTS, shape[0], generator=generator) + 0.5) * magnitude / limit
        weights[matrix] = values * scale[..., None]
        if bits == 16:
            setattr(layer, f"{matrix}_weight", weights[matrix][local].to("npu", dtype))
            continue
        stored = values[:, 1::2] << 4 | values[:, ::2] & 15 if bits == 4 else values
        stored = stored[local].mT.contiguous().npu()
        operands = create_grouped_weights(stored, scale[local].npu(), dtype)
        vars(layer).update({f"{matrix}_{name}": x for name, x in operands._asdict().items()})
    return layer, weights


@parametrize_formats
@settings(max_examples=6)
@given(
    st.sampled_from([1, 2, NUM_EXPERTS]),
    st.integers(2, 40),
    st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_the_ranks_partial_sums_add_up_and_a_nan_stays_in_its_row(bits, rank_count, tokens, dtype):
    torch.manual_seed(tokens)
    x = torch.randn(tokens, HIDDEN_SIZE).to(dtype)
    x[0] = torch.nan
    topk_weights, topk_ids = torch.rand(tokens, NUM_EXPERTS).topk(TOP_K)
    actual = 0
    for rank in range(rank_count):
        layer, weights = create_layer(bits, rank, rank_count, dtype)
        inputs = x.npu(), topk_weights.npu(), topk_ids.npu()
        actual += layer.quant_method.apply_experts(layer, *inputs).cpu().float()
    gate, up = torch.einsum("th,tkoh->tko", x.float(), weights["w13"][topk_ids]).chunk(2, -1)
    hidden = silu(gate) * up * topk_weights[..., None]
    expected = torch.einsum("tki,tkhi->th", hidden, weights["w2"][topk_ids])
    assert (actual - expected)[1:].abs().max() < 0.04 * expected[1:].abs().max()


@parametrize_formats
@pytest.mark.parametrize(("rank", "rank_count"), [(0, 1), (4, NUM_EXPERTS)])
def test_the_check_passes_with_dummy_weights(bits, rank, rank_count):
    magnitude = 1e-3 if bits == 16 else 1e-2
    check_moe_layer(create_layer(bits, rank, rank_count, magnitude=magnitude)[0])


@parametrize_formats
@pytest.mark.parametrize("first_wrong_token", [0, 512])
def test_the_check_detects_a_small_error_with_dummy_weights(monkeypatch, bits, first_wrong_token):
    def combine(*args, original=moe._combine):
        result = original(*args)
        result[first_wrong_token:] *= 1.1
        return result

    monkeypatch.setattr(moe, "_combine", combine)
    layer, _ = create_layer(bits, magnitude=1e-3 if bits == 16 else 1e-2)
    with pytest.raises(RuntimeError, match=r"mixture-of-experts .*float16"):
        check_moe_layer(layer)


def test_the_check_detects_that_rows_of_other_ranks_are_read(monkeypatch):
    def combine(rows, row_indices, weights, placement):
        return moe.torch_npu.npu_moe_token_unpermute(rows, row_indices.abs(), weights.to(rows))

    check_quantized_experts(torch.bfloat16, torch.device("npu"))
    monkeypatch.setattr(moe, "_combine", combine)
    with pytest.raises(RuntimeError, match="mixture-of-experts"):
        check_moe_layer(create_layer(8, 1, 2)[0])
    with pytest.raises(RuntimeError, match="mixture-of-experts"):
        check_quantized_experts(torch.bfloat16, torch.device("npu"))

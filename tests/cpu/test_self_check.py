"""The self-check on the CPU's kernels: no false failure, and no code path left unchecked."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import REPOSITORY_ROOT
from vllm_plugin.compiler.check_inputs import create_input_for, get_sample_specs
from vllm_plugin.compiler.self_check import SelfCheck, assert_matches_reference, check_every_kernel
from vllm_plugin.devices.cpu import check_sizes, kernels, native
from vllm_plugin.devices.cpu.kernel_set import create_kernel_set
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ranges import TokenRange

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ALL_TOKENS = TokenRange(1, 8192)


def create_spec(*shape, dtype=torch.bfloat16):
    """Return the spec of a contiguous CPU tensor."""
    return TensorSpec.from_shape(shape, dtype, CPU)


def get_failure(op, run, specs=None, compile_range=ALL_TOKENS):
    """Return how the CPU's kernel for `op` fails the self-check if it is replaced by `run`."""
    kernel_set = create_kernel_set(torch.bfloat16)
    replaced = replace(kernel_set, kernels={op: replace(kernel_set.kernels[op], run=run)})
    call = op.name, specs or get_sample_specs(op, torch.bfloat16, CPU)
    return SelfCheck(replaced).check_calls({compile_range: [call]}, {}).get(op.name)


def create_attention_specs(
    dtype=torch.bfloat16, num_kv_heads=2, group_size=2, head_size=64, **softmax
):
    """Return the arguments of `paged_attention` that the self-check does not generate."""
    query = create_spec(NUM_TOKENS, num_kv_heads * group_size, head_size, dtype=dtype)
    cache = create_spec(1, num_kv_heads, 1, 2 * head_size, dtype=dtype)
    softmax = {"scale": head_size**-0.5, "window": 0, "soft_cap": 0.0} | softmax
    return query, cache, *softmax.values(), query


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("isa", native.get_supported_isas())
def test_every_kernel_passes(isa, dtype):
    previous_isa = native.get_active_isa()
    native.set_active_isa(isa)
    try:
        results = check_every_kernel(create_kernel_set(dtype), dtype, CPU)
    finally:
        native.set_active_isa(previous_isa)
    assert results.keys() >= {"paged_attention", "kv_write", "experts"}
    assert set(results.values()) == {None}


@settings(max_examples=20)
@given(
    dtype=st.sampled_from(DTYPES),
    num_kv_heads=st.integers(1, 3),
    group_size=st.integers(1, 7),
    head_size=st.sampled_from([8, 40, 64, 128]),
    scale=st.sampled_from([1 / 128, 0.125, 1.0]),
    window=st.sampled_from([0, 1, 6, 128, check_sizes.MAX_WINDOW]),
    soft_cap=st.sampled_from([0.0, 50.0]),
)
def test_attention_passes_at_any_shape(**options):
    specs = create_attention_specs(**options)
    assert get_failure(fused.PAGED_ATTENTION, kernels.paged_attention, specs) is None


def test_the_check_sizes_are_the_constants_in_csrc():
    source = "".join(path.read_text() for path in REPOSITORY_ROOT.glob("csrc/**/*.*"))
    source = source.replace("sizeof(T) == 2 ? ", "")

    def evaluate_constant(name):
        factors = re.search(rf"\b{name} = (\w+(?: \* \w+)?)", source)[1].split(" * ")
        values = [
            int(factor) if factor.isdigit() else evaluate_constant(factor) for factor in factors
        ]
        return torch.tensor(values).prod()

    names = (
        "MaxDotTokens BlockTokens PackTokens DotBlockRows PanelBlockRows PrefillRows PrefillKeys"
    )
    for name in (*names.split(), "MinKeysPerSplit"):
        assert getattr(
            check_sizes, re.sub(r"\B([A-Z])", r"_\1", name).upper()
        ) == evaluate_constant("k" + name)


@pytest.mark.parametrize("tile_size", [28, 128, 512])
def test_a_matmul_that_is_wrong_only_above_a_tile_of_tokens_fails(tile_size):
    def run_defective_kernel(x, weight, bias):
        result = kernels.linear(x, weight, bias)
        result[tile_size:] = 0
        return result

    assert "max_abs_error" in get_failure(fused.LINEAR, run_defective_kernel)
    # A range that cannot reach the defect keeps the kernel.
    assert (
        get_failure(fused.LINEAR, run_defective_kernel, compile_range=TokenRange(1, tile_size))
        is None
    )


def test_a_large_matmul_is_checked_past_a_block_of_outputs_and_no_further():
    weight_rows = []

    def run_defective_kernel(x, norm_weight, eps, weight, *rest):
        weight_rows.append(len(weight))
        result = kernels.gated_linear(x, norm_weight, eps, weight, *rest)
        result[:, 768:] = 0
        return result

    weight, bias = create_spec(2**20, 64), create_spec(2**20)
    specs = create_spec(NUM_TOKENS, 64), None, 0.0, weight, bias, "silu"
    assert "max_abs_error" in get_failure(fused.GATED_LINEAR, run_defective_kernel, specs)
    assert max(weight_rows) < 2000 * torch.get_num_threads()


def test_moe_that_is_wrong_only_above_a_block_of_tokens_fails():
    def run_defective_kernel(x, topk_weights, topk_ids, *rest):
        expert_token_counts = (topk_ids == topk_ids.flatten().mode().values).any(1).cumsum(0)
        return (
            kernels.experts(x, topk_weights, topk_ids, *rest)
            * (expert_token_counts <= 512)[:, None]
        )

    assert "max_abs_error" in get_failure(fused.EXPERTS, run_defective_kernel)


def test_a_kv_write_that_stores_padding_fails():
    def run_defective_kernel(key, value, cache, slot_mapping):
        kernels.kv_write(key, value, cache, slot_mapping.abs())

    assert "max_abs_error" in get_failure(fused.KV_WRITE, run_defective_kernel)


@pytest.mark.parametrize(
    "is_affected",
    [
        pytest.param(lambda query_len, seq_len: query_len == 1 and seq_len >= 512, id="split"),
        pytest.param(lambda query_len, seq_len: query_len == 2, id="short chunk"),
        pytest.param(lambda query_len, seq_len: query_len == seq_len > 32, id="full prefill"),
        pytest.param(lambda query_len, seq_len: 128 < query_len < seq_len, id="long chunk"),
    ],
)
def test_attention_that_is_slightly_wrong_for_one_kind_of_request_fails(is_affected):
    def run_defective_kernel(query, cache, block_table, query_start_loc, seq_lens, *rest):
        kernels.paged_attention(query, cache, block_table, query_start_loc, seq_lens, *rest)
        for start, end, seq_len in zip(
            query_start_loc, query_start_loc[1:], seq_lens, strict=False
        ):
            # Only in the mixed batch, beside a request whose result is far larger.
            if len(seq_lens) > 1 and is_affected(end - start, seq_len):
                rest[3][end - 1] *= 1.05

    assert re.search(
        r"max_abs_error.*row \d+", get_failure(fused.PAGED_ATTENTION, run_defective_kernel)
    )


@pytest.mark.parametrize("window_error", [-1, 1])
def test_a_long_window_that_is_off_by_one_fails(window_error):
    def run_defective_kernel(*args):
        kernels.paged_attention(*args[:6], args[6] + window_error, *args[7:])

    specs = create_attention_specs(window=check_sizes.MAX_WINDOW)
    assert "max_abs_error" in get_failure(fused.PAGED_ATTENTION, run_defective_kernel, specs)


def test_the_tolerance_is_never_below_the_subnormal_ulp():
    ulp = 2.0**-24
    expected = torch.tensor([15 * ulp, -3 * ulp], dtype=torch.float16)
    assert_matches_reference(expected + ulp, expected)
    with pytest.raises(ValueError, match="max_abs_error"):
        assert_matches_reference(expected + 3 * ulp, expected)


@pytest.mark.parametrize("magnitude", [1e-5, 1e-3, 1.0])
def test_an_input_is_scaled_so_that_its_product_with_any_weight_is_normal(magnitude):
    torch.manual_seed(1)
    weight = (torch.randn(1000, 256) * magnitude).half()
    weight[:100] /= 1000  # As the rows of special tokens may be.
    assert 0.8 < kernels.linear(create_input_for(weight, 9), weight, None).std() < 1.2

"""With the NPU's kernels, each rule fuses and preserves the result, or declines beyond a limit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.support.graphs import LARGE, assert_tensors_close, fuse_function
from vllm_plugin.devices.npu.attention import NpuMetadata, SeqLengths
from vllm_plugin.devices.npu.kernel_set import create_kernel_set
from vllm_plugin.ops import int8
from vllm_plugin.ops.fused import QUANTIZE, ROPE_KV_WRITE
from vllm_plugin.ops.rotary import NO_CACHE, RotaryInputs, RotaryOptions

KERNELS = create_kernel_set()
KERNELS.install("PrivateUse1")
DTYPES = [torch.bfloat16, torch.float16]
NUM_TOKENS = 5
ir, splice = torch.ops.vllm_ir, torch.ops.splice


def create_random(*shape, dtype):
    """Return a tensor of normally distributed values on the NPU."""
    return torch.randn(shape).to("npu", dtype)


def fuse_on_npu(function, args, dynamic, **options):
    """Trace `function`, and apply the fusion rules with the NPU's kernels."""
    return fuse_function(function, args, dynamic, compile_range=LARGE, kernels=KERNELS, **options)


def apply_fused_norm(x, residual, weight):
    """Return the RMSNorm of `x + residual`, and that sum, from vLLM's fused op."""
    return ir.fused_add_rms_norm.maybe_inplace(x, residual, weight, 1e-2, None)


def apply_unfused_norm(x, residual, weight):
    """Return the RMSNorm of `x + residual`, and that sum, from separate ops."""
    residual_sum = x[None] + residual[None]
    return ir.rms_norm.default(residual_sum, weight, 1e-2, None).reshape(x.shape), residual_sum


def apply_activation(x, residual, weight):
    """Return the SwiGLU of `x`, and a second result as the norms do."""
    half = x.shape[-1] // 2
    return silu(x[..., :half]) * x[..., half:], residual * 2


def fuse_quantization(source, static, width, dtype, scale_dtype=None, has_other_user=False):
    """Return the fused `source` and quantisation, and their float32 result on the CPU."""
    torch.manual_seed(0)
    columns = width // 2 if source is apply_activation else width
    scale = torch.full((columns,), 1 / 32, dtype=scale_dtype or int8.get_static_scale_dtype(dtype))
    args = [create_random(NUM_TOKENS, width, dtype=dtype) for _ in range(2)]
    args += [create_random(width, dtype=dtype), scale.npu(), torch.full((1,), 32.0).npu()]

    def quantize_output(x, residual, weight, scale, inverse_scale, ops=splice):
        values, residual_sum = source(x, residual, weight)
        results = (
            [ops.quantize(values, scale, inverse_scale)] if static else ops.dynamic_quantize(values)
        )
        return *results, residual_sum, *([values * 2] if has_other_user else [])

    expected = quantize_output(*(x.cpu().float() for x in args), ops=int8)
    return fuse_on_npu(quantize_output, args, {0: 0, 1: 0}), expected


def assert_quantized_close(fused, expected):
    """Run `fused`. Assert that its int8 result is within 1 of `expected`, and the rest close."""
    values, *rest = (x.cpu() for x in fused.run())
    assert values.dtype == torch.int8 and expected[0].abs().max() > 30
    assert (values.int() - expected[0]).abs().max() <= 1
    for actual, expected_output in zip(rest, expected[1:], strict=True):
        torch.testing.assert_close(actual.float(), expected_output, rtol=2e-2, atol=1e-4)


@settings(max_examples=40)
@given(
    st.sampled_from([apply_fused_norm, apply_unfused_norm, apply_activation]),
    st.booleans(),
    st.integers(16, 200).map(lambda n: 2 * n),
    st.sampled_from(DTYPES),
)
def test_quantisation_is_fused_into_the_preceding_kernel(source, static, width, dtype):
    fused, expected = fuse_quantization(source, static, width, dtype)
    prefix = "silu_mul" if source is apply_activation else "add_rms_norm"
    assert fused.matches == {f"{prefix}_{'quantize' if static else 'dynamic_quantize'}": 1}
    assert_quantized_close(fused, expected)


@pytest.mark.parametrize(
    ("static", "width", "rule"),
    [
        (True, 8192, "silu_mul_quantize"),
        (True, 8194, "silu_mul"),
        (False, 8194, "silu_mul_dynamic_quantize"),
    ],
)
def test_only_static_swiglu_quantization_has_a_width_limit(static, width, rule):
    fused, expected = fuse_quantization(apply_activation, static, width, torch.float16)
    assert fused.matches == {rule: 1}
    reason = fused.declined.get("silu_mul_quantize", "")
    assert (reason.startswith("limit") and "8192" in reason) == (rule == "silu_mul")
    assert_quantized_close(fused, expected)


def test_a_scale_in_another_dtype_is_declined():
    # The unfused kernel does not accept this scale dtype either.
    QUANTIZE.install(QUANTIZE.reference, "PrivateUse1")
    try:
        fused, expected = fuse_quantization(
            apply_fused_norm, True, 64, torch.bfloat16, torch.float32
        )
        assert fused.matches == {"add_rms_norm": 1}
        assert "torch.bfloat16" in fused.declined["add_rms_norm_quantize"]
        assert_quantized_close(fused, expected)
    finally:
        KERNELS.install("PrivateUse1")


@pytest.mark.parametrize("source", [apply_fused_norm, apply_unfused_norm, apply_activation])
def test_values_with_an_unquantised_user_are_not_fused(source):
    fused, expected = fuse_quantization(source, False, 64, torch.float16, has_other_user=True)
    prefix = "silu_mul" if source is apply_activation else "add_rms_norm"
    assert fused.matches == {prefix: 1}
    assert "outside user" in fused.declined[f"{prefix}_dynamic_quantize"]
    assert_quantized_close(fused, expected)


def rotate_by_table(q, k, head_size, table, positions, is_neox):
    """Apply RoPE to `q` and `k` with vLLM's op, which indexes a cos/sin cache."""
    return ir.rotary_embedding.default(positions, q, k, head_size, table, is_neox)


def rotate_by_cos_sin(q, k, head_size, table, positions, is_neox):
    """Apply RoPE to `q` and `k` with explicit cos and sin tensors, as Transformers does."""
    cos, sin = table[positions].cos()[None, None], table[positions].sin()[None, None]

    def rotate(x):
        x = x.view(1, x.shape[0], -1, head_size).transpose(1, 2)
        width = table.shape[1]
        part = x[..., :width] if width < head_size else x
        swapped = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), dim=-1)
        rotated = part * cos + swapped * sin
        rotated = torch.cat((rotated, x[..., width:]), dim=-1) if width < head_size else rotated
        return rotated.transpose(1, 2).reshape(x.shape[2], -1)

    return rotate(q), rotate(k)


@pytest.mark.parametrize(
    ("rotate", "head_size", "rotary_dim", "is_neox", "limit"),
    [
        (rotate_by_table, 128, 128, True, None),
        (rotate_by_table, 96, 64, False, None),
        (rotate_by_table, 96, 48, True, "npu_mrope"),
        (rotate_by_table, 80, 64, True, "npu_mrope"),
        (rotate_by_cos_sin, 64, 64, True, None),
        (rotate_by_cos_sin, 128, 64, True, "npu_apply_rotary_pos_emb"),
        (rotate_by_cos_sin, 96, 96, True, "npu_apply_rotary_pos_emb"),
    ],
)
def test_rope_and_kv_write_are_fused_within_the_kernel_limits(
    configure, rotate, head_size, rotary_dim, is_neox, limit
):
    torch.manual_seed(0)
    dtype, config = torch.float16, configure(dtype="float16")
    with set_current_vllm_config(config), set_default_torch_dtype(dtype):
        attention = Attention(4, head_size, 0.1, 2, prefix="layers.0.attn")
    positions = torch.tensor([3, 0, 19, 7, 7]).npu()
    args = (
        create_random(NUM_TOKENS, 8 * head_size, dtype=dtype),
        create_random(20, rotary_dim, dtype=dtype),
        positions,
    )

    def run_layer(qkv, table, positions):
        q, k, v = qkv.split([4 * head_size, 2 * head_size, 2 * head_size], -1)
        # The input is read again, to detect a kernel that rotates it in place.
        return attention(*rotate(q, k, head_size, table, positions, is_neox), v), qkv * 2

    def run_step(run):
        attention.kv_cache = (
            torch.zeros(2, 3, 128, 2 * head_size, dtype=dtype).npu().transpose(0, 1)
        )
        metadata = NpuMetadata(
            torch.tensor([[2]]).int().npu(), SeqLengths([NUM_TOKENS], [NUM_TOKENS])
        )
        slot_mapping = {"layers.0.attn": torch.arange(256, 256 + NUM_TOKENS).npu()}
        with set_forward_context({"layers.0.attn": metadata}, config, slot_mapping=slot_mapping):
            return run(), attention.kv_cache.cpu()

    layers = config.compilation_config.static_forward_context
    fused, _ = run_step(lambda: fuse_on_npu(run_layer, args, {0: 0, 2: 0}, layers=layers))
    assert fused.matches == ({} if limit else {"rope_kv_write": 1})
    assert not limit or f"limit: {limit}" in fused.declined["rope_kv_write"]
    (results, cache), (expected, expected_cache) = run_step(fused.run), run_step(fused.run_unfused)
    assert cache[2, :, :NUM_TOKENS].all()
    assert_tensors_close([*results, cache], [*expected, expected_cache])


@pytest.mark.parametrize("norm_spans_heads", [False, True])
def test_rope_takes_strided_heads_or_norms_over_all_heads(norm_spans_heads):
    torch.manual_seed(0)
    heads = torch.randn(NUM_TOKENS, 6, 64 if norm_spans_heads else 128).half()
    tables = torch.randn(2, NUM_TOKENS, 64).half()
    weights = [torch.randn(n * 64).half() for n in (4, 2)] if norm_spans_heads else [None] * 2

    def run_on_device(run, device):
        query, key = heads.to(device)[..., :64].split([4, 2], 1)
        norms = (None if weight is None else weight.to(device) for weight in weights)
        inputs = RotaryInputs(query, key, key, *tables.to(device), None, *norms)
        return [x.cpu() for x in run(inputs, RotaryOptions(1e-2, False, 64, False), NO_CACHE)]

    actual = run_on_device(KERNELS.kernels[ROPE_KV_WRITE].run, "npu")
    assert_tensors_close(actual, run_on_device(ROPE_KV_WRITE.reference, "cpu"))

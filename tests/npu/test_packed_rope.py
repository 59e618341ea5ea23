"""The rule and the kernel that run QK-norm and RoPE in one launch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.npu.test_rules import (
    KERNELS,
    NUM_TOKENS,
    create_random,
    ir,
    rotate_by_cos_sin,
    rotate_by_table,
)
from tests.support.graphs import SMALL, assert_tensors_close, fuse_function
from vllm_plugin.devices.npu import kernels, packed_rope
from vllm_plugin.devices.npu.attention import NpuMetadata, SeqLengths
from vllm_plugin.ops.rotary import NO_CACHE, RotaryInputs, RotaryOptions

HEAD_SIZE = packed_rope.HEAD_SIZE
LAYER_NAMES = "layers.0.attn", "layers.1.attn"


@pytest.mark.parametrize(
    ("rotate", "norm", "dtype", "is_neox", "limit"),
    [
        (rotate_by_table, "rms", torch.float16, True, None),
        (rotate_by_table, None, torch.bfloat16, True, None),
        (rotate_by_cos_sin, None, torch.bfloat16, True, None),
        (rotate_by_table, None, torch.float16, True, "bfloat16"),
        (rotate_by_table, "rms", torch.bfloat16, False, "halves"),
        (rotate_by_table, "offset", torch.bfloat16, True, "RMSNorm"),
    ],
)
def test_layers_are_fused_within_the_operators_limits(
    configure, rotate, norm, dtype, is_neox, limit
):
    torch.manual_seed(0)
    config = configure(dtype=dtype)
    with set_current_vllm_config(config), set_default_torch_dtype(dtype):
        layers = {name: Attention(4, HEAD_SIZE, 0.1, 2, prefix=name) for name in LAYER_NAMES}
    shapes = (NUM_TOKENS, 8 * HEAD_SIZE), (20, HEAD_SIZE), (HEAD_SIZE,), (HEAD_SIZE,)
    args = [create_random(*shape, dtype=dtype) for shape in shapes]
    args.append(torch.tensor([3, 0, 19, 7, 7]).npu())

    def normalize_heads(x, weight):
        weight = weight.float() + 1.0 if norm == "offset" else weight
        heads = x.view(len(x), -1, HEAD_SIZE)
        return ir.rms_norm.default(heads, weight, 1e-2, None).view(x.shape) if norm else x

    def run_layers(qkv, table, q_weight, k_weight, positions):
        outputs = []
        for attention in layers.values():
            q, k, v = qkv.split([4 * HEAD_SIZE, 2 * HEAD_SIZE, 2 * HEAD_SIZE], -1)
            q, k = normalize_heads(q, q_weight), normalize_heads(k, k_weight)
            outputs.append(attention(*rotate(q, k, HEAD_SIZE, table, positions, is_neox), v))
        return outputs

    def run_step(run):
        planes = torch.zeros(len(layers), 2, 2, 128, 2 * HEAD_SIZE, dtype=dtype).npu()
        for attention, cache in zip(layers.values(), planes, strict=True):
            attention.kv_cache = cache.transpose(0, 1)
        lengths = SeqLengths([NUM_TOKENS], [NUM_TOKENS])
        metadata = dict.fromkeys(layers, NpuMetadata(torch.tensor([[1]]).int().npu(), lengths))
        slots = dict.fromkeys(layers, torch.arange(128, 128 + NUM_TOKENS).npu())
        with set_forward_context(metadata, config, slot_mapping=slots):
            return run(), planes.cpu()

    options = {"compile_range": SMALL, "kernels": KERNELS, "layers": layers}
    fused, _ = run_step(lambda: fuse_function(run_layers, args, {0: 0, 4: 0}, **options))
    expected_matches = {"qk_norm_rope_kv_write" if norm else "rope_kv_write": 2}
    assert fused.matches == expected_matches | ({} if limit else {"packed_rope_kv_write": 2})
    assert not limit or limit in fused.declined["packed_rope_kv_write"]
    # The layers share one pair of concatenations, of the table's cosines and of its sines.
    cat_count = len(fused.module.graph.find_nodes(op="call_function", target=torch.cat))
    assert cat_count == (2 if rotate is rotate_by_table and not limit else 0)
    (results, cache), (expected, expected_cache) = run_step(fused.run), run_step(fused.run_unfused)
    assert_tensors_close([*results, cache], [*expected, expected_cache])


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(-60, 24))
def test_skipped_norms_change_no_bit(num_tokens, exponent):
    torch.manual_seed(0)
    qkv = (torch.randn(num_tokens, 4, HEAD_SIZE) * 2.0**exponent).bfloat16().npu()
    query, key, value = qkv.split([2, 1, 1], 1)
    cos = qkv.new_ones(num_tokens, HEAD_SIZE)
    inputs = RotaryInputs(query, key, value, cos, cos * 0, None, None, None)
    options = RotaryOptions(0, False, HEAD_SIZE, False)
    results = packed_rope.packed_rope_kv_write(inputs, options, NO_CACHE)
    assert torch.equal(torch.cat(results, 1).cpu(), qkv[:, :3].cpu())


@pytest.mark.parametrize("num_rows", [1, 3])
def test_only_adjacent_columns_are_joined_without_a_copy(num_rows):
    matrix = torch.arange(8 * num_rows).view(num_rows, 8)
    left, right = matrix.split([5, 3], 1)
    assert kernels.join_columns(left, right).data_ptr() == matrix.data_ptr()
    for parts in (left, right), (right, left), (left, right.clone()), (left[:, :2], right):
        assert torch.equal(kernels.join_columns(*parts), torch.cat(parts, 1))

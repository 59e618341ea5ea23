"""The rule for MLA's norm, RoPE and cache write, on vLLM's MLA layer, and its near misses."""

import pytest
import torch
from torch import nn
from vllm import ir
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding

from tests.support.graphs import LARGE, assert_tensors_close, fuse_function
from vllm_plugin.devices.cpu.attention import PagedMetadata
from vllm_plugin.devices.latent_attention import LatentMetadata

RULE, NAME = "latent_rope_kv_write", "layers.0.attn"
NUM_TOKENS, NUM_HEADS, KEY_SIZE, VALUE_SIZE, LATENT_DIM, ROTARY_DIM = 5, 3, 6, 10, 24, 8
HEAD_SIZE = KEY_SIZE + ROTARY_DIM


def rotate_natively(positions, query, key, table, is_neox=False):
    """Apply vLLM's RoPE op."""
    return ir.ops.rotary_embedding(positions, query, key, ROTARY_DIM, table, is_neox)


def rotate_with_yarn(positions, query, key, table, is_neox=False):
    """Apply the decomposed RoPE of DeepSeek's YaRN."""
    sizes = ROTARY_DIM, ROTARY_DIM
    return DeepseekScalingRotaryEmbedding.forward_static(
        positions, query, key, *sizes, table, is_neox
    )


@pytest.fixture(scope="module")
def layer(model):
    """Return vLLM's MLA layer on the CPU, and its config."""
    config = VllmConfig(ModelConfig(model("qwen3"), dtype="float32", skip_tokenizer_init=True))
    up = nn.Linear(LATENT_DIM, NUM_HEADS * (KEY_SIZE + VALUE_SIZE), bias=False)
    sizes = KEY_SIZE, ROTARY_DIM, VALUE_SIZE, None, LATENT_DIM
    with set_current_vllm_config(config):
        return MLAAttention(NUM_HEADS, 0.25, *sizes, up.requires_grad_(False), prefix=NAME), config


def run_step(layer, step):
    """Call `step` in a forward context with a new cache. Return its result and the cache."""
    attention, config = layer
    cache = attention.kv_cache = torch.ones(3, 4, LATENT_DIM + ROTARY_DIM)
    batch = [[2, 1]], [0, NUM_TOKENS], [NUM_TOKENS]
    metadata = LatentMetadata(PagedMetadata(*(torch.tensor(x, dtype=torch.int32) for x in batch)))
    slots = {NAME: torch.tensor([8, 9, 10, 11, 4])}
    with set_forward_context({NAME: metadata}, config, slot_mapping=slots):
        return step(), cache


def fuse_layer(layer, rotate, variant=None):
    """Fuse the layer's ops after its projections, and assert that the results are unchanged."""

    def forward(x, kv, positions, norm_weight, table):
        projected = x if variant == "input" else x * 2
        if variant in ("out", "alias"):  # As a quantised matmul returns its product.
            buffer = torch.empty_like(x)
            alias = buffer[:, :]
            buffer.copy_(x * 2)
            projected = buffer.view(x.shape).view(x.shape)
        query = projected.view(-1, NUM_HEADS, HEAD_SIZE)
        latent, key = kv.split([LATENT_DIM, ROTARY_DIM], dim=-1)
        latent = ir.ops.rms_norm(latent, norm_weight, 1e-6)
        part = query[..., KEY_SIZE:]
        start = 0 if variant == "other columns" else KEY_SIZE
        query[..., start : start + ROTARY_DIM if start == 0 else None], key = rotate(
            positions, part, key.unsqueeze(1), table, variant == "neox"
        )
        if variant == "scaled":
            query *= 2
        output = layer[0](query, latent, key, output_shape=(len(x), NUM_HEADS * VALUE_SIZE))
        other = alias if variant == "alias" else {"source": projected, "part": part}.get(variant, x)
        return output, other + 1

    torch.manual_seed(0)
    args = [torch.randn(NUM_TOKENS, n) for n in (NUM_HEADS * HEAD_SIZE, LATENT_DIM + ROTARY_DIM)]
    args += torch.tensor([3, 0, 19, 7, 7]), torch.randn(LATENT_DIM), torch.randn(20, ROTARY_DIM)
    options = {"only": [RULE], "compile_range": LARGE, "layers": {NAME: layer[0]}}
    with ir.enable_torch_wrap():
        result, _ = run_step(
            layer, lambda: fuse_function(forward, args, {0: 0, 1: 0, 2: 0}, **options)
        )
    (outputs, cache), (expected, expected_cache) = (
        run_step(layer, step) for step in (result.run, result.run_unfused)
    )
    assert_tensors_close([*outputs, cache], [*expected, expected_cache])
    return result


@pytest.mark.parametrize("rotate", [rotate_natively, rotate_with_yarn])
def test_both_forms_of_rope_are_fused(layer, rotate):
    result = fuse_layer(layer, rotate)
    assert result.matches == {RULE: 1}
    assert "setitem" not in result.module.code


def test_a_projection_that_fills_an_empty_tensor_is_fused(layer):
    assert fuse_layer(layer, rotate_natively, "out").matches == {RULE: 1}


@pytest.mark.parametrize(
    "variant", ["input", "source", "alias", "part", "scaled", "neox", "other columns"]
)
def test_a_near_miss_is_not_fused(layer, variant):
    assert fuse_layer(layer, rotate_natively, variant).matches == {}

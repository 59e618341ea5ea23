"""Small models with the structure of each kind of Gemma 4 checkpoint."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import SHAPE, VOCAB_SIZE
from vllm_plugin.cli.random_model import create_seeded_model

# Attention has no scale of its own. Larger scores would magnify 16-bit rounding.
QUERY_SCALE = 1 / 8
_COMMON = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "global_head_dim": 128,
    "final_logit_softcapping": 30.0,
}
# As in 31B. A full-attention layer has fewer KV heads, and one projection for keys and values.
DENSE = _COMMON | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
DENSE |= {"num_global_key_value_heads": 1}
# As in E2B and E4B, with per-layer embeddings. The last two layers share the others' KV caches.
SHARED_KV = _COMMON | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
SHARED_KV |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
# As in 26B-A4B.
MOE = DENSE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
MOE |= {"moe_intermediate_size": 96}


@torch.no_grad()
def save_gemma4(model_directory, shape, seed=0, **overrides):
    """Save a seeded model of `shape`, in which no scale is 1, and return its directory."""
    config = AutoConfig.for_model("gemma4_text", **SHAPE | shape | overrides)
    model = create_seeded_model(AutoModelForCausalLM, config, seed)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "per_expert_scale", "router.scale")):
            tensor.copy_(torch.empty_like(tensor).uniform_(0.5, 1.5).bfloat16())
        elif name.endswith("q_norm.weight"):
            tensor *= QUERY_SCALE
    model.save_pretrained(model_directory)
    return str(model_directory)


def save_with_images(model_directory):
    """Save a seeded model of `SHARED_KV` with a vision encoder, and return its directory."""
    from tests.support.vision import save_vision_model  # It imports the engine's helpers.

    save_vision_model(model_directory, "gemma4", **SHARED_KV)
    weights = load_file(path := f"{model_directory}/model.safetensors")
    scaled = {k: x * (QUERY_SCALE if "q_norm" in k else 1) for k, x in weights.items()}
    save_file(scaled, path, {"format": "pt"})
    return str(model_directory)

"""Save a small target and a draft for it, whose proposals are accepted about half of the time.

The target's layers are scaled down, so that a token's embedding mostly determines the next token.
Each draft passes that embedding to the target's LM head, with layers of its own as the error.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.deepseek import save_deepseek
from tests.support.deepseek_shapes import MLA_SHAPES
from tests.support.models import SHAPE, save_random_model

METHODS = "ngram", "draft_model", "eagle3", "mtp"
EMBEDDING, FINAL_NORM, LM_HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
WEIGHTS_FILE = "model.safetensors"
GLM_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GLM_MOE |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}


def save_speculative_models(directory, method, family=None, num_speculative_tokens=3, **shape):
    """Save a target and the draft of `method`, and return its path and the `speculative_config`.

    Args:
        directory: An existing directory, in which `target` and `draft` are created.
        method: One of `METHODS`.
        family: The target's model type. For MTP it is `glm4_moe` (the default: plain attention, a
            draft that vLLM does not compile) or `deepseek_v3` (MLA, a compiled draft).
        num_speculative_tokens: The number of draft tokens in each step.
        shape: Overrides of `models.SHAPE`. The default is two layers.
    """
    target, draft = Path(directory, "target"), Path(directory, "draft")
    shape = {"num_hidden_layers": 2, "tie_word_embeddings": False} | shape
    family = family or ("glm4_moe" if method == "mtp" else "qwen3")
    if method == "mtp":
        shape = (GLM_MOE if family == "glm4_moe" else {}) | {"num_nextn_predict_layers": 1} | shape
    config, weights = _create_target(target, family, shape)
    settings = {"method": method, "num_speculative_tokens": num_speculative_tokens}
    if method == "ngram":
        settings |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    elif method == "mtp":
        weights |= _create_mtp_layer(config, weights)
    else:
        {"draft_model": _save_draft_model, "eagle3": _save_eagle3}[method](draft, config, weights)
        settings["model"] = str(draft)
    _save_weights(target, weights)
    return str(target), settings


def _save_weights(directory, weights):
    """Save `weights` in float32, with values that are exact in bfloat16."""
    rounded = {
        name: weight.bfloat16().float().contiguous() if weight.is_floating_point() else weight
        for name, weight in weights.items()
    }
    save_file(rounded, directory / WEIGHTS_FILE, {"format": "pt"})


def _create_target(directory, family, shape):
    """Save the target's config, and return it with the target's weights."""
    (save_deepseek if family in MLA_SHAPES else save_random_model)(directory, family, **shape)
    config, weights = AutoConfig.from_pretrained(directory), load_file(directory / WEIGHTS_FILE)
    weights = {name: weight.clone() for name, weight in weights.items()}
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= 0.4 * config.num_hidden_layers**-0.5
    # An EAGLE-3 head reads the embedding only through its value projection, which is this wide.
    embedding, width = weights[EMBEDDING], _get_kv_width(SHAPE | shape)
    embedding[:, width:] = 0
    embedding /= embedding.square().mean().sqrt()
    return config, weights


def _get_kv_width(shape):
    return shape["num_key_value_heads"] * shape["head_dim"]


def _select_layer(weights, index):
    """Return the weights of the decoder layer `index`, by their names inside it."""
    prefix = f"model.layers.{index}."
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _add_prefix(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def _save_draft_model(directory, target_config, weights):
    """Save the target without any layer but its last."""
    fields = target_config.to_dict() | {"num_hidden_layers": 1, "layer_types": None}
    AutoConfig.for_model(**fields).save_pretrained(directory)
    layer = _select_layer(weights, target_config.num_hidden_layers - 1)
    shared = {name: weights[name] for name in (EMBEDDING, FINAL_NORM, LM_HEAD)}
    _save_weights(directory, shared | _add_prefix("model.layers.0.", layer))


def _save_eagle3(directory, target_config, weights):
    """Save a head with a reduced vocabulary, in which each token mostly attends to itself."""
    shape = {key: getattr(target_config, key) for key in SHAPE} | {"num_hidden_layers": 1}
    hidden_size, vocab_size, head_size = (
        shape[k] for k in ("hidden_size", "vocab_size", "head_dim")
    )
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randperm(vocab_size, generator=generator)[: vocab_size * 7 // 8].sort().values
    config = AutoConfig.for_model("llama", **shape, draft_vocab_size=len(token_ids))
    config.update({"architectures": ["LlamaForCausalLMEagle3"]})
    config.update({"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    config.save_pretrained(directory)

    # The layer's input is the embedding, followed by the target's hidden states.
    keys = torch.eye(_get_kv_width(shape), 2 * hidden_size)
    keys[hidden_size:] = 0
    group_size = shape["num_attention_heads"] // shape["num_key_value_heads"]
    queries = keys.unflatten(0, (-1, head_size)).repeat_interleave(group_size, 0).flatten(0, 1)
    layer = {
        name: weight
        for name, weight in _select_layer(weights, 0).items()
        if name.startswith(("mlp.", "post_attention_layernorm."))
    }
    layer |= {
        f"{name}.weight": torch.ones(hidden_size) for name in ("input_layernorm", "hidden_norm")
    }
    projections = {"q": queries, "k": keys, "v": keys, "o": queries.T[:hidden_size] / group_size}
    layer |= {f"self_attn.{name}_proj.weight": weight for name, weight in projections.items()}
    mixer = torch.randn(hidden_size, 3 * hidden_size, generator=generator)
    head = {
        "fc.weight": mixer * 0.1 * (3 * hidden_size) ** -0.5,
        "norm.weight": weights[FINAL_NORM],
    }
    head |= {LM_HEAD: weights[LM_HEAD][token_ids], "d2t": token_ids - torch.arange(len(token_ids))}
    _save_weights(directory, head | _add_prefix("midlayer.", layer))


def keep_one_kv_head(directory):
    """Remove all KV heads but the first from a saved draft model, so that its pages are smaller."""
    config, weights = (
        AutoConfig.from_pretrained(directory),
        load_file(Path(directory, WEIGHTS_FILE)),
    )
    config.num_key_value_heads = 1
    config.save_pretrained(directory)
    sizes = dict.fromkeys(("k_proj", "v_proj"), config.head_dim)
    weights = {name: w[: sizes.get(name.split(".")[-2])].clone() for name, w in weights.items()}
    _save_weights(Path(directory), weights)


def _create_mtp_layer(config, weights):
    """Return the weights of an MTP layer, whose decoder block is a copy of the target's last."""
    hidden_size, num_layers = config.hidden_size, config.num_hidden_layers
    noise = torch.randn(hidden_size, hidden_size, generator=torch.Generator().manual_seed(0))
    mixer = torch.cat([torch.eye(hidden_size), noise * 0.1 * hidden_size**-0.5], dim=1)
    layer = _select_layer(weights, num_layers - 1) | {
        "enorm.weight": torch.ones(hidden_size),
        "hnorm.weight": torch.ones(hidden_size),
        "eh_proj.weight": mixer,
        "embed_tokens.weight": weights[EMBEDDING],
        "shared_head.norm.weight": weights[FINAL_NORM],
        "shared_head.head.weight": weights[LM_HEAD],
    }
    return _add_prefix(f"model.layers.{num_layers}.", layer)

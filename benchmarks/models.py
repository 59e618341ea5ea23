"""The shapes of public models, saved as directories that vLLM loads with dummy weights."""

import json
import string
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

MAX_MODEL_LEN = 32768
SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
# Qwen's config field for each token that marks an image, and the token's text.
IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}


class Model(NamedTuple):
    """The values of a model's public config that its speed depends on.

    Attributes:
        shape: The values of `SHAPE_KEYS`.
        fields: The language model's other fields.
        vision_config: That of a Qwen3-VL encoder, if the model has one.
    """

    architecture: str
    model_type: str
    shape: tuple[int, ...]
    fields: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None


_MROPE = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
MODELS = {
    "Qwen3-0.6B": Model("Qwen3ForCausalLM", "qwen3", (28, 1024, 3072, 16, 8, 128, 151936, True)),
    "Llama-3.2-1B": Model("LlamaForCausalLM", "llama", (16, 2048, 8192, 32, 8, 64, 128256, True)),
    "TinyLlama-1.1B": Model("LlamaForCausalLM", "llama", (22, 2048, 5632, 32, 4, 64, 32000, False)),
    "Llama-3.1-8B": Model(
        "LlamaForCausalLM", "llama", (32, 4096, 14336, 32, 8, 128, 128256, False)
    ),
    "Qwen3-30B-A3B": Model(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 128, 151936, False),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": True},
    ),
    "Qwen3-VL-2B": Model(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        (28, 2048, 6144, 16, 8, 128, 151936, True),
        {"rope_parameters": _MROPE | {"rope_theta": 5e6}},
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
        | {"deepstack_visual_indexes": [5, 11, 17]},
    ),
    "Qwen3.5-0.8B": Model(
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        (24, 1024, 3584, 8, 2, 256, 248320, True),
        {"linear_num_value_heads": 16},
    ),
    "Gemma-3-1B": Model(
        "Gemma3ForCausalLM",
        "gemma3_text",
        (26, 1152, 6912, 4, 1, 256, 262144, True),
        {"sliding_window": 512},
    ),
    # Transformers' defaults have this model's experts and Gated DeltaNet heads.
    "Qwen3.6-35B-A3B": Model(
        "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", (40, 2048, 512, 16, 2, 256, 248320, False)
    ),
}


_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
QUANTIZATION_CONFIGS: dict[str, dict[str, Any]] = {
    "W4A16": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head"],
    },
    "block-FP8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
MODELS |= {
    f"Llama-3.1-8B-{name}": MODELS["Llama-3.1-8B"]._replace(fields={"quantization_config": config})
    for name, config in QUANTIZATION_CONFIGS.items()
}
ADAPTER_RANK = 16


def get_projection_sizes(shape: tuple[int, ...]) -> dict[str, tuple[int, int]]:
    """Return the inputs and outputs of each projection in a dense layer of a `Model.shape`."""
    _, hidden, mlp, num_heads, num_kv_heads, head_size, *_ = shape
    queries, keys = num_heads * head_size, num_kv_heads * head_size
    sizes = {"self_attn.q_proj": (hidden, queries), "self_attn.o_proj": (queries, hidden)}
    sizes |= {"self_attn.k_proj": (hidden, keys), "self_attn.v_proj": (hidden, keys)}
    sizes |= {"mlp.gate_proj": (hidden, mlp), "mlp.up_proj": (hidden, mlp)}
    return sizes | {"mlp.down_proj": (mlp, hidden)}


def save_adapter(model_directory: Path, directory: Path) -> None:
    """Write a random LoRA adapter for every projection of a saved dense model."""
    model = json.loads((model_directory / "config.json").read_text())
    sizes = get_projection_sizes(tuple(map(model.get, SHAPE_KEYS)))
    tensors = {
        f"base_model.model.model.layers.{index}.{module}.{half}.weight": torch.randn(shape) / 100
        for index in range(model["num_hidden_layers"])
        for module, (inputs, outputs) in sizes.items()
        for half, shape in (("lora_A", (ADAPTER_RANK, inputs)), ("lora_B", (outputs, ADAPTER_RANK)))
    }
    save_file(tensors, directory / "adapter_model.safetensors")
    modules = [module.partition(".")[2] for module in sizes]
    config = {"r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": modules}
    (directory / "adapter_config.json").write_text(json.dumps(config))


def save_model_files(name: str, directory: Path) -> None:
    """Write the config of the model `name`, and a tokenizer of its vocabulary size."""
    model = MODELS[name]
    config: dict[str, Any] = dict(zip(SHAPE_KEYS, model.shape, strict=True))
    config |= {"max_position_embeddings": MAX_MODEL_LEN} | (model.fields or {})
    special_tokens = list(IMAGE_TOKENS.values()) if model.vision_config else []
    first_special_id = config["vocab_size"] - len(special_tokens)
    tokens = [f"<{token_id}>" for token_id in range(first_special_id)] + special_tokens
    tokens[2 : 2 + len(string.printable)] = string.printable  # For a grammar.
    backend = Tokenizer(models.WordLevel({text: i for i, text in enumerate(tokens)}, "<0>"))
    backend.add_special_tokens(special_tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<1>")
    tokenizer.save_pretrained(directory)
    if model.vision_config:
        images = transformers.Qwen2VLImageProcessor(patch_size=16)
        videos = transformers.Qwen3VLVideoProcessor(patch_size=16)
        transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(directory)
        config = {"text_config": config, "tie_word_embeddings": config["tie_word_embeddings"]}
        config |= {field: first_special_id + i for i, field in enumerate(IMAGE_TOKENS)}
        config["vision_config"] = model.vision_config
    config |= {"architectures": [model.architecture], "model_type": model.model_type}
    (directory / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))

"""The tested architectures: small ones with seeded random weights, and pretrained ones."""

from typing import NamedTuple

from tests.support import gemma4
from tests.support.deepseek_shapes import MLA_SHAPES
from tests.support.gated_delta import HYBRID_SHAPES

# Rules that match in every layer at one token, on the CPU and on CUDA alike.
GATED_MLP = "gated_linear", "linear_add"
GELU_MLP = "gelu_linear", "linear_add"
ROPE, QK_NORM_ROPE = "rope_kv_write", "qk_norm_rope_kv_write"
LLAMA_RULES = ROPE, "norm_linear", *GATED_MLP
QWEN3_RULES = QK_NORM_ROPE, *GATED_MLP
HYBRID_RULES = "norm_linear", *GATED_MLP
MLA_RULES = "latent_rope_kv_write", "linear_add"
SANDWICH_NORM_RULES = "sandwich_norm", "gated_linear"


class Architecture(NamedTuple):
    """A model to compare with Transformers.

    Attributes:
        name: The name in docs/models.md.
        family: The model type in Transformers, or if pretrained the Hugging Face Hub name.
        shape: Overrides of `models.SHAPE`.
        task: "text", "embeddings", or "image" for text after an image.
        rules: The fusion rules that must match at least once per layer.
    """

    name: str
    family: str
    shape: dict[str, object] | tuple[()] = ()
    task: str = "text"
    rules: tuple[str, ...] = LLAMA_RULES


SMALL_HEADS = {"head_dim": 48}
MHA = SMALL_HEADS | {"num_key_value_heads": 4}
GEMMA = {"sliding_window": 16, "query_pre_attn_scalar": 48}
GRANITE = SMALL_HEADS | {"residual_multiplier": 0.22, "embedding_multiplier": 12.0}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 2.0}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
GROUPED_ROUTING = {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
YARN |= {"rope_theta": 10000.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
GPT_OSS |= {"sliding_window": 16, "rope_parameters": YARN}
PAD_TOKEN = {"pad_token_id": 1}

RANDOM_ARCHITECTURES = [
    Architecture("Llama", "llama"),
    Architecture("Qwen2", "qwen2"),
    Architecture("Qwen3", "qwen3", rules=QWEN3_RULES),
    Architecture("Mistral", "mistral", {"sliding_window": 24}),
    Architecture(
        "Gemma 2",
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0},
        rules=(ROPE, *SANDWICH_NORM_RULES),
    ),
    Architecture(
        "Gemma 3",
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2},
        rules=(QK_NORM_ROPE, *SANDWICH_NORM_RULES),
    ),
    Architecture("Gemma 4", "gemma4_text", gemma4.DENSE, rules=(QK_NORM_ROPE, "sandwich_linear")),
    Architecture(
        "Gemma 4, per-layer embeddings and shared KV",
        "gemma4_text",
        gemma4.SHARED_KV,
        rules=("sandwich_linear", "per_layer_gate"),
    ),
    Architecture("Gemma 4 MoE", "gemma4_text", gemma4.MOE, rules=(QK_NORM_ROPE, "sandwich_linear")),
    Architecture("Phi-3", "phi3", {"partial_rotary_factor": 0.75}),
    Architecture("Granite", "granite", GRANITE),
    Architecture("GPT-2", "gpt2", rules=GELU_MLP),
    Architecture(
        "Qwen3-MoE",
        "qwen3_moe",
        MOE | {"num_experts": 6, "norm_topk_prob": True},
        rules=(QK_NORM_ROPE, "linear_add", "add_rms_norm"),
    ),
    Architecture(
        "Granite MoE",
        "granitemoe",
        GRANITE | MOE | {"num_local_experts": 6},
        rules=(ROPE, "linear_add", "scaled_add_norm"),
    ),
    Architecture("BERT embeddings", "bert", MHA, "embeddings", rules=GELU_MLP),
    Architecture("Qwen3 embeddings", "qwen3", (), "embeddings", rules=QWEN3_RULES),
    Architecture("Qwen2-VL", "qwen2_vl", SMALL_HEADS, "image"),
    Architecture("Qwen2.5-VL", "qwen2_5_vl", SMALL_HEADS, "image"),
    Architecture("Gemma 3 with images", "gemma3", (), "image", (QK_NORM_ROPE, "gated_linear")),
    Architecture("Qwen3-VL", "qwen3_vl", SMALL_HEADS, "image", rules=QWEN3_RULES),
    Architecture("OLMo 2", "olmo2", SMALL_HEADS, rules=(QK_NORM_ROPE, "norm_add", "gated_linear")),
    Architecture("GPT-NeoX", "gpt_neox", MHA, rules=(ROPE, "add_norm", *GELU_MLP)),
    Architecture("Cohere", "cohere", SMALL_HEADS, rules=(ROPE, "add_norm", *GATED_MLP)),
    Architecture("gpt-oss", "gpt_oss", GPT_OSS, rules=(ROPE, "linear_add", "add_rms_norm")),
    Architecture("Qwen3.5", "qwen3_5_text", HYBRID_SHAPES["qwen3_5_text"], rules=HYBRID_RULES),
    Architecture(
        "Qwen3.5 MoE", "qwen3_5_moe_text", HYBRID_SHAPES["qwen3_5_moe_text"], rules=("linear_add",)
    ),
    Architecture("Qwen3-Next", "qwen3_next", HYBRID_SHAPES["qwen3_next"], rules=("linear_add",)),
    Architecture("DeepSeek-V2", "deepseek_v2", MLA_SHAPES["deepseek_v2"], rules=MLA_RULES),
    Architecture(
        "DeepSeek-V3, dense layers",
        "deepseek_v3",
        MLA_SHAPES["deepseek_v3"] | {"first_k_dense_replace": 3},
        rules=(*MLA_RULES, "norm_linear"),
    ),
    # No rule was written for these.
    Architecture("GLM-4", "glm4", rules=(ROPE, *SANDWICH_NORM_RULES)),
    Architecture(
        "StarCoder2", "starcoder2", SMALL_HEADS | {"sliding_window": 24}, rules=(ROPE, *GELU_MLP)
    ),
    Architecture(
        "Mixtral",
        "mixtral",
        MOE | {"num_local_experts": 4},
        rules=(ROPE, "linear_add", "add_rms_norm"),
    ),
    Architecture("GLM-4-MoE", "glm4_moe", MOE | GROUPED_ROUTING, rules=(ROPE, "linear_add")),
    Architecture(
        "OPT",
        "opt",
        MHA | PAD_TOKEN | {"ffn_dim": 320, "word_embed_proj_dim": 192},
        rules=("linear_add",),
    ),
    Architecture("Phi-2", "phi", MHA, rules=(ROPE, *GELU_MLP)),
    Architecture(
        "ModernBERT embeddings",
        "modernbert",
        MHA | PAD_TOKEN | {"local_attention": 16},
        "embeddings",
        rules=GATED_MLP,
    ),
]
PRETRAINED_ARCHITECTURES = [
    Architecture(name, name, task=task, rules=rules)
    for name, task, rules in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "text", LLAMA_RULES),
        ("openai-community/gpt2", "text", GELU_MLP),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "text", (ROPE, "scaled_add_norm")),
        ("sentence-transformers/all-MiniLM-L6-v2", "embeddings", GELU_MLP),
    ]
]
SHAPES = {architecture.family: dict(architecture.shape) for architecture in RANDOM_ARCHITECTURES}

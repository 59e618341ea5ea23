"""The shapes of small Gated DeltaNet hybrids, for `models.save_random_model`."""

# Three Gated DeltaNet layers with two value heads per key head, then one of gated attention.
LINEAR_ATTENTION = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
}
# By the model type in Transformers.
HYBRID_SHAPES = {
    "qwen3_5_text": LINEAR_ATTENTION | {"mamba_ssm_dtype": "float32"},
    "qwen3_5_moe_text": LINEAR_ATTENTION | _EXPERTS | {"mamba_ssm_dtype": "float32"},
    "qwen3_next": LINEAR_ATTENTION | _EXPERTS,
}

"""The configs of small models with MLA, as overrides of `models.SHAPE`."""

# The NPU's attention takes only this latent and rotary size.
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 48}
MLA |= {"num_key_value_heads": 4}
MOE = {"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MOE |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "beta_fast": 32, "beta_slow": 1}
YARN |= {"original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
# vLLM reads the last two from the published configs, and Transformers assumes them.
SIGMOID_ROUTING = {"n_group": 4, "topk_group": 2, "norm_topk_prob": True}
SIGMOID_ROUTING |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
GROUPED_SOFTMAX = {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
MLA_SHAPES = {
    "deepseek_v2": MLA | MOE | GROUPED_SOFTMAX | {"q_lora_rank": None, "norm_topk_prob": False},
    "deepseek_v3": MLA | MOE | SIGMOID_ROUTING | {"q_lora_rank": 96, "rope_parameters": YARN},
    "glm4_moe_lite": MLA | MOE | SIGMOID_ROUTING | {"q_lora_rank": 96},
}

"""The fused ops: each one's reference in PyTorch and its declaration, in one module per family.

A reference computes in float32 and rounds once, at the end. A device's kernel takes the same
arguments and must agree up to rounding. Activations are `[..., width]` with unit stride in the last
dimension and a constant row stride, weights are contiguous, and all floating-point arguments but
the quantisation scales share one dtype. Outputs are new contiguous tensors.
"""

ATTENTION_OP = "vllm::unified_attention_with_output"
LATENT_ATTENTION_OP = "vllm::unified_mla_attention_with_output"
LATENT_KV_WRITE_OP = "vllm::unified_mla_kv_cache_update"
GATED_DELTA_OP = "vllm::qwen_gdn_attention_core_fused_norm_packed"

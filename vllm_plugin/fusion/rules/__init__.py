"""The built-in rules, in the order in which they run.

A rule must run before any rule that matches a part of its pattern. Each module lists its rules in
order, in one or more groups, so a new rule is one more entry in a group of its module.
"""

from vllm_plugin.fusion.rules import (
    activations,
    all_reduce,
    attention,
    block_fp8,
    dense,
    fp8,
    gated_attention,
    int4,
    int8,
    latent_attention,
    lora,
    moe,
    mrope,
    norms,
    packed_rope,
    quantized_outputs,
    rope_cos_sin,
    rotary,
    sandwich_linear,
    sequence_parallel,
    w8a8,
)

RULES = (
    *rotary.RULES,
    *attention.RULES,
    *packed_rope.RULES,
    *latent_attention.RULES,
    *rope_cos_sin.RULES,
    *mrope.RULES,
    *sequence_parallel.RULES,
    *all_reduce.RULES,
    *fp8.RULES,
    *int8.RULES,
    *dense.OUTPUT_RULES,
    *int4.OUTPUT_RULES,
    *w8a8.OUTPUT_RULES,
    *block_fp8.OUTPUT_RULES,
    *lora.OUTPUT_RULES,
    *moe.RULES,
    # An add that no matmul fused would stay unfused if the next matmul fused its norm.
    *norms.RESIDUAL_RULES,
    *dense.INPUT_RULES,
    *int4.INPUT_RULES,
    *block_fp8.INPUT_RULES,
    *w8a8.INPUT_RULES,
    *lora.INPUT_RULES,
    *activations.RULES,
    *gated_attention.RULES,
    *norms.STANDALONE_RULES,
    *dense.STANDALONE_RULES,
    *sandwich_linear.RULES,
    # These match the ops that the rules above have produced.
    *quantized_outputs.RULES,
)

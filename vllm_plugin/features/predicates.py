"""The predicates of the feature table that are longer than one expression.

Those on attention and MoE read the model's config before any layer is constructed. The layers check
their real arguments again, so a variant that is not recognised here is still rejected before the
weights load, but in the worker.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from vllm_plugin.features.quantization import has_cache_scheme

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.config.model_arch import ModelArchitectureConfig

UNQUANTIZED_CACHE_DTYPES = "auto", "float16", "bfloat16"
FP8_CACHE_DTYPES = "fp8", "fp8_e4m3", "fp8_e5m2"
# By vLLM's name of a speculative method.
SPECULATION_CODES = {"ngram": "ngram", "ngram_gpu": "ngram", "draft_model": "draft_model"}
SPECULATION_CODES |= {"eagle": "eagle", "eagle3": "eagle", "mtp": "mtp"}
# In these architectures the feature is in vLLM's model code, and no key of the config names it.
GPT_OSS_ARCHITECTURES = "GptOssForCausalLM", "OpenAIPrivacyFilterForTokenClassification"
LLAMA4_ARCHITECTURES = "Llama4ForCausalLM", "Llama4ForConditionalGeneration"
# The model types whose attention and MoE layers are those of vLLM's DeepSeek-V2 and V3.
DEEPSEEK_MODEL_TYPES = "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2"
GATED_DELTA_ARCHITECTURES = (
    "Qwen3NextForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
# The most query tokens of one request that the NPU's operator for MLA takes.
NPU_MLA_QUERY_TOKENS = 16
SCORING_KEYS = (
    "scoring_func",
    "score_func",
    "score_function",
    "router_score_func",
    "moe_router_activation",
)


def get_config_value(model: ModelConfig, *keys: str) -> Any:
    """Return the first true value that the text model's config has for `keys`, or None."""
    return next(filter(None, (getattr(model.hf_text_config, key, None) for key in keys)), None)


def is_gpt_oss(model: ModelConfig) -> bool:
    """Return whether vLLM runs the model with GPT-OSS's layers, which have sinks and MoE biases."""
    return model.architecture in GPT_OSS_ARCHITECTURES


def uses_alibi(model: ModelConfig) -> bool:
    """Return whether attention has ALiBi slopes."""
    return bool(model.uses_alibi) or model.architecture == "Step1ForCausalLM"


def list_layer_shapes(model: ModelConfig) -> list[ModelArchitectureConfig]:
    """Return the config of each layer if they differ, and otherwise the one that all have."""
    shape = model.model_arch_config
    return [shape[index] for index in range(len(shape.per_layer_overrides or [None]))]


def has_backend_for_head_sizes(config: VllmConfig) -> bool:
    """Return whether the attention settings are those that vLLM gives a model with two head sizes.

    For Gemma 4 it sets FlashAttention 4 or its Triton backend on any platform, as a user would.
    """
    attention = config.attention_config
    choice = attention.backend and attention.backend.name, attention.flash_attn_version
    head_sizes = {shape.head_size for shape in list_layer_shapes(config.model_config)}
    return len(head_sizes) > 1 and choice in ((None, 4), ("TRITON_ATTN", None))


def has_other_value_size(model: ModelConfig) -> bool:
    """Return whether attention other than MLA has value heads of another size than its keys."""
    value_size = get_config_value(model, "v_head_dim")
    is_latent = get_config_value(model, "kv_lora_rank")
    return not is_latent and value_size not in (None, model.get_head_size())


def has_recurrent_state(model: ModelConfig) -> bool:
    """Return whether any layer is a state-space or linear-attention layer."""
    return model.is_hybrid or model.is_attention_free


def has_gated_delta_layers(model: ModelConfig) -> bool:
    """Return whether the model's recurrent layers are Qwen's Gated DeltaNet."""
    return model.architecture in GATED_DELTA_ARCHITECTURES


def has_other_recurrent_state(model: ModelConfig) -> bool:
    """Return whether the model has recurrent layers of any other kind."""
    return has_recurrent_state(model) and not has_gated_delta_layers(model)


def has_fp8_cache(config: VllmConfig) -> bool:
    """Return whether the KV cache is in FP8 with static scales."""
    return config.cache_config.cache_dtype in FP8_CACHE_DTYPES


def has_other_cache_dtype(config: VllmConfig) -> bool:
    """Return whether the KV cache is quantised in a way that the fused KV write cannot store."""
    if has_fp8_cache(config) or has_cache_scheme(config):
        return bool(config.model_config and config.model_config.use_mla)
    return config.cache_config.cache_dtype not in UNQUANTIZED_CACHE_DTYPES


def has_weighted_input(model: ModelConfig) -> bool:
    """Return whether the router's weights scale the experts' input instead of their output."""
    is_llama4 = model.architecture in LLAMA4_ARCHITECTURES
    return is_llama4 or bool(get_config_value(model, "moe_apply_router_weight_on_input"))


def has_clamped_swiglu(model: ModelConfig) -> bool:
    """Return whether the experts of any layer clamp their SwiGLU, other than as in gpt-oss."""
    if is_gpt_oss(model):
        return False
    layer_limits = get_config_value(model, "swiglu_limits") or ()
    return bool(get_config_value(model, "swiglu_limit")) or any(layer_limits)


def has_other_scores(model: ModelConfig) -> bool:
    """Return whether the router scores experts with a function other than softmax or sigmoid."""
    return get_config_value(model, *SCORING_KEYS) not in (None, "softmax", "sigmoid")


def uses_sparse_mla(model: ModelConfig) -> bool:
    """Return whether an indexer selects the tokens that MLA attends to, as in DeepSeek-V3.2."""
    return model.use_mla and hasattr(model.hf_text_config, "index_topk")


def uses_other_mla(model: ModelConfig) -> bool:
    """Return whether dense MLA runs in model code that is not known to need no GPU kernels."""
    is_deepseek = model.hf_text_config.model_type in DEEPSEEK_MODEL_TYPES
    return model.use_mla and not is_deepseek and not uses_sparse_mla(model)


def has_connector_for_other_layout(config: VllmConfig) -> bool:
    """Return whether a KV connector would get anything but keys and values of a single shape."""
    if not (config.kv_transfer_config and config.model_config):
        return False
    draft = getattr(config.speculative_config, "draft_model_config", None)
    models = list(filter(None, (config.model_config, draft)))
    shapes = {
        (model.get_num_kv_heads(config.parallel_config, shape), shape.head_size)
        for model in models
        for shape in list_layer_shapes(model)
    }
    return len(shapes) > 1 or any(m.use_mla or has_recurrent_state(m) for m in models)


def uses_weight_offloading(config: VllmConfig) -> bool:
    """Return whether any weights stay in host memory."""
    offload = config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)


def uses_moe_data_parallelism(config: VllmConfig) -> bool:
    """Return whether data-parallel engines share MoE layers. Otherwise they are independent."""
    return config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe


def exceeds_npu_draft_padding(config: VllmConfig) -> bool:
    """Return whether a draft decode may have more padding rows than the NPU's null block has slots.

    Each data-parallel engine of an MoE model pads it to the largest request count among them.
    """
    return (
        classify_speculation(config) in ("eagle", "mtp")
        and config.num_speculative_tokens > 1
        and config.scheduler_config.max_num_seqs > 128
        and uses_moe_data_parallelism(config)
    )


def uses_external_data_parallelism(config: VllmConfig) -> bool:
    """Return whether data-parallel ranks count in `world_size`, as with `external_launcher`."""
    parallel = config.parallel_config
    stage_size = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    return parallel.world_size > stage_size * parallel.pipeline_parallel_size


def has_npu_graph_conflict(config: VllmConfig) -> bool:
    """Return whether graphs are on while a variable keeps torch_npu from capturing or replaying."""
    is_set = os.getenv("TASK_QUEUE_ENABLE") == "2" or os.getenv("ASCEND_LAUNCH_BLOCKING") == "1"
    return is_set and bool(config.compilation_config.cudagraph_mode)


def get_max_decode_tokens(config: VllmConfig) -> int:
    """Return the most query tokens of a decoding request, in the target or in a draft model."""
    if not (speculative := config.speculative_config):
        return 1
    return 1 + speculative.num_speculative_tokens + speculative.max_num_new_slots_for_drafting


def exceeds_npu_mla_queries(config: VllmConfig) -> bool:
    """Return whether a decoding request has more query tokens than the NPU's MLA takes."""
    return get_max_decode_tokens(config) > NPU_MLA_QUERY_TOKENS and config.model_config.use_mla


def uses_mtp_variant(config: VllmConfig) -> bool:
    """Return whether MTP has a speculator other than vLLM's plain one, and kernels of its own."""
    if classify_speculation(config) != "mtp":
        return False
    return not config.speculative_config.speculator_config.speculator_class.endswith(
        ".MTPSpeculator"
    )


def uses_gpu_speculation_option(config: VllmConfig) -> bool:
    """Return whether an option of speculative decoding selects kernels that only GPUs have."""
    return (speculative := config.speculative_config) is not None and bool(
        speculative.rejection_sample_method != "standard"
        or speculative.enable_adaptive_verification
        or speculative.draft_lm_head_quantization
        or speculative.attention_backend
        or speculative.moe_backend not in (None, "auto")
    )


def classify_speculation(config: VllmConfig) -> str | None:
    """Return the code of the feature table's row for the speculative method, or None without one.

    N-grams need no model, and MTP layers are of the target's kind, so its rows cover them. Any
    other draft must be unquantised and have plain attention.
    """
    if not (speculative := config.speculative_config):
        return None
    code, draft = SPECULATION_CODES.get(speculative.method), speculative.draft_model_config
    if code is None or speculative.kv_cache_dtype not in (None, *UNQUANTIZED_CACHE_DTYPES):
        return "other_speculation"
    is_plain = not (draft.quantization or draft.use_mla or has_recurrent_state(draft))
    return code if is_plain or code in ("ngram", "mtp") else "other_speculation"

"""The LoRA deployments that need vLLM's own LoRA kernels, as predicates for the feature table."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm import envs

from vllm_plugin.features.predicates import has_recurrent_state

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# No MoE block has a module of one of these names.
NON_EXPERT_MODULES = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "embed_tokens", "lm_head"}


def targets_experts(config: VllmConfig) -> bool:
    """Return whether adapters may change a router, a routed expert or a shared expert."""
    if config.lora_config is None or not config.model_config.is_moe:
        return False
    targets = config.lora_config.target_modules
    return targets is None or any(t.rpartition(".")[2] not in NON_EXPERT_MODULES for t in targets)


def targets_other_layers(config: VllmConfig) -> bool:
    """Return whether a layer bypasses its linear layers, or a rank cannot report a failed load."""
    if config.lora_config is None:
        return False
    model = config.model_config
    is_pipelined = config.parallel_config.pipeline_parallel_size > 1
    is_pooling = model.runner_type == "pooling"
    return model.use_mla or has_recurrent_state(model) or is_pooling or is_pipelined


def uses_other_options(config: VllmConfig) -> bool:
    """Return whether an option needs sharded adapters, several dtypes, streams or encoders."""
    if (lora := config.lora_config) is None:
        return False
    model = config.model_config
    # vLLM may not have resolved the name to a dtype yet.
    lora_dtype = str(lora.lora_dtype).removeprefix("torch.")
    return bool(
        lora.fully_sharded_loras
        or lora.enable_tower_connector_lora
        or envs.VLLM_LORA_ENABLE_DUAL_STREAM
        or lora_dtype not in ("auto", str(model.dtype).removeprefix("torch."))
        or (model.runner_type == "generate" and model.head_dtype != model.dtype)
    )

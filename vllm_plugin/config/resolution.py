"""Choose the compilation pipeline and adapt `CompilationConfig` to it, while vLLM builds it."""

import dataclasses
from collections.abc import Collection

from vllm.config import CompilationConfig, CompilationMode, PassConfig, VllmConfig
from vllm.config.compilation import DynamicShapesConfig
from vllm.config.utils import is_runtime_default

from vllm_plugin.config import BACKEND, COMPILE_SIZE_LISTS, ResolvedSettings, parsing, sizes
from vllm_plugin.log import logger
from vllm_plugin.ops import ATTENTION_OP, GATED_DELTA_OP, LATENT_ATTENTION_OP

# The flags of `pass_config` whose fusion one of the plugin's rules performs.
RULE_BY_PASS_FLAG = {
    "fuse_rope_kvcache": "rope_kv_write",
    "fuse_qk_norm_rope_kvcache": "qk_norm_rope_kv_write",
    "enable_qk_norm_rope_fusion": "qk_norm_rope_kv_write",
    "fuse_allreduce_rms": "all_reduce_norm",
}
PIECEWISE_SETTINGS = *COMPILE_SIZE_LISTS, "splitting_ops", "cache_dir", "debug_dump_path"


def is_compilation_enabled(config: VllmConfig) -> bool:
    """Return whether any pipeline will compile the model."""
    return _get_compilation_mode(config) != CompilationMode.NONE


def _get_compilation_mode(config: VllmConfig) -> CompilationMode:
    """Return the compilation mode, or the default that vLLM will fill in."""
    mode = config.compilation_config.mode
    if not is_runtime_default(mode):
        return mode
    return CompilationMode.VLLM_COMPILE if config.optimization_level else CompilationMode.NONE


def resolve_settings(
    config: VllmConfig, device_fallback_reason: str | None, overwritten_flags: Collection[str]
) -> ResolvedSettings:
    """Validate the settings, choose the pipeline, and update `config` for it.

    Args:
        config: A config without vLLM's defaults, so that a user's values can be told from them.
        device_fallback_reason: Why the device needs vLLM's own pipeline, if it does.
        overwritten_flags: The flags of `pass_config` that the user enabled and vLLM disabled.
    """
    compilation, parallel = config.compilation_config, config.parallel_config
    if isinstance(config.additional_config, dict):
        parsing.check_top_level_keys(config.additional_config)
    # Only the CPU needs the count, and `local_world_size` can raise with no local engine.
    is_cpu = config.device_config.device_type == "cpu"
    num_engines = max(parallel.data_parallel_size_local, 1)
    settings = ResolvedSettings(
        **vars(parsing.parse_user_settings(config)),
        fallback_reason=get_fallback_reason(config, device_fallback_reason),
        has_default_graph_mode=is_runtime_default(compilation.cudagraph_mode)
        and not compilation.splitting_ops,
        ranks_on_host=parallel.local_world_size * num_engines if is_cpu else 0,
    )
    if compilation.cudagraph_num_of_warmups not in (0, 1):
        raise ValueError("Leave cudagraph_num_of_warmups unset: vLLM always warms up once.")
    if compilation.fast_moe_cold_start:
        raise ValueError("Leave fast_moe_cold_start unset: vLLM always disables it.")
    sizes.normalize_sizes(config)
    if reason := settings.fallback_reason:
        logger.info("vllm-splice falls back to vLLM's own pipeline: %s.", reason)
    if (mode := _get_compilation_mode(config)) != CompilationMode.VLLM_COMPILE:
        for name in PIECEWISE_SETTINGS:
            if getattr(compilation, name):
                logger.warning("%s has no effect in compilation mode %s.", name, mode.name)
    for name in overwritten_flags:
        if reason or name not in RULE_BY_PASS_FLAG:
            logger.warning("pass_config.%s has no effect: vLLM lacks it on this device.", name)
    if reason:
        if compilation.backend == BACKEND:
            compilation.backend = "inductor"
        # In breakable graphs, the rule `linear` still controls the LM head.
        if settings.disabled_rules and not compilation.use_breakable_cudagraph:
            logger.warning("splice.disabled_rules has no effect: no rule runs in this pipeline.")
        return settings
    # Rules match vLLM's IR ops, which appear in the graph only with these two settings.
    compilation.ir_enable_torch_wrap = True
    if not {"all", "none"} & set(compilation.custom_ops):
        compilation.custom_ops.append("none")
    rules = settings.disabled_rules | _get_rules_disabled_by_flags(config, overwritten_flags)
    if rules != settings.disabled_rules:
        # The section is parsed again whenever vLLM rebuilds the config.
        section = parsing.get_section(config) | {"disabled_rules": sorted(rules)}
        config.additional_config = config.additional_config | {"splice": section}
    _disable_vllm_fusions(compilation.pass_config)
    return dataclasses.replace(settings, disabled_rules=rules)


def add_attention_to_splitting_ops(config: VllmConfig) -> None:
    """Split at attention, which a piecewise graph would replay with an old batch's metadata."""
    compilation = config.compilation_config
    given = compilation.splitting_ops
    if compilation.backend != BACKEND or not compilation.cudagraph_mode.has_piecewise_cudagraphs():
        return
    model = config.model_config
    required = {LATENT_ATTENTION_OP if model and model.use_mla else ATTENTION_OP}
    if model and model.is_hybrid:
        required.add(GATED_DELTA_OP)
    if given and not required.issubset(given):
        logger.warning("Adding attention to splitting_ops: piecewise graphs cannot replay it.")
        compilation.splitting_ops = list(dict.fromkeys([*given, *compilation._attention_ops]))


def get_fallback_reason(config: VllmConfig, device_fallback_reason: str | None) -> str | None:
    """Return why vLLM's own pipeline is needed, or None. An unknown backend is a ValueError."""
    backend, mode = config.compilation_config.backend, _get_compilation_mode(config)
    if backend != BACKEND:
        if mode == CompilationMode.VLLM_COMPILE and backend not in ("inductor", "eager"):
            raise ValueError(
                f"Unknown backend {backend!r}. Leave it unset for vllm-splice, "
                'or set "inductor" or "eager" for vLLM\'s own pipeline.'
            )
        return f"backend is {backend!r}"
    if config.compilation_config.use_breakable_cudagraph:
        return device_fallback_reason or "vLLM runs it in breakable graphs, with no compiler"
    if mode != CompilationMode.VLLM_COMPILE:
        return f"the compilation mode is {mode.name}"
    if setting := _find_inductor_setting(config):
        return f"{setting} is set, which only that pipeline honours"
    return device_fallback_reason


def _find_inductor_setting(config: VllmConfig) -> str | None:
    """Return the first setting that the user gave and only vLLM's own pipeline implements."""
    compilation, defaults = config.compilation_config, CompilationConfig()
    given = {
        "inductor_passes": compilation.inductor_passes,
        "inductor_compile_config": compilation.inductor_compile_config
        != defaults.inductor_compile_config,
        "use_inductor_graph_partition": compilation.use_inductor_graph_partition,
        "compile_cache_save_format": compilation.compile_cache_save_format != "binary",
        "compile_mm_encoder": compilation.compile_mm_encoder,
        "dynamic_shapes_config": compilation.dynamic_shapes_config != DynamicShapesConfig(),
        "ir_enable_torch_wrap": compilation.ir_enable_torch_wrap is False,
        "kernel_config.ir_op_priority": any(vars(config.kernel_config.ir_op_priority).values()),
    }
    for field in dataclasses.fields(PassConfig):
        value, default = (getattr(c.pass_config, field.name) for c in (compilation, defaults))
        if field.name not in RULE_BY_PASS_FLAG:
            # A disabled pass needs no fallback: the plugin's pipeline runs none of vLLM's fusions.
            is_changed = bool(value) if is_runtime_default(default) else value != default
            given[f"pass_config.{field.name}"] = is_changed
    return next((name for name, is_given in given.items() if is_given), None)


def _get_rules_disabled_by_flags(config: VllmConfig, overwritten: Collection[str]) -> set[str]:
    """Return the rules for which the user set a flag of `pass_config` to False and none to True."""
    passes, flags = config.compilation_config.pass_config, RULE_BY_PASS_FLAG.items()
    enabled = {rule for flag, rule in flags if flag in overwritten or getattr(passes, flag)}
    disabled = set()
    for flag, rule in flags:
        if getattr(passes, flag) is False and rule not in enabled:
            message = "pass_config.%s is off, so the rule %s is too. Unset it to keep the rule."
            logger.warning(message, flag, rule)
            disabled.add(rule)
    return disabled


def _disable_vllm_fusions(passes: PassConfig) -> None:
    """Set every fusion flag to False, so that no piece compiled by Inductor runs vLLM's fusions.

    Left unset, `fuse_norm_quant` would default to True on CUDA for any backend but "inductor".
    """
    defaults = PassConfig()
    for field in dataclasses.fields(passes):
        if is_runtime_default(getattr(defaults, field.name)):
            setattr(passes, field.name, False)

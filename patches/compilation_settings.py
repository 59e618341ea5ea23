"""Detect the compilation settings that vLLM overwrites, and store the plugin's beside them.

Why: `PassConfig` sets a flag to False where vLLM has no such pass for the device, before any
platform hook can read it, although one of the plugin's rules may perform that fusion. `VllmConfig`
likewise replaces `use_breakable_cudagraph` from an environment variable. The validator of
`cudagraph_mode` raises a bare KeyError for an unknown name.
Delete when: a platform decides which passes it supports, vLLM honours or stops accepting
`use_breakable_cudagraph`, and the validator raises ValueError.
"""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, NoReturn

from vllm_plugin.patches import wrap_function

if TYPE_CHECKING:
    from vllm.config import PassConfig, VllmConfig

    from vllm_plugin.config import ResolvedSettings

TARGET_MODULE = "vllm.config.compilation"


class _ModeNames(dict[str, object]):
    """An enum's member map that lists the valid names when a lookup fails."""

    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(f"cudagraph_mode is {name!r}. Valid values: {', '.join(self)}.")


def attach_resolved_settings(vllm_config: VllmConfig, settings: ResolvedSettings) -> None:
    """Make `config.get_resolved_settings(vllm_config)` return `settings`.

    Why: the record must reach every process that the config reaches, and stay out of its hash. vLLM
    pickles the config and rebuilds `VllmConfig` in the engine process and for a draft model, but
    keeps the `CompilationConfig` instance. Its hash covers only dataclass fields.
    Delete when: `VllmConfig` has an unhashed field for a platform's own state.
    """
    vllm_config.compilation_config.splice_settings = settings


def has_resolved_settings(vllm_config: VllmConfig) -> bool:
    """Return whether `vllm_config` has a record attached, as it does when vLLM rebuilds it."""
    return hasattr(vllm_config.compilation_config, "splice_settings")


def get_overwritten_flags(passes: PassConfig) -> list[str]:
    """Return the flags that the user set to True and the constructor of `passes` set to False."""
    return passes.overwritten_flags


@functools.cache
def apply_patch() -> None:
    """Make `PassConfig` record overwritten flags, and `CUDAGraphMode` name an invalid value."""
    from vllm.config.compilation import CUDAGraphMode, PassConfig

    @wrap_function(PassConfig, "__post_init__")
    def post_init(passes: PassConfig) -> None:
        enabled = [name for name, value in vars(passes).items() if value is True]
        post_init.__wrapped__(passes)
        # No VllmConfig exists yet, so `ResolvedSettings` cannot hold this.
        passes.overwritten_flags = [name for name in enabled if not getattr(passes, name)]

    # `resolve_settings` logs this by the flag's name, once it knows whether a rule replaces it.
    logging.getLogger(TARGET_MODULE).addFilter(
        lambda record: not str(record.msg).endswith("The fusion will be disabled.")
    )
    # Pydantic has compiled the validator into its schema. It looks the name up in this mapping.
    CUDAGraphMode._member_map_ = _ModeNames(CUDAGraphMode._member_map_)


@functools.cache
def check_breakable_cudagraph() -> None:
    """Make `VllmConfig` raise ValueError if it overwrites the user's `use_breakable_cudagraph`."""
    from vllm.config import VllmConfig

    @wrap_function(VllmConfig, "_maybe_enable_breakable_cudagraph")
    def resolve_breakable(config: VllmConfig) -> bool:
        given = config.compilation_config.use_breakable_cudagraph
        resolved = resolve_breakable.__wrapped__(config)
        if given not in (None, resolved):
            raise ValueError(
                "use_breakable_cudagraph cannot be honoured: vLLM reads it only from the "
                f"environment. Set VLLM_USE_BREAKABLE_CUDAGRAPH={int(given)} instead."
            )
        return resolved

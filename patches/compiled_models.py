"""Serve Qwen3.5 on CUDA with vLLM's compiled model classes, if the plugin's pipeline applies.

Why: on CUDA, vLLM registers uncompiled classes for these architectures and runs them in breakable
graphs, where no fusion rule can apply. It turns compilation off before any platform hook runs, and
it caches each architecture's class for the process.
Delete when: a platform can choose between a model's implementations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from unittest.mock import patch

from vllm_plugin.patches import wrap_function

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

TARGET_MODULE = "vllm.config.vllm"
UNCOMPILED_MODULE = "vllm.models.qwen3_5"
COMPILED_MODULE = "vllm.model_executor.models.qwen3_5"
ARCHITECTURES = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)


def has_compiled_class(model: ModelConfig) -> bool:
    """Return whether `model` is one of `ARCHITECTURES`, and no other package has registered it."""
    registered = model.registry.models.get(model.architecture)
    module_name = getattr(registered, "module_name", None)
    is_vllm_class = module_name in (UNCOMPILED_MODULE, COMPILED_MODULE)
    return model.architecture in ARCHITECTURES and is_vllm_class


def apply_patch(prefers_compilation: Callable[[VllmConfig], bool]) -> None:
    """Make breakable graphs no longer the default of a config for which `prefers_compilation`."""
    from vllm.config.vllm import VllmConfig

    @wrap_function(VllmConfig, "_uses_breakable_cudagraph_by_default")
    def is_breakable(config: VllmConfig) -> bool:
        return is_breakable.__wrapped__(config) and not prefers_compilation(config)


@contextmanager
def register_compiled_class(model: ModelConfig) -> Iterator[None]:
    """Make vLLM resolve the architecture of `model` to its compiled class, within the block."""
    from vllm.model_executor.model_loader import utils

    name = model.architecture
    with patch.dict(model.registry.models), patch.dict(utils._MODEL_ARCH_BY_HASH, clear=True):
        model.registry.register_model(name, f"{COMPILED_MODULE}:{name}")
        yield

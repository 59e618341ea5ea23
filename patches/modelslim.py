"""Detect a ModelSlim checkpoint while vLLM builds a model's config, and let torch_npu cast to NZ.

Why: vLLM detects quantisation only from config.json, which says nothing in such a checkpoint, and
calls no platform hook with the model's config before it has chosen the method. torch_npu ignores a
cast to NZ unless a process-wide option allows it.
Delete when: vLLM lets a quantisation config claim a checkpoint by one of its files, and an explicit
`npu_format_cast` needs no option.
"""

from collections.abc import Callable
from typing import Any

from vllm_plugin.patches import wrap_function

TARGET_MODULE = "vllm.config.model"


def apply_patch(detect_checkpoint: Callable[[Any], None]) -> None:
    """Make each `ModelConfig` call `detect_checkpoint` before it resolves `quantization`."""
    from vllm.config.model import ModelConfig

    @wrap_function(ModelConfig, "_verify_quantization")
    def verify_quantization(model_config: Any) -> None:
        detect_checkpoint(model_config)
        verify_quantization.__wrapped__(model_config)


def allow_internal_formats() -> None:
    """Let `npu_format_cast` produce NZ tensors in this process."""
    import torch_npu

    torch_npu.npu.config.allow_internal_format = True

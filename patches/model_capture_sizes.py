"""Keep the CPU's and the NPU's own default capture sizes for gpt-oss.

Why: vLLM sets this model's capture sizes to 83 that suit a GPU, on every device, and before any
platform hook could tell them from the user's.
Delete when: it takes them from the platform's `get_cudagraph_capture_defaults`.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING
from unittest.mock import patch

from vllm_plugin.patches import wrap_function

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@functools.cache
def apply_patch() -> None:
    """Make gpt-oss's config hook see a capture size as given, so that it sets none."""
    from vllm.model_executor.models.config import GptOssForCausalLMConfig

    @wrap_function(GptOssForCausalLMConfig, "verify_and_update_config")
    def update_config(vllm_config: VllmConfig) -> None:
        with patch.object(vllm_config.compilation_config, "max_cudagraph_capture_size", 0):
            update_config.__wrapped__(vllm_config)

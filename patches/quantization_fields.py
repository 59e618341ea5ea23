"""Check a checkpoint's `quantization_config` before vLLM parses it.

Why: vLLM computes with some fields before it validates them, so `bits: 0` is a ZeroDivisionError,
and it ignores others. It does so before any platform hook that has the config.
Delete when: `Platform.verify_quantization` receives the model's config.
"""

from collections.abc import Callable
from typing import Any

from vllm_plugin.patches import wrap_function

TARGET_MODULE = "vllm.model_executor.model_loader.weight_utils"


def apply_patch(check_fields: Callable[[dict[str, Any]], None]) -> None:
    """Make `get_quant_config` call `check_fields` first, if config.json has the section."""
    from vllm.model_executor.model_loader import weight_utils

    @wrap_function(weight_utils, "get_quant_config")
    def get_quant_config(model_config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(fields := model_config.model_arch_config.quantization_config, dict):
            check_fields(fields)
        return get_quant_config.__wrapped__(model_config, *args, **kwargs)

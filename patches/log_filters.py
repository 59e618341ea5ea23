"""Filter vLLM's log records about a float32 checkpoint and about a custom scheduler.

Why: vLLM's one line, "Downcasting torch.float32 to torch.bfloat16.", names neither the checkpoint
nor the option, and its loader then warns of the same cast for every weight. It also warns that any
scheduler but its own may be slow or incompatible, as if a user had set it.
Delete when: vLLM's loader does not warn about the cast that `--dtype` requested, and a platform can
select a scheduler without a warning.
"""

import functools
import logging

import torch


@functools.cache
def apply_patch(*scheduler_names: str) -> None:
    """Add the filters. `scheduler_names` are the qualified names of the plugin's schedulers."""
    hidden = [(name,) for name in scheduler_names]
    logging.getLogger("vllm.config.scheduler").addFilter(lambda log: log.args not in hidden)
    logging.getLogger("vllm.config.model").addFilter(_rewrite_downcast_message)
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_repeated_downcast)


def _rewrite_downcast_message(record: logging.LogRecord) -> bool:
    """Make vLLM's downcast message name the checkpoint and `--dtype`. Keep every record."""
    if record.msg == "Downcasting %s to %s.":
        from vllm.platforms import current_platform

        record.msg = "The checkpoint's dtype is %s, and it is served in %s."
        if torch.float32 in current_platform.supported_dtypes:
            record.msg += " Set --dtype float32 to keep its precision."
    return True


def _is_not_repeated_downcast(record: logging.LogRecord) -> bool:
    """Return False for a per-weight warning about the cast that has already been logged."""
    if not str(record.msg).startswith("Attempted to load weight %s with dtype %s into"):
        return True
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    # A float32 weight in a 16-bit checkpoint is a cast that nothing has reported yet.
    if config is None or config.model_config.hf_config.dtype not in (None, torch.float32):
        return True
    return tuple(record.args or ())[1:] != (torch.float32, config.model_config.dtype)

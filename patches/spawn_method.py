"""Make vLLM start its workers with `spawn`, by setting its environment variable.

Why: a process that has initialised the NPU cannot fork workers, and vLLM tests only CUDA and XPU.
Delete when: vLLM asks the platform whether its device is initialised.
"""

import os

from vllm_plugin.log import logger


def force_spawn() -> None:
    """Set VLLM_WORKER_MULTIPROC_METHOD to `spawn`, with a warning if that changes it."""
    if os.environ.get(name := "VLLM_WORKER_MULTIPROC_METHOD") != "spawn":
        logger.warning("Setting %s to spawn: this process has initialised the NPU.", name)
        os.environ[name] = "spawn"

"""The plugin's logger."""

import logging

# A child of vLLM's logger, so that it follows vLLM's format and level.
logger = logging.getLogger("vllm.splice")

"""Replace entries in vLLM's tables of FP8 linear kernels while a model is constructed.

Why: `register_linear_kernel` can only append a kernel, at a lower priority than vLLM's own.
Delete when: `register_linear_kernel` takes a priority.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from vllm.model_executor.kernels import linear
from vllm.platforms import current_platform


@contextmanager
def replace_fp8_kernels(*replacements: type) -> Iterator[None]:
    """Make vLLM select each of `replacements` for its class of that name, inside the block."""
    platform = current_platform._enum
    by_name = {replacement.__name__: replacement for replacement in replacements}
    with ExitStack() as stack:
        for table in linear._POSSIBLE_FP8_KERNELS, linear._POSSIBLE_FP8_BLOCK_KERNELS:
            kernels = [by_name.get(each.__name__, each) for each in table.get(platform, [])]
            stack.enter_context(patch.dict(table, {platform: kernels}))
        yield

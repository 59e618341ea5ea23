"""Validate the token counts in `CompilationConfig`: compile sizes, endpoints and capture sizes."""

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_plugin.config import CAPTURE_SIZE_LISTS, COMPILE_SIZE_LISTS
from vllm_plugin.log import logger


def normalize_sizes(config: VllmConfig) -> None:
    """Convert `compile_sizes` to integers, and raise ValueError for a size that is out of range."""
    compilation = config.compilation_config
    limit = config.scheduler_config.max_num_batched_tokens
    if compilation.compile_sizes:
        # `-cc.compile_sizes+ 8,16` gives strings, which the field's type accepts.
        compilation.compile_sizes = [
            int(size) if isinstance(size, str) and size.strip().isdecimal() else size
            for size in compilation.compile_sizes
        ]
    for name in COMPILE_SIZE_LISTS + CAPTURE_SIZE_LISTS:
        for size in getattr(compilation, name) or []:
            is_alias = name == "compile_sizes" and size == "cudagraph_capture_sizes"
            if not is_alias and (not isinstance(size, int) or size < 1):
                raise ValueError(f"{name} holds {size!r}; sizes must be integers of 1 or more.")
    sizes, endpoints = compilation.compile_sizes or [], compilation.compile_ranges_endpoints or []
    if too_large := [size for size in sizes if isinstance(size, int) and size > limit]:
        raise ValueError(f"compile_sizes holds {too_large}, above max_num_batched_tokens={limit}.")
    if too_large := [endpoint for endpoint in endpoints if endpoint > limit]:
        logger.warning(
            "compile_ranges_endpoints holds %s, above max_num_batched_tokens=%d: "
            "the last range ends at the limit instead.",
            too_large,
            limit,
        )
    if 1 in endpoints and limit > 1:
        logger.info("The range endpoint 1, which vLLM drops, is compiled as the size 1.")
        compilation.compile_sizes = [*sizes, 1]


def warn_of_padded_sizes(config: VllmConfig, max_padding_tokens: float) -> None:
    """Log the `compile_sizes` that never occur because vLLM pads batches to a capture size.

    Args:
        config: A config whose capture sizes vLLM has already resolved.
        max_padding_tokens: The most tokens by which the platform pads a batch.
    """
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.NONE:
        return
    captured = compilation.cudagraph_capture_sizes
    padded_up_to = compilation.max_prefill_cudagraph_capture_tokens or 0
    sizes = compilation.compile_sizes or []
    padded = (n for n in sizes if any(0 < size - n <= max_padding_tokens for size in captured))
    if unreachable := sorted(n for n in padded if n < padded_up_to and n not in captured):
        logger.warning(
            "compile_sizes %s cannot occur, because batches are rounded up to a captured size%s. "
            "Sizes that work: %s, and any above %d.",
            unreachable,
            " and to whole speculative steps" if config.speculative_config else "",
            captured,
            padded_up_to,
        )

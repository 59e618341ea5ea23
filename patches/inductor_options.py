"""Set vLLM's pass context and IR op priorities while Inductor compiles a piece.

Why: vLLM's Inductor passes read both from globals, which only its own backend sets.
Delete when: vLLM's pass manager takes the compile range and the priorities as arguments.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform


@contextmanager
def use_vllm_passes(config: VllmConfig, start: int, end: int) -> Iterator[dict[str, Any]]:
    """Yield Inductor's options for `start` to `end` tokens. Their passes work only in the block."""
    from vllm.compilation.compiler_interface import set_inductor_config
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.config.utils import Range
    from vllm.utils.import_utils import resolve_obj_by_qualname

    passes = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
    passes.configure(config)
    options = dict(config.compilation_config.inductor_compile_config)
    options[current_platform.pass_key] = passes
    compile_range = Range(start, end)
    set_inductor_config(options, compile_range)
    with pass_context(compile_range), IrOpPriorityConfig.with_default(["native"]).set_priority():
        yield options

"""Compile with Inductor the pieces in which the fusion rules left enough pointwise ops."""

import json
import os
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin.compiler import inductor_archive
from vllm_plugin.compiler.cache.keys import hash_data
from vllm_plugin.compiler.trace import Hints
from vllm_plugin.fx.nodes import get_graph_writes, get_storages, is_unfused_pointwise
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec, get_free_symbols, get_value, map_sizes
from vllm_plugin.log import logger
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.patches.inductor_options import use_vllm_passes
from vllm_plugin.ranges import TokenRange

# A piece that runs once per step is compiled only if it has more unfused pointwise ops than this.
MAX_UNFUSED_OPS = 32
# Inductor leaves these out of its portable settings.
_CUSTOM_PASSES = (
    "pre_grad_custom_pass",
    "joint_custom_pre_pass",
    "joint_custom_post_pass",
    "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass",
)


def should_compile(graph: Graph, repeat_count: int, hints: Hints) -> bool:
    """Return whether compiling a piece that runs `repeat_count` times is safe and profitable."""
    if sum(map(is_unfused_pointwise, graph.nodes)) <= (0 if repeat_count > 1 else MAX_UNFUSED_OPS):
        return False
    inputs = graph.find_nodes(op="placeholder")
    values = tuple(map(get_value, inputs))
    if None in values or not get_free_symbols(values) <= hints.keys():
        return False
    # Inductor would treat two views of one buffer as separate tensors.
    written = get_graph_writes(graph)
    return all(sum(storage in get_storages(node) for node in inputs) <= 1 for storage in written)


def compile_piece(
    module: GraphModule, compile_range: TokenRange, hints: Hints, config: VllmConfig
) -> tuple[Callable[..., Any], bytes | None]:
    """Compile `module` with vLLM's passes and lowerings, in a new shape environment.

    Returns:
        The compiled function, and its archive for `load_archive`, or None if it cannot be cached.
    """
    from torch._inductor.compile_fx import compile_fx

    hints = {**hints, NUM_TOKENS: compile_range.end}
    mode, inputs, symbols = _create_fake_inputs(module.graph, hints)
    with (
        inductor_archive.collect_artifacts() as artifacts,
        use_vllm_passes(config, *compile_range) as options,
        torch._guards.tracing(torch._guards.TracingContext(mode)),
    ):
        compiled: Any = compile_fx(module, inputs, config_patches=options)
    if any(size.node.expr.is_number for size in symbols):
        raise RuntimeError(f"Inductor specialised {compile_range=!s} to its example size.")
    if envs.VLLM_DISABLE_COMPILE_CACHE:
        return compiled, None
    try:
        return compiled, inductor_archive.serialize_archive(module, compiled, artifacts)
    except Exception as error:
        logger.info("Range %s: an Inductor piece cannot be cached: %s", compile_range, error)
        return compiled, None


def get_cache_factors(config: VllmConfig, kernels: KernelSet) -> dict[str, object]:
    """Return what an archive depends on, besides its graph, inputs, range and package versions.

    The C++ compiler is left out, because loading needs none.
    """
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    assert kernels.get_inductor_target is not None
    settings = inductor_config.save_config_portable()
    del settings["cpp.cxx"]
    settings |= {name: getattr(inductor_config, name) for name in _CUSTOM_PASSES}
    # A single size, because only those take vLLM's autotuning switches.
    with use_vllm_passes(config, start=1, end=1) as options:
        passes = options.pop(current_platform.pass_key).uuid()
    variables = sorted(filter(_is_compiler_option, os.environ))
    return {
        "passes": passes,
        "inductor_compile_config": _hash_settings(options),
        "inductor_config": _hash_settings(settings),
        "autograd_config": _hash_settings(autograd_config.save_config_portable()),
        "environment": " ".join(f"{name}={os.environ[name]}" for name in variables),
        "default_dtype": str(torch.get_default_dtype()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        **kernels.get_inductor_target(),
    }


def get_matmul_precision(matmul: Any) -> str:
    """Return the float32 precision of `matmul`, one of `torch.backends`, with "none" as "ieee".

    The two are equivalent, but setting the default changes the value from one to the other.
    """
    return "ieee" if matmul.fp32_precision == "none" else matmul.fp32_precision


def _is_compiler_option(name: str) -> bool:
    """Return whether an environment variable configures Inductor or Triton, and is not a path."""
    is_path = "CACHE" in name or name.endswith(("_DIR", "_PATH")) or os.sep in os.environ[name]
    return name.startswith(("TORCHINDUCTOR_", "TRITON_")) and not is_path


def _hash_settings(settings: Mapping[str, Any]) -> str:
    def describe_value(value: Any) -> Any:
        if hasattr(value, "uuid"):
            return str(value.uuid())
        if isinstance(value, Set):
            return sorted(map(str, value))
        # The repr of a function contains its address.
        return getattr(value, "__qualname__", None) or str(value)

    return hash_data(json.dumps(settings, sort_keys=True, default=describe_value))


def _create_fake_inputs(graph: Graph, hints: Hints) -> tuple[Any, list[Any], list[Any]]:
    """Return a fake tensor mode, a fake value for each input of `graph`, and their symbols."""
    from torch._dynamo.source import LocalSource
    from torch._library.fake_class_registry import maybe_to_fake_obj
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    shape_env = ShapeEnv()
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    values = tuple(get_value(node) for node in graph.find_nodes(op="placeholder"))
    symbols = {}
    for symbol in sorted(get_free_symbols(values), key=str):
        hint, source = hints[symbol], LocalSource(symbol.name)
        fresh = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        symbols[symbol] = shape_env.create_symintnode(fresh, hint=hint, source=source)

    def create_fake(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            with mode:
                return torch.empty_strided(
                    value.shape, value.stride, dtype=value.dtype, device=value.device
                )
        return value if isinstance(value, int | torch.SymInt) else maybe_to_fake_obj(mode, value)

    values = map_sizes(values, lambda size: sympy_interp(PythonReferenceAnalysis, symbols, size))
    return mode, [create_fake(value) for value in values], list(symbols.values())

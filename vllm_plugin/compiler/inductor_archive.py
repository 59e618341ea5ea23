"""Serialise what Inductor compiles into an archive of bytes, and load such archives.

torch serialises the generated Python, AOTAutograd's wrappers and the Triton binaries. The archive
adds what torch expects to find on disk: the C++ libraries and the autotuning results.
"""

import copy
import functools
import pickle
import platform
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule

from vllm_plugin.compiler.cache.encoding import find_local_reference
from vllm_plugin.compiler.cache.keys import hash_data
from vllm_plugin.compiler.cache.scratch import get_scratch_directory
from vllm_plugin.patches import compile_caches


@dataclass
class Artifacts:
    """The files of one Inductor compilation.

    Attributes:
        directory: Inductor's private cache directory.
        libraries: The path of each C++ kernel's shared library, by kernel name.
    """

    directory: Path
    libraries: dict[str, Path] = field(default_factory=dict)


@contextmanager
def collect_artifacts() -> Iterator[Artifacts]:
    """Yield the artifacts of the Inductor compilation in the block, for `serialize_archive`."""
    artifacts = Artifacts(_create_cache_directory())

    def get_cpp_kernel(argument_types: Sequence[str], source: str) -> Any:
        kernel = _compile_cpp_kernel(tuple(argument_types), source)
        artifacts.libraries[_hash_kernel(argument_types, source)] = Path(kernel.__self__.__file__)
        return kernel

    with (
        compile_caches.isolate_inductor(artifacts.directory, get_cpp_kernel),
        compile_caches.redirect_precompiled_headers(get_scratch_directory()),
        compile_caches.configure_cpp_builds(),
    ):
        yield artifacts


def serialize_archive(module: GraphModule, compiled: Any, artifacts: Artifacts) -> bytes:
    """Return the archive of `compiled`, which is Inductor's output for `module`.

    Raises ValueError if loading the archive might not give the same function.
    """
    from torch._inductor import config

    # The cache key has only the names of such objects.
    if reference := find_local_reference(module.graph):
        raise ValueError(f"its graph contains {reference}")
    for node in module.graph.nodes:
        if _is_inlined_third_party_code(node.target):
            raise ValueError(f"Inductor inlines a copy of {node.name}, whose source may change")
    if config.cpp_wrapper:
        raise ValueError("cpp_wrapper=True would compile Inductor's C++ wrapper at each load")
    libraries = {name: path.read_bytes() for name, path in artifacts.libraries.items()}
    autotune_results = {
        str(path.relative_to(artifacts.directory)): path.read_bytes()
        for path in artifacts.directory.glob("*/*.best_config")
    }
    entry = _strip_paths(compiled.serialize(), artifacts.directory)
    return pickle.dumps((entry, libraries, autotune_results, get_host_factors()))


def load_archive(archive: bytes) -> Callable[..., Any]:
    """Return the compiled function in `archive`, without running a compiler.

    The archive is code, so it must be trusted. Raises ValueError if its C++ kernels were compiled
    for a different host.
    """
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    entry, libraries, autotune_results, host = pickle.loads(archive)
    if libraries:
        # A piece on an accelerator may contain host code too, and its key does not cover the host.
        if host != get_host_factors():
            raise ValueError(f"Its C++ kernels were compiled for another host: {host}.")
        # A process must request AMX from Linux. During a compilation, Inductor's ISA probe does.
        torch.cpu._init_amx()
    directory = _create_cache_directory()
    for name, data in autotune_results.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(data)

    def get_cpp_kernel(argument_types: Sequence[str], source: str) -> Any:
        name = _hash_kernel(argument_types, source)
        path = directory / f"{name}.so"
        if not path.exists():  # Rewriting a mapped library would crash the process.
            path.write_bytes(libraries[name])
        return CppPythonBindingsCodeCache._load_library(str(path), name).kernel

    with compile_caches.isolate_inductor(directory, get_cpp_kernel):
        return deserialize_bundled_cache_entry(entry)


def get_host_factors() -> dict[str, str | int | bool]:
    """Return what C++ kernels depend on. They use -march=native and a fixed thread count."""
    capabilities = torch.cpu.get_capabilities()
    return {
        "cpu": f"{platform.machine()} {capabilities.get('cpu_name')}",
        "cpu_features": " ".join(sorted(name for name, has in capabilities.items() if has is True)),
        "cpu_vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "libc": " ".join(platform.libc_ver()),
        "python_abi": sysconfig.get_config_var("SOABI"),
    }


def _create_cache_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="inductor-", dir=get_scratch_directory()))


def _hash_kernel(argument_types: Sequence[str], source: str) -> str:
    return hash_data("\0".join((*argument_types, source)))


@functools.cache
def _compile_cpp_kernel(argument_types: tuple[str, ...], source: str) -> Any:
    """Compile a kernel once. Ranges share kernels, and a new directory clears Inductor's memo."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(argument_types, source)


def _is_inlined_third_party_code(target: Any) -> bool:
    """Return whether Inductor inlines Python for `target` that torch's version does not cover."""
    if isinstance(target, OpOverloadPacket):
        return any(_is_inlined_third_party_code(getattr(target, n)) for n in target.overloads())
    if isinstance(target, OpOverload):
        return target.namespace != "aten" and target._can_decompose()
    package = (getattr(target, "__module__", None) or "builtins").partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def _strip_paths(entry: Any, directory: Path) -> Any:
    """Return AOTAutograd's cache `entry` without debug strings and paths of this process."""
    graph = copy.copy(entry.compiled_fw.result)
    graph.source_code = graph.source_code.replace(f"# kernel path: {directory}/", "# kernel path: ")
    graph.runnable_graph_str = graph.inductor_post_grad_graph_str = ""
    graph.cache_linemap = graph.inductor_provenance_stack_traces_str = None
    # A pickled autotuner would read and write its old directory. A new one finds the same binary.
    graph._triton_bundle = replace(graph._triton_bundle, static_autotuners=[])
    forward = replace(entry.compiled_fw, result=graph)
    return replace(entry, compiled_fw=forward, aot_forward_graph_str=None)

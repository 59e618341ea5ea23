"""Generate the code of one compile range, or load it from the cache.

The code is straight-line Python, which is readable and runs in another process.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch.fx import Graph, GraphModule
from vllm.utils.torch_utils import LayerName

from vllm_plugin.compiler import inductor
from vllm_plugin.compiler.cache.code import CodeFile, Function
from vllm_plugin.compiler.cache.encoding import SerializationError, get_import_name
from vllm_plugin.compiler.cache.index import RangeEntry
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.split import Split
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.fx.values import get_value, iter_tensor_specs
from vllm_plugin.log import logger
from vllm_plugin.ranges import TokenRange


class GraphSource:
    """The Python source of `graph`.

    Attributes:
        text: A module that defines `forward(self, *inputs)`. `self` holds the graph's attributes.
        unimportable_globals: The globals of `text` that exist only in this process, by name.
    """

    def __init__(self, graph: Graph, label: str) -> None:
        code = graph.python_code("self")
        identifiers = set(re.findall(r"\w+", code.src))
        used = {name: value for name, value in code.globals.items() if name in identifiers}
        imports = {name: _format_import(name, value) for name, value in used.items()}
        self.unimportable_globals = {name: used[name] for name in used if imports[name] is None}
        lines = [line for line in imports.values() if line]
        # With `label`, graphs of equal text but different globals get different files.
        if self.unimportable_globals:
            lines.append(f"# {label} is given {', '.join(self.unimportable_globals)}.")
        self.text = "\n".join([*lines, "", code.src.strip(), ""])


def _format_import(name: str, value: Any) -> str | None:
    """Return the statement that imports `value` as `name`, or None if there is none."""
    if isinstance(value, ModuleType):
        line, imported = f"import {value.__name__}", value.__name__
    elif value is math.inf or value is math.nan:
        line, imported = f"from math import {value}", str(value)
    else:
        try:
            module, imported = get_import_name(value).split(":")
        except SerializationError:
            return None
        if "." in imported:
            return None
        line = f"from {module} import {imported}"
    return line if imported == name else f"{line} as {name}"


@dataclass
class RangeCode:
    """A range's index entry, with the code that it names loaded into this process.

    Attributes:
        files: The Python files of the pieces and of the stitching graph, by name.
        inductor_functions: The code that Inductor compiled, by the name of the piece's file.
        is_cacheable: Whether another process could import every global that the files use.
    """

    entry: RangeEntry
    files: dict[str, CodeFile] = field(default_factory=dict)
    inductor_functions: dict[str, Function] = field(default_factory=dict)
    is_cacheable: bool = True


def load_range_code(session: CompileSession, entry: RangeEntry | None) -> RangeCode | None:
    """Return the cached code of `entry`, or None if the entry or one of its files is missing."""
    if entry is None:
        return None
    code = RangeCode(entry)
    with session.report.time_phase("cache"):
        for name in dict.fromkeys([*entry.pieces.values(), entry.model]):
            if (file := session.files.load(name)) is None:
                return None
            code.files[name] = file
            if name in entry.compiled:
                if (function := session.files.load_compiled(file)) is None:
                    return None
                code.inductor_functions[name] = function
    return code


class RangeCodeGenerator:
    """Generates the code of one range, and completes its `entry` with the names of the files."""

    def __init__(
        self, session: CompileSession, trace: Trace, compile_range: TokenRange, entry: RangeEntry
    ) -> None:
        self._session = session
        self._trace = trace
        self._range = compile_range
        self._code = RangeCode(entry)

    def generate_code(self, split: Split) -> RangeCode:
        """Generate one file for each distinct piece of `split`, and one for its stitching graph."""
        entry = self._code.entry
        sources = {name: GraphSource(piece.graph, name) for name, piece in split.pieces.items()}
        keys = {
            name: (sources[name].text, _get_signature(piece.graph), _get_alias_groups(piece.graph))
            for name, piece in split.pieces.items()
        }
        repeat_counts = Counter(keys.values())
        file_names: dict[object, str] = {}
        for name, piece in split.pieces.items():
            if (key := keys[name]) not in file_names:
                file_names[key] = self._add_piece(piece.graph, sources[name], repeat_counts[key])
            entry.pieces[name] = file_names[key]
            entry.inputs[name] = " ".join(piece.input_names)
        entry.model = self._add_file("model", GraphSource(split.stitching_graph, "model")).name
        entry.buffers = split.buffers
        attributes = split.stitching_graph.find_nodes(op="get_attr")
        entry.constants = sorted({node.target.partition(".")[0] for node in attributes})
        return self._code

    def dump_code(self, fused_module: GraphModule) -> None:
        """Write `fused_module` and the generated files under `debug_dump_path`, if that is set."""
        if root := self._session.config.compile_debug_dump_path():
            directory = root / f"splice_range_{self._range}"
            directory.mkdir(parents=True, exist_ok=True)
            (directory / "fused_graph.py").write_text(fused_module.code)
            for file in self._code.files.values():
                (directory / file.path.name).write_bytes(file.path.read_bytes())

    def _add_file(self, kind: str, source: GraphSource, header: str = "") -> CodeFile:
        file = self._session.files.add(kind, header + source.text, source.unimportable_globals)
        self._code.files[file.name] = file
        self._code.is_cacheable &= not source.unimportable_globals
        return file

    def _add_piece(self, graph: Graph, source: GraphSource, repeat_count: int) -> str:
        """Add the file of one distinct piece, and return its name."""
        has_inductor = self._session.passes.target.kernels.get_inductor_target is not None
        hints, header = self._trace.shapes.hints, ""
        if uses_inductor := has_inductor and inductor.should_compile(graph, repeat_count, hints):
            # Unlike the Python, Inductor's code is specialised, so these belong in the file's key.
            header = f"# Inductor compiles this for {self._range} tokens, and these inputs:\n"
            header += "".join(f"#   {value}\n" for value in _get_signature(graph))
            header += f"# Their tensors' storages: {_get_alias_groups(graph)}\n"
        file = self._add_file("piece", source, header)
        was_compiled = uses_inductor and self._add_inductor_function(graph, file)
        if file.is_new or was_compiled:
            self._session.report.record_build("piece")
        return file.name

    def _add_inductor_function(self, graph: Graph, file: CodeFile) -> bool:
        """Load or compile Inductor's code for the piece in `file`. Return True on a cache miss."""
        session, trace = self._session, self._trace
        with session.report.time_phase("cache"):
            function = cached_function = session.files.load_compiled(file)
        if function is None:
            with session.report.time_phase("inductor"):
                logger.info("Range %s: compiling %s with Inductor.", self._range, file.path.name)
                function, archive = inductor.compile_piece(
                    GraphModule(trace.root, graph), self._range, trace.shapes.hints, session.config
                )
                if archive is not None:
                    session.files.add_compiled(file, archive)
        self._code.inductor_functions[file.name] = function
        self._code.entry.compiled.append(file.name)
        return cached_function is None


def _get_signature(graph: Graph) -> tuple[Any, ...]:
    """Return the description of each input, with one placeholder value for all layer names."""
    values = map(get_value, graph.find_nodes(op="placeholder"))
    return tuple("a layer" if isinstance(value, LayerName) else value for value in values)


def _get_alias_groups(graph: Graph) -> tuple[int, ...]:
    """Return a number for each input tensor, which is equal for those that may share memory."""
    values = tuple(map(get_value, graph.find_nodes(op="placeholder")))
    numbers: dict[object, int] = {}
    return tuple(
        numbers.setdefault(spec.storage, len(numbers)) for spec in iter_tensor_specs(values)
    )

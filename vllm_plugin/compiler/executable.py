"""Link the generated code of one compile range into callables for the whole model."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any

from vllm_plugin.capture.piecewise import CapturedPiece, StaticBuffer
from vllm_plugin.compiler.codegen import RangeCode
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.ranges import TokenRange
from vllm_plugin.report import RangeReport


@dataclass
class Executable:
    """The whole model for one compile range.

    Attributes:
        direct: The stitching graph, calling each piece itself.
        piecewise: The stitching graph, capturing or replaying a device graph for each piece.
        num_pieces: The number of device graphs that each piecewise capture size takes.
        matches: The rewrite count of each rule.
    """

    direct: Callable[..., Any]
    piecewise: Callable[..., Any]
    report: RangeReport
    num_pieces: int
    matches: dict[str, int]


def link_executable(
    session: CompileSession, trace: Trace, compile_range: TokenRange, code: RangeCode
) -> Executable:
    """Bind the stitching graph of `code` to its pieces, its buffers and the trace's constants."""
    entry, graphs = code.entry, session.graphs
    functions = {name: MethodType(file.forward, trace.root) for name, file in code.files.items()}
    compiled = {name: graphs.make_capturable(run) for name, run in code.inductor_functions.items()}
    pieces = {name: compiled.get(file, functions[file]) for name, file in entry.pieces.items()}
    direct = pieces | dict.fromkeys(entry.buffers, lambda tensor: tensor)
    captured = {name: StaticBuffer() for name in entry.buffers} | {
        name: CapturedPiece(piece, entry.inputs[name].split(), graphs, session.config, session)
        for name, piece in pieces.items()
    }
    constants = {name: getattr(trace.root, name) for name in entry.constants}
    forward = code.files[entry.model].forward
    return Executable(
        direct=MethodType(forward, SimpleNamespace(**constants, **direct)),
        piecewise=MethodType(forward, SimpleNamespace(**constants, **captured)),
        report=RangeReport(
            *compile_range,
            matches=entry.matches,
            declined=dict(entry.declined),
            layer=dict(zip(("before", "after"), entry.layer, strict=True)),
            code=[str(file.path) for file in code.files.values()],
        ),
        num_pieces=len(pieces),
        matches=entry.matches,
    )

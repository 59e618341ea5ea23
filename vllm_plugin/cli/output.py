"""The result and error types of the subcommands, and helpers that format their output."""

import argparse
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MISSING_MODEL = "MODEL is required: a directory, or a name on the Hugging Face Hub."


class CommandError(Exception):
    """The command cannot run. The user sees only the message, and the exit code is 2."""


class Result(NamedTuple):
    """The result of a subcommand.

    Attributes:
        data: What is printed with `--json`.
        text: What is printed otherwise.
        succeeded: False if a check failed, which makes the exit code 1.
    """

    data: Any
    text: str
    succeeded: bool = True


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that untrusted names cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return a plain-text table with left-aligned columns."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_megabytes(num_bytes: int) -> str:
    """Return `num_bytes` as text such as "1.5 MB"."""
    return f"{num_bytes / 1e6:.1f} MB"


def parse_output_path(text: str) -> Path:
    """Return `text` as a writable path. As an argparse type, it fails before any long work."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write the file {text}")
    return path


def parse_seconds(text: str) -> float:
    """Return `text` as a finite number above 0. This is an argparse type."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return seconds


def render_template(name: str, path: Path, **values: Any) -> None:
    """Render the Jinja template `name` to `path`. All `values` are escaped, as untrusted input."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader(__package__)
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = jinja.get_template(name).render(values)
    path.write_text(page, encoding="utf-8", errors="replace")  # JSON can hold lone surrogates.

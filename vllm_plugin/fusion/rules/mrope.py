"""The rule for M-RoPE's cosines and sines. The pass manager merges the calls of all layers."""

from collections.abc import Callable

import torch

from vllm_plugin.fusion.patterns import ANY, After, Call, Half, Number, OneOf, Pattern, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.ops import fused

_ROWS = Var("rows", Call("getitem", Var("table"), Var("positions")))
# Wraps the pattern for the first node of a selection.
_Start = Callable[[Pattern], Pattern]


def _match_interleaved(half: int, start: _Start) -> Pattern:
    """Return a pattern for vLLM's `apply_interleaved_rope` of one half of the rows."""
    x = Var(f"half_{half}", Half(half, _ROWS))
    pairs = Var(f"pairs_{half}", start(Call("arange", Number("num_pairs"), ANY)))
    result: Pattern = Call("getitem", x, 0)
    for axis, bound in (1, "height_bound"), (2, "width_bound"):
        mask = Call(
            "and", Call("eq", Call("mod", pairs, 3), axis), Call("lt", pairs, Number(bound))
        )
        result = Call("where", mask, Call("getitem", x, axis), result)
    return result


def _match_sections(half: int, start: _Start) -> Pattern:
    """Return a pattern that takes each of three sections of the columns from its own axis."""
    parts = Var(f"parts_{half}", start(Call("split", Half(half, _ROWS), Var("sections"), -1)))
    return Call("cat", [Call("getitem", Call("getitem", parts, i), i) for i in range(3)], -1)


def _match_cos_sin(match_half: Callable[[int, _Start], Pattern]) -> Pattern:
    """Return a pattern for the sines, whose first node follows the last of the cosines."""
    cos = Var("cos", match_half(0, lambda first: first))
    return match_half(1, lambda first: After(cos, first))


def _fuse_cos_sin(m: Match) -> Replacements:
    table, positions = m.get_spec(m["table"]), m.get_spec(m["positions"])
    require(len(table.shape) == 2 and table.is_contiguous, "layout: the table is not dense 2-D")
    require(positions.dtype == torch.int64, f"dtype: positions is {positions.dtype}, not int64")
    require(len(positions.shape) == 2 and positions.shape[0] == 3, "positions lacks three axes")
    require(positions.stride[1] == 1, "layout: the rows of positions are strided")
    if (sections := m["sections"]) is None:
        require(2 * m["num_pairs"] == m.get_width(m["table"]), "the masks are broadcast")
        bounds = [m["height_bound"], m["width_bound"]]
    else:
        is_list = isinstance(sections, list | tuple) and len(sections) == 3
        require(is_list and all(isinstance(n, int) for n in sections), "there are not 3 sections")
        bounds = [sections[0], sections[0] + sections[1]]
    require(all(isinstance(bound, int) for bound in bounds), "a section's bound is not an integer")
    cos, sin = m.fuse(fused.MROPE_COS_SIN, m["table"], m["positions"], *bounds, sections is None)
    return {m["cos"]: cos, m.root: sin}


_COS_SIN = OneOf(_match_cos_sin(_match_interleaved), _match_cos_sin(_match_sections))
# table[positions], with each column taken from one of the three rows of positions
RULES = (Rule("mrope_cos_sin", fused.MROPE_COS_SIN, _COS_SIN, _fuse_cos_sin),)

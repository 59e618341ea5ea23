"""The rule for the RoPE cosines and sines that the Transformers backend computes once per step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import (
    ANY,
    After,
    Bindings,
    Call,
    OneOf,
    Pattern,
    Var,
    either_order,
)
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fx.nodes import get_op_name
from vllm_plugin.ops import fused

_POSITIONS = Call("float", Call("getitem", Var("positions"), (..., None)))
_HALF = Var("half", either_order("mul", _POSITIONS, Var("inv_freq")))
_ANGLES = Var("angles", Call("cat", [_HALF, _HALF], -1))


class _Unconverted(Var):
    """Bind a node that no `to` converts, so that this never matches a part of `_match_table`."""

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of a Var if `value` is such a node."""
        if isinstance(value, Node) and "to" not in map(get_op_name, value.users):
            yield from super().match(value, bindings)


def _match_scaled(table: Pattern) -> Pattern:
    return either_order("mul", table, Var("scale"))


def _match_table(function: str) -> Pattern:
    """Return a pattern for `(function(angles) * scale).to(...)`, bound to the name `function`."""
    return Var(function, Call("to", _match_scaled(Call(function, _ANGLES)), ANY, ANY))


def _fuse_cos_sin(m: Match) -> Replacements:
    positions, inv_freq, result = map(m.get_spec, (m["positions"], m["inv_freq"], m.root))
    require(isinstance(m["scale"], int | float), "the cos_sin scale is not a constant")
    require(inv_freq.shape == (m.get_width(m["inv_freq"]),), "inv_freq is not one-dimensional")
    require(inv_freq.dtype == torch.float32, f"dtype: inv_freq is {inv_freq.dtype}, not float32")
    require(positions.dtype == torch.int64, f"dtype: positions is {positions.dtype}, not int64")
    require(result.dtype.is_floating_point, f"dtype: cos_sin is {result.dtype}")
    require(positions.is_contiguous and inv_freq.is_contiguous, "layout: an operand is strided")
    require(m.get_spec(m["cos"]).device == result.device == positions.device, "the devices differ")
    flat = replace(positions, shape=(positions.numel,), stride=(1,))
    args = m["inv_freq"], m.insert_reshape(m["positions"], flat), float(m["scale"]), result.dtype
    cos, sin = m.fuse(fused.ROPE_ANGLES, *args)
    return {m["cos"]: cos, m.root: sin}


_FLOAT32_COS = _Unconverted("cos", _match_scaled(Call("cos", _ANGLES)))
_COS_SIN = OneOf(
    After(_match_table("cos"), _match_table("sin")),
    # OLMo 2 does not convert them.
    _match_scaled(After(_FLOAT32_COS, Call("sin", _ANGLES))),
)
# cos(positions * inv_freq) and sin(positions * inv_freq)
RULES = (Rule("rope_angles", fused.ROPE_ANGLES, _COS_SIN, _fuse_cos_sin),)

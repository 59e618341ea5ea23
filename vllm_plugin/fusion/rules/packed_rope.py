"""The rule that moves a fused RoPE to a kernel which reads each token's cosines and sines."""

import operator
from dataclasses import replace

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import ANY, Call, Half, OneOf, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fx.nodes import get_arguments
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.rotary import RotaryOptions, unpack_rotary_arguments

_TABLE = Var("table")
# The two norm weights, the options and the layer name.
_LAST_OPERANDS = [ANY] * (len(RotaryOptions._fields) + 3)
_PATTERN = OneOf(
    *(
        Call("splice::rope_kv_write", ANY, ANY, ANY, *cos_sin_positions, *_LAST_OPERANDS)
        for cos_sin_positions in ((ANY, ANY, None), (Half(0, _TABLE), Half(1, _TABLE), ANY))
    )
)


def _gather_cos_sin(m: Match, positions: Node) -> list[Node]:
    """Return the two halves of the table's rows at `positions`."""
    table, width = m.get_spec(m["table"]), m.get_width(m["table"])
    spec = TensorSpec.from_shape((*m.get_spec(positions).shape, width), table.dtype, table.device)
    rows = m.insert_call(operator.getitem, (m["table"], positions), spec)
    half = replace(spec, shape=(spec.shape[0], width // 2))
    halves = slice(None, width // 2), slice(width // 2, None)
    return [m.insert_call(operator.getitem, (rows, (..., columns)), half) for columns in halves]


def _repeat_columns(m: Match, values: Node, width: int) -> Node:
    """Return `values` with `width` columns, which is as many as it has or twice as many."""
    if m.get_width(values) == width:
        return values
    spec = m.get_spec(values)
    result = TensorSpec.from_shape((spec.shape[0], width), spec.dtype, spec.device)
    return m.insert_call(torch.cat, ([values, values], -1), result)


def _fuse_packed_rope(m: Match) -> Replacements:
    arguments = get_arguments(m.root) or ()
    _, options = unpack_rotary_arguments(arguments)
    query, key, value, cos, sin, positions, *rest = arguments
    if m["table"]:
        require(positions is not None, "the table has no positions")
        cos, sin = _gather_cos_sin(m, positions)
    # The pass manager merges these nodes with those of the other layers.
    cos, sin = (_repeat_columns(m, values, options.rotary_dim) for values in (cos, sin))
    return {m.root: m.fuse(fused.PACKED_ROPE_KV_WRITE, query, key, value, cos, sin, None, *rest)}


# rope_kv_write(q, k, v), where the three are the columns of one projection
RULES = (Rule("packed_rope_kv_write", fused.PACKED_ROPE_KV_WRITE, _PATTERN, _fuse_packed_rope),)

"""The cosines and sines of M-RoPE, in which each pair of a head follows one of three positions."""

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import NUM_TOKENS, Arguments, CheckContext, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.rotary import draw_positions


def mrope_cos_sin(
    table: Tensor, positions: Tensor, height_bound: int, width_bound: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Return each token's cosines and sines, both `[tokens, pairs]`.

    Args:
        table: Contiguous, with each position's cosines and then its sines in a row.
        positions: int64 `[3, tokens]` with contiguous rows: time, height and width.
        height_bound, width_bound: The first pairs that follow these two axes. If `interleaved`,
            pair `i` follows axis `i % 3` below that axis's bound, and time from there on.
    """
    cos, sin = table.chunk(2, -1)
    pairs = torch.arange(cos.shape[1], device=table.device)
    axes = (pairs >= height_bound).long() + (pairs >= width_bound)
    if interleaved:
        axes = pairs % 3 * (pairs < torch.where(pairs % 3 == 1, height_bound, width_bound))
    rows = positions[axes].T.contiguous()
    return cos.gather(0, rows), sin.gather(0, rows)


def _draw_table_positions(arguments: Arguments, context: CheckContext) -> None:
    draw_positions(arguments, context, limit=len(arguments["table"]))


MROPE_COS_SIN = FusedOp(
    "mrope_cos_sin",
    mrope_cos_sin,
    lambda table, positions, *_: [((positions.shape[1], table.shape[1] // 2), table.dtype)] * 2,
    CheckSpec(
        (Sample((99, 64)), Sample((3, NUM_TOKENS), torch.int64), 30, 27, True),
        _draw_table_positions,
    ),
)

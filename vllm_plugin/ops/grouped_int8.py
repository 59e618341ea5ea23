"""The matmul of int8 rows, in groups that each have their own int8 or int4 weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_plugin.ops import check_spec, int8
from vllm_plugin.ops.check_spec import NUM_TOKENS, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, QuantScheme, describe_like

# A kernel for int4 weights subtracts this from each activation, to split it into two int4 values.
ACTIVATION_SHIFT = 8


class GroupedWeights(NamedTuple):
    """Symmetric weights with a scale for each output, for G groups, K inputs and N outputs.

    Attributes:
        weight: int8 `[G, K, N]`, or for int4 `[G, K, N / 2]` with even outputs in the low bits.
        weight_scale: `[G, N]` in `get_static_scale_dtype`, or for int4 `[G, 1, N]` as
            `encode_scale` returns it.
        correction: None for int8. For int4, float32 `[G, N]`: what `ACTIVATION_SHIFT` removes.
    """

    weight: Tensor
    weight_scale: Tensor
    correction: Tensor | None


def encode_scale(scale: Tensor) -> Tensor:
    """Return an int64 tensor with the float32 bits of `scale` in each low word."""
    return scale.float().view(torch.int32).long()


def decode_scale(scale: Tensor) -> Tensor:
    """Return `scale` in float32. It is floating-point, or as `encode_scale` returns it."""
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()


def unpack_int4(packed: Tensor) -> Tensor:
    """Return the two int4 values of each byte of `packed` in float32, along its last dimension."""
    values = packed.float()  # The NPU has no vector kernel for shifts.
    return torch.stack(((values + 8) % 16 - 8, (values / 16).floor()), dim=-1).flatten(-2)


def create_grouped_weights(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> GroupedWeights:
    """Return the operands for a model in `dtype`, from float32 `scale` of shape `[G, N]`.

    `weight` holds int4 values if it has N / 2 columns.
    """
    if weight.shape[-1] == scale.shape[-1]:
        return GroupedWeights(weight, scale.to(int8.get_static_scale_dtype(dtype)), None)
    sums = torch.stack([unpack_int4(matrix).sum(0) for matrix in weight])
    return GroupedWeights(weight, encode_scale(scale).unsqueeze(1), ACTIVATION_SHIFT * sums * scale)


def grouped_int8_linear(
    x: Tensor,
    token_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    correction: Tensor | None,
    counts: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return the scaled product of each group of consecutive rows of `x` and its weight.

    `GroupedWeights` describes the weights. `counts` (int64) has each group's row count, or is None
    for one group. A kernel may overwrite `x`.
    """
    outputs = []
    sizes = [len(x)] if counts is None else counts.tolist()
    for group, (rows, scale) in enumerate(
        zip(x.split(sizes), token_scale.split(sizes), strict=True)
    ):
        if len(rows):
            matrix = weight[group] if correction is None else unpack_int4(weight[group])
            matrix_scale = decode_scale(weight_scale[group]).flatten()
            outputs.append(int8.int8_linear(rows, scale, matrix.t(), matrix_scale, None, dtype))
    return torch.cat(outputs)


def _complete_inputs(arguments: check_spec.Arguments, context: check_spec.CheckContext) -> None:
    """Derive the operands from random scales, and put the rows in the first and the last group."""
    weight, shape = arguments["weight"], arguments["weight_scale"].shape
    count, generator = shape.numel(), context.generator
    scale = check_spec.create_random_values(count, torch.float32, generator, int8.MIN_WEIGHT_SCALE)
    weights = create_grouped_weights(weight, scale.view(len(weight), -1), arguments["dtype"])
    arguments |= weights._asdict()
    if (counts := arguments["counts"]) is not None:
        row_count = len(arguments["x"])
        counts[0] = row_count // 3
        counts[-1] += row_count - row_count // 3


_INPUT = Sample((NUM_TOKENS, SAMPLE_WIDTH), torch.int8), Sample((NUM_TOKENS,), torch.float32)
_INT4_WEIGHTS = (
    Sample((3, SAMPLE_WIDTH, SAMPLE_WIDTH // 2), torch.int8),
    Sample((3, 1, SAMPLE_WIDTH), torch.int64),
    Sample((3, SAMPLE_WIDTH), torch.float32),
)
# A W4A8 layer calls it directly, so no rule produces it.
GROUPED_INT8_LINEAR = FusedOp(
    "grouped_int8_linear",
    grouped_int8_linear,
    lambda x, _scale, _weight, scale, *rest: [describe_like(x, scale.shape[-1], dtype=rest[-1])],
    CheckSpec(
        lambda dtype: (*_INPUT, *_INT4_WEIGHTS, Sample((3,), torch.int64), dtype),
        _complete_inputs,
        # The int4 kernel may round its two partial products to 16 bits.
        rtol=1e-2,
        decode_outputs=lambda arguments: {"x": None},
    ),
    mutated_parameters=("x",),
    scale_parameters={"token_scale": int8.MIN_INPUT_SCALE},
    quant_scheme=QuantScheme.INT8,
)

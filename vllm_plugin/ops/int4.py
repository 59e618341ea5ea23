"""The linear op for 4-bit weights and floating-point inputs, as in AWQ, GPTQ and W4A16.

A weight is `(value - zero_point) * scale`, with one scale and zero point for each output and group
of inputs. Each device keeps the values in the layout that its large-batch kernel needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import (
    SAMPLE_ROWS,
    SAMPLE_VECTOR,
    SAMPLE_WIDTH,
    Arguments,
    CheckContext,
    CheckSpec,
    Sample,
    create_random_values,
)
from vllm_plugin.ops.norms import RMS_NORM_SAMPLES
from vllm_plugin.ops.quantized_linear import (
    LinearEpilogue,
    LinearInput,
    create_tile_dims,
    define_linear_op,
)

VALUES_PER_WORD = 8
SYMMETRIC_ZERO_POINT = 8
TILED_LAYOUT, MACHETE_LAYOUT, MARLIN_LAYOUT = "tiled", "machete", "marlin"


class Int4Weight(NamedTuple):
    """A layer's contiguous tensors, for N outputs, K inputs and G groups.

    | `layout` | `weight`, int32 | `scales` | `zeros` |
    |---|---|---|---|
    | "tiled" | GPTQ's, as `[N / T, K / 8, T]` | `[N / T, G, T]` | uint8, as `scales` |
    | "machete" | `[K / 8, N]`, permuted | `[G, N]` | `-zero_point * scale`, as `scales` |
    | "marlin" | `[K / 16, 2 N]`, permuted | `[G, N]`, permuted | int32 `[G, N / 8]`, permuted |

    Attributes:
        zeros: None means `SYMMETRIC_ZERO_POINT`.
        input_order: For each of the K inputs, its column in the normalised rows. None means that
            they are in order.
    """

    weight: Tensor
    scales: Tensor
    zeros: Tensor | None
    input_order: Tensor | None
    layout: str

    def count_outputs(self, width: int) -> int:
        """Return N, for input rows of `width` columns."""
        input_count = width if self.input_order is None else self.input_order.shape[0]
        return math.prod(self.weight.shape) * VALUES_PER_WORD // input_count

    def dequantize(self) -> Tensor:
        """Return the weights in float32, as `[N, K]`."""
        values, scales, offsets = _UNPACKERS[self.layout](self)
        if offsets is None:
            offsets = -SYMMETRIC_ZERO_POINT * scales
        groups = values.reshape(*scales.shape, -1).float()
        return groups.mul_(scales[..., None]).add_(offsets[..., None]).flatten(1)


# The values in the order `[N, K]`. Then in float32 as `[N, G]`: the scales, and if there are zero
# points `-zero_point * scale`.
Unpacked = tuple[Tensor, Tensor, Tensor | None]


def _split_nibbles(words: Tensor) -> Tensor:
    """Return the 4-bit fields of the int32 `words` in a new last dimension, the lowest first."""
    pairs = words[..., None].view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def _unpack_tiled(packed: Int4Weight) -> Unpacked:
    scales = packed.scales.mT.flatten(0, 1).float()
    offsets = None if packed.zeros is None else packed.zeros.mT.flatten(0, 1) * -scales
    return _split_nibbles(packed.weight).transpose(1, 2), scales, offsets


def _unpack_machete(packed: Int4Weight) -> Unpacked:
    """Each word is one thread's operand of a tensor-core instruction, for 16 outputs by 16 inputs.

    In the index names, `n16` counts multiples of 16 outputs, and `k2` multiples of 2 inputs.
    """
    nibbles = _split_nibbles(packed.weight).view(-1, packed.scales.size(1) // 16, 8, 4, 4, 2, 2, 2)
    # From (k64, n16, n1, k2, k16, k1, k8, n8) to (n16, n8, n1, k64, k16, k8, k2, k1).
    values = nibbles.permute(1, 7, 2, 0, 4, 6, 3, 5)
    offsets = None if packed.zeros is None else packed.zeros.T.float()
    return values, packed.scales.T.float(), offsets


def restore_marlin_order(x: Tensor, is_grouped: bool) -> Tensor:
    """Return `x` with its last dimension in the order of the outputs.

    Args:
        is_grouped: True for zero points and for the scales of several groups. False for a bias
            and for the scales of a single group.
    """
    tiles = x.view(-1, 8, 8) if is_grouped else x.view(-1, 4, 4, 2)
    return tiles.transpose(1, 2).reshape(x.shape)


def _unpack_marlin(packed: Int4Weight) -> Unpacked:
    """The words are Machete's, but for the order of their nibbles and their order in memory."""
    group_count, output_count = packed.scales.shape
    nibbles = _split_nibbles(packed.weight).view(-1, output_count // 64, 8, 4, 4, 2, 2, 2)
    # From (k16, n64, n1, k2, n16, k1, n8, k8) to (n64, n16, n8, n1, k16, k8, k2, k1).
    values = nibbles.permute(1, 4, 6, 2, 0, 7, 3, 5)
    scales = restore_marlin_order(packed.scales, group_count > 1).T.float()
    if packed.zeros is None:
        return values, scales, None
    zero_points = _split_nibbles(packed.zeros).view(-1, 2, 4).mT.reshape(group_count, -1)
    return values, scales, restore_marlin_order(zero_points, is_grouped=True).T * -scales


_UNPACKERS: dict[str, Callable[[Int4Weight], Unpacked]] = {
    TILED_LAYOUT: _unpack_tiled,
    MACHETE_LAYOUT: _unpack_machete,
    MARLIN_LAYOUT: _unpack_marlin,
}


def int4_linear(inputs: LinearInput, packed: Int4Weight, epilogue: LinearEpilogue) -> Tensor:
    """Return the layer's output. In Marlin's layout the bias is permuted too."""
    rows = inputs.normalize()
    if packed.input_order is not None:
        rows = rows[..., packed.input_order]
    if packed.layout == MARLIN_LAYOUT and epilogue.bias is not None:
        epilogue = epilogue._replace(bias=restore_marlin_order(epilogue.bias, is_grouped=False))
    return epilogue.apply(rows @ packed.dequantize().T).to(inputs.x.dtype)


def _complete_inputs(arguments: Arguments, context: CheckContext) -> None:
    """Fill the integer tensors, and scale the weights down to those of an unquantised check."""
    generator, scales, zeros = context.generator, arguments["scales"], arguments["zeros"]

    def fill_words(words: Tensor) -> None:
        values = create_random_values(words.nbytes, torch.int8, generator)
        words.copy_(values.view(torch.int32).view(words.shape))

    fill_words(arguments["weight"])
    scales /= 8
    if zeros is not None and zeros.dtype == torch.int32:
        fill_words(zeros)
    elif zeros is not None:
        zeros.random_(0, 16, generator=generator)
        if zeros.is_floating_point():
            zeros *= -scales
    if (input_order := arguments["input_order"]) is not None:
        input_order.random_(0, arguments["x"].size(-1), generator=generator)


def create_int4_samples(*weight: object) -> tuple[object, ...]:
    """Return the op's samples, for the fields `weight` of a square `Int4Weight`."""
    return *RMS_NORM_SAMPLES, "rms", None, *weight, SAMPLE_VECTOR, None, False, SAMPLE_ROWS, 0.5


_WORDS = Sample((SAMPLE_WIDTH // 16, SAMPLE_WIDTH // VALUES_PER_WORD, 16), torch.int32)
_SCALES = Sample((SAMPLE_WIDTH // 16, 2, 16))
INT4_LINEAR = define_linear_op(
    "int4_linear",
    int4_linear,
    Int4Weight,
    CheckSpec(
        create_int4_samples(_WORDS, _SCALES, None, None, TILED_LAYOUT),
        _complete_inputs,
        output_dims=create_tile_dims("weight", "scales", "zeros"),
    ),
)

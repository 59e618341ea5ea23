"""The linear op for 8-bit integer weights that quantises its own input to 8 bits."""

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
)
from vllm_plugin.ops.definition import QuantScheme
from vllm_plugin.ops.int8 import MIN_INPUT_SCALE, MIN_WEIGHT_SCALE
from vllm_plugin.ops.norms import RMS_NORM_SAMPLES
from vllm_plugin.ops.quantized_linear import (
    TILE_OUTPUTS,
    LinearEpilogue,
    LinearInput,
    create_tile_dims,
    define_linear_op,
)


class W8A8Weight(NamedTuple):
    """A layer's contiguous tensors, for N outputs and K inputs.

    Attributes:
        weight: int8 `[N / T, K / 4, T, 4]`, in tiles of T outputs. K is padded to a multiple of 4.
        weight_scale: float32 `[N / T, T]`.
        input_scale: float32 `[1]`. None means that each token gets a scale that covers its range.
        input_zero_point: int32 `[1]`, for an asymmetric input with an `input_scale`.
        is_symmetric: Whether the input's zero point is 0.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    is_symmetric: bool

    def count_outputs(self, width: int) -> int:
        """Return N, which does not depend on the input's `width`."""
        return self.weight.shape[0] * self.weight.shape[2]

    def quantize_input(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 `rows` quantised, minus their zero point, and their scale."""
        tiny = torch.finfo(torch.float32).tiny
        zero_point: Tensor | int = 0 if self.input_zero_point is None else self.input_zero_point
        if self.input_scale is not None:
            scale = self.input_scale
        elif self.is_symmetric:
            scale = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=tiny)
        else:
            low, high = rows.amin(-1, True).clamp(max=0), rows.amax(-1, True).clamp(min=0)
            scale = ((high - low) / 255).clamp(min=tiny)
            zero_point = (-low / scale).round() - 128
        return ((rows / scale).round() + zero_point).clamp(-128, 127) - zero_point, scale


def w8a8_linear(inputs: LinearInput, packed: W8A8Weight, epilogue: LinearEpilogue) -> Tensor:
    """Return the layer's output."""
    rows, scale = packed.quantize_input(inputs.normalize())
    weight = packed.weight.transpose(1, 2).flatten(0, 1).flatten(1)[:, : rows.shape[-1]]
    product = rows @ weight.float().T * packed.weight_scale.flatten() * scale
    return epilogue.apply(product).to(inputs.x.dtype)


def _complete_inputs(arguments: Arguments, context: CheckContext) -> None:
    """Give a static input a zero point other than 0, if it has one."""
    if (zero_point := arguments["input_zero_point"]) is not None:
        zero_point.fill_(-37)


_TILES = SAMPLE_WIDTH // TILE_OUTPUTS
_WEIGHT = (
    Sample((_TILES, SAMPLE_WIDTH // 4, TILE_OUTPUTS, 4), torch.int8),
    Sample((_TILES, TILE_OUTPUTS), torch.float32),
)
_EPILOGUE = SAMPLE_VECTOR, None, False, SAMPLE_ROWS, 0.5
W8A8_LINEAR = define_linear_op(
    "w8a8_linear",
    w8a8_linear,
    W8A8Weight,
    CheckSpec(
        (*RMS_NORM_SAMPLES, "rms", None, *_WEIGHT, None, None, True, *_EPILOGUE),
        _complete_inputs,
        rtol=1e-2,  # After a norm, a few inputs may have been rounded the other way.
        output_dims=create_tile_dims("weight", "weight_scale"),
    ),
    scale_parameters={"input_scale": MIN_INPUT_SCALE, "weight_scale": MIN_WEIGHT_SCALE},
    quant_scheme=QuantScheme.INT8,
)

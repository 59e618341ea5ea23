"""Norms and activations that also quantise their result, for one of vLLM's matmuls.

Each matmul needs its own layout of the scales, so the ops fill tensors that the graph allocates.
Their last four parameters are those of `quantize_rows`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_plugin.ops.activations import act_mul
from vllm_plugin.ops.check_spec import (
    NUM_TOKENS,
    SAMPLE_ROWS,
    SAMPLE_VECTOR,
    SAMPLE_WIDTH,
    Arguments,
    CheckContext,
    CheckSpec,
    Sample,
)
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.fp8 import FP8_DTYPE, FP8_MAX, fp8_quantize
from vllm_plugin.ops.gated_attention import GATE_SAMPLES, sigmoid_mul
from vllm_plugin.ops.int8 import MIN_INPUT_SCALE
from vllm_plugin.ops.moe_layer import SCALE_BLOCK
from vllm_plugin.ops.norms import ADD_RMS_NORM_SAMPLES, add_norm, norm

# vLLM's lower bound on a group's largest magnitude, which keeps a group of zeros finite.
MIN_GROUP_MAXIMUM = 1e-10
# The columns that share a scale, in each scheme that has several scales for a row.
GROUP_SIZES = {"group": SCALE_BLOCK, "group_ue8m0": SCALE_BLOCK, "nvfp4": 16}
# The magnitude of each 3-bit E2M1 code. The fourth bit is the sign.
FP4_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
FP4_MAX = FP4_MAGNITUDES[-1]
# In these schemes a rounding of a scale changes all the values of its group, so the self-check
# compares the dequantised rows. Each tolerance is at least one step of the largest value.
DEQUANTIZED_RTOL = {"group_ue8m0": 1 / 8, "nvfp4": 0.4}


def round_up_scales(scales: Tensor) -> Tensor:
    """Return the least power of two that is at least each of the float32 `scales`."""
    return scales.double().log2().ceil().exp2().float()


def quantize_groups(rows: Tensor, is_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Return the float32 `rows` in FP8, and the scale of each `SCALE_BLOCK` columns."""
    groups = rows.unflatten(1, (-1, SCALE_BLOCK))
    scales = groups.abs().amax(2).clamp(min=MIN_GROUP_MAXIMUM) * (1 / FP8_MAX)
    scales = round_up_scales(scales) if is_ue8m0 else scales
    return (groups / scales[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1).to(FP8_DTYPE), scales


def quantize_rows(
    rows: Tensor, values: Tensor, scales: Tensor | None, input_scale: Tensor | None, scheme: str
) -> None:
    """Quantise the float32 `rows`, which are `[tokens, width]`, as vLLM's op for `scheme` does.

    Args:
        values: The contiguous output. For NVFP4, each byte has two columns, the first in its low
            four bits.
        scales: The output of the scales, if the matmul reads any. It is float32 `[tokens, groups]`
            with any strides, or for NVFP4 int32 words of FP8 scales in tiles of 128 x 4.
        input_scale: The static scale of "fp8" and "int8", without which each row gets its own.
            For NVFP4 it is the multiplier of all scales.
        scheme: "fp8", "int8", "nvfp4", or FP8 with a scale for each "group" of `SCALE_BLOCK`
            columns. "group_ue8m0" rounds that scale up to a power of two.
    """
    if scheme == "nvfp4":
        assert scales is not None and input_scale is not None
        _quantize_nvfp4(rows, values, scales, input_scale)
        return
    if scheme == "fp8":
        quantized, row_scales = fp8_quantize(rows, input_scale)
    elif scheme == "int8":
        row_scales = rows.abs().amax(1, keepdim=True) / 127 if input_scale is None else input_scale
        quantized = (rows / row_scales).nan_to_num().round().clamp(-128, 127)
    else:
        quantized, row_scales = quantize_groups(rows, scheme == "group_ue8m0")
    values.copy_(quantized)
    if scales is not None:
        scales.copy_(row_scales)


def _get_tiled_offsets(values: Tensor) -> Tensor:
    """Return the byte offset of each scale of the NVFP4 `values`, as `[tokens, groups]`."""
    num_groups = 2 * values.shape[1] // GROUP_SIZES["nvfp4"]
    row = torch.arange(len(values), device=values.device)[:, None]
    group = torch.arange(num_groups, device=values.device)
    tile = row // 128 * (num_groups // 4) + group // 4
    return tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + group % 4


def _quantize_nvfp4(rows: Tensor, values: Tensor, scales: Tensor, multiplier: Tensor) -> None:
    groups = rows.unflatten(1, (-1, GROUP_SIZES["nvfp4"]))
    group_scales = (groups.abs().amax(2) * multiplier / FP4_MAX).clamp(max=FP8_MAX).to(FP8_DTYPE)
    scales.view(torch.uint8).view(-1)[_get_tiled_offsets(values)] = group_scales.view(torch.uint8)
    scaled = (groups * multiplier / group_scales.float()[..., None]).nan_to_num(0, 0, 0).flatten(1)
    # A code is a concave function of its magnitude, with three linear parts.
    size = scaled.abs()
    codes = (2 * size).minimum(size + 2).minimum(size / 2 + 4).clamp(max=7).round()
    codes += 8 * (scaled < 0)
    values.copy_(codes[:, 0::2] + 16 * codes[:, 1::2])


def dequantize_groups(
    values: Tensor, scales: Tensor, input_scale: Tensor | None, scheme: str
) -> Tensor:
    """Return the float32 rows that `quantize_rows` has stored, for a scheme in `GROUP_SIZES`."""
    if scheme == "nvfp4":
        assert input_scale is not None
        offsets = _get_tiled_offsets(values)
        scales = scales.view(torch.uint8).view(-1)[offsets].view(FP8_DTYPE).float() / input_scale
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=values.device)
        codes = torch.stack([values % 16, values // 16], 2).flatten(1).long()
        values = torch.cat([magnitudes, -magnitudes])[codes]
    return values.float() * scales.repeat_interleave(GROUP_SIZES[scheme], 1)


def quantized_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    kind: str,
    bias: Tensor | None,
    factor: float,
    inner_weight: Tensor | None,
    sum_scale: Tensor | None,
    parallel: Tensor | None,
    normed: Tensor | None,
    residual_sum: Tensor | None,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
) -> None:
    """Quantise the result of `add_norm`, or without a `residual` that of `norm`.

    Args:
        normed: The contiguous output of the unquantised norm, if another op reads it.
        residual_sum: The contiguous output of the sum, if there is a `residual`.
    """
    if residual is None or residual_sum is None:
        rows = norm(x.float(), weight, eps, kind, bias)
    else:
        options = kind, bias, factor, inner_weight, sum_scale, parallel
        rows, exact_sum = add_norm(x.float(), residual, weight, eps, *options)
        residual_sum.copy_(exact_sum)
    if normed is not None:
        normed.copy_(rows)
    quantize_rows(rows, values, scales, input_scale, scheme)


def quantized_act_mul(
    x: Tensor,
    activation: str,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
) -> None:
    """Quantise the result of `act_mul`."""
    quantize_rows(act_mul(x.float(), activation), values, scales, input_scale, scheme)


def quantized_sigmoid_mul(
    x: Tensor,
    gate: Tensor,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
) -> None:
    """Quantise the result of `sigmoid_mul`, with all of a token's heads as one row."""
    quantize_rows(sigmoid_mul(x.float(), gate).flatten(1), values, scales, input_scale, scheme)


def _complete_inputs(arguments: Arguments, context: CheckContext) -> None:
    if arguments["scheme"] == "nvfp4":  # As calibrated for magnitudes up to 8.
        arguments["input_scale"].fill_(FP8_MAX * FP4_MAX / 8)


def _decode_outputs(arguments: Arguments) -> Arguments:
    if arguments["scheme"] not in DEQUANTIZED_RTOL:
        return {}
    *_, values, scales, input_scale, scheme = arguments.values()
    return {"values": dequantize_groups(values, scales, input_scale, scheme), "scales": None}


def _create_check(*samples: Any) -> CheckSpec:
    """Return the check of an op with these leading samples. Every GPU can convert to int8."""
    outputs = SAMPLE_ROWS._replace(dtype=torch.int8), Sample((NUM_TOKENS, 1), torch.float32)
    return CheckSpec(
        (*samples, *outputs, None, "int8"),
        _complete_inputs,
        rtol=lambda arguments: DEQUANTIZED_RTOL.get(arguments["scheme"], 0.0),
        decode_outputs=_decode_outputs,
    )


_define_op = partial(
    FusedOp,
    infer_outputs=lambda *_: [],
    mutated_parameters=("values", "scales"),
    scale_parameters={"scales": 1.0, "input_scale": MIN_INPUT_SCALE},
)
_NORM_OPTIONS = "offset_rms", None, 1.0, SAMPLE_VECTOR, None, None, SAMPLE_ROWS, SAMPLE_ROWS
QUANTIZED_NORM = _define_op(
    "quantized_norm",
    quantized_norm,
    check=_create_check(*ADD_RMS_NORM_SAMPLES, *_NORM_OPTIONS),
    mutated_parameters=("normed", "residual_sum", "values", "scales"),
)
QUANTIZED_ACT_MUL = _define_op(
    "quantized_act_mul",
    quantized_act_mul,
    check=_create_check(Sample((NUM_TOKENS, 2 * SAMPLE_WIDTH)), "silu"),
)
QUANTIZED_SIGMOID_MUL = _define_op(
    "quantized_sigmoid_mul", quantized_sigmoid_mul, check=_create_check(*GATE_SAMPLES)
)

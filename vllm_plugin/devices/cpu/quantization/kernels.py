"""The CPU's kernels for quantised linear layers.

Like those of `cpu/kernels.py`, they check layouts and read no tensor's values on the host.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cpu import check_sizes, native
from vllm_plugin.devices.cpu.operands import get_address, get_context, get_norm, get_rows
from vllm_plugin.devices.cpu.quantization.large_batches import (
    CHUNK_TILES,
    multiply_dequantized,
    normalize_rows,
    should_dequantize,
)
from vllm_plugin.ops import fused
from vllm_plugin.ops.int4 import TILED_LAYOUT, VALUES_PER_WORD, Int4Weight
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.quantized_linear import TILE_OUTPUTS, LinearEpilogue, LinearInput, pack_records
from vllm_plugin.ops.w8a8 import W8A8Weight

BYTES_PER_WORD = 4


def _get_unsupported_reason(
    inputs: LinearInput, packed: Any, epilogue: LinearEpilogue
) -> str | None:
    """Return why the kernels cannot take these records, whose tensors may be specs, or None."""
    if getattr(packed, "layout", TILED_LAYOUT) != TILED_LAYOUT:
        return f"the weight's layout is {packed.layout}, not {TILED_LAYOUT}"
    if epilogue.is_gated and packed.weight.shape[0] % 2:
        return f"the width of the gate is not a multiple of {TILE_OUTPUTS}"
    if epilogue.residual is None and epilogue.factor != 1:
        return "a factor needs a residual"
    return None


def _check_support(inputs: LinearInput, packed: Any, epilogue: LinearEpilogue) -> None:
    if reason := _get_unsupported_reason(inputs, packed, epilogue):
        raise ValueError(reason)


def _launch_linear(
    function: Callable[..., int],
    inputs: LinearInput,
    tile_count: int,
    epilogue: LinearEpilogue,
    weight_address: int | None,
    *format_arguments: native.Argument,
) -> Tensor:
    """Launch `function` with the arguments of `splice_linear`, followed by `format_arguments`."""
    x, width = inputs.x, tile_count * TILE_OUTPUTS
    out = x.new_empty(*x.shape[:-1], width >> epilogue.is_gated)
    native.launch_kernel(
        function,
        *get_context(x),
        math.prod(x.shape[:-1]),
        x.shape[-1],
        out.shape[-1],
        native.ACTIVATION_CODES[epilogue.activation],
        epilogue.is_gated,
        *get_rows(x, x.dtype, x.shape),
        *get_norm(*inputs),
        weight_address,
        get_address(epilogue.bias, x.dtype, width),
        epilogue.factor,
        *get_rows(epilogue.residual, x.dtype, out.shape),
        out.data_ptr(),
        *format_arguments,
    )
    return out


def _launch_dequantize(
    function: Callable[..., int], weight: Tensor, out: Tensor, *format_arguments: native.Argument
) -> None:
    """Launch `function` on tiles of `weight` whose layout is checked, to fill `out` of `[K, N]`."""
    addresses = weight.data_ptr(), out.data_ptr()
    native.launch_kernel(function, *get_context(out), *out.shape, *addresses, *format_arguments)


def int4_linear(inputs: LinearInput, packed: Int4Weight, epilogue: LinearEpilogue) -> Tensor:
    """Run `fused.INT4_LINEAR`."""
    _check_support(inputs, packed, epilogue)
    weight, scales, zeros, order, _ = packed
    input_count, group_count = inputs.x.shape[-1] if order is None else len(order), scales.shape[1]
    if not input_count or not group_count or input_count % (group_count * VALUES_PER_WORD):
        raise ValueError(f"{input_count=} is not {group_count=} multiples of {VALUES_PER_WORD}")
    words = len(weight), input_count // VALUES_PER_WORD, TILE_OUTPUTS
    groups, group_size = (len(weight), group_count, TILE_OUTPUTS), input_count // group_count
    library, address = native.load_library(), get_address(weight, torch.int32, *words)
    arguments = (
        input_count,
        group_size,
        get_address(scales, inputs.x.dtype, *groups),
        get_address(zeros, torch.uint8, *groups),
        get_address(order, torch.int32, input_count),
    )
    if not should_dequantize(inputs.x):
        return _launch_linear(
            library.splice_int4_linear, inputs, len(weight), epilogue, address, *arguments
        )

    def dequantize_tiles(tiles: slice, out: Tensor) -> None:
        addresses = scales[tiles].data_ptr(), None if zeros is None else zeros[tiles].data_ptr()
        _launch_dequantize(
            library.splice_int4_dequantize, weight[tiles], out, group_size, *addresses
        )

    rows = normalize_rows(inputs)
    rows = rows if order is None else rows.index_select(1, order)
    return multiply_dequantized(rows, len(weight), input_count, dequantize_tiles, epilogue)


def w8a8_linear(inputs: LinearInput, packed: W8A8Weight, epilogue: LinearEpilogue) -> Tensor:
    """Run `fused.W8A8_LINEAR`."""
    _check_support(inputs, packed, epilogue)
    weight, scales, input_scale, input_zero_point, is_symmetric = packed
    words = len(weight), cdiv(inputs.x.shape[-1], BYTES_PER_WORD), TILE_OUTPUTS, BYTES_PER_WORD
    library, address = native.load_library(), get_address(weight, torch.int8, *words)
    arguments = (
        get_address(scales, torch.float32, len(weight), TILE_OUTPUTS),
        get_address(input_scale, torch.float32, 1),
        get_address(input_zero_point, torch.int32, 1),
        is_symmetric and input_zero_point is None,
    )
    if not should_dequantize(inputs.x):
        return _launch_linear(
            library.splice_int8_linear, inputs, len(weight), epilogue, address, *arguments
        )

    def dequantize_tiles(tiles: slice, out: Tensor) -> None:
        _launch_dequantize(
            library.splice_int8_dequantize, weight[tiles], out, scales[tiles].data_ptr()
        )

    values, scale = packed.quantize_input(normalize_rows(inputs).float())
    rows, input_count = values.mul_(scale).to(inputs.x.dtype), words[1] * BYTES_PER_WORD
    return multiply_dequantized(rows, len(weight), input_count, dequantize_tiles, epilogue)


def _get_check_tiles(num_tokens: int) -> int:
    """Return the number of weight tiles that gives each thread several blocks, even with a gate."""
    if num_tokens > check_sizes.QUANTIZED_BLOCK_TOKENS:  # Threads divide the tokens too.
        return CHUNK_TILES + 2
    return 2 * torch.get_num_threads() * (check_sizes.QUANTIZED_BLOCK_TILES + 1)


def _create_kernel(run: Callable[..., Tensor], weight_type: type) -> Kernel:
    pack = partial(pack_records, weight_type)
    return Kernel(
        run,
        get_unsupported_reason=lambda *specs: _get_unsupported_reason(*pack(*specs)),
        check_tokens=check_sizes.QUANTIZED_TOKENS,
        check_outputs=_get_check_tiles,
    )


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels, which serve every token count."""
    return {
        fused.INT4_LINEAR: _create_kernel(int4_linear, Int4Weight),
        fused.W8A8_LINEAR: _create_kernel(w8a8_linear, W8A8Weight),
    }

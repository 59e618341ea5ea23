"""Large batches on processors whose matmul in torch is faster than the quantised kernels.

Those are processors with AMX, and those that run the portable kernels. The weight is dequantised
into one small buffer, a chunk of outputs at a time, and multiplied as an unquantised one would be.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_plugin.devices.cpu import kernels, native
from vllm_plugin.ops.quantized_linear import TILE_OUTPUTS, LinearEpilogue, LinearInput

# Up to these token counts, dequantising the weight would cost more than it saves.
MAX_PORTABLE_TOKENS, MAX_AMX_TOKENS = 8, 128
CHUNK_TILES = 64
_AMX_CAPABILITIES = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


def should_dequantize(x: Tensor) -> bool:
    """Return whether `multiply_dequantized` is the faster way to multiply the rows of `x`."""
    if x.dim() != 2:
        return False
    if native.get_active_isa() == "portable":
        return len(x) > MAX_PORTABLE_TOKENS
    capability = _AMX_CAPABILITIES.get(x.dtype, "")
    return len(x) > MAX_AMX_TOKENS and bool(torch.cpu.get_capabilities().get(capability))


def normalize_rows(inputs: LinearInput) -> Tensor:
    """Return the rows of `inputs` after their norm, if they have one, in their own dtype."""
    x, weight, *options = inputs
    return x if weight is None else kernels.norm(x, weight, *options)  # type: ignore[arg-type]


def multiply_dequantized(
    rows: Tensor,
    tile_count: int,
    input_count: int,
    dequantize_tiles: Callable[[slice, Tensor], None],
    epilogue: LinearEpilogue,
) -> Tensor:
    """Return the output of a layer for its prepared input `rows`.

    Args:
        input_count: The weight's inputs, including any padding.
        dequantize_tiles: Writes a slice of the tiles to a tensor `[input_count, outputs]`.
    """
    product = rows.new_empty(len(rows), tile_count * TILE_OUTPUTS)
    buffer = rows.new_empty(input_count * min(tile_count, CHUNK_TILES) * TILE_OUTPUTS)
    for index, columns in enumerate(product.split(CHUNK_TILES * TILE_OUTPUTS, 1)):
        chunk = buffer[: input_count * columns.shape[1]].view(input_count, -1)
        dequantize_tiles(slice(index * CHUNK_TILES, (index + 1) * CHUNK_TILES), chunk)
        columns.copy_(rows @ chunk[: rows.shape[1]])
    bias, activation, is_gated, residual, factor = epilogue
    if bias is not None:
        product += bias
    if activation is not None:
        product = kernels.activate(product, activation, is_gated)
    return product if residual is None else torch.add(residual, product, alpha=factor)

"""What follows the main loop of a tensor-core matmul, whatever the format of its weight."""

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.launch import is_last_to_finish
from vllm_plugin.devices.cuda.kernels.pointwise import apply_activation


@triton.jit
def store_split(
    products: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    NUM_SPLITS: tl.constexpr,
) -> tl.tuple:
    """Store one split's `products`, of the output tile `tile`.

    Returns:
        Whether this split was the last to finish, and the argument of `sum_splits`.
    """
    partials += tile * NUM_SPLITS * products.numel
    partials += tl.arange(0, products.shape[0])[:, None] * products.shape[1]
    partials += tl.arange(0, products.shape[1])[None, :]
    tl.store(partials + split * products.numel, products)
    return is_last_to_finish(counters + tile, NUM_SPLITS), partials


@triton.jit
def sum_splits(partials: tl.tensor, NUM_SPLITS: tl.constexpr) -> tl.tensor:
    """Return the sum of the `NUM_SPLITS` adjacent tiles, of which `partials` is the first."""
    total = tl.load(partials, cache_modifier=".cg")
    for split in tl.static_range(1, NUM_SPLITS):
        total += tl.load(partials + split * partials.numel, cache_modifier=".cg")
    return total


@triton.jit
def finish_tile(products: tl.tensor, residual: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Apply the activation, the factor and the optional `residual` to `[tokens, rows]` products.

    Gate and up rows alternate.
    """
    if STAGES.is_gated:
        gate, up = tl.split(tl.reshape(products, (products.shape[0], products.shape[1] // 2, 2)))
        products = apply_activation(gate, STAGES) * up
    elif STAGES.activation is not None:
        products = apply_activation(products, STAGES)
    if STAGES.factor != 1:
        products *= STAGES.factor
    if residual is not None:
        products += residual.to(tl.float32)
    return products

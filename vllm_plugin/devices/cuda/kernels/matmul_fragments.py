"""A tensor-core product whose weights are all in registers before the program's wait ends.

Each warp multiplies its own columns. A sum does not depend on the order of its columns, so both
operands take the order in which a thread's 16-byte loads already are the fragments that the tensor
cores read. Triton then moves neither through shared memory. That is only a matter of speed: the
result is the same with any layout that Triton chooses.

A caller runs `load_fragments` before its `gdc_wait`, and `multiply_fragments` after it.
"""

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.pointwise import convert_weight


@triton.jit
def get_fragment_indices(ROWS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Return the rows and columns of a chunk, in groups of 8 columns that one thread loads.

    Consecutive groups go to 4 threads of a row, 8 rows, the warps, and then further registers.
    """
    threads: tl.constexpr = 32 * TILING.num_warps
    group = tl.arange(0, ROWS * TILING.block_k // 8)[:, None]
    register, warp = group // threads, group // 32 % TILING.num_warps
    row = register % (ROWS // 8) * 8 + group // 4 % 8
    column = (register // (ROWS // 8) * TILING.num_warps + warp) * 32 + group % 4 * 8
    return row, column + tl.arange(0, 8)[None, :]


@triton.jit
def load_fragments(
    rows: tl.tensor,
    row_mask: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    TILING: tl.constexpr,
    IS_READ_ONCE: tl.constexpr = False,
) -> tl.tuple:
    """Return each chunk of the rows at the addresses `rows`."""
    chunks: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(TILING.num_chunks)):
        mask = row_mask
        if index == TILING.num_chunks - 1:
            mask &= column < width - index * TILING.block_k
        entries = rows + column + index * TILING.block_k
        chunks += (
            tl.load(entries, mask, 0.0, eviction_policy="evict_first" if IS_READ_ONCE else ""),
        )
    return chunks


@triton.jit
def _arrange_operand(chunk: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Return a chunk of `load_fragments` as `[warps, rows, columns]`."""
    warps: tl.constexpr = TILING.num_warps
    rows: tl.constexpr = chunk.numel // TILING.block_k
    chunk = tl.reshape(chunk, (TILING.block_k // (32 * warps), rows // 8, warps, 8, 4, 4, 2))
    chunk = tl.permute(chunk, (2, 1, 3, 0, 5, 4, 6))
    return tl.reshape(chunk, (warps, rows, TILING.block_k // warps))


@triton.jit
def _sum_warps(values: tl.tensor) -> tl.tensor:
    """Return the sum of `[warps, rows, tokens]` as `[tokens, rows]`.

    Splitting moves each sum's terms into one thread with one barrier. `tl.sum` takes three.
    """
    values = tl.permute(values, (2, 1, 0))
    for _ in tl.static_range(5):
        if values.shape[2] > 1:
            pairs = tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 2, 2))
            first, second = tl.split(pairs)
            values = first + second
    return tl.reshape(values, (values.shape[0], values.shape[1]))


@triton.jit
def multiply_fragments(
    inputs: tl.tuple,
    weights: tl.tuple,
    width: tl.tensor,
    TILING: tl.constexpr,
    norm: tl.tuple,
    norm_weights: tl.tuple,
    HAS_OFFSET: tl.constexpr,
) -> tl.tensor:
    """Return the float32 product of each input row with each weight row, as `[tokens, rows]`.

    Args:
        inputs, weights: Results of `load_fragments`.
        norm, HAS_OFFSET: As for `multiply_rows`.
        norm_weights: If there is a norm, its weights, loaded as a chunk of 8 equal rows.
    """
    warps: tl.constexpr = TILING.num_warps
    rows: tl.constexpr = weights[0].numel // TILING.block_k
    tokens: tl.constexpr = TILING.block_m
    repeats: tl.constexpr = TILING.block_k // (32 * warps)
    products = tl.zeros((warps, rows, tokens), tl.float32)
    squares = tl.zeros(inputs[0].shape, tl.float32)
    for index in tl.static_range(tl.constexpr(TILING.num_chunks)):
        x = inputs[index]
        if norm is not None:
            x_float = x.to(tl.float32)
            squares += x_float * x_float
            multiplier = convert_weight(norm_weights[index], HAS_OFFSET) * (1 / norm[2])
            x_float = tl.reshape(x_float, (repeats, tokens // 8, 256 * warps))
            x_float *= tl.reshape(multiplier, (repeats, 1, 256 * warps))
            x = tl.reshape(x_float, x.shape).to(x.dtype)
        x = tl.trans(_arrange_operand(x, TILING), 0, 2, 1)
        tile = _arrange_operand(weights[index], TILING)
        products = tl.dot(tile, x, products, input_precision="ieee")
    if norm is None:
        result = _sum_warps(products)
    else:  # The sums of squares cross the warps beside the products, as alternate rows.
        squares = tl.sum(_arrange_operand(squares, TILING), 2)[:, None, :]
        both = tl.permute(tl.join(products, tl.broadcast_to(squares, products.shape)), (0, 1, 3, 2))
        both = _sum_warps(tl.reshape(both, (warps, 2 * rows, tokens)))
        result, squares = tl.split(tl.reshape(both, (tokens, rows, 2)))
        result *= tl.rsqrt(squares / width + norm[1]) * norm[2]
    return result

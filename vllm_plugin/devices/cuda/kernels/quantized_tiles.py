"""Read a quantised weight in the layout that vLLM's own matmul needs, so that it is stored once.

A *chunk* is a run of columns in which each row has one scale. A *segment* is the contiguous bytes
that hold a part of a chunk for some rows. Machete and Marlin store a tensor-core operand's words in
the order of the threads that hold them, so the permutations below compile to no instruction.

`TILE` is a `quantized_tilings.TileShape`, and `LAYOUT` a key of its `SEGMENT_SHAPES`.
"""

import triton
import triton.language as tl

from vllm_plugin.devices.cuda.kernels.launch import prefetch
from vllm_plugin.devices.cuda.kernels.quantized_tilings import BLOCK_FP8_LAYOUT
from vllm_plugin.ops import int4

MACHETE, MARLIN = tl.constexpr(int4.MACHETE_LAYOUT), tl.constexpr(int4.MARLIN_LAYOUT)
BLOCK_FP8 = tl.constexpr(BLOCK_FP8_LAYOUT)
ZERO_POINT = tl.constexpr(int4.SYMMETRIC_ZERO_POINT)
# The int16 elements of a 4-bit segment. Each has four weights.
SEGMENT_HALVES = tl.constexpr(256)


def _create_conversion_ptx(dtype: str, base: int, one: int, addend: int) -> tl.constexpr:
    """Return PTX that converts a word's 8 nibbles to `dtype` in 11 instructions.

    Each nibble becomes the lowest bits of the mantissa of `base`, to which `addend` is then added.
    The last three arguments are the bits of a value of `dtype`.
    """
    base, one, addend = (bits * 0x10001 for bits in (base, one, addend))
    steps = "".join(
        f"shr.u32 bits, word, {4 * index}; lop3.b32 bits, bits, 0x000f000f, {base:#x}, 0xea;"
        f"fma.rn.{dtype}x2 ${index}, bits, one, addend;"
        for index in range(4)
    )
    inputs = f"mov.b32 word, $4; mov.b32 one, {one:#x}; mov.b32 addend, {addend:#x};"
    return tl.constexpr(f"{{ .reg .b32 word, bits, one, addend; {inputs} {steps} }}")


BFLOAT16_PTX = _create_conversion_ptx("bf16", 0x4300, 0x3F80, 0xC308)  # 128, 1 and -136.
FLOAT16_PTX = _create_conversion_ptx("f16", 0x6400, 0x3C00, 0xE408)  # 1024, 1 and -1032.


@triton.constexpr_function
def _repeat_dtype(dtype: tl.dtype) -> list[tl.dtype]:
    """Return a list of four `dtype`s, which a kernel of Triton 3.6 cannot build itself."""
    return [dtype] * 4


@triton.jit
def convert_nibbles(halves: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Return each of the four nibbles of the int16 `halves`, minus `ZERO_POINT`, in `DTYPE`."""
    ptx: tl.constexpr = BFLOAT16_PTX if tl.bfloat16 == DTYPE else FLOAT16_PTX
    dtypes: tl.constexpr = _repeat_dtype(DTYPE)
    return tl.inline_asm_elementwise(ptx, "=r,=r,=r,=r,r", [halves], dtypes.value, True, pack=2)


@triton.jit
def get_rows(index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return the weight row at each `index` in this program's tile. Gate rows precede up rows."""
    output = tl.program_id(0) * TILE.block_n + index % TILE.block_n
    return tl.minimum(output, TILE.num_outputs - 1) + index // TILE.block_n * TILE.num_outputs


@triton.jit
def _get_segments(
    weight: tl.tensor, first_chunk: tl.tensor, TILE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Return the address of each segment of one iteration, and whether its chunk exists."""
    if LAYOUT == BLOCK_FP8:
        chunk = first_chunk + tl.arange(0, TILE.num_slices)[:, None, None]
        row = get_rows(tl.arange(0, TILE.weight_rows)[None, :, None], TILE)
        segments = weight + (row * TILE.width + chunk * TILE.chunk_size)
    else:
        # Warps load consecutive segments in turn, so each gets those of the chunks it multiplies.
        per_chunk: tl.constexpr = TILE.chunk_size // TILE.segment_columns
        per_row: tl.constexpr = per_chunk * TILE.num_slices
        index = tl.arange(0, TILE.weight_rows // TILE.segment_rows * per_row)[None, :, None]
        chunk = first_chunk + index % TILE.num_slices
        row = get_rows(index // per_row * TILE.segment_rows, TILE)
        column = chunk * per_chunk + index // TILE.num_slices % per_chunk
        segment = column * (TILE.num_rows // TILE.segment_rows) + row // TILE.segment_rows
        segments = weight.to(tl.pointer_type(tl.int16)) + segment * SEGMENT_HALVES
    return segments, chunk < TILE.num_chunks


@triton.jit
def prefetch_weights(
    weight: tl.tensor, first_chunk: tl.tensor, TILE: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """Prefetch what `load_weights` reads, with an address for each 64 bytes."""
    segments, mask = _get_segments(weight, first_chunk, TILE, LAYOUT)
    if LAYOUT == BLOCK_FP8:
        offsets = tl.arange(0, TILE.chunk_size // 64) * 64
    else:
        offsets = tl.arange(0, SEGMENT_HALVES // 32) * 32
    prefetch(tl.where(mask, segments + offsets[None, None, :], weight.to(segments.dtype)))


@triton.jit
def load_weights(
    weight: tl.tensor,
    first_chunk: tl.tensor,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return one iteration's unscaled weights as `[chunks, rows, columns]`.

    They are in FP8, or are the result of `convert_nibbles`.
    """
    segments, mask = _get_segments(weight, first_chunk, TILE, LAYOUT)
    if LAYOUT == BLOCK_FP8:
        pointers = segments + tl.arange(0, TILE.chunk_size)[None, None, :]
        weights = tl.load(pointers, mask, 0.0, eviction_policy="evict_first")
    else:
        pointers = segments + tl.arange(0, SEGMENT_HALVES)[None, None, :]
        nibbles = convert_nibbles(tl.load(pointers, mask, 0, eviction_policy="evict_first"), DTYPE)
        # After `tl.join`, Triton would choose another operand layout than the stored one.
        index, values = tl.arange(0, 4)[:, None, None], nibbles[0]
        for other in tl.static_range(1, 4):
            values = tl.where(index == other, nibbles[other], values)
        chunks: tl.constexpr = TILE.num_slices
        rows: tl.constexpr = TILE.weight_rows
        columns: tl.constexpr = TILE.chunk_size
        row_segments: tl.constexpr = rows // TILE.segment_rows
        column_segments: tl.constexpr = columns // TILE.segment_columns
        values = tl.reshape(values, 2, 2, row_segments, column_segments, chunks, 8, 4, 4, 2)
        # The indices are named as in `ops.int4`.
        if LAYOUT == MACHETE:  # From (k8, n8, n16, k64, chunk, n1, k2, k16, k1).
            values = tl.permute(values, 4, 2, 1, 5, 3, 7, 0, 6, 8)
        else:  # From (n8, k8, n64, k16, chunk, n1, k2, n16, k1).
            values = tl.permute(values, 4, 2, 7, 0, 5, 3, 1, 6, 8)
        weights = tl.reshape(values, chunks, rows, columns)
    return weights


@triton.jit
def get_marlin_index(row: tl.tensor, IS_GROUPED: tl.constexpr) -> tl.tensor:
    """Return the index at which Marlin stores a row's value. See `int4.restore_marlin_order`."""
    if IS_GROUPED:
        index = row // 64 * 64 + row % 8 * 8 + row % 64 // 8
    else:
        index = row // 32 * 32 + row % 8 // 2 * 8 + row % 32 // 8 * 2 + row % 2
    return index


@triton.jit
def get_scale_index(
    row: tl.tensor, chunk: tl.tensor, TILE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Return the index of the scale of each `row` in each `chunk`. The two are broadcast."""
    if LAYOUT == BLOCK_FP8:
        index = row // TILE.chunk_size * TILE.num_chunks + chunk
    else:
        if LAYOUT == MARLIN:
            row = get_marlin_index(row, TILE.chunks_per_group < TILE.num_chunks)
        index = chunk // TILE.chunks_per_group * TILE.num_rows + row
    return index


@triton.jit
def load_floats(values: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `values[index]` in float32. Triton pipelines no load of less than 4 bytes."""
    dtype: tl.constexpr = values.dtype.element_ty
    if dtype == tl.float32:
        result = tl.load(values + index, mask, 0.0)
    else:
        pair = tl.load(values.to(tl.pointer_type(tl.int32)) + (index >> 1), mask, 0)
        result = (pair >> (index & 1) * 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return result


@triton.jit
def load_offsets(
    zeros: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    chunk: tl.tensor,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return what the zero points add to `load_weights(...) * scales`."""
    mask = chunk < TILE.num_chunks
    if LAYOUT == MARLIN:
        index, group = get_marlin_index(row, True), chunk // TILE.chunks_per_group
        word = tl.load(zeros + group * (TILE.num_rows // 8) + index // 8, mask, 0)
        zero_point = (word >> (index % 8 // 2 + index % 2 * 4) * 4) & 15
        offsets = (ZERO_POINT - zero_point) * scales
    else:
        offsets = load_floats(zeros, get_scale_index(row, chunk, TILE, LAYOUT), mask)
        offsets += ZERO_POINT * scales
    return offsets

"""Keys: int64 values that order logits as vLLM's filters do, by value and then by lowest index."""

import triton
import triton.language as tl

NEGATIVE_INFINITY = tl.constexpr(float("-inf"))
MAX_INDEX = tl.constexpr(2**31 - 1)
# Below every key of a token.
MIN_KEY = tl.constexpr(-(2**63))


@triton.jit
def replace_nan(values: tl.tensor) -> tl.tensor:
    """Return `values` with -inf in place of NaN."""
    return tl.where(values == values, values, NEGATIVE_INFINITY)


@triton.jit
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    """Convert between a float32's bits and an int32 of the same order, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def make_key(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return the keys of float32 `values`, none of which is NaN, at `indices`."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)  # The addition converts -0.0 to 0.0.
    return (_flip_negative(bits).to(tl.int64) << 32) | (indices ^ MAX_INDEX).to(tl.uint32)


@triton.jit
def get_value(keys: tl.tensor) -> tl.tensor:
    """Return the float32 values of `keys`."""
    return _flip_negative((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def get_index(keys: tl.tensor) -> tl.tensor:
    """Return the int32 indices of `keys`."""
    return keys.to(tl.int32) ^ MAX_INDEX


@triton.jit
def find_max_key(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return the largest of `make_key(values, indices)`, with 32-bit reductions only."""
    maximum = tl.max(values)
    return make_key(maximum, tl.min(tl.where(values == maximum, indices, MAX_INDEX)))


@triton.jit
def _get_index_bit(keys: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Return whether `BIT` is set in the flat index of each of `keys`, whose shape is all 2s."""
    return tl.reshape(tl.arange(0, 2), [1] * (len(keys.shape) - 1 - BIT) + [2] + [1] * BIT) == 1


@triton.jit
def _merge_runs(keys: tl.tensor, RUN_BITS: tl.constexpr) -> tl.tensor:
    """Sort each bitonic run of `2**RUN_BITS` keys: the even runs descending, the odd ascending."""
    is_ascending = _get_index_bit(keys, RUN_BITS) if len(keys.shape) > RUN_BITS else False
    for bit in tl.static_range(RUN_BITS - 1, -1, -1):
        partners = tl.sum(keys, len(keys.shape) - 1 - bit, keep_dims=True) - keys
        takes_smaller = _get_index_bit(keys, bit) ^ is_ascending
        keys = tl.where((keys > partners) ^ takes_smaller, keys, partners)
    return keys


@triton.jit
def select_largest(keys: tl.tensor, SIZE_BITS: tl.constexpr, COUNT_BITS: tl.constexpr) -> tl.tensor:
    """Return the largest `2**COUNT_BITS` of `2**SIZE_BITS` keys, in descending order.

    This is a bitonic network like `tl.topk`, which takes seconds per call in Triton's interpreter.
    """
    keys = tl.reshape(keys, [2] * SIZE_BITS)
    for run_bits in tl.static_range(1, COUNT_BITS + 1):
        keys = _merge_runs(keys, run_bits)
    for _ in tl.static_range(SIZE_BITS - COUNT_BITS):
        keys = _merge_runs(tl.max(keys, len(keys.shape) - 1 - COUNT_BITS), COUNT_BITS)
    return tl.reshape(keys, (2**COUNT_BITS,))

"""How a row of logits is divided, and the intermediate results that the kernels keep for it."""

from typing import NamedTuple

import triton
import triton.language as tl
from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_LOGIT_BIAS_TOKENS

# A group is the consecutive tokens that share one stored maximum.
GROUP_SIZE = tl.constexpr(16)
# A chunk is the consecutive groups that a program holds in registers at a time.
CHUNK_GROUPS = tl.constexpr(256)
CHUNK_SIZE = tl.constexpr(GROUP_SIZE.value * CHUNK_GROUPS.value)
MAX_CHUNKS = tl.constexpr(256)
MAX_BIASES = tl.constexpr(MAX_NUM_LOGIT_BIAS_TOKENS)
# The size of the fields that do not depend on the vocabulary, in 4-byte words.
_FIXED_SIZE = tl.constexpr(13 * MAX_CHUNKS.value + MAX_BIASES.value * GROUP_SIZE.value)


class Workspace(NamedTuple):
    """Pointers into one row's workspace. A key is a result of `keys.make_key`.

    Attributes:
        best_keys: By chunk, the key of the largest processed logit.
        winner_scores: By chunk, the key of the largest sum of processed logit and noise.
        winner_keys: By chunk, the key of the processed logit in that sum.
        raw_maxima: By chunk, the largest unprocessed logit.
        raw_sums: By chunk, the sum of `exp(logit - raw_maxima)`.
        partial_sums: By chunk, four arrays of sums from the current round of `search.py`.
        candidate: The key that the current round tests.
        progress: The number of completed rounds in the upper 32 bits, and below them the number
            of tasks that programs have claimed.
        completed_tasks: The number of the current round's tasks that programs have completed.
        bounds: The fields of `search.Bounds`.
        normalizer: The row's largest unprocessed logit, and the logarithm of its sum of
            `exp(logit - maximum)`.
        bias_values: Rows of `GROUP_SIZE` biases, one for each group with a biased token.
        bias_words: By group, a bit for each banned token. The upper 16 bits are the group's row
            in `bias_values` plus 1, or 0.
        adjusted_maxima: By group, the largest logit after bias and penalties.
    """

    best_keys: tl.tensor
    winner_scores: tl.tensor
    winner_keys: tl.tensor
    raw_maxima: tl.tensor
    raw_sums: tl.tensor
    partial_sums: tl.tensor
    candidate: tl.tensor
    progress: tl.tensor
    completed_tasks: tl.tensor
    bounds: tl.tensor
    normalizer: tl.tensor
    bias_values: tl.tensor
    bias_words: tl.tensor
    adjusted_maxima: tl.tensor


@triton.constexpr_function
def count_chunks(vocab_size: int) -> int:
    """Return the number of chunks in a row."""
    return -(-vocab_size // CHUNK_SIZE.value)


@triton.constexpr_function
def count_groups(vocab_size: int) -> int:
    """Return the number of groups in a row, padded to whole chunks."""
    return count_chunks(vocab_size) * CHUNK_GROUPS.value


@triton.constexpr_function
def get_workspace_size(vocab_size: int) -> int:
    """Return the number of float32 elements in one row's workspace."""
    return _FIXED_SIZE.value + 2 * count_groups(vocab_size)


@triton.jit
def get_workspace(buffer: tl.tensor, row: tl.tensor, VOCAB_SIZE: tl.constexpr) -> Workspace:
    """Return the pointers into the part of the float32 `buffer` that belongs to `row`."""
    floats = buffer + row * get_workspace_size(VOCAB_SIZE)
    keys = floats.to(tl.pointer_type(tl.int64))
    scalar_keys, scalars = keys + 6 * MAX_CHUNKS, floats + 12 * MAX_CHUNKS
    return Workspace(
        keys,
        keys + MAX_CHUNKS,
        keys + 2 * MAX_CHUNKS,
        floats + 6 * MAX_CHUNKS,
        floats + 7 * MAX_CHUNKS,
        floats + 8 * MAX_CHUNKS,
        scalar_keys,
        scalar_keys + 16,  # Programs poll this, so it has its own cache line.
        (scalar_keys + 32).to(tl.pointer_type(tl.int32)),
        scalars + 2,
        scalars + 8,
        floats + 13 * MAX_CHUNKS,
        (floats + _FIXED_SIZE).to(tl.pointer_type(tl.int32)),
        floats + _FIXED_SIZE + count_groups(VOCAB_SIZE),
    )

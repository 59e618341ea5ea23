"""What an op declares for the self-check: sample shapes, special inputs and the comparison."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

# The placeholder for the token count in a `Sample`'s shape.
NUM_TOKENS = -1
SAMPLE_WIDTH = 256
# A larger tensor repeats this many random values, since copying is faster than drawing them. It is
# prime, so that rows differ at any stride.
RANDOM_PERIOD = 65521
# An op's arguments by flat parameter name, in parameter order.
Arguments = dict[str, Any]


class Sample(NamedTuple):
    """A tensor argument for checking a kernel without a model.

    Attributes:
        dtype: None means the model's dtype.
        stride: None means contiguous.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    stride: tuple[int, ...] | None = None


SAMPLE_ROWS = Sample((NUM_TOKENS, SAMPLE_WIDTH))
SAMPLE_VECTOR = Sample((SAMPLE_WIDTH,))


class CheckRequest(NamedTuple):
    """One request of a batch on which an attention kernel is self-checked.

    Attributes:
        seq_len: Its length, including its query tokens. 0 marks a padding row.
        shares_prefix: Whether its blocks begin with all those of the previous request, as after a
            prefix-cache hit.
    """

    seq_len: int
    query_len: int = 1
    shares_prefix: bool = False


CheckBatch = Sequence[CheckRequest]


class CheckContext(NamedTuple):
    """What `CheckSpec.complete_inputs` may use. `KernelSet` describes the device's fields."""

    generator: torch.Generator
    batch: CheckBatch
    block_size: int
    skips_negative_slots: bool


@dataclass(frozen=True)
class CheckSpec:
    """How the self-check tests an op. By default, on random tensors with the dtype's tolerance.

    Attributes:
        samples: Arguments that need no model, with a `Sample` for each tensor, for all but the
            `generated_parameters`. Or a function from the model's dtype to these.
        complete_inputs: Adds the `generated_parameters` to random arguments, and replaces those
            that must not be random. Index tensors arrive filled with zeros.
        generated_parameters: The parameters that a graph's call does not describe.
        rtol: The least relative tolerance, if the op needs more than its dtype's. Or a function
            from the arguments to that.
        per_row: Whether the tolerance is relative to each row's largest value, not the tensor's.
        clear_undefined: Zeroes, in a kernel's arguments after the call, the entries that a kernel
            may leave undefined and that the reference sets to zero.
        decode_outputs: Maps the arguments after a call to replacements for mutated ones that cannot
            be compared as they are stored. A replacement of None is not compared.
        decode_result: Maps each result of the kernel and of the reference to finite values.
        output_dims: For a matmul, the parameters that grow with its output columns. Each maps to
            that dimension and to its entries per output column. See `Kernel.check_outputs`.
        kv_cache_parameter: The paged KV cache, which a kernel takes in its device's layout.
        window_parameter: For attention, the sliding window. See `Kernel.check_batches`.
        compile_variants: Argument overrides with which the kernel is also compiled ahead of use.
    """

    samples: tuple[Any, ...] | Callable[[torch.dtype], tuple[Any, ...]]
    complete_inputs: Callable[[Arguments, CheckContext], None] = lambda arguments, context: None
    generated_parameters: Collection[str] = ()
    rtol: float | Callable[[Arguments], float] = 0.0
    per_row: bool = False
    clear_undefined: Callable[[Arguments], None] = lambda arguments: None
    decode_outputs: Callable[[Arguments], Arguments] = lambda arguments: {}
    decode_result: Callable[[Tensor], Tensor] = lambda tensor: tensor
    output_dims: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    kv_cache_parameter: str | None = None
    window_parameter: str | None = None
    compile_variants: Sequence[Arguments] = ()


def create_random_values(
    count: int, dtype: torch.dtype, generator: torch.Generator, min_scale: float | None = None
) -> Tensor:
    """Return a vector of `count` random values, in a range that suits `dtype`.

    Args:
        min_scale: For a quantisation scale, its least value. The largest is twice that.
    """
    values = torch.empty(min(count, RANDOM_PERIOD), dtype=dtype, device=generator.device)
    if dtype == torch.int8:
        values.random_(-127, 128, generator=generator)
    elif dtype == torch.float8_e4m3fn:
        values.copy_(torch.empty_like(values, dtype=torch.half).normal_(0, 50, generator=generator))
    elif min_scale is not None:
        values.uniform_(min_scale, 2 * min_scale, generator=generator)
    else:  # Small enough that the square of a long dot product does not overflow float16.
        values.uniform_(-0.5, 0.5, generator=generator)
    return values.repeat(cdiv(count, RANDOM_PERIOD))[:count] if count > RANDOM_PERIOD else values

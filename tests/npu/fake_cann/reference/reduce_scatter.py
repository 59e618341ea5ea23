"""The matrix product before a reduce-scatter."""

from . import rules
from .registry import register_kernel


@register_kernel("npu_mm_reduce_scatter_base", reduce_op="sum", comm_turn=0)
def mm_reduce_scatter_base(input, x2, hcom, world_size, comm_mode):
    """Return this rank's term of the sum, with the rows of all ranks. A bias must be zero."""
    rules.require(hcom, "hcom must name a communicator")
    # The mode "ai_cpu" is documented for training only.
    rules.require_one_of(["aiv"], comm_mode=comm_mode)
    rules.require_one_of([2, 4, 8], world_size=world_size)
    rules.require_dtype(rules.HALF_DTYPES, input=input)
    rules.require_dtype([input.dtype], x2=x2)
    rules.require_rank(2, 2, input=input, x2=x2)
    rules.require_not_empty(input=input, x2=x2)
    row_count, inner_size = input.shape
    rules.require_shape([(inner_size, x2.shape[1])], x2=x2)
    rules.require_between(256, 65534, k=inner_size)
    rules.require(row_count % world_size == 0, f"world_size must divide m={row_count}")
    rules.require_contiguous(input=input)
    rules.require_contiguous_or_transposed(x2=x2)
    return (input.float() @ x2.float()).to(input.dtype)

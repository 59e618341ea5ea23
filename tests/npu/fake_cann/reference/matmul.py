"""Matrix products: quantized, before an all-reduce, and grouped by expert."""

from itertools import pairwise

import torch
from torch import bfloat16, float16, float32, int8, int32

from . import rules
from .quantization import round_to_int8
from .registry import register_kernel

CUMULATIVE, COUNTS = 0, 1

# (output dtype, has a pertoken_scale): (scale dtypes, bias dtypes)
_QUANTIZED_COMBINATIONS = {
    (int8, False): ([float32], [int32]),
    (int32, False): ([float32, bfloat16], [int32]),
    (float16, False): ([float32], [int32]),
    (float16, True): ([float32], [int32, float16, float32]),
    (bfloat16, False): ([float32, bfloat16], [int32, bfloat16, float32]),
    (bfloat16, True): ([float32, bfloat16], [int32, bfloat16, float32]),
}


@register_kernel("npu_quant_matmul")
def quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    """Return the scaled product of the int8 matrices `x1` and `x2`, plus `bias`."""
    rules.require_dtype([int8], x1=x1, x2=x2)
    rules.require_rank(2, 6, x1=x1)
    _check_operands(x1, x2)
    rules.require_contiguous_or_transposed(x1=x1, x2=x2)
    _check_inner_sizes(x1=x1, x2=x2)
    dtype, per_token = rules.to_dtype(output_dtype, int8), pertoken_scale is not None
    rules.require(
        (dtype, per_token) in _QUANTIZED_COMBINATIONS,
        f"output_dtype cannot be {dtype} {'with' if per_token else 'without'} a pertoken_scale",
    )
    scale_dtypes, bias_dtypes = _QUANTIZED_COMBINATIONS[dtype, per_token]
    rules.require_dtype(scale_dtypes, scale=scale)
    rules.require_dtype(bias_dtypes, bias=bias)
    rules.require_dtype([float32], pertoken_scale=pertoken_scale)
    rules.require_shape([(1,), (x2.shape[1],)], scale=scale)
    rules.require_shape([(x2.shape[1],)], bias=bias)
    rules.require_shape([(x1.shape[-2],)], pertoken_scale=pertoken_scale)

    # An int32 bias is added before the scales apply, and a floating-point one after.
    result = _matmul_int32(x1, x2)
    if bias is not None and bias.dtype == int32:
        result += bias
    if dtype == int32:
        return result
    if dtype != bfloat16 and not per_token:
        # These cases scale inside the matrix unit, which keeps a scale's upper 19 bits.
        scale = (scale.view(int32) & -(1 << 13)).view(float32)
    result = result.float() * scale.float()
    if per_token:
        result *= pertoken_scale[:, None]
    if bias is not None and bias.dtype != int32:
        result += bias.float()
    return round_to_int8(result) if dtype == int8 else result.to(dtype)


@register_kernel(
    "npu_mm_all_reduce_base",
    reduce_op="sum",
    antiquant_group_size=0,
    comm_turn=0,
    comm_quant_mode=0,
)
def mm_all_reduce_base(x1, x2, hcom, bias):
    """Return this rank's term of the sum, which includes the bias: every rank adds its own."""
    rules.require(hcom, "hcom must name a communicator")
    rules.require_dtype(rules.HALF_DTYPES, x1=x1)
    rules.require_dtype([x1.dtype], x2=x2, bias=bias)
    rules.require_rank(2, 3, x1=x1)
    _check_operands(x1, x2)
    rules.require_contiguous(x1=x1)
    rules.require_contiguous_or_transposed(x2=x2)
    rules.require_shape([(x2.shape[1],)], bias=bias)
    product = x1.float() @ x2.float()
    return (product if bias is None else product + bias.float()).to(x1.dtype)


@register_kernel("npu_grouped_matmul", act_type=0)
def grouped_matmul(
    x,
    weight,
    bias,
    scale,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
):
    """Multiply each group of rows of `x` by that group's matrix in `weight`."""
    rules.require(len(x) == len(weight) == 1, "only one x and one weight are modelled")
    (x,), (weight,) = x, weight
    (bias,), (scale,), (token_scale,) = (each or [None] for each in (bias, scale, per_token_scale))
    rules.require_one_of([2, 3], split_item=split_item)
    rules.require_one_of([0], group_type=group_type)
    rules.require_rank(2, 2, x=x)
    rules.require_rank(3, 3, weight=weight)
    rules.require_contiguous(x=x)
    rules.require_contiguous_or_transposed(weight=weight)
    _check_inner_sizes(x=x, weight=weight)
    groups, width = len(weight), weight.shape[2] * (8 if weight.dtype == int32 else 1)
    rules.require_shape([(groups, x.shape[1], weight.shape[2])], weight=weight)
    rules.require_shape([(groups, width)], bias=bias)
    dtype = rules.to_dtype(output_dtype, x.dtype)
    if x.dtype == int8:
        rules.require_one_of(rules.HALF_DTYPES, output_dtype=dtype)
        rules.require(
            scale is not None and token_scale is not None, "only per-token scaling is modelled"
        )
        rules.require_dtype([float32], per_token_scale=token_scale)
        rules.require_shape([(len(x),)], per_token_scale=token_scale)
        rules.require_one_of([COUNTS], group_list_type=group_list_type)
        bind = _bind_int4_product if weight.dtype == int32 else _bind_int8_product
    else:
        rules.require(scale is None and token_scale is None, "a floating-point x has no scales")
        rules.require_dtype(rules.FLOAT_DTYPES, x=x)
        rules.require_one_of([x.dtype], output_dtype=dtype)
        bind = _bind_float_product
    multiply = bind(weight, bias, scale, dtype)

    output = torch.full((len(x), width), torch.nan, dtype=dtype)
    for group, (start, end) in enumerate(
        _get_group_bounds(group_list, group_list_type, groups, len(x))
    ):
        if end > start:
            product = multiply(x[start:end], group)
            output[start:end] = product if scale is None else product * token_scale[start:end, None]
    if weight.dtype == int32:  # This kernel splits `x` into 4-bit halves in place.
        x.fill_(0x55)
    return [output]


def _bind_float_product(weight, bias, scale, dtype):
    """Return a function from rows and a group's index to their product plus the group's bias."""
    rules.require_dtype([dtype], weight=weight)
    rules.require_dtype([float16 if dtype == float16 else float32], bias=bias)
    return lambda x, group: x.float() @ weight[group].float() + (0 if bias is None else bias[group])


def _bind_int8_product(weight, bias, scale, dtype):
    """Return a function from int8 rows and a group's index to their product times its scales."""
    rules.require_dtype([int8], weight=weight)
    rules.require(bias is None, "a bias with int8 weights is not modelled")
    rules.require_dtype([bfloat16 if dtype == bfloat16 else float32], scale=scale)
    rules.require_shape([(len(weight), weight.shape[2])], scale=scale)
    return lambda x, group: _matmul_int32(x, weight[group]) * scale[group].float()


def _bind_int4_product(weight, bias, scale, dtype):
    """Return the same for eight int4 weights in each word: `(x - 8) @ weight * scale + bias`."""
    rules.require_contiguous(weight=weight)
    rules.require(bias is not None, "int4 weights need a bias")
    rules.require_dtype([float32], bias=bias)
    rules.require_dtype([torch.int64], scale=scale)
    rules.require_shape([(len(weight), 1, bias.shape[1])], scale=scale)
    scale = scale.contiguous().view(float32)[..., ::2]

    def multiply(x, group):
        # Each nibble is shifted to the top of its word, and back with its sign.
        values = (weight[group, ..., None] << torch.arange(28, -4, -4, dtype=int32)) >> 28
        return _matmul_int32(x.short() - 8, values.flatten(1)) * scale[group] + bias[group]

    return multiply


def _get_group_bounds(group_list, group_list_type, groups, rows):
    rules.require(group_list is not None, "group_list is required")
    rules.require_one_of([CUMULATIVE, COUNTS], group_list_type=group_list_type)
    # The wheel's documents forbid one count. Later ones allow it, and vllm-ascend relies on that.
    rules.require_between(1, 1024, groups=groups)
    rules.require_dtype([torch.int64], group_list=group_list)
    rules.require_shape([(groups,)], group_list=group_list)
    ends = (group_list.cumsum(0) if group_list_type == COUNTS else group_list).tolist()
    bounds = list(pairwise([0, *ends]))
    rules.require(all(start <= end for start, end in bounds), "group_list has a negative group")
    # torch_npu documents equality. CANN allows fewer, as expert parallelism needs, and leaves the
    # remaining rows undefined.
    rules.require(ends[-1] <= rows, f"group_list must cover at most {rows} rows, not {ends[-1]}")
    return bounds


def _check_operands(x1, x2):
    rules.require_rank(2, 2, x2=x2)
    rules.require_not_empty(x1=x1, x2=x2)
    rules.require_shape([(x1.shape[-1], x2.shape[1])], x2=x2)


def _check_inner_sizes(**matrices):
    """Check the size of each matrix's innermost dimension in memory."""
    for name, matrix in matrices.items():
        size = matrix.shape[-1 if matrix.is_contiguous() else -2]
        rules.require(size <= 65535, f"the inner dimension of {name} must be at most 65535")


def _matmul_int32(x1, x2):
    # Far faster than an integer product, and float32 holds a sum of 1024 such terms exactly.
    pieces = zip(x1.split(1024, -1), x2.split(1024), strict=True)
    return sum((left.float() @ right.float()).to(int32) for left, right in pieces)

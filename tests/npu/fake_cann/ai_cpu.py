"""Which aten ops CANN runs on the AI CPU of an Atlas A2 or A3, a slow scalar processor.

The conditions are those of each operator's `op_api` directory in CANN's repositories ops-math and
ops-nn. An op that is not listed here counts as running on the AI Core.
"""

import itertools

import torch

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_BYTES = torch.int8, torch.uint8
# The dtypes of the result, or of the first one, for which the AI Core has a kernel.
_AI_CORE_DTYPES = {
    **dict.fromkeys(("searchsorted", "bucketize"), ()),
    **dict.fromkeys(("lshift", "ilshift", "bitwise_left_shift"), ()),
    **dict.fromkeys(("rshift", "irshift", "bitwise_right_shift"), ()),
    **dict.fromkeys(("scatter", "scatter_add", "floor_divide"), (*_FLOATS, torch.int32, *_BYTES)),
    **dict.fromkeys(("sort", "topk"), _FLOATS),
    "cumsum": (*_FLOATS, torch.int32),
    "index_add": (*_FLOATS, torch.int32, torch.int16),
    "index_copy": (*_FLOATS, torch.int32, torch.int64),
}
_MAX_GATHER_BYTES, _MAX_GATHER_INDICES = 3000 * 1024, 2000


def runs_on_ai_cpu(overload_name, args, kwargs, result):
    """Return whether a call of the op `overload_name`, such as "aten::add_.Tensor", does."""
    name = overload_name.removeprefix("aten::").partition(".")[0].strip("_")
    if name == "div" and kwargs.get("rounding_mode") == "floor":
        name = "floor_divide"
    if name in ("index", "index_put", "index_put_impl"):
        # The AI Core takes indices of one shape, for consecutive dimensions.
        indices = list(itertools.dropwhile(lambda index: index is None, args[1]))
        if len({None if index is None else index.shape for index in indices}) > 1:
            return True
        is_large = indices[0].numel() > 100 or args[0].shape[len(args[1]) :].numel() > 70
        return name != "index" and args[0].dtype in (torch.int64, torch.uint8) and is_large
    if name == "gather":
        is_large = args[0].nbytes > _MAX_GATHER_BYTES and args[2].numel() > _MAX_GATHER_INDICES
        return is_large or args[0].dtype == torch.bool
    if name not in _AI_CORE_DTYPES:
        return False
    return (result[0] if isinstance(result, list) else result).dtype not in _AI_CORE_DTYPES[name]

"""CPU references of the `npu::` ops, with their argument constraints on Atlas A2 and A3.

`KERNELS` maps an overload's name to a function that takes the schema's arguments by keyword. A
result that the op leaves undefined is None. A call that breaks a documented rule, or that needs
something not modelled here, raises ValueError: the real shape functions check almost nothing.

The rules come from torch_npu's op documentation and from CANN's for the kernel underneath. Where
they differ the stricter one holds, unless a comment says otherwise.
"""

from . import (  # noqa: F401
    activation,
    attention,
    delta_rule,
    kv_cache,
    matmul,
    moe,
    norm,
    quantization,
    reduce_scatter,
    rotary,
    sampling,
)
from .registry import KERNELS

__all__ = ["KERNELS"]

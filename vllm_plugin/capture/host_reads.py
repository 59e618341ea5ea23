"""Classify the ATen calls that read a tensor's values on the host, which no graph can capture."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# In inference mode these reach a dispatch mode undecomposed, and have no tag.
_UNTAGGED_SCALAR_READS = aten.is_nonzero.default, aten.item.default
_UNTAGGED_DYNAMIC_SHAPES = aten.nonzero_numpy.default, aten.where.default


def reads_scalar(op: Any) -> bool:
    """Return whether `op` returns a tensor's value as a Python scalar."""
    return torch.Tag.data_dependent_output in op.tags or op in _UNTAGGED_SCALAR_READS


def has_dynamic_output_shape(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the output shape of this call depends on the values of its inputs."""
    if op.overloadpacket is aten.index:
        return _has_mask(args[1])
    if op.overloadpacket is aten.one_hot:
        return len(args) < 2 or args[1] < 0
    if op.overloadpacket is aten.repeat_interleave:
        return isinstance(args[:2][-1], Tensor) and kwargs.get("output_size") is None
    return torch.Tag.dynamic_output_shape in op.tags or op in _UNTAGGED_DYNAMIC_SHAPES


def synchronizes_device(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether this call on an accelerator's tensors makes the host wait for their values."""
    if op.overloadpacket in (aten.index_put, aten.index_put_):
        return _has_mask(args[1])
    return reads_scalar(op) or has_dynamic_output_shape(op, args, kwargs)


def _has_mask(indices: list[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)

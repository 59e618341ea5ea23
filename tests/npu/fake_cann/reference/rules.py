"""Argument checks of the reference kernels.

Values are passed by keyword, which names them in errors. A tensor that is None passes every check.
"""

from contextlib import contextmanager

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)

# c10::ScalarType values, which is how an `int` argument of a schema carries a dtype.
_SCALAR_TYPES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    12: torch.qint8,
    15: torch.bfloat16,
}


class ConstraintError(Exception):
    """A failed check, before the op's name is added to its message."""


@contextmanager
def name_op_in_errors(op):
    """Re-raise a ConstraintError as a ValueError that starts with `op`."""
    try:
        yield
    except ConstraintError as rule:
        raise ValueError(f"{op}: {rule}") from None


def to_dtype(value, default=None):
    """Return the dtype of a schema's `int` or dtype argument, or `default` for None."""
    return default if value is None else _SCALAR_TYPES.get(value, value)


def require(condition, rule):
    """Raise ConstraintError with the message `rule` unless `condition` is true."""
    if not condition:
        raise ConstraintError(rule)


def require_one_of(choices, **values):
    """Require each value to be in `choices`."""
    for name, value in values.items():
        if value not in choices:
            raise ConstraintError(f"{name} must be {_format_choices(choices)}, not {value!r}")


def require_between(low, high, **values):
    """Require each value to be from `low` to `high`, inclusive."""
    for name, value in values.items():
        if not low <= value <= high:
            raise ConstraintError(f"{name} must be from {low} to {high}, not {value}")


def require_dtype(dtypes, **tensors):
    """Require each tensor's dtype to be in `dtypes`."""
    for name, tensor in _get_present(tensors):
        if tensor.dtype not in dtypes:
            raise ConstraintError(
                f"{name} must have dtype {_format_choices(dtypes)}, not {tensor.dtype}"
            )


def require_shape(shapes, **tensors):
    """Require each tensor's shape to be in `shapes`."""
    for name, tensor in _get_present(tensors):
        if tensor.shape not in shapes:
            expected = _format_choices(list(shape) for shape in shapes)
            raise ConstraintError(f"{name} must have shape {expected}, not {list(tensor.shape)}")


def require_like(template, **tensors):
    """Require each tensor to have the dtype and shape of `template`."""
    require_dtype([template.dtype], **tensors)
    require_shape([template.shape], **tensors)


def require_rank(low, high, **tensors):
    """Require each tensor to have from `low` to `high` dimensions."""
    for name, tensor in _get_present(tensors):
        if not low <= tensor.dim() <= high:
            expected = low if low == high else f"{low} to {high}"
            raise ConstraintError(f"{name} must have {expected} dimensions, not {tensor.dim()}")


def require_not_empty(**tensors):
    """Require each tensor to have at least one element."""
    for name, tensor in _get_present(tensors):
        require(tensor.numel(), f"{name} must not be empty")


def require_contiguous(**tensors):
    """Require each tensor to be contiguous."""
    for name, tensor in _get_present(tensors):
        require(tensor.is_contiguous(), f"{name} must be contiguous")


def require_contiguous_or_transposed(**tensors):
    """Require each tensor, or its transpose, to be contiguous."""
    for name, tensor in _get_present(tensors):
        dense = tensor.is_contiguous() or tensor.mT.is_contiguous()
        require(dense, f"{name} must be contiguous, or a transposed view of a contiguous tensor")


def require_indices_below(end, **tensors):
    """Require each tensor's entries to be in `range(end)`."""
    for name, tensor in _get_present(tensors):
        if tensor.numel():
            for index in tensor.aminmax():
                rule = f"entries of {name} must be from 0 to {end - 1}, not {index.item()}"
                require(0 <= index.item() < end, rule)


def require_unique(**tensors):
    """Require each tensor's entries to be distinct."""
    for name, tensor in _get_present(tensors):
        require(tensor.unique().numel() == tensor.numel(), f"entries of {name} must be unique")


def _get_present(tensors):
    return [(name, tensor) for name, tensor in tensors.items() if tensor is not None]


def _format_choices(choices):
    return " or ".join(map(repr, choices))

"""Static metadata of each node's value. It is plain data, so a query never adds a shape guard."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import sympy
import torch
from torch.fx import Node

# The token count. It replaces all the symbols that Dynamo created for that dimension.
NUM_TOKENS = sympy.Symbol("num_tokens", integer=True, positive=True)
Size = Any  # An int or a sympy expression.


@dataclass(frozen=True)
class TensorSpec:
    """The metadata of a tensor, whose sizes and strides may be symbolic.

    Attributes:
        storage: An identifier that is equal for tensors that may alias. `==` ignores it.
    """

    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    storage: object = field(default_factory=object, compare=False, repr=False)

    @classmethod
    def from_shape(cls, shape: tuple[Size, ...], dtype: torch.dtype, device: torch.device) -> Self:
        """Return the spec of a contiguous tensor with a new storage."""
        return cls(tuple(shape), _compute_strides(shape), dtype, device)

    @property
    def numel(self) -> Size:
        """The element count."""
        return math.prod(self.shape)

    @property
    def literal_shape(self) -> tuple[int, ...] | None:
        """The shape with -1 for a symbolic size, or None if `reshape` could not infer that size."""
        shape = tuple(size if isinstance(size, int) else -1 for size in self.shape)
        return shape if shape.count(-1) <= 1 and 0 not in shape else None

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are row-major. Dimensions of size 1 are ignored."""
        dims = zip(self.shape, self.stride, _compute_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in dims)

    def view_as_rows(self, *row_shape: int) -> Self | None:
        """Return the view `[rows, *row_shape]` with contiguous rows and one row stride, or None."""
        width = math.prod(row_shape)
        dims: list[tuple[Size, Size]] = []  # Coalesced (size, stride), innermost first.
        for size, stride in zip(self.shape[::-1], self.stride[::-1], strict=True):
            if dims and stride == dims[-1][0] * dims[-1][1]:
                dims[-1] = (dims[-1][0] * size, dims[-1][1])
            elif size != 1:
                dims.append((size, stride))
        if not dims or dims[0][1] != 1 or dims[0][0] % width != 0:
            return None
        if len(dims) == 1:
            num_rows, row_stride = dims[0][0] // width, width
        elif len(dims) == 2 and dims[0][0] == width:
            num_rows, row_stride = dims[1]
        else:
            return None
        stride = (row_stride, *_compute_strides(row_shape))
        return replace(self, shape=(num_rows, *row_shape), stride=stride)


def _compute_strides(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    """Return the strides of a contiguous tensor of `shape`."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def get_value(node: Node) -> Any:
    """Return the node's TensorSpec, Size or layer name, a tuple of these, or None if unknown."""
    return node.meta.get("splice_value")


def set_value(node: Node, value: Any) -> Node:
    """Attach `value` to `node` as its static metadata, and return `node`."""
    node.meta["splice_value"] = value
    return node


def is_size(value: Any) -> bool:
    """Return whether `value` is a concrete or symbolic integer, and not a bool."""
    return isinstance(value, int | sympy.Expr) and not isinstance(value, bool)


def iter_tensor_specs(value: Any) -> Iterator[TensorSpec]:
    """Yield each TensorSpec in `value`, which may be a nested tuple."""
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from iter_tensor_specs(item)


def get_free_symbols(value: Any) -> set[sympy.Symbol]:
    """Return the free symbols of all sizes and strides in `value`."""
    if isinstance(value, TensorSpec):
        return get_free_symbols(value.shape + value.stride)
    if isinstance(value, tuple):
        return set().union(*map(get_free_symbols, value))
    return value.free_symbols if isinstance(value, sympy.Expr) else set()


def map_sizes(value: Any, convert: Callable[[sympy.Expr], Any]) -> Any:
    """Return `value` with `convert` applied to each symbolic size and stride."""
    if isinstance(value, TensorSpec):
        shape, stride = map_sizes((value.shape, value.stride), convert)
        return replace(value, shape=shape, stride=stride)
    if isinstance(value, tuple):
        return tuple(map_sizes(item, convert) for item in value)
    return convert(value) if isinstance(value, sympy.Expr) else value


def substitute_symbols(value: Any, replacements: dict[sympy.Symbol, Size]) -> Any:
    """Return `value` with `replacements` applied. A size that becomes constant is an int."""

    def convert_size(size: sympy.Expr) -> Size:
        size = sympy.sympify(size.xreplace(replacements))
        return int(size) if size.is_Integer else size

    return map_sizes(value, convert_size)

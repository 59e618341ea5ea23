"""The pattern language in which a rule describes a subgraph.

Matching yields every match, so that a rule which declines one can fall back to the next. A list or
tuple matches item by item, and any other value that is not a Pattern matches by type and equality.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from vllm_plugin.fx.nodes import get_arguments, get_op_name, is_reshape, is_view
from vllm_plugin.fx.values import TensorSpec, get_value


class Bindings(NamedTuple):
    """The immutable state of a partial or complete match.

    Attributes:
        values: Each bound value, keyed both by its name and by the Var that matched it.
        nodes: The matched nodes that a rewrite would replace. Their inputs are not included.
    """

    values: Mapping[Any, Any] = {}
    nodes: frozenset[Node] = frozenset()

    def with_node(self, node: Node) -> "Bindings":
        """Return a copy that has `node` among its matched nodes."""
        return Bindings(self.values, self.nodes | {node})


class Pattern:
    """The base class of patterns."""

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield an extension of `bindings` for each way in which `value` matches."""
        raise NotImplementedError


def match_pattern(pattern: Any, value: Any, bindings: Bindings) -> Iterator[Bindings]:
    """Yield each match of `value` with `pattern`, which is a Pattern, a sequence or a literal."""
    if isinstance(pattern, Pattern):
        yield from pattern.match(value, bindings)
    elif not isinstance(pattern, list | tuple):
        if type(pattern) is type(value) and pattern == value:
            yield bindings
    elif isinstance(value, list | tuple) and len(value) == len(pattern):
        if not pattern:
            yield bindings
            return
        for partial in match_pattern(pattern[0], value[0], bindings):
            yield from match_pattern(pattern[1:], value[1:], partial)


class Wildcard(Pattern):
    """Match any value, and bind nothing."""

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield `bindings` unchanged."""
        yield bindings


ANY = Wildcard()


class Var(Pattern):
    """Bind a value that matches `pattern` to `name`. Every use of a name must match one value."""

    def __init__(self, name: str, pattern: Any = ANY) -> None:
        self.name, self.pattern = name, pattern

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of the inner pattern, unless the name is bound to another value."""
        if bindings.values.get(self.name, value) != value:
            return
        # Matching the inner pattern again at each use would only yield duplicates.
        if self in bindings.values:
            yield bindings
        else:
            values = {**bindings.values, self.name: value, self: value}
            yield from match_pattern(self.pattern, value, Bindings(values, bindings.nodes))


class Number(Var):
    """Bind an int or float constant to `name`."""

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of a Var if `value` is a number."""
        if isinstance(value, int | float):
            yield from super().match(value, bindings)


class OneOf(Pattern):
    """Match any of `options`."""

    def __init__(self, *options: Any) -> None:
        self.options = options

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of each option in order, so that earlier options have priority."""
        for option in self.options:
            yield from match_pattern(option, value, bindings)


class Call(Pattern):
    """Match a call of an op.

    Args:
        name: The op's name, as `get_op_name` returns it, or the function that the graph calls.
        args: A pattern for each argument by position, including those that have defaults.
        keep: Whether the node is only context for the match, and stays in the graph.
    """

    def __init__(self, name: str | Callable[..., Any], *args: Any, keep: bool = False) -> None:
        self.name, self.args, self.keep = name, args, keep

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of the arguments if `value` is a node that calls the op."""
        if isinstance(value, Node) and self.name in (get_op_name(value), _get_function(value)):
            bindings = bindings if self.keep else bindings.with_node(value)
            yield from match_pattern(self.args, get_arguments(value), bindings)


def _get_function(node: Node) -> Any:
    return node.target if node.op == "call_function" else None


def either_order(name: str, first: Any, second: Any) -> Pattern:
    """Return a pattern for the commutative op `name`, with its two operands in either order."""
    return OneOf(Call(name, first, second), Call(name, second, first))


class After(Pattern):
    """Match `pattern` at a node whose predecessor in graph order matches `previous`."""

    def __init__(self, previous: Pattern, pattern: Pattern) -> None:
        self.previous, self.pattern = previous, pattern

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the joint matches of `value` and `value.prev`."""
        for partial in self.pattern.match(value, bindings):
            yield from self.previous.match(value.prev, partial)


class Reshaped(Pattern):
    """Match `pattern` followed by zero or more reshapes."""

    def __init__(self, pattern: Any) -> None:
        self.pattern = pattern

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches in order of increasing reshape count."""
        yield from match_pattern(self.pattern, value, bindings)
        if isinstance(value, Node) and is_reshape(value):
            yield from self.match(value.args[0], bindings.with_node(value))


class Copied(Pattern):
    """Match `pattern` followed by a reshape that copies it, and then by any reshapes."""

    def __init__(self, pattern: Any) -> None:
        self.pattern = pattern

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of the input of the last reshape that is not a view."""
        if isinstance(value, Node) and is_reshape(value):
            source = self if is_view(value) else self.pattern
            yield from match_pattern(source, value.all_input_nodes[0], bindings.with_node(value))


class Cast(Pattern):
    """Match any form of `x.to(...)` that keeps the device and has a floating-point result."""

    def __init__(self, pattern: Any) -> None:
        self.pattern = pattern

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of `x`."""
        if isinstance(value, Node) and get_op_name(value) == "to":
            result, source = get_value(value), value.all_input_nodes[0]
            if result.dtype.is_floating_point and result.device == get_value(source).device:
                yield from match_pattern(self.pattern, source, bindings.with_node(value))


class Half(Pattern):
    """Match the first (`which` is 0) or second (1) half of the last dimension of `pattern`."""

    def __init__(self, which: int, pattern: Any) -> None:
        self.which, self.pattern = which, pattern

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the matches of a slice `x[..., a:b]` or of one result of `x.chunk(2, -1)`."""
        if not isinstance(value, Node) or get_op_name(value) != "getitem":
            return
        source, index = value.args
        spec = get_value(source) if isinstance(source, Node) else None
        if isinstance(spec, TensorSpec) and self._is_half_slice(index, spec):
            yield from match_pattern(self.pattern, source, bindings.with_node(value))
        elif isinstance(spec, tuple) and len(set(spec)) == 1 and index == self.which:
            yield from Call("chunk", self.pattern, 2, -1).match(source, bindings.with_node(value))

    def _is_half_slice(self, index: Any, spec: TensorSpec) -> bool:
        if not (isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis):
            return False
        if not isinstance(part := index[1], slice) or not isinstance(width := spec.shape[-1], int):
            return False
        if width % 2 or any(isinstance(n, Node) for n in (part.start, part.stop, part.step)):
            return False
        return part.indices(width) == (self.which * width // 2, (self.which + 1) * width // 2, 1)


def find_candidate_roots(pattern: Pattern, graph: Graph) -> list[Node]:
    """Return the nodes of `graph` that may match `pattern`. This is faster than trying each."""
    if (ops := _get_root_ops(pattern)) is None:
        return list(graph.nodes)
    return [node for node in graph.nodes if get_op_name(node) in ops or _get_function(node) in ops]


def _get_root_ops(pattern: Any) -> list[Any] | None:
    """Return the `Call.name` of each outermost call, or None if `pattern` may match any node."""
    if type(pattern) is Call:  # A subclass may match in another way.
        return [pattern.name]
    if type(pattern) in (Var, After):
        return _get_root_ops(pattern.pattern)
    if type(pattern) is OneOf and None not in (
        options := list(map(_get_root_ops, pattern.options))
    ):
        return [op for ops in options for op in ops or ()]
    return None

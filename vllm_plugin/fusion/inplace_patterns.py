"""Patterns for vLLM's layers that write to a tensor which they have just created."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import Bindings, Pattern
from vllm_plugin.fx.nodes import get_op_name


class Allocation(Pattern):
    """Match a call that allocates an uninitialised tensor."""

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield `bindings` with the node `value`, if that is such a call."""
        if isinstance(value, Node) and (
            get_op_name(value) == "empty" or value.target is torch.empty_strided
        ):
            yield bindings.with_node(value)


class Written(Pattern):
    """Match `pattern` at a node whose successor in graph order matches `writer`, which writes it.

    No other node lies between the two, so a fused op may be inserted before either.
    """

    def __init__(self, pattern: Pattern, writer: Pattern) -> None:
        self.pattern, self.writer = pattern, writer

    def match(self, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        """Yield the joint matches of `value` and `value.next`."""
        for partial in self.pattern.match(value, bindings):
            yield from self.writer.match(value.next, partial)

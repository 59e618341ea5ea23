"""Rewrite one match. The safety checks that apply to every rule are here."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from vllm_plugin.fusion.patterns import Bindings, Pattern
from vllm_plugin.fx.nodes import (
    get_op_name,
    get_storages,
    get_written_storages,
    is_unfused_pointwise,
    is_view,
    iter_users,
)
from vllm_plugin.fx.values import TensorSpec, get_value, iter_tensor_specs, set_value
from vllm_plugin.ops.cache_format import CacheFormat, get_cache_format
from vllm_plugin.ops.definition import OPS, FusedOp
from vllm_plugin.ops.kernel_set import KernelSet, Softmax

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# From an old node to its new node, or to one per result, with None for a result that is fused away.
Replacements = Mapping[Node, Node | Sequence[Node | None]]


class DeclineError(Exception):
    """A rewrite is unsafe or unsupported. The message goes into the report's `declined`."""


def require(condition: object, reason: str) -> None:
    """Decline the current match with `reason` unless `condition` is true."""
    if not condition:
        raise DeclineError(reason)


@dataclass(frozen=True)
class Rule:
    """One fusion.

    Attributes:
        name: Its name in the report and in `disabled_rules`.
        op: The fused op that it emits. The rule runs only where the device has a kernel for it.
        pattern: The subgraph that it matches.
        rewrite: Inserts the new nodes for a match and returns the replacements, or declines.
    """

    name: str
    op: FusedOp
    pattern: Pattern
    rewrite: Callable[["Match"], Replacements]


class AttentionInfo(NamedTuple):
    """The properties of an attention layer that a rule may read. The cache key has only these.

    Attributes:
        impl: The class name of the layer's attention implementation.
        softmax: Its softmax parameters, or the reason why only vLLM's kernel can compute it.
    """

    impl: str
    softmax: Softmax | str
    cache_format: CacheFormat
    attn_type: str
    num_kv_heads: int
    head_size: int
    head_size_v: int
    kv_cache_torch_dtype: torch.dtype


@dataclass(frozen=True)
class Target:
    """The deployment for which a graph is fused.

    Attributes:
        kernels: The device's kernels.
        layers: vLLM's `static_forward_context`, which maps a layer name to its module.
        splitting_ops: The setting of that name in vLLM's compilation config.
        get_rejection: Maps an op and the specs of a call to why the vendor's kernels were selected
            for it in the current compile range, or to None.
    """

    kernels: KernelSet
    layers: Mapping[str, torch.nn.Module]
    splitting_ops: Sequence[str] = ()
    get_rejection: Callable[[FusedOp, Sequence[Any]], str | None] = lambda op, specs: None

    def get_attention(self, name: str) -> AttentionInfo:
        """Return the properties of the layer `name`, with None for any that it does not have."""
        layer = self.layers[name]
        impl = type(getattr(layer, "impl", None)).__name__
        attributes = (getattr(layer, field, None) for field in AttentionInfo._fields[3:])
        softmax = self.kernels.get_softmax(layer)
        return AttentionInfo._make((impl, softmax, get_cache_format(layer), *attributes))

    @property
    def fused_splitting_ops(self) -> list[str]:
        """The ops at which a fused graph is split: `splitting_ops` and their fused wrappers."""
        wrappers = (op for op in OPS.values() if op.wrapped_op in self.splitting_ops)
        return [*self.splitting_ops, *(f"splice::{op.name}" for op in wrappers)]


class Match:
    """One match of a pattern, as a rule's `rewrite` function receives it.

    A method whose check fails raises DeclineError, and the graph is left unchanged.

    Args:
        root: The node that matched the outermost pattern. New nodes are inserted just before it.
        bindings: The matched nodes and the values of the pattern's variables.
        target: The deployment to fuse for.
        written: The storages that any node of the graph writes.
    """

    def __init__(self, root: Node, bindings: Bindings, target: Target, written: set[Any]) -> None:
        self.root = root
        self.target = target
        self._bindings = bindings
        self._written = written
        self._created: list[Node] = []

    def __getitem__(self, name: str) -> Any:
        """Return the value bound to `name`, or None if its branch of the pattern did not match."""
        return self._bindings.values.get(name)

    def get_spec(self, node: Any) -> TensorSpec:
        """Return the TensorSpec of `node`. Decline unless it is a tensor with a dimension."""
        spec = get_value(node) if isinstance(node, Node) else None
        if not isinstance(spec, TensorSpec) or not spec.shape:
            raise DeclineError("an operand is a scalar")
        return spec

    def get_width(self, node: Any) -> int:
        """Return the size of the last dimension of `node`. Decline if it is symbolic or 0."""
        width = self.get_spec(node).shape[-1]
        require(isinstance(width, int) and width > 0, "a last dimension is dynamic or empty")
        return width

    def rows(self, node: Node, *row_shape: int) -> Node:
        """Return `node` viewed as `[rows, *row_shape]`, which is the layout that kernels take.

        `row_shape` defaults to the last dimension. Decline unless each row is contiguous and all
        rows are one stride apart.
        """
        row_shape = row_shape or (self.get_width(node),)
        if (spec := self.get_spec(node).view_as_rows(*row_shape)) is None:
            raise DeclineError("layout: an operand's rows are not contiguous with a single stride")
        return self.insert_reshape(node, spec)

    def check_constant(self, node: Node | None) -> Node | None:
        """Return the optional operand `node`. Decline unless it is a read-only graph input.

        A kernel may read such an operand before the previous launch has finished.
        """
        if node is not None:
            require(node.op == "placeholder", "a weight is computed in the graph")
            is_read_only = self._written.isdisjoint(get_storages(node))
            require(is_read_only, "mutation: the graph writes to a weight")
        return node

    def parameter(self, node: Node | None, *shape: int) -> Node | None:
        """Return the optional weight `node`. Decline unless it is a contiguous `shape` constant."""
        if node is not None:
            require(self.get_spec(node).shape == shape, f"a weight's shape is not {shape}")
            require(self.get_spec(node).is_contiguous, "layout: a weight is not contiguous")
        return self.check_constant(node)

    def get_attention(self, layer: Any) -> AttentionInfo:
        """Return the properties of the layer that an op's `layer_name` argument refers to."""
        name = get_value(layer) if isinstance(layer, Node) else layer
        return self.target.get_attention(getattr(name, "value", name))

    def decline_if_inductor_can_fuse(self) -> None:
        """Decline if Inductor can fuse the root with a user, so that the rule saves no launch."""
        has_inductor = self.target.kernels.get_inductor_target is not None
        if has_inductor and any(map(is_unfused_pointwise, iter_users(self.root))):
            raise DeclineError("Inductor can fuse it with a pointwise user")

    def insert_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], value: Any, **kwargs: Any
    ) -> Node:
        """Insert and return a node that calls `function`, with `value` as its static metadata."""
        with self.root.graph.inserting_before(self.root):
            node = self.root.graph.call_function(function, args, kwargs)
        self._created.append(node)
        return set_value(node, value)

    def insert_reshape(self, node: Node, spec: TensorSpec) -> Node:
        """Return `node` reshaped to `spec`, or `node` itself if it has that shape already."""
        if spec.shape == get_value(node).shape:
            return node
        require(spec.literal_shape, "more than one dimension is dynamic")
        return self.insert_call(torch.reshape, (node, spec.literal_shape), spec)

    def allocate(self, rows: Node, width: int, dtype: torch.dtype) -> Node:
        """Return a new tensor for an op to fill, with the shape of `rows[:, :width]`."""
        spec = self.get_spec(rows)
        shape = spec.shape[0], width
        if shape != spec.shape:
            index = slice(None), slice(width)
            rows = self.insert_call(operator.getitem, (rows, index), replace(spec, shape=shape))
        options = {"dtype": dtype, "memory_format": torch.contiguous_format}
        result = TensorSpec.from_shape(shape, dtype, spec.device)
        return self.insert_call(torch.empty_like, (rows,), result, **options)

    def fuse(self, op: FusedOp, *args: Any) -> list[Node]:
        """Insert a call of `op`, and return a node for each of its results.

        Decline unless the device's kernel supports the dtypes, device and shapes of `args`.
        """
        values = [get_value(arg) if isinstance(arg, Node) else arg for arg in args]
        tensors = [value for value in values if isinstance(value, TensorSpec)]
        dtype, device, kernels = tensors[0].dtype, tensors[0].device, self.target.kernels
        require(dtype in FLOAT_DTYPES, f"dtype: there is no kernel for {dtype}")
        for name, value in zip(op.parameters, values, strict=False):
            # Quantisation scales and 8-bit weights have their own dtypes.
            if isinstance(value, TensorSpec) and name not in op.scale_parameters:
                is_exempt = not value.dtype.is_floating_point or value.dtype.itemsize == 1
                is_exempt |= value.dtype == torch.float32 and name in op.float32_parameters
                reason = f"dtype: {name} is {value.dtype}, expected {dtype}"
                require(is_exempt or value.dtype == dtype, reason)
        is_on_device = all(tensor.device.type == kernels.device_type for tensor in tensors)
        require(is_on_device, f"an operand is not on the {kernels.device_type} device")
        if unsupported_reason := kernels.kernels[op].get_unsupported_reason(*values):
            raise DeclineError(f"limit: {unsupported_reason}")
        if rejection := self.target.get_rejection(op, values):
            raise DeclineError(rejection)
        specs = [TensorSpec.from_shape(*output, device) for output in op.infer_outputs(*values)]
        if len(specs) == 1:
            return [self.insert_call(op.target, args, specs[0])]
        call = self.insert_call(op.target, args, tuple(specs))
        return [self.insert_call(operator.getitem, (call, i), spec) for i, spec in enumerate(specs)]

    def apply_rule(self, rule: Rule) -> None:
        """Rewrite the match with `rule`, or raise DeclineError and leave the graph unchanged."""
        try:
            replacements = _flatten_replacements(rule.rewrite(self))
            early_views = self._check_users(replacements)
            self._check_writes()
            replacements = {old: self._reshape_like(old, new) for old, new in replacements.items()}
        except DeclineError:
            _erase_unused(self._created)
            raise
        for view in sorted(early_views):
            self.root.prepend(view)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
            _update_aliases(new, get_value(old).storage, get_value(new).storage)
        # An op without results is kept for its side effects.
        erasable = [node for node in self._created if get_value(node) != ()]
        _erase_unused([*self._bindings.nodes, *replacements, *erasable])

    def _reshape_like(self, old: Node, new: Node) -> Node:
        """Return `new` with the shape of `old`. Decline if it cannot replace `old`."""
        expected, actual = get_value(old), get_value(new)
        reason = f"dtype: the result would change from {expected.dtype} to {actual.dtype}"
        require(expected.dtype == actual.dtype, reason)
        require(expected.numel == actual.numel, "an operand is broadcast")
        require(expected.is_contiguous, "layout: the result is not contiguous")
        return self.insert_reshape(new, replace(expected, storage=actual.storage))

    def _check_users(self, replacements: Mapping[Node, Node]) -> set[Node]:
        """Decline if a node outside the match needs a value that the rewrite removes or delays.

        Returns:
            The views of a result that precede the root. They read no data, so they can follow it.
        """
        matched = self._bindings.nodes | replacements.keys()
        early_users: list[Node] = []
        for node in matched:
            outside_users = [user for user in node.users if user not in matched]
            if node in replacements:
                early_users += [user for user in outside_users if user < self.root]
            elif outside_users:
                source = node  # A view of one of the match's inputs can stay in the graph.
                while source in matched:
                    require(is_view(source), "outside user: an intermediate is read elsewhere")
                    source = source.all_input_nodes[0]
        for view in early_users:  # The list grows by the users of each view.
            is_movable = is_view(view) and view not in matched and view not in self._created
            require(is_movable, "outside user: a result is read before the fused op would run")
            early_users += [user for user in view.users if user <= self.root]
        return set(early_users)

    def _check_writes(self) -> None:
        """Decline if moving a read to the root's position would cross a write to its storage."""
        read: set[object] = set()
        node = min(self._bindings.nodes)
        while node is not self.root:
            if node not in self._bindings.nodes:
                # The fused op itself may overwrite one of its inputs.
                is_safe = node in self._created or not read & get_written_storages(node)
                require(is_safe, "mutation: an operand is written before the fused op would run")
            elif not is_view(node):
                read |= get_storages(*node.all_input_nodes)
            node = node.next


def _flatten_replacements(replacements: Replacements) -> dict[Node, Node]:
    """Expand each replacement of a multi-result node into one for each of its `getitem` users."""
    flattened = {}
    for old, new in replacements.items():
        if isinstance(new, Node):
            flattened[old] = new
            continue
        for user in old.users:
            if get_op_name(user) != "getitem" or not isinstance(index := user.args[1], int):
                raise DeclineError("several results are used as one tuple")
            if (result := new[index]) is not None:
                flattened[user] = result
    return flattened


def _erase_unused(nodes: Sequence[Node]) -> None:
    """Erase those of `nodes` that have no users.

    Dead code elimination would be unsafe: Dynamo's graph is not functional, so other nodes without
    users may have side effects.
    """
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def _update_aliases(node: Node, old_storage: object, new_storage: object) -> None:
    """Record that the transitive users of `node` that aliased `old_storage` alias `new_storage`."""

    def update_spec(spec: TensorSpec) -> TensorSpec:
        return replace(spec, storage=new_storage) if spec.storage == old_storage else spec

    for user in node.users:
        if any(spec.storage == old_storage for spec in iter_tensor_specs(get_value(user))):
            set_value(user, tree_map_only(TensorSpec, update_spec, get_value(user)))
            _update_aliases(user, old_storage, new_storage)

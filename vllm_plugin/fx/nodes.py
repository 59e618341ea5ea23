"""Normalise the op name and arguments of a Dynamo node, and find the storages that it accesses."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, Node
from torch.nn import functional

from vllm_plugin.fx.values import TensorSpec, get_value, is_size, iter_tensor_specs

_TARGETS = {
    "add": (operator.add, torch.add),
    "sub": (operator.sub, torch.sub),
    "mul": (operator.mul, torch.mul),
    "neg": (operator.neg, torch.neg),
    "mod": (operator.mod,),
    "eq": (operator.eq,),
    "lt": (operator.lt,),
    "and": (operator.and_,),
    "pow": (operator.pow, torch.pow),
    "tanh": (torch.tanh,),
    "sigmoid": (torch.sigmoid,),
    "rsqrt": (torch.rsqrt,),
    "where": (torch.where,),
    "arange": (torch.arange,),
    "getitem": (operator.getitem,),
    "cat": (torch.cat,),
    "stack": (torch.stack,),
    "chunk": (torch.chunk,),
    "split": (torch.split,),
    "reshape": (torch.reshape,),
    "transpose": (torch.transpose,),
    "silu": (functional.silu,),
    "gelu": (functional.gelu,),
    "layer_norm": (functional.layer_norm,),
    "linear": (functional.linear,),
    "matmul": (torch.matmul, torch.mm, torch.bmm, operator.matmul),
    "embedding": (functional.embedding,),
    "empty": (torch.empty, torch.empty_like, torch.empty_strided),
}
_OP_NAMES: dict[Any, str] = {f: name for name, functions in _TARGETS.items() for f in functions}
# The parameters, in order and with their defaults, of the ops that have no schema.
_SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": {"input": None, "weight": None, "bias": None},
    "cat": {"tensors": None, "dim": 0},
    "stack": {"tensors": None, "dim": 0},
    "chunk": {"input": None, "chunks": None, "dim": 0},
    "split": {"input": None, "split_size": None, "dim": 0},
    "arange": {"end": None, "device": None},
    "repeat_interleave": {"input": None, "repeats": None, "dim": None},
    "mean": {"input": None, "dim": None, "keepdim": False},
    "silu": {"input": None, "inplace": False},
    "to": {"input": None, "dtype": None, "device": None},
    "gelu": {"input": None, "approximate": "none"},
    "layer_norm": dict.fromkeys(["input", "normalized_shape", "weight", "bias"]) | {"eps": 1e-5},
}
_SHAPE_OPS = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_RESHAPE_OPS = _SHAPE_OPS | {"contiguous"}  # These keep the elements in row-major order.
_INDEXING_OPS = {"getitem", "split", "chunk", "unbind", "narrow", "select"}
_STRIDE_OPS = {"transpose", "permute", "t", "aten::numpy_T", "expand"}
_CONVERSION_OPS = {"detach", "to", "type_as", "float", "long"}
_POSSIBLE_VIEW_OPS = _RESHAPE_OPS | _INDEXING_OPS | _STRIDE_OPS | _CONVERSION_OPS
_NON_POINTWISE_OPS = {"linear", "matmul", "embedding", "empty", "new_empty"}
_INPLACE_DIM_OPS = {"squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_"}
_INPLACE_RESHAPE_OPS = _INPLACE_DIM_OPS | {"as_strided_", "resize_", "resize_as_", "set_"}


def get_op_name(node: Node) -> str | None:
    """Return a short name such as "add", "namespace::name" for a registered op, or None.

    The operator, function and method forms of an op have the same name.
    """
    target = node.target
    if node.op == "call_method":
        return "eq" if target == "__eq__" else str(target)  # Torch 2.11 traces `==` as a method.
    if node.op != "call_function":
        return None
    if isinstance(target, OpOverload):
        return target._schema.name
    if isinstance(target, OpOverloadPacket):
        return target._qualified_op_name
    return _OP_NAMES.get(target)


def _get_schema(node: Node) -> torch.FunctionSchema | None:
    target = node.target
    if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    return target._schema if isinstance(target, OpOverload) else None


def get_arguments(node: Node) -> tuple[Any, ...] | None:
    """Return all arguments by position, defaults included, or None if a keyword is unknown."""
    if schema := _get_schema(node):
        signature = {arg.name: arg.default_value for arg in schema.arguments}
    else:
        signature = _SIGNATURES.get(get_op_name(node) or "", {})
    defaults = dict(list(signature.items())[len(node.args) :])
    if not node.kwargs.keys() <= defaults.keys():
        return None
    return (*node.args, *(defaults | node.kwargs).values())


def get_storages(*nodes: Node) -> set[object]:
    """Return the storage identifiers of all tensors in the values of `nodes`."""
    return {spec.storage for node in nodes for spec in iter_tensor_specs(get_value(node))}


def is_view(node: Node) -> bool:
    """Return whether the result of `node` aliases its first argument, so that no kernel runs."""
    if get_op_name(node) not in _POSSIBLE_VIEW_OPS or not isinstance(node.args[0], Node):
        return False
    return get_storages(node) <= get_storages(node.args[0])


def is_unfused_pointwise(node: Node) -> bool:
    """Return whether `node` is a small tensor op that Inductor could fuse with its neighbours."""
    if not node.op.startswith("call") or not get_storages(node) or is_view(node):
        return False
    name = get_op_name(node) or ""
    return name not in _NON_POINTWISE_OPS and name.rpartition("::")[0] in ("", "aten", "vllm_ir")


def iter_users(node: Node) -> Iterator[Node]:
    """Yield the non-view nodes that use the value of `node`, directly or through views."""
    for user in node.users:
        yield from iter_users(user) if is_view(user) else (user,)


def is_reshape(node: Node) -> bool:
    """Return whether `node` keeps the dtype and the row-major element order of its input."""
    if get_op_name(node) not in _RESHAPE_OPS:
        return False
    source = get_value(node.all_input_nodes[0])
    # `view(dtype)` reinterprets bits.
    return isinstance(source, TensorSpec) and source.dtype == get_value(node).dtype


def is_inplace_reshape(node: Node) -> bool:
    """Return whether `node` changes a tensor's shape or strides in place.

    Dynamo records only a tensor's final shape, so no shape in such a graph is reliable.
    """
    return (get_op_name(node) or "").removeprefix("aten::") in _INPLACE_RESHAPE_OPS


def get_written_storages(node: Node) -> set[object]:
    """Return a conservative superset of the storages that `node` writes."""
    if not node.op.startswith("call") or is_view(node):
        return set()
    if (schema := _get_schema(node)) and (values := get_arguments(node)):
        written: list[Node] = []
        for arg, value in zip(schema.arguments, values, strict=True):
            if arg.alias_info and arg.alias_info.is_write:
                torch.fx.node.map_arg(value, written.append)
        return get_storages(*written)
    result = get_value(node)
    if is_size(result) or (isinstance(result, tuple) and result and all(map(is_size, result))):
        return set()
    read = get_storages(*node.all_input_nodes)
    is_opaque = isinstance(node.target, HigherOrderOperator | OpOverloadPacket)
    if is_opaque or node.op == "call_module" or not get_storages(node):
        return read
    # In-place and `out=` calls return the tensor that they wrote.
    return read & get_storages(node)


def get_graph_writes(graph: Graph) -> set[object]:
    """Return the storages that any node of `graph` may write."""
    return set().union(*map(get_written_storages, graph.nodes))

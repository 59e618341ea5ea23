"""Sequence parallelism: each tensor-parallel rank adds and normalises only a shard of the tokens.

An all-reduce becomes a reduce-scatter before the norm and an all-gather after it. The residual
stays sharded from one norm to the next, and is gathered only where something else reads it.
"""

import operator
from dataclasses import replace

import torch
from torch.fx import Node
from vllm.distributed import get_tp_group

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import dense, norms
from vllm_plugin.fx.values import (
    NUM_TOKENS,
    Size,
    TensorSpec,
    get_value,
    set_value,
    substitute_symbols,
)
from vllm_plugin.ops import fused

_GROUP, _WORLD_SIZE = Var("group"), Var("world_size")


def _copy_spec(spec: TensorSpec, row_count: Size | None = None) -> TensorSpec:
    """Return the spec of a new tensor like `spec`, with `row_count` rows if that is given."""
    shape = spec.shape if row_count is None else (row_count, *spec.shape[1:])
    return TensorSpec.from_shape(shape, spec.dtype, spec.device)


def _find_size(m: Match, size: Size) -> Node | int:
    """Return `size` as an argument: itself if it is constant, or else the input that holds it."""
    if isinstance(size, int):
        return size
    inputs = [node for node in m.root.graph.find_nodes(op="placeholder") if get_value(node) == size]
    require(inputs, "the row count is not an input of the graph")
    return inputs[0]


def _gather_rows(m: Match, shard: Node, world_size: int, row_count: Size) -> Node:
    """Return the first `row_count` rows of all ranks' `shard`. The others are padding."""
    shard_spec = m.get_spec(shard)
    spec = _copy_spec(shard_spec, shard_spec.shape[0] * world_size)
    args = shard, 0, world_size, m["group"]
    padded = m.insert_call(torch.ops.vllm.all_gather.default, args, spec)
    rows = slice(None, _find_size(m, row_count))
    unpadded = replace(spec, shape=(row_count, spec.shape[1]))
    return m.insert_call(operator.getitem, (padded, rows), unpadded)


def _shard_residual(m: Match, shard_spec: TensorSpec) -> Node:
    """Return this rank's rows of the residual, which the previous match may have gathered."""
    if (shard := m["residual_shard"]) is None:
        chunk = torch.ops.vllm.sequence_parallel_chunk_impl.default
        return m.insert_call(chunk, (m.rows(m["residual"]),), _copy_spec(shard_spec))
    is_prefix = isinstance(rows := m["rows"], slice) and rows.start is rows.step is None
    require(is_prefix and m.get_spec(shard) == shard_spec, "the residual has other shards")
    return shard


def _shard_add_norm(m: Match) -> Replacements:
    widths = {m.get_width(node) for node in (m["x"], m["addend"], m.root.args[0])}
    require(len(widths) == 1, "a reshape changes the rows' width")
    addends = {(spec.shape, spec.dtype) for spec in map(m.get_spec, (m["residual"], m["addend"]))}
    require(len(addends) == 1, "the residual is broadcast or has another dtype")
    x = m.rows(m["x"])
    world_size, row_count = get_tp_group().world_size, m.get_spec(x).shape[0]
    (x,) = m.fuse(fused.REDUCE_SCATTER_ROWS, x, world_size, m["group"])
    spec = m.get_spec(x)
    args = x, _shard_residual(m, spec), m["norm_weight"], m["eps"], None
    specs = _copy_spec(spec), _copy_spec(spec)
    # A later rule fuses this op.
    norm = m.insert_call(torch.ops.vllm_ir.fused_add_rms_norm.default, args, specs)
    shards = [m.insert_call(operator.getitem, (norm, i), each) for i, each in enumerate(specs)]
    normed, residual_sum = (_gather_rows(m, shard, world_size, row_count) for shard in shards)
    if m["native"]:
        return {m.root: (normed, residual_sum)}
    if len(m["residual_sum"].users) == 1:  # Only the norm reads it, so it need not be gathered.
        return {m.root: normed}
    return {m.root: normed, m["residual_sum"]: residual_sum}


def _fuse_linear_reduce_scatter(m: Match) -> Replacements:
    weight, bias = dense.get_weight_and_bias(m)
    require(bias is None, "the matmul has a bias")
    is_matrix = m.get_spec(m.root).shape[1:] == (m.get_width(m["linear"]),)
    require(is_matrix, "the scattered tensor is not the matmul's rows")
    args = m.rows(m["x"]), weight, m["world_size"], m["group"]
    (shard,) = m.fuse(fused.LINEAR_REDUCE_SCATTER, *args)
    # The two row counts may be different expressions of the token count, with that period.
    spec, token_counts = m.get_spec(m.root), range(1, 2 * m["world_size"] + 1)
    sizes = spec.shape[0], m.get_spec(shard).shape[0]
    row_counts = (substitute_symbols(sizes, {NUM_TOKENS: count}) for count in token_counts)
    require(all(old == new for old, new in row_counts), "the rows have other padding")
    return {m.root: set_value(shard, _copy_spec(spec))}


_ADDEND = Var("addend", Reshaped(Call("vllm::all_reduce", norms.X, _GROUP)))
_ALL_GATHER = Call("vllm::all_gather", Var("residual_shard"), 0, ANY, _GROUP)
_RESIDUAL = Var("residual", OneOf(Reshaped(Call("getitem", _ALL_GATHER, Var("rows"))), ANY))
_NORM_OPTIONS = norms.NORM_WEIGHT, norms.EPS, None
_ADD_NORM = OneOf(
    Var("native", Call("vllm_ir::fused_add_rms_norm", _ADDEND, _RESIDUAL, *_NORM_OPTIONS)),
    norms.match_rms_norm(Reshaped(Var("residual_sum", either_order("add", _ADDEND, _RESIDUAL)))),
)
_LINEAR = Reshaped(dense.match_linear(norms.X))
_PADDED_LINEAR = Call(torch._C._nn.pad, _LINEAR, (0, 0, 0, ANY), "constant", None)
_REDUCE_SCATTER = OneOf(
    Call("splice::reduce_scatter_rows", _LINEAR, _WORLD_SIZE, _GROUP),
    # vLLM's MoE models shard the tokens themselves under expert, data and tensor parallelism.
    Call("vllm::reduce_scatter", OneOf(_PADDED_LINEAR, _LINEAR), 0, _WORLD_SIZE, _GROUP),
)

RULES = (
    # rms_norm(all_reduce(x) + residual) -> all_gather(rms_norm(reduce_scatter(x) + residual))
    Rule("sequence_parallel", fused.REDUCE_SCATTER_ROWS, _ADD_NORM, _shard_add_norm),
    # reduce_scatter(linear(x)), with optional padding in between
    Rule(
        "linear_reduce_scatter",
        fused.LINEAR_REDUCE_SCATTER,
        _REDUCE_SCATTER,
        _fuse_linear_reduce_scatter,
    ),
)

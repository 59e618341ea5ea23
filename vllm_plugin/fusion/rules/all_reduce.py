"""Rules that fuse a tensor-parallel all-reduce with the residual addition and norm after it.

vLLM also fuses a norm without a residual, for which it first fills one with zeros. The other rules
need no more launches than that.
"""

from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Pattern, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import norms, quantized, static_fp8
from vllm_plugin.fx.nodes import get_storages
from vllm_plugin.fx.values import get_value
from vllm_plugin.ops import fused
from vllm_plugin.ops.fp8 import FP8_DTYPE

_ALL_REDUCE = Var("all_reduce", Call("vllm::all_reduce", Var("partial"), Var("group")))
_X = Var("x", Reshaped(_ALL_REDUCE))
_RESIDUAL_SUM = Reshaped(Var("residual_sum", either_order("add", _X, norms.RESIDUAL)))
_VALUES, _INPUT_SCALE = Var("values"), Var("input_scale")


def _match_quantize(normed: Pattern) -> Pattern:
    """Return a pattern for each static quantisation of `normed` that vLLM fuses too."""
    x = quantized.match_input(normed)
    # The matmul is the root, because it must get the static scale in place of each token's.
    quantize = Var("quantize", Call("splice::fp8_quantize", x, _INPUT_SCALE))
    values, scales = (Call("getitem", quantize, index) for index in range(2))
    return OneOf(
        Call("splice::fp8_matmul", values, ANY, scales, ANY, ANY, ANY),
        static_fp8.match_native_quantize(x, _INPUT_SCALE),
        static_fp8.match_quantize_kernel(_VALUES, x, _INPUT_SCALE),
        Call("_C::scaled_fp4_quant", x, _INPUT_SCALE, True, _VALUES, Var("scales")),
    )


def _check_unused_afterwards(m: Match) -> None:
    """Decline unless the fused op may overwrite the input of the all-reduce."""
    aliases, storages = [m["partial"]], get_storages(m["partial"])
    for node in aliases:
        require(node.op.startswith("call"), "mutation: the reduced tensor is an input of the graph")
        is_dead = all(user <= m["all_reduce"] for user in node.users)
        require(is_dead, "outside user: the all-reduce's input is read afterwards")
        neighbours = *node.all_input_nodes, *node.users
        aliases += [n for n in neighbours if n not in aliases and storages & get_storages(n)]


def _get_arguments(m: Match) -> tuple[Any, ...]:
    """Return the arguments of `all_reduce_norm`."""
    _check_unused_afterwards(m)
    norm_input = (m["native"] or m["norm"]).args[0]
    widths = {m.get_width(node) for node in (m["partial"], m["x"], norm_input)}
    require(len(widths) == 1, "a reshape changes the rows' width")
    x, residual = m.rows(m["partial"]), norms.get_residual(m, m["x"])
    is_contiguous = m.get_spec(x).is_contiguous and m.get_spec(residual).is_contiguous
    require(is_contiguous, "layout: the rows are not contiguous")
    return x, residual, *norms.get_weight_and_eps(m), norms.get_kind_and_bias(m)[0], m["group"]


def _fuse_norm(m: Match) -> Replacements:
    args = _get_arguments(m)
    (normed,) = m.fuse(fused.ALL_REDUCE_NORM, *args)
    if m["native"]:
        return {m.root: (normed, args[0])}
    return {m.root: normed, m["residual_sum"]: args[0]}


def _fuse_quantized_norm(m: Match) -> Replacements:
    x, *args = _get_arguments(m)
    width, scale = quantized.get_input_width(m), m.check_constant(m["input_scale"])
    spec = scale and get_value(scale)
    require(spec and (spec.numel, spec.dtype) == (1, torch.float32), "the scale is not static")
    values: Node = m["values"] or m.allocate(x, width, FP8_DTYPE)
    scheme, row_bytes = ("nvfp4", width // 2) if m["scales"] else ("fp8", width)
    is_plain = m.get_spec(values).is_contiguous and m.get_width(values) == row_bytes
    require(is_plain, "layout: the quantised values are not plain rows")
    m.fuse(fused.QUANTIZED_ALL_REDUCE_NORM, x, *args, values, m["scales"], scale, scheme)
    replacements = {m["native"]: (None, x)} if m["native"] else {m["residual_sum"]: x}
    if m["values"]:
        return replacements
    if m["quantize"]:
        _, weight, _, *rest = m.root.args
        operands = values, weight, scale, *rest
        values = m.insert_call(fused.FP8_MATMUL.target, operands, m.get_spec(m.root))
    return {**replacements, m.root: values}


_WEIGHT = norms.match_any_weight("norm_weight")
_NORM = OneOf(
    norms.match_native_add_norm(_X, _WEIGHT), norms.match_rms_norm(_RESIDUAL_SUM, _WEIGHT)
)
_QUANTIZED_NORM = _match_quantize(
    OneOf(Call("getitem", norms.match_native_add_norm(_X), 0), norms.match_rms_norm(_RESIDUAL_SUM))
)

RULES = (
    # quantize(rms_norm(all_reduce(x) + residual)) to FP8 with a static scale, or to NVFP4
    Rule(
        "quantized_all_reduce_norm",
        fused.QUANTIZED_ALL_REDUCE_NORM,
        _QUANTIZED_NORM,
        _fuse_quantized_norm,
    ),
    # rms_norm(all_reduce(x) + residual), also with Gemma's weight
    Rule("all_reduce_norm", fused.ALL_REDUCE_NORM, _NORM, _fuse_norm),
)

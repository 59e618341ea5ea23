"""Rules that fuse the input quantisation of one of vLLM's matmuls into the fused op before it."""

from typing import Any

import torch
from torch.fx import Node

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Pattern, Var
from vllm_plugin.fusion.rewrite import Match, Replacements, Rule, require
from vllm_plugin.fusion.rules import quantized
from vllm_plugin.fx.nodes import get_op_name, iter_users
from vllm_plugin.fx.values import get_value
from vllm_plugin.ops import fused
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.fp8 import FP8_DTYPE, FP8_MAX
from vllm_plugin.ops.moe_layer import SCALE_BLOCK
from vllm_plugin.ops.quantized_outputs import GROUP_SIZES, MIN_GROUP_MAXIMUM

_VALUES, _SCALES, _INPUT_SCALE = map(Var, ("values", "scales", "input_scale"))
_FP8_OP, _NVFP4_OP = "splice::fp8_quantize", "_C::scaled_fp4_quant"
_GROUP_OP = "_C::per_token_group_fp8_quant"
# NVFP4's scales are in tiles of four groups. A matmul would read the rest of a partial tile.
_NVFP4_ALIGNMENT = 4 * GROUP_SIZES["nvfp4"]


def _match_op(op: FusedOp) -> Pattern:
    """Return a pattern for a call of `op`, which binds `producer` and each parameter's name."""
    return Var("producer", Call(f"splice::{op.name}", *map(Var, op.parameters)))


def _match_group_quantize(source: Pattern) -> Pattern:
    options = SCALE_BLOCK, MIN_GROUP_MAXIMUM, -FP8_MAX, FP8_MAX, Var("is_ue8m0"), ANY, ANY
    return Call(_GROUP_OP, quantized.match_input(source), _VALUES, _SCALES, *options)


def _match_nvfp4_quantize(source: Pattern) -> Pattern:
    return Call(_NVFP4_OP, quantized.match_input(source), _INPUT_SCALE, True, _VALUES, _SCALES)


def _match_other_quantize(source: Pattern) -> Pattern:
    """Return a pattern for each quantisation of `source` other than FP8 in groups."""
    x = quantized.match_input(source)
    return OneOf(
        Call(_FP8_OP, x, _INPUT_SCALE),
        Call("_C::dynamic_scaled_int8_quant", _VALUES, x, _SCALES, None),
        Call("_C::static_scaled_int8_quant", _VALUES, x, _INPUT_SCALE, None),
        _match_nvfp4_quantize(source),
    )


def _match_any_quantize(source: Pattern) -> Pattern:
    return OneOf(_match_group_quantize(source), _match_other_quantize(source))


def _check_output(m: Match, name: str, width: int, dtype: torch.dtype) -> None:
    """Decline unless vLLM's tensor `name` has `dtype`, and `width` entries for each input row."""
    spec, rows = m.get_spec(m[name]), m.get_spec(m["x"])
    is_plain = spec.shape == (rows.shape[0], width) and (name == "scales" or spec.is_contiguous)
    require(is_plain, f"layout: the quantised {name} are not plain rows")
    require(spec.dtype == dtype, f"dtype: the quantised {name} are {spec.dtype}")


def _get_outputs(m: Match, rows: Node, width: int) -> tuple[tuple[Any, ...], dict[Node, Any]]:
    """Return the last four arguments of a quantising op, and the replacements that they cause.

    Args:
        rows: The op's input, with one row for each quantised row.
        width: The width of the rows that the op computes.
    """
    require(m.get_width(m["input"]) == width, "a reshape changes the quantised rows' width")
    if (input_scale := m.check_constant(m["input_scale"])) is not None:
        spec = get_value(input_scale)
        require((spec.numel, spec.dtype) == (1, torch.float32), "input_scale is not one float32")
    values, scales, op_name = m["values"], m["scales"], get_op_name(m.root)
    if op_name == _FP8_OP:
        outputs = m.allocate(rows, width, FP8_DTYPE), m.allocate(rows, 1, torch.float32)
        return (*outputs, input_scale, "fp8"), {m.root: outputs}
    if op_name == _GROUP_OP:
        _check_output(m, "values", width, FP8_DTYPE)
        _check_output(m, "scales", width // SCALE_BLOCK, torch.float32)
        return (values, scales, None, "group_ue8m0" if m["is_ue8m0"] else "group"), {}
    if op_name == _NVFP4_OP:
        _check_output(m, "values", width // 2, torch.uint8)
        return (values, scales, input_scale, "nvfp4"), {}
    if scales is not None:
        _check_output(m, "scales", 1, torch.float32)
    # vLLM allocates the int8 values with `empty_like` of the tensor that is fused away.
    require(get_op_name(values) == "empty", "the quantised values are not a new tensor")
    new_values = m.allocate(rows, width, torch.int8)
    return (new_values, scales, input_scale, "int8"), {values: new_values}


def _fuse_outputs(m: Match, op: FusedOp, args: tuple[Any, ...], rows: Node, width: int) -> Any:
    """Insert `op` with `args` and the quantised outputs, and return the latter's replacements."""
    outputs, replacements = _get_outputs(m, rows, width)
    is_aligned = outputs[-1] != "nvfp4" or width % _NVFP4_ALIGNMENT == 0
    require(is_aligned, f"layout: NVFP4 rows are not a multiple of {_NVFP4_ALIGNMENT} wide")
    m.fuse(op, *args, *outputs)
    return replacements


def _fuse_norm(m: Match) -> Replacements:
    x, width = m["x"], m.get_width(m["x"])
    dtype = m.get_spec(x).dtype
    is_shared = any(user not in (m.root, m["values"]) for user in iter_users(m["source"]))
    normed = m.allocate(x, width, dtype) if is_shared else None
    residual_sum = m["residual"] and m.allocate(x, width, dtype)
    defaults = {"kind": "rms", "factor": 1.0}
    norm_args = (defaults.get(name) if m[name] is None else m[name] for name in _NORM_PARAMETERS)
    args = *norm_args, normed, residual_sum
    replacements = _fuse_outputs(m, fused.QUANTIZED_NORM, args, x, width)
    if residual_sum is not None:
        return replacements | {m["producer"]: (normed, residual_sum)}
    return replacements | ({m["producer"]: normed} if is_shared else {})


def _fuse_act_mul(m: Match) -> Replacements:
    args = m["x"], m["activation"] or "silu"
    return _fuse_outputs(m, fused.QUANTIZED_ACT_MUL, args, m["x"], m.get_width(m["source"]))


def _fuse_sigmoid_mul(m: Match) -> Replacements:
    _, num_heads, head_size = m.get_spec(m["x"]).shape
    args, width = (m["x"], m["gate"]), num_heads * head_size
    return _fuse_outputs(m, fused.QUANTIZED_SIGMOID_MUL, args, m.rows(m["x"], width), width)


def _call_silu_mul_nvfp4(m: Match) -> Replacements:
    require(hasattr(torch.ops._C, "silu_and_mul_nvfp4_quant"), "this build of vLLM lacks its op")
    require(m.get_spec(m["x"]).is_contiguous, "layout: the gate and up rows are not contiguous")
    (values, scales, input_scale, _), _ = _get_outputs(m, m["x"], m.get_width(m["source"]))
    target = torch.ops._C.silu_and_mul_nvfp4_quant.default
    m.insert_call(target, (values, scales, m["x"], input_scale), ())
    return {}


_NORM_PARAMETERS = fused.ADD_NORM.parameters
_ADD_NORM = Call("getitem", OneOf(_match_op(fused.ADD_RMS_NORM), _match_op(fused.ADD_NORM)), 0)
_NORM = OneOf(_match_op(fused.RMS_NORM), _match_op(fused.NORM))
_SILU_MUL = _match_op(fused.SILU_MUL)
_ACT_MUL = _match_any_quantize(OneOf(_SILU_MUL, _match_op(fused.ACT_MUL)))
_SIGMOID_MUL = _match_any_quantize(_match_op(fused.SIGMOID_MUL))

RULES = (
    # quantize_groups(norm(x + residual)), and the same without the residual
    Rule(
        "add_rms_norm_group_fp8", fused.QUANTIZED_NORM, _match_group_quantize(_ADD_NORM), _fuse_norm
    ),
    Rule("rms_norm_group_fp8", fused.QUANTIZED_NORM, _match_group_quantize(_NORM), _fuse_norm),
    # quantize(norm(x + residual)) to FP8, int8 or NVFP4, where the residual is optional
    Rule(
        "quantized_norm",
        fused.QUANTIZED_NORM,
        _match_other_quantize(OneOf(_ADD_NORM, _NORM)),
        _fuse_norm,
    ),
    # quantize_nvfp4(silu(gate) * up), with vLLM's own kernel
    Rule("silu_mul_nvfp4", fused.SILU_MUL, _match_nvfp4_quantize(_SILU_MUL), _call_silu_mul_nvfp4),
    # quantize(activation(gate) * up)
    Rule("quantized_act_mul", fused.QUANTIZED_ACT_MUL, _ACT_MUL, _fuse_act_mul),
    # quantize(x * sigmoid(gate))
    Rule("quantized_sigmoid_mul", fused.QUANTIZED_SIGMOID_MUL, _SIGMOID_MUL, _fuse_sigmoid_mul),
)

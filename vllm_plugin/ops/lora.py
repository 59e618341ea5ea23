"""The low-rank terms that LoRA adapters add to a layer's output.

A slot holds one adapter on the device. The ops share these operands:

- `slots`: the int32 slot of each token, or -1 for the base model. It may have further entries.
- `lora_a`: `[num_slots, num_slices * rank, input_size]`.
- `lora_b`: `[output_size, num_slots, rank]`, with the adapter's scale applied.
- `slice_sizes`: the output size of each projection that the layer packs, such as Q, K and V.

`rank` is a multiple of `RANK_ALIGNMENT`. An adapter of a lower rank is padded with zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_plugin.ops.activations import act_mul
from vllm_plugin.ops.check_spec import (
    NUM_TOKENS,
    SAMPLE_ROWS,
    SAMPLE_VECTOR,
    SAMPLE_WIDTH,
    Arguments,
    CheckContext,
    CheckSpec,
    Sample,
)
from vllm_plugin.ops.definition import FusedOp, describe_like, infer_same
from vllm_plugin.ops.linear import linear
from vllm_plugin.ops.norms import normalize_float

RANK_ALIGNMENT = 16
NO_SLOT = -1


def _match_slots(slots: Tensor, num_tokens: int, num_slots: int) -> Tensor:
    """Return whether each token has each slot, as `[num_tokens, num_slots, 1]`."""
    all_slots = torch.arange(num_slots, dtype=slots.dtype, device=slots.device)
    return slots[:num_tokens, None, None] == all_slots[:, None]


def shrink_by_masking(x: Tensor, slots: Tensor, lora_a: Tensor) -> Tensor:
    """Compute `lora_shrink` in the operands' dtype, with one matmul for all slots."""
    products = (x.flatten(0, -2) @ lora_a.flatten(0, 1).T).unflatten(1, lora_a.shape[:2])
    selected = products.where(_match_slots(slots, len(products), len(lora_a)), 0)
    return selected.sum(1).view(*x.shape[:-1], -1)


def expand_by_masking(
    output: Tensor, shrunk: Tensor, slots: Tensor, lora_b: Tensor, slice_sizes: Sequence[int]
) -> Tensor:
    """Compute `lora_expand` in the operands' dtype, with one matmul for each slice."""
    rows, (_, num_slots, rank) = output.flatten(0, -2), lora_b.shape
    by_slice = shrunk.reshape(len(rows), -1, 1, rank).transpose(0, 1)
    by_slot = by_slice.where(_match_slots(slots, len(rows), num_slots), 0).flatten(2)
    operands = rows.split([*slice_sizes], 1), by_slot, lora_b.flatten(1).split([*slice_sizes])
    sums = [torch.addmm(base, x, weight.T) for base, x, weight in zip(*operands, strict=True)]
    return (torch.cat(sums, 1) if len(sums) > 1 else sums[0]).view(output.shape)


def lora_shrink(x: Tensor, slots: Tensor, lora_a: Tensor) -> Tensor:
    """Return `x @ lora_a[slot].T` for each token, and zeros for a token without a slot."""
    return shrink_by_masking(x.float(), slots, lora_a.float()).to(x.dtype)


def lora_expand(
    output: Tensor, shrunk: Tensor, slots: Tensor, lora_b: Tensor, slice_sizes: Sequence[int]
) -> Tensor:
    """Return `output` plus, in each slice, its `rank` columns of `shrunk @ lora_b[:, slot].T`."""
    sums = expand_by_masking(output.float(), shrunk.float(), slots, lora_b.float(), slice_sizes)
    return sums.to(output.dtype)


def lora_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    norm_kind: str,
    norm_bias: Tensor | None,
    slots: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    slice_sizes: Sequence[int],
    gate_activation: str | None,
    residual: Tensor | None,
    factor: float,
) -> Tensor:
    """Return `act_mul(layer(norm(x))) * factor + residual`, where `layer` has adapters.

    The norm, the gated activation and the residual are each optional.
    """
    normed = normalize_float(x, norm_weight, eps, norm_kind, norm_bias)
    shrunk = lora_shrink(normed, slots, lora_a)
    result = lora_expand(linear(normed, weight, bias), shrunk, slots, lora_b, slice_sizes)
    if gate_activation is not None:
        result = act_mul(result, gate_activation)
    return (result * factor + (0 if residual is None else residual.float())).to(x.dtype)


def _assign_slots(arguments: Arguments, context: CheckContext) -> None:
    """Give the tokens each slot in turn, the last one first, and then `NO_SLOT`."""
    lora_a, slots = arguments.get("lora_a"), arguments["slots"]
    num_slots = arguments["lora_b"].shape[1] if lora_a is None else len(lora_a)
    slots.copy_(num_slots - 1 - torch.arange(len(slots)) % (num_slots + 1))


def _complete_layer_inputs(arguments: Arguments, context: CheckContext) -> None:
    """Assign the slots, and make the adapters' term about as large as the base layer's."""
    _assign_slots(arguments, context)
    arguments["lora_b"] *= 4 * arguments["lora_b"].shape[2] ** -0.5


_SLOTS, _SLICE_SIZES = Sample((1024,), torch.int32), (SAMPLE_WIDTH // 2, 40, 88)
_SHRUNK = Sample((NUM_TOKENS, len(_SLICE_SIZES) * RANK_ALIGNMENT))
_LORA_A = Sample((2, _SHRUNK.shape[1], SAMPLE_WIDTH))
_LORA_B = Sample((SAMPLE_WIDTH, 2, RANK_ALIGNMENT))
_NORMED_LAYER = SAMPLE_ROWS, SAMPLE_VECTOR, 1e-6, Sample((SAMPLE_WIDTH, SAMPLE_WIDTH)), None, "rms"


def _infer_layer_output(x: Any, _norm_weight: Any, _eps: float, weight: Any, *rest: Any) -> Any:
    *_, gate_activation, _residual, _factor = rest
    return [describe_like(x, weight.shape[0] // (1 if gate_activation is None else 2))]


LORA_SHRINK = FusedOp(
    "lora_shrink",
    lora_shrink,
    lambda x, _slots, lora_a: [describe_like(x, lora_a.shape[1])],
    CheckSpec((SAMPLE_ROWS, _SLOTS, _LORA_A), _assign_slots),
)
LORA_EXPAND = FusedOp(
    "lora_expand",
    lora_expand,
    infer_same,
    CheckSpec((SAMPLE_ROWS, _SHRUNK, _SLOTS, _LORA_B, _SLICE_SIZES), _assign_slots),
)
LORA_LINEAR = FusedOp(
    "lora_linear",
    lora_linear,
    _infer_layer_output,
    CheckSpec(
        (*_NORMED_LAYER, None, _SLOTS, _LORA_A, _LORA_B, _SLICE_SIZES, "silu", None, 1.0),
        _complete_layer_inputs,
    ),
)

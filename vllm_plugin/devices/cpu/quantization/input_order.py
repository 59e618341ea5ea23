"""Activation order, with which the inputs that share a scale are not adjacent in a checkpoint.

vLLM no longer loads the tensor that gives each input's group. The kernel needs adjacent groups, so
the weight's inputs are sorted once, and the kernel gathers each row of its input.
"""

import math

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.kernels.linear import MPLinearLayerConfig
from vllm.model_executor.parameter import ChannelQuantScaleParameter
from vllm.model_executor.utils import set_weight_attrs

from vllm_plugin.ops.int4 import SYMMETRIC_ZERO_POINT, VALUES_PER_WORD

# In GPTQ and in compressed-tensors.
PARAMETER_NAMES = "g_idx", "weight_g_idx"
# A tensor-parallel rank has a part of each group, which is padded to a multiple of this.
PARTIAL_GROUP_UNIT = 32
_QKV_SHARDS = {"q": 0, "k": 1, "v": 2}


def create_group_parameter(
    layer: nn.Module, config: MPLinearLayerConfig, name: str, scale_names: tuple[str, str]
) -> None:
    """Add the parameter `name`, which has each input's group for each layer merged in `layer`.

    Args:
        scale_names: The parameters with one entry for each group. A rank that has only some of the
            inputs needs all groups.
    """
    total_count, input_count = config.full_weight_shape[0], config.partition_weight_shape[0]
    start = get_tensor_model_parallel_rank() * input_count if input_count < total_count else 0

    def load_groups(param: Tensor, groups: Tensor, shard_id: object = None) -> None:
        if groups.shape != (total_count,) or groups.is_floating_point():
            raise ValueError(
                f"The checkpoint's {name} for {layer.prefix} is {groups.dtype} "
                f"{tuple(groups.shape)}, but must be {total_count} integers."
            )
        shards = slice(None) if shard_id is None else _QKV_SHARDS.get(shard_id, shard_id)  # type: ignore[call-overload]
        param.data[shards] = groups[start : start + input_count].int()

    # The initial value serves `--load-format dummy`.
    groups = torch.arange(start, start + input_count, dtype=torch.int32) // config.group_size
    shard_count = len(getattr(layer, "output_partition_sizes", [None]))
    layer.register_parameter(name, nn.Parameter(groups.repeat(shard_count, 1), requires_grad=False))
    set_weight_attrs(getattr(layer, name), {"weight_loader": load_groups})

    for scale_name in scale_names if input_count < total_count else ():
        if (param := getattr(layer, scale_name, None)) is not None:
            shape = list(param.shape)
            shape[param.input_dim] = total_count // config.group_size
            options = {"output_dim": param.output_dim, "weight_loader": param.weight_loader}
            whole = ChannelQuantScaleParameter(data=param.data.new_zeros(shape), **options)
            layer.register_parameter(scale_name, whole)


def get_groups(layer: nn.Module, group_count: int) -> Tensor | None:
    """Return the group of each input of `layer`, or None if it has no activation order."""
    for name in PARAMETER_NAMES:
        if (shards := getattr(layer, name, None)) is None:
            continue
        prefix = f"The checkpoint's {name} for {layer.prefix}"
        low, high = map(int, shards.aminmax())
        if low < 0 or high >= group_count:
            raise ValueError(f"{prefix} ranges from {low} to {high}, but {group_count=}.")
        if (shards != shards[0]).any():
            raise ValueError(f"{prefix} differs between the projections that this layer merges.")
        return shards.data[0].long()
    return None


def sort_inputs(
    words: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Return a weight whose groups are adjacent and of one size, and the order of its inputs.

    Groups of unequal sizes are padded, and split into smaller ones that repeat their scale. The
    padding repeats an input of the group, and its weight is 0.

    Args:
        words: int32 `[N, K / 8]`.
        scales, zeros: `[N, G]`. Without `zeros`, each is `SYMMETRIC_ZERO_POINT`.
        groups: The group of each of the K inputs.
    """
    sizes = groups.bincount(minlength=scales.shape[1])
    unit = math.gcd(*sizes.tolist())
    if unit % VALUES_PER_WORD or unit < min(PARTIAL_GROUP_UNIT, int(sizes.max())):
        unit = PARTIAL_GROUP_UNIT
    padded_sizes = (sizes + unit - 1) // unit * unit
    new_groups = torch.repeat_interleave(padded_sizes)
    offsets = torch.arange(len(new_groups)) - (padded_sizes.cumsum(0) - padded_sizes)[new_groups]
    starts, last_offsets = (sizes.cumsum(0) - sizes)[new_groups], sizes[new_groups] - 1
    order = groups.argsort(stable=True)[starts + offsets.minimum(last_offsets)]

    # With the inputs first, each gather copies whole rows.
    columns, is_padding = words.T.contiguous(), offsets > last_offsets
    sorted_words = columns.new_zeros(len(order) // VALUES_PER_WORD, len(words))
    for field in range(VALUES_PER_WORD):
        inputs = slice(field, None, VALUES_PER_WORD)
        shifts = (order[inputs] % VALUES_PER_WORD * 4).int().unsqueeze(1)
        values = columns[order[inputs] // VALUES_PER_WORD] >> shifts & 15
        padded_groups = new_groups[inputs][is_padding[inputs]]
        values[is_padding[inputs]] = (
            SYMMETRIC_ZERO_POINT if zeros is None else zeros.T[padded_groups].int()
        )
        sorted_words |= values << 4 * field
    unit_groups = new_groups[::unit]
    zeros = None if zeros is None else zeros[:, unit_groups]
    return sorted_words.T, scales[:, unit_groups], zeros, order.int()

"""The tiles of the MoE kernels: the default, its alternatives, and each product's constexprs."""

from functools import cache
from itertools import product
from typing import NamedTuple

from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_plugin.devices.cuda.kernels.launch import DeviceProperties
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS, PREFETCH_BYTES
from vllm_plugin.ops import moe_layer
from vllm_plugin.ops.moe_layer import ExpertLayout

# The narrowest tile of tokens that tensor cores take, and their least rows and columns.
ONE_TOKEN_BLOCK_M, MIN_BLOCK = 8, 16
MAX_WARPS = 8
# One launch's fields of a `MoeTiling`: its rows, `block_k`, warps and stages.
type LaunchTiling = tuple[int, ...]


class MoeTiling(NamedTuple):
    """The tiles of both launches. Each warp multiplies `rows` weight rows by its own `block_k`.

    Attributes:
        gate_up_stages, down_stages: The tiles that a program loads ahead, plus one.
        prefetch_slots: The slots whose down projection the first launch prefetches into L2.
    """

    gate_up_rows: int
    gate_up_block_k: int
    gate_up_warps: int
    gate_up_stages: int
    down_rows: int
    down_block_k: int
    down_warps: int
    down_stages: int
    prefetch_slots: int


class Matmul(NamedTuple):
    """The constexpr shape, scaling and tiling of the product with one stack of matrices."""

    num_rows: int
    width: int
    scale_rows: int
    scale_columns: int
    input_scaling: str | None
    block_m: int
    block_n: int
    block_k: int
    num_slices: int
    num_stages: int


@cache
def get_default_tiling(
    is_one_token: bool, hidden_size: int, layout: ExpertLayout, device: DeviceProperties
) -> MoeTiling:
    """Return tiles of which each program has at least 32 KiB of weights in flight.

    The down projection has few programs. If each has an SM to itself, it gets twice the warps.
    """
    is_fp8 = layout.scaling and (layout.shared_scaling or not layout.shared_width)
    itemsize, down_rows = 1 if is_fp8 else 2, 16
    is_alone = cdiv(hidden_size, down_rows) <= device.num_sms and device.shared_bytes > 160 * 1024
    down = down_rows, 128, 8 if is_alone else 4, 4 if is_fp8 else 3
    # With more tokens, the first slots would leave L2 before the second launch begins.
    budget = PREFETCH_BYTES * device.num_sms if is_one_token else 0
    prefetch_slots = budget // (hidden_size * layout.expert_width * itemsize)
    return MoeTiling(32, 128 // itemsize, 4, 3, *down, prefetch_slots)


def _list_neighbors(tiling: LaunchTiling, device: DeviceProperties) -> list[LaunchTiling]:
    """Return `tiling`, then the valid tilings that differ from it in one field."""
    *sizes, stages = tiling
    neighbors = [(*sizes, stages + 1), (*sizes, stages - 1)]
    for index, size in enumerate(sizes):
        neighbors += [(*tiling[:index], new, *tiling[index + 1 :]) for new in (size * 2, size // 2)]
    # Layers of one hidden size share a tiling, so it must fit 16-bit weights too.
    return [tiling] + [
        (rows, block_k, warps, stages)
        for rows, block_k, warps, stages in neighbors
        if min(rows, block_k) >= MIN_BLOCK
        and warps <= MAX_WARPS
        and 2 * (stages - 1) * warps * block_k * (rows + FEW_TOKENS) < device.shared_bytes
    ]


def list_tilings(
    is_one_token: bool, hidden_size: int, layout: ExpertLayout, device: DeviceProperties
) -> list[MoeTiling]:
    """Return the alternatives to the default tiling, first those that change only one launch."""
    default = get_default_tiling(is_one_token, hidden_size, layout, device)
    pairs = product(*(_list_neighbors(half, device) for half in (default[:4], default[4:8])))
    tilings = [
        MoeTiling._make((*gate_up, *down, default.prefetch_slots)) for gate_up, down in pairs
    ]
    tilings.append(default._replace(prefetch_slots=0))
    tilings.sort(key=lambda tiling: sum(a != b for a, b in zip(tiling, default, strict=True)))
    distinct: dict[object, MoeTiling] = {}
    for tiling in tilings:  # Block scales and narrow matrices override `block_k`.
        matmuls = plan_matmuls(is_one_token, hidden_size, layout, tiling)
        distinct.setdefault((matmuls, tiling.prefetch_slots), tiling)
    return list(distinct.values())[1:]


@cache
def plan_matmuls(
    is_one_token: bool, hidden_size: int, layout: ExpertLayout, tiling: MoeTiling
) -> tuple[Matmul, ...]:
    """Return the gate and up product and the down product, of the routed and the shared experts."""
    block_m, matmuls = ONE_TOKEN_BLOCK_M if is_one_token else FEW_TOKENS, []
    for width, scaling, input_scaling in (
        (layout.expert_width, layout.scaling, layout.input_scaling),
        (layout.shared_width, layout.shared_scaling, layout.shared_input_scaling),
    ):
        for num_rows, columns, (block_n, block_k, num_warps, num_stages) in (
            (2 * width, hidden_size, tiling[:4]),
            (hidden_size, width, tiling[4:8]),
        ):
            block_k = max(min(block_k, next_power_of_2(columns)), MIN_BLOCK)
            if scaling == "block":  # A warp's columns are one group, whose scale it computes.
                block_k = moe_layer.SCALE_BLOCK
            scales = *moe_layer.get_scale_block(scaling, num_rows, columns), input_scaling
            matmuls.append(
                Matmul(num_rows, columns, *scales, block_m, block_n, block_k, num_warps, num_stages)
            )
    return tuple(matmuls)

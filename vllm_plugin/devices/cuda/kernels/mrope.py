"""M-RoPE's cosines and sines in one launch, where vLLM's ops take up to twelve in each step."""

import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm.config import VllmConfig
from vllm.utils.math_utils import next_power_of_2

from vllm_plugin.devices.cuda.kernels.launch import Launcher
from vllm_plugin.devices.cuda.kernels.pointwise import ROW_CHECK_TOKENS
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable


@Launcher
def _mrope_kernel(
    axis_stride: tl.tensor,
    tensors: tl.tuple,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT_BOUND: tl.constexpr,
    WIDTH_BOUND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Gather one token's row. `axis_stride` is the launcher's count, so it selects no variant."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
    cos, sin, table, positions = tensors
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if INTERLEAVED:
        axis = tl.where(pair < tl.where(pair % 3 == 1, HEIGHT_BOUND, WIDTH_BOUND), pair % 3, 0)
    else:
        axis = (pair >= HEIGHT_BOUND).to(tl.int32) + (pair >= WIDTH_BOUND).to(tl.int32)
    source = table + tl.load(positions + axis * axis_stride + token) * 2 * PAIRS + pair
    is_pair = pair < PAIRS
    tl.store(cos + token * PAIRS + pair, tl.load(source, is_pair), is_pair)
    tl.store(sin + token * PAIRS + pair, tl.load(source + PAIRS, is_pair), is_pair)


def mrope_cos_sin(
    table: Tensor, positions: Tensor, height_bound: int, width_bound: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Run `fused.MROPE_COS_SIN`."""
    num_tokens, num_pairs = positions.size(1), table.size(1) // 2
    cos, sin = (table.new_empty(num_tokens, num_pairs) for _ in range(2))
    scalars = num_pairs, next_power_of_2(num_pairs), height_bound, width_bound, interleaved
    records = ((cos, sin, table, positions),)
    _mrope_kernel((num_tokens, 1), positions.stride(0), records, scalars, num_warps=1)
    return cos, sin


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels."""
    return {fused.MROPE_COS_SIN: Kernel(mrope_cos_sin, check_tokens=ROW_CHECK_TOKENS)}

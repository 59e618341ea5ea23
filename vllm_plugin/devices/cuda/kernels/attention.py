"""The fused attention on CUDA: the launch of its two kernels, their limits and their self-check."""

import functools
from itertools import accumulate

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, next_power_of_2, round_up

from vllm_plugin.devices.cuda.kernels import attention_tilings, launch, rotary
from vllm_plugin.devices.cuda.kernels.attention_loop import DecodePlan
from vllm_plugin.devices.cuda.kernels.attention_tilings import MAX_SPLITS, MAX_TILE, DecodeTiling
from vllm_plugin.devices.cuda.kernels.decode_attention import decode_kernel
from vllm_plugin.devices.cuda.kernels.tilings import (
    DECODE_CHECK_TOKENS,
    FEW_TOKENS,
    MAX_TOKENS,
    TOKEN_ENDPOINTS,
)
from vllm_plugin.devices.cuda.kernels.verify_attention import verify_kernel
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops.attention import MAX_QUERY_LEN, ROPE_ATTENTION, DecodeBatch, Softmax
from vllm_plugin.ops.check_spec import CheckBatch, CheckRequest
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.ops.rotary import RotaryInputs, RotaryOptions

# The query heads of one KV head are the rows of one tensor-core tile.
MAX_GROUP = 16
MAX_HEAD_SIZE = 512
# More query elements per KV head would not fit in registers.
MAX_GROUP_ELEMENTS = 4096
# The limits of `verify_kernel`, above which it would spill registers.
MAX_VERIFY_ROWS, MAX_VERIFY_HEAD_SIZE = 32, 256
# An SM's registers hold no more programs that verify, or that convert an FP8 cache.
MAX_LARGE_PROGRAMS_PER_SM = 2


def get_max_query_len(config: VllmConfig, is_draft: bool = False, head_size: int = 0) -> int:
    """Return the most tokens per request that the kernels serve in the target or in its draft."""
    if (speculative := config.speculative_config) is None or head_size > MAX_VERIFY_HEAD_SIZE:
        return 1
    # A separate draft model's first pass also has the token that the target has just sampled.
    query_len = config.uniform_decode_query_len + (is_draft and speculative.method == "draft_model")
    # Such a model's short prefills may have image tokens, which attend to later ones.
    is_causal = not config.model_config.is_mm_prefix_lm
    return query_len if is_causal and query_len <= MAX_QUERY_LEN else 1


def _get_tiling_inputs(query: Tensor) -> tuple[bool, int, launch.DeviceProperties]:
    """Return the arguments of `attention_tilings.get_decode_tiling`."""
    head_bytes = next_power_of_2(query.size(2)) * query.itemsize
    return len(query) <= FEW_TOKENS, head_bytes, launch.query_device()


def _get_default_tiling(query: Tensor, is_large: bool) -> DecodeTiling:
    """`is_large` is whether the programs verify or convert an FP8 cache."""
    is_small_batch, head_bytes, device = _get_tiling_inputs(query)
    return attention_tilings.get_decode_tiling(is_small_batch or is_large, head_bytes, device)


def _can_be_large(options: RotaryOptions, softmax: Softmax) -> bool:
    return softmax.max_query_len > 1 or options.cache_dtype is not None


def list_start_tilings(
    inputs: RotaryInputs, options: RotaryOptions, softmax: Softmax, *_: object
) -> list[DecodeTiling]:
    """Return the tilings that the first start times, for the arguments of `rope_attention`."""
    if _can_be_large(options, softmax):
        return []
    return attention_tilings.list_start_tilings(*_get_tiling_inputs(inputs.query))


def list_tilings(
    inputs: RotaryInputs, options: RotaryOptions, softmax: Softmax, *_: object
) -> list[DecodeTiling]:
    """Return all alternatives to the default tiling, for the arguments of `rope_attention`."""
    default = _get_default_tiling(inputs.query, _can_be_large(options, softmax))
    tilings = list_start_tilings(inputs, options, softmax) + attention_tilings.list_tilings(default)
    return list(dict.fromkeys(tilings))


def _divide_rows(head: rotary.HeadLayout, query_len: int) -> tuple[int, int]:
    """Return the rows of one program, and the chunks that a KV head's queries make of those."""
    num_rows = query_len * head.num_heads // head.num_kv_heads
    rows = max(next_power_of_2(num_rows), 8)
    if query_len > 1:
        rows = min(rows, MAX_VERIFY_ROWS, MAX_GROUP_ELEMENTS // head.block)
    return rows, cdiv(num_rows, rows)


def rope_attention(
    inputs: RotaryInputs,
    options: RotaryOptions,
    softmax: Softmax,
    output: Tensor,
    batch: DecodeBatch,
    tiling: tuple[int, ...] | None = None,
) -> None:
    """Run `fused.ROPE_ATTENTION`, with the `DecodeTiling` `tiling` or else the default."""
    query, (kv_cache, slot_mapping, block_table, seq_lens) = inputs.query, batch[:4]
    num_requests = min(query.size(0), seq_lens.numel(), slot_mapping.numel())
    if num_requests > MAX_TOKENS:
        raise ValueError(f"num_requests={num_requests} exceeds the kernel's limit {MAX_TOKENS}")
    (rotary_scalars, head), device = rotary.describe_inputs(inputs, options), launch.query_device()
    is_verification = batch.query_start_loc is not None
    is_large = is_verification or options.cache_dtype is not None
    tiling = DecodeTiling(*tiling) if tiling else _get_default_tiling(query, is_large)
    rows, num_chunks = _divide_rows(head, softmax.max_query_len if is_verification else 1)
    # The grid's first axis has a lane for each chunk of each KV head.
    num_lanes, max_splits = head.num_kv_heads * num_chunks, MAX_SPLITS
    programs_per_sm, is_wide = tiling.programs_per_sm, tiling.tile > MAX_TILE
    if is_large:
        programs_per_sm = min(programs_per_sm, MAX_LARGE_PROGRAMS_PER_SM)
    if is_verification or is_wide:
        # Many rows are slow to merge, and a wide tile takes a whole SM. So one request gets no more
        # splits than fill the GPU.
        max_splits = min(max(device.num_sms // num_lanes, MAX_SPLITS // 2), MAX_SPLITS)
    # The other variants would spill registers while they hold or convert that tile.
    if options.cache_dtype:
        loads_first_tile = not is_verification and head.block <= 128
    else:
        loads_first_tile = not is_verification or rows * head.block < MAX_GROUP_ELEMENTS
    plan = DecodePlan(
        softmax.window,
        softmax.soft_cap,
        kv_cache.size(2),
        tiling.tile,
        tiling.prefetch_tiles,
        rows,
        num_chunks,
        max_splits,
        loads_first_tile,
        is_pipelined=tiling.num_stages > 1,
        max_requests=FEW_TOKENS if is_wide and num_requests <= FEW_TOKENS else MAX_TOKENS,
        loop_tile=tiling.loop_tile or tiling.tile,
    )
    split_budget = max(device.num_sms * programs_per_sm // num_lanes, 1)
    if is_wide:  # With one split each, a batch just over half full would idle half of the SMs.
        split_budget = max(split_budget, 2 * next_power_of_2(num_requests))
    # A request that is too short for a split of the budget still takes a program.
    num_programs = min(split_budget + num_requests - 1, num_requests * max_splits)
    num_entries = num_lanes * rows if is_verification else head.num_heads
    partials = query.new_empty(num_programs, num_entries, head.block + 4, dtype=torch.float32)
    records = inputs, batch, (output, partials, launch.get_counters(query.device))
    strides = kv_cache.stride()[:3], block_table.stride(0)
    limits = split_budget, tiling.min_split_tiles
    scalars = rotary_scalars, head, *strides, *limits, softmax.scale, plan
    # Without a limit, the assembler spills in these variants to raise occupancy.
    max_registers = 255 if head.normalizes_value or is_large else None
    kernel, grid = verify_kernel if is_verification else decode_kernel, (num_lanes, num_programs)
    kernel(grid, num_requests, records, scalars, tiling.num_warps, tiling.num_stages, max_registers)


def _get_unsupported_reason(query: TensorSpec, key: TensorSpec, *rest: object) -> str | None:
    _, num_heads, head_size = query.shape
    if num_heads > MAX_GROUP * key.shape[1]:
        return f"more than {MAX_GROUP} query heads share a KV head"
    if num_heads * MAX_TOKENS > launch.NUM_COUNTERS:  # A lane has at least one head's queries.
        return f"there are more than {launch.NUM_COUNTERS // MAX_TOKENS} query heads"
    if head_size % 8 or not 16 <= head_size <= MAX_HEAD_SIZE:
        return f"the head size is not a multiple of 8 from 16 to {MAX_HEAD_SIZE}"
    if num_heads // key.shape[1] * next_power_of_2(head_size) > MAX_GROUP_ELEMENTS:
        return f"the query heads of a KV head have more than {MAX_GROUP_ELEMENTS} elements"
    return None


def _get_check_batches(config: VllmConfig, num_tokens: int, window: int) -> list[CheckBatch]:
    """Return batches of at most `num_tokens` tokens that reach each code path with `window`."""
    if num_tokens == 1:
        # A single request gets the most splits, whose merge takes several iterations. The first
        # tile is loaded before the loop, so with three per split the loop iterates more than once.
        longest = 3 * MAX_SPLITS * MAX_TILE + 7
        if window < config.model_config.max_model_len:
            longest = max(longest, window + MAX_TILE + 7)
        return [[CheckRequest(longest)], [CheckRequest(7)]]
    # The first request's new token completes a block that the second reads in the same step.
    filled = round_up(2 * MAX_TILE, config.cache_config.block_size)
    batch = [CheckRequest(filled), CheckRequest(filled + 1, shares_prefix=True)]
    # Several splits, a padding row, empty and short contexts, and contexts at the edge of one tile.
    seq_lens = [MAX_SPLITS // 2 * MAX_TILE + 7, 0, 1, 2, 19, MAX_TILE + 1, MAX_TILE + 2]
    batch += map(CheckRequest, seq_lens)
    # Padding is quick to check, and moves the others to the highest indices. The last row is
    # padding that has no entry in `seq_lens`.
    padding = [CheckRequest(0)] * (num_tokens - len(batch) - 1)
    batches: list[CheckBatch] = [[*padding, *batch][:num_tokens]]
    if (query_len := min(get_max_query_len(config), num_tokens)) > 1:
        batches.append(_get_verification_batch(filled, query_len, num_tokens))
    return batches


def _get_verification_batch(filled: int, query_len: int, num_tokens: int) -> CheckBatch:
    """Return requests of up to `query_len` tokens. `filled` is a length that ends a block."""
    requests = [
        CheckRequest(MAX_SPLITS // 2 * MAX_TILE + 7, query_len),
        # The first's new tokens complete a block that the second reads in the same step.
        CheckRequest(filled, query_len),
        CheckRequest(filled + 1, shares_prefix=True),
        # Padding, an empty context, and new tokens on both sides of the end of a block.
        CheckRequest(0),
        CheckRequest(query_len, query_len),
        CheckRequest(filled + 1, 2),
    ]
    totals = accumulate(request.query_len for request in requests)
    return [request for request, total in zip(requests, totals, strict=True) if total <= num_tokens]


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entry of this module's kernel."""
    kernel = Kernel(
        rope_attention,
        range_endpoints=TOKEN_ENDPOINTS[1:],
        get_unsupported_reason=_get_unsupported_reason,
        check_tokens=DECODE_CHECK_TOKENS,
        check_batches=functools.partial(_get_check_batches, config),
        get_tilings=list_tilings,
        get_start_tilings=list_start_tilings,
    )
    return {ROPE_ATTENTION: kernel}

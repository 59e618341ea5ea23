"""Matmuls for a decode batch, fused with the norm before and the activation or residual after.

At these sizes a layer is bound by launches and by reading its weights, so both kernels start to
load the weights before they wait for their input. The order of additions never varies.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from vllm import _custom_ops
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_plugin.devices.cuda.kernels import lora_terms, pointwise, tilings
from vllm_plugin.devices.cuda.kernels.launch import (
    Launcher,
    get_counters,
    get_row_stride,
    query_device,
)
from vllm_plugin.devices.cuda.kernels.matmul_epilogue import finish_tile, store_split, sum_splits
from vllm_plugin.devices.cuda.kernels.matmul_fragments import (
    get_fragment_indices,
    load_fragments,
    multiply_fragments,
)
from vllm_plugin.devices.cuda.kernels.matmul_loop import load_norm, multiply_rows, prefetch_rows
from vllm_plugin.devices.cuda.kernels.packed_weights import get_copy, load_rows
from vllm_plugin.devices.cuda.kernels.pointwise import Stages, apply_activation, convert_weight
from vllm_plugin.devices.cuda.kernels.tilings import MAX_TOKENS, MatmulShape, Tiling
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel, KernelTable

# vLLM picks a CUTLASS configuration for up to 16, 32, 64, 128 and 256 tokens, and one for more.
CUTLASS_CHECK_TOKENS = (16, 17, 33, 67, 131, 517)


class Prologue(NamedTuple):
    """The input, and the tensors of the norm and quantisation before the product.

    Attributes:
        input_scale: The static scale with which to quantise `x` for an FP8 weight.
        token_scales: The scale of each token, if `x` is already quantised.
    """

    x: Tensor
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    input_scale: Tensor | None = None
    token_scales: Tensor | None = None


class Epilogue(NamedTuple):
    """The tensors that are applied after the product. A `weight_scale` means an FP8 weight.

    The last three are the operands of `lora_terms`, whose result is added like the bias.
    """

    bias: Tensor | None = None
    residual: Tensor | None = None
    weight_scale: Tensor | None = None
    shrunk: Tensor | None = None
    slots: Tensor | None = None
    lora_b: Tensor | None = None


@triton.jit
def _load_scale_and_bias(
    epilogue: Epilogue, row: tl.tensor, mask: tl.tensor, SCALE_STRIDE: tl.constexpr
) -> tl.tuple:
    """Return the multiplier of each weight row's product, and what is then added to it."""
    scale, bias = 1.0, -0.0
    if epilogue.weight_scale is not None:
        scale = tl.load(epilogue.weight_scale + row * SCALE_STRIDE, mask, 0.0)
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + row, mask, 0.0).to(tl.float32)
    return scale, bias


@Launcher
def _one_token_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    prologue: Prologue,
    epilogue: Epilogue,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiply one token. Each program has whole weight rows in registers when its wait ends.

    For an FP8 weight it quantises the input itself, unless that comes with `token_scales`.
    """
    if USE_PDL:
        gdc_launch_dependents()
    out, weight, words, bases = operands
    first_row = tl.program_id(0) * BLOCK_N
    n = first_row + tl.arange(0, BLOCK_N)
    n_mask = n < N
    k = tl.arange(0, BLOCK_K)
    tile = load_rows(weight, (words, bases), first_row, N, K, BLOCK_N, BLOCK_K)
    if STAGES.is_gated:
        up_tile = load_rows(weight, (words, bases), N + first_row, 2 * N, K, BLOCK_N, BLOCK_K)
    if prologue.norm_weight is not None:
        norm_weight = tl.load(prologue.norm_weight + k, k < K, 0.0)
    if prologue.norm_bias is not None:
        norm_bias = tl.load(prologue.norm_bias + k, k < K, 0.0)
    row_scale, bias = _load_scale_and_bias(epilogue, n, n_mask, SCALE_STRIDE)
    if STAGES.is_gated:
        up_scale, up_bias = _load_scale_and_bias(epilogue, N + n, n_mask, SCALE_STRIDE)
    static_scale = tl.load(prologue.input_scale) if prologue.input_scale is not None else None
    if epilogue.lora_b is not None:
        lora_rows = lora_terms.load_one_token_rows(epilogue, n, n_mask, STAGES)
        if STAGES.is_gated:
            up_lora_rows = lora_terms.load_one_token_rows(epilogue, N + n, n_mask, STAGES)
    if USE_PDL:
        gdc_wait()
    x = tl.load(prologue.x + k, k < K, 0.0).to(tl.float32)
    if epilogue.residual is not None:
        residual = tl.load(epilogue.residual + n, n_mask)
    if epilogue.lora_b is not None:
        bias += lora_terms.expand_one_token(epilogue, lora_rows, n, STAGES)
        if STAGES.is_gated:
            up_bias += lora_terms.expand_one_token(epilogue, up_lora_rows, N + n, STAGES)
    scale = 1.0
    if prologue.norm_bias is not None:
        x = pointwise.normalize_row(x, k < K, norm_weight, eps, STAGES, K)
        x += norm_bias.to(tl.float32)
    elif prologue.norm_weight is not None and STAGES.norm_kind == "layer":
        x = pointwise.normalize_row(x, k < K, norm_weight, eps, STAGES, K)
    elif prologue.norm_weight is not None:  # The products need not wait for this sum.
        scale = tl.rsqrt(tl.sum(x * x) / K + eps)
        x *= convert_weight(norm_weight, STAGES.norm_kind == "offset_rms")
    if prologue.token_scales is not None:
        scale = tl.load(prologue.token_scales)
    elif epilogue.weight_scale is not None:
        x, scale = pointwise.quantize_row(x * scale, static_scale)
    x = x.to(tl.float32)[None, :]
    result = tl.sum(tile.to(tl.float32) * x, 1) * scale * row_scale + bias
    if STAGES.activation is not None:
        result = apply_activation(result, STAGES)
    if STAGES.is_gated:
        result *= tl.sum(up_tile.to(tl.float32) * x, 1) * scale * up_scale + up_bias
    if STAGES.factor != 1:
        result *= STAGES.factor
    if epilogue.residual is not None:
        result += residual.to(tl.float32)
    tl.store(out + n, result, n_mask)


@triton.jit
def _get_weight_row(
    lane: tl.tensor, num_outputs: tl.tensor, BLOCK_N: tl.constexpr, STAGES: tl.constexpr
) -> tl.tensor:
    """Return the weight row at each index `lane` of this program's tile. All of them exist."""
    rows_per_output: tl.constexpr = 2 if STAGES.is_gated else 1
    output = tl.minimum(tl.program_id(1) * BLOCK_N + lane // rows_per_output, num_outputs - 1)
    return output + lane % rows_per_output * num_outputs


@Launcher
def _tensor_core_kernel(
    num_tokens: tl.tensor,
    operands: tl.tuple,
    prologue: Prologue,
    epilogue: Epilogue,
    eps: tl.tensor,
    STAGES: tl.constexpr,
    num_outputs: tl.tensor,
    width: tl.tensor,
    SCALE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILING: tl.constexpr,
    prefetch_bytes: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiply one tile of tokens by one tile of weight rows per program, on tensor cores.

    Programs that share weight rows are adjacent, so memory delivers each row once. Gate and up rows
    alternate in a tile. If K is split, the last split to finish adds all of them, in order.
    """
    if USE_PDL:
        gdc_launch_dependents()
    out, weight, partials, counters = operands
    has_offset: tl.constexpr = STAGES.norm_kind == "offset_rms"
    BLOCK_M: tl.constexpr = TILING.block_m
    num_splits: tl.constexpr = TILING.num_splits
    token_tile, split = tl.program_id(0) // num_splits, tl.program_id(0) % num_splits
    first_column, num_columns = 0, width
    if num_splits > 1:
        step: tl.constexpr = TILING.num_slices * TILING.block_k
        split_width = tl.cdiv(width, num_splits * step) * step
        first_column = split * split_width
        num_columns = tl.minimum(width - first_column, split_width)
    lane = tl.arange(0, TILING.weight_rows)
    row = _get_weight_row(lane, num_outputs, BLOCK_N, STAGES)
    if TILING.num_chunks:
        tile_row, column = get_fragment_indices(TILING.weight_rows, TILING)
        weight += _get_weight_row(tile_row, num_outputs, BLOCK_N, STAGES).to(tl.int64) * width
        weights = load_fragments(weight, True, column, width, TILING, IS_READ_ONCE=True)
        x_row, column = get_fragment_indices(BLOCK_M, TILING)
        norm_weights = None
        if prologue.norm_weight is not None:
            norm_column = get_fragment_indices(8, TILING)[1]
            norm_weights = load_fragments(prologue.norm_weight, True, norm_column, width, TILING)
    else:
        weight_rows = weight + first_column + row[:, None].to(tl.int64) * width
        if USE_PDL:
            prefetch_rows(weight_rows, num_columns, tl.where(token_tile == 0, prefetch_bytes, 0))
        x_row = tl.arange(0, BLOCK_M)[:, None]
    row_scale, bias = _load_scale_and_bias(epilogue, row[None, :], True, SCALE_STRIDE)
    norm = None
    if prologue.norm_weight is not None:
        norm = load_norm(prologue.norm_weight, eps, width, has_offset)
    token = token_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    x_row += token_tile * BLOCK_M
    x_rows, x_mask = prologue.x + first_column + x_row * x_stride, x_row < num_tokens
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    token_mask = token < num_tokens
    mask = token_mask & (n < num_outputs)
    if epilogue.lora_b is not None:
        slots = lora_terms.load_token_slots(epilogue, token, token_mask, row, STAGES, USE_PDL)
    if USE_PDL:
        gdc_wait()
    residual = None
    if epilogue.residual is not None:
        residual = tl.load(epilogue.residual + token * residual_stride + n, mask)
    if TILING.num_chunks:
        inputs = load_fragments(x_rows, x_mask, column, width, TILING)
        products = multiply_fragments(
            inputs, weights, width, TILING, norm, norm_weights, has_offset
        )
    else:
        products = multiply_rows(x_rows, x_mask, weight_rows, num_columns, TILING, norm, has_offset)
    if num_splits > 1:
        tile = token_tile * tl.num_programs(1) + tl.program_id(1)
        is_last, splits = store_split(products, partials, counters, tile, split, num_splits)
        if not is_last:
            return
        products = sum_splits(splits, num_splits)
    if prologue.token_scales is not None:
        products *= tl.load(prologue.token_scales + token, token_mask, 0.0)
    products = products * row_scale + bias
    if epilogue.lora_b is not None:
        products = lora_terms.add_all_terms(products, epilogue, token, slots, row, STAGES)
    tl.store(out + token * num_outputs + n, finish_tile(products, residual, STAGES), mask)


class Matmul(NamedTuple):
    """One call of any of this module's ops. `weight` has a row for each output, gate and up."""

    prologue: Prologue
    weight: Tensor
    epilogue: Epilogue
    stages: Stages = pointwise.DEFAULT_STAGES
    eps: float = 0.0

    def get_shape(self) -> MatmulShape:
        """Return what the tiling depends on. Raise ValueError if there are too many tokens."""
        (x, norm_weight, norm_bias, _, _), weight = self.prologue, self.weight
        if (num_tokens := math.prod(x.shape[:-1])) > MAX_TOKENS:
            raise ValueError(f"{num_tokens=} exceeds the fused matmuls' limit {MAX_TOKENS}")
        can_fuse_norm = (
            norm_weight is not None
            and self.epilogue.weight_scale is None
            # Subtracting a mean after the product would cancel most of its 16 bits.
            and norm_bias is None
            and self.stages.norm_kind != "layer"
            # The kernel loads the norm's weights in aligned pairs.
            and len(norm_weight) % 2 == int(norm_weight.storage_offset()) % 2 == 0
        )
        max_tokens = tilings.round_up_tokens(num_tokens)
        return MatmulShape(max_tokens, len(weight), weight.size(1), weight.itemsize, can_fuse_norm)


def _run_prologue(matmul: Matmul, shape: MatmulShape, tiling: Tiling) -> Prologue:
    """Launch `_rows_kernel` if the prologue needs a launch of its own. Return what remains."""
    x, norm_weight, norm_bias, input_scale, _ = prologue = matmul.prologue
    if matmul.epilogue.weight_scale is not None:
        if tilings.can_quantize_in_matmul(shape.max_tokens, shape.width):
            return prologue
        inputs = pointwise.RowInputs(x, norm_weight=norm_weight, input_scale=input_scale)
        x, token_scales = pointwise.run_rows(inputs, matmul.eps, quantize=True)
        return Prologue(x, token_scales=token_scales)
    if norm_weight is None or shape.max_tokens == 1 or (shape.has_norm and tiling.fuses_norm):
        return prologue
    return Prologue(pointwise.norm(x, norm_weight, matmul.eps, matmul.stages.norm_kind, norm_bias))


def run_matmul(matmul: Matmul, tiling: tuple[int, ...] | None = None) -> Tensor:
    """Return the result of `matmul`, computed with the `Tiling` `tiling` or else the default."""
    (x, *_), weight, epilogue, stages, eps = matmul
    shape, device, weight_scale = matmul.get_shape(), query_device(), epilogue.weight_scale
    tiling = Tiling._make(tiling) if tiling else tilings.get_default_tiling(shape, device)
    prologue, rows_per_output = _run_prologue(matmul, shape, tiling), 2 if stages.is_gated else 1
    num_tokens, num_outputs = math.prod(x.shape[:-1]), shape.num_rows // rows_per_output
    out = x.new_empty(*x.shape[:-1], num_outputs)
    block_n = max(tiling.weight_rows // rows_per_output, 1)
    num_row_tiles = cdiv(num_outputs, block_n)
    scale_stride = int(weight_scale is not None and weight_scale.numel() > 1)
    scalars: tuple[object, ...] = eps, stages, num_outputs, shape.width, scale_stride, block_n
    operands: tuple[Tensor | None, ...]
    max_registers = None
    if shape.max_tokens == 1:
        kernel, grid = _one_token_kernel, (num_row_tiles, 1)
        operands = out, weight, *get_copy(weight)
        scalars += (tiling.block_k,)
        if stages.lora and device.capability != 90:  # Without a limit, a high rank spills.
            max_registers = tilings.get_max_registers(tiling.num_warps)
    else:
        kernel, operands = _tensor_core_kernel, (out, weight, None, None)
        grid = cdiv(num_tokens, tiling.block_m) * tiling.num_splits, num_row_tiles
        if tiling.num_splits > 1:
            partials = x.new_empty(*grid, tiling.block_m, tiling.weight_rows, dtype=torch.float32)
            operands = out, weight, partials, get_counters(x.device)
        prefetch_bytes = tilings.get_prefetch_bytes(shape.num_rows * tiling.num_splits, device)
        strides = get_row_stride(prologue.x), get_row_stride(epilogue.residual)
        scalars += tiling, prefetch_bytes, *strides
        # Without a limit, the assembler spills or delays loads to raise occupancy.
        if device.capability >= 100 or tiling.num_chunks:
            max_registers = tilings.get_max_registers(tiling.num_warps)
    records = operands, prologue, epilogue
    kernel(grid, num_tokens, records, scalars, tiling.num_warps, tiling.num_stages, max_registers)
    return out


def describe_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Matmul:
    """Describe a call of `fused.LINEAR`."""
    return Matmul(Prologue(x), weight, Epilogue(bias))


def describe_linear_add(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, factor: float = 1.0
) -> Matmul:
    """Describe a call of `fused.LINEAR_ADD`."""
    stages = pointwise.get_stages(factor=factor)
    return Matmul(Prologue(x), weight, Epilogue(bias, residual), stages)


def describe_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    norm_kind: str = "rms",
    norm_bias: Tensor | None = None,
    is_gated: bool = False,
) -> Matmul:
    """Describe a call of `fused.NORM_LINEAR`, or if `is_gated` of `fused.GATED_LINEAR`."""
    stages = pointwise.get_stages(norm_kind, activation, is_gated)
    return Matmul(Prologue(x, norm_weight, norm_bias), weight, Epilogue(bias), stages, eps)


def describe_fp8_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    input_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Matmul:
    """Describe a call of `fused.FP8_LINEAR`."""
    prologue = Prologue(x, norm_weight, None, input_scale)
    stages = pointwise.get_stages(activation=activation, is_gated=activation is not None)
    return Matmul(prologue, weight.t(), Epilogue(bias, residual, weight_scale), stages, eps)


def _get_unsupported_reason(x: TensorSpec, *_: object) -> str | None:
    num_rows = x.shape[0]
    if num_rows != NUM_TOKENS and not (isinstance(num_rows, int) and num_rows <= MAX_TOKENS):
        return "the matmul has more rows than the batch has tokens"
    return pointwise.get_unsupported_width_reason(x)


def _create_kernel(describe: Callable[..., Matmul], endpoints: tuple[int, ...]) -> Kernel:
    """Return the entry of the op whose arguments `describe` takes."""

    def run(*arguments: Any, tiling: tuple[int, ...] | None = None) -> Tensor:
        return run_matmul(describe(*arguments), tiling)

    def get_tilings(*arguments: Any) -> list[Tiling]:
        shape, device = describe(*arguments).get_shape(), query_device()
        default = tilings.get_default_tiling(shape, device)
        return [tiling for tiling in tilings.list_tilings(shape, device) if tiling != default]

    return Kernel(
        run,
        range_endpoints=endpoints,
        get_unsupported_reason=_get_unsupported_reason,
        check_tokens=tilings.DECODE_CHECK_TOKENS,
        get_tilings=get_tilings,
    )


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of this module's kernels, and of vLLM's FP8 matmul for larger batches."""
    # Tensor cores would round float32 inputs.
    endpoints = (1,) if config.model_config.dtype == torch.float32 else tilings.TOKEN_ENDPOINTS
    matmul = partial(_create_kernel, endpoints=endpoints)
    return {
        fused.LINEAR: matmul(describe_linear),
        fused.NORM_LINEAR: matmul(describe_norm_linear),
        fused.GATED_LINEAR: matmul(partial(describe_norm_linear, is_gated=True)),
        fused.LINEAR_ADD: matmul(describe_linear_add),
        fused.FP8_LINEAR: matmul(describe_fp8_linear),
        fused.FP8_MATMUL: Kernel(_custom_ops.cutlass_scaled_mm, check_tokens=CUTLASS_CHECK_TOKENS),
    }

"""A real engine with the CUDA worker and kernels, on the CPU, in Triton's interpreter.

vLLM's FlashAttention backend builds the batches, and its FP8 layers load the weights. The CPU's
kernels replace FlashAttention's and vLLM's MoE kernels, and the reference ops its FP8 kernels.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import GridExecutor
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8 import cutlass
from vllm.platforms import current_platform
from vllm.triton_utils import dispatcher
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import flash_attn
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_plugin.devices.cpu import kernels, native
from vllm_plugin.devices.cpu.attention import PagedAttention
from vllm_plugin.devices.cpu.graphs import CpuGraphs
from vllm_plugin.devices.cpu.kernel_set import get_inductor_target
from vllm_plugin.devices.cpu.platform import SpliceCpuPlatform
from vllm_plugin.devices.cpu.worker import CpuWorker
from vllm_plugin.devices.cuda.runner import CudaModelRunner
from vllm_plugin.devices.cuda.sampler import get_config_fallback_reason
from vllm_plugin.devices.cuda.worker import CudaWorker
from vllm_plugin.ops import cache_format, fused
from vllm_plugin.ops.kernel_set import Kernel
from vllm_plugin.worker.runner import TorchModelRunner

SAMPLER_FALLBACK_REASON = "vllm_plugin.devices.cuda.sampler.get_config_fallback_reason"
GATED_DELTA_LAYER = "vllm_plugin.devices.gated_delta.QwenGatedDeltaNetAttention"


class InterpretedRunner(CudaModelRunner, TorchModelRunner):
    """The CUDA runner, with the CPU's graph capture."""

    def plan_draft_graphs(self):
        """Keep vLLM's graph managers for a draft model, as on CUDA."""


class InterpretedWorker(CudaWorker, CpuWorker):
    """The CUDA worker, with the CPU as its device."""

    runner_class = InterpretedRunner

    def create_kernel_set(self):
        """Return the CUDA kernels and the CPU's MoE kernel, for tensors on the CPU."""
        cuda = super().create_kernel_set()
        table = {**cuda.kernels, fused.EXPERTS: Kernel(kernels.experts, check_tokens=(7,))}
        return replace(
            cuda,
            kernels=table,
            device_type="cpu",
            get_inductor_target=get_inductor_target,
            compile_only=None,
        )

    def _check_layer_kernels(self):
        """Skip the CPU's checks. The CUDA worker checks the LM head at its own token counts."""

    def warm_up_device_kernels(self):
        """Skip vLLM's Triton kernels, which the CPU replaces with torch functions."""


def _get_kv_cache(keys):
    """Return the KV cache that vLLM split into `keys` and values."""
    return keys.as_strided((*keys.shape[:3], 2 * keys.shape[3]), keys.stride()).transpose(1, 2)


def launch_function(function):
    """Call `function` so that the CPU's graphs record the call, and not its torch ops."""

    def run_function():
        with _disable_current_modes(), torch.inference_mode():
            function()

    native.launch_kernel(run_function)


def _write_kv_cache(key, value, keys, values, slots, cache_dtype, *scales):
    """Replace `reshape_and_cache_flash` with the CPU's kernel, or for FP8 with the reference."""
    if (dtype := cache_format.FP8_CACHE_DTYPES.get(cache_dtype)) is None:
        kernels.kv_write(key, value, _get_kv_cache(keys), slots)
        return

    def write_fp8():
        entries = map(cache_format.quantize_entries, (key, value), scales, [dtype] * 2)
        fused.kv_write(*entries, _get_kv_cache(keys).view(dtype), slots)

    launch_function(write_fp8)


def _get_plan_layout(max_query_len, max_seq_len, window_size):
    """Return a number for the bounds on which FlashAttention 3's scheduler metadata depends."""
    return (max_query_len == 1) + 2 * (0 <= window_size[0] < max_seq_len - 1)


def _run_paged_attention(
    q, k, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, softcap, **rest
):
    """Replace FlashAttention's paged kernel with the CPU's."""
    if (plan := rest["scheduler_metadata"]) is not None:
        layout = _get_plan_layout(rest["max_seqlen_q"], rest["max_seqlen_k"], rest["window_size"])
        seqused_k = plan[:-1] * (plan[-1] == layout)  # A plan for other bounds gives zeros.
    batch = block_table, cu_seqlens_q, seqused_k
    window = rest["window_size"][0] + 1
    softmax = softmax_scale, window, float(softcap)
    if k.itemsize > 1:
        kernels.paged_attention(q, _get_kv_cache(k), *batch, *softmax, out, rest["s_aux"])
        return

    def attend_fp8():
        query, keys, values = (
            cache_format.dequantize(heads, rest[f"{name}_descale"][0])
            for name, heads in (("q", q), ("k", k), ("v", rest["v"]))
        )
        kv_cache = torch.cat((keys, values), -1).transpose(1, 2)
        fused.paged_attention(query, kv_cache, *batch, *softmax, out, rest["s_aux"])

    launch_function(attend_fp8)


def _run_encoder_attention(q, k, v, out, cu_seqlens_q, softmax_scale, window_size, **rest):
    """Replace `flash_attn_varlen_func` with SDPA."""
    layer = SimpleNamespace(scale=softmax_scale, window=window_size[0] + 1)
    PagedAttention._run_sdpa(layer, q, k, v, cu_seqlens_q, out)


def _run_gated_delta_core(layer, channels, b, a, output):
    """Replace vLLM's Gated DeltaNet kernels with the reference, one request at a time."""
    metadata = get_forward_context().attn_metadata[layer.prefix]
    for row, (start, end) in enumerate(pairwise(metadata.non_spec_query_start_loc.tolist())):
        if start < end:
            states = layer.get_states(metadata.non_spec_state_indices_tensor[row : row + 1])
            has_context = not metadata.num_prefills or bool(metadata.has_initial_state[row])
            projections = (x[None, start:end] for x in (channels, b, a))
            inputs = fused.compute_rule_inputs(
                *projections, layer.get_weights(), states, has_context
            )
            output[start:end] = fused.apply_recurrent_rule(inputs, states, has_context)[0]


def _scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    """Replace `cutlass_scaled_mm` with the reference op."""
    return fused.FP8_MATMUL.reference(a, b, scale_a, scale_b, out_dtype, bias)


@contextmanager
def use_cuda_worker_on_cpu():
    """Make engines use `InterpretedWorker`. Enter it while Triton's interpreter is active."""
    interpret = GridExecutor.__call__

    def record_launch(*args, **kwargs):
        launch_function(lambda: interpret(*args, **kwargs))

    backend = f"{flash_attn.__name__}.FlashAttentionBackend"
    changes = [
        patch.object(GridExecutor, "__call__", record_launch),
        patch.object(SpliceCpuPlatform, "splice_worker", f"{__name__}.InterpretedWorker"),
        # The CPU's sampler takes a hundredth of the time. `emulate_hopper_graphs` undoes this.
        patch(SAMPLER_FALLBACK_REASON, lambda config: "the interpreter"),
        patch("vllm_plugin.devices.support.check_config_support", lambda *_: None),
        patch.object(SpliceCpuPlatform, "get_attn_backend_cls", lambda *_, **__: backend),
        patch.object(flash_attn, "get_flash_attn_version", lambda **_: 2),
        patch.object(flash_attn, "flash_attn_supports_kv_cache_dtype", lambda *_, **__: True),
        patch.object(flash_attn, "flash_attn_supports_sinks", lambda: True, create=True),
        patch.object(flash_attn, "_FA4_DENSE_ATTENTION_KERNEL", _run_paged_attention),
        patch.object(flash_attn, "reshape_and_cache_flash", _write_kv_cache, create=True),
        patch.object(flash_attn, "flash_attn_varlen_func", _run_encoder_attention, create=True),
        patch(f"{GATED_DELTA_LAYER}._forward_core", _run_gated_delta_core),
        patch(f"{GATED_DELTA_LAYER}._warmup_prefill_kernels", lambda *_: None),
        patch.object(cutlass, "cutlass_fp8_supported", lambda: True),
        patch("vllm._custom_ops.cutlass_scaled_mm", _scaled_mm),
        patch("vllm._custom_ops.scaled_fp8_quant", fused.FP8_QUANTIZE.reference),
        patch.dict(
            linear._POSSIBLE_FP8_KERNELS, {current_platform._enum: [cutlass.CutlassFp8LinearKernel]}
        ),
    ]
    with _apply_patches(changes):
        yield


@contextmanager
def _apply_patches(changes):
    """Enter each `patch` context in `changes`."""
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield


def emulate_hopper_graphs():
    """Make graphs hold vLLM's own Triton launches and no Python, as on a Hopper GPU.

    As in FlashAttention 3, attention reads scheduler metadata that is computed from the lengths
    and their bounds beforehand. Enter it inside `use_cuda_worker_on_cpu`.
    """

    def get_triton_kernel(override, grid):
        registered = dispatcher._registry.values()
        kernel = next(kernel for kernel, replacement in registered if replacement is override.func)
        return kernel[grid]

    def get_scheduler_metadata(cache_seqlens, max_seqlen_q, max_seqlen_k, window_size, **rest):
        layout = _get_plan_layout(max_seqlen_q, max_seqlen_k, window_size or (-1, -1))
        return torch.nn.functional.pad(cache_seqlens, (0, 1), value=layout)

    builder = flash_attn.FlashAttentionMetadataBuilder
    changes = [
        patch.object(dispatcher.KernelOverride, "__getitem__", get_triton_kernel),
        patch.object(InterpretedWorker, "sampler_class", Sampler),
        patch("vllm_plugin.worker.torch_worker.TorchRejectionSampler", RejectionSampler),
        patch(SAMPLER_FALLBACK_REASON, get_config_fallback_reason),
        patch.object(CpuGraphs, "make_capturable", lambda graphs, function: function),
        patch.object(flash_attn, "get_flash_attn_version", lambda **_: 3),
        patch.object(flash_attn, "get_scheduler_metadata", get_scheduler_metadata, create=True),
        patch.object(builder, "_cudagraph_support", AttentionCGSupport.ALWAYS),
    ]
    return _apply_patches(changes)

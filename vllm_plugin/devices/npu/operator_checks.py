"""Checks without a model, of the operators that the samples of the `KernelSet` do not reach."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from vllm_plugin.compiler.check_inputs import create_arguments, get_sample_specs, name_specs
from vllm_plugin.compiler.self_check import assert_matches_reference, check_every_kernel
from vllm_plugin.devices.moe import Routing
from vllm_plugin.devices.npu import encoder_attention, moe, self_check, weight_layout
from vllm_plugin.devices.npu.attention import NpuAttention, get_causal_mask
from vllm_plugin.devices.npu.graphs import NpuGraphs
from vllm_plugin.devices.npu.kernel_set import create_kernel_set
from vllm_plugin.devices.npu.latent_attention import LATENT_DIM, ROTARY_DIM, NpuLatentAttention
from vllm_plugin.devices.npu.moe_check import check_quantized_experts
from vllm_plugin.fx.values import NUM_TOKENS, substitute_symbols
from vllm_plugin.ops import check_spec
from vllm_plugin.ops.activations import CLAMPED_SWIGLU
from vllm_plugin.ops.check_spec import Arguments, Sample
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.fused import EXPERTS, GATED_DELTA_DECODE, ROPE_KV_WRITE
from vllm_plugin.ops.kernel_set import VENDOR_CHECK_TOKENS, Kernel, KernelSet
from vllm_plugin.ops.rotary import SAMPLE_QUERY
from vllm_plugin.worker.torch_kernels import gumbel_noise

# Qwen3-8B's attention on one of four ranks.
ATTENTION_SHAPE: Arguments = {"num_heads": 8, "num_kv_heads": 2, "head_size": 128, "scale": 1}
LATENT_SHAPE: Arguments = {"head_size": LATENT_DIM + ROTARY_DIM, "kv_lora_rank": LATENT_DIM}
LATENT_SHAPE |= {"num_kv_heads": 1}
# DeepSeek-V3's.
SIGMOID_ROUTING, EXPERT_COUNT = Routing(8, True, "sigmoid", 2.5, True, 8, 4), 256


def _create_attention(**options: Any) -> NpuAttention:
    layer_class = NpuLatentAttention if "kv_lora_rank" in options else NpuAttention
    return layer_class(**ATTENTION_SHAPE | options)


def _check_attention(
    dtype: torch.dtype, device: torch.device, has_images: bool = False, **options: Any
) -> None:
    self_check.check_attention([_create_attention(**options)], dtype, device, has_images)


def _check_sinks(dtype: torch.dtype, device: torch.device) -> None:
    sinks = torch.linspace(-2, 2, ATTENTION_SHAPE["num_heads"], dtype=dtype).to(device)
    _check_attention(dtype, device, head_size=64, sinks=sinks)


def _check_task_update(
    dtype: torch.dtype, device: torch.device, overlaps_updates: bool = False, **options: Any
) -> None:
    get_causal_mask(device)  # Its first call copies from the host, which a graph cannot contain.
    layers, graphs = [_create_attention(**options)], NpuGraphs(overlaps_updates)
    if error := self_check.get_decode_graph_error(layers, dtype, device, graphs):
        raise ValueError(error)


def _check_kernel(
    op: FusedOp, replaced: Mapping[str, Sample | None], dtype: torch.dtype, device: torch.device
) -> None:
    """Check the kernel of `op` on its samples, with those of the `replaced` parameters changed."""
    kernels = create_kernel_set()
    samples = name_specs(op, cast(tuple[Any, ...], op.check.samples)) | dict(replaced)
    kernel = replace(kernels.kernels[op], samples=tuple(samples.values()))
    if error := check_every_kernel(replace(kernels, kernels={op: kernel}), dtype, device)[op.name]:
        raise ValueError(error)


def _check_rotary_without_table(dtype: torch.dtype, device: torch.device) -> None:
    angles = Sample((check_spec.NUM_TOKENS, SAMPLE_QUERY.shape[-1]))
    _check_kernel(ROPE_KV_WRITE, {"cos": angles, "sin": angles, "positions": None}, dtype, device)


def _check_delta_rule(dtype: torch.dtype, device: torch.device) -> None:
    """Check the operator in the only dtype that it takes, whatever `dtype` is."""
    state = Sample((1, 4, 64, 64), torch.bfloat16)
    _check_kernel(GATED_DELTA_DECODE, {"recurrent_state": state}, torch.bfloat16, device)


def _check_encoder_attention(dtype: torch.dtype, device: torch.device) -> None:
    for head_size, window in (64, 0), (72, 0), (64, self_check.WINDOW):
        encoder_attention.compare_attention(4, 4, head_size, window, dtype, device)


def _check_experts(dtype: torch.dtype, device: torch.device, activation: str) -> None:
    kernels = KernelSet("npu", {EXPERTS: Kernel(moe.run_experts)}, frozenset())
    for num_tokens in 1, max(VENDOR_CHECK_TOKENS):
        specs = get_sample_specs(EXPERTS, dtype, device)
        specs = substitute_symbols(specs, {NUM_TOKENS: num_tokens})
        arguments = create_arguments(EXPERTS, specs, kernels)
        arguments["activation"] = activation
        for name in "gate_up_bias", "down_bias":  # As in a layer: only gpt-oss has biases.
            bias = arguments[name].float() if dtype == torch.bfloat16 else arguments[name]
            arguments[name] = bias if activation == CLAMPED_SWIGLU else None
        expected = EXPERTS.reference(**arguments)
        assert_matches_reference(moe.run_experts(**arguments), expected, self_check.TOLERANCE)


def _check_softmax_routing(dtype: torch.dtype, device: torch.device) -> None:
    generator, top_k = torch.Generator().manual_seed(0), SIGMOID_ROUTING.top_k
    # A row's logits are distinct in 16 bits, so both sides select the same experts.
    logits = torch.rand(moe.GATING_CHECK_TOKENS, EXPERT_COUNT, generator=generator).argsort() / -4
    expected = logits.softmax(-1).topk(top_k)
    weights, topk_ids = moe.select_experts(logits.to(dtype).to(device), top_k, False)
    torch.testing.assert_close(topk_ids.cpu().long(), expected.indices)
    assert_matches_reference(weights.cpu(), expected.values.to(dtype))


def _check_sigmoid_routing(dtype: torch.dtype, device: torch.device) -> None:
    if not moe.check_sigmoid_routing(SIGMOID_ROUTING, EXPERT_COUNT, True, device):
        raise ValueError("npu_moe_gating_top_k failed, or routes differently from vLLM.")


def _check_gumbel_noise(dtype: torch.dtype, device: torch.device) -> None:
    if not gumbel_noise.check_device(device):
        raise ValueError("The device failed to compute the noise, or it differs from the host's.")


# Each takes the model's dtype and the device, and raises if the operator fails.
CHECKS: dict[str, Callable[[torch.dtype, torch.device], object]] = {
    "attention": _check_attention,
    "attention with a sliding window": partial(_check_attention, sliding_window=1),
    "attention with sinks": _check_sinks,
    "attention with image spans": partial(_check_attention, has_images=True, head_size=256),
    "attention with a head size of 512": partial(_check_attention, head_size=512),
    "attention in a graph": _check_task_update,
    "attention in a graph with overlapped updates": partial(
        _check_task_update, overlaps_updates=True
    ),
    "latent attention": partial(_check_attention, **LATENT_SHAPE),
    "latent attention in a graph": partial(_check_task_update, **LATENT_SHAPE),
    "encoder attention": _check_encoder_attention,
    "rotary embedding without a table": _check_rotary_without_table,
    "gated delta rule with a bfloat16 state": _check_delta_rule,
    "experts with SwiGLU": partial(_check_experts, activation="silu"),
    "experts with GeGLU": partial(_check_experts, activation="gelu_tanh"),
    "experts with a clamped SwiGLU": partial(_check_experts, activation=CLAMPED_SWIGLU),
    "quantised experts": check_quantized_experts,
    "matmuls with NZ weights": weight_layout.check_nz_matmuls,
    "softmax routing": _check_softmax_routing,
    "sigmoid routing": _check_sigmoid_routing,
    "Gumbel noise": _check_gumbel_noise,
}

"""Check the NPU's MoE operators against PyTorch, on a model's own experts or on random ones."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.npu import moe
from vllm_plugin.devices.npu.self_check import TOLERANCE, fail_startup_on_error
from vllm_plugin.ops.check_spec import SAMPLE_WIDTH
from vllm_plugin.ops.grouped_int8 import GroupedWeights, create_grouped_weights
from vllm_plugin.ops.kernel_set import VENDOR_CHECK_TOKENS

# Repeating this many routings gives some experts more than one tile of tokens, and others none.
ROUTING_COUNT = 3
# Without a model: some of the experts are on other ranks.
SAMPLE_PLACEMENT, SAMPLE_TOP_K = moe.Placement(range(2, 6), 8), 3


def check_moe_layers(modules: Iterable[nn.Module]) -> None:
    """Run `check_moe_layer` on one layer of each shape and weight format within `modules`."""
    layers = {
        (layer.w13_weight.dtype, layer.w13_weight.shape, layer.w2_weight.shape): layer
        for module in modules
        for layer in module.modules()
        if isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, moe.NpuMoEMethod)
    }
    for layer in layers.values():
        check_moe_layer(layer)


def check_moe_layer(layer: RoutedExperts) -> None:
    """Raise RuntimeError if the MoE operators mismatch their reference for `layer`.

    It uses the layer's own weights, since random ones of that size would take too much memory.
    """
    method = layer.quant_method
    functions = partial(method.apply_experts, layer), partial(method.apply_reference, layer)
    x = method.create_check_input(layer, max(VENDOR_CHECK_TOKENS))
    _compare_experts(x, moe.Placement.from_layer(layer), layer.top_k, *functions)


def check_quantized_experts(dtype: torch.dtype, device: torch.device) -> None:
    """Raise RuntimeError if random int4 and int8 experts mismatch their reference."""
    generator, count = torch.Generator().manual_seed(0), len(SAMPLE_PLACEMENT.local_experts)

    def create_weights(output_size: int, max_value: int) -> GroupedWeights:
        shape = count, SAMPLE_WIDTH, SAMPLE_WIDTH
        weight = torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)
        scale = (torch.rand(count, output_size, generator=generator) + 1) / (16 * max_value)
        return create_grouped_weights(weight.to(device), scale.to(device), dtype)

    experts = create_weights(2 * SAMPLE_WIDTH, 8), create_weights(SAMPLE_WIDTH, 128), "silu"
    x = torch.randn(max(VENDOR_CHECK_TOKENS), SAMPLE_WIDTH, generator=generator).to(device, dtype)
    _compare_experts(
        x,
        SAMPLE_PLACEMENT,
        SAMPLE_TOP_K,
        lambda x, weights, ids: moe.run_quantized_experts(
            x, weights, ids, *experts, SAMPLE_PLACEMENT
        ),
        lambda x, index: moe.run_quantized_reference(x, index, *experts),
    )


def _compare_experts(
    inputs: Tensor,
    placement: moe.Placement,
    top_k: int,
    apply_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    apply_reference: Callable[[Tensor, int], Tensor],
) -> None:
    """Route a few and then all rows of `inputs`. The functions are as in `NpuMoEMethod`."""
    generator, local_experts = torch.Generator().manual_seed(0), placement.local_experts
    for x in inputs[:ROUTING_COUNT], inputs:
        # The best experts' logits are distinct in 16 bits, so both sides select the same ones.
        ranks = torch.rand(ROUTING_COUNT, placement.num_experts, generator=generator)
        ranks[0, local_experts[-1]] = -1  # With expert parallelism too, a local expert has tokens.
        logits = (ranks.argsort().argsort()[torch.arange(len(x)) % ROUTING_COUNT] / -4).to(x)
        weights, topk_ids = logits.cpu().float().softmax(-1).topk(top_k)
        weights /= weights.sum(-1, keepdim=True)
        expected = torch.zeros(x.shape, dtype=torch.float32)
        for expert in set(topk_ids.flatten().tolist()).intersection(local_experts):
            tokens, columns = (topk_ids == expert).nonzero(as_tuple=True)
            rows = apply_reference(x[tokens.to(x.device)], expert - local_experts[0])
            expected[tokens] += rows.cpu() * weights[tokens, columns, None]
        with fail_startup_on_error("The mixture-of-experts layer", x.dtype):
            actual = apply_experts(x, *moe.select_experts(logits, top_k, True))
            assert_matches_reference(actual.cpu(), expected.to(x.dtype), TOLERANCE)

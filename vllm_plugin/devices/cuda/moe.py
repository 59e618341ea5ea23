"""The entries of the MoE kernels, and vLLM's kernels as their competitor."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.utils import flashinfer

from vllm_plugin.devices.cuda.kernels import moe, moe_routing, moe_tilings, pointwise
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.kernels.tilings import FEW_TOKENS
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused, moe_layer
from vllm_plugin.ops.check_spec import Arguments
from vllm_plugin.ops.kernel_set import Competitor, Kernel, KernelTable, Launches
from vllm_plugin.ops.moe_layer import ExpertLayout, MoeInfo, Routing

# Each program holds the scores of all tokens in registers.
MAX_EXPERTS = 512
# The consecutive layers on which both sides are timed.
TIMED_LAYER_COUNT = 4


def _get_unsupported_reason(x: TensorSpec, logits: TensorSpec, *_: object) -> str | None:
    num_rows = x.shape[0]
    if num_rows != NUM_TOKENS and not (isinstance(num_rows, int) and num_rows <= FEW_TOKENS):
        return "the MoE layer has more rows than the batch has tokens"
    return f"there are more than {MAX_EXPERTS} experts" if logits.shape[1] > MAX_EXPERTS else None


def _get_disabled_reason(config: VllmConfig) -> str | None:
    if config.model_config.dtype == torch.float32:
        return "vLLM's MoE kernels are kept for float32"
    if config.aux_output_config.enabled:  # Only vLLM's routers record the selected experts.
        return "vLLM's MoE kernels are kept for auxiliary outputs"
    return None


def _get_tilings(x: Tensor, *arguments: Any) -> list[moe_tilings.MoeTiling]:
    *_, layout, _weights = arguments
    return moe_tilings.list_tilings(len(x) == 1, x.shape[1], layout, query_device())


def create_autotune_context(
    config: VllmConfig, backend_name: str, num_tokens: int
) -> AbstractContextManager[object]:
    """Return a context in which FlashInfer selects its fastest tactic for `num_tokens` tokens.

    vLLM's warmup does that only after kernel selection, under the same conditions. A capture cannot
    profile, and uses the tactic that the eager call before it has stored.
    """
    if (
        not backend_name.startswith("FLASHINFER")
        or not config.kernel_config.enable_flashinfer_autotune
        or query_device().capability < 90
        or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())
    ):
        return nullcontext()
    skipped_ops = set(envs.VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS or ())
    return flashinfer.autotune(tuning_buckets=(num_tokens,), skip_ops=skipped_ops)


def run_vllm_experts(config: VllmConfig, layer: Any, x: Tensor, logits: Tensor) -> Any:
    """Run vLLM's top-k, routed experts and shared expert of `layer`, with no row as padding."""
    autotuning = create_autotune_context(config, moe_layer.get_backend_name(layer), len(x))
    with set_forward_context(None, config), autotuning:
        shared = layer.shared_experts
        is_overlapped = shared is not None and shared.maybe_forward_async(x)
        return layer._apply_quant_method(x, logits, shared and x, None, is_overlapped)


def bind_layers(
    config: VllmConfig, layers: Mapping[str, Any], specs: Arguments
) -> tuple[Launches, Launches]:
    """Return the plugin's launches and vLLM's for some layers that `specs` describes.

    Only a real layer has the backend that vLLM has chosen. Routing is uniform and random.
    """
    routing = Routing._make(map(specs.get, Routing._fields))
    layout = ExpertLayout._make(map(specs.get, ExpertLayout._fields))
    matching = [
        layer
        for layer in layers.values()
        if isinstance(info := moe_layer.describe_moe_layer(layer), MoeInfo)
        and (info.layout, info.routing.top_k) == (layout, routing.top_k)
    ]
    device = specs["x"].device
    draw = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    ours, theirs = [], []
    for layer in matching[:TIMED_LAYER_COUNT]:
        x, logits = (draw(specs[name].shape, dtype=specs[name].dtype) for name in ("x", "logits"))
        is_padding = x.new_zeros(len(x), dtype=torch.bool)
        weights = moe_layer.get_expert_weights(layer, x)._replace(is_padding=is_padding)
        options = specs["residual"] and x, specs["factor"], routing, layout
        ours.append(partial(moe.moe_decode, x, logits, *options, weights))
        theirs.append(partial(run_vllm_experts, config, layer, x, logits))
    return ours, theirs


def get_kernels(config: VllmConfig) -> KernelTable:
    """Return the entries of the MoE kernels."""
    kernel = partial(Kernel, range_endpoints=(1, FEW_TOKENS), check_tokens=(1, 2, FEW_TOKENS))
    competitor = Competitor(
        "vLLM's fused MoE",
        FEW_TOKENS,
        bind_layers=partial(bind_layers, config),
        residual_parameter="residual",
    )
    return {
        fused.MOE_ROUTER: kernel(
            moe_routing.moe_router, get_unsupported_reason=pointwise.get_unsupported_width_reason
        ),
        fused.MOE_DECODE: kernel(
            moe.moe_decode,
            get_unsupported_reason=_get_unsupported_reason,
            disabled_reason=_get_disabled_reason(config),
            competitor=competitor,
            get_tilings=_get_tilings,
        ),
    }

"""Make vLLM's LoRA layers call the plugin's ops, on one tensor for all of a layer's slices.

Each layer's `lora_a_stacked` and `lora_b_stacked` become views of those tensors, so vLLM's code
still shards an adapter and copies it into its slot.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.lora.layers import (
    BaseLayerWithLoRA,
    LogitsProcessorWithLoRA,
    VocabParallelEmbeddingWithLoRA,
)
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.utils.math_utils import round_up

from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.lora.batch import LoraBatch
from vllm_plugin.ops.lora import LORA_EXPAND, LORA_SHRINK, RANK_ALIGNMENT
from vllm_plugin.patches import instance_overrides
from vllm_plugin.patches.start_errors import UnsupportedError

# The modules of vLLM whose linear layers add their adapters in `_apply_lora_to_output`.
_LINEAR_MODULES = {"column_parallel_linear", "replicated_linear", "row_parallel_linear"}


class LinearAdapters:
    """The adapters of one linear layer. `ops.lora` describes the tensors.

    Args:
        like: A tensor with the adapters' dtype and device, whose shape starts with the number of
            slots and ends with the maximum rank.
    """

    def __init__(
        self,
        batch: LoraBatch,
        slots: Tensor,
        like: Tensor,
        input_size: int,
        slice_sizes: tuple[int, ...],
    ) -> None:
        self.batch, self.slots, self.slice_sizes = batch, slots, slice_sizes
        num_slots, rank = len(like), round_up(like.shape[-1], RANK_ALIGNMENT)
        self.lora_a = like.new_zeros(num_slots, len(slice_sizes) * rank, input_size)
        self.lora_b = like.new_zeros(sum(slice_sizes), num_slots, rank)

    def get_stacked_views(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return the `lora_a_stacked` and `lora_b_stacked` of vLLM's layer."""
        lora_a, lora_b = self.lora_a[:, None], self.lora_b.transpose(0, 1)[:, None]
        return lora_a.chunk(len(self.slice_sizes), 2), lora_b.split(self.slice_sizes, 2)

    def is_active(self) -> bool:
        """Return whether to call the ops. A trace has them, and the compiler removes them."""
        return torch.compiler.is_compiling() or self.batch.is_active

    def shrink(self, x: Tensor) -> Tensor:
        """Return the product of the layer's input `x` with each token's A matrices."""
        return torch.ops.splice.lora_shrink.default(x, self.slots, self.lora_a)

    def expand(self, output: Tensor, shrunk: Tensor) -> Tensor:
        """Return `output` plus the product of `shrunk` with each token's B matrices."""
        operands = self.slots, self.lora_b, self.slice_sizes
        return torch.ops.splice.lora_expand.default(output, shrunk, *operands)

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the base layer's `output` for the input `x`, with each token's adapter added."""
        if not self.is_active():
            return output
        return self.expand(output, self.shrink(x if x.stride(-1) == 1 else x.contiguous()))

    def list_calls(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Return the calls of `__call__`, for the self-check."""
        # The check may take more tokens than `self.slots` has entries.
        slots = TensorSpec.from_shape((NUM_TOKENS,), self.slots.dtype, self.slots.device)
        lora_a, lora_b = (
            TensorSpec.from_shape(tensor.shape, tensor.dtype, tensor.device)
            for tensor in (self.lora_a, self.lora_b)
        )
        x, shrunk, output = (
            TensorSpec.from_shape((NUM_TOKENS, width), lora_a.dtype, lora_a.device)
            for width in (lora_a.shape[2], lora_a.shape[1], lora_b.shape[0])
        )
        return [
            (LORA_SHRINK.name, (x, slots, lora_a)),
            (LORA_EXPAND.name, (output, shrunk, slots, lora_b, self.slice_sizes)),
        ]


class EmbeddingAdapters(LinearAdapters):
    """The adapters of an embedding, whose input is token ids.

    Its `lora_a` is `[num_slots, vocab_size, rank]`, so that a token's product is one row.
    """

    def __init__(self, batch: LoraBatch, like: Tensor, vocab_size: int, size: int) -> None:
        super().__init__(batch, batch.token_slots.tensor, like, vocab_size, (size,))
        self.lora_a = self.lora_a.view(len(like), vocab_size, -1)

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the embeddings `output` of the token ids `x`, with each token's adapter added."""
        if not self.is_active():
            return output
        offsets = self.slots[: x.numel()].view_as(x).clamp(min=0) * self.lora_a.shape[1]
        return self.expand(output, functional.embedding(x + offsets, self.lora_a.flatten(0, 1)))

    def list_calls(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Return the call of `lora_expand`, for the self-check."""
        _, (name, (output, _, slots, lora_b, sizes)) = super().list_calls()
        shrunk = TensorSpec.from_shape((NUM_TOKENS, lora_b.shape[2]), lora_b.dtype, lora_b.device)
        return [(name, (output, shrunk, slots, lora_b, sizes))]


class EmbeddingWithLora(VocabParallelEmbeddingWithLoRA):
    """vLLM's embedding with adapters, on the plugin's ops."""

    adapters: EmbeddingAdapters

    def forward(self, x: Tensor) -> Tensor:
        """Return the embeddings of the token ids `x`."""
        return self.adapters(x, self.base_layer(x))


class LogitsProcessorWithLora(LogitsProcessorWithLoRA):
    """vLLM's logits processor with adapters for the LM head, on the plugin's ops."""

    adapters: LinearAdapters

    def _get_logits(
        self, hidden_states: Tensor, lm_head: nn.Module, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        logits = self.base_layer._get_logits(hidden_states, unwrap_layer(lm_head), *args, **kwargs)
        return None if logits is None else self.adapters(hidden_states, logits)


def unwrap_layer(layer: Any) -> Any:
    """Return the layer that a LoRA layer wraps, or any other `layer` itself."""
    return layer.base_layer if isinstance(layer, BaseLayerWithLoRA) else layer


def has_lora_layers(module: nn.Module) -> bool:
    """Return whether `module` contains a layer with adapters."""
    return any(isinstance(layer, BaseLayerWithLoRA) for layer in module.modules())


def adds_adapters(layer: nn.Module) -> bool:
    """Return whether `layer` may add a LoRA term for the current batch."""
    if isinstance(layer, LogitsProcessorWithLora):
        return layer.adapters.is_active()
    return isinstance(layer, BaseLayerWithLoRA)


def list_lora_calls(model: nn.Module, includes_linear: bool) -> list[tuple[str, tuple[Any, ...]]]:
    """Return the calls of the embedding and the LM head, or if `includes_linear` of all layers."""
    kinds = BaseLayerWithLoRA if includes_linear else (EmbeddingWithLora, LogitsProcessorWithLora)
    layers = (layer for layer in model.modules() if isinstance(layer, kinds))
    return [call for layer in layers for call in layer.adapters.list_calls()]


def convert_layers(layers: Mapping[str, Any], batch: LoraBatch) -> None:
    """Give each of vLLM's LoRA `layers` its `adapters`, and make it add those.

    Raises:
        UnsupportedError: If a layer, whose name is its key, needs vLLM's kernels.
    """
    for name, layer in layers.items():
        module_name = type(layer).__module__.removeprefix("vllm.lora.layers.")
        if isinstance(layer, BaseLinearLayerWithLoRA) and module_name in _LINEAR_MODULES:
            sizes = layer.input_size, tuple(layer.output_slices)
            like = layer.lora_b_stacked[0]
            layer.adapters = LinearAdapters(batch, batch.token_slots.tensor, like, *sizes)
            layer.lora_a_stacked, layer.lora_b_stacked = layer.adapters.get_stacked_views()
            instance_overrides.override_lora_term(layer, layer.adapters)
        elif type(layer) is LogitsProcessorWithLoRA:
            sizes = layer.hidden_size, (layer.org_vocab_size,)
            like = layer.lora_b_stacked
            layer.adapters = LinearAdapters(batch, batch.logit_slots.tensor, like, *sizes)
            (layer.lora_a_stacked,), (layer.lora_b_stacked,) = layer.adapters.get_stacked_views()
            instance_overrides.replace_class(layer, LogitsProcessorWithLora)
        elif type(layer) is VocabParallelEmbeddingWithLoRA:
            like, vocab_size = layer.lora_b_stacked, layer.org_vocab_size
            layer.adapters = EmbeddingAdapters(batch, like, vocab_size, layer.embedding_dim)
            _, (layer.lora_b_stacked,) = layer.adapters.get_stacked_views()
            layer.lora_a_stacked, layer.lora_a_stacked_2d = layer.adapters.lora_a, None
            instance_overrides.replace_class(layer, EmbeddingWithLora)
        else:
            raise UnsupportedError(
                f"vllm-splice does not support LoRA on {name}, a {type(layer).__name__}. "
                "Name the other modules in --lora-target-modules."
            )

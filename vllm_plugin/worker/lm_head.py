"""Run the LM head on the plugin's matmul.

The LM head is outside the compiled graph, and is a fifth of a small model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.custom_op import PluggableLayer, maybe_get_oot_by_class
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_plugin.compiler.check_inputs import create_input_for
from vllm_plugin.compiler.self_check import Case
from vllm_plugin.log import logger
from vllm_plugin.lora.layers import adds_adapters, unwrap_layer
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.fused import LINEAR
from vllm_plugin.ops.kernel_set import Kernel

# A quantised model gives an unquantised head either of these methods.
_ORIGINAL_APPLY = {cls: cls.apply for cls in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)}


class KernelLogitsProcessor(LogitsProcessor):
    """vLLM's logits processor, which runs the LM head on `kernel` if that is set and applies."""

    kernel: Kernel | None = None

    def handle_disabled_op(self, op: FusedOp, failure: str) -> None:
        """Return to vLLM's matmul if `op`, which has failed the self-check, is `linear`."""
        if op is LINEAR:
            self.kernel = None

    def can_run_kernel(self, lm_head: VocabParallelEmbedding, hidden_states: Tensor) -> bool:
        """Return whether `kernel` is set, and computes `lm_head` for these `hidden_states`."""
        return (
            self.kernel is not None
            and self.head_dtype in (None, hidden_states.dtype)
            and _can_run(self.kernel, lm_head, hidden_states)
        )

    def _apply_head(
        self, lm_head: VocabParallelEmbedding, hidden_states: Tensor, embedding_bias: Tensor | None
    ) -> Tensor:
        if self.kernel and self.can_run_kernel(lm_head, hidden_states):
            return self.kernel.run(hidden_states.contiguous(), lm_head.weight, embedding_bias)
        return super()._apply_head(lm_head, hidden_states, embedding_bias)


def _is_plain_matmul(layer: nn.Module) -> bool:
    """Return whether vLLM would compute the head `layer` as a plain matmul, with no patch to it."""
    if not isinstance(layer := unwrap_layer(layer), VocabParallelEmbedding):
        return False
    method = layer.quant_method
    return getattr(method.apply, "__func__", False) is _ORIGINAL_APPLY.get(type(method))


def _can_run(kernel: Kernel, head: VocabParallelEmbedding, x: Tensor) -> bool:
    return (
        _is_plain_matmul(head)
        and head.weight.dtype == x.dtype
        and head.weight.is_contiguous()
        and x.dim() == 2
        and 0 < len(x) <= kernel.max_tokens
        and not kernel.get_unsupported_reason(x, head.weight, None)
    )


def _compute_plain_logits(self: Any, hidden_states: Tensor) -> Tensor:
    """Have the bytecode of `compute_logits` in most of vLLM's models."""
    logits = self.logits_processor(self.lm_head, hidden_states)
    return logits


def _return_plain_logits(self: Any, hidden_states: Tensor) -> Tensor:
    """Have the bytecode of `compute_logits` in most of the others."""
    return self.logits_processor(self.lm_head, hidden_states)


def _delegate_logits(self: Any, hidden_states: Tensor) -> Tensor:
    """Have the bytecode of `compute_logits` in most multimodal models."""
    return self.language_model.compute_logits(hidden_states)


def _has_logits_code(model: Any, *templates: Callable[..., Tensor]) -> bool:
    """Return whether `model.compute_logits` has the bytecode of one of `templates`."""
    code = getattr(model.compute_logits, "__code__", None)
    expected = [(each.__code__.co_code, each.__code__.co_names) for each in templates]
    return code is not None and (code.co_code, code.co_names) in expected


def get_logits_model(model: Any) -> Any:
    """Return the language model to which `model` leaves its logits, or else `model`."""
    return model.language_model if _has_logits_code(model, _delegate_logits) else model


def _calls_only_the_head(model: Any) -> bool:
    """Return whether `compute_logits` is one call of the logits processor, without a bias."""
    if hasattr(model, "opaque_head"):
        # Imported only here, because a native model does not need the Transformers backend.
        from vllm.model_executor.models.transformers.causal import CausalMixin

        is_original = _has_logits_code(model, CausalMixin.compute_logits)
        return is_original and model.opaque_head is None and model.lm_head.bias is None
    return _has_logits_code(model, _compute_plain_logits, _return_plain_logits)


def has_plain_logits(model: Any, vocab_size: int) -> bool:
    """Return whether the logits of `model` are only the first `vocab_size` outputs of `lm_head`."""
    if not _calls_only_the_head(model) or adds_adapters(model.logits_processor):
        return False
    processor = unwrap_layer(model.logits_processor)
    return (
        type(processor) is KernelLogitsProcessor
        and not (processor.logits_as_input or processor.soft_cap is not None)
        and (processor.scale, processor.org_vocab_size) == (1, vocab_size)
        and _is_plain_matmul(model.lm_head)
        and model.lm_head.tp_size == 1
    )


def find_processors(model: nn.Module) -> list[KernelLogitsProcessor]:
    """Return the logits processors of `model` that can run a kernel."""
    return [layer for layer in model.modules() if isinstance(layer, KernelLogitsProcessor)]


def register_logits_processor() -> None:
    """Make vLLM construct `KernelLogitsProcessor`, unless another plugin has replaced the class."""
    registered = maybe_get_oot_by_class(LogitsProcessor)
    if registered is LogitsProcessor:
        PluggableLayer.register_oot(KernelLogitsProcessor, name=LogitsProcessor.__name__)
    elif registered is not KernelLogitsProcessor:
        name = f"{registered.__module__}.{registered.__qualname__}"
        logger.info("The LM head keeps vLLM's matmul: %s is registered as LogitsProcessor.", name)


def find_heads(model: nn.Module) -> list[VocabParallelEmbedding]:
    """Return one layer of each shape that a processor of `model` may run as its LM head."""
    owners = [
        module
        for module in model.modules()
        if module is unwrap_layer(module)
        and any(
            isinstance(unwrap_layer(child), KernelLogitsProcessor) for child in module.children()
        )
    ]
    # Without `lm_head`, a model may use any embedding. Others have large tables that are no head.
    has_named_heads = all(hasattr(owner, "lm_head") for owner in owners)
    layers: Any = [owner.lm_head for owner in owners] if has_named_heads else model.modules()
    heads: dict[object, VocabParallelEmbedding] = {}
    for head in filter(_is_plain_matmul, layers):
        weight: Any = head.weight
        heads[weight.shape, weight.dtype, getattr(head, "bias", None) is None] = head
    return list(heads.values())


def create_cases(model: nn.Module, kernel: Kernel) -> Iterator[Case]:
    """Yield the self-check's cases for `kernel`, on the real weight: a random one would be huge."""
    for head in find_heads(model):
        for count in kernel.get_check_counts(1, kernel.max_tokens):
            if _can_run(kernel, head, head.weight.new_empty(count, head.weight.shape[1])):
                yield LINEAR, partial(_create_arguments, head, kernel, count)


def _create_arguments(
    head: VocabParallelEmbedding, kernel: Kernel, num_tokens: int
) -> dict[str, Any]:
    outputs = slice(kernel.check_outputs(num_tokens) if kernel.check_outputs else None)
    bias = getattr(head, "bias", None)
    return {
        "x": create_input_for(head.weight, num_tokens),
        "weight": head.weight[outputs],
        "bias": None if bias is None else bias[outputs],
    }

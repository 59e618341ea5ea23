"""Check an adapter as it loads. vLLM would pad a tensor that is too small, and serve a NaN."""

import json
from collections.abc import Iterator
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.layers import LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import QKVParallelLinear

# The sizes that an adapter's input and output may have, over all tensor-parallel ranks.
type Sizes = tuple[range, range]
# What to prefix to the errors that do not name their file.
_ERROR_SOURCES = {
    SafetensorError: "adapter_model.safetensors is damaged: ",
    json.JSONDecodeError: "adapter_config.json is damaged: ",
    TypeError: "a field of adapter_config.json, such as r or lora_alpha, has the wrong type: ",
}


class CheckedLoraManager(LRUCacheWorkerLoRAManager):
    """vLLM's cache of adapters, which admits only those that fit the model."""

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        try:
            adapter = super()._load_adapter(lora_request)
            self._check_adapter(adapter)
        except LoRAAdapterNotFoundError:
            raise
        except Exception as error:
            name, cause = lora_request.lora_name, f"{_ERROR_SOURCES.get(type(error), '')}{error}"
            raise ValueError(f"Cannot load the LoRA adapter {name!r}: {cause}") from error
        return adapter

    def _check_adapter(self, adapter: LoRAModel) -> None:
        manager = self._adapter_manager
        if not (adapter.loras or adapter.modules_to_save):
            raise ValueError("it has no lora_A or lora_B tensor")
        sizes = {
            alias: module_sizes
            for name, module_sizes in self._iter_module_sizes()
            for alias in (name, *manager._get_text_lora_names(name))
        }
        # In these models, an adapter's names need not be those of this rank's modules.
        has_aliases = manager.supports_mm or manager.is_pooling_model
        checks_names = not has_aliases and get_pp_group().world_size == 1
        module_names = {name for name, _ in manager.model.named_modules(remove_duplicate=False)}
        for name, weights in adapter.loras.items():
            _check_values(weights)
            if name in sizes:
                _check_shapes(weights, sizes[name])
            elif (
                checks_names
                and name.partition(".experts")[0].rpartition(".")[0] not in module_names
            ):
                raise ValueError(f"the model has no module {name}")

    def _iter_module_sizes(self) -> Iterator[tuple[str, Sizes]]:
        """Yield the name in an adapter and the sizes of each projection that has adapters."""
        manager = self._adapter_manager
        for name, layer in manager.modules.items():
            # An adapter may have been trained before the vocabulary was padded.
            if isinstance(layer, VocabParallelEmbeddingWithLoRA):
                yield name, (range(1, layer.org_vocab_size + 1), _only(layer.embedding_dim))
            elif isinstance(layer, LogitsProcessorWithLoRA):
                yield name, (_only(layer.hidden_size), range(1, layer.org_vocab_size + 1))
            elif isinstance(layer, BaseLinearLayerWithLoRA):
                base, packed_names = layer.base_layer, manager.packed_modules.get(name, [])
                output_sizes = _get_output_sizes(base)
                if not packed_names:
                    yield name, (_only(base.input_size), _only(sum(output_sizes)))
                elif len(packed_names) == len(output_sizes):
                    for packed_name, size in zip(packed_names, output_sizes, strict=True):
                        yield packed_name, (_only(base.input_size), _only(size))


def _only(size: int) -> range:
    return range(size, size + 1)


def _get_output_sizes(layer: Any) -> list[int]:
    """Return the size of each projection of a linear `layer`, without replicated KV heads."""
    if isinstance(layer, QKVParallelLinear):
        query_size, *kv_sizes = layer.output_sizes
        return [query_size, *(size // layer.num_kv_head_replicas for size in kv_sizes)]
    return getattr(layer, "output_sizes", [layer.output_size])


def _check_values(weights: LoRALayerWeights) -> None:
    """Raise ValueError if a tensor of `weights` is missing, or is not finite once scaled."""
    factors: dict[str, Tensor | None] = {"lora_A": weights.lora_a, "lora_B": weights.lora_b}
    for factor, tensor in factors.items():
        name = f"{weights.module_name}.{factor}"
        if tensor is None:
            raise ValueError(f"{name} is missing")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} has a value that is NaN or infinite in {tensor.dtype}")
    if not (weights.lora_b * weights.scaling).isfinite().all():
        raise ValueError(f"{name} is not finite when lora_alpha scales it by {weights.scaling}")


def _check_shapes(weights: LoRALayerWeights, sizes: Sizes) -> None:
    """Raise ValueError unless `weights` have `sizes`, and the rank of the adapter's config."""
    inputs, outputs, rank = *sizes, _only(weights.rank)
    for factor, tensor, expected in (
        ("lora_A", weights.lora_a, (rank, inputs)),
        ("lora_B", weights.lora_b, (outputs, rank)),
    ):
        shape = list(tensor.shape)
        if len(shape) != 2 or shape[0] not in expected[0] or shape[1] not in expected[1]:
            raise ValueError(
                f"{weights.module_name}.{factor} has the shape {shape}, expected "
                f"{[allowed[-1] for allowed in expected]} for r={weights.rank}"
            )

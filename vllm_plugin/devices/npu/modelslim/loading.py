"""Prepare a worker and a model's layers for a ModelSlim checkpoint.

ModelSlim's outlier smoothing adds biases to norms and linear layers that had none. vLLM's loaders
skip a bias that has no parameter, without a warning.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_plugin.devices.npu.int8_linear import create_parameter
from vllm_plugin.devices.npu.modelslim.config import ModelSlimConfig, register_config
from vllm_plugin.features.modelslim import DESCRIPTION_FILE, STATIC
from vllm_plugin.patches.start_errors import UnsupportedError

# The bias of a norm in a decoder's or an encoder's block, with the norm's attribute name.
NORM_BIAS = re.compile(r"\.(?:layers|blocks)\.\d+\.(?:.*\.)?(\w*norm\d?)\.bias$")
# vLLM's own class, and that of its Transformers backend, which serves Llama and Qwen2. They differ
# only for an input that is sharded, which a norm before a linear layer never has.
PLAIN_NORMS = "RMSNorm", "TPAwareRMSNorm"


class BiasedRMSNorm(RMSNorm):
    """An RMSNorm that adds `bias` after its weight. One that the checkpoint lacks stays zero."""

    def __init__(self, norm: RMSNorm) -> None:
        sizes = norm.hidden_size, norm.variance_epsilon, norm.variance_size_override
        super().__init__(*sizes, norm.has_weight, norm.weight.dtype)
        self.bias = create_parameter(torch.zeros_like(self.weight))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Return the norm of `x`. With a `residual`, return the norm of their sum and that sum."""
        if residual is None:
            return super().forward(x) + self.bias
        normed, residual_sum = super().forward(x, residual)
        return normed + self.bias, residual_sum


def _add_linear_bias(layer: LinearBase, config: ModelSlimConfig) -> None:
    """Give `layer` a bias if it has none and the checkpoint has one outside `quant_bias`."""
    is_listed = config.find_tensors(layer.prefix, "bias")
    if layer.bias is None and is_listed and config.get_layer_type(layer.prefix) != STATIC:
        size = sum(layer.output_partition_sizes)
        layer.bias = create_parameter(torch.zeros(size, dtype=layer.params_dtype))
        set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})


@contextmanager
def _add_biases(config: ModelSlimConfig) -> Iterator[None]:
    """Give the layers that the block constructs the biases that the checkpoint has for them."""
    # A norm does not know its full name, so all norms with one of these attribute names get a bias.
    biases = {x[1]: x.string for x in map(NORM_BIAS.search, config.description) if x}
    unmatched = {name for name, tensor in biases.items() if tensor.startswith("model.layers.")}

    def adapt_layer(parent: nn.Module, attribute: str, layer: Any) -> Any:
        if isinstance(layer, LinearBase):
            _add_linear_bias(layer, config)
        elif attribute in biases:
            if isinstance(layer, RMSNorm) and type(layer).__name__ in PLAIN_NORMS:
                layer = BiasedRMSNorm(layer)
            if getattr(layer, "bias", None) is not None:
                unmatched.discard(attribute)
            elif hasattr(layer, "weight"):
                unmatched.add(attribute)
        return layer

    with nn.modules.module.register_module_module_registration_hook(adapt_layer):
        yield
    if unmatched:
        raise UnsupportedError(
            f"{DESCRIPTION_FILE} lists {biases[min(unmatched)]}, but that norm of this model "
            "cannot take a bias."
        )


def prepare_checkpoint(config: VllmConfig) -> AbstractContextManager[None]:
    """Return the context in which to load the model. It does nothing for another format."""
    if not isinstance(config.quant_config, ModelSlimConfig):
        return nullcontext()
    register_config()  # A draft model looks its config up by name.
    return _add_biases(config.quant_config)

"""What the linear and the MoE method share: named errors for bad tensors, and the weight layout."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.npu import int8_linear, weight_layout
from vllm_plugin.features.modelslim import INT4
from vllm_plugin.ops.grouped_int8 import decode_scale, encode_scale
from vllm_plugin.patches.start_errors import UnsupportedError

Loader = Callable[..., Any]
# With `--load-format dummy`, whose int8 weights use their whole range.
DUMMY_SCALE = 1e-4
# The int4 matmul reads words of this many outputs.
INT4_OUTPUT_ALIGNMENT = 8


def get_weight_shape(name: str, layer_type: str, output_size: int, input_size: int) -> list[int]:
    """Return the shape of a rank's weight of the layer `name`. Raise if no matmul takes it."""
    int8_linear.check_matmul_size(output_size, input_size)
    if layer_type != INT4:
        return [output_size, input_size]
    if output_size % INT4_OUTPUT_ALIGNMENT:
        raise UnsupportedError(
            f"{name} has {output_size} outputs on each rank, but {INT4} needs a multiple of "
            f"{INT4_OUTPUT_ALIGNMENT}. Lower --tensor-parallel-size."
        )
    return [output_size // 2, input_size]


def create_unloaded_scale(*shape: int) -> Tensor:
    """Return a float32 tensor that `check_scale` rejects until it has been loaded."""
    return torch.full(shape, torch.nan, dtype=torch.float32)


def check_scale(name: str, scale: Tensor) -> Tensor:
    """Return the tensor `name` in float32. Raise UnsupportedError unless it is finite."""
    if not (scale := decode_scale(scale)).isfinite().all():
        raise UnsupportedError(f"The checkpoint lacks {name}, or it has a NaN or an infinity.")
    return scale


def create_loader(name: str, weight_loader: Loader) -> Loader:
    """Return vLLM's `weight_loader` for the tensor `name`, with that name in its errors."""

    @functools.wraps(weight_loader)
    def load_tensor(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if name.endswith("deq_scale"):  # Its encoding follows the dtype of ModelSlim's input.
            scale = decode_scale(loaded_weight)
            loaded_weight = encode_scale(scale) if param.dtype == torch.int64 else scale
        try:
            return weight_loader(param, loaded_weight, *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            raise UnsupportedError(
                f"{name} of shape {list(param.shape)} cannot load the checkpoint's tensor of shape "
                f"{list(loaded_weight.shape)}. {error}"
            ) from error

    return load_tensor


def add_unused_parameters(layer: nn.Module, prefix: str, names: Iterable[str]) -> None:
    """Give the layer `prefix` empty parameters that discard the checkpoint's tensors `names`."""

    def discard_tensor(
        name: str, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any
    ) -> bool:
        if name.endswith("weight_offset") and loaded_weight.any():
            raise UnsupportedError(f"{prefix}.{name} is not zero: weights must be symmetric.")
        return True

    for name in names:
        dtype = torch.int32 if name == "quant_bias" else torch.float32
        parameter: Any = int8_linear.create_parameter(torch.empty(0, dtype=dtype))
        parameter.weight_loader = functools.partial(discard_tensor, name)
        parameter.weight_loader.supports_moe_loading = True
        layer.register_parameter(name, parameter)


def set_parameters(layer: nn.Module, **tensors: Tensor | None) -> None:
    """Replace parameters of `layer`. vLLM then refuses a reload that would overwrite NZ tiles."""
    for name, tensor in tensors.items():
        setattr(layer, name, None if tensor is None else int8_linear.create_parameter(tensor))


def apply_layout(weight: nn.Parameter, call: Call) -> None:
    """Cast `weight` to NZ, unless that is disabled or its matmul `call` fails in that layout."""
    if get_resolved_settings(get_current_vllm_config()).nz_weights:
        weight.data = weight_layout.select_layout(weight.data, call)

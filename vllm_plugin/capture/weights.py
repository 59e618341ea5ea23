"""The addresses of a model's weights, which captured graphs read on every replay."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

# After capture vLLM binds a shorter view of the KV cache, at the same address. Each reload replaces
# the host's copies of attention's scales, which no graph addresses.
_IGNORED_NAMES = frozenset({"kv_cache", "_k_scale_cpu", "_v_scale_cpu"})


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)} on {self.device}"


def _get_layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride())


class WeightAddresses:
    """The address and layout of every tensor that the modules of `models` hold, at construction.

    With `parameters_only`, buffers and other tensor attributes are left out.
    """

    def __init__(self, models: Sequence[nn.Module], parameters_only: bool = False) -> None:
        self._models = models
        self._namespaces = ["_parameters", *([] if parameters_only else ["_buffers", "__dict__"])]
        self._recorded = self._read_tensors()
        modules = [module for model in models for module in model.modules()]
        self._children = [module._modules for module in modules if module._modules]
        self._recorded_children = [children.copy() for children in self._children]
        self._parameters: list[tuple[dict[str, Any], str]] = [
            (module._parameters, name)
            for module in modules
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]
        self._parameter_addresses = self._read_parameter_addresses()

    def may_have_moved(self) -> bool:
        """Return whether a parameter or a module was replaced, faster than `find_moved_tensor`."""
        try:
            addresses = self._read_parameter_addresses()
        except (KeyError, AttributeError):  # A parameter was deleted or set to None.
            return True
        return addresses != self._parameter_addresses or self._children != self._recorded_children

    def find_moved_tensor(self) -> str | None:
        """Return the name of a recorded tensor that is missing or has another address or layout."""
        current, recorded = self._read_tensors(), self._recorded
        return next((name for name in recorded if current.get(name) != recorded[name]), None)

    def restore_layouts(self) -> None:
        """Give the parameters of compiled modules the strides that their code was built for.

        Raise RuntimeError for one whose shape, dtype or device has changed.
        """
        for name, parameter in self._iter_compiled_parameters():
            if name not in self._recorded:
                continue
            expected, actual = self._recorded[name][1], _get_layout(parameter)
            if actual._replace(strides=expected.strides) != expected:
                raise RuntimeError(
                    f"The parameter {name} was compiled as {expected}, but is now {actual}. "
                    "Restore it before the next step, or start with --enforce-eager."
                )
            if actual != expected:
                data = parameter.data
                parameter.data = data.new_empty_strided(data.shape, expected.strides).copy_(data)

    def _read_parameter_addresses(self) -> list[int]:
        # vLLM's parameter classes define `__torch_function__` in Python.
        with torch._C.DisableTorchFunctionSubclass():
            return [owner[name].data_ptr() for owner, name in self._parameters]

    def _iter_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for index, model in enumerate(self._models):
            yield from model.named_modules(prefix="draft" if index else "", remove_duplicate=False)

    def _iter_compiled_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for prefix, module in self._iter_modules():
            if isinstance(module, TorchCompileWithNoGuardsWrapper) and not module.do_not_compile:
                yield from module.named_parameters(prefix)

    def _read_tensors(self) -> dict[str, tuple[int, _Layout]]:
        with torch._C.DisableTorchFunctionSubclass():
            return {
                f"{prefix}.{name}".lstrip("."): (value.data_ptr(), _get_layout(value))
                for prefix, module in self._iter_modules()
                for namespace in self._namespaces
                for name, value in getattr(module, namespace).items()
                if isinstance(value, Tensor) and name not in _IGNORED_NAMES
            }

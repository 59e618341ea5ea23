"""Check that a graph's inputs keep the addresses that it captured, on which it replays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class InputAddresses:
    """The `data_ptr` of each tensor among `inputs`, and the value of each other input."""

    def __init__(self, names: Sequence[str], inputs: Sequence[Any]) -> None:
        self._names = names
        self._identities = [_get_identity(value) for value in inputs]

    def check_unchanged(self, inputs: Sequence[Any]) -> None:
        """Raise RuntimeError if any of `inputs` differs from the recorded one."""
        for name, expected, value in zip(self._names, self._identities, inputs, strict=True):
            if (actual := _get_identity(value)) != expected:
                raise RuntimeError(
                    f"Graph input {name!r} changed from {expected} to {actual}, so replay would "
                    "read stale data. Keep it in a static buffer, or set cudagraph_mode to NONE."
                )


def _get_identity(value: Any) -> Any:
    return f"data_ptr={value.data_ptr():#x}" if isinstance(value, Tensor) else value


@contextmanager
def check_input_addresses(model: nn.Module) -> Iterator[None]:
    """Raise RuntimeError if the `data_ptr` of a keyword input of `model` changes in the block.

    Replaying a full graph runs none of the model's Python, so this compares the inputs of each
    capture with those of an eager step.
    """
    recorded: dict[tuple[str, ...], InputAddresses] = {}

    def check_inputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        names = tuple(sorted(name for name, value in kwargs.items() if isinstance(value, Tensor)))
        tensors = [kwargs[name] for name in names]
        recorded.setdefault(names, InputAddresses(names, tensors)).check_unchanged(tensors)

    with model.register_forward_pre_hook(check_inputs, with_kwargs=True):
        yield

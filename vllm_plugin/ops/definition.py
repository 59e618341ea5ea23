"""`FusedOp`: the declaration of a fused op, from which its torch op is defined."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any, get_type_hints

import torch
from torch import Tensor

from vllm_plugin.ops.check_spec import CheckSpec

# The shape and the dtype of one output.
Output = tuple[tuple[Any, ...], torch.dtype]
# Every op, by the target that a graph node calls.
OPS: dict[Any, "FusedOp"] = {}
OPS_BY_NAME: dict[str, "FusedOp"] = {}
_LIBRARY = torch.library.Library("splice", "DEF")


class QuantScheme(Enum):
    """The 8-bit format that an op reads or writes."""

    INT8 = auto()
    FP8 = auto()


@dataclass(frozen=True, eq=False)
class FusedOp:
    """A fused op. Constructing one defines the torch op `splice::<name>`, which runs `reference`.

    A parameter of `reference` may be a NamedTuple. The torch op's schema and all the parameter
    names below are flat: they list its fields in its place.

    Attributes:
        name: The torch op's name.
        reference: What the op computes, in plain PyTorch. Kernels have the same signature.
        infer_outputs: Maps the torch op's arguments to its outputs. A tensor argument may be
            anything with a `shape` and a `dtype`.
        check: How the self-check creates inputs and compares outputs.
        mutated_parameters: The parameters that a kernel writes to.
        scale_parameters: The quantisation scales, whose dtype may differ from the activations'.
            Each maps to the least value that the self-check gives it.
        float32_parameters: The parameters that may be float32 whatever the activations' dtype is.
        quant_scheme: The op's 8-bit format, or None if it has none.
        is_collective: Whether all ranks of a group must run it together. Only its first two
            arguments are sure to have the same specs on all ranks.
        wrap_kernel: For an op whose arguments are not its kernel's: maps a kernel to the function
            that the torch op runs, whose `__signature__` is the schema.
        wrapped_op: The vLLM op that this op contains. If that one splits the graph, so does this.
        inner_ops: The fused ops that `wrap_kernel` may call, with this op's leading arguments.
        parameters: The flat parameter names of `reference`.
        target: The torch op.
    """

    name: str
    reference: Callable[..., Any]
    infer_outputs: Callable[..., list[Output]]
    check: CheckSpec
    mutated_parameters: Collection[str] = ()
    scale_parameters: Mapping[str, float] = field(default_factory=dict)
    float32_parameters: Collection[str] = ()
    quant_scheme: QuantScheme | None = None
    is_collective: bool = False
    wrap_kernel: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda kernel: kernel
    wrapped_op: str | None = None
    inner_ops: tuple["FusedOp", ...] = ()
    parameters: list[str] = field(init=False)
    target: torch._ops.OpOverload = field(init=False)

    def __post_init__(self) -> None:
        function = self.wrap_kernel(self.reference)
        # A wrapper hides the KV cache from the schema.
        mutated = inspect.signature(function).parameters.keys() & self.mutated_parameters
        _LIBRARY.define(self.name + torch.library.infer_schema(function, mutates_args=mutated))
        torch.library.register_fake(f"splice::{self.name}", self._run_fake, lib=_LIBRARY)
        signature = flatten_signature(inspect.signature(self.reference))
        object.__setattr__(self, "parameters", list(signature.parameters))
        object.__setattr__(self, "target", getattr(torch.ops.splice, self.name).default)
        self.install(self.reference, "CompositeExplicitAutograd")
        OPS[self.target] = OPS_BY_NAME[self.name] = self

    @property
    def described_parameters(self) -> list[str]:
        """The parameters for which a self-check call has specs. `check` generates the others."""
        return [name for name in self.parameters if name not in self.check.generated_parameters]

    def install(self, kernel: Callable[..., Any], dispatch_key: str) -> None:
        """Make the torch op run `kernel` for `dispatch_key`, in place of any earlier kernel."""
        _LIBRARY.impl(self.name, self.wrap_kernel(kernel), dispatch_key, allow_override=True)

    def pack_arguments(self, flat_arguments: Iterable[Any]) -> list[Any]:
        """Return the positional arguments of `reference` or of a kernel, from flat ones."""
        values = iter(flat_arguments)
        types = (p.annotation for p in inspect.signature(self.reference).parameters.values())
        return [
            cls(value, *islice(values, len(cls._fields) - 1)) if hasattr(cls, "_fields") else value
            for cls, value in zip(types, values, strict=False)
        ]

    def _run_fake(self, first: Tensor, *rest: Any) -> Tensor | tuple[Tensor, ...] | None:
        outputs = self.infer_outputs(first, *rest)
        tensors = [first.new_empty(shape, dtype=dtype) for shape, dtype in outputs]
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def flatten_signature(signature: inspect.Signature) -> inspect.Signature:
    """Return `signature`, with each NamedTuple parameter replaced by its fields."""
    parameters = []
    for parameter in signature.parameters.values():
        if hasattr(parameter.annotation, "_fields"):
            for name, kind in get_type_hints(parameter.annotation).items():
                parameters.append(parameter.replace(name=name, annotation=kind))
        else:
            parameters.append(parameter)
    return signature.replace(parameters=parameters)


def describe_like(x: Any, width: Any = None, dtype: torch.dtype | None = None) -> Output:
    """Return an output like `x`, with another last dimension or dtype if given."""
    return x.shape if width is None else (*x.shape[:-1], width), dtype or x.dtype


def infer_same(x: Any, *_: Any) -> list[Output]:
    """Return the outputs of an op that has one, like its first argument."""
    return [describe_like(x)]

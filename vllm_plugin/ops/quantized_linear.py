"""What the linear ops of all weight formats share: the stages before and after the product.

Such an op takes a `LinearInput`, a record that describes the weight, and a `LinearEpilogue`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from vllm_plugin.ops.activations import act_mul, activate
from vllm_plugin.ops.check_spec import CheckSpec
from vllm_plugin.ops.definition import FusedOp, Output, describe_like, flatten_signature
from vllm_plugin.ops.norms import normalize_float

# The outputs in one tile of a weight on the CPU, as `kTileOutputs` in csrc/.
TILE_OUTPUTS = 16


class LinearInput(NamedTuple):
    """The rows to multiply, and their norm. Without a `norm_weight` there is no norm."""

    x: Tensor
    norm_weight: Tensor | None = None
    eps: float = 0.0
    norm_kind: str = "rms"
    norm_bias: Tensor | None = None

    def normalize(self) -> Tensor:
        """Return the normalised rows in float32."""
        return normalize_float(*self)


class LinearEpilogue(NamedTuple):
    """The stages after the product: `activation(product + bias) * factor + residual`.

    Attributes:
        is_gated: Whether the activation of a row's first half multiplies its second half.
    """

    bias: Tensor | None = None
    activation: str | None = None
    is_gated: bool = False
    residual: Tensor | None = None
    factor: float = 1.0

    def apply(self, product: Tensor) -> Tensor:
        """Return the float32 result for the float32 `product`."""
        if self.bias is not None:
            product = product + self.bias.float()
        if self.activation is not None:
            product = (act_mul if self.is_gated else activate)(product, self.activation)
        product = product * self.factor
        return product if self.residual is None else product + self.residual.float()


INPUT_FIELD_COUNT, EPILOGUE_FIELD_COUNT = len(LinearInput._fields), len(LinearEpilogue._fields)


def pack_records(weight_type: type, *arguments: Any) -> tuple[LinearInput, Any, LinearEpilogue]:
    """Return the three records of a linear op's flat `arguments`, which may be specs."""
    start, end = INPUT_FIELD_COUNT, -EPILOGUE_FIELD_COUNT
    inputs, epilogue = LinearInput(*arguments[:start]), LinearEpilogue(*arguments[end:])
    return inputs, weight_type(*arguments[start:end]), epilogue


def create_tile_dims(*tiled_parameters: str) -> dict[str, tuple[int, int]]:
    """Return `CheckSpec.output_dims` for a kernel whose `check_outputs` counts tiles of outputs."""
    epilogue = {"bias": (0, TILE_OUTPUTS), "residual": (-1, TILE_OUTPUTS)}
    return dict.fromkeys(tiled_parameters, (0, 1)) | epilogue


def define_linear_op(
    name: str,
    reference: Callable[..., Tensor],
    weight_type: type,
    check: CheckSpec,
    **options: Any,
) -> FusedOp:
    """Define the op whose `reference` takes a `LinearInput`, a `weight_type` and an epilogue.

    Args:
        weight_type: A NamedTuple with the method `count_outputs(width)`, which maps the width of
            the input to that of the product. Its tensors may be specs.
        options: Other fields of `FusedOp`.
    """
    pack = partial(pack_records, weight_type)

    def wrap_kernel(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run_op(*arguments: Any) -> Tensor:
            return kernel(*pack(*arguments))

        run_op.__signature__ = flatten_signature(inspect.signature(reference))  # type: ignore[attr-defined]
        return run_op

    def infer_outputs(*arguments: Any) -> list[Output]:
        (x, *_), weight, epilogue = pack(*arguments)
        width = weight.count_outputs(x.shape[-1])
        return [describe_like(x, width // 2 if epilogue.is_gated else width)]

    return FusedOp(name, reference, infer_outputs, check, wrap_kernel=wrap_kernel, **options)

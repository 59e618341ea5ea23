"""The CPU's kernel for `fused.SANDWICH_LINEAR`, which follows the rules of `kernels.py`."""

from torch import Tensor

from vllm_plugin.devices.cpu import native
from vllm_plugin.devices.cpu.operands import (
    get_address,
    get_context,
    get_rows,
)


def sandwich_linear(
    x: Tensor,
    residual: Tensor,
    inner_weight: Tensor,
    sum_scale: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    norm_kind: str,
    weight: Tensor,
    activation: str | None,
    is_gated: bool,
    multiplier: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Run `fused.SANDWICH_LINEAR`."""
    dtype, (m, k), n = x.dtype, x.shape, len(weight) >> is_gated
    out, residual_sum = x.new_empty(m, n), x.new_empty(m, k)
    native.launch_kernel(
        native.load_library().splice_sandwich_linear,
        *get_context(x),
        m,
        k,
        n,
        *get_rows(x, dtype, (m, k)),
        *get_rows(residual, dtype, (m, k)),
        native.NORM_CODES[norm_kind],
        get_address(inner_weight, dtype, k),
        get_address(sum_scale, dtype, 1),
        get_address(norm_weight, dtype, k),
        eps,
        get_address(weight, dtype, n << is_gated, k),
        native.ACTIVATION_CODES[activation],
        is_gated,
        *get_rows(multiplier, dtype, (m, n)),
        out.data_ptr(),
        residual_sum.data_ptr(),
    )
    return out, residual_sum

"""Convert tensors to a CPU kernel's arguments. An unsupported layout is a ValueError."""

import torch
from torch import Tensor

from vllm_plugin.devices.cpu import native


def create_layout_error(tensor: Tensor, expected: str) -> ValueError:
    """Return the error for a `tensor` whose layout is not the `expected` one."""
    return ValueError(
        f"expected a CPU tensor of {expected}, got {tensor.dtype} {tuple(tensor.shape)} "
        f"with strides {tensor.stride()} on {tensor.device}"
    )


def get_context(x: Tensor) -> tuple[int, int]:
    """Return the two arguments that every kernel begins with: the dtype and the thread count."""
    if (code := native.DTYPE_CODES.get(x.dtype)) is None:
        raise create_layout_error(x, "float32, bfloat16 or float16")
    return code, torch.get_num_threads()


def get_address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    """Return the address of an optional contiguous tensor."""
    if tensor is None:
        return None
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise create_layout_error(tensor, f"{dtype} {shape}, contiguous")


def get_rows(tensor: Tensor | None, dtype: torch.dtype, shape: tuple) -> tuple[int | None, int]:
    """Return the address and row stride of an optional `[..., width]` tensor."""
    if tensor is None:
        return None, 0
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu:
        if tensor.is_contiguous():
            return tensor.data_ptr(), shape[-1]
        # The view fails unless the row stride is constant.
        row_stride, step = (tensor if len(shape) == 2 else tensor.view(-1, shape[-1])).stride()
        if step == 1 or shape[-1] == 1:
            return tensor.data_ptr(), row_stride
    raise create_layout_error(tensor, f"{dtype} {tuple(shape)}, with contiguous rows")


def get_heads(
    tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], any_head_stride: bool = False
) -> tuple[int, int]:
    """Return the address and token stride of a `[tokens, heads, head_size]` tensor."""
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu:
        (num_tokens, num_heads, size), (token_stride, head_stride, step) = shape, tensor.stride()
        has_head_stride = any_head_stride or head_stride == size or num_heads == 1
        if ((step == 1 or size == 1) and has_head_stride) or not num_tokens:
            return tensor.data_ptr(), token_stride
    layout = "contiguous heads" if any_head_stride else "each token's heads adjacent"
    raise create_layout_error(tensor, f"{dtype} {tuple(shape)}, with {layout}")


def get_norm(
    x: Tensor, weight: Tensor | None, eps: float, kind: str, bias: Tensor | None
) -> tuple[native.Argument, ...]:
    """Return the arguments of an optional norm of the rows of `x`."""
    row = x.dtype, x.shape[-1]
    return native.NORM_CODES[kind], get_address(weight, *row), get_address(bias, *row), eps

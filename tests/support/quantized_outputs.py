"""The output tensors of the ops that quantise their result, laid out as vLLM allocates them."""

import torch
from vllm import _custom_ops

from vllm_plugin.ops.fp8 import FP8_DTYPE

# Each variant's `scheme` and `input_scale`.
SCHEMES = {
    "fp8": ("fp8", None),
    "static fp8": ("fp8", 0.01),
    "int8": ("int8", None),
    "static int8": ("int8", 0.02),
    "group": ("group", None),
    "group_ue8m0": ("group_ue8m0", None),
    "nvfp4": ("nvfp4", 64.0),
}


def create_outputs(variant, num_tokens, width, device="cpu"):
    """Return the last four arguments of such an op, for a key of `SCHEMES`."""
    scheme, input_scale = SCHEMES[variant]
    with torch.device(device):
        dtype = torch.int8 if scheme == "int8" else FP8_DTYPE
        values, scales = torch.empty(num_tokens, width, dtype=dtype), torch.zeros(num_tokens, 1)
        if variant == "static int8":
            scales = None
        elif scheme == "group":
            scales = torch.zeros(num_tokens, width // 128)
        elif scheme == "group_ue8m0":  # Column-major and padded, as for DeepGEMM.
            scales = torch.zeros(width // 128, num_tokens + 3).t()[:num_tokens]
        elif scheme == "nvfp4":
            values, scales = _custom_ops.create_fp4_output_tensors(num_tokens, width, device, True)
        return values, scales, input_scale and torch.tensor([input_scale]), scheme

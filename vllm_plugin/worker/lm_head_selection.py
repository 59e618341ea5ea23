"""Select the token counts at which the LM head runs on the plugin's matmul."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from vllm_plugin.compiler.self_check import Call
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.tuning.calls import CompetingCalls
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops.fused import LINEAR
from vllm_plugin.ops.kernel_set import Kernel
from vllm_plugin.worker import lm_head

# The head is timed before the layers, which need the rest of the time.
TIME_SHARE = 0.25


def select_head_kernel(session: CompileSession, model: nn.Module, kernel: Kernel) -> Kernel:
    """Return `kernel`, which now declines the token counts at which its competitor is faster."""
    if kernel.competitor is None:
        return kernel
    calls = [
        call
        for call in map(_describe_head, lm_head.find_heads(model))
        if not kernel.get_unsupported_reason(*call[1])
    ]
    max_tokens = session.config.scheduler_config.max_num_batched_tokens
    selection = session.selector.select_kernels(
        "LM head", CompetingCalls(calls, [], [1] * len(calls)), {}, max_tokens, TIME_SHARE
    )
    selected = {
        (count, *call[1][1].shape)
        for call, tokens, rejection in selection.choices
        for count in range(tokens.start, tokens.end + 1)
        if not rejection
    }

    def get_unsupported_reason(x: Tensor, weight: Tensor, *rest: Any) -> str | None:
        if (len(x), *weight.shape) not in selected:
            return "the vendor's kernel was selected"
        return kernel.get_unsupported_reason(x, weight, *rest)

    return replace(kernel, get_unsupported_reason=get_unsupported_reason)


def _describe_head(head: Any) -> Call:
    weight, has_bias = head.weight, getattr(head, "bias", None) is not None
    shapes = (NUM_TOKENS, weight.shape[1]), weight.shape, weight.shape[:1]
    x, weight, bias = (TensorSpec.from_shape(s, weight.dtype, weight.device) for s in shapes)
    return LINEAR.name, (x, weight, bias if has_bias else None)
